"""What an agent reads of a log, and what each of its writes adds and lets go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.config.sections import MemoryKeys
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.budget import Budget, Material, Prompt
from coldagent.memory.log import Log, Tail
from coldagent.memory.measures import Tokens
from coldagent.memory.note import Note, Summary
from coldagent.memory.retention import Retention
from coldagent.memory.summary import Summarizer
from coldagent.memory.turns import Turn, extended, index_of, new_turn_id, placed
from coldagent.messages import text_of
from coldagent.stores.contract import Write, mark_of, unescape

if TYPE_CHECKING:
    from coldagent.memory.recall.finder import Finder

MAX_SUMMARIES = 6
OPENING_CHARACTERS = 60
_SPARE_RECORDS = 10
_TYPICAL_MESSAGE_TOKENS = 24


class StaleError(RequestError):
    """A turn that was to be replaced has changed meanwhile."""


@dataclass(frozen=True)
class Addition:
    """Turns to store, and what they were made from."""

    basis: Tail
    turns: Sequence[Turn]
    continues: Turn | None = None
    """The interrupted turn with whose messages the last of `turns` begins."""
    replaces: Sequence[Turn] = ()
    """These must still be there, and go."""
    summaries: Sequence[Summary] = ()

    def gone_from(self, tail: Tail) -> list[Turn]:
        wanted = {turn.version for turn in (*self.replaces, self.continues) if turn}
        gone = [turn for turn in tail.turns if turn.version in wanted] if wanted else []
        if self.replaces and self.replaces[0].version not in {turn.version for turn in gone}:
            raise StaleError("The turn to replace was changed or removed meanwhile.")
        return gone

    def after(self, tail: Tail, can_cut: bool = True) -> tuple[list[Turn], list[Turn]]:
        """The tail's turns that stay where they are, and those to write after them."""
        turns, old, gone = list(self.turns), self.continues, self.gone_from(tail)
        if not (can_cut or self.replaces):
            if old and gone and gone[0] is tail.turns[-1]:
                rest = turns[-1].messages[len(old.messages) :]
                return tail.turns, placed([replace(turns[-1], messages=rest)], tail.cursor.end)
            gone = []
        if not gone:
            if old:  # another call has continued it, and has its id
                turns[-1] = replace(turns[-1], id=new_turn_id(tail.cursor.end))
            return tail.turns, placed(turns, tail.cursor.end)
        at, versions = index_of(gone[0].id, tail.turns), {turn.version for turn in gone}
        later = [turn for turn in tail.turns[at:] if turn.version not in versions]
        return tail.turns[:at], placed([*turns, *later], gone[0].start)


