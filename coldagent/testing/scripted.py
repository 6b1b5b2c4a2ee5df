"""A chat model that says what a test tells it to."""

import json
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr

from coldagent.messages.content import text_of

Reply = str | AIMessage | ToolCall | list[ToolCall] | BaseException
Responder = Callable[[list[BaseMessage]], Reply]


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """A scripted reply that calls a tool. A list of them is one parallel round."""
    return ToolCall(name=name, args=arguments, id=f"call_{uuid.uuid4().hex[:12]}")


class ScriptedChatModel(BaseChatModel):
    """This chat model gives each of `replies` in turn, and fails if asked for more.

    A reply is text, an `AIMessage`, tool calls, an exception to raise, or a function from the
    prompt to one of those. A single function answers every call; with nothing, the model echoes.
    Usage is counted in words.
    """

    model_name: str = "scripted"
    prompts: list[list[BaseMessage]] = Field(default_factory=list, repr=False)
    """What each call was sent."""
    tools: list[dict[str, Any]] = Field(default_factory=list, repr=False)
    """The schemas that the latest call was offered."""
    _replies: Sequence[Reply | Responder] | Responder = PrivateAttr()
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(
        self, replies: Sequence[Reply | Responder] | Responder | None = None, **fields: Any
    ) -> None:
        super().__init__(**fields)
        if replies is None:
            self._replies = _echo
        elif isinstance(replies, str):
            self._replies = [replies]
        else:
            self._replies = replies

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, kwargs))])

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages, kwargs)
        is_plain = isinstance(reply.content, str)
        for word in re.findall(r"\S+\s*|\s+", text_of(reply) if is_plain else ""):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [
            tool_call_chunk(
                name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=at
            )
            for at, call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk(
            content="" if is_plain else reply.content,
            tool_call_chunks=calls,
            additional_kwargs=reply.additional_kwargs,
            response_metadata=reply.response_metadata,
            usage_metadata=reply.usage_metadata,
        )
        yield ChatGenerationChunk(message=last)

    def _reply(self, messages: list[BaseMessage], arguments: dict[str, Any]) -> AIMessage:
        with self._lock:
            asked = len(self.prompts)
            self.prompts.append([message.model_copy(deep=True) for message in messages])
            self.tools = arguments.get("tools", [])
        if callable(self._replies):
            reply: Reply | Responder = self._replies
        elif asked < len(self._replies):
            reply = self._replies[asked]
        else:
            raise AssertionError(f"The script has {len(self._replies)} replies, and ran out.")
        if callable(reply):
            reply = reply(messages)
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, AIMessage):
            message = reply.model_copy(deep=True)
        elif isinstance(reply, str):
            message = AIMessage(reply)
        else:
            message = AIMessage("", tool_calls=reply if isinstance(reply, list) else [reply])
        read, written = sum(map(_words, messages)), _words(message)
        message.usage_metadata = message.usage_metadata or {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        reason = "tool_calls" if message.tool_calls else "stop"
        defaults = {"model_name": self.model_name, "finish_reason": reason}
        message.response_metadata = defaults | message.response_metadata
        return message


def _echo(messages: list[BaseMessage]) -> str:
    return f"You said: {text_of(messages[-1])}"


def _words(message: BaseMessage) -> int:
    return len(text_of(message).split())
