"""Waiting for work that another thread or task has begun, in place of doing it again."""

import asyncio
import os
import threading
import time

from coldagent.flow import Flow, either

_POLL_SECONDS = 0.005
_LONGEST_WAIT_SECONDS = 60


class SharedWork:
    """This is work that its creator does and others wait for. They do it too if it never ends."""

    def __init__(self) -> None:
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._deadline = time.monotonic() + _LONGEST_WAIT_SECONDS

    def finish(self) -> None:
        self._deadline = 0

    def wait(self) -> Flow[None]:
        while time.monotonic() < self._deadline and os.getpid() == self._process:
            yield from either(self._sleep, asyncio.sleep, _POLL_SECONDS)

    def _sleep(self, seconds: float) -> None:
        # In a notebook, a sync call can run on the loop of the task that it would wait for.
        if threading.get_ident() == self._thread:
            self.finish()
        else:
            time.sleep(seconds)
