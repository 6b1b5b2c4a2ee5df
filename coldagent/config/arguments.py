"""An agent's keys as typed keyword arguments, for editors and type checkers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict


class AgentArguments(TypedDict, total=False):
    """These are the keyword arguments that `Agent` accepts."""

    chat_model: object
    chat_memory: Mapping[str, Any] | bool | None
    system_message: str | None
    name: str | None
    tools: Sequence[object]
    approve_tool: Callable[..., object] | str | None
    needs_approval: Sequence[object] | Callable[..., object] | str
    max_tool_rounds: int
    input_guardrails: Sequence[object]
    output_guardrails: Sequence[object]
    retriever: object
    streaming_handler: object
