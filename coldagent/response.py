"""What a caller gets back. No repr here shows message text, since reprs end up in logs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from langchain_core.messages import AIMessage, BaseMessage

from coldagent import notebook

if TYPE_CHECKING:
    from langchain_core.documents import Document

Status = Literal["complete", "stopped", "interrupted"]
CallState = Literal["waiting", "approved", "declined", "started", "done", "failed"]


@dataclass(frozen=True)
class Usage:
    """Tokens as the provider reports them. `cached_tokens` is part of `input_tokens`."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
        )

    @classmethod
    def of(cls, reply: AIMessage) -> Self:
        if not (usage := reply.usage_metadata):
            return cls()
        cached = usage.get("input_token_details", {}).get("cache_read") or 0
        return cls(usage["input_tokens"], cached, usage["output_tokens"])


@dataclass(frozen=True)
class ToolExecution:
    """A call that the model asked for, and the result that it was given."""

    name: str
    arguments: dict[str, Any] = field(repr=False)
    result: str = field(repr=False)
    is_error: bool = False
    exception: Exception | None = field(default=None, repr=False)
    """What the tool raised. The model sees only its type."""


@dataclass(frozen=True)
class PendingCall:
    """A call that waits for approval. If it runs, it runs with these arguments."""

    id: str
    name: str
    arguments: dict[str, Any] = field(repr=False)

    def _repr_html_(self) -> str:
        return notebook.waiting_html(self.id, self.name, self.arguments)


@dataclass(frozen=True)
class TurnCall:
    """An entry of `turn.calls`: a tool call, and how far it has got."""

    id: str
    name: str
    arguments: dict[str, Any] = field(repr=False)
    result: str | None = field(repr=False)
    """What it returned, why it failed, or the user's reason to decline. Otherwise None."""
    state: CallState
    """"waiting", "approved", "declined", "started" (no outcome is recorded), "done" or "failed"."""


@dataclass(frozen=True)
class Turn:
    """A stored question, with any tool steps and its answer."""

    id: str
    messages: list[BaseMessage] = field(repr=False)
    status: Status
    """"complete", "stopped" or "interrupted"."""
    created_at: datetime | None
    """When it was asked, in the zone that was given for it, or else in UTC."""
    metadata: dict[str, Any] = field(repr=False)
    usage: Usage
    calls: list[TurnCall] = field(repr=False)
    """Its tool calls, in order, each with its state."""
    pending: list[PendingCall] = field(repr=False)
    """The calls that `resume` can answer."""
    handed_to: str | None
    """After a hand-off, the name of the agent that answered. Otherwise None."""


@dataclass(frozen=True)
class Conversation:
    """An entry of `memory.recent`."""

    name: str | None
    """None for the conversation without a name."""
    title: str = field(repr=False)
    updated_at: datetime | None
    """When its latest turn began."""


@dataclass(frozen=True)
class Fact:
    """Something that a user has said about themselves, which is in each of their prompts."""

    topic: str
    text: str = field(repr=False)
    conversation: str | None
    turn_id: str | None
    """The turn in which they said it. None if the app set it."""
    created_at: datetime


@dataclass(frozen=True)
class SearchHit:
    """A stored message that a search found, and where it is."""

    conversation: str | None
    turn_id: str
    created_at: datetime | None
    role: str
    """LangChain's message type: "human", "ai" or "tool"."""
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class ChatResponse:
    """The result of a turn. `str(response)` is its `message`."""

    message: str = field(repr=False)
    """The answer."""
    metadata: dict[str, str | None]
    """`model` and `finish_reason`."""
    usage: Usage
    """Over every model call of the turn."""
    raw: AIMessage = field(repr=False)
    """The answer as a LangChain message."""
    tool_execution_requests: list[ToolExecution] = field(default_factory=list)
    """The tool calls of the turn, each with its result."""
    data: Any = field(default=None, repr=False)
    """The validated value, when the request has a schema."""
    sources: "Sequence[Document]" = field(default_factory=list, repr=False)
    """The retriever's passages that were in the prompt."""
    turn_id: str | None = None
    """None if the turn was not stored."""
    pending: list[PendingCall] = field(default_factory=list)
    """The calls that the turn waits on. `resume` answers them."""
    handed_to: str | None = None
    """After a hand-off, the name of the agent that answered. Otherwise None."""
    recalled: list[SearchHit] = field(default_factory=list, repr=False)
    """The earlier messages that recall quoted in the prompt, best first."""

    @property
    def toolExecutionRequests(self) -> list[ToolExecution]:
        """ColdFusion's spelling of `tool_execution_requests`."""
        return self.tool_execution_requests

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        usage, details = self.usage, [str(self.metadata["model"])]
        if usage.total_tokens:
            cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
            details += [f"{usage.input_tokens:,} tokens in{cached}", f"{usage.output_tokens:,} out"]
        return notebook.response_html(
            self.message,
            is_data=self.data is not None,
            calls=[
                notebook.call_html(call.name, call.arguments, call.result, call.is_error)
                for call in self.tool_execution_requests
            ]
            + [call._repr_html_() for call in self.pending],
            sources=[source.page_content for source in self.sources],
            caption=" · ".join(details),
        )


@dataclass(frozen=True)
class Preview:
    """What `chat` would send."""

    messages: list[BaseMessage] = field(repr=False)
    tokens: int
    max_tokens: int | None
    """The limit of a token window, or None."""
    recalled: list[SearchHit] = field(default_factory=list, repr=False)
    """The earlier messages that recall quoted in the prompt, best first."""
    parts: dict[str, int] = field(default_factory=dict)
    """The tokens of each part that it has, such as "window" or "recalled"."""
    left_out: list[str] = field(default_factory=list)
    """A sentence for each thing that was left out or abridged."""
    _sections: list[tuple[str, BaseMessage]] = field(default_factory=list, repr=False)

    def _repr_html_(self) -> str:
        return notebook.preview_html(
            self._sections, self.parts, self.left_out, self.tokens, self.max_tokens
        )
