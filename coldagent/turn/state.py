"""A running turn as data. At every moment it is a transcript that can be stored and continued."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.memory.redaction import Redactor
from coldagent.memory.turns import Turn
from coldagent.messages import calls_of, text_of
from coldagent.stores.codec import new_id
from coldagent.tools.results import failure

_NOT_RUN = "This call was not run, because the turn was interrupted."
_UNKNOWN = (
    "The turn was interrupted while this call ran, so its outcome is unknown. It may have taken "
    "effect, and will not be run again."
)


@dataclass
class TurnState:
    question: list[BaseMessage]
    steps: list[BaseMessage] = field(default_factory=list)
    """The model's replies so far, each followed by its results or by why it was rejected."""
    id: str = field(default_factory=new_id)
    has_acted: bool = False
    """Whether a tool has started since the turn was last stored."""

    @classmethod
    def after(cls, latest: Turn | None, question: list[BaseMessage], redactor: Redactor) -> Self:
        """With the steps of the latest turn, if that was this question and was interrupted."""
        if latest and latest.status == "interrupted":
            asked, steps = latest.messages[0], latest.messages[1:]
            if redactor.message(question[-1]).content == asked.content:
                return cls(question, steps)
        return cls(question)

    def begin_round(self, reply: AIMessage) -> range:
        """Add a reply that calls tools. Gives the indices of their results."""
        self.steps += [reply, *(failure(call, _NOT_RUN) for call in calls_of(reply))]
        return range(len(self.steps) - len(calls_of(reply)), len(self.steps))

    def start(self, index: int, call: Mapping[str, Any]) -> None:
        self.steps[index], self.has_acted = failure(call, _UNKNOWN), True

    def reject(self, reply: AIMessage, reprompt: HumanMessage) -> None:
        self.steps += [reply, reprompt]

    @property
    def tool_steps(self) -> list[BaseMessage]:
        """The steps that are stored."""
        return [step for step in self.steps if step.type == "tool" or calls_of(step)]


def earlier_result(turn: Turn, name: str, arguments: object) -> BaseMessage | None:
    """What this very call gave when it ran in that turn, if it did."""
    # Paired by position, since some servers use the same ids in every round.
    calls = (call for message in turn.messages for call in calls_of(message))
    results = (message for message in turn.messages if message.type == "tool")
    for call, result in zip(calls, results, strict=False):
        if (call["name"], call["args"]) == (name, arguments) and _NOT_RUN not in text_of(result):
            return result
    return None
