"""Ending an async stream whose server has gone silent."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class SilenceTimer:
    """This timer limits each wait of a stream. `asyncio.timeout` would make a new one per chunk."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._waiting: asyncio.Task[Any] | None = None
        self._deadline = 0.0
        self._has_expired = False

    async def wait(self, work: Awaitable[T]) -> T:
        task = asyncio.current_task()
        if not (self._seconds and task):
            return await work
        self._waiting, self._deadline = task, self._loop.time() + self._seconds
        self._timer = self._timer or self._loop.call_at(self._deadline, self._check)
        cancellations = task.cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            if self._has_expired and task.uncancel() <= cancellations:
                raise TimeoutError from None
            raise
        finally:
            self._waiting = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if self._waiting and self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._check)
        elif self._waiting:
            self._has_expired = True
            self._waiting.cancel()
