"""Calling a chat model without a run, when no callback, tracer, cache or limiter would see one.

A run is a tenth of a call's CPU and half of a stream's, since it keeps and merges every chunk.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import CallbackManager
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import LC_ID_PREFIX, AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig, ensure_config


class Unobserved(BaseChatModel):
    """For a model whose stream ends with the chunk that has the finish reason."""

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        if not self._needs_no_run(input, config, kwargs):
            return super().invoke(input, config, **kwargs)
        return _reply(self._generate(input, **kwargs))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        if not self._needs_no_run(input, config, kwargs):
            return await super().ainvoke(input, config, **kwargs)
        return _reply(await self._agenerate(input, **kwargs))

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        if not self._needs_no_run(input, config, kwargs):
            yield from super().stream(input, config, **kwargs)
            return
        reply, chunks = _Streamed(self), self._stream(input, **kwargs)
        with closing(chunks):  # type: ignore[type-var]
            yield from map(reply.message_of, chunks)
        yield from reply.ending()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        reply = _Streamed(self) if self._needs_no_run(input, config, kwargs) else None
        chunks: Any = (
            self._astream(input, **kwargs) if reply else super().astream(input, config, **kwargs)
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                yield reply.message_of(chunk) if reply else chunk
        for last in reply.ending() if reply else ():
            yield last

    def _is_ours(self, kwargs: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _needs_no_run(self, input: Any, config: RunnableConfig | None, kwargs: Any) -> bool:
        config = ensure_config(config)
        return (
            type(input) is list
            # LangChain converts some content blocks.
            and all(isinstance(m, BaseMessage) and type(m.content) is str for m in input)
            and not (self.cache or get_llm_cache() or self.rate_limiter or self.disable_streaming)
            and self.output_version != "v1"
            and "streaming" not in self.model_fields_set
            and kwargs.keys() <= {"tools", "tool_choice", "stop"}
            and "run_id" not in config
            and self._is_ours(kwargs)
            and not CallbackManager.configure(
                config.get("callbacks"), self.callbacks, self.verbose
            ).handlers
        )


def _labelled(generation: ChatGeneration, id_: str) -> Any:
    message, fields = generation.message, generation.message.__dict__
    fields["id"] = fields["id"] or id_
    if info := generation.generation_info:
        fields["response_metadata"] = {**info, **message.response_metadata}
    return message


def _reply(result: ChatResult) -> AIMessage:
    message: AIMessage = _labelled(result.generations[0], f"{LC_ID_PREFIX}-{uuid4()}-0")
    if len(result.generations) == 1 and result.llm_output:
        message.response_metadata = {**result.llm_output, **message.response_metadata}
    return message


class _Streamed:
    def __init__(self, model: BaseChatModel) -> None:
        self._model, self._id, self._texts = model, f"{LC_ID_PREFIX}-{uuid4()}", list[Any]()

    def message_of(self, chunk: ChatGenerationChunk) -> AIMessageChunk:
        self._last = chunk
        self._texts.append(chunk.text)
        return _labelled(chunk, self._id)  # type: ignore[no-any-return]

    def ending(self) -> Iterator[AIMessageChunk]:
        last: Any = self._last.message
        whole = last.model_copy(update={"content": "".join(self._texts)})
        self._model._raise_if_stream_incomplete([ChatGenerationChunk(message=whole)])
        if not last.chunk_position:
            yield AIMessageChunk(content="", chunk_position="last", id=self._id)
