"""A running turn as data. At every moment it is a transcript that can be stored and continued."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.memory.calls import Call, calls_in, has_not_run, stand_in, with_notes
from coldagent.messages import calls_of


@dataclass
class TurnState:
    question: list[BaseMessage]
    steps: list[BaseMessage] = field(default_factory=list)
    """The model's replies so far, each followed by its results or by why it was rejected."""
    has_acted: bool = False
    """Whether a tool has started since the turn was last stored."""

    def begin_round(self, reply: AIMessage) -> None:
        self.steps += [reply, *(stand_in(call, "not run") for call in calls_of(reply))]

    def start(self, index: int, call: Call) -> None:
        self.settle(index, stand_in(call, "started"))
        self.has_acted = True

    def settle(self, index: int, result: BaseMessage) -> None:
        """How often a graph paused the call stays noted."""
        pauses = self.steps[index].response_metadata.get("pauses")
        keeps = pauses and "pauses" not in result.response_metadata
        self.steps[index] = with_notes(result, pauses=pauses) if keeps else result

    def reject(self, reply: AIMessage, reprompt: HumanMessage) -> None:
        self.steps += [reply, reprompt]

    @property
    def tool_steps(self) -> list[BaseMessage]:
        """The steps that are stored."""
        return [step for step in self.steps if step.type == "tool" or calls_of(step)]


def earlier_result(
    steps: Sequence[BaseMessage], name: str, arguments: object
) -> BaseMessage | None:
    """What this very call gave when it ran among those steps, if it did."""
    same = (at for at, call in calls_in(steps) if (call["name"], call["args"]) == (name, arguments))
    return next((steps[at] for at in same if not has_not_run(steps[at])), None)
