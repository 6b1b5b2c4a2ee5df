"""Calls to the chat model, streamed or not."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import Runnable, RunnableConfig

from coldagent.errors import ConfigError, EmptyReplyError
from coldagent.events import Event, TextEvent
from coldagent.flow import Emitting, Step, as_async, either
from coldagent.memory.budget import Prompt
from coldagent.messages import finish_reason, sendable, text_of, with_call_ids
from coldagent.providers.dialect import Dialect, with_tools
from coldagent.providers.outgoing import shaped
from coldagent.turn.schema import Schema

Emit = Callable[[Event], Emitting[Event, None]]


class Model:
    """A LangChain chat model, with the agent's tools bound to it."""

    def __init__(self, runnable: Runnable[Any, AIMessage]) -> None:
        self.dialect = Dialect(runnable)
        self._plain = self._bound = runnable
        self._tools: list[dict[str, Any]] = []

    def offer(self, tools: list[dict[str, Any]]) -> None:
        if tools is not self._tools:
            plain: Any = self._plain
            try:
                self._bound = with_tools(plain, tools) if tools else plain
            except (AttributeError, NotImplementedError):
                raise ConfigError(f"tools: {self.dialect.model_name} cannot call tools.") from None
            self._tools = tools

    def ask(
        self,
        prompt: Prompt,
        config: RunnableConfig,
        *,
        schema: Schema | None,
        caches: bool,
        emit: Emit | None,
    ) -> Emitting[Event, AIMessage]:
        """With `emit`, the reply is streamed to it."""
        model, messages, arguments = self._bound, prompt.messages, dict[str, Any]()
        messages = shaped(messages, self.dialect.family, self.dialect.model_name)
        if caches:
            messages, arguments = self.dialect.cached(messages, prompt.stable)
        if schema:
            arguments |= self.dialect.format_arguments(schema.response_format, bool(self._tools))
        if emit:
            reply = yield from _streamed(model, messages, config, arguments, emit)
        else:
            forms = partial(model.invoke, **arguments), partial(model.ainvoke, **arguments)
            reply = yield from either(*forms, messages, config)
        return with_call_ids(sendable(reply))


def _streamed(
    model: Runnable[Any, AIMessage],
    messages: list[BaseMessage],
    config: RunnableConfig,
    arguments: dict[str, Any],
    emit: Emit,
) -> Emitting[Event, AIMessage]:
    forms = partial(model.stream, **arguments), as_async(partial(model.astream, **arguments))
    source = yield from either(*forms, messages, config)
    next_chunk = Step(next, anext, (source, None))
    chunks: list[Any] = []
    try:
        while (chunk := (yield next_chunk)) is not None:
            chunks.append(chunk)
            if text := text_of(chunk):
                yield from emit(TextEvent(text))
    except GeneratorExit:  # a flow that is being collected can do no I/O
        raise
    except BaseException:
        yield from either(_close, _aclose, source)
        raise
    return _merged(chunks)


def _close(source: Any) -> None:
    source.close()


async def _aclose(source: Any) -> None:
    await source.aclose()


def _merged(chunks: list[Any]) -> AIMessage:
    if not isinstance(chunks[0], AIMessageChunk):  # a model that cannot stream gives one message
        return chunks[0]  # type: ignore[no-any-return]
    if all(type(chunk.content) is str for chunk in chunks):
        # Most chunks carry only text, and joining that is far cheaper than LangChain's merge.
        text = "".join([chunk.content for chunk in chunks])
        rest = [chunk for last, chunk in pairwise(chunks) if _adds_more_than_text(chunk, last)]
        merged = add_ai_message_chunks(chunks[0], *rest)
        merged.content = text
    else:
        merged = add_ai_message_chunks(*chunks)
    return message_chunk_to_message(merged)  # type: ignore[return-value]


def _adds_more_than_text(chunk: AIMessageChunk, last: AIMessageChunk) -> bool:
    extras = chunk.tool_call_chunks or chunk.additional_kwargs or chunk.usage_metadata
    metadata = chunk.response_metadata
    return bool(extras or metadata != last.response_metadata or metadata.get("logprobs"))


def empty_reply(reply: AIMessage) -> EmptyReplyError:
    reason = "refusal" if reply.additional_kwargs.get("refusal") else finish_reason(reply)
    return EmptyReplyError(
        f"The model gave no answer (finish reason: {reason}). If it spent its output on "
        "reasoning, raise the model's max_tokens (maxTokens) or lower its reasoning_effort "
        "(reasoningEffort)."
    )
