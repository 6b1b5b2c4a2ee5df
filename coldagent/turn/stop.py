"""Stopping a stream from another thread or task, even while the model is silent."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from coldagent.providers.http.connections import Hangup
from coldagent.runtime import on_thread


class StoppedError(Exception):
    """Ends a turn's dialogue where it is."""


class Stop:
    def __init__(self) -> None:
        self.is_set = False
        self._wake: Callable[[], object] = lambda: None
        self._waiting: asyncio.Task[Any] | None = None

    def set(self) -> None:
        self.is_set = True
        with suppress(RuntimeError):  # its loop has closed
            self._wake()

    def until_set(self, source: Generator[Any]) -> Generator[Any]:
        """Another thread does the reading, since not every model's read can be interrupted."""
        queue, hangup, is_wanted = SimpleQueue[Any](), Hangup(), True

        def pump() -> None:
            try:
                with hangup.watching(), closing(source):
                    for chunk in source:
                        queue.put(chunk)
                        if not is_wanted:
                            break
            finally:
                queue.put(None)

        self._wake, reading = lambda: queue.put(None), on_thread(pump)
        try:
            while not self.is_set and (chunk := queue.get()) is not None:
                yield chunk
            if not self.is_set:
                reading.result()
        finally:
            is_wanted = False
            hangup.hang_up()

    async def anext(self, source: AsyncIterator[Any], end: None) -> Any:
        """As `asyncio.timeout` would interrupt it, without that object's cost for each chunk."""
        task: Any = asyncio.current_task()
        self._waiting, self._wake, cancelling = task, self._interrupt_soon, task.cancelling()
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
        if task:  # or the chunk came first
            task.cancel()
