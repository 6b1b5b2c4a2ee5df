"""Showing memory's work to LangChain's callbacks, as runs beneath the one that is in progress."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
    var_child_runnable_config,
)

from coldagent.flow import Emitting, Flow, as_async, either, resolved

E = TypeVar("E")
T = TypeVar("T")

_async_manager = as_async(get_async_callback_manager_for_config)


def manager_for(config: RunnableConfig) -> Flow[Any]:
    """The sync or async callback manager, whichever suits the driver."""
    return either(get_callback_manager_for_config, _async_manager, config)


def without_streams(callbacks: BaseCallbackManager) -> BaseCallbackManager:
    """A copy without the handlers behind `astream_events` and a graph's message stream."""
    quiet = callbacks.copy()
    for handler in callbacks.handlers:
        if hasattr(handler, "tap_output_aiter"):
            quiet.remove_handler(handler)
    return quiet


def reported(run: Any, work: Emitting[E, T], output: Callable[[T], object]) -> Emitting[E, T]:
    """Do the work of a run that has started, and tell its callbacks how it ended."""
    try:
        result = yield from work
    except BaseException as error:
        if not isinstance(error, GeneratorExit):  # a closing generator cannot yield a step
            yield from resolved(run.on_chain_error(error))
        raise
    yield from resolved(run.on_chain_end(output(result)))
    return result


def span(name: str, work: Flow[T], output: Callable[[T], Mapping[str, object]]) -> Flow[T]:
    """Do the work as a run of its own, if a handler listens. `output` must give no message text."""
    config = var_child_runnable_config.get() or {}
    callbacks = config.get("callbacks")
    if not (isinstance(callbacks, BaseCallbackManager) and callbacks.handlers):
        return (yield from work)
    manager = yield from manager_for({**config, "callbacks": without_streams(callbacks)})
    run = yield from resolved(manager.on_chain_start(None, {}, name=name))
    return (yield from reported(run, work, output))
