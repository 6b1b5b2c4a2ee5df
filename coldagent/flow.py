"""Logic that is written once for sync, async and streaming callers, and the drivers that run it.

A *flow* is a generator that does no I/O itself. When it needs some, it yields a `Step`, which holds
the blocking and the awaitable form of one call. The driver makes that call and sends back its
result, or throws its exception into the flow:

    def answer(model, prompt) -> Flow[str]:
        reply = yield from either(model.invoke, model.ainvoke, prompt)
        return reply.text

    run(answer(model, prompt))         # calls model.invoke
    await arun(answer(model, prompt))  # awaits model.ainvoke

An `Emitting` flow also yields events. `stream` and `astream` pass them on, and the other
drivers skip them.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, get_args

from langchain_core.runnables.config import ContextThreadPoolExecutor

from coldagent.runtime import LoopThread, PerProcess, awaited, on_thread

E = TypeVar("E")
P = ParamSpec("P")
T = TypeVar("T")

MAX_THREADS = 64


class Step(NamedTuple):
    """One piece of I/O, in its blocking and its awaitable form."""

    blocking: Callable[..., Any]
    awaitable: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]


Flow = Generator[Step, Any, T]
Emitting = Generator[Step | E, Any, T]


class AbandonedError(BaseException):
    """This ends a flow whose stream was closed. Unlike GeneratorExit, it lets clean-up do I/O."""


class _Finished(NamedTuple):
    """What a flow returned, as distinct from an event that it yielded."""

    result: Any


_background = PerProcess(LoopThread)
_threads = PerProcess(lambda: ContextThreadPoolExecutor(MAX_THREADS))  # asyncio's pool is too small


def either(
    blocking: Callable[..., T], awaitable: Callable[..., Awaitable[Any]], *args: Any
) -> Flow[T]:
    """Call whichever of two equivalent functions suits the driver."""
    result: T = yield Step(blocking, awaitable, args)
    return result


def threaded(function: Callable[..., T], *args: Any) -> Flow[T]:
    """Call a function that may block, off the event loop if there is one."""
    return either(function, partial(_in_pool, function), *args)


def _in_pool(function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(_threads.get(), function, *args)


def _on_own_thread(function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.wrap_future(on_thread(function, *args))


def resolved(value: Any) -> Flow[Any]:
    """Wait for `value` if it is awaitable."""
    if inspect.isawaitable(value):
        return (yield Step(lambda work: _background.get().run(work), awaited, (value,)))
    return value


def call(function: Callable[..., Any], *args: Any) -> Flow[Any]:
    """Call an app's function, which may be sync or async, under any driver."""
    if inspect.iscoroutinefunction(function):
        return (yield from resolved(function(*args)))
    result = yield from either(function, partial(_on_own_thread, function), *args)
    return (yield from resolved(result))


def as_async(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """The awaitable form of a function that does not block."""

    async def immediate(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return immediate


def with_variable(variable: ContextVar[Any], value: object, flow: Emitting[E, T]) -> Emitting[E, T]:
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


def parallel(flows: Sequence[Flow[E | None]]) -> Emitting[E, None]:
    """Run flows at the same time, and emit each one's result, if any, when it is ready."""
    if len(flows) == 1:
        if (result := (yield from flows[0])) is not None:
            yield result
        return
    jobs: list[Any] = yield Step(_start_threads, _start_tasks, (flows,))
    try:
        while jobs:
            finished, _ = yield Step(_wait, _await, (jobs,))
            for job in [job for job in jobs if job in finished]:
                jobs.remove(job)
                if (result := job.result()) is not None:
                    yield result
    finally:
        for job in jobs:
            job.cancel()


_wait = partial(futures.wait, return_when=futures.FIRST_COMPLETED)
_await = partial(asyncio.wait, return_when=asyncio.FIRST_COMPLETED)


def _start_threads(flows: Sequence[Flow[T]]) -> list[futures.Future[T]]:
    return [on_thread(run, flow) for flow in flows]


async def _start_tasks(flows: Sequence[Flow[T]]) -> list[asyncio.Task[T]]:
    return [asyncio.create_task(arun(flow)) for flow in flows]


def mapped(flow: Emitting[E, None], convert: Callable[[E], T | None]) -> Emitting[T, None]:
    """The flow with its events converted. Those that become None are left out."""
    resume: Callable[[Any], Any] = flow.send
    given: Any = None
    with suppress(StopIteration):
        while True:
            step = resume(given)
            try:
                output = step if type(step) is Step else convert(step)
                resume, given = flow.send, None if output is None else (yield output)
            except Exception as error:
                resume, given = flow.throw, error


def shielded(flow: Flow[T]) -> Flow[T]:
    """Finish a flow even if its task is cancelled, which web servers do again at every await."""
    return either(run, _shield, flow)


async def _shield(flow: Flow[T]) -> T:
    task, cancelled = asyncio.create_task(arun(flow)), None
    while not task.done():  # not left behind: the next turn, or the loop's end, may come at once
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()


def _advance(flow: Emitting[Any, Any], error: BaseException | None = None) -> Any:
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


async def _aadvance(flow: Emitting[Any, Any], error: BaseException | None = None) -> Any:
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


def run(flow: Emitting[Any, T]) -> T:
    while not isinstance(outcome := _advance(flow), _Finished):
        pass
    return cast("T", outcome.result)


async def arun(flow: Emitting[Any, T]) -> T:
    while not isinstance(outcome := await _aadvance(flow), _Finished):
        pass
    return cast("T", outcome.result)


def stream(flow: Emitting[E, Any]) -> Generator[E]:
    with suppress(AbandonedError):
        while not isinstance(piece := _advance(flow), _Finished):
            try:
                yield piece
            except GeneratorExit:
                _advance(flow, AbandonedError())
                raise


async def astream(flow: Emitting[E, Any]) -> AsyncGenerator[E]:
    with suppress(AbandonedError):
        while not isinstance(piece := await _aadvance(flow), _Finished):
            try:
                yield piece
            except GeneratorExit:
                await _aadvance(flow, AbandonedError())
                raise


def sync_form(start: Callable[P, Flow[T]]) -> Callable[P, T]:
    """The ordinary function that runs a flow."""

    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(start(*args, **kwargs))

    _describe(function, start, prefix="")
    return function


def async_form(start: Callable[P, Flow[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The coroutine function that runs a flow."""

    async def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(start(*args, **kwargs))

    _describe(function, start, prefix="a")
    return function


def _describe(function: Any, start: Any, prefix: str) -> None:
    """Let `help()` show `export(...) -> dict` for the flow `_export(...) -> Flow[dict]`."""
    update_wrapper(function, start)
    function.__name__ = prefix + start.__name__.removeprefix("_")
    function.__qualname__ = start.__qualname__.removesuffix(start.__name__) + function.__name__
    signature = inspect.signature(start)
    returns = signature.return_annotation
    if isinstance(returns, str):  # under `from __future__ import annotations`
        returns = returns.partition("[")[2].removesuffix("]")
    else:
        returns = get_args(returns)[-1]
    function.__signature__ = signature.replace(
        return_annotation=None if returns is NoneType else returns
    )
    function.__annotations__ = {**start.__annotations__, "return": returns}
