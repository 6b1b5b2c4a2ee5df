"""What happens during a turn, in the order that it happens."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from coldagent.response import ChatResponse


@dataclass(frozen=True, slots=True)
class TextEvent:
    """A piece of what the model says."""

    type: ClassVar[Literal["text"]] = "text"
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class ReasoningEvent:
    """A piece of the model's reasoning, which is no part of the answer."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class ToolCallEvent:
    """The model asked for a tool."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    id: str
    name: str
    arguments: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    """The result of the call with this `id`."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    id: str
    name: str
    result: str = field(repr=False)
    is_error: bool


Event = TextEvent | ReasoningEvent | ToolCallEvent | ToolResultEvent
Output = Event | ChatResponse
"""What the engine emits: events, and last of all the response."""
