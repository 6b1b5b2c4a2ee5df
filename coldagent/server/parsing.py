"""Reading and checking the body and headers of a request for a completion."""

import json
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers

from coldagent.server import open_webui
from coldagent.server.failures import ApiError
from coldagent.server.formats import schema_of
from coldagent.server.waiting import Message, without_notices

_TYPES: dict[str, Any] = {
    "model": str,
    "messages": list,
    "stream": bool,
    "stream_options": dict,
    "response_format": dict,
    "user": str | int,
    "safety_identifier": str,
    "metadata": dict,
    "resume": dict,
}
# The agent's own keys decide these, and the reply is still what the client expects.
_IGNORED = {
    "frequency_penalty",
    "max_completion_tokens",
    "max_tokens",
    "parallel_tool_calls",
    "prediction",
    "presence_penalty",
    "prompt_cache_key",
    "prompt_cache_retention",
    "reasoning_effort",
    "seed",
    "service_tier",
    "store",
    "temperature",
    "top_p",
    "verbosity",
}
_ASKS_FOR_NOTHING: dict[str, list[Any]] = {
    "n": [1],
    "modalities": [["text"]],
    "tool_choice": ["auto"],
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "name", "tool_calls", "tool_call_id")


@dataclass(repr=False)
class CompletionRequest:
    """A completion request is what a client asked for, after its checks."""

    model: str
    messages: list[Message]
    user: str | int | None
    conversation: str | None
    streams: bool
    wants_usage: bool
    schema: type | None
    context: dict[str, Any] | None
    is_background: bool
    is_whole_chat: bool
    """Whether the client is known to send every earlier turn."""
    answers: dict[str, bool | str] = field(default_factory=dict)


def parse(raw: bytes, headers: Headers) -> CompletionRequest:
    body = _parameters(raw, headers)
    given = [_message(each, at) for at, each in enumerate(body.get("messages", []))]
    messages, answers = without_notices(given)
    # A header is set by a front end or a proxy, so it outranks what a user could put in the body.
    users = (
        headers.get("x-user-id"),
        headers.get(open_webui.USER_HEADER),
        body.get("user"),
        body.get("safety_identifier"),
    )
    chat = headers.get(open_webui.CHAT_HEADER)
    streams = body.get("stream", False)
    return CompletionRequest(
        model=body["model"],
        messages=messages,
        user=next((user for user in users if user is not None), None),
        conversation=headers.get("x-conversation-id", chat),
        streams=streams,
        wants_usage=bool(body.get("stream_options", {}).get("include_usage")),
        schema=schema_of(body.get("response_format")),
        context=body.get("metadata"),
        is_background=open_webui.is_background(headers, messages),
        # A background request with a prompt that we do not know is never streamed.
        is_whole_chat=bool(chat and streams) and not open_webui.is_compacted(messages),
        answers=body.get("resume", answers),
    )


def _parameters(raw: bytes, headers: Headers) -> dict[str, Any]:
    try:
        given = json.loads(raw)
    except (RecursionError, ValueError):
        given = None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    body = {name: value for name, value in given.items() if value is not None}
    if open_webui.USER_HEADER in headers:  # it offers its own tools with every message
        body.pop("tools", None)
    for name, value in body.items():
        if name in _TYPES:
            if not isinstance(value, _TYPES[name]):
                raise ApiError(f"{name} has the wrong type.", param=name)
        elif value and name not in _IGNORED and value not in _ASKS_FOR_NOTHING.get(name, ()):
            shown = ascii(name[:64])[1:-1]
            message = f"This server cannot honour {shown}. Leave it out."
            raise ApiError(message, code="unsupported_parameter", param=shown)
    if "model" not in body:
        raise ApiError("model is required.", param="model")
    return body


def _message(given: object, at: int) -> Message:
    """Only OpenAI's keys are kept: an agent reads others, which a client must not set."""
    param = f"messages[{at}]"
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise ApiError(f"{param} needs a role: {', '.join(_ROLES)}.", param=param)
    content = given.get("content") or ""
    if isinstance(content, list):
        content = [_part(part, param) for part in content]
    elif not isinstance(content, str):
        raise ApiError(f"The content of {param} must be text or a list of parts.", param=param)
    return {key: given[key] for key in _MESSAGE_KEYS if given.get(key)} | {"content": content}


def _part(given: object, param: str) -> dict[str, Any]:
    """Media must be in the request, since some providers' clients would fetch a URL from here."""
    match given:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} as image} if url[:5] == "data:":
            return {"type": "image_url", "image_url": image}
        case {"type": "file", "file": {"file_data": str(url)} as file} if url[:5] == "data:":
            return {"type": "file", "file": file}
        case {"type": "input_audio", "input_audio": {"data": str()} as audio}:
            return {"type": "input_audio", "input_audio": audio}
    raise ApiError(
        f"A part of {param} is not text, input_audio, or a picture or file as a data: URL.",
        param=param,
    )
