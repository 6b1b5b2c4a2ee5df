"""The messages of a running turn, which can be stored and continued at any moment."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.conversation.calls import Call
from coldagent.messages.content import calls_of
from coldagent.stores.codec import new_id
from coldagent.text.fingerprints import fingerprint
from coldagent.text.redaction import Redactor


@dataclass
class TurnState:
    """A turn's state is its question and the steps taken so far to answer it."""

    question: list[BaseMessage]
    steps: list[BaseMessage] = field(default_factory=list)
    """The model's replies so far, each followed by its results or by why it was rejected."""
    inherited: int = 0
    """How many of the steps come from an earlier attempt. None of their calls runs again."""

    def begin_round(self, reply: AIMessage, redactor: Redactor) -> list[Call]:
        """Add the reply and give each call an id. A call counts as skipped until it is handled."""
        self.steps.append(reply)
        calls = []
        for asked in calls_of(reply):
            call = Call(
                id=f"call_{new_id()}",
                provider_id=asked["id"],
                name=asked["name"],
                arguments=asked["args"],
                at=len(self.steps),
                state="failed",
                fingerprint=fingerprint(asked["args"], redactor.value(asked["args"])),
            ).skipped()
            calls.append(call)
            self.steps.append(call.message())
        return calls

    def update(self, call: Call) -> None:
        self.steps[call.at] = call.message()

    def reject(self, reply: AIMessage, reprompt: HumanMessage) -> None:
        self.steps += [reply, reprompt]


def tool_steps(steps: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The calls and their results, without answers and rejected replies."""
    return [step for step in steps if step.type == "tool" or calls_of(step)]
