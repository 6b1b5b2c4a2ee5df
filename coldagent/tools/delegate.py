"""An agent as another agent's tool."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from coldagent.errors import ConfigError
from coldagent.request import OMITTED, Caller

if TYPE_CHECKING:
    from typing import Any

    from coldagent.agent import Agent

_ANONYMOUS = "coldagent_anonymous"


def with_caller(config: RunnableConfig, caller: Caller, is_anonymous: bool) -> RunnableConfig:
    """The config for a turn's tools, by which an agent or chain inside one knows the user."""
    ids = {"session_id": caller.user_id, "conversation_id": caller.conversation}
    given = config.get("configurable", {})
    return {**config, "configurable": {**given, **ids, _ANONYMOUS: is_anonymous}}


def delegation_tool(agent: Agent, name: str | None, description: str | None) -> BaseTool:
    if not agent.name:
        raise ConfigError(
            "An agent that is used as a tool needs a name, which also keeps its memory apart."
        )

    def ask(message: str, config: RunnableConfig) -> str:
        return agent.chat(message, **_ids(config)).message

    async def aask(message: str, config: RunnableConfig) -> str:
        return (await agent.achat(message, **_ids(config))).message

    name = name or re.sub("[^A-Za-z0-9_-]", "_", agent.name)[:64]
    description = description or f"Send a message to the {agent.name} assistant and get its reply."
    return StructuredTool.from_function(ask, aask, name, description)


def _ids(config: RunnableConfig) -> dict[str, Any]:
    given = config.get("configurable", {})
    # Only a coldagent turn can vouch that its caller has no id, rather than lost it on the way.
    user_id = OMITTED if given.get(_ANONYMOUS) else given.get("session_id")
    return {"user_id": user_id, "conversation": given.get("conversation_id")}
