"""What an agent reads of a log, and what each of its writes adds and lets go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.calls import all_calls
from coldagent.conversation.header import Note, Summary
from coldagent.conversation.holds import holds_after, live
from coldagent.conversation.log import Log, Tail
from coldagent.conversation.pending_write import Addition, Layout
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import Turn, extended, index_of, placed
from coldagent.conversation.writing import change
from coldagent.flow import Flow
from coldagent.memory.summary import Summarizer
from coldagent.messages.content import text_of
from coldagent.prompt.budget import Budget, Material, Prompt, WindowEdge
from coldagent.prompt.measures import Tokens
from coldagent.stores.contract import EVERYTHING, Write, mark_of, unescape

if TYPE_CHECKING:
    from coldagent.recall.search import Finder

MAX_SUMMARIES = 6
OPENING_CHARACTERS = 60
_SPARE_RECORDS = 10
_TYPICAL_MESSAGE_TOKENS = 24


class Stored(NamedTuple):
    """What a write left in the store."""

    turn: Turn
    tail: Tail
    """Before any trimming. If it lacks another writer's turn, a write based on it is refused."""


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

        def suffices(tail: Tail) -> bool:
            own = (hold for hold in live(tail.note.holds) if hold.member == log.address.member)
            if any(index_of(hold.turn_id, tail.turns) < 0 for hold in own):
                return False
            if not before:
                return self._covers(tail)
            at = index_of(before, tail.turns)
            return at >= 0 and self._covers(tail.before(at))

        return log.tail(self._first_read, suffices)

    def missing_summaries(
        self, past: Tail, batches: int, config: RunnableConfig
    ) -> Flow[tuple[list[Summary], list[AIMessage]] | None]:
        """Summarise turns that are in neither the summary nor the window. None if there are none.

        An edit or an undo leaves such turns when it goes back to an earlier summary.
        """
        if not (self.summarizer and past.note.fell_back):
            return None
        summary = past.note.summary
        if not (missing := _after(summary, past.turns, self.budget.resumed_at(past.turns))):
            return None
        return (yield from self.summarizer.fold(summary, missing, config, batches))

    def with_cut(
        self,
        log: Log,
        addition: Addition,
        edge: WindowEdge,
        config: RunnableConfig,
        batches: int | None,
    ) -> Flow[tuple[Addition, list[AIMessage]]]:
        """Settle where the next window begins, and summarise what comes before it."""
        if not self.budget.evict_to:
            return addition, []
        summaries, replies = list(addition.summaries), list[AIMessage]()
        layout = addition.laid_out(addition.basis, log.store.can_trim)
        turns = extended(layout.unchanged, layout.written)
        start = self.budget.next_start(turns, edge)
        if self.summarizer and batches != 0:
            stored = _cut_at(addition.basis, layout.written[0].start).summary
            old = summaries[-1] if summaries else stored
            evicted = _after(old, turns, start)
            new, replies = yield from self.summarizer.fold(old, evicted, config, batches)
            summaries += new
        last = replace(addition.turns[-1], window_from=turns[start].id)
        return replace(addition, turns=[*addition.turns[:-1], last], summaries=summaries), replies

    def add(self, log: Log, addition: Addition) -> Flow[Stored | None]:
        """None if the conversation was erased meanwhile."""
        basis, stored = addition.basis, None
        oldest = next(filter(None, (*addition.replaces, addition.continues)), None)

        def reaches_oldest(tail: Tail) -> bool:
            at = index_of(oldest.id, tail.turns) if oldest else -1
            return at > 0 and self._covers(tail.before(at) if addition.replaces else tail)

        def reread() -> Flow[Tail]:
            if not oldest:
                return self.read(log)
            # Later turns are written again, so their metadata must not come from the cache.
            return log.fresh(self._first_read, reaches_oldest)

        def plan(now: Tail) -> Write | None:
            nonlocal stored
            if now.cursor.was_erased_since(basis.cursor):
                return None
            write, stored = self._adding(log, addition, now)
            return write

        is_last = not oldest or index_of(oldest.id, basis.turns) == len(basis.turns) - 1
        now = basis if is_last else (yield from reread())
        return stored if (yield from change(log, now, plan, reread)) else None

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
            yield from change(log, tail, plan, reread)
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
        yield from change(log, (yield from log.whole()), plan, log.whole)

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

    def _adding(self, log: Log, addition: Addition, now: Tail) -> tuple[Write, Stored]:
        layout = addition.laid_out(now, log.store.can_trim)
        turns, start = extended(layout.unchanged, layout.written), layout.written[0].start
        note, keep_from = _cut_at(now, start, layout.moves_turns), 0
        note = _with_summaries(note, addition, now, turns)
        if log.store.can_trim:
            note, keep_from = self._retained(note, addition, layout, now, turns)
        if self.summarizer:
            summaries, keep_from = _fallbacks(note.summaries, keep_from)
            note = note._replace(summaries=summaries if log.store.can_trim else summaries[-1:])
        if log.store.can_trim:
            note = note._replace(opening=self._default_title(note, turns, keep_from))
        records, at = log.encoded(layout.written, layout.skip), start + layout.skip
        # Another writer's turn must not land within this one, or under this summary.
        is_alone = layout.written[0].messages[0].type != "human" or start < now.cursor.end
        is_alone |= bool(note.summary and note.summary.end > now.cursor.end)
        write = Write(
            seen=now.cursor,
            records=records,
            note=None if note == now.note else log.encoded_note(note),
            keep_from=keep_from,
            at=at if is_alone else None,
            ttl=self.keys.ttl or now.retention.ttl,
            own=mark_of(records[layout.turn.end - at - 1]),
            erases=bool(addition.replaces) or any(map(_has_real_arguments, layout.removed)),
        )
        cursor = now.cursor._replace(
            end=at + len(records),
            newest=mark_of(records[-1]),
            note=now.cursor.note if write.note is None else mark_of(write.note),
        )
        return write, Stored(layout.turn, Tail(turns, note, now.profile, cursor, now.first))

    def _retained(
        self, note: Note, addition: Addition, layout: Layout, now: Tail, turns: list[Turn]
    ) -> tuple[Note, int]:
        """The note with its retention and holds, and the position to keep from."""
        retention = now.retention.stated_by(self.keys, now.length)
        retention = self._counting(retention, turns[-len(layout.written) :], now)
        keep_from = retention.keep_from(turns, Tokens(self.budget.counter)) if addition.trims else 0
        if addition.is_import and keep_from > now.first and not self.keys.keep_messages:
            retention, keep_from = retention._replace(messages=EVERYTHING), 0
        holds = holds_after(now, layout, addition.will_replace, self.keys.per_user is False)
        keep_from = min([keep_from, *(hold.keep_from for hold in holds)])
        origin = note.origin if now.cursor.end else turns[0].id
        return note._replace(retention=retention, holds=holds, origin=origin), keep_from

    def _default_title(self, note: Note, turns: list[Turn], keep_from: int) -> str:
        """It must not outlast its turn, nor its author's `forget` in a shared conversation."""
        if keep_from or note.title or self.keys.per_user is False:
            return ""
        return note.opening or ("" if turns[0].start else opening_of(turns))

    def _removing(self, log: Log, now: Tail, gone: list[Turn]) -> Write:
        at = gone[0].start if gone else now.cursor.end
        later = now.turns[index_of(gone[0].id, now.turns) :] if gone else []
        ids = {turn.id for turn in gone}
        kept = placed([turn for turn in later if turn.id not in ids], at)
        bulky = tuple(each for each in now.retention.bulky if each[0] < at)
        retention = self._counting(now.retention._replace(bulky=bulky), kept, now)
        holds = tuple(
            hold._replace(keep_from=min(hold.keep_from, at))
            for hold in now.note.holds
            if hold.turn_id not in ids
        )
        note = _cut_at(now, at, moves_turns=bool(kept))._replace(retention=retention, holds=holds)
        is_empty = at == now.first and not (kept or note.summaries or note.title)
        return Write(
            now.cursor,
            log.encoded(kept),
            b"" if is_empty else log.encoded_note(note),
            at=at,
            erases=True,
        )

    def _counting(self, retention: Retention, new: list[Turn], now: Tail) -> Retention:
        window = None if self.budget.max_tokens else self.budget.limit
        return retention.counting(new, window, now.first) if new else retention


