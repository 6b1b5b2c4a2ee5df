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
    from coldagent.events import ReasoningEvent, TextEvent, ToolCallEvent, ToolResultEvent
    from coldagent.memory.api import Memory
    from coldagent.memory.history import History
    from coldagent.memory.preferences import Preferences
    from coldagent.request import Caller
    from coldagent.response import (
        ChatResponse,
        Conversation,
        Fact,
        PendingCall,
        Preview,
        SearchHit,
        ToolExecution,
        Turn,
        TurnCall,
        Usage,
    )
    from coldagent.runnable import RunnableWithMemory
    from coldagent.streams import AsyncChatStream, ChatStream
    from coldagent.tools.mcp.client import MCPClient
else:
    _HOMES = {
        "Agent": "agent",
        "AsyncChatStream": "streams",
        "Caller": "request",
        "ChatModel": "chat_model",
        "ChatResponse": "response",
        "ChatStream": "streams",
        "Conversation": "response",
        "Fact": "response",
        "History": "memory.history",
        "MCPClient": "tools.mcp.client",
        "Memory": "memory.api",
        "PendingCall": "response",
        "Preferences": "memory.preferences",
        "Preview": "response",
        "ReasoningEvent": "events",
        "RunnableWithMemory": "runnable",
        "SearchHit": "response",
        "Settings": "config.settings",
        "TextEvent": "events",
        "ToolCallEvent": "events",
        "ToolExecution": "response",
        "ToolResultEvent": "events",
        "Turn": "response",
        "TurnCall": "response",
        "Usage": "response",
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
    "AsyncChatStream",
    "Caller",
    "ChatModel",
    "ChatResponse",
    "ChatStream",
    "ColdAgentError",
    "ConfigError",
    "Conversation",
    "EmptyReplyError",
    "Fact",
    "GuardrailError",
    "History",
    "MCPClient",
    "Memory",
    "MessageTooLargeError",
    "PendingCall",
    "Preferences",
    "Preview",
    "ReasoningEvent",
    "RequestError",
    "RunnableWithMemory",
    "SearchHit",
    "Settings",
    "StoreError",
    "TextEvent",
    "ToolCallEvent",
    "ToolError",
    "ToolExecution",
    "ToolResultEvent",
    "Turn",
    "TurnCall",
    "Usage",
]
