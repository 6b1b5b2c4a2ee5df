"""What a turn imposes on every agent that is called from within its tools."""

from collections.abc import Callable
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig

from coldagent.flow import Flow
from coldagent.memory.redaction import Redactor
from coldagent.request import Caller

_KEY = "coldagent_oversight"


class Oversight(NamedTuple):
    is_anonymous: bool
    """Only a turn can vouch that its caller has no id, rather than lost it on the way."""
    approvers: tuple[Callable[..., Any], ...]
    redactor: Redactor
    replies: list[AIMessage]
    """Gains their model calls, whose tokens are part of this turn's."""
    was_erased: Callable[[], Flow[bool]]

    def added_to(self, config: RunnableConfig, caller: Caller) -> RunnableConfig:
        ids = {"session_id": caller.user_id, "conversation_id": caller.conversation}
        return {**config, "configurable": {**config.get("configurable", {}), **ids, _KEY: self}}


def oversight_in(config: RunnableConfig) -> Oversight | None:
    return config.get("configurable", {}).get(_KEY)
