"""Asking the model, and answering its calls, until the turn has an answer or must wait."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation.calls import pending
from coldagent.errors import ToolError
from coldagent.events import Event, TextEvent
from coldagent.flow import AbandonedError, Emitting
from coldagent.messages.content import calls_of, sendable, text_of, without_signed_reasoning
from coldagent.prompt.budget import Budget
from coldagent.prompt.parts import Prompt, PromptParts
from coldagent.providers.replies import Reply, empty_reply
from coldagent.request import Caller
from coldagent.response import Status
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.guardrails import Answer, review
from coldagent.turn.handler import notify
from coldagent.turn.retrying import retry_with_smaller_prompt
from coldagent.turn.schema import Schema
from coldagent.turn.state import TurnState
from coldagent.turn.stop import Stop, StoppedError
from coldagent.turn.tool_rounds import ToolRounds
from coldagent.turn.tracing import unstreamed

MAX_RETRIES = 2
"""How often the model is asked again after a guardrail or the schema rejects its reply."""


class Ending(NamedTuple):
    """An ending is the loop's last message, with the turn's status and any parsed data."""

    message: AIMessage
    status: Status = "complete"
    data: Any = None


def waiting(text: str) -> Ending:
    return Ending(AIMessage(text, response_metadata={"finish_reason": "pending"}), "interrupted")


@dataclass
class AgentLoop:
    """The loop asks the model and runs its tools until the turn has an answer or must wait."""

    blueprint: AgentBlueprint
    caller: Caller
    budget: Budget
    schema: Schema | None
    state: TurnState
    parts: PromptParts
    prompt: Prompt
    replies: list[AIMessage]
    has_handed_off: Callable[[], bool]
    _streamed_text: list[str] = field(default_factory=list)
    """What the reader has been given of the current reply."""

    def __post_init__(self) -> None:
        # Text that may yet be rejected must not be seen, so it is sent once it has passed.
        self._is_checked = bool(self.blueprint.output_guardrails or self.schema)

    def run(
        self,
        config: RunnableConfig,
        tools: ToolRounds | None,
        streaming: bool,
        stop: Stop | None,
        resumes: bool,
    ) -> Emitting[Event, Ending | None]:
        """None if another agent takes the turn from here."""
        self._streaming, self._stop = streaming, stop
        try:
            if tools and resumes:
                yield from tools.resume(config)
            return (yield from self._converse(config, tools))
        except StoppedError:
            if stop and stop.abandons:
                raise AbandonedError from None
            message = AIMessage(
                "".join(self._streamed_text), response_metadata={"finish_reason": "stopped"}
            )
            return Ending(sendable(message), "stopped")

    def _converse(
        self, config: RunnableConfig, tools: ToolRounds | None
    ) -> Emitting[Event, Ending | None]:
        blueprint, state = self.blueprint, self.state
        rounds = retries = 0
        text = ""
        while not pending(state.steps):
            if state.steps:
                if self.has_handed_off():
                    return None
                self._refit()
            asking = unstreamed(config, self._ask) if self._is_checked else self._ask(config)
            reply, broken = yield from asking
            if calls_of(reply) and tools:
                rounds += 1
                if rounds > blueprint.max_tool_rounds:
                    raise ToolError(
                        f"The model still wanted tools after {blueprint.max_tool_rounds} rounds. "
                        "Raise max_tool_rounds if the task needs more."
                    )
                text = "" if self._is_checked else text_of(reply)
                self._streamed_text = []
                yield from tools.begin(reply, broken, config)
            elif not text_of(reply).strip():
                raise empty_reply(reply)
            elif not self._is_checked:
                return Ending(reply)
            else:
                outcome = yield from review(
                    reply, blueprint.output_guardrails, self.schema, self.caller
                )
                if isinstance(outcome, Answer):
                    if self._streaming:
                        yield from self._emit(TextEvent(text_of(outcome.message)))
                    return Ending(outcome.message, data=outcome.data)
                retries += 1
                if outcome.reprompt is None or retries > MAX_RETRIES:
                    raise outcome.error
                state.reject(reply, sendable(HumanMessage(outcome.reprompt)))
        return waiting(text)

    def _refit(self) -> None:
        """Fit the new steps in. Signed reasoning is dropped if what came before it changed."""
        before, steps = self.prompt.messages, self.state.steps
        self.prompt = self.budget.prompt(self.parts)
        if self.prompt.messages[: len(before)] != before:
            steps[:] = map(without_signed_reasoning, steps)
            self.prompt = self.budget.prompt(self.parts)

    def _ask(self, config: RunnableConfig) -> Emitting[Event, Reply]:
        emit = self._emit if self._streaming and not self._is_checked else None
        ask = partial(
            self.blueprint.model.ask,
            config=config,
            schema=self.schema,
            caches=bool(self.budget.evict_to),
            emit=emit,
            stop=self._stop,
        )
        reply, self.prompt = yield from retry_with_smaller_prompt(
            ask, self.budget, self.parts, self.prompt, can_repeat=lambda: not self._streamed_text
        )
        self.replies.append(reply.message)
        return reply

    def _emit(self, event: Event) -> Emitting[Event, None]:
        if self._stop and self._stop.is_set:
            raise StoppedError
        if type(event) is TextEvent:
            self._streamed_text.append(event.text)
            if handler := self.blueprint.handler:
                yield from notify(handler.on_partial_response, event.text)
        yield event
