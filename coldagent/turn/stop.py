"""Stopping a stream from another thread or task, even while the model is silent."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from coldagent.providers.http.connections import Hangup, HungUp
from coldagent.runtime import on_thread


class StoppedError(Exception):
    """This error ends the agent loop when the reader stops the stream."""


class Stop:
    """A stop is a flag that also wakes a turn that is waiting for the model's next chunk."""

    def __init__(self) -> None:
        self.is_set = False
        self.abandons = False
        """Whether the turn is to end without storing its text."""
        self._wake: Callable[[], object] = lambda: None
        self._waiting: asyncio.Task[Any] | None = None

    def set(self) -> None:
        self.is_set = True
        with suppress(RuntimeError):  # its loop has closed
            self._wake()

    def abandon(self) -> None:
        """Stop and store nothing, unless the stream has been stopped already."""
        if not self.is_set:
            self.abandons = True
            self.set()

    def until_set(self, source: Generator[Any]) -> Generator[Any]:
        """Yield chunks until stopped.

        A thread reads them, as some reads cannot be interrupted. Once they come from a socket that
        the hangup can close, the caller reads the rest, since a thread costs time on each chunk.
        """
        queue, hangup, context = SimpleQueue[Any](), Hangup(), copy_context()
        chunks = hangup.watching(source)
        is_wanted = True

        def pump() -> None:
            try:
                for chunk in chunks:
                    queue.put(chunk)
                    if not is_wanted or hangup.has_sockets:
                        break
            finally:
                queue.put(None)

        def wake() -> None:
            queue.put(None)
            hangup.hang_up()

        pumping = on_thread(context.run, pump)
        self._wake = wake
        try:
            while not self.is_set and (chunk := queue.get()) is not None:
                yield chunk
            if not self.is_set:
                pumping.result()
            while not self.is_set and (chunk := context.run(next, chunks, None)) is not None:
                yield chunk
        except (Exception, HungUp):
            if not self.is_set:
                raise
        finally:
            is_wanted = False
            hangup.hang_up()
            pumping.add_done_callback(lambda _: context.run(chunks.close))

    async def anext(self, source: AsyncIterator[Any], end: None) -> Any:
        """Await the next chunk, or give `end` if stopped. Cheaper than `asyncio.timeout`."""
        task: Any = asyncio.current_task()
        cancelling = task.cancelling()
        self._waiting = task
        self._wake = self._interrupt_soon
        try:
            return end if self.is_set else await anext(source, end)
        except asyncio.CancelledError:
            if self._waiting or task.uncancel() > cancelling:  # someone else cancelled it
                raise
            return end
        finally:
            self._waiting = None

    def _interrupt_soon(self) -> None:
        if task := self._waiting:
            task.get_loop().call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        task, self._waiting = self._waiting, None
        if task:  # None if the chunk arrived first
            task.cancel()
