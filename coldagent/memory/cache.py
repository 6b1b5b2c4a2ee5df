"""A bounded cache of things derived from conversations."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from coldagent.stores.contract import Address

T = TypeVar("T")


class ConversationCache(Generic[T]):
    """Least recently used users go first. Callers check each value against what the store holds."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._users: OrderedDict[tuple[str, str], dict[str, tuple[T, int]]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, address: Address) -> T | None:
        entry = self._users.get(address[:2], {}).get(address.conversation)
        return entry[0] if entry else None

    def put(self, address: Address, value: T, size: int) -> None:
        if size > self._max_bytes:  # it would push out everyone else, and then itself
            self.drop_user(address)
            return
        with self._lock:
            entries = self._users.setdefault(address[:2], {})
            self._users.move_to_end(address[:2])
            self._bytes += size - entries.get(address.conversation, (None, 0))[1]
            entries[address.conversation] = value, size
            while self._bytes > self._max_bytes:
                self._release(next(iter(self._users)))

    def drop_user(self, address: Address) -> None:
        with self._lock:
            self._release(address[:2])

    def _release(self, user: tuple[str, str]) -> None:
        self._bytes -= sum(size for _, size in self._users.pop(user, {}).values())
