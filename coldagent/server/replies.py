"""A turn's result as OpenAI's completion object, or as its stream of chunks."""

import json
import time
from typing import Any
from uuid import uuid4

from coldagent.messages.content import ran_out_of_tokens
from coldagent.response import ChatResponse
from coldagent.server.waiting import notice


def event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


class Completion:
    """A completion writes one reply in OpenAI's form."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": model}
        self._has_text = False

    def whole(self, response: ChatResponse) -> bytes:
        text = response.message
        if response.pending:
            text = f"{text}\n\n{notice(response.pending)}".lstrip()
        message = {"role": "assistant", "content": text, **_pending(response)}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(response)}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(response)}
        return json.dumps(self._head | body).encode()

    def first_chunk(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def text_chunk(self, text: str) -> bytes:
        self._has_text = True
        return self._delta({"content": text})

    def last_chunks(self, response: ChatResponse, with_usage: bool) -> bytes:
        chunks = []
        if response.pending:
            text = ("\n\n" if self._has_text else "") + notice(response.pending)
            chunks.append(self._delta({"content": text, **_pending(response)}))
        chunks.append(self._delta({}, _finish_reason(response)))
        if with_usage:
            chunks.append(self._chunk(choices=[], usage=_usage(response)))
        return b"".join([*chunks, b"data: [DONE]\n\n"])

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> bytes:
        return event({**self._head, "object": "chat.completion.chunk", **fields})


def _pending(response: ChatResponse) -> dict[str, Any]:
    return {"pending": [vars(call) for call in response.pending]} if response.pending else {}


def _finish_reason(response: ChatResponse) -> str:
    return "length" if ran_out_of_tokens(response.raw) else "stop"


def _usage(response: ChatResponse) -> dict[str, Any]:
    usage = response.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
