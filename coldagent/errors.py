"""The errors that coldagent raises. None holds message text, a key or a password.

ColdAgentError
    ConfigError
    RequestError
        MessageTooLargeError
    EmptyReplyError
        WithheldReplyError (not exported)
    StoreError
    ToolError
    GuardrailError
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence

    from coldagent.response import ChatResponse, ToolExecution, Usage


class ColdAgentError(Exception):
    """The base of every coldagent error."""

    tool_execution_requests: Sequence[ToolExecution] = ()
    """The tool calls that the turn had handled before it failed."""

    usage: Usage | None = None
    """The tokens that the turn had spent before it failed. None if no turn had begun."""


class ConfigError(ColdAgentError):
    """A configuration is wrong, or needs a package that is not installed."""


class RequestError(ColdAgentError):
    """A call's message, user id, conversation or schema is wrong."""


class MessageTooLargeError(RequestError):
    """A message is over the size limit, or cannot fit in `max_tokens`."""


class EmptyReplyError(ColdAgentError):
    """The model returned no text."""


class WithheldReplyError(EmptyReplyError):
    """The model refused to answer, or the provider's filter stopped it."""


class StoreError(ColdAgentError):
    """The store could not be read or written."""

    response: ChatResponse | None = None
    """The reply that was paid for, when it was the turn's write that failed."""


class ToolError(ColdAgentError):
    """Tools could not be reached or would not stop. Raised by a tool, it is told to the model."""


class GuardrailError(ColdAgentError):
    """A guardrail blocked the turn, or the reply never matched the request's schema."""

    reason: str | None = None
    """The guardrail's own message. It may quote the blocked text, so it is not in `str(error)`."""
