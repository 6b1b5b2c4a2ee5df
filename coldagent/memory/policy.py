"""Decides which turns to read, what goes into a prompt, and when to summarise and store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.calls import all_calls
from coldagent.conversation.header import ConversationHeader, Summary
from coldagent.conversation.holds import holds_after, live
from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.pending_write import Layout, PendingWrite
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import StoredTurn, extended, index_of, placed
from coldagent.conversation.writing import change
from coldagent.flow import Flow
from coldagent.memory.summary import Summarizer
from coldagent.messages.content import text_of
from coldagent.prompt.budget import Budget, Prompt, PromptParts, WindowEdge
from coldagent.prompt.measures import Tokens
from coldagent.stores.contract import EVERYTHING, Write, mark_of, unescape

if TYPE_CHECKING:
    from coldagent.recall.search import RecallSearch

MAX_SUMMARIES = 6
_TITLE_CHARACTERS = 60
_SPARE_RECORDS = 10
_TYPICAL_MESSAGE_TOKENS = 24


class Stored(NamedTuple):
    """The result of a write: the turn as stored, and the conversation with it."""

    turn: StoredTurn
    snapshot: Snapshot
    """Untrimmed. If it lacks another writer's turn, a write based on it is rejected."""


@dataclass(frozen=True)
class MemoryPolicy:
    """A policy applies an agent's memory settings to each read and write of a conversation."""

    keys: MemoryKeys
    budget: Budget
    summarizer: Summarizer | None
    recall_search: "RecallSearch | None"

    def prompt(
        self, log: Log, past: Snapshot, parts: PromptParts
    ) -> Flow[tuple[PromptParts, Prompt]]:
        """Add the history, profile, summary and recalled turns to `parts`, and build a prompt."""
        budget, recall_search = self.budget, self.recall_search
        summary = past.header.summary if budget.summary_tokens else None
        parts = parts._replace(
            turns=past.turns,
            personal=past.profile.system_text,
            summary=summary.text if summary else "",
        )
        if not (recall_search and (recall_search.spans_conversations or past.start > past.first)):
            prompt = budget.prompt(parts)
            if not (recall_search and (prompt.window.start or prompt.window.abridged)):
                return parts, prompt
        question = text_of(parts.question[-1])
        room = budget.max_tokens or budget.recall_tokens
        found = yield from recall_search.recall(log, past, question, room)
        parts = parts._replace(found=found, conversation=unescape(log.address.conversation))
        return parts, budget.prompt(parts)

    def read(self, log: Log, before: str | None = None) -> Flow[Snapshot]:
        """Read enough history for the next turn, or for one that replaces the turn `before`."""

        def suffices(snapshot: Snapshot) -> bool:
            own = (
                hold for hold in live(snapshot.header.holds) if hold.member == log.address.member
            )
            if any(index_of(hold.turn_id, snapshot.turns) < 0 for hold in own):
                return False
            if not before:
                return self._covers(snapshot)
            at = index_of(before, snapshot.turns)
            return at >= 0 and self._covers(snapshot.before(at))

        return log.snapshot(self._first_read, suffices)

    def missing_summaries(
        self, past: Snapshot, batches: int, config: RunnableConfig
    ) -> Flow[tuple[list[Summary], list[AIMessage]] | None]:
        """Summarise turns that are in neither the summary nor the window. None if there are none.

        An edit or an undo leaves such turns when it goes back to an earlier summary.
        """
        if not (self.summarizer and past.header.fell_back):
            return None
        summary = past.header.summary
        missing = _unsummarized(summary, past.turns, self.budget.resumed_at(past.turns))
        if not missing:
            return None
        return (yield from self.summarizer.summarize(summary, missing, config, batches))

    def evict_and_summarize(
        self,
        log: Log,
        pending_write: PendingWrite,
        edge: WindowEdge,
        config: RunnableConfig,
        batches: int | None,
    ) -> Flow[tuple[PendingWrite, list[AIMessage]]]:
        """Settle where the next window begins, and summarise what comes before it."""
        if not self.budget.evict_to:
            return pending_write, []
        summaries, replies = list(pending_write.summaries), list[AIMessage]()
        layout = pending_write.laid_out(pending_write.basis, log.store.can_trim)
        turns = extended(layout.unchanged, layout.written)
        start = self.budget.next_start(turns, edge)
        if self.summarizer and batches != 0:
            stored = header_cut_at(pending_write.basis, layout.written[0].start).summary
            old = summaries[-1] if summaries else stored
            evicted = _unsummarized(old, turns, start)
            new, replies = yield from self.summarizer.summarize(old, evicted, config, batches)
            summaries += new
        last = replace(pending_write.turns[-1], window_from=turns[start].id)
        turns = [*pending_write.turns[:-1], last]
        return replace(pending_write, turns=turns, summaries=summaries), replies

    def add(self, log: Log, pending_write: PendingWrite) -> Flow[Stored | None]:
        """Store the turns. Return None if the conversation was erased meanwhile."""
        basis, stored = pending_write.basis, None
        oldest = next(filter(None, (*pending_write.replaces, pending_write.continues)), None)

        def reaches_oldest(snapshot: Snapshot) -> bool:
            at = index_of(oldest.id, snapshot.turns) if oldest else -1
            return at > 0 and self._covers(
                snapshot.before(at) if pending_write.replaces else snapshot
            )

        def reread() -> Flow[Snapshot]:
            if not oldest:
                return self.read(log)
            # Later turns are written again, so their metadata must not come from the cache.
            return log.fresh(self._first_read, reaches_oldest)

        def plan(now: Snapshot) -> Write | None:
            nonlocal stored
            if now.cursor.was_erased_since(basis.cursor):
                return None
            write, stored = self._adding(log, pending_write, now)
            return write

        is_last = not oldest or index_of(oldest.id, basis.turns) == len(basis.turns) - 1
        now = basis if is_last else (yield from reread())
        return stored if (yield from change(log, now, plan, reread)) else None

    def undo(self, log: Log) -> Flow[StoredTurn | None]:
        def read() -> Flow[Snapshot]:
            return log.fresh(_SPARE_RECORDS, lambda snapshot: bool(snapshot.turns))

        def plan(now: Snapshot) -> Write | None:
            # If it is gone, an attempt whose reply was lost, or another caller, removed it.
            at = index_of(snapshot.turns[-1].id, now.turns)
            return self._removing(log, now, now.turns[at : at + 1]) if at >= 0 else None

        def reread() -> Flow[Snapshot]:
            return log.fresh(_SPARE_RECORDS, lambda now: now.start <= snapshot.turns[-1].start)

        if (snapshot := (yield from read())).turns:
            yield from change(log, snapshot, plan, reread)
        return snapshot.turns[-1] if snapshot.turns else None

    def remove_member(self, log: Log) -> Flow[None]:
        """Remove one user's part of a shared conversation."""

        def plan(now: Snapshot) -> Write | None:
            theirs = [turn for turn in now.turns if turn.member == member]
            others = tuple(each for each in now.header.summaries if member not in each.members)
            if not theirs and others == now.header.summaries:
                return None
            return self._removing(
                log, now._replace(header=now.header._replace(summaries=others)), theirs
            )

        member = log.address.member
        yield from change(log, (yield from log.whole()), plan, log.whole)

    @property
    def _first_read(self) -> int:
        records = (self.budget.max_tokens or 0) // _TYPICAL_MESSAGE_TOKENS or self.budget.limit
        return records + _SPARE_RECORDS

    def _covers(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot has the window, unsummarised turns and all that tokens retain."""
        turns, summaries = snapshot.turns, snapshot.header.summaries
        if not self.budget.is_filled_by(turns):
            return False
        if self.summarizer and not (summaries and index_of(summaries[-1].through, turns) >= 0):
            return False
        retention = snapshot.retention.stated_by(self.keys, snapshot.length)
        return retention.oldest_in_tokens(turns, Tokens(self.budget.counter).size) > 0

    def _adding(self, log: Log, pending_write: PendingWrite, now: Snapshot) -> tuple[Write, Stored]:
        layout = pending_write.laid_out(now, log.store.can_trim)
        turns, start = extended(layout.unchanged, layout.written), layout.written[0].start
        header = header_cut_at(now, start, layout.moves_turns)
        keep_from = 0
        header = _with_summaries(header, pending_write, now, turns)
        if log.store.can_trim:
            header, keep_from = self._retained(header, pending_write, layout, now, turns)
        if self.summarizer:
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
        origin = header.origin if now.cursor.end else turns[0].id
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

    def _removing(self, log: Log, now: Snapshot, gone: list[StoredTurn]) -> Write:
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
        is_empty = at == now.first and not (kept or header.summaries or header.title)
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


def _unsummarized(summary: Summary | None, turns: list[StoredTurn], end: int) -> list[StoredTurn]:
    """Those of `turns[:end]` that the summary does not cover."""
    return turns[index_of(summary.through, turns) + 1 if summary else 0 : end]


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


def _has_real_arguments(turn: StoredTurn) -> bool:
    if turn.status == "complete":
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
