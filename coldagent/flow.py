"""Logic written once, as a generator without I/O, and the drivers that run it.

A flow yields a `Step` when it needs I/O and is resumed with the result or the exception. Anything
else that it yields is streamed. `run`, `arun`, `stream` and `astream` drive it.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from langchain_core.runnables.config import ContextThreadPoolExecutor

from coldagent.runtime import LoopThread, PerProcess, awaited

P = ParamSpec("P")
T = TypeVar("T")

MAX_THREADS = 64


class Step(NamedTuple):
    """One piece of I/O, in its blocking and its awaitable form."""

    blocking: Callable[..., Any]
    awaitable: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]


Flow = Generator[Any, Any, T]


class AbandonedError(BaseException):
    """Thrown into a flow whose reader has left. Unlike GeneratorExit, it lets clean-up do I/O."""


class _Finished(NamedTuple):
    result: Any


_background = PerProcess(LoopThread)
# Apart from each other and from asyncio's few threads, so that slow tools hold up no other turn.
_own_threads = PerProcess[Executor](lambda: ContextThreadPoolExecutor(MAX_THREADS))
_app_threads = PerProcess[Executor](lambda: ContextThreadPoolExecutor(MAX_THREADS))


def either(
    blocking: Callable[..., T], awaitable: Callable[..., Awaitable[Any]], *args: Any
) -> Flow[T]:
    """Call whichever of two equivalent functions suits the driver."""
    result: T = yield Step(blocking, awaitable, args)
    return result


def threaded(function: Callable[..., T], *args: Any) -> Flow[T]:
    """Call a function that may block, off the event loop if there is one."""
    return either(function, partial(_off_loop, _own_threads, function), *args)


def _off_loop(
    threads: PerProcess[Executor], function: Callable[..., T], *args: Any
) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads.get(), function, *args)


def resolved(value: Any) -> Flow[Any]:
    """Wait for `value` if it is awaitable."""
    if inspect.isawaitable(value):
        return (yield Step(lambda work: _background.get().run(work), awaited, (value,)))
    return value


def call(function: Callable[..., Any], *args: Any) -> Flow[Any]:
    """Call an app's function, which may be sync or async, under any driver."""
    if inspect.iscoroutinefunction(function):
        return (yield from resolved(function(*args)))
    result = yield from either(function, partial(_off_loop, _app_threads, function), *args)
    return (yield from resolved(result))


def as_async(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """The awaitable form of a function that does not block."""

    async def immediate(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return immediate


def with_variable(variable: ContextVar[Any], value: object, flow: Flow[T]) -> Flow[T]:
    """Run a flow with a context variable set, except while its stream's reader has control."""
    resume: Callable[[Any], Any] = flow.send
    given: Any = None
    outer = variable.get()
    while True:
        variable.set(value)
        try:
            step = resume(given)
        except StopIteration as end:
            variable.set(outer)
            return cast("T", end.value)
        except BaseException:
            variable.set(outer)
            raise
        if type(step) is not Step:
            variable.set(outer)
        try:
            resume, given = flow.send, (yield step)
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, given = flow.throw, error
        if type(step) is not Step:
            outer = variable.get()  # the reader may resume it from another context


def parallel(flows: Sequence[Flow[T]]) -> Flow[list[T]]:
    """Run flows at the same time, and return their results in order."""
    if len(flows) == 1:
        return [(yield from flows[0])]
    return (yield from either(_run_on_threads, _run_as_tasks, flows))


def _run_on_threads(flows: Sequence[Flow[T]]) -> list[T]:
    threads = ContextThreadPoolExecutor(MAX_THREADS)
    try:
        return list(threads.map(run, flows))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


async def _run_as_tasks(flows: Sequence[Flow[T]]) -> list[T]:
    return await asyncio.gather(*map(arun, flows))


def _advance(flow: Flow[Any], error: BaseException | None = None) -> Any:
    result = None
    while True:
        try:
            step = flow.send(result) if error is None else flow.throw(error)
        except StopIteration as end:
            return _Finished(end.value)
        if type(step) is not Step:
            return step
        try:
            result, error = step.blocking(*step.args), None
        except BaseException as raised:
            error = raised


async def _aadvance(flow: Flow[Any], error: BaseException | None = None) -> Any:
    result = None
    while True:
        try:
            step = flow.send(result) if error is None else flow.throw(error)
        except StopIteration as end:
            return _Finished(end.value)
        if type(step) is not Step:
            return step
        try:
            result, error = await step.awaitable(*step.args), None
        except BaseException as raised:
            error = raised


def run(flow: Flow[T]) -> T:
    while not isinstance(outcome := _advance(flow), _Finished):
        pass
    return cast("T", outcome.result)


async def arun(flow: Flow[T]) -> T:
    while not isinstance(outcome := await _aadvance(flow), _Finished):
        pass
    return cast("T", outcome.result)


def stream(flow: Flow[Any]) -> Generator[Any]:
    while not isinstance(piece := _advance(flow), _Finished):
        try:
            yield piece
        except GeneratorExit:
            with suppress(AbandonedError):
                _advance(flow, AbandonedError())
            raise


async def astream(flow: Flow[Any]) -> AsyncGenerator[Any]:
    while not isinstance(piece := await _aadvance(flow), _Finished):
        try:
            yield piece
        except GeneratorExit:
            with suppress(AbandonedError):
                await _aadvance(flow, AbandonedError())
            raise


def sync_form(start: Callable[P, Flow[T]]) -> Callable[P, T]:
    """The ordinary function that runs a flow."""

    @wraps(start)
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(start(*args, **kwargs))

    return function


def async_form(start: Callable[P, Flow[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The coroutine function that runs a flow."""

    @wraps(start)
    async def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(start(*args, **kwargs))

    return function
