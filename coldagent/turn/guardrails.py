"""Checks on the text that goes in and comes out."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

from langchain_core.messages import AIMessage

from coldagent.config import dotted
from coldagent.config.keys import Keys, one_of
from coldagent.errors import ConfigError, GuardrailError
from coldagent.flow import Flow, call
from coldagent.messages.content import finish_reason, text_of, well_formed
from coldagent.request import Caller, caller_parameter
from coldagent.turn.schema import MismatchError, Schema


class _Verdict(Keys):
    """A verdict is what a guardrail returns, with ColdFusion's keys."""

    result: Annotated[str, one_of("success", "successWith", "failure", "fatal")]
    message: str | None = None
    reprompt_message: str | None = None


class Rejection(NamedTuple):
    """A rejection says why a text was blocked, and whether the model may try again."""

    error: GuardrailError
    reprompt: str | None
    """What to tell the model so that it can try again; None if it may not."""


class Guardrails:
    """Guardrails are the app's checks on a text, which run in order."""

    def __init__(self, given: list[Any], key: str) -> None:
        self._checks: list[tuple[str, Callable[..., Any], str | None]] = []
        for index, entry in enumerate(given):
            guardrail = dotted.instance(entry, f"{key}.{index}")
            if not callable(check := getattr(guardrail, "validate", guardrail)):
                raise ConfigError(f"{key}.{index}: expected a function, or a class with validate.")
            name = getattr(guardrail, "__name__", type(guardrail).__name__)
            self._checks.append((f"{key}.{index} ({name})", check, caller_parameter(check)))

    def __add__(self, other: "Guardrails") -> "Guardrails":
        both = Guardrails([], "")
        both._checks = self._checks + other._checks
        return both

    def __len__(self) -> int:
        return len(self._checks)

    def screen(self, text: str, caller: Caller) -> Flow[str | Rejection]:
        """Give the text as the guardrails have rewritten it, or the first rejection."""
        for name, check, caller_keyword in self._checks:
            try:
                returned = yield from call(
                    partial(check, **{caller_keyword: caller}) if caller_keyword else check, text
                )
            except Exception as error:
                raise GuardrailError(
                    f"{name} raised {type(error).__name__}, so the text was blocked."
                ) from error
            verdict = _Verdict.parse(returned, path=name, error=GuardrailError)
            if verdict.result == "successWith":
                if not (text := well_formed(verdict.reprompt_message or "")).strip():
                    raise GuardrailError(f"{name} returned successWith but no repromptMessage.")
            elif verdict.result != "success":
                blocked = GuardrailError(f"{name} blocked the text. See this error's .reason.")
                blocked.reason = verdict.message
                again = verdict.reprompt_message or verdict.message or "Answer in another way."
                return Rejection(blocked, again if verdict.result == "failure" else None)
        return text


class Answer(NamedTuple):
    """An answer is a reply that has passed its checks, with the data that the schema read."""

    message: AIMessage
    data: Any = None


def review(
    reply: AIMessage, guardrails: Guardrails, schema: Schema | None, caller: Caller
) -> Flow[Answer | Rejection]:
    data = None
    text = yield from guardrails.screen(text_of(reply), caller)
    if isinstance(text, Rejection):
        return text
    if schema:
        try:
            text, data = schema.read(text)
        except MismatchError as mismatch:
            error = GuardrailError("The reply did not match the schema. See this error's .reason.")
            error.reason = str(mismatch)
            return Rejection(error, f"That does not match the schema. {error.reason}")
    return Answer(reply if text == text_of(reply) else _reworded(reply, text), data)


def _reworded(reply: AIMessage, text: str) -> AIMessage:
    """A new message, since reasoning or log probabilities could repeat the replaced text."""
    metadata = {
        "model_name": reply.response_metadata.get("model_name"),
        "finish_reason": finish_reason(reply),
    }
    return AIMessage(
        text, id=reply.id, usage_metadata=reply.usage_metadata, response_metadata=metadata
    )
