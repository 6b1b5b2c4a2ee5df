"""What a turn imposes on every agent that is called from within its tools."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.flow import Flow
from coldagent.request import Caller
from coldagent.text.redaction import Redactor

_KEY = "coldagent_oversight"


@dataclass
class Delegation:
    """A delegation is one call to a delegate. It carries the delegate's steps across a pause."""

    steps: list[BaseMessage]


class ParentTurn(NamedTuple):
    """A parent turn passes its approval rules and redaction to the agents that its tools call."""

    is_anonymous: bool
    """Whether the user has no id. This tells a delegate that the id was not lost on the way."""
    approvers: tuple[Callable[..., Any], ...]
    needs_approval: tuple[Callable[..., Any], ...]
    """Each says whether a call needs the user's approval."""
    can_pause: bool
    redactor: Redactor
    replies: list[AIMessage]
    """Delegates add their replies here, so that their tokens count towards this turn."""
    was_erased: Callable[[], Flow[bool]]
    timezone: tzinfo
    is_private: bool
    delegation: Delegation | None = None

    def added_to(self, config: RunnableConfig, caller: Caller) -> RunnableConfig:
        ids = {"session_id": caller.user_id, "conversation_id": caller.conversation}
        given = {**config.get("configurable", {}), **ids, "context": caller.context, _KEY: self}
        return {**config, "configurable": given}


def parent_in(config: RunnableConfig) -> ParentTurn | None:
    return config.get("configurable", {}).get(_KEY)
