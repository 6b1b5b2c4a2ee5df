"""An agent as another agent's tool."""

import re
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool

from coldagent.errors import ConfigError
from coldagent.memory.api import Memory
from coldagent.request import OMITTED, Id, RequestLike, UserId
from coldagent.response import ChatResponse
from coldagent.turn.parent import parent_in


class Delegate(Protocol):
    """A delegate is an agent that another agent calls as a tool."""

    name: str | None
    memory: Memory

    def chat(
        self, request: RequestLike, user_id: UserId, *, conversation: Id | None
    ) -> ChatResponse: ...

    async def achat(
        self, request: RequestLike, user_id: UserId, *, conversation: Id | None
    ) -> ChatResponse: ...


class DelegationTool(StructuredTool):
    """This tool sends a message to a delegate and returns its reply."""

    agent: Any = None


class HandoffTool(DelegationTool):
    """Once this tool has run, its agent takes the rest of the turn."""


def delegation_tool(
    agent: Delegate, name: str | None, description: str | None, handoff: bool = False
) -> BaseTool:
    if not agent.name:
        raise ConfigError(
            "An agent that is used as a tool needs a name, which also keeps its memory apart."
        )

    def ask(message: str, config: RunnableConfig) -> str:
        return agent.chat(message, **_ids(config)).message

    async def aask(message: str, config: RunnableConfig) -> str:
        return (await agent.achat(message, **_ids(config))).message

    name = name or re.sub("[^A-Za-z0-9_-]", "_", agent.name)[:64]
    if handoff:
        return HandoffTool.from_function(
            func=lambda: (
                f"The conversation is handed to the {agent.name} assistant, who answers now."
            ),
            name=name,
            description=description or f"Hand the conversation to the {agent.name} assistant.",
            agent=agent,
        )
    description = description or f"Send a message to the {agent.name} assistant and get its reply."
    return DelegationTool.from_function(
        func=ask, coroutine=aask, name=name, description=description, agent=agent
    )


def _ids(config: RunnableConfig) -> dict[str, Any]:
    given, parent = config.get("configurable", {}), parent_in(config)
    user_id = OMITTED if parent and parent.is_anonymous else given.get("session_id")
    return {"user_id": user_id, "conversation": given.get("conversation_id")}
