"""Running the model's tool calls, and pausing those that need the user's approval."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from coldagent.conversation.calls import (
    Call,
    all_calls,
    calls_in,
    has_approved_effect,
    latest_round,
    needs_answer,
    pending,
    with_calls,
    without_open_calls,
)
from coldagent.errors import ConfigError
from coldagent.events import Event, ToolCallEvent, ToolResultEvent
from coldagent.flow import Emitting, Flow, parallel, with_variable
from coldagent.memory.tools import RunningTurn, running_turn
from coldagent.messages.content import capped, text_of
from coldagent.response import ToolExecution
from coldagent.tools.results import failure
from coldagent.turn import graph
from coldagent.turn.delegate import DelegationTool
from coldagent.turn.parent import Delegation
from coldagent.turn.stop import Stop, StoppedError

if TYPE_CHECKING:
    from collections.abc import Collection

    from langchain_core.messages import AIMessage
    from langchain_core.runnables import RunnableConfig

    from coldagent.request import Caller
    from coldagent.tools.toolbox import Toolbox
    from coldagent.turn.parent import ParentTurn
    from coldagent.turn.recorder import Recorder
    from coldagent.turn.state import TurnState


@dataclass
class ToolRounds:
    """This class runs a turn's tool calls, and has each round stored before and after it runs."""

    toolbox: Toolbox
    state: TurnState
    recorder: Recorder
    caller: Caller
    as_parent: ParentTurn
    running: RunningTurn
    executions: list[ToolExecution]
    stop: Stop | None

    def begin(
        self, reply: AIMessage, broken: Collection[str], config: RunnableConfig
    ) -> Emitting[Event, None]:
        """Run a reply's calls. `broken` has the provider's ids of those with bad arguments."""
        calls = self.state.begin_round(reply, self.as_parent.redactor)
        return self._run_round(calls, config, broken)

    def resume(self, config: RunnableConfig) -> Emitting[Event, None]:
        """Finish the round that the user's approval, or a graph's `interrupt()`, had paused."""
        steps = self.state.steps
        calls = [call for call in latest_round(steps) if call.at >= self.state.inherited]
        is_replayed = graph.was_paused(steps, graph.task_in(config))
        if is_replayed or (pending(steps) and graph.task_in(config)):
            graph.skip_answers(sum(call.pauses for call in calls_in(steps) if not call.task))
        if pending(steps):
            return
        if is_replayed:
            calls = [call for call in calls if call.task or call.was_skipped]
        else:
            calls = [call for call in calls if call.state in ("approved", "declined")]
        yield from self._run_round(calls, config)

    def _run_round(
        self, asked: list[Call], config: RunnableConfig, broken: Collection[str] = ()
    ) -> Emitting[Event, None]:
        calls, executions = list[Call](), dict[int, ToolExecution]()
        for call in asked:  # one at a time, as a person may be asked
            decided = yield from self._decide(call, broken)
            if decided is not None:
                call = decided
                self.state.update(call)
            if call.state != "waiting" or call.task:
                calls.append(call)
                yield ToolCallEvent(call.id, call.name, call.arguments)

        def finish_one(call: Call) -> Flow[ToolResultEvent | None]:
            exception = None
            if _is_to_run(call):
                call, exception = yield from self._run(call, calls, config)
                self.state.update(call)
            if not call.result:  # a delegate waits for approval
                return None
            text, failed = text_of(capped(call.result)), call.state != "done"
            executions[call.at] = ToolExecution(call.name, call.arguments, text, failed, exception)
            return ToolResultEvent(call.id, call.name, text, failed)

        # In a graph, calls run one by one, so that each gets the answer to its own `interrupt()`.
        batches = [[call] for call in calls] if graph.task_in(config) else [calls]
        try:
            for batch in batches:
                if self.stop and self.stop.is_set:
                    raise StoppedError
                yield from self._start([call for call in batch if _is_to_run(call)])
                yield from parallel([finish_one(call) for call in batch])
        finally:
            self.executions += [executions[at] for at in sorted(executions)]
        if not pending(self.state.steps):  # a turn that must wait is stored next anyway
            yield from self.recorder.after_round()

    def _decide(self, call: Call, broken: Collection[str]) -> Flow[Call | None]:
        """Decide whether a call runs, waits for approval, or gets a result without running.

        Returns the call with that decision, or None if the user has already decided.
        """
        as_parent, asked = self.as_parent, call.as_asked
        if call.state in ("approved", "declined"):
            return None
        if call.provider_id in broken:
            return call.finished(failure(asked, "The arguments are not a valid JSON object."))
        inherited = calls_in(self.state.steps[: self.state.inherited], f"{call.id}.")
        for earlier in reversed(inherited):
            if (earlier.has_run or earlier.delegate_steps) and earlier.is_repeated_by(call):
                call = replace(call, delegate_steps=earlier.delegate_steps)
                if earlier.has_run:
                    return replace(
                        earlier,
                        provider_id=call.provider_id,
                        arguments=call.arguments,
                        at=call.at,
                        pauses=0,
                    )
                break
        verdict = yield from self.toolbox.verdict(
            asked, self.caller, as_parent.approvers, as_parent.needs_approval
        )
        if verdict == "run":
            return call
        if verdict != "ask":
            return call.finished(verdict)
        if as_parent.can_pause:
            return call.moved_to("waiting")
        reason = "This call needs the user's approval, which cannot be asked for here."
        return call.finished(failure(asked, reason))

    def _start(self, calls: list[Call]) -> Flow[None]:
        """Store the calls as started before they run, so that a retry does not run them again."""
        if not calls:
            return
        steps = list(self.state.steps)
        for call in calls:
            inner = with_calls(call.delegate_steps, _started_if_approved)
            steps[call.at] = replace(call.moved_to("started"), delegate_steps=inner).message()
        yield from self.recorder.before_round(steps)
        self.state.steps[:] = steps

    def _run(
        self, call: Call, round_: list[Call], config: RunnableConfig
    ) -> Flow[tuple[Call, Exception | None]]:
        delegation = None
        if isinstance(self.toolbox.tool_named(call.name), DelegationTool):
            delegation = Delegation(list(call.delegate_steps))
        for_tool = self.as_parent._replace(delegation=delegation).added_to(config, self.caller)
        run_tool = self.toolbox.run(call.as_asked, self.caller, for_tool)
        try:
            result, exception = yield from cast(
                "Flow[Any]", with_variable(running_turn, self.running, run_tool)
            )
        except BaseException as error:
            if graph.is_pause(error):
                self._wait_for_graph(call, round_, graph.task_in(config))
            elif delegation and any(map(has_approved_effect, all_calls(delegation.steps))):
                steps = without_open_calls(delegation.steps)
                self.state.update(replace(call.moved_to("started"), delegate_steps=steps))
            raise
        steps = delegation.steps if delegation else []
        if pending(steps) and not exception:
            return replace(call.moved_to("waiting"), delegate_steps=steps), None
        if not any(map(has_approved_effect, all_calls(steps))):
            steps = []
        return replace(call.finished(result), delegate_steps=without_open_calls(steps)), exception

    def _wait_for_graph(self, paused: Call, round_: list[Call], task: str | None) -> None:
        """Mark the paused call and those after it as waiting, so that their arguments are kept."""
        if any(map(_involves_the_user, all_calls(self.state.steps))):
            self.state.update(paused.skipped())
            # A graph hands out answers by position, so one could go to the wrong question.
            raise ConfigError(
                f"The tool {paused.name} called interrupt() in a turn in which a call needs "
                "approval. Ask the user in one of those two ways only."
            )
        for call in round_:
            if call.at >= paused.at and _is_to_run(call):
                pauses = call.pauses + 1 if call is paused else call.pauses
                waits = replace(call.moved_to("waiting"), task=task, pauses=pauses)
                self.state.update(waits if task else call.skipped())


def _is_to_run(call: Call) -> bool:
    return call.is_open or call.was_skipped


def _involves_the_user(call: Call) -> bool:
    return needs_answer(call) or call.user_approved or call.state == "declined"


def _started_if_approved(call: Call) -> Call:
    return call.moved_to("started") if call.state == "approved" else call
