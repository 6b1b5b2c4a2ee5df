"""`RunnableWithMemory`: an agent's memory, around any chain, model or compiled graph."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast
from uuid import uuid4

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import (
    ConfigurableFieldSpec,
    Runnable,
    RunnableConfig,
    RunnableSequence,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.graph import Graph
from langchain_core.runnables.history import RunnableWithMessageHistory

from coldagent.chat_model import unwrapped
from coldagent.config.context import Context
from coldagent.config.sections import AgentKeys, MemoryKeys
from coldagent.config.settings import Settings
from coldagent.errors import ConfigError, RequestError
from coldagent.flow import Flow
from coldagent.memory.api import Memory
from coldagent.memory.preferences import Preferences
from coldagent.memory.scope import MemoryScope
from coldagent.messages.content import calls_of, text_of
from coldagent.providers.dialect import Dialect, chat_models_in
from coldagent.providers.resolve import resolve_model
from coldagent.request import as_messages
from coldagent.turn.tracing import labelled
from coldagent.turn.with_history import SESSION_SPECS, ids_in
from coldagent.turn.wrapped import WrappedTurn
from coldagent.turn.wrapped_runnable import StoreOutput, WrappedRunnable


class RunnableWithMemory(RunnableWithMessageHistory):
    """LangChain's `RunnableWithMessageHistory`, with `chat_memory` for `get_session_history`.

    It wraps a chain, a model or a compiled graph, and stores each question with its answer. The
    user is `configurable["session_id"]`, and `"conversation_id"` is optional. An `Agent` with this
    `name` and store shares its data. It is a context manager that calls `close`.
    """

    _scope: MemoryScope
    _id_keys: list[str]
    _agent_name: str

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        chat_memory: Mapping[str, Any],
        *,
        name: str | None = None,
        input_messages_key: str | None = None,
        history_messages_key: str | None = None,
        output_messages_key: str | None = None,
        history_factory_config: Sequence[ConfigurableFieldSpec] | None = None,
        settings: Settings | None = None,
    ) -> None:
        if not isinstance(runnable, Runnable):
            raise ConfigError(f"runnable must be a Runnable, not {type(runnable).__name__}.")
        if not isinstance(chat_memory, Mapping):
            raise ConfigError(
                "chat_memory takes the place of get_session_history. Pass a dict of its keys, "
                "such as {'persistent_store': 'redis://localhost', 'max_messages': 20}."
            )
        is_graph = _is_graph(runnable)
        if is_graph:
            input_messages_key = input_messages_key or "messages"
            output_messages_key = output_messages_key or "messages"
        id_keys = _user_and_conversation_keys(history_factory_config or ())
        scope = _scope_for(runnable, MemoryKeys.parse(chat_memory), name, Context(settings))
        # Not the stock constructor, which warns of its deprecation and saves in a listener, where
        # a failed write is only logged.
        RunnableBindingBase.__init__(
            self,
            bound=WrappedRunnable(
                runnable, self._begin_graph if is_graph else self._begin, is_graph
            ),
            get_session_history=scope.history,
            history_factory_config=history_factory_config or SESSION_SPECS,
            input_messages_key=input_messages_key,
            history_messages_key=history_messages_key,
            output_messages_key=output_messages_key,
        )
        self._scope, self._id_keys = scope, id_keys
        self._agent_name = name or "RunnableWithMemory"

    @property
    def memory(self) -> Memory:
        """The stored conversations."""
        return Memory(self._scope, {})

    @property
    def preferences(self) -> Preferences:
        """Each user's preferences, which are sent as a system message before the history."""
        return Preferences(self._scope)

    def close(self) -> None:
        """Close the store's connections, unless something else uses them."""
        self._scope.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        facts = self._scope.description()
        return f"<RunnableWithMemory {', '.join(f'{k}={v}' for k, v in facts.items())}>"

    __str__ = __repr__

    @property
    def OutputType(self) -> Any:
        return self.bound.OutputType

    def get_graph(self, config: RunnableConfig | None = None) -> Graph:
        return cast("WrappedRunnable", self.bound).runnable.get_graph(
            config
        )  # drawing needs no session

    def _merge_configs(self, *configs: RunnableConfig | None) -> RunnableConfig:
        config = RunnableBindingBase._merge_configs(self, *configs)
        given = config.setdefault("configurable", {})
        if missing := [key for key in self._id_keys if key not in given]:
            raise RequestError(f"This call needs {' and '.join(missing)} in its 'configurable'.")
        ids = [given[key] for key in self._id_keys]
        needs_user = self._scope.keys.per_user is not False
        given["message_history"] = self.get_session_history(*(ids or ids_in(config, needs_user)))
        return labelled(config, self._agent_name, given["message_history"])

    def _begin(self, value: Any, config: RunnableConfig) -> Flow[tuple[Any, StoreOutput]]:
        """The runnable's input, and the function that stores its output."""
        turn, value = yield from self._with_history(value, config)

        def store(output: Any) -> Flow[None]:
            messages = self._messages_out(output)
            # An output may repeat its input, which ends with the user's message.
            asked = [at for at, message in enumerate(messages) if message.type == "human"]
            reply = messages[asked[-1] + 1 :] if asked else messages
            return turn.store([message for message in reply if message.type != "system"])

        return value, store

    def _begin_graph(self, value: Any, config: RunnableConfig) -> Flow[tuple[Any, StoreOutput]]:
        """As `_begin`, but only the graph's last reply is stored, and not its agents' work."""
        turn, value = yield from self._with_history(value, config)
        sent = [*value.get(self.history_messages_key, ())]
        if not self.history_messages_key:
            sent = value[self.input_messages_key]
        for message in sent:
            message.id = message.id or str(uuid4())
        sent_ids = {message.id for message in sent}
        # A graph's callbacks are given its final state, whatever the stream mode.
        final = _FinalState()
        cast("BaseCallbackManager", config["callbacks"]).add_handler(final, inherit=False)

        def store(output: Any) -> Flow[None]:
            if isinstance(output, dict) and output.get("__interrupt__"):
                return
            messages = self._messages_out(final.state)
            new = [m for m in messages if m.id not in sent_ids and m.type in ("ai", "tool")]
            if new and not calls_of(last := new[-1]):
                yield from turn.store([last if last.type == "ai" else AIMessage(text_of(last))])

        return value, store

    def _with_history(self, value: Any, config: RunnableConfig) -> Flow[tuple[WrappedTurn, Any]]:
        key, history_key = self.input_messages_key, self.history_messages_key
        if key or history_key:
            if not key:
                key = next(iter(value)) if isinstance(value, dict) and len(value) == 1 else "input"
            if not (isinstance(value, dict) and key in value):
                raise RequestError(f"The input must be a dict with the key '{key}'.")
        given = self._messages_in(value[key] if key else value)
        turn = WrappedTurn(config["configurable"]["message_history"], given, config)
        if not history_key:
            messages = yield from turn.whole_prompt()
            return turn, {**value, key: messages} if key else messages
        history, rest = yield from turn.history_and_input()
        if len(rest) < len(given):  # the input's earlier turns are in the history now
            value = {**value, key: rest}
        return turn, {**value, history_key: history}

    def _messages_in(self, value: Any) -> list[BaseMessage]:
        if not isinstance(value, PromptValue):
            try:
                value = self._get_input_messages(value)
            except (KeyError, ValueError):  # the stock error quotes the input
                raise RequestError(
                    "The input must be text, a message or a list of messages. For a dict, name "
                    "the key that holds them in input_messages_key."
                ) from None
        return as_messages(value)

    def _messages_out(self, output: Any) -> list[BaseMessage]:
        try:
            return as_messages(self._get_output_messages(output))
        except (KeyError, ValueError):  # the stock error quotes the output
            raise ConfigError(
                "The turn was not stored: the output must be text, a message or a list of "
                "messages. For a dict, name the key that holds them in output_messages_key."
            ) from None