@dataclass(frozen=True)
class Keeper:
    keys: MemoryKeys
    budget: Budget
    summarizer: Summarizer | None
    finder: "Finder | None"

    def prompt(self, log: Log, past: Tail, material: Material) -> Flow[tuple[Material, Prompt]]:
        """With what the conversation's past, and recall, add to the material."""
        budget, finder = self.budget, self.finder
        summary = budget.summary_tokens and past.note.summary
        material = material._replace(
            turns=past.turns,
            personal=past.profile.system_text,
            summary=summary.text if summary else "",
        )
        if not (finder and (finder.spans_conversations or past.start > past.first)):
            prompt = budget.prompt(material)
            if not (finder and (prompt.window.start or prompt.window.abridged)):
                return material, prompt
        question, room = text_of(material.question[-1]), budget.max_tokens or budget.recall_tokens
        found = yield from finder.recall(log, past, question, room)
        material = material._replace(found=found, conversation=unescape(log.address.conversation))
        return material, budget.prompt(material)

    def read(self, log: Log, before: str | None = None) -> Flow[Tail]:
        """Enough for the next turn, or for one in place of the turn `before`."""

        def reaches(tail: Tail) -> bool:
            at = index_of(before or "", tail.turns)
            return at >= 0 and self._covers(tail.before(at))

        return log.tail(self._first_read, reaches if before else self._covers)

    def with_cut(
        self, addition: Addition, prompt: Prompt, config: RunnableConfig, batches: int | None
    ) -> Flow[tuple[Addition, list[AIMessage]]]:
        """Settle where the next window begins, and summarise what comes before it."""
        if not self.budget.evict_to:
            return addition, []
        tail, summaries, replies = addition.basis, list[Summary](), list[AIMessage]()
        older, new = addition.after(tail)
        turns = extended(older, new)
        start = self.budget.next_start(turns, prompt)
        if self.summarizer:
            old = _cut_at(tail, new[0].start).summary
            evicted = turns[index_of(old.through, turns) + 1 if old else 0 : start]
            summaries, replies = yield from self.summarizer.fold(old, evicted, config, batches)
        new = [*addition.turns[:-1], replace(addition.turns[-1], window_from=turns[start].id)]
        return replace(addition, turns=new, summaries=summaries), replies

    def add(self, log: Log, addition: Addition) -> Flow[str | None]:
        """The id of the last turn, or None if the conversation was erased meanwhile."""
        tail, written = addition.basis, list[Turn]()
        oldest = next(filter(None, (*addition.replaces, addition.continues)), None)

        def reread() -> Flow[Tail]:
            if not oldest:
                return self.read(log)
            # Later turns are written again, so their metadata must not come from the cache.
            return log.fresh(self._first_read, lambda t: t.start < oldest.start and self._covers(t))

        def plan(now: Tail) -> Write | None:
            if now.cursor.was_erased_since(tail.cursor):
                return None
            older, written[:] = addition.after(now, log.store.can_trim)
            return self._adding(log, addition, now, older, written)

        moves_others = oldest and len(addition.after(tail)[1]) > len(addition.turns)
        stored = yield from log.change(
            (yield from reread()) if moves_others else tail, plan, reread
        )
        return written[len(addition.turns) - 1].id if stored else None

    def undo(self, log: Log) -> Flow[Turn | None]:
        def read() -> Flow[Tail]:
            return log.fresh(_SPARE_RECORDS, lambda tail: bool(tail.turns))

        def plan(now: Tail) -> Write | None:
            # If it is gone, an attempt whose reply was lost, or another caller, removed it.
            at = index_of(tail.turns[-1].id, now.turns)
            return self._removing(log, now, now.turns[at : at + 1]) if at >= 0 else None

        def reread() -> Flow[Tail]:
            return log.fresh(_SPARE_RECORDS, lambda now: now.start <= tail.turns[-1].start)

        if (tail := (yield from read())).turns:
            yield from log.change(tail, plan, reread)
        return tail.turns[-1] if tail.turns else None

    def remove_member(self, log: Log) -> Flow[None]:
        """Remove one user's part of a shared conversation."""

        def plan(now: Tail) -> Write | None:
            theirs = [turn for turn in now.turns if turn.member == member]
            others = tuple(each for each in now.note.summaries if member not in each.members)
            if not theirs and others == now.note.summaries:
                return None
            return self._removing(
                log, now._replace(note=now.note._replace(summaries=others)), theirs
            )

        member = log.address.member
        yield from log.change((yield from log.whole()), plan, log.whole)

    @property
    def _first_read(self) -> int:
        records = (self.budget.max_tokens or 0) // _TYPICAL_MESSAGE_TOKENS or self.budget.limit
        return records + _SPARE_RECORDS

    def _covers(self, tail: Tail) -> bool:
        """Whether it holds the window, what awaits the summary, and what retention measures."""
        turns, summaries = tail.turns, tail.note.summaries
        if not self.budget.is_filled_by(turns):
            return False
        if self.summarizer and not (summaries and index_of(summaries[-1].through, turns) >= 0):
            return False
        retention = tail.retention.stated_by(self.keys, tail.length)
        return retention.oldest_in_tokens(turns, Tokens(self.budget.counter)) > 0

    def _adding(
        self, log: Log, addition: Addition, now: Tail, older: list[Turn], new: list[Turn]
    ) -> Write:
        at, then, turns, keep_from = new[0].start, addition.basis.note, extended(older, new), 0
        note = _cut_at(now, at, moves_turns=len(new) > len(addition.turns))
        if addition.summaries and (now.note.summary, now.note.revision) == (
            then.summary,
            then.revision,
        ):
            last = addition.summaries[-1]
            if (index := index_of(last.through, turns)) >= 0 and turns[index].end == last.end:
                note = note._replace(summaries=(*note.summaries, *addition.summaries))
        if log.store.can_trim:
            retention = now.retention.stated_by(self.keys, now.length)
            retention = self._counting(retention, turns[-len(new) :], now)
            keep_from = retention.keep_from(turns, Tokens(self.budget.counter))
            # In a shared conversation it would outlast its author's `forget`.
            is_titled = note.opening or turns[0].start or self.keys.per_user is False
            opening = note.opening if is_titled else opening_of(turns)
            note = note._replace(retention=retention, opening=opening)
        if self.summarizer:
            summaries, keep_from = _fallbacks(note.summaries, keep_from)
            note = note._replace(summaries=summaries if log.store.can_trim else summaries[-1:])
        records = log.encoded(new)
        # Another writer's turn must not land within this one, or under this summary.
        is_alone = new[0].messages[0].type != "human" or at < now.cursor.end
        is_alone |= bool(note.summary and note.summary.end > now.cursor.end)
        own = records[new[len(addition.turns) - 1].end - at - 1]
        return Write(
            now.cursor,
            records,
            None if note == now.note else log.encoded_note(note),
            keep_from,
            at if is_alone else None,
            self.keys.ttl or now.retention.ttl,
            mark_of(own),
        )

    def _removing(self, log: Log, now: Tail, gone: list[Turn]) -> Write:
        at = gone[0].start if gone else now.cursor.end
        later = now.turns[index_of(gone[0].id, now.turns) :] if gone else []
        ids = {turn.id for turn in gone}
        kept = placed([turn for turn in later if turn.id not in ids], at)
        bulky = tuple(each for each in now.retention.bulky if each[0] < at)
        retention = self._counting(now.retention._replace(bulky=bulky), kept, now)
        note = _cut_at(now, at, moves_turns=bool(kept))._replace(retention=retention)
        is_empty = at == now.first and not (kept or note.summaries or note.title)
        return Write(
            now.cursor, log.encoded(kept), b"" if is_empty else log.encoded_note(note), at=at
        )

    def _counting(self, retention: Retention, new: list[Turn], now: Tail) -> Retention:
        window = None if self.budget.max_tokens else self.budget.limit
        return retention.counting(new, window, now.first) if new else retention


def opening_of(turns: Sequence[Turn]) -> str:
    """The start of the first question."""
    texts = (text_of(m) for turn in turns for m in turn.messages if m.type == "human")
    text = " ".join(next(filter(str.strip, texts), "").lstrip()[: 4 * OPENING_CHARACTERS].split())
    return text[:OPENING_CHARACTERS]


def _cut_at(tail: Tail, position: int, moves_turns: bool = False) -> Note:
    """The note once the log is cut there."""
    note = tail.note
    if position >= tail.cursor.end and not note.has_old_key:
        return note
    before = [turn for turn in tail.turns if turn.start < position]
    return note._replace(
        summaries=tuple(summary for summary in note.summaries if summary.end <= position),
        revision=note.revision + moves_turns,
        opening=note.opening if tail.start or opening_of(before) else "",
        has_old_key=False,
    )


def _fallbacks(summaries: tuple[Summary, ...], keep_from: int) -> tuple[tuple[Summary, ...], int]:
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
