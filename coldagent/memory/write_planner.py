"""Works out the records, header and trimming of each write. It does no input or output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.calls import all_calls, are_plainly_finished
from coldagent.conversation.header import ConversationHeader, Summary
from coldagent.conversation.holds import holds_after
from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.pending_write import Layout, PendingWrite
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import (
    StoredTurn,
    exchange_key,
    extended,
    index_of,
    placed,
    question_key,
)
from coldagent.messages.content import text_of
from coldagent.prompt.budget import Budget
from coldagent.prompt.measures import Tokens
from coldagent.stores.contract import EVERYTHING, Write, mark_of

MAX_SUMMARIES = 6
MAX_ABANDONED = 500
_TITLE_CHARACTERS = 60


class Stored(NamedTuple):
    """The result of a write: the turn as stored, and the conversation with it."""

    turn: StoredTurn
    snapshot: Snapshot
    """Untrimmed. If it lacks another writer's turn, a write based on it is rejected."""


@dataclass(frozen=True)
class WritePlanner:
    """A planner turns a change to a conversation into the `Write` that a store applies."""

    keys: MemoryKeys
    budget: Budget
    summarizes: bool

    def adding(self, log: Log, pending_write: PendingWrite, now: Snapshot) -> tuple[Write, Stored]:
        layout = pending_write.laid_out(now, log.store.can_trim)
        turns, start = extended(layout.unchanged, layout.written), layout.written[0].start
        header = header_cut_at(now, start, layout.moves_turns)
        keep_from = 0
        header = _with_summaries(header, pending_write, now, turns)
        if layout.turn.thread:
            header = _with_abandoned(header, layout)
        if log.store.can_trim:
            header, keep_from = self._retained(header, pending_write, layout, now, turns)
        if self.summarizes:
            summaries, keep_from = _summaries_to_keep(header.summaries, keep_from)
            header = header._replace(summaries=summaries if log.store.can_trim else summaries[-1:])
        if log.store.can_trim:
            header = header._replace(default_title=self._default_title(header, turns, keep_from))
        records, at = log.encoded(layout.written, layout.skip), start + layout.skip
        # Another writer's turn must not land within this one, or under this summary.
        needs_exact_position = (
            layout.written[0].messages[0].type != "human" or start < now.cursor.end
        )
        needs_exact_position |= bool(header.summary and header.summary.end > now.cursor.end)
        write = Write(
            seen=now.cursor,
            records=records,
            note=None if header == now.header else log.encoded_header(header),
            keep_from=keep_from,
            at=at if needs_exact_position else None,
            ttl=self.keys.ttl or now.retention.ttl,
            own=mark_of(records[layout.turn.end - at - 1]),
            erases=bool(pending_write.replaces) or any(map(_has_real_arguments, layout.removed)),
        )
        cursor = now.cursor._replace(
            end=at + len(records),
            newest=mark_of(records[-1]),
            note=now.cursor.note if write.note is None else mark_of(write.note),
        )
        return write, Stored(layout.turn, Snapshot(turns, header, now.profile, cursor, now.first))

    def _retained(
        self,
        header: ConversationHeader,
        pending_write: PendingWrite,
        layout: Layout,
        now: Snapshot,
        turns: list[StoredTurn],
    ) -> tuple[ConversationHeader, int]:
        """The header with its retention and holds, and the position to keep from."""
        retention = now.retention.stated_by(self.keys, now.length)
        retention = self._counting(retention, turns[-len(layout.written) :], now)
        keep_from = (
            retention.keep_from(turns, Tokens(self.budget.counter).size)
            if pending_write.trims
            else 0
        )
        if pending_write.is_import and keep_from > now.first and not self.keys.keep_messages:
            retention, keep_from = retention._replace(messages=EVERYTHING), 0
        holds = holds_after(now, layout, pending_write.will_replace, self.keys.per_user is False)
        keep_from = min([keep_from, *(hold.keep_from for hold in holds)])
        origin = header.origin if layout.written[0].start else turns[0].id
        turn = layout.turn
        if not header.first_exchange and turn.is_generated and turn.status == "complete":
            key = exchange_key(text_of(turn.messages[0]), text_of(turn.messages[-1]))
            header = header._replace(first_exchange=key)
        return header._replace(retention=retention, holds=holds, origin=origin), keep_from

    def _default_title(
        self, header: ConversationHeader, turns: list[StoredTurn], keep_from: int
    ) -> str:
        """The first question's start, or nothing once that is trimmed or if users share it."""
        if keep_from or header.title or self.keys.per_user is False:
            return ""
        if header.default_title or turns[0].start:
            return header.default_title
        return default_title_of(turns)

    def removing(self, log: Log, now: Snapshot, gone: list[StoredTurn]) -> Write:
        at = gone[0].start if gone else now.cursor.end
        later = now.turns[index_of(gone[0].id, now.turns) :] if gone else []
        ids = {turn.id for turn in gone}
        kept = placed([turn for turn in later if turn.id not in ids], at)
        bulky = tuple(each for each in now.retention.bulky if each[0] < at)
        retention = self._counting(now.retention._replace(bulky=bulky), kept, now)
        holds = tuple(
            hold._replace(keep_from=min(hold.keep_from, at))
            for hold in now.header.holds
            if hold.turn_id not in ids
        )
        header = header_cut_at(now, at, moves_turns=bool(kept))._replace(
            retention=retention, holds=holds
        )
        is_empty = at == now.first and not (
            kept or header.summaries or header.title or header.threads
        )
        return Write(
            now.cursor,
            log.encoded(kept),
            b"" if is_empty else log.encoded_header(header),
            at=at,
            erases=True,
        )

    def _counting(self, retention: Retention, new: list[StoredTurn], now: Snapshot) -> Retention:
        window = None if self.budget.max_tokens else self.budget.limit
        return retention.counting(new, window, now.first) if new else retention


