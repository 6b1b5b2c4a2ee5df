"""Stopping a stream from another thread or task, even while the model is silent."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from coldagent.runtime import on_thread


class StoppedError(Exception):
    """Ends a turn's dialogue where it is."""


class Stop:
    def __init__(self) -> None:
        self.is_set = False
        self._wake: Callable[[], object] = lambda: None

    def set(self) -> None:
        self.is_set = True
        with suppress(RuntimeError):  # its loop has closed
            self._wake()

    def until_set(self, source: Generator[Any]) -> Generator[Any]:
        """A blocked read cannot be interrupted, so another thread does the reading."""
        queue, is_wanted = SimpleQueue[Any](), True

        def pump() -> None:
            try:
                with closing(source):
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

    async def anext(self, source: AsyncIterator[Any], end: None) -> Any:
        def expire() -> None:
            with suppress(RuntimeError):  # the chunk came first
                wait.reschedule(0)

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as wait:
                self._wake = lambda: loop.call_soon_threadsafe(expire)
                return end if self.is_set else await anext(source, end)
        except TimeoutError:
            if not wait.expired():
                raise
            return end
