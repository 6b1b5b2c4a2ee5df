"""What happens during a turn, in the order that it happens."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from coldagent.response import ChatResponse


@dataclass(frozen=True, slots=True)
class TextEvent:
    type: ClassVar[Literal["text"]] = "text"
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    type: ClassVar[Literal["tool_result"]] = "tool_result"
    id: str
    name: str
    result: str = field(repr=False)
    is_error: bool


Event = TextEvent | ToolResultEvent
Output = Event | ChatResponse
"""What the engine emits: events, and last of all the response."""
