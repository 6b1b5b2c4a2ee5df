"""One call to the chat model, streamed or not."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import Runnable, RunnableConfig

from coldagent.errors import EmptyReplyError
from coldagent.flow import Flow, Step, as_async, either
from coldagent.messages import finish_reason, text_of

Model = Runnable[Any, AIMessage]


def ask(
    model: Model, messages: list[BaseMessage], config: RunnableConfig, arguments: dict[str, Any]
) -> Flow[AIMessage]:
    forms = partial(model.invoke, **arguments), partial(model.ainvoke, **arguments)
    return either(*forms, messages, config)


def ask_streaming(
    model: Model,
    messages: list[BaseMessage],
    config: RunnableConfig,
    arguments: dict[str, Any],
    emit: Callable[[str], Flow[None]],
) -> Flow[AIMessage]:
    forms = partial(model.stream, **arguments), as_async(partial(model.astream, **arguments))
    source = yield from either(*forms, messages, config)
    next_chunk = Step(next, anext, (source, None))
    chunks: list[Any] = []
    try:
        while (chunk := (yield next_chunk)) is not None:
            chunks.append(chunk)
            if text := text_of(chunk):
                yield from emit(text)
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
