"""Resources that must follow the process or event loop that uses them, and optional packages."""

import asyncio
import importlib
import os
import threading
import warnings
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from types import ModuleType
from typing import Any, Generic, TypeVar

from coldagent.errors import ConfigError

T = TypeVar("T")

_called_from: ContextVar["LoopThread"] = ContextVar("coldagent_loop")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(error.name or module, extra) from error


def missing(package: str, extra: str) -> ConfigError:
    return ConfigError(
        f"The package {package} is missing. Install coldagent's '{extra}' extra: "
        f'in a clone, pip install ".[{extra}]"'
    )


@contextmanager
def without_community_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`langchain-community` is being", DeprecationWarning)
        yield


class Guard:
    """A guard runs functions under a lock that neither Ctrl-C nor a fork can leave held."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def run(self, function: Callable[..., T], *args: Any) -> T:
        pid = os.getpid()
        lock = self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())
        try:
            with lock:
                return function(*args)
        except BaseException:
            with suppress(RuntimeError):  # an interrupt can land between `with` and its block
                lock.release()
            raise


class PerProcess(Generic[T]):
    """This class keeps one value per process, so that a fork shares no socket, lock or thread."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._guard = Guard()
        # The parent's value stays referenced in a child: finalising it could disturb the parent.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        value = self._values.get(os.getpid())
        return self._guard.run(self._create_once) if value is None else value

    def pop(self) -> T | None:
        return self._values.pop(os.getpid(), None)

    def _create_once(self) -> T:
        pid = os.getpid()
        value = self._values.get(pid)
        if value is None:
            value = self._values[pid] = self._create()
        return value


def on_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Start a call on a daemon thread. A pool's threads would keep the process from exiting."""
    future = Future[T]()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return future


class KeyedLocks:
    """These locks let one thread at a time work on a key. Keys share a fixed number of locks."""

    def __init__(self) -> None:
        self._locks = PerProcess(lambda: [threading.Lock() for _ in range(256)])

    def __getitem__(self, key: str) -> threading.Lock:
        locks = self._locks.get()
        return locks[hash(key) % len(locks)]


class PerLoop(Generic[T]):
    """This class keeps one value per event loop, and closes it when that loop shuts down."""

    def __init__(self, create: Callable[[], T], close: Callable[[T], Awaitable[object]]) -> None:
        self._create = create
        self._close = close
        self._values: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None]]] = {}
        # The finalizer keeps the values out of garbage cycles, so asyncio can still close them.
        weakref.finalize(self, self._values.clear).atexit = False

    async def get(self) -> T:
        loop = asyncio.get_running_loop()
        if loop not in self._values:
            for closed in filter(lambda other: other.is_closed(), list(self._values)):
                self._values.pop(closed, None)
            value = self._create()
            closer = _close_at_shutdown(value, self._close)
            self._values[loop] = value, closer
            await anext(closer)
        return self._values[loop][0]

    async def aclose(self) -> None:
        if entry := self._values.pop(asyncio.get_running_loop(), None):
            await entry[1].aclose()


async def _close_at_shutdown(
    value: T, close: Callable[[T], Awaitable[object]]
) -> AsyncGenerator[None]:
    # A suspended async generator is the one thing that asyncio finalises before a loop closes.
    try:
        yield
    finally:
        await close(value)


class LoopThread:
    """A loop thread runs an event loop, so that sync code can await even in a running loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="coldagent", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def submit(self, work: Awaitable[T]) -> Future[T]:
        async def marked() -> T:
            _called_from.set(self)
            return await work

        return asyncio.run_coroutine_threadsafe(marked(), self._loop)

    def run(self, work: Awaitable[T]) -> T:
        if _called_from.get(None) is self:
            # A coroutine of this very loop is waiting for the caller, and would do so forever.
            return on_thread(lambda: asyncio.run(awaited(work))).result()
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


async def awaited(work: Awaitable[T]) -> T:
    return await work
