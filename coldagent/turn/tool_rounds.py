"""Answering the model's tool calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from coldagent.events import Event, ToolCallEvent, ToolResultEvent
from coldagent.flow import Emitting, Flow, parallel
from coldagent.memory.calls import (
    Call,
    delegate_steps,
    paused_delegate,
    stand_in,
    unstarted,
    waiting,
)
from coldagent.messages import capped, text_of
from coldagent.response import ToolExecution
from coldagent.tools.results import failure
from coldagent.turn import approval, graph
from coldagent.turn.delegate import DelegationTool
from coldagent.turn.oversight import Delegation
from coldagent.turn.state import TurnState, earlier_result
from coldagent.turn.stop import Stop, StoppedError

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from langchain_core.messages import BaseMessage
    from langchain_core.runnables import RunnableConfig

    from coldagent.request import Caller
    from coldagent.tools.toolbox import Toolbox
    from coldagent.turn.oversight import Oversight


@dataclass
class ToolRounds:
    toolbox: Toolbox
    state: TurnState
    caller: Caller
    oversight: Oversight
    executions: list[ToolExecution]
    stop: Stop | None
    _inherited: Sequence[BaseMessage] = ()
    """The steps from before the turn failed. None of their calls runs again."""

    def go_on(self, config: RunnableConfig) -> Emitting[Event, None]:
        """Take up the steps of a turn that was paused or interrupted."""
        steps, open_ = self.state.steps, unstarted(self.state.steps)
        if graph.was_paused(steps, graph.task_in(config)):
            done = (step for at, step in enumerate(steps) if at not in open_)
            graph.skip_answers(sum(step.response_metadata.get("pauses", 0) for step in done))
            yield from self.answer(config)
        elif any(_was_asked_about(steps[at]) for at in open_) and not waiting(steps):
            yield from self.answer(config)
        else:
            self._inherited = list(steps)
            for at, call in open_.items():
                if _was_asked_about(steps[at]):
                    steps[at] = stand_in(call, "not run")

    def answer(self, config: RunnableConfig, broken: Collection[str] = ()) -> Emitting[Event, None]:
        """Give the latest round's calls their results, or a stand-in that waits for approval."""
        state, task, finished = self.state, graph.task_in(config), dict[int, ToolExecution]()
        calls, known = unstarted(state.steps), dict[int, "BaseMessage | None"]()
        inner = {index: delegate_steps(state.steps[index]) for index in calls}
        for index, call in list(calls.items()):  # one at a time, as a person may be asked
            known[index] = result = yield from self._instead(call, state.steps[index], broken)
            if result and _was_asked_about(result):
                state.settle(index, result)
                del calls[index]
            else:
                yield ToolCallEvent(call["id"], call["name"], call["args"])

        def answer_one(index: int) -> Flow[ToolResultEvent | None]:
            call, result, exception = calls[index], known[index], None
            if not result:
                result, exception = yield from self._run(index, call, inner[index], config)
            state.settle(index, result)
            if _was_asked_about(result):
                return None
            text, failed = text_of(capped(result)), getattr(result, "status", None) == "error"
            finished[index] = ToolExecution(call["name"], call["args"], text, failed, exception)
            return ToolResultEvent(call["id"], call["name"], text, failed)

        try:
            # In a graph they take turns, so that each gets the answer to its own `interrupt()`.
            for batch in [[index] for index in calls] if task else [list(calls)]:
                if self.stop and self.stop.is_set:
                    raise StoppedError
                for index in batch:
                    if not known[index]:
                        state.start(index, calls[index])
                yield from parallel([answer_one(index) for index in batch])
        finally:
            self.executions += [finished[index] for index in sorted(finished)]

    def _instead(
        self, call: Call, so_far: BaseMessage, broken: Collection[str]
    ) -> Flow[BaseMessage | None]:
        """The result of a call that is not to run now."""
        toolbox, oversight = self.toolbox, self.oversight
        if _was_asked_about(so_far):
            return approval.declined(call, so_far)
        if call["id"] in broken:
            return failure(call, "The arguments are not a valid JSON object.")
        if result := earlier_result(
            self._inherited, call["name"], oversight.redactor.value(call["args"])
        ):
            copy: dict[str, object] = {
                "tool_call_id": call["id"],
                "id": None,
                "response_metadata": {},
            }
            return result.model_copy(update=copy)
        verdict = yield from toolbox.verdict(
            call, self.caller, oversight.approvers, oversight.gates
        )
        if verdict != "ask":
            return None if verdict == "run" else verdict
        if oversight.can_pause:
            return stand_in(call, "waiting")
        return failure(call, "This call needs the user's approval, which cannot be asked for here.")

    def _run(
        self, index: int, call: Call, inner: list[BaseMessage], config: RunnableConfig
    ) -> Flow[tuple[BaseMessage, Exception | None]]:
        delegation = (
            Delegation(inner)
            if isinstance(self.toolbox.tool_named(call["name"]), DelegationTool)
            else None
        )
        for_tool = self.oversight._replace(delegation=delegation).added_to(config, self.caller)
        try:
            outcome = yield from self.toolbox.run(call, self.caller, for_tool)
        except Exception as error:
            if graph.is_pause(error):
                pauses = self.state.steps[index].response_metadata.get("pauses", 0) + 1
                notes = {"task": graph.task_in(config), "pauses": pauses}
                self.state.settle(index, stand_in(call, "not run", **notes))
            raise
        if delegation and not outcome[1] and waiting(delegation.steps):
            return paused_delegate(call, delegation.steps), None
        return outcome


def _was_asked_about(result: BaseMessage) -> bool:
    return result.response_metadata.get("progress") == "waiting"
