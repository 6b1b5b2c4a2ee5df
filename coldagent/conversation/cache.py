"""A cache that is bounded in bytes, with each user's entries together."""

from collections import OrderedDict
from typing import Generic, TypeVar

from coldagent.runtime import Guard

T = TypeVar("T")


class Cache(Generic[T]):
    """A cache that, when full, drops the oldest entries of the least recently active user."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._users: OrderedDict[object, OrderedDict[object, tuple[T, int]]] = OrderedDict()
        self._guard = Guard()

    def get(self, user: object, name: object) -> T | None:
        entries = self._users.get(user)
        entry = entries.get(name) if entries else None
        return entry[0] if entry else None

    def put(self, user: object, name: object, value: T, size: int) -> None:
        self._guard.run(self._put, user, name, value, size)

    def drop(self, user: object, name: object = None) -> None:
        """Remove one entry or, without a name, all of the user's entries."""
        names = list(self._users.get(user, ())) if name is None else [name]
        for each in names:
            self._guard.run(self._drop, user, each)

    def _put(self, user: object, name: object, value: T, size: int) -> None:
        self._drop(user, name)
        if size <= self._max_bytes:  # a larger entry would empty the cache and still not fit
            self._users.setdefault(user, OrderedDict())[name] = value, size
            self._users.move_to_end(user)
            self._bytes += size
        while self._bytes > self._max_bytes and self._users:
            oldest, entries = next(iter(self._users.items()))
            self._drop(oldest, next(iter(entries), ""))

    def _drop(self, user: object, name: object) -> None:
        if (entries := self._users.get(user)) is not None:
            self._bytes -= entries.pop(name, (None, 0))[1]
            if not entries:
                del self._users[user]