def opening_of(turns: Sequence[Turn]) -> str:
    """The start of the first question."""
    texts = (text_of(m) for turn in turns for m in turn.messages if m.type == "human")
    text = " ".join(next(filter(str.strip, texts), "").lstrip()[: 4 * OPENING_CHARACTERS].split())
    return text[:OPENING_CHARACTERS]


def _after(summary: Summary | None, turns: list[Turn], end: int) -> list[Turn]:
    """Those of `turns[:end]` that the summary does not cover."""
    return turns[index_of(summary.through, turns) + 1 if summary else 0 : end]


def _with_summaries(note: Note, addition: Addition, now: Tail, turns: list[Turn]) -> Note:
    """New summaries are dropped if another writer has changed what they were made from."""
    then = addition.basis.note
    if not addition.summaries or (now.note.summary, now.note.revision) != (
        then.summary,
        then.revision,
    ):
        return note
    last = addition.summaries[-1]
    index = index_of(last.through, turns)
    if index < 0 or turns[index].end != last.end:
        return note
    return note._replace(summaries=(*note.summaries, *addition.summaries), fell_back=False)


def _has_real_arguments(turn: Turn) -> bool:
    if turn.status == "complete":
        return False
    return any(call.is_open and call.fingerprint for call in all_calls(turn.messages))


def _cut_at(tail: Tail, position: int, moves_turns: bool = False) -> Note:
    """The note once the log is cut there."""
    note = tail.note
    if position >= tail.cursor.end and not note.has_old_key:
        return note
    before = [turn for turn in tail.turns if turn.start < position]
    return note.before(position)._replace(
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
