"""Showing a turn to LangChain's callbacks as one run, with the model and tools beneath it."""

from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config, patch_config
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
    var_child_runnable_config,
)

from coldagent.flow import Emitting, as_async, either, resolved, with_variable
from coldagent.response import ChatResponse

E = TypeVar("E")
T = TypeVar("T")

_async_manager = as_async(get_async_callback_manager_for_config)


def traced(
    name: str,
    inputs: object,
    config: RunnableConfig | None,
    start: Callable[[RunnableConfig], Emitting[E, ChatResponse]],
) -> Emitting[E, ChatResponse]:
    config = ensure_config(config)
    # A chain that a tool runs must not find this turn's history in its config.
    config["configurable"].pop("message_history", None)
    manager: Any = yield from either(get_callback_manager_for_config, _async_manager, config)
    name, run_id = config.pop("run_name", name), config.pop("run_id", None)
    if not manager.handlers:
        return (yield from start(config))
    run = yield from resolved(manager.on_chain_start(None, inputs, run_id, name=name))
    try:
        response = yield from _under(patch_config(config, callbacks=run.get_child()), start)
    except BaseException as error:
        if not isinstance(error, GeneratorExit):  # a closing generator cannot yield a step
            yield from resolved(run.on_chain_error(error))
        raise
    yield from resolved(run.on_chain_end(response.raw))
    return response


def unstreamed(
    config: RunnableConfig, start: Callable[[RunnableConfig], Emitting[E, T]]
) -> Emitting[E, T]:
    """Make calls whose text must not reach `astream_events` or a graph's message stream."""
    if not isinstance(callbacks := config.get("callbacks"), BaseCallbackManager):
        return start(config)
    quiet = callbacks.copy()
    for handler in callbacks.handlers:
        if hasattr(handler, "tap_output_aiter"):
            quiet.remove_handler(handler)
    return _under({**config, "callbacks": quiet}, start)


def _under(
    config: RunnableConfig, start: Callable[[RunnableConfig], Emitting[E, T]]
) -> Emitting[E, T]:
    # A bound model merges in the ambient config, so passing this one is not enough.
    return with_variable(var_child_runnable_config, config, start(config))
