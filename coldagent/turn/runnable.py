"""The turn as a LangChain runnable."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import Runnable, RunnableConfig

from coldagent import flow
from coldagent.events import Output, TextEvent
from coldagent.request import RequestLike, parse_request
from coldagent.response import ChatResponse
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.engine import Engine


class TurnRunnable(Runnable[RequestLike, AIMessage]):
    """This runnable runs a turn on the history that `TurnWithHistory` puts in the config."""

    def __init__(self, blueprint: AgentBlueprint) -> None:
        self.name = blueprint.name
        self.blueprint = blueprint

    def invoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return flow.run(self._start(input, config, kwargs, streaming=False)).raw

    async def ainvoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return (await flow.arun(self._start(input, config, kwargs, streaming=False))).raw

    def stream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        with closing(flow.stream(self._start(input, config, kwargs, streaming=True))) as pieces:
            yield from filter(None, map(_chunk, pieces))

    async def astream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        turn = self._start(input, config, kwargs, streaming=True)
        async with aclosing(flow.astream(turn)) as pieces:
            async for piece in pieces:
                if chunk := _chunk(piece):
                    yield chunk

    def _start(
        self,
        request: RequestLike,
        config: Any,
        kwargs: dict[str, Any],
        streaming: bool,
    ) -> flow.Emitting[Output, ChatResponse]:
        history = config["configurable"]["message_history"]
        return Engine(self.blueprint, history, parse_request(request, kwargs), config).run(
            streaming=streaming
        )


def _chunk(piece: Output) -> AIMessageChunk | None:
    if not isinstance(piece, ChatResponse):
        return AIMessageChunk(content=piece.text) if isinstance(piece, TextEvent) else None
    return AIMessageChunk(
        content="",
        id=piece.raw.id,
        usage_metadata=piece.raw.usage_metadata,
        response_metadata=piece.raw.response_metadata,
        chunk_position="last",
    )
