"""The agent that the command line's options describe."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from coldagent.errors import ConfigError

if TYPE_CHECKING:
    from coldagent.agent import Agent
    from coldagent.request import UserId


def user_id(option: str | None) -> UserId:
    from coldagent.request import OMITTED

    return OMITTED if option is None else option


def open_agent(
    config: str | None,
    store: str | None,
    *,
    local: bool = False,
    memory_only: bool = False,
    with_delegates: bool = False,
    creates: bool = False,
) -> Agent:
    from coldagent.agent import Agent
    from coldagent.config.settings import Settings

    overrides: dict[str, Any] = {}
    if store is not None:
        overrides["chat_memory"] = {
            "persistent_store": _with_absolute_path(store, must_exist=memory_only and not creates)
        }
    if memory_only:  # these commands need no provider's key
        from coldagent.providers.unused_model import UnusedModel

        overrides["chat_model"] = UnusedModel()
        if not with_delegates:
            overrides["tools"] = []
    if config:
        return Agent.from_file(config, **overrides)
    if local:
        overrides["chat_model"] = {"provider": "local"}
    elif not memory_only and not Settings().model:
        raise ConfigError(
            "Choose a model: pass --local or --config FILE, or set COLDAGENT_MODEL__PROVIDER and "
            "COLDAGENT_MODEL__MODEL_NAME."
        )
    return Agent({"chat_memory": True, **overrides})


def _with_absolute_path(store: str, must_exist: bool) -> str:
    """A path on the command line is relative to the shell's folder, not to the agent file's."""
    if (path := store.removeprefix("sqlite:///")) in (store, "", ":memory:"):
        return store
    if not (file := Path(path).expanduser().absolute()).exists() and must_exist:
        raise ConfigError(f"--store: there is no file {file}.")
    return f"sqlite:///{file}"
