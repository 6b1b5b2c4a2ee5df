"""Decides which turns to read, what goes into a prompt, and when to summarise and store."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.header import Summary
from coldagent.conversation.holds import live
from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.pending_write import PendingWrite
from coldagent.conversation.profile import UserProfile
from coldagent.conversation.turn import StoredTurn, extended, index_of, position_in
from coldagent.conversation.writing import change
from coldagent.flow import Flow
from coldagent.memory.spans import span
from coldagent.memory.summary import Summarizer
from coldagent.memory.write_planner import Stored, WritePlanner, header_cut_at
from coldagent.messages.content import text_of
from coldagent.prompt.budget import Budget
from coldagent.prompt.measures import Tokens
from coldagent.prompt.parts import Prompt, PromptParts, WindowEdge
from coldagent.stores.contract import Write, unescape

if TYPE_CHECKING:
    from coldagent.recall.search import RecallSearch

_SPARE_RECORDS = 10
_TYPICAL_MESSAGE_TOKENS = 24


@dataclass(frozen=True)
class MemoryPolicy:
    """A policy applies an agent's memory settings to each read and write of a conversation."""

    keys: MemoryKeys
    budget: Budget
    summarizer: Summarizer | None
    recall_search: "RecallSearch | None"

    def prompt(
        self, log: Log, past: Snapshot, parts: PromptParts, has_turns: bool = False
    ) -> Flow[tuple[PromptParts, Prompt]]:
        """Add the history, profile, summary and recalled turns to `parts`, and build a prompt.

        With `has_turns`, `parts` holds the caller's own version of the history already.
        """
        budget, recall_search = self.budget, self.recall_search
        summary = past.header.summary if budget.summary_tokens else None
        parts = parts._replace(
            turns=parts.turns if has_turns else past.turns,
            personal=past.profile.system_text,
            facts=past.profile.facts,
            summary=summary.text if summary else "",
        )
        if not (recall_search and (recall_search.spans_conversations or past.start > past.first)):
            prompt = budget.prompt(parts)
            if not (recall_search and (prompt.window.start or prompt.window.abridged)):
                return parts, prompt
        question = text_of(parts.question[-1])
        room = budget.max_tokens or budget.recall_tokens
        search = recall_search.recall(log, past, question, room, parts.today)
        found = yield from span("recall", search, lambda found: {"messages_found": len(found)})
        parts = parts._replace(found=found, conversation=unescape(log.address.conversation))
        return parts, budget.prompt(parts)

    def read(
        self, log: Log, before: str | None = None, reaches: Callable[[Snapshot], bool] | None = None
    ) -> Flow[Snapshot]:
        """Read enough history for the next turn, or for one that replaces the turn `before`.

        `reaches` says whether a snapshot goes back far enough for the caller.
        """

        def suffices(snapshot: Snapshot) -> bool:
            if reaches and not reaches(snapshot):
                return False
            own = (
                hold for hold in live(snapshot.header.holds) if hold.member == log.address.member
            )
            if any(index_of(hold.turn_id, snapshot.turns) < 0 for hold in own):
                return False
            if not before:
                return self._covers(snapshot)
            at = index_of(before, snapshot.turns)
            return at >= 0 and self._covers(snapshot.before(at))

        return span("read_memory", log.snapshot(self._first_read, suffices), _read_counts)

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

    def without_gap(self, past: Snapshot, batches: int, config: RunnableConfig) -> Flow[Snapshot]:
        """The past with its `missing_summaries`, for one prompt. The next write stores its own."""
        if not (made := (yield from self.missing_summaries(past, batches, config))):
            return past
        summaries = (*past.header.summaries, *made[0])
        return past._replace(header=past.header._replace(summaries=summaries))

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
        return span(
            "write_memory",
            self._add(log, pending_write),
            lambda stored: {
                "stored": stored is not None,
                "status": pending_write.turns[-1].status,
                "new_summaries": len(pending_write.summaries),
            },
        )

    def _add(self, log: Log, pending_write: PendingWrite) -> Flow[Stored | None]:
        basis, stored = pending_write.basis, None
        rewritten = filter(None, (*pending_write.replaces[:1], pending_write.continues))
        oldest = min(rewritten, key=lambda turn: turn.start, default=None)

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
            write, stored = self._planner.adding(log, pending_write, now)
            return write

        is_last = not oldest or index_of(oldest.id, basis.turns) == len(basis.turns) - 1
        now = basis if is_last else (yield from reread())
        if not (yield from change(log, now, plan, reread)):
            return None
        if pending_write.replaces and basis.profile.facts:
            yield from log.change_profile(partial(_after_replace, pending_write))
        return stored

    def undo(self, log: Log) -> Flow[StoredTurn | None]:
        def read() -> Flow[Snapshot]:
            return log.fresh(_SPARE_RECORDS, lambda snapshot: bool(snapshot.turns))

        def plan(now: Snapshot) -> Write | None:
            # If it is gone, an attempt whose reply was lost, or another caller, removed it.
            at = index_of(snapshot.turns[-1].id, now.turns)
            return self._planner.removing(log, now, now.turns[at : at + 1]) if at >= 0 else None

        def reread() -> Flow[Snapshot]:
            return log.fresh(_SPARE_RECORDS, lambda now: now.start <= snapshot.turns[-1].start)

        if (snapshot := (yield from read())).turns:
            yield from change(log, snapshot, plan, reread)
            yield from log.remove_facts_of(snapshot.turns[-1:])
        return snapshot.turns[-1] if snapshot.turns else None

    def delete(self, log: Log, turn_id: str) -> Flow[bool]:
        """Remove a turn, and every summary that may cover it. False if it is unknown here."""
        position = yield from log.find(turn_id)

        def read() -> Flow[Snapshot]:
            if position is None:
                return log.head()
            return log.fresh(_SPARE_RECORDS, lambda now: index_of(turn_id, now.turns) > 0)

        def plan(now: Snapshot) -> Write | None:
            at = index_of(turn_id, now.turns)
            if at >= 0 and log.address.member in ("", now.turns[at].member):
                # Summaries from version 0.1.0 have no position, only the id of their last turn.
                covered = {turn.id for turn in now.turns[at:]}
                kept = tuple(s for s in now.header.summaries if s.end or s.through not in covered)
                now = now._replace(header=now.header._replace(summaries=kept))
                return self._planner.removing(log, now, [now.turns[at]])
            if was_trimmed and now.header.summaries:
                header = now.header._replace(summaries=(), fell_back=True)
                return Write(now.cursor, [], log.encoded_header(header), erases=True)
            return None

        snapshot = yield from read()
        written_at = position_in(turn_id)
        was_trimmed = position is None and written_at is not None and written_at < snapshot.first
        yield from log.remove_facts(lambda fact: fact.turn_id == turn_id)
        return (yield from change(log, snapshot, plan, read)) or was_trimmed

    def remove_member(self, log: Log) -> Flow[None]:
        """Remove one user's part of a shared conversation."""

        def plan(now: Snapshot) -> Write | None:
            theirs = [turn for turn in now.turns if turn.member == member]
            others = tuple(each for each in now.header.summaries if member not in each.members)
            threads = tuple(each for each in now.header.threads if each[0] != member)
            header = now.header._replace(summaries=others, threads=threads)
            if not theirs and header == now.header:
                return None
            return self._planner.removing(log, now._replace(header=header), theirs)

        member = log.address.member
        yield from change(log, (yield from log.whole()), plan, log.whole)

    @property
    def _planner(self) -> WritePlanner:
        return WritePlanner(self.keys, self.budget, summarizes=self.summarizer is not None)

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


def _read_counts(snapshot: Snapshot) -> dict[str, object]:
    return {
        "messages_stored": snapshot.length,
        "turns_read": len(snapshot.turns),
        "facts": len(snapshot.profile.facts),
        "has_summary": snapshot.header.summary is not None,
    }


def _after_replace(write: PendingWrite, profile: UserProfile) -> UserProfile:
    """Replaced turns lose their facts, except those that the new question states again."""
    gone = {turn.id for turn in write.replaces} - {turn.id for turn in write.turns}
    new = write.turns[-1]
    question = "" if new.is_private else " ".join(text_of(new.messages[0]).split())
    facts = []
    for fact in profile.facts:
        if fact.turn_id not in gone:
            facts.append(fact)
        elif fact.text in question:
            facts.append(replace(fact, turn_id=new.id))
    return profile.with_only(facts)


def _unsummarized(summary: Summary | None, turns: list[StoredTurn], end: int) -> list[StoredTurn]:
    """Those of `turns[:end]` that the summary does not cover."""
    return turns[index_of(summary.through, turns) + 1 if summary else 0 : end]
