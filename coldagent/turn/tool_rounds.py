"""Answering the model's tool calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from coldagent.events import Event, ToolCallEvent, ToolResultEvent
from coldagent.flow import Emitting, Flow, parallel
from coldagent.messages import capped, text_of
from coldagent.response import ToolExecution
from coldagent.tools.results import failure
from coldagent.turn import graph
from coldagent.turn.state import Call, TurnState, earlier_result, stand_in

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
    inherited: Sequence[BaseMessage]
    """The steps from before the turn was interrupted. None of their calls runs again."""
    executions: list[ToolExecution] = field(default_factory=list)

    def answer(self, config: RunnableConfig, broken: Collection[str] = ()) -> Emitting[Event, None]:
        """Give the latest round's calls their results."""
        calls, known = self.state.unstarted, dict[int, "BaseMessage | None"]()
        for index, call in calls.items():  # one at a time, as an approval may be asked of a person
            yield ToolCallEvent(call["id"], call["name"], call["args"])
            known[index] = yield from self._instead(call, broken)
        task, finished = graph.task_in(config), dict[int, ToolExecution]()
        config = self.oversight.added_to(config, self.caller)

        def answer_one(index: int) -> Flow[ToolResultEvent]:
            call, result, exception = calls[index], known[index], None
            if not result:
                result, exception = yield from self._run(index, call, config, task)
            self.state.settle(index, result)
            text, failed = text_of(capped(result)), getattr(result, "status", None) == "error"
            finished[index] = ToolExecution(call["name"], call["args"], text, failed, exception)
            return ToolResultEvent(call["id"], call["name"], text, failed)

        try:
            # In a graph they take turns, so that each gets the answer to its own `interrupt()`.
            for batch in [[index] for index in calls] if task else [list(calls)]:
                for index in batch:
                    if not known[index]:
                        self.state.start(index, calls[index])
                yield from parallel([answer_one(index) for index in batch])
        finally:
            self.executions += [finished[index] for index in sorted(finished)]

    def resume_graph(self, config: RunnableConfig) -> Emitting[Event, None]:
        waiting = self.state.unstarted
        done = (step for at, step in enumerate(self.state.steps) if at not in waiting)
        graph.skip_answers(sum(step.response_metadata.get("pauses", 0) for step in done))
        return self.answer(config)

    def _instead(self, call: Call, broken: Collection[str]) -> Flow[BaseMessage | None]:
        """The result of a call that is not to run."""
        if call["id"] in broken:
            return failure(call, "The arguments are not a valid JSON object.")
        arguments = self.oversight.redactor.value(call["args"])
        if result := earlier_result(self.inherited, call["name"], arguments):
            copy: dict[str, object] = {
                "tool_call_id": call["id"],
                "id": None,
                "response_metadata": {},
            }
            return result.model_copy(update=copy)
        return (yield from self.toolbox.refusal(call, self.caller, self.oversight.approvers))

    def _run(
        self, index: int, call: Call, config: RunnableConfig, task: str | None
    ) -> Flow[tuple[BaseMessage, Exception | None]]:
        try:
            return (yield from self.toolbox.run(call, self.caller, config))
        except Exception as error:
            if graph.is_pause(error):
                pauses = self.state.steps[index].response_metadata.get("pauses", 0) + 1
                self.state.settle(index, stand_in(call, "not run", task=task, pauses=pauses))
            raise
