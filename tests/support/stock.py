"""LangChain's own history classes, imported without their deprecation warnings."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    from langchain_community.chat_message_histories import (
        FileChatMessageHistory,
        RedisChatMessageHistory,
        SQLChatMessageHistory,
    )

__all__ = ["FileChatMessageHistory", "RedisChatMessageHistory", "SQLChatMessageHistory"]
