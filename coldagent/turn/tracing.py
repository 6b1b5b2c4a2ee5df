"""Showing a turn to LangChain's callbacks as one run, with the model and tools beneath it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config, patch_config
from langchain_core.runnables.config import var_child_runnable_config

from coldagent.flow import Emitting, resolved, with_variable
from coldagent.memory.history import History
from coldagent.memory.spans import manager_for, reported, without_streams
from coldagent.response import ChatResponse
from coldagent.turn.parent import parent_in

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
    given = _without_another_users_labels(config["metadata"], caller.user_id)
    labels = {
        **_aliases(_CONVERSATION_KEYS, given, history.scope_id if remembers else None),
        **_aliases(_USER_KEYS, given, caller.user_id),
    }
    if remembers:  # set even if it is empty, or callbacks would inherit an outer turn's
        labels["conversation_name"] = caller.conversation or ""
    config["metadata"] = {**labels, **given, "agent_name": agent}
    return config


def _aliases(keys: Sequence[str], given: dict[str, Any], default: str | None) -> dict[str, Any]:
    """One value for all the keys, so that a pseudonym under one hides the real id under all."""
    value = next((given[key] for key in keys if key in given), default)
    return {} if value is None else dict.fromkeys(keys, value)


def _without_another_users_labels(metadata: dict[str, Any], user_id: str | None) -> dict[str, Any]:
    """A tool may start a turn for another user, which must not be traced as its own user's."""
    outer = var_child_runnable_config.get() or {}
    if not parent_in(outer) or user_id in (None, outer["configurable"]["session_id"]):
        return metadata
    labels = (*_CONVERSATION_KEYS, *_USER_KEYS, "conversation_name")
    inherited = {key for key in labels if metadata.get(key) == outer.get("metadata", {}).get(key)}
    return {key: value for key, value in metadata.items() if key not in inherited}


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
