"""Reading a Chat Completions stream, as OpenAI and compatible servers really send it."""

import re
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from coldagent.messages.content import KEPT_REASONING
from coldagent.providers.calls import CallAssembler, new_call_id, parse_arguments

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_BLANK = ChatGenerationChunk(message=AIMessageChunk(content="", id=None))


def text_in(content: object) -> str:
    """Some servers send a list of parts."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""


def reasoning_key(message: dict[str, Any]) -> str | None:
    """The key under which this server has put reasoning text, if it sent any."""
    for key in "reasoning_content", "reasoning":
        if message.get(key) and type(message[key]) is str:
            return key
    return None


class Deltas:
    """This class turns a stream's events into chunks that LangChain can merge.

    The finish reason and the usage are held back, and given once in the last chunk.
    """

    def __init__(self, convert: Callable[[dict[str, Any]], Any], keeps_reasoning: bool) -> None:
        self._convert = convert
        self._keeps_reasoning = keeps_reasoning
        self.is_first = True
        self._calls = CallAssembler()
        self._ids: list[str] = []
        self._ending: dict[str, Any] = {}
        self._reason: str | None = None
        self._extras: dict[str, Any] = {}

    def last_chunk(self) -> ChatGenerationChunk:
        endings = [
            {"index": call.index, "function": {"arguments": _invalid_ending(call.arguments)}}
            for call in self._calls.calls
            if parse_arguments(call.arguments) is None
        ]
        reason = "tool_calls" if self._reason == "stop" and self._calls.calls else self._reason
        choice = {"delta": {"tool_calls": endings}, "finish_reason": reason}
        chunk: ChatGenerationChunk = self._convert({**self._ending, "choices": [choice]})
        chunk.message.additional_kwargs.update(self._extras)
        return chunk

    def chunk(self, data: dict[str, Any]) -> ChatGenerationChunk | None:
        choice = data["choices"][0] if data.get("choices") else {}
        if choice.get("finish_reason") or data.get("usage"):
            self._ending |= {key: value for key, value in data.items() if value}
            if self._reason in (None, "stop", "tool_calls"):
                self._reason = choice.get("finish_reason") or self._reason
        delta = choice.get("delta") or {}
        text, logprobs = delta.get("content"), choice.get("logprobs")
        if len(delta) == 1 and type(text) is str and not (self.is_first or logprobs):
            return _text_chunk(text) if text else None
        self.is_first = False
        calls = [self._call(call) for call in delta.get("tool_calls") or ()]
        clean = {**delta, "role": "assistant", "content": text_in(text), "tool_calls": calls}
        chunk: ChatGenerationChunk = self._convert(
            {"choices": [{"delta": clean, "logprobs": logprobs}]}
        )
        if key := reasoning_key(delta):
            chunk.message.additional_kwargs[key] = delta[key]
            chunk.message.additional_kwargs.setdefault("reasoning_content", delta[key])
            if self._keeps_reasoning:
                self._extras[KEPT_REASONING] = self._extras.get(KEPT_REASONING, "") + delta[key]
        if refusal := delta.get("refusal"):
            self._extras["refusal"] = self._extras.get("refusal", "") + refusal
        for piece in delta.get("reasoning_details") or ():
            _join(self._extras.setdefault("reasoning_details", []), piece)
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


def _join(blocks: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """OpenRouter streams a block's text in pieces, and then a signature for the whole of it."""
    key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    place = piece.get("type"), piece.get("index")
    block = next((b for b in reversed(blocks) if (b.get("type"), b.get("index")) == place), None)
    # Encrypted blocks come whole, and text after a signature starts another block.
    if not key or block is None or (block.get("signature") and piece.get(key)):
        blocks.append(dict(piece))
        return
    text = (block.get(key) or "") + (piece.get(key) or "")
    block |= {name: value for name, value in piece.items() if value} | {key: text}


def _invalid_ending(arguments: str) -> str:
    """An ending that keeps LangChain's lenient parser from completing these arguments."""
    in_string = '"' in _STRING.sub("", arguments)
    quote = ' "' if in_string else ""
    return quote + "]" * (arguments.count("[") + 1)


def _text_chunk(text: str) -> ChatGenerationChunk:
    """Copy a blank chunk, since validating a new one is most of what a stream costs."""
    fresh: dict[str, Any] = {"additional_kwargs": {}, "response_metadata": {}, "tool_calls": []}
    fresh |= {"content": text, "invalid_tool_calls": [], "tool_call_chunks": []}
    message = _BLANK.message.model_copy(update=fresh)
    return _BLANK.model_copy(update={"text": text, "message": message})
