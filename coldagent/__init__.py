"""ColdFusion's `ChatModel()` and `Agent()` for LangChain, with per-user, persistent memory."""

from importlib import import_module
from typing import TYPE_CHECKING

from coldagent.errors import (
    ColdAgentError,
    ConfigError,
    EmptyReplyError,
    GuardrailError,
    MessageTooLargeError,
    RequestError,
    StoreError,
    ToolError,
)

if TYPE_CHECKING:
    from coldagent.agent import Agent
    from coldagent.chat_model import ChatModel
    from coldagent.config.settings import Settings
    from coldagent.request import Caller
    from coldagent.response import ChatResponse
    from coldagent.tools.mcp.client import MCPClient
else:
    _HOMES = {
        "Agent": "agent",
        "Caller": "request",
        "ChatModel": "chat_model",
        "ChatResponse": "response",
        "MCPClient": "tools.mcp.client",
        "Settings": "config.settings",
    }

    def __getattr__(name):
        # LangChain takes most of a second to import, which `coldagent --help` should not pay.
        if name not in _HOMES:
            raise AttributeError(f"module 'coldagent' has no attribute {name!r}")
        return getattr(import_module(f"coldagent.{_HOMES[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "Agent",
    "Caller",
    "ChatModel",
    "ChatResponse",
    "ColdAgentError",
    "ConfigError",
    "EmptyReplyError",
    "GuardrailError",
    "MCPClient",
    "MessageTooLargeError",
    "RequestError",
    "Settings",
    "StoreError",
    "ToolError",
]
