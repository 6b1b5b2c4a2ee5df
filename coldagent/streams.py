"""A reply as it is written. Its answer is stored if the stream is read to its end, or stopped."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Self

from coldagent import flow, notebook
from coldagent.errors import RequestError
from coldagent.events import Event, TextEvent
from coldagent.response import ChatResponse
from coldagent.turn.engine import Engine
from coldagent.turn.stop import Stop

_STOP_WAIT_SECONDS = 2


class _HasResponse:
    """This base class gives both kinds of stream their `response`."""

    _response: ChatResponse | None = None

    @property
    def response(self) -> ChatResponse:
        """The result, once the stream has ended or was stopped. Until then, a `RequestError`."""
        if self._response is None:
            raise RequestError(
                "The response exists only once the stream has been read to its end, or stopped."
            )
        return self._response


class ChatStream(_HasResponse, Iterator[str]):
    """An iterator of the reply's text, and a context manager that calls `close`."""

    def __init__(self, turn: Engine) -> None:
        self._stop = Stop()
        self._pieces = flow.stream(turn.run(streaming=True, stop=self._stop))
        self._reading = threading.RLock()
        self._read: list[str] = []

    def __next__(self) -> str:
        while event := self._next_event():
            if type(event) is TextEvent:
                return event.text
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """Read the stream as events, whose `type` is text, reasoning, tool_call or tool_result."""
        return iter(self._next_event, None)

    def stop(self) -> None:
        """End the stream, from any thread, and store the text so far. A running tool finishes."""
        self._stop.set()
        if self._reading.acquire(timeout=_STOP_WAIT_SECONDS):  # else the reader ends the turn
            try:
                if not self._pieces.gi_running:  # type: ignore[attr-defined]
                    self._next_event()
            finally:
                self._reading.release()

    def close(self) -> None:
        """Abandon the turn, from any thread, and free its connection."""
        self._stop.abandon()
        with self._reading:
            if not self._stop.abandons:
                self._next_event()
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _next_event(self) -> Event | None:
        with self._reading:
            for piece in self._pieces:
                if isinstance(piece, ChatResponse):
                    self._response = piece
                elif type(piece) is TextEvent:  # the turn has counted it as delivered
                    self._read.append(piece.text)
                    return piece
                elif not self._stop.is_set:
                    return piece
        return None

    def _ipython_display_(self) -> None:
        with closing(self):
            notebook.show_live("".join(self._read), self, lambda: self._response)


class AsyncChatStream(_HasResponse, AsyncIterator[str]):
    """An async iterator of the reply's text, and an async context manager that calls `aclose`."""

    def __init__(self, turn: Engine) -> None:
        self._stop = Stop()
        self._pieces = flow.astream(turn.run(streaming=True, stop=self._stop))
        self._reading = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = _Stopping(None)

    async def __anext__(self) -> str:
        while event := await self._next_event():
            if type(event) is TextEvent:
                return event.text
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """Read the stream as events, whose `type` is text, reasoning, tool_call or tool_result."""
        while event := await self._next_event():
            yield event

    def stop(self) -> Awaitable[None]:
        """As `ChatStream.stop`, from any task or thread. Await it to wait until it is stored."""
        if not self._stop.is_set:
            self._stop.set()
            loop = self._loop
            with suppress(RuntimeError):  # this thread runs no loop
                loop = loop or asyncio.get_running_loop()
            if loop and not loop.is_closed():
                self._stopping = _Stopping(
                    asyncio.run_coroutine_threadsafe(self._next_event(), loop)
                )
        return self._stopping

    async def aclose(self) -> None:
        """Abandon the turn, from any task, and free its connection."""
        self._stop.abandon()
        await self._stopping
        async with self._reading:
            await self._pieces.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _next_event(self) -> Event | None:
        self._loop = self._loop or asyncio.get_running_loop()
        async with self._reading:
            async for piece in self._pieces:
                if isinstance(piece, ChatResponse):
                    self._response = piece
                elif type(piece) is TextEvent or not self._stop.is_set:
                    return piece
        return None


class _Stopping:
    """This awaitable waits for a stop, which goes ahead whether or not it is awaited."""

    def __init__(self, work: Future[Any] | None) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, None]:
        if self._work:
            yield from asyncio.shield(asyncio.wrap_future(self._work))