class _FinalState(BaseCallbackHandler):
    """This callback keeps the output of the last run to end."""

    run_inline = True
    state: Any = None

    def on_chain_end(self, outputs: Any, **kwargs: Any) -> None:
        self.state = outputs


def _is_graph(runnable: Runnable[Any, Any]) -> bool:
    while isinstance(runnable, RunnableBindingBase):
        runnable = runnable.bound
    pregel = sys.modules.get("langgraph.pregel")
    if not (pregel and isinstance(runnable, pregel.Pregel)):
        return False
    if runnable.checkpointer:
        raise ConfigError(
            "This graph has a checkpointer, so it would hold the history twice. Compile it without "
            "one, or give its agents coldagent.middleware.MemoryMiddleware."
        )
    return True


def _user_and_conversation_keys(specs: Sequence[ConfigurableFieldSpec]) -> list[str]:
    """The keys of `history_factory_config`, with the user's first."""
    keys = [spec.id for spec in specs]
    if len(keys) < 2:
        return keys
    user = "user_id" if "user_id" in keys else "session_id"
    if len(keys) > 2 or user not in keys:
        raise ConfigError(
            "history_factory_config takes one key, for the user, or two: user_id or session_id, "
            "and one for the conversation. Join any others into one of these."
        )
    return [user, *(key for key in keys if key != user)]


def _scope_for(
    runnable: Runnable[Any, Any], keys: MemoryKeys, name: str | None, context: Context
) -> MemoryScope:
    """The runnable's chat model, if it shows one, counts tokens and writes summaries."""
    model = _chat_model_in(runnable)
    summary_model: Runnable[Any, AIMessage] | None = model
    if keys.summarize and (given := keys.summarize.chat_model) is not None:
        summary_model = resolve_model(unwrapped(given), {}, context, "summarize.chat_model")
    elif keys.summarize and not model:
        raise ConfigError("chat_memory.summarize.chat_model: name the model that writes summaries.")
    model_name = Dialect(model).model_name if model else ""
    name = AgentKeys.parse({"name": name}).name
    return MemoryScope(keys, name, model_name, summary_model, context)


def _chat_model_in(runnable: Runnable[Any, Any]) -> BaseChatModel | None:
    steps = runnable.steps if isinstance(runnable, RunnableSequence) else [runnable]
    return next((m for step in reversed(steps) for m in chat_models_in(unwrapped(step))), None)
