"""A cache that is bounded in bytes, with each user's entries together."""

from collections import OrderedDict
from typing import Generic, TypeVar

from coldagent.runtime import Guard

T = TypeVar("T")


class Cache(Generic[T]):
    """A cache that, when full, drops the oldest entries of the least recently active user.

    An entry that is larger than the whole cache is kept beside it, until another such entry comes.
    """

    def __init__(self, megabytes: float) -> None:
        self.megabytes, self._bytes = megabytes, 0
        self._users: OrderedDict[object, OrderedDict[object, tuple[T, int]]] = OrderedDict()
        self._oversized: tuple[object, object] | None = None
        self._guard = Guard()

    def get(self, user: object, name: object) -> T | None:
        entries = self._users.get(user)
        entry = entries.get(name) if entries else None
        return entry[0] if entry else None

    def all_of(self, user: object) -> list[T]:
        return self._guard.run(lambda: [value for value, _ in self._users.get(user, {}).values()])

    def put(self, user: object, name: object, value: T, size: int) -> None:
        self._guard.run(self._put, user, name, value, size)

    def get_or_put(self, user: object, name: object, value: T, size: int) -> T:
        """The entry that is there, or else `value`. Callers at the same moment get the same one."""
        return self._guard.run(self._get_or_put, user, name, value, size)

    def drop(self, user: object, name: object = None) -> None:
        """Remove one entry or, without a name, all of the user's entries."""
        names = list(self._users.get(user, ())) if name is None else [name]
        for each in names:
            self._guard.run(self._drop, user, each)

    def _get_or_put(self, user: object, name: object, value: T, size: int) -> T:
        if (known := self.get(user, name)) is not None:
            return known
        self._put(user, name, value, size)
        return value

    def _put(self, user: object, name: object, value: T, size: int) -> None:
        most = self.megabytes * 1e6
        self._drop(user, name)
        if size > most:
            if self._oversized:
                self._drop(*self._oversized)
            self._oversized, size = (user, name), 0
        self._users.setdefault(user, OrderedDict())[name] = value, size
        self._users.move_to_end(user)
        self._bytes += size
        while self._bytes > most:
            keys = ((each, name) for each, entries in self._users.items() for name in entries)
            if not (oldest := next((key for key in keys if key != self._oversized), None)):
                break
            self._drop(*oldest)

    def _drop(self, user: object, name: object) -> None:
        if self._oversized == (user, name):
            self._oversized = None
        if (entries := self._users.get(user)) is not None:
            self._bytes -= entries.pop(name, (None, 0))[1]
            if not entries:
                del self._users[user]
