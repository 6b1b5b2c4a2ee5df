"""Helps apps test their own code, with a scripted chat model and a test suite for stores."""

from coldagent.testing.scripted import ScriptedChatModel, tool_call

__all__ = ["ScriptedChatModel", "tool_call"]


def __getattr__(name: str) -> object:
    if name != "StoreContract":
        raise AttributeError(f"module 'coldagent.testing' has no attribute {name!r}")
    from coldagent.testing.contract import StoreContract  # needs pytest

    return StoreContract
