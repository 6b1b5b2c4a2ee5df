"""What a turn imposes on every agent that is called from within its tools."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.flow import Flow
from coldagent.request import Caller
from coldagent.text.redaction import Redactor

_KEY = "coldagent_oversight"


@dataclass
class Delegation:
    """One call to an agent. Its steps come back here if it must wait, and return to it after."""

    steps: list[BaseMessage]


class ParentTurn(NamedTuple):
    is_anonymous: bool
    """Only a turn can vouch that its caller has no id, rather than lost it on the way."""
    approvers: tuple[Callable[..., Any], ...]
    needs_approval: tuple[Callable[..., Any], ...]
    """Each says whether a call needs the user's approval."""
    can_pause: bool
    redactor: Redactor
    replies: list[AIMessage]
    """Gains their model calls, whose tokens are part of this turn's."""
    was_erased: Callable[[], Flow[bool]]
    delegation: Delegation | None = None

    def added_to(self, config: RunnableConfig, caller: Caller) -> RunnableConfig:
        ids = {"session_id": caller.user_id, "conversation_id": caller.conversation}
        given = {**config.get("configurable", {}), **ids, "context": caller.context, _KEY: self}
        return {**config, "configurable": given}


def parent_in(config: RunnableConfig) -> ParentTurn | None:
    return config.get("configurable", {}).get(_KEY)
