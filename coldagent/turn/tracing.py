"""Showing a turn to LangChain's callbacks as one run, with the model and tools beneath it."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config, patch_config
from langchain_core.runnables.config import var_child_runnable_config

from coldagent.flow import Emitting, resolved, with_variable
from coldagent.memory.history import History
from coldagent.memory.spans import manager_for, reported, without_streams
from coldagent.response import ChatResponse

E = TypeVar("E")
T = TypeVar("T")

# LangSmith and OpenInference read the first two. Both are set, because LangSmith would otherwise
# copy them from `configurable`, where they name a user and one of that user's conversations.
_CONVERSATION_KEYS = "session_id", "conversation_id", "langfuse_session_id"
_USER_KEYS = "user_id", "langfuse_user_id"


def labelled(
    config: RunnableConfig | None, agent: str, history: History, remembers: bool = True
) -> RunnableConfig:
    """The config with metadata that says whose turn it is.

    A user or conversation that the app or an outer turn has given stays, since a trace has one.
    """
    config, caller = ensure_config(config), history.caller
    labels = dict.fromkeys(_CONVERSATION_KEYS, history.scope_id) if remembers else {}
    if caller.user_id is not None:
        labels |= dict.fromkeys(_USER_KEYS, caller.user_id)
    if caller.conversation:
        labels["conversation_name"] = caller.conversation
    config["metadata"] = {**labels, **config["metadata"], "agent_name": agent}
    return config


def traced(
    name: str,
    inputs: object,
    config: RunnableConfig,
    start: Callable[[RunnableConfig], Emitting[E, ChatResponse]],
) -> Emitting[E, ChatResponse]:
    # A chain that a tool runs must not find this turn's history in its config.
    config["configurable"].pop("message_history", None)
    manager = yield from manager_for(config)
    name, run_id = config.pop("run_name", name), config.pop("run_id", None)
    if not manager.handlers:
        return (yield from start(config))
    run = yield from resolved(manager.on_chain_start(None, inputs, run_id, name=name))
    turn = _under(patch_config(config, callbacks=run.get_child()), start)
    return (yield from reported(run, turn, lambda response: response.raw))


def unstreamed(
    config: RunnableConfig, start: Callable[[RunnableConfig], Emitting[E, T]]
) -> Emitting[E, T]:
    """Make calls whose text must not reach `astream_events` or a graph's message stream."""
    if not isinstance(callbacks := config.get("callbacks"), BaseCallbackManager):
        return start(config)
    return _under({**config, "callbacks": without_streams(callbacks)}, start)


def _under(
    config: RunnableConfig, start: Callable[[RunnableConfig], Emitting[E, T]]
) -> Emitting[E, T]:
    # A bound model merges in the ambient config, so passing this one is not enough.
    return with_variable(var_child_runnable_config, config, start(config))
