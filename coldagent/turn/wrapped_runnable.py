"""Calling an app's runnable, in each of LangChain's forms, with memory around it."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.runnables import ConfigurableFieldSpec, Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, get_callback_manager_for_config

from coldagent import flow
from coldagent.flow import Flow

StoreOutput = Callable[[Any], Flow[None]]


class WrappedRunnable(Runnable[Any, Any]):
    """This runnable calls the app's own, between reading memory and writing to it."""

    name = "RunnableWithMemory"

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        begin: Callable[[Any, RunnableConfig], Flow[tuple[Any, StoreOutput]]],
        is_graph: bool,
    ) -> None:
        self.runnable, self._begin, self._is_graph = runnable, begin, is_graph

    @property
    def OutputType(self) -> Any:
        return self.runnable.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.runnable.config_specs

    def _needs_run(self, config: RunnableConfig) -> bool:
        """A run of its own is for callbacks to see. A graph's final state comes through one."""
        return self._is_graph or bool(get_callback_manager_for_config(config).handlers)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def call(value: Any, config: RunnableConfig) -> Any:
            value, store = flow.run(self._begin(value, config))
            output = self.runnable.invoke(value, config, **kwargs)
            flow.run(store(output))
            return output

        config = ensure_config(config)
        if not self._needs_run(config):
            return call(input, config)
        return self._call_with_config(call, input, config)  # type: ignore[arg-type]

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def call(value: Any, config: RunnableConfig) -> Any:
            value, store = await flow.arun(self._begin(value, config))
            output = await self.runnable.ainvoke(value, config, **kwargs)
            await flow.arun(store(output))
            return output

        config = ensure_config(config)
        if not self._needs_run(config):
            return await call(input, config)
        return await self._acall_with_config(call, input, config)  # type: ignore[arg-type]

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        def call(_: Iterator[Any], config: RunnableConfig) -> Iterator[Any]:
            value, store = flow.run(self._begin(input, config))
            chunks = []
            for chunk in self.runnable.stream(value, config, **kwargs):
                chunks.append(chunk)
                yield chunk
            flow.run(store(_joined(chunks)))

        return self._transform_stream_with_config(iter([input]), call, config)  # type: ignore[arg-type]

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def inputs() -> AsyncIterator[Any]:
            yield input

        async def call(_: AsyncIterator[Any], config: RunnableConfig) -> AsyncIterator[Any]:
            value, store = await flow.arun(self._begin(input, config))
            chunks = []
            async for chunk in self.runnable.astream(value, config, **kwargs):
                chunks.append(chunk)
                yield chunk
            await flow.arun(store(_joined(chunks)))

        return self._atransform_stream_with_config(inputs(), call, config)  # type: ignore[arg-type]


def _joined(chunks: list[Any]) -> Any:
    """A stream's output. A chunk that cannot be added replaces what came before it."""
    if not chunks:
        return []
    if all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
        return chunks[0] + chunks[1:]  # one merge, where a loop would make one for each token
    whole = chunks[0]
    for chunk in chunks[1:]:
        try:
            whole = whole + chunk
        except TypeError:
            whole = chunk
    return whole