def default_title_of(turns: Sequence[StoredTurn]) -> str:
    """The start of the first question."""
    texts = (text_of(m) for turn in turns for m in turn.messages if m.type == "human")
    text = " ".join(next(filter(str.strip, texts), "").lstrip()[: 4 * _TITLE_CHARACTERS].split())
    return text[:_TITLE_CHARACTERS]


def _with_summaries(
    header: ConversationHeader, pending_write: PendingWrite, now: Snapshot, turns: list[StoredTurn]
) -> ConversationHeader:
    """The header with the new summaries, unless another writer changed what they cover."""
    then = pending_write.basis.header
    has_changed = now.header.summary != then.summary or now.header.revision != then.revision
    if has_changed or not pending_write.summaries:
        return header
    last = pending_write.summaries[-1]
    index = index_of(last.through, turns)
    if index < 0 or turns[index].end != last.end:
        return header
    return header._replace(summaries=(*header.summaries, *pending_write.summaries), fell_back=False)


def _with_abandoned(header: ConversationHeader, layout: Layout) -> ConversationHeader:
    removed = (question_key(turn.messages[0]) for turn in layout.removed if turn.thread)
    written = {question_key(turn.messages[0]) for turn in layout.written}
    abandoned = [key for key in (*header.abandoned, *removed) if key not in written]
    return header._replace(abandoned=tuple(abandoned[-MAX_ABANDONED:]))


def _has_real_arguments(turn: StoredTurn) -> bool:
    if turn.status == "complete" or are_plainly_finished(turn.messages):
        return False
    return any(call.is_open and call.fingerprint for call in all_calls(turn.messages))


def header_cut_at(
    snapshot: Snapshot, position: int, moves_turns: bool = False
) -> ConversationHeader:
    """The header as it is once the log is cut at that position."""
    header = snapshot.header
    if position >= snapshot.cursor.end and not header.has_old_key:
        return header
    before = [turn for turn in snapshot.turns if turn.start < position]
    return header.before(position)._replace(
        revision=header.revision + moves_turns,
        default_title=header.default_title if snapshot.start or default_title_of(before) else "",
        first_exchange=header.first_exchange if position else "",
        has_old_key=False,
    )


def _summaries_to_keep(
    summaries: tuple[Summary, ...], keep_from: int
) -> tuple[tuple[Summary, ...], int]:
    """The summaries to keep, and the position to keep from.

    The log is cut only where a summary ends, so that any kept turn can be undone by falling back
    to a summary from before it, with nothing missing in between.
    """
    passed = [summary for summary in summaries if summary.end <= keep_from]
    kept = [*passed[-1:], *summaries[len(passed) :]]
    while len(kept) > MAX_SUMMARIES:  # the oldest and the newest three stay
        gaps = [after.end - before.end for before, after in pairwise(kept)]
        del kept[min(range(1, len(kept) - 3), key=lambda at: gaps[at - 1] + gaps[at])]
    return tuple(kept), passed[-1].end if passed else 0
