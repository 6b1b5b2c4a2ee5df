"""`ChatModel`: a model without memory."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig

from coldagent import flow
from coldagent.config.context import Context
from coldagent.config.sections import AgentKeys
from coldagent.memory.scope import MemoryScope
from coldagent.providers.dialect import Dialect, with_tools
from coldagent.providers.resolve import resolve_model
from coldagent.request import OMITTED, RequestLike, parse_request
from coldagent.streams import AsyncChatStream, ChatStream
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.engine import Engine

if TYPE_CHECKING:
    from coldagent.config.settings import Settings
    from coldagent.memory.history import History
    from coldagent.response import ChatResponse


class ChatModel(Runnable[LanguageModelInput, AIMessage]):
    """A chat model, without memory.

    It takes a dict of keys, the same keys as arguments, a name in the settings, or a LangChain
    chat model. With none of these, it is the settings' default model. As a runnable it is that
    LangChain model, so it goes wherever one is expected.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | str | Runnable[Any, Any] | None = None,
        *,
        settings: Settings | None = None,
        **keys: Any,
    ) -> None:
        given = unwrapped(config)
        self.runnable: Runnable[Any, AIMessage] = resolve_model(given, keys, Context(settings))
        self.name = "ChatModel"

    def chat(self, request: RequestLike) -> ChatResponse:
        """One question and its answer. Nothing is remembered."""
        return flow.run(self._turn(request).run(streaming=False))

    async def achat(self, request: RequestLike) -> ChatResponse:
        """The async form of `chat`."""
        return await flow.arun(self._turn(request).run(streaming=False))

    def chat_stream(self, request: RequestLike) -> ChatStream:
        """The reply's text as it comes. `.response` is there once it ends."""
        return ChatStream(self._turn(request))

    def achat_stream(self, request: RequestLike) -> AsyncChatStream:
        """The async form of `chat_stream`."""
        return AsyncChatStream(self._turn(request))

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """The LangChain model's `invoke`."""
        return self.runnable.invoke(input, config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """The async form of `invoke`."""
        return await self.runnable.ainvoke(input, config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessage]:
        """The LangChain model's `stream`."""
        return self.runnable.stream(input, config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        """The async form of `stream`."""
        return self.runnable.astream(input, config, **kwargs)

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, AIMessage]:
        """The LangChain model with these tools offered. It does not run their calls."""
        return with_tools(self.runnable, tools, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # What LangChain's agents and chains look for on a chat model.
        if name in ("with_structured_output", "profile", "_llm_type"):
            return getattr(self.runnable, name)
        raise AttributeError(f"ChatModel has no '{name}'. The LangChain model is .runnable.")

    def __repr__(self) -> str:
        return f"<ChatModel {Dialect(self.runnable).model_name}>"

    @cached_property
    def _stateless(self) -> tuple[AgentBlueprint, History]:
        blueprint = AgentBlueprint(AgentKeys(name="ChatModel"), self.runnable, Context())
        scope = MemoryScope(
            None, None, blueprint.model.dialect.model_name, self.runnable, Context()
        )
        return blueprint, scope.history(OMITTED)

    def _turn(self, request: RequestLike) -> Engine:
        return Engine(*self._stateless, parse_request(request))


def unwrapped(model: Any) -> Any:
    """A `ChatModel`'s LangChain model. Anything else is left as it is."""
    return model.runnable if isinstance(model, ChatModel) else model
