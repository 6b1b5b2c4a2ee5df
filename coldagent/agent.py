"""`Agent`: a model with a persona, memory, tools and guardrails."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import (
    ConfigurableFieldSpec,
    Runnable,
    RunnableBinding,
    RunnableConfig,
    RunnableWithFallbacks,
)

from coldagent import flow, notebook
from coldagent.chat_model import ChatModel
from coldagent.config.context import Context
from coldagent.config.keys import fold
from coldagent.config.sections import AgentArguments, AgentKeys
from coldagent.config.settings import Settings
from coldagent.errors import ConfigError, RequestError
from coldagent.memory.api import Memory
from coldagent.memory.preferences import Preferences, set_persona
from coldagent.memory.scope import MemoryScope
from coldagent.providers.resolve import resolve_model
from coldagent.providers.unused_model import UnusedModel
from coldagent.request import OMITTED, Id, RequestLike, TurnOptions, UserId, persona_text
from coldagent.response import ChatResponse, Preview
from coldagent.streams import AsyncChatStream, ChatStream
from coldagent.turn.approval import Answers
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.delegate import DelegationTool, delegation_tool
from coldagent.turn.with_history import TurnWithHistory, caller_ids

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


class Agent(Runnable[RequestLike, AIMessage]):
    """A model with a persona, memory, tools and guardrails.

    It takes a dict of keys, the same keys as arguments, or both. One agent serves every user, from
    any thread, task or forked process. What it stores is reached through `.memory`, a `Memory`, and
    `.preferences`. It is a LangChain runnable, and a context manager that calls `close`.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        settings: Settings | None = None,
        **keys: Unpack[AgentArguments],
    ) -> None:
        if isinstance(config, str | Path):
            raise ConfigError("Agent takes a dict of keys. For a file, use Agent.from_file(path).")
        config = {} if config is None else config
        if isinstance(config, Mapping) and "extends" in map(fold, (*config, *keys)):
            from coldagent.config.agent_file import AgentFile

            if repeated := min(config.keys() & keys.keys(), default=None):
                raise ConfigError(f"{repeated}: it is given twice. Keep one.")
            AgentFile(None, {**config, **keys}, Context(settings)).build(self._assemble)
        else:
            self._assemble(AgentKeys.parse(config, keys), Context(settings))

    @classmethod
    def from_file(cls, path: str | PathLike[str], **overrides: Unpack[AgentArguments]) -> Self:
        """From a YAML, TOML or JSON file. Trust the file as you would code: it can run some.

        `overrides` replace the file's keys; those of `chat_memory` do so one by one.
        """
        return cls._open(Path(path).expanduser(), overrides, Context())

    @classmethod
    def check_file(cls, path: str | PathLike[str]) -> None:
        """Raise a `ConfigError` with a line for each error in a file and in those that it names.

        It needs no secret, and reaches no model, store or MCP server.
        """
        cls._open(Path(path).expanduser(), {}, Context(offline=True))

    @classmethod
    def _open(cls, path: Path, overrides: Mapping[str, Any], context: Context) -> Self:
        from coldagent.config.agent_file import AgentFile

        agent = cls.__new__(cls)
        AgentFile(path, overrides, context).build(agent._assemble)
        return agent

    def _assemble(self, keys: AgentKeys, context: Context) -> None:
        model = summary_model = _model(keys.chat_model, context, "chat_model")
        memory = keys.chat_memory
        if memory and memory.summarize and (other := memory.summarize.chat_model) is not None:
            summary_model = _model(other, context, "chat_memory.summarize.chat_model")
        self.name = keys.name
        self.description: str | None = keys.description
        self._own_delegates: list[Agent] = []

        def open_delegate(path: Path) -> Agent:
            # A command that only touches memory needs no key for a delegate's model either.
            is_unused = isinstance(keys.chat_model, UnusedModel)
            overrides = {"chat_model": keys.chat_model} if is_unused else {}
            settings = None if context.files else context.given_settings
            inner = Context(settings, files=context.files, offline=context.offline)
            self._own_delegates.append(Agent._open(path, overrides, inner))
            return self._own_delegates[-1]

        context = replace(context, open_agent=open_delegate)
        self._blueprint = blueprint = AgentBlueprint(keys, model, context)
        if context.offline:
            blueprint.check_can_pause(is_delegate=len(context.files) > 1)
        model_name = blueprint.model.dialect.model_name
        self._scope = scope = MemoryScope(memory, keys.name, model_name, summary_model, context)
        if blueprint.needs_approval and not scope.store.can_trim:
            raise ConfigError("needs_approval: a custom store cannot hold a waiting turn.")
        tools = blueprint.toolbox.tools if blueprint.toolbox else []
        delegates = {t.name: t.agent.memory for t in tools if isinstance(t, DelegationTool)}
        self.memory = Memory(scope, delegates)
        self.preferences = Preferences(scope)
        needs_session = memory is not None and memory.per_user is not False
        self.runnable = TurnWithHistory(blueprint, scope.history, needs_session)

    def chat(
        self,
        request: RequestLike,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        **options: Unpack[TurnOptions],
    ) -> ChatResponse:
        """One turn. It is stored before this returns."""
        turn = self.runnable.turn(request, user_id, conversation, config, options)
        return flow.run(turn.run(streaming=False))

    async def achat(
        self,
        request: RequestLike,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        **options: Unpack[TurnOptions],
    ) -> ChatResponse:
        """The async form of `chat`."""
        turn = self.runnable.turn(request, user_id, conversation, config, options)
        return await flow.arun(turn.run(streaming=False))

    def chat_stream(
        self,
        request: RequestLike,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        **options: Unpack[TurnOptions],
    ) -> ChatStream:
        """The reply's text as it comes. `.response` is there once it ends."""
        return ChatStream(self.runnable.turn(request, user_id, conversation, config, options))

    def achat_stream(
        self,
        request: RequestLike,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        **options: Unpack[TurnOptions],
    ) -> AsyncChatStream:
        """The async form of `chat_stream`."""
        return AsyncChatStream(self.runnable.turn(request, user_id, conversation, config, options))

    def resume(
        self,
        answers: Answers,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> ChatResponse:
        """Answer waiting calls by id, with True, False or a reason to decline, from any process.

        The turn goes on once all of them are answered.
        """
        return self.chat(
            {"resume": answers}, user_id, conversation=conversation, config=config, context=context
        )

    async def aresume(
        self,
        answers: Answers,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> ChatResponse:
        """The async form of `resume`."""
        return await self.achat(
            {"resume": answers}, user_id, conversation=conversation, config=config, context=context
        )

    def resume_stream(
        self,
        answers: Answers,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> ChatStream:
        """`resume`, with the reply as it comes."""
        return self.chat_stream(
            {"resume": answers}, user_id, conversation=conversation, config=config, context=context
        )

    def aresume_stream(
        self,
        answers: Answers,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> AsyncChatStream:
        """The async form of `resume_stream`."""
        return self.achat_stream(
            {"resume": answers}, user_id, conversation=conversation, config=config, context=context
        )

    def _preview(
        self,
        request: RequestLike,
        user_id: UserId = OMITTED,
        *,
        conversation: Id | None = None,
        config: RunnableConfig | None = None,
        **options: Unpack[TurnOptions],
    ) -> flow.Flow[Preview]:
        """What `chat` would send. It calls no chat model and stores no turn."""
        return self.runnable.turn(request, user_id, conversation, config, options).preview()

    def _system_message(
        self, text: str, user_id: UserId = OMITTED, *, config: RunnableConfig | None = None
    ) -> flow.Flow[None]:
        """Set the persona; with a user, store it for that user only. "" removes it."""
        user_id, _ = caller_ids(user_id, None, config)
        if user_id is OMITTED:
            self._blueprint.persona = persona_text(text)
        else:
            yield from set_persona(self._scope, user_id, persona_text(text))

    preview, apreview = flow.sync_form(_preview), flow.async_form(_preview)
    system_message = systemMessage = flow.sync_form(_system_message)
    asystem_message = flow.async_form(_system_message)

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.runnable.config_specs

    def invoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """One turn, as a runnable. The user is `config["configurable"]["session_id"]`."""
        return cast("AIMessage", self.runnable.invoke(input, _checked(config), **kwargs))

    async def ainvoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """The async form of `invoke`."""
        return cast("AIMessage", await self.runnable.ainvoke(input, _checked(config), **kwargs))

    def stream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessage]:
        """`invoke`, with the reply in chunks as it comes."""
        return self.runnable.stream(input, _checked(config), **kwargs)

    def astream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        """The async form of `stream`."""
        return self.runnable.astream(input, _checked(config), **kwargs)

    def with_config(
        self, config: RunnableConfig | None = None, **keys: Any
    ) -> Runnable[RequestLike, AIMessage]:
        """The agent with LangChain's config bound to `invoke`, `chat`, `preview` and `resume`."""
        return _WithConfig(bound=self, config=cast("RunnableConfig", {**(config or {}), **keys}))

    def with_fallbacks(
        self, fallbacks: Sequence[Runnable[RequestLike, AIMessage]], **options: Any
    ) -> RunnableWithFallbacks[RequestLike, AIMessage]:
        """LangChain's fallbacks. Call the result with `invoke` or `stream`, and not with `chat`."""
        return _WithFallbacks(runnable=self, fallbacks=fallbacks, **options)

    def as_tool(  # type: ignore[override]
        self, *, name: str | None = None, description: str | None = None, handoff: bool = False
    ) -> "BaseTool":
        """This agent as another's tool. It answers the same user, from its own memory.

        With `handoff`, it gets the other's conversation instead, and gives that turn's answer.
        """
        return delegation_tool(self, name, description or self.description, handoff)

    def check(self) -> dict[str, object]:
        """Reach the store and the MCP servers, and describe the agent. It calls no model."""
        flow.run(self._scope.history("coldagent check").load())
        flow.run(self._blueprint.open_tools())
        for delegate in self._own_delegates:
            delegate.check()
        return self._description()

    def close(self) -> None:
        """Stop the MCP servers that it started, and close connections that no other agent uses."""
        if self._blueprint.toolbox:
            self._blueprint.toolbox.close()
        for delegate in self._own_delegates:
            delegate.close()
        self._scope.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Agent {', '.join(f'{k}={v}' for k, v in self._description().items())}>"

    def _repr_html_(self) -> str:
        return notebook.settings_html("Agent", self._description())

    def _description(self) -> dict[str, object]:
        return self._blueprint.description() | self._scope.description()


class _WithConfig(RunnableBinding[RequestLike, AIMessage]):
    """The stock class would hand out a `memory` that ignores the bound user."""

    def __getattr__(self, name: str) -> Any:
        if name in ("memory", "preferences") and "session_id" in self.config.get(
            "configurable", {}
        ):
            raise AttributeError(
                f"A bound user does not apply to .{name}. Use the agent's own, and pass the user."
            )
        return super().__getattr__(name)


class _WithFallbacks(RunnableWithFallbacks[RequestLike, AIMessage]):
    """The stock class would pass `chat` to the first agent, and never try the others."""

    def __getattr__(self, name: str) -> Any:
        if name.removeprefix("a") in ("chat", "chat_stream", "resume", "resume_stream"):
            raise AttributeError(
                f"Fallbacks do not apply to {name}. Use invoke or stream, and pass the user as "
                "config={'configurable': {'session_id': user_id}}."
            )
        return super().__getattr__(name)


def _checked(config: RunnableConfig | None) -> RunnableConfig | None:
    if isinstance(config, Mapping | None):
        return config
    raise RequestError(
        f"The second argument is LangChain's config, not a {type(config).__name__}. Pass the user "
        "as {'configurable': {'session_id': user_id}}, or call chat(message, user_id)."
    )


def _model(given: object, context: Context, path: str) -> Runnable[Any, AIMessage]:
    if isinstance(given, ChatModel):
        return given.runnable
    return resolve_model(given, {}, context, path)
