"""The turn as a LangChain runnable."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import Runnable, RunnableConfig

from coldagent import flow
from coldagent.errors import RequestError
from coldagent.memory.conversation import Conversation
from coldagent.request import RequestLike, parse_request
from coldagent.response import ChatResponse
from coldagent.turn.engine import RunningTurn
from coldagent.turn.parts import Parts


class TurnRunnable(Runnable[RequestLike, AIMessage]):
    def __init__(self, parts: Parts, locate: Callable[[RunnableConfig | None], Conversation]):
        self.name = parts.name
        self._parts = parts
        self._locate = locate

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
            yield from map(_chunk, pieces)

    async def astream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        turn = self._start(input, config, kwargs, streaming=True)
        async with aclosing(flow.astream(turn)) as pieces:
            async for piece in pieces:
                yield _chunk(piece)

    def _start(
        self,
        request: RequestLike,
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        streaming: bool,
    ) -> flow.Flow[ChatResponse]:
        if name := next(iter(kwargs), None):
            raise RequestError(
                f"An agent takes no '{name}' argument. Set model keys on its ChatModel, and pass "
                "the user as config={'configurable': {'session_id': ...}}."
            )
        turn = RunningTurn(self._parts, self._locate(config), parse_request(request))
        return turn.run(config, streaming=streaming)


def _chunk(piece: str | ChatResponse) -> AIMessageChunk:
    if isinstance(piece, str):
        return AIMessageChunk(content=piece)
    return AIMessageChunk(
        content="",
        id=piece.raw.id,
        usage_metadata=piece.raw.usage_metadata,
        response_metadata=piece.raw.response_metadata,
        chunk_position="last",
    )
