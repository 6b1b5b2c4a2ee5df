"""The turn behind LangChain's `RunnableWithMessageHistory`."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import ConfigurableFieldSpec, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.graph import Graph
from langchain_core.runnables.history import RunnableWithMessageHistory

from coldagent.errors import RequestError
from coldagent.memory.history import History
from coldagent.request import OMITTED, Id, RequestLike, UserId, parse_request
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.engine import Engine
from coldagent.turn.parent import parent_in
from coldagent.turn.runnable import TurnRunnable

SESSION_SPECS = [
    ConfigurableFieldSpec("session_id", str, "Session ID", "The user.", None, is_shared=True),
    ConfigurableFieldSpec(
        "conversation_id", str | None, "Conversation ID", "Optional.", None, is_shared=True
    ),
]


class TurnWithHistory(RunnableWithMessageHistory):
    """This subclass finds a session's history as LangChain does, but lets the turn do the saving.

    The stock pipeline saves in a listener, which hides a failed write, and finds the new messages
    by the history's length, which loses them when turns overlap.
    """

    needs_session: bool

    def __init__(
        self, blueprint: AgentBlueprint, history: Callable[..., History], needs_session: bool
    ) -> None:
        def get_session_history(session_id: Any, conversation_id: Any = None) -> History:
            return history(session_id, conversation_id)

        # Not the stock constructor, which builds that pipeline and warns of its deprecation.
        RunnableBindingBase.__init__(
            self,
            bound=TurnRunnable(blueprint),
            get_session_history=get_session_history,
            history_factory_config=SESSION_SPECS,
            needs_session=needs_session,
        )

    def turn(
        self,
        request: RequestLike,
        user_id: UserId,
        conversation: Id | None,
        config: RunnableConfig | None,
        options: Mapping[str, Any],
    ) -> Engine:
        """Build the same turn as `invoke`, but with the user and conversation as arguments."""
        history = self.get_session_history(*caller_ids(user_id, conversation, config))
        if config:  # as `invoke` does, so that a turn inside a tool stays under its parent
            config = merge_configs(ensure_config(), config)
        blueprint = cast("TurnRunnable", self.bound).blueprint
        return Engine(blueprint, cast("History", history), parse_request(request, options), config)

    @property
    def OutputType(self) -> Any:
        return AIMessage

    def get_graph(self, config: RunnableConfig | None = None) -> Graph:
        return self.bound.get_graph(config)  # drawing a chain needs no session

    def _merge_configs(self, *configs: RunnableConfig | None) -> RunnableConfig:
        config = RunnableBindingBase._merge_configs(self, *configs)
        history = self.get_session_history(*ids_in(config, self.needs_session))
        config.setdefault("configurable", {})["message_history"] = history
        return config


def caller_ids(
    user_id: UserId, conversation: Id | None, config: RunnableConfig | None
) -> tuple[UserId, Id | None]:
    """The user and the conversation of a `chat`. Those that it leaves out come from its config."""
    if not isinstance(config, Mapping | None):
        raise RequestError(f"config must be a dict, not {type(config).__name__}.")
    if user_id is OMITTED:
        # Inside a chain or a tool, the call is for the user of that run.
        config = merge_configs(ensure_config(), config) if config else ensure_config()
    if not config:
        return user_id, conversation
    given, parent = config.get("configurable", {}), parent_in(config)
    if user_id is OMITTED and not (parent and parent.is_anonymous):
        user_id = given.get("session_id", OMITTED)
    return user_id, given.get("conversation_id") if conversation is None else conversation


def ids_in(config: RunnableConfig, needs_session: bool) -> tuple[Any, Any]:
    """The user and the conversation."""
    given = config.get("configurable", {})
    if needs_session and "session_id" not in given:
        raise RequestError(
            "This call needs a user: pass config={'configurable': {'session_id': user_id}}."
        )
    return given.get("session_id"), given.get("conversation_id")
