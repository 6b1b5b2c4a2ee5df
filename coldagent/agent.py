"""`Agent`: a model with a persona, memory, tools and guardrails."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from coldagent import display, flow
from coldagent.chat_model import ChatModel
from coldagent.config.arguments import AgentArguments
from coldagent.config.context import Context
from coldagent.config.sections import AgentKeys
from coldagent.errors import ConfigError, RequestError
from coldagent.memory.controls import Memory
from coldagent.memory.conversation import Conversation
from coldagent.memory.policy import Policy
from coldagent.memory.preferences import Preferences, set_persona
from coldagent.providers.resolve import resolve_model
from coldagent.request import OMITTED, Id, RequestLike, UserId, parse_request, persona_text
from coldagent.streams import AsyncChatStream, ChatStream
from coldagent.tools.delegate import delegation_tool
from coldagent.turn.engine import RunningTurn
from coldagent.turn.parts import Parts
from coldagent.turn.runnable import TurnRunnable

if TYPE_CHECKING:
    from os import PathLike

    from langchain_core.runnables import ConfigurableFieldSpec
    from langchain_core.tools import BaseTool

    from coldagent.config.settings import Settings
    from coldagent.response import ChatResponse, Preview


class Agent(Runnable[RequestLike, AIMessage]):
    """From a dict of keys, the same keys as arguments, or both. One agent serves every user, from
    any thread, task or forked process.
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
        self._assemble(AgentKeys.parse({} if config is None else config, keys), Context(settings))

    @classmethod
    def from_file(cls, path: str | PathLike[str], **overrides: Unpack[AgentArguments]) -> Self:
        """From a YAML, TOML or JSON file. Trust the file as you would code: it can run some.

        `overrides` replace the file's keys; those of `chat_memory` do so one by one.
        """
        from coldagent.config.agent_file import open_agent_file

        agent = cls.__new__(cls)
        with open_agent_file(Path(path).expanduser(), overrides) as (keys, context):
            agent._assemble(keys, context)
        return agent

    def _assemble(self, keys: AgentKeys, context: Context) -> None:
        model = summary_model = _model(keys.chat_model, context, "chat_model")
        memory = keys.chat_memory
        if memory and memory.summarize and (other := memory.summarize.chat_model) is not None:
            summary_model = _model(other, context, "chat_memory.summarize.chat_model")
        self.name = keys.name
        self._parts = Parts(keys, model, context)
        self._policy = Policy(
            memory, keys.name, self._parts.dialect.model_name, summary_model, context
        )
        self.memory = Memory(self._policy)
        self.preferences = Preferences(self._policy)

    def chat(
        self, request: RequestLike, user_id: UserId = OMITTED, *, conversation: Id | None = None
    ) -> ChatResponse:
        """One turn. It is stored whole before this returns, or not at all."""
        turn = self._turn(request, user_id, conversation)
        return flow.run(turn.run(None, streaming=False))

    async def achat(
        self, request: RequestLike, user_id: UserId = OMITTED, *, conversation: Id | None = None
    ) -> ChatResponse:
        turn = self._turn(request, user_id, conversation)
        return await flow.arun(turn.run(None, streaming=False))

    def chat_stream(
        self, request: RequestLike, user_id: UserId = OMITTED, *, conversation: Id | None = None
    ) -> ChatStream:
        """The reply's text as it comes. `.response` is there once it ends."""
        turn = self._turn(request, user_id, conversation)
        return ChatStream(flow.stream(turn.run(None, streaming=True)))

    def achat_stream(
        self, request: RequestLike, user_id: UserId = OMITTED, *, conversation: Id | None = None
    ) -> AsyncChatStream:
        turn = self._turn(request, user_id, conversation)
        return AsyncChatStream(flow.astream(turn.run(None, streaming=True)))

    def _preview(
        self, request: RequestLike, user_id: UserId = OMITTED, *, conversation: Id | None = None
    ) -> flow.Flow[Preview]:
        """What `chat` would send. It calls no chat model and writes nothing."""
        return self._turn(request, user_id, conversation).preview()

    def _system_message(self, text: str, user_id: UserId = OMITTED) -> flow.Flow[None]:
        """Set the persona; with a user, store it for that user only. "" removes it."""
        if user_id is OMITTED:
            self._parts.persona = persona_text(text)
        else:
            yield from set_persona(self._policy, user_id, persona_text(text))

    preview, apreview = flow.sync_form(_preview), flow.async_form(_preview)
    system_message = systemMessage = flow.sync_form(_system_message)
    asystem_message = flow.async_form(_system_message)

    @cached_property
    def runnable(self) -> Runnable[RequestLike, AIMessage]:
        """With memory, a `RunnableWithMessageHistory`."""
        if not self._policy.remembers:
            return TurnRunnable(self._parts, self._caller_in)
        from coldagent.turn.with_history import TurnWithHistory

        needs_session = self._policy.keys.per_user is not False
        return TurnWithHistory(self._parts, self.memory.history, needs_session)

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.runnable.config_specs

    def invoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return self.runnable.invoke(input, _checked(config), **kwargs)

    async def ainvoke(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await self.runnable.ainvoke(input, _checked(config), **kwargs)

    def stream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessage]:
        return self.runnable.stream(input, _checked(config), **kwargs)

    def astream(
        self, input: RequestLike, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessage]:
        return self.runnable.astream(input, _checked(config), **kwargs)

    def as_tool(  # type: ignore[override]
        self, *, name: str | None = None, description: str | None = None
    ) -> BaseTool:
        """This agent as another's tool. It answers the same user, from its own memory."""
        return delegation_tool(self, name, description)

    def check(self) -> dict[str, object]:
        """Reach the store and the MCP servers, and describe the agent. It calls no model."""
        flow.run(Conversation(self._policy, "coldagent check").view())
        flow.run(self._parts.open_tools())
        return self._description()

    def close(self) -> None:
        """Stop the MCP servers that it started, and close connections that no other agent uses."""
        if self._parts.toolbox:
            self._parts.toolbox.close()
        self._policy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Agent {', '.join(f'{k}={v}' for k, v in self._description().items())}>"

    def _repr_html_(self) -> str:
        return display.settings_html("Agent", self._description())

    def _description(self) -> dict[str, object]:
        return self._parts.description() | self._policy.description()

    def _turn(self, request: RequestLike, user_id: UserId, conversation: Id | None) -> RunningTurn:
        located = Conversation(self._policy, user_id, conversation)
        return RunningTurn(self._parts, located, parse_request(request))

    def _caller_in(self, config: RunnableConfig | None) -> Conversation:
        given = ensure_config(config)["configurable"]
        return Conversation(self._policy, given.get("session_id"), given.get("conversation_id"))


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
