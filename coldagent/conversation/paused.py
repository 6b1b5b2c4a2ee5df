"""Turns that LangGraph's `interrupt()` has paused, kept in this process until the graph resumes.

A stateless agent has them nowhere else, and a store may have only their redacted form.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from coldagent.stores.contract import Address

_MAX_PAUSED = 1000
_turns: OrderedDict[tuple[Address, object], Any] = OrderedDict()


def keep(address: Address, key: object, turn: object) -> None:
    _turns[address, key] = turn
    if len(_turns) > _MAX_PAUSED:
        _turns.popitem(last=False)


def take(address: Address, key: object) -> Any:
    return _turns.pop((address, key), None)


def drop_conversation(address: Address) -> None:
    _drop(lambda other: other.chat == address.chat)


def drop_user(address: Address) -> None:
    _drop(lambda other: other.directory == address.directory)


def _drop(matches: Callable[[Address], bool]) -> None:
    for key in list(_turns):
        if matches(key[0]):
            _turns.pop(key, None)
