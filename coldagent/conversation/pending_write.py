"""Turns that are to be stored, and where they go in the log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from coldagent.conversation.calls import all_calls
from coldagent.conversation.header import Summary
from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import StoredTurn, approved_part, index_of, new_turn_id, placed
from coldagent.errors import RequestError


class StaleError(RequestError):
    """A turn that was to be rewritten or replaced has changed meanwhile."""


class Layout(NamedTuple):
    """A layout lists the newest turns of a log as they will be after a write."""

    unchanged: list[StoredTurn]
    written: list[StoredTurn]
    own: int
    """The index in `written` of the turn that the write is for."""
    skip: int = 0
    """How many messages of the first written turn the store has already."""
    removed: Sequence[StoredTurn] = ()

    @property
    def turn(self) -> StoredTurn:
        return self.written[self.own]

    @property
    def moves_turns(self) -> bool:
        """Whether turns that came later are written again."""
        return self.own + 1 < len(self.written)


@dataclass(frozen=True)
class PendingWrite:
    """A pending write holds turns to store, and the snapshot that they were made from."""

    basis: Snapshot
    turns: Sequence[StoredTurn]
    continues: StoredTurn | None = None
    """The last of `turns`, as it was stored before."""
    replaces: Sequence[StoredTurn] = ()
    """Turns to remove, apart from approved calls that ran. The first must still be stored."""
    will_replace: bool = False
    """The last of `turns` is to replace others once it has an answer."""
    unconfirmed: Sequence[str] = ()
    """Later versions of `continues`, whose writes failed and yet may have been applied."""
    is_import: bool = False
    trims: bool = True
    """False while the turn runs, since its size is not known yet."""
    summaries: Sequence[Summary] = ()

    def laid_out(self, snapshot: Snapshot, can_rewrite: bool = True) -> Layout:
        """Where the turns go in the log that `snapshot` shows."""
        old = self.continues
        turns = list(self.turns)
        if self.unconfirmed:
            old = next((turn for turn in snapshot.turns if turn.version in self.unconfirmed), old)
        wanted = {turn.version for turn in (*self.replaces, old) if turn}
        removed = [turn for turn in snapshot.turns if turn.version in wanted] if wanted else []
        found = {turn.version for turn in removed}
        if self.replaces and self.replaces[0].version not in found:
            raise StaleError("The turn to replace was changed or removed meanwhile.")
        if old and old.version not in found and not _was_trimmed(old, snapshot):
            raise StaleError("Another request has continued, replaced or removed this turn.")
        if old and not can_rewrite:
            return _appended(turns[-1], old, snapshot)
        if not removed:
            return Layout(snapshot.turns, placed(turns, snapshot.cursor.end), own=len(turns) - 1)
        first = removed[0]
        at = index_of(first.id, snapshot.turns)
        replaced = [turn for turn in removed if not (old and turn.version == old.version)]
        turns = approved_parts(replaced, [m for turn in turns for m in turn.messages]) + turns
        later = [turn for turn in snapshot.turns[at:] if turn.version not in found]
        skip = _unchanged_messages(first, turns[0])
        written = placed([*turns, *later], first.start)
        return Layout(snapshot.turns[:at], written, own=len(turns) - 1, skip=skip, removed=removed)


def approved_parts(
    replaced: Sequence[StoredTurn], new_steps: Sequence[BaseMessage]
) -> list[StoredTurn]:
    """The parts of replaced turns to keep: approved calls that ran and `new_steps` lack."""
    taken = {call.id for call in all_calls(new_steps)} if replaced else set()
    parts = []
    for part in filter(None, map(approved_part, replaced)):
        if any(call.id not in taken for call in all_calls(part.messages) if call.user_approved):
            parts.append(part)
    return parts


def _was_trimmed(turn: StoredTurn, snapshot: Snapshot) -> bool:
    return turn.start < snapshot.first and index_of(turn.id, snapshot.turns) < 0


def _unchanged_messages(old: StoredTurn, new: StoredTurn) -> int:
    """How many leading messages need no rewrite. The last always does: it holds the status."""
    first_record = attrgetter("id", "metadata", "fingerprint", "is_private")
    if first_record(old) != first_record(new):
        return 0
    count = 0
    for before, after in zip(old.messages, new.messages[:-1], strict=False):
        if before is not after and before != after:  # most are the same object, and `!=` is slow
            break
        count += 1
    return count


def _appended(turn: StoredTurn, old: StoredTurn, snapshot: Snapshot) -> Layout:
    """For a store that can only append: the rest of the turn, or else all of it again."""
    stored = len(old.messages)
    is_last = snapshot.turns[-1].version == old.version
    goes_on = old.messages[-1].type == "tool" or old.status == "complete"
    if is_last and goes_on and len(turn.messages) > stored:
        return Layout(snapshot.turns[:-1], placed([turn], old.start), own=0, skip=stored)
    again = replace(turn, id=new_turn_id(snapshot.cursor.end))
    return Layout(snapshot.turns, placed([again], snapshot.cursor.end), own=0)
