"""Waiting for work that another thread or task has begun, in place of doing it again."""

import asyncio
import os
import threading
import time
from functools import partial
from typing import NamedTuple

from coldagent.flow import Flow, as_async, either
from coldagent.runtime import Guard

_POLL_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 60


class _Worker(NamedTuple):
    """The worker is the caller that has taken the work on."""

    process: int
    thread: int
    deadline: float


class SharedWork:
    """This is work that one caller does while the others wait."""

    def __init__(self) -> None:
        self.is_done = False
        self._worker: _Worker | None = None
        self._guard = Guard()

    def wait_or_take(self) -> Flow[None]:
        """Return once the work is done, or is the caller's to do."""
        take_blocking, take_async = partial(self._take, blocks=True), as_async(self._take)
        while not self.is_done and not (yield from either(take_blocking, take_async)):
            yield from either(time.sleep, asyncio.sleep, _POLL_SECONDS)

    def give_up(self) -> None:
        """Leave the work to the next caller."""
        self._worker = None

    def _take(self, blocks: bool = False) -> bool:
        me = _Worker(os.getpid(), threading.get_ident(), time.monotonic() + _LONGEST_WAIT_SECONDS)

        def take() -> bool:
            worker = self._worker
            is_busy = worker and worker.process == me.process and time.monotonic() < worker.deadline
            # In a notebook, a sync call can block the loop of the task that it would wait for.
            if worker and is_busy and not (blocks and worker.thread == me.thread):
                return False
            self._worker = me
            return True

        return self._guard.run(take)
