"""A running turn as data. At every moment it is a transcript that can be stored and continued."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.messages import calls_of
from coldagent.stores.codec import new_id
from coldagent.tools.results import failure

Call = Mapping[str, Any]
Progress = Literal["not run", "started"]

_STAND_INS: dict[Progress, str] = {
    "not run": "This call was not run, because the turn was interrupted.",
    "started": "The turn was interrupted while this call ran, so its outcome is unknown. It may "
    "have taken effect, and will not be run again.",
}


@dataclass
class TurnState:
    question: list[BaseMessage]
    steps: list[BaseMessage] = field(default_factory=list)
    """The model's replies so far, each followed by its results or by why it was rejected."""
    id: str = field(default_factory=new_id)
    has_acted: bool = False
    """Whether a tool has started since the turn was last stored."""

    def begin_round(self, reply: AIMessage) -> None:
        """Add a reply that calls tools. Until a call has its result, a stand-in says why not."""
        self.steps += [reply, *(stand_in(call, "not run") for call in calls_of(reply))]

    def start(self, index: int, call: Call) -> None:
        self.settle(index, stand_in(call, "started"))
        self.has_acted = True

    def settle(self, index: int, result: BaseMessage) -> None:
        """What was noted about the call stays with it."""
        notes = {k: v for k, v in self.steps[index].response_metadata.items() if k != "progress"}
        if notes:
            result = result.model_copy(
                update={"response_metadata": notes | result.response_metadata}
            )
        self.steps[index] = result

    def reject(self, reply: AIMessage, reprompt: HumanMessage) -> None:
        self.steps += [reply, reprompt]

    @property
    def unstarted(self) -> dict[int, Call]:
        """The latest round's calls that have not run, by the index of their result."""
        calls = list(calls_in(self.steps))
        latest = max((at for at, step in enumerate(self.steps) if calls_of(step)), default=0)
        return {at: call for at, call in calls if at > latest and _has_not_run(self.steps[at])}

    @property
    def tool_steps(self) -> list[BaseMessage]:
        """The steps that are stored."""
        return [step for step in self.steps if step.type == "tool" or calls_of(step)]


def stand_in(call: Call, progress: Progress, **notes: object) -> BaseMessage:
    message = failure(call, _STAND_INS[progress])
    message.response_metadata = {"progress": progress, **notes}
    return message


def calls_in(steps: Sequence[BaseMessage]) -> Iterator[tuple[int, Call]]:
    """Each call, with the index of its result."""
    for at, step in enumerate(steps):
        yield from enumerate(calls_of(step), at + 1)


def earlier_result(
    steps: Sequence[BaseMessage], name: str, arguments: object
) -> BaseMessage | None:
    """What this very call gave when it ran among those steps, if it did."""
    same = (at for at, call in calls_in(steps) if (call["name"], call["args"]) == (name, arguments))
    return next((steps[at] for at in same if not _has_not_run(steps[at])), None)


def _has_not_run(result: BaseMessage) -> bool:
    return result.response_metadata.get("progress") == "not run"
