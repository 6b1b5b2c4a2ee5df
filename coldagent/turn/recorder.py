"""Storing a running turn: before each round of tools, after it, and when the turn ends.

A turn that is still running is stored with the status "interrupted", which stays true if the
process dies. Every save goes through `Recorder._save`.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation.calls import Call, calls_in, pending, with_calls, without_open_calls
from coldagent.conversation.pending_write import PendingWrite, StaleError
from coldagent.conversation.turn import StoredTurn, index_of, new_turn_id
from coldagent.errors import StoreError
from coldagent.flow import Flow, shielded
from coldagent.memory.history import History
from coldagent.prompt.parts import WindowEdge
from coldagent.response import Status, Usage
from coldagent.stores.codec import new_id
from coldagent.turn import approval
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.parent import ParentTurn
from coldagent.turn.resent import redacted
from coldagent.turn.start import TurnStart, saved_request
from coldagent.turn.stored_form import StoredForm

SUMMARY_CALLS = 4
"""Bounds how long one user waits while a backlog of turns is summarised."""
logger = logging.getLogger("coldagent")


class Recorder:
    """The recorder saves one running turn. Each write replaces the copy in the store."""

    def __init__(
        self,
        history: History | None,
        start: TurnStart,
        form: StoredForm,
        edge: WindowEdge,
        replies: list[AIMessage],
        parent: ParentTurn | None = None,
        summary_calls: int = SUMMARY_CALLS,
    ) -> None:
        """`history` is None for a stateless agent. The summary's model calls join `replies`."""
        self._history = history
        self._start = start
        self._form = form
        self._edge = edge
        self._replies = replies
        self._parent = parent
        self._summary_calls = summary_calls
        self._pending_write, self._borrowed = start.pending_write, start.borrowed
        self._can_rewrite = bool(history and history.log.store.can_trim)
        self._has_started_calls = self._has_written = self._has_ended = False
        self._answer: AIMessage | None = None

    def hand_to(self, blueprint: AgentBlueprint) -> None:
        """Record that this agent takes the rest of the turn."""
        self._start.turn = replace(self._start.turn, handed_to=blueprint.name)
        self._form.hides_remarks = bool(blueprint.output_guardrails)

    def before_round(self, steps: list[BaseMessage]) -> Flow[None]:
        """Save the turn before its calls run.

        Raises if they must not run: the store is down, or another request has the turn.
        """
        if self._can_rewrite:
            yield from self._claim(steps)
        self._has_started_calls = True

    def after_round(self) -> Flow[None]:
        """Save the results of a round of calls."""
        steps = self._start.state.steps
        if not self._can_rewrite:
            return
        if self._has_started_calls:
            with suppress(StaleError, StoreError):  # the next write reports such an error
                yield from self._write_or_merge(steps, None, "interrupted", {})
        elif self._start.request.answers:  # every call was declined
            yield from self._claim(steps)

    def finish(
        self, answer: AIMessage | None, status: Status, config: RunnableConfig
    ) -> Flow[StoredTurn | None]:
        """Save the turn's last state. Gives the stored turn, or None if nothing was stored."""
        request, steps = self._start.request, approval.reopened(self._start.state.steps)
        self._has_ended = True
        if pending(steps):
            answer, status = None, "interrupted"
        elif request.replace and not (answer or self._has_started_calls):
            return None
        try:
            return (yield from self._write_or_merge(steps, answer, status, config))
        except StaleError:
            if request.replace or status == "interrupted":
                raise
        return (yield from self._write_as_new_turn(answer, status))

    def after_failure(self) -> Flow[None]:
        """Store what became of the calls. A turn that fails before any call stores nothing."""
        steps = approval.reopened(self._start.state.steps)
        self._has_ended = True
        if (self._has_started_calls or self._has_written) and not self._answer:
            yield from _quietly(self._write_or_merge(steps, None, "interrupted", {}))

    def after_cancellation(self) -> Flow[None]:
        """Mark the turn as interrupted: the caller missed its answer, so a retry continues it."""
        if self._answer and self._can_rewrite:
            yield from _quietly(
                self._write(self._start.state.steps, self._answer, "interrupted", {})
            )

    def _claim(self, steps: list[BaseMessage]) -> Flow[None]:
        """Save the steps. If several requests answer the same call, all but the first fail."""
        is_answering = self._start.request.answers and not self._has_written
        try:
            stored = yield from self._write(steps, None, "interrupted", {})
        except StaleError:
            if not is_answering:
                raise
            stored = None
        if is_answering and not stored:
            raise approval.nothing_waits()

    def _write_or_merge(
        self,
        steps: list[BaseMessage],
        answer: AIMessage | None,
        status: Status,
        config: RunnableConfig,
    ) -> Flow[StoredTurn | None]:
        """Write the turn. If another request took it over, add only the results, and raise."""
        try:
            return (yield from self._write(steps, answer, status, config))
        except StaleError:
            if self._history and self._has_started_calls:
                yield from _add_outcomes(self._history, self._form.steps(steps))
            raise

    def _write(
        self,
        steps: list[BaseMessage],
        answer: AIMessage | None,
        status: Status,
        config: RunnableConfig,
    ) -> Flow[StoredTurn | None]:
        """Write the turn. An agent that runs as a tool also hands its steps to its parent."""
        if self._parent and self._parent.delegation:  # the parent's turn waits in its place
            self._parent.delegation.steps = self._form.steps(steps)
            if pending(steps) and not self._has_started_calls:
                return None
        return (yield from self._write_own_log(steps, answer, status, config))

    def _write_own_log(
        self,
        steps: list[BaseMessage],
        answer: AIMessage | None,
        status: Status,
        config: RunnableConfig,
    ) -> Flow[StoredTurn | None]:
        """Build the stored turn, summarise what leaves the window, and save both."""
        history, parent, pending_write = self._history, self._parent, self._pending_write
        can_wait = not (parent and parent.delegation)
        if not history or (parent and (yield from parent.was_erased())):
            return None
        # Old turns are replaced only once there is an answer. Until then they still hold the
        # steps that this turn borrowed, so those are not stored twice.
        if pending_write.replaces and not answer:
            pending_write = replace(pending_write, replaces=(), will_replace=True, summaries=())
        own_steps = steps[self._borrowed :] if pending_write.will_replace else steps
        turn = self._turn(own_steps, answer, status, can_wait)
        pending_write, summaries = yield from history.policy.evict_and_summarize(
            history.log,
            replace(
                pending_write,
                turns=[*(redacted(t, self._form.redactor) for t in pending_write.turns), turn],
                trims=self._has_ended,
            ),
            self._edge,
            config,
            self._summary_calls if status == "complete" else 0,
        )
        self._replies += summaries
        pending_write.turns[-1].usage = sum(map(Usage.of, self._replies), self._start.turn.usage)
        # If it were cancelled halfway, no one would know whether the store has it.
        return (yield from shielded(self._save(history, pending_write, answer)))

    def _save(
        self, history: History, pending_write: PendingWrite, answer: AIMessage | None
    ) -> Flow[StoredTurn | None]:
        """Send the write to the store, and keep what the next write needs to replace it."""
        try:
            stored = yield from history.save(pending_write)
        except StoreError:
            unconfirmed = *pending_write.unconfirmed, pending_write.turns[-1].version
            self._pending_write = replace(self._pending_write, unconfirmed=unconfirmed)
            raise
        if not stored:
            return None
        replaces = self._pending_write.replaces if pending_write.will_replace else ()
        self._pending_write = PendingWrite(stored.snapshot, [], stored.turn, replaces)
        self._has_written = True
        self._answer = answer
        return stored.turn

    def _turn(
        self, steps: list[BaseMessage], answer: AIMessage | None, status: Status, can_wait: bool
    ) -> StoredTurn:
        start, duration = self._start, 0.0
        messages, fingerprint = self._form.turn(steps, answer, status, can_wait, self._can_rewrite)
        if status != "complete" and start.turn.created_at:
            duration = (datetime.now(UTC) - start.turn.created_at).total_seconds()
        is_waiting = can_wait and status == "interrupted" and pending(steps)
        return replace(
            start.turn,
            messages=messages,
            status=status,
            request=saved_request(start, self._form.redactor) if is_waiting else None,
            fingerprint=fingerprint,
            is_generated=True,
            duration=round(duration, 3),
            version=new_id(),
        )

    def _write_as_new_turn(
        self, answer: AIMessage | None, status: Status
    ) -> Flow[StoredTurn | None]:
        """Store the answer as a new turn, because another request has taken this one over."""
        if not (self._history and answer):
            return None
        snapshot = yield from self._history.load()
        if index_of(self._start.turn.id, snapshot.turns) < 0:  # it was undone, or replaced
            return None
        self._start.turn = replace(self._start.turn, id=new_turn_id(snapshot.cursor.end))
        self._pending_write = PendingWrite(snapshot, [])
        return (yield from self._write_own_log([], answer, status, {}))


def _add_outcomes(history: History, steps: Sequence[BaseMessage]) -> Flow[None]:
    """Add these calls' results to a turn that another request took over while they ran."""
    outcomes = {call.id: call for call in calls_in(without_open_calls(steps)) if call.result}

    def with_outcome(call: Call) -> Call:
        if call.state != "started" or call.id not in outcomes:
            return call
        return replace(outcomes[call.id], provider_id=call.provider_id, at=call.at)

    for _ in history.log.attempts():
        snapshot = yield from history.load()
        for turn in history.own_turns(snapshot):
            if (messages := with_calls(turn.messages, with_outcome)) != turn.messages:
                updated = replace(turn, messages=messages, version=new_id())
                with suppress(StaleError):
                    yield from history.save(PendingWrite(snapshot, [updated], continues=turn))
                break
        else:
            return


def _quietly(write: Flow[StoredTurn | None]) -> Flow[None]:
    """Run a write without raising, so that the caller gets the error that ended the turn."""
    try:
        yield from write
    except StaleError:
        pass
    except Exception as error:
        logger.error("An interrupted turn was not brought up to date: %s.", type(error).__name__)
