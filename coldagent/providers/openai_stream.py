"""Reading a Chat Completions stream, as OpenAI and compatible servers really send it."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from pydantic_core import from_json

from coldagent.providers.calls import CallAssembler, new_call_id, parse_arguments

REASONING_KEYS = "reasoning_content", "reasoning"
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_BLANK = ChatGenerationChunk(message=AIMessageChunk(content="", id=None))
_set = object.__setattr__


def read_json(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError:  # it refuses half of a surrogate pair, which a token can be
        return json.loads(text)


def text_in(content: object) -> str:
    """Some servers send a list of parts."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""


class Deltas:
    """From bytes to chunks that LangChain can merge. The finish and the usage come once, last."""

    def __init__(self, convert: Callable[[dict[str, Any]], Any], fail: Callable[[Any], Exception]):
        self._convert, self._fail = convert, fail
        self._unended, self._data, self._is_first = b"", b"", True
        self._calls, self._ids = CallAssembler(), list[str]()
        self._ending: dict[str, Any] = {}
        self._reason: str | None = None
        self._extras: dict[str, Any] = {}

    def feed(self, received: bytes) -> Iterator[ChatGenerationChunk]:
        # Not httpx's `iter_lines`, which also splits at separators that JSON text may hold.
        *lines, self._unended = (self._unended + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif self._data and line in (b"", b"\r"):
                data, self._data = self._data, b""
                if data.strip() != b"[DONE]" and (chunk := self._chunk(read_json(data))):
                    yield chunk

    def finish(self) -> Iterator[ChatGenerationChunk]:
        with suppress(ValueError):  # half an event, which leaves the reply without its finish
            yield from self.feed(b"\n\n")
        spoilers = [
            {"index": call.index, "function": {"arguments": _spoiler(call.arguments)}}
            for call in self._calls.calls
            if parse_arguments(call.arguments) is None
        ]
        reason = "tool_calls" if self._reason == "stop" and self._calls.calls else self._reason
        choice = {"delta": {"tool_calls": spoilers}, "finish_reason": reason}
        chunk: ChatGenerationChunk = self._convert({**self._ending, "choices": [choice]})
        chunk.message.additional_kwargs.update(self._extras)
        yield chunk

    def _chunk(self, data: dict[str, Any]) -> ChatGenerationChunk | None:
        if data.get("error"):
            raise self._fail(data["error"])
        choice = data["choices"][0] if data.get("choices") else {}
        if choice.get("finish_reason") or data.get("usage"):
            self._ending |= {key: value for key, value in data.items() if value}
            if self._reason in (None, "stop", "tool_calls"):
                self._reason = choice.get("finish_reason") or self._reason
        delta = choice.get("delta") or {}
        text, logprobs = delta.get("content"), choice.get("logprobs")
        if len(delta) == 1 and type(text) is str and not (self._is_first or logprobs):
            return _text_chunk(text) if text else None
        self._is_first = False
        calls = [self._call(call) for call in delta.get("tool_calls") or ()]
        clean = {**delta, "role": "assistant", "content": text_in(text), "tool_calls": calls}
        chunk: ChatGenerationChunk = self._convert(
            {"choices": [{"delta": clean, "logprobs": logprobs}]}
        )
        if key := next((k for k in REASONING_KEYS if delta.get(k) and type(delta[k]) is str), None):
            chunk.message.additional_kwargs[key] = delta[key]
            chunk.message.additional_kwargs.setdefault("reasoning_content", delta[key])
        if refusal := delta.get("refusal"):
            self._extras["refusal"] = self._extras.get("refusal", "") + refusal
        if details := delta.get("reasoning_details"):
            self._extras.setdefault("reasoning_details", []).extend(details)
        return chunk

    def _call(self, given: dict[str, Any]) -> dict[str, Any]:
        function = given.get("function") or {}
        call, name, piece = self._calls.add(
            given.get("index"), given.get("id"), function.get("name"), function.get("arguments")
        )
        if is_new := call.index == len(self._ids):
            self._ids.append(call.id if call.id and call.id not in self._ids else new_call_id())
        if extra := given.get("extra_content"):
            self._extras.setdefault("extra_content", {})[self._ids[call.index]] = extra
        function = {"name": name or None, "arguments": piece}
        return {"index": call.index, "id": self._ids[-1] if is_new else None, "function": function}


def _spoiler(arguments: str) -> str:
    """An ending that keeps LangChain's lenient parser from completing these arguments."""
    in_string = '"' in _STRING.sub("", arguments)
    return ' "' * in_string + "]" * (arguments.count("[") + 1)


def _text_chunk(text: str) -> ChatGenerationChunk:
    """Validating two models for each few characters is most of what a stream costs."""
    fresh: dict[str, Any] = {"additional_kwargs": {}, "response_metadata": {}, "tool_calls": []}
    message = _copy(
        _BLANK.message, content=text, invalid_tool_calls=[], tool_call_chunks=[], **fresh
    )
    return _copy(_BLANK, text=text, message=message)  # type: ignore[no-any-return]


def _copy(model: Any, **fields: Any) -> Any:
    """Pydantic's `model_copy`, at a fraction of its cost."""
    copy = object.__new__(type(model))
    _set(copy, "__dict__", {**model.__dict__, **fields})
    _set(copy, "__pydantic_fields_set__", set(fields))
    _set(copy, "__pydantic_extra__", None if model.__pydantic_extra__ is None else {})
    _set(copy, "__pydantic_private__", None)
    return copy
