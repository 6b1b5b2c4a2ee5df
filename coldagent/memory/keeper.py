"""What an agent reads of a log, and what each of its writes adds and lets go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.config.sections import MemoryKeys
from coldagent.flow import Flow
from coldagent.memory.budget import Budget, Prompt
from coldagent.memory.log import Log, Tail
from coldagent.memory.measures import Tokens
from coldagent.memory.note import Note, Summary
from coldagent.memory.retention import Retention
from coldagent.memory.summary import Summarizer
from coldagent.memory.turns import Turn, extended, index_of, placed
from coldagent.stores.contract import Write, mark_of

MAX_SUMMARIES = 6
_SPARE_RECORDS = 10
_TYPICAL_MESSAGE_TOKENS = 24


@dataclass(frozen=True)
class Addition:
    """Turns to store, and what they were made from."""

    basis: Tail
    turns: list[Turn]
    continues: Turn | None = None
    """The interrupted turn with whose messages the first of `turns` begins."""
    summaries: Sequence[Summary] = ()

    def after(self, tail: Tail, can_cut: bool) -> tuple[list[Turn], list[Turn]]:
        """The tail's turns that stay, and those to write after them."""
        turns, old = self.turns, self.continues
        if not (old and tail.turns and (tail.turns[-1].id, tail.cursor.end) == (old.id, old.end)):
            return tail.turns, placed(turns, tail.cursor.end)
        if can_cut:
            return tail.turns[:-1], placed(turns, old.start)
        rest = replace(turns[0], messages=turns[0].messages[len(old.messages) :])
        return tail.turns, placed([rest], old.end)


@dataclass(frozen=True)
class Keeper:
    keys: MemoryKeys
    budget: Budget
    summarizer: Summarizer | None

    def read(self, log: Log) -> Flow[Tail]:
        budget = self.budget
        records = (budget.max_tokens or 0) // _TYPICAL_MESSAGE_TOKENS or budget.limit
        return log.tail(records + _SPARE_RECORDS, self._suffices)

    def with_cut(
        self, addition: Addition, prompt: Prompt, config: RunnableConfig, batches: int | None
    ) -> Flow[tuple[Addition, list[AIMessage]]]:
        """Settle where the next window begins, and summarise what comes before it."""
        if not self.budget.evict_to:
            return addition, []
        tail, summaries, replies = addition.basis, list[Summary](), list[AIMessage]()
        turns = extended(*addition.after(tail, can_cut=True))
        start = self.budget.next_start(turns, prompt)
        if self.summarizer:
            old = tail.note.summary
            evicted = turns[index_of(old.through, turns) + 1 if old else 0 : start]
            summaries, replies = yield from self.summarizer.fold(old, evicted, config, batches)
        new = [*addition.turns[:-1], replace(addition.turns[-1], window_from=turns[start].id)]
        return replace(addition, turns=new, summaries=summaries), replies

    def add(self, log: Log, addition: Addition) -> Flow[bool]:
        """False if the conversation was erased meanwhile."""
        return log.change(
            addition.basis, partial(self._adding, log, addition), lambda: self.read(log)
        )

    def undo(self, log: Log) -> Flow[Turn | None]:
        def read() -> Flow[Tail]:
            return log.tail(_SPARE_RECORDS, lambda tail: bool(tail.turns))

        def plan(now: Tail) -> Write | None:
            # If it is gone, an attempt whose reply was lost, or another caller, removed it.
            at = index_of(tail.turns[-1].id, now.turns)
            return self._removing(log, now, now.turns[at : at + 1]) if at >= 0 else None

        if (tail := (yield from read())).turns:
            yield from log.change(tail, plan, lambda: self.read(log))
        return tail.turns[-1] if tail.turns else None

    def remove_member(self, log: Log) -> Flow[None]:
        """Remove one user's part of a shared conversation."""

        def plan(now: Tail) -> Write | None:
            theirs = [turn for turn in now.turns if turn.member == member]
            others = tuple(each for each in now.note.summaries if member not in each.members)
            if theirs or others != now.note.summaries:
                return self._removing(
                    log, now._replace(note=now.note._replace(summaries=others)), theirs
                )
            return None

        member = log.address.member
        yield from log.change((yield from log.whole()), plan, log.whole)

    def _suffices(self, tail: Tail) -> bool:
        turns, summaries = tail.turns, tail.note.summaries
        if self.keys.recall or not self.budget.is_filled_by(turns):
            return False
        if self.summarizer and not (summaries and index_of(summaries[-1].through, turns) >= 0):
            return False
        retention = tail.retention.stated_by(self.keys, tail.length)
        return retention.oldest_in_tokens(turns, Tokens(self.budget.counter)) > 0

    def _adding(self, log: Log, addition: Addition, now: Tail) -> Write | None:
        if now.cursor.was_erased_since(addition.basis.cursor):
            return None
        older, new = addition.after(now, log.store.can_trim)
        turns, note, keep_from = extended(older, new), now.note._replace(has_old_key=False), 0
        then = addition.basis.note
        if addition.summaries and (note.summary, note.revision) == (then.summary, then.revision):
            last = addition.summaries[-1]
            if (at := index_of(last.through, turns)) >= 0 and turns[at].end == last.end:
                note = note._replace(summaries=(*note.summaries, *addition.summaries))
        if log.store.can_trim:
            retention = self._counting(
                now.retention.stated_by(self.keys, now.length), turns[-len(new) :], now
            )
            keep_from = retention.keep_from(turns, Tokens(self.budget.counter))
            note = note._replace(retention=retention)
        if self.summarizer:
            summaries, keep_from = _fallbacks(note.summaries, keep_from)
            note = note._replace(summaries=summaries if log.store.can_trim else summaries[-1:])
        records = log.encoded(new)
        # Another writer's turn must not land within this one, or under this summary.
        is_alone = new[0].messages[0].type != "human" or new[0].start < now.cursor.end
        is_alone |= bool(note.summary and note.summary.end > now.cursor.end)
        return Write(
            now.cursor,
            records,
            None if note == now.note else log.encoded_note(note),
            keep_from,
            new[0].start if is_alone else None,
            self.keys.ttl or now.retention.ttl,
            mark_of(records[0]),
        )

    def _removing(self, log: Log, now: Tail, gone: list[Turn]) -> Write:
        at = gone[0].start if gone else now.cursor.end
        later = now.turns[index_of(gone[0].id, now.turns) :] if gone else []
        ids = {turn.id for turn in gone}
        kept = placed([turn for turn in later if turn.id not in ids], at)
        summaries = tuple(summary for summary in now.note.summaries if summary.end <= at)
        bulky = tuple(each for each in now.retention.bulky if each[0] < at)
        retention = self._counting(now.retention._replace(bulky=bulky), kept, now)
        note = Note(retention, summaries, now.note.revision + bool(kept))
        is_empty = at == now.first and not kept and not summaries
        return Write(
            now.cursor, log.encoded(kept), b"" if is_empty else log.encoded_note(note), at=at
        )

    def _counting(self, retention: Retention, new: list[Turn], now: Tail) -> Retention:
        window = None if self.budget.max_tokens else self.budget.limit
        return retention.counting(new, window, now.first) if new else retention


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
