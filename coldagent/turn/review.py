"""Whether the model's answer may be given: the output guardrails, then the request's schema."""

from typing import Any, NamedTuple

from langchain_core.messages import AIMessage

from coldagent.errors import GuardrailError
from coldagent.flow import Flow
from coldagent.messages.content import finish_reason, text_of
from coldagent.request import Caller
from coldagent.turn.guardrails import Guardrails, Rejection
from coldagent.turn.schema import MismatchError, Schema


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
