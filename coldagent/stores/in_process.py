"""The default store: this process's memory."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from itertools import islice
from math import inf
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from coldagent.errors import StoreError
from coldagent.flow import Emitting, Flow
from coldagent.runtime import Guard
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, MARKER_SECONDS, Address, Page, Store, Write, span

P = ParamSpec("P")
T = TypeVar("T")

MAX_CONVERSATIONS = 100_000
MAX_BYTES = 500_000_000
logger = logging.getLogger("coldagent")


class Markers:
    """This table holds erasure markers in process memory until they expire."""

    def __init__(self) -> None:
        self._guard = Guard()
        self._tokens: OrderedDict[str, tuple[float, bytes]] = OrderedDict()  # oldest first

    def of(self, address: Address) -> tuple[bytes, ...]:
        if not self._tokens:  # as many as `address.markers`, without the cost of making those keys
            return (b"",) * (3 if address.member else 2)
        return tuple(self._tokens.get(key, (0, b""))[1] for key in address.markers)

    def set(self, key: str) -> None:
        self._guard.run(self._set, key, time.monotonic())

    def _set(self, key: str, now: float) -> None:
        self._tokens[key] = now + MARKER_SECONDS, new_id().encode()
        self._tokens.move_to_end(key)
        while next(iter(self._tokens.values()))[0] < now:
            self._tokens.popitem(last=False)


class _LogInfo(NamedTuple):
    """This tuple holds all that is known of a conversation apart from its records."""

    address: Address
    first: int = 0
    end: int = 0
    note: bytes = b""
    expires: float = inf
    size: int = 0


_Log = dict[Any, Any]
"""Records by position, and a `_LogInfo` under that class as its key.

One `dict.update` changes both, so Ctrl-C cannot leave them inconsistent.
"""


def _locked(
    operation: Callable[Concatenate["InProcessStore", P], T],
) -> Callable[Concatenate["InProcessStore", P], Flow[T]]:
    """Turn a plain method into a flow that runs under the store's guard."""

    @wraps(operation)
    def flow(store: "InProcessStore", /, *args: P.args, **kwargs: P.kwargs) -> Flow[T]:
        yield from ()
        return store.guard.run(lambda: operation(store, *args, **kwargs))

    return flow


class InProcessStore(Store):
    """This store keeps records in memory, and drops the least recently used when full."""

    label = "process memory"

    def __init__(
        self, max_conversations: int = MAX_CONVERSATIONS, max_bytes: int = MAX_BYTES
    ) -> None:
        self.guard = Guard()
        self._max_conversations = max_conversations
        self._max_bytes = max_bytes
        self._bytes = 0
        self._logs: OrderedDict[str, _Log] = OrderedDict()  # least recently used first
        self._indexes: dict[str, OrderedDict[str, None]] = {}  # least recently written first
        self._profiles: dict[str, bytes] = {}
        self._markers = Markers()

    @_locked
    def read(self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING) -> Page:
        return self._page(address, self._log(address), limit, since, before)

    @_locked
    def write(self, address: Address, write: Write) -> bool:
        log = self._log(address)
        page = self._page(address, log, EVERYTHING, write.since)
        old = log[_LogInfo]
        if write.is_in(page) or not write.fits(page):
            return write.is_in(page)
        at = old.end if write.at is None else write.at
        new: _Log = dict(enumerate(write.records, at))
        end = at + len(new)
        first = write.first_kept(old.first, end, lambda where: new.get(where) or log[where])
        note = old.note if write.note is None else write.note
        if first == end and not note:
            self._remove(address)
            return True
        new = {where: record for where, record in {**write.edits, **new}.items() if where >= first}
        gone = {*range(old.first, min(first, at)), *range(at, old.end), *(new.keys() & write.edits)}
        grown = sum(map(len, new.values())) - sum(len(log[position]) for position in gone)
        if old.size + grown > self._max_bytes:
            raise StoreError(
                f"Process memory holds at most {self._max_bytes:,} bytes, and this conversation "
                "would be larger. Set persistent_store, or keep less."
            )
        expires = old.expires if write.ttl is None else time.monotonic() + write.ttl
        # Update the index first: `forget` would miss a conversation that it does not list.
        index = self._indexes.setdefault(address.directory, OrderedDict())
        index[address.conversation] = None
        if write.own:
            index.move_to_end(address.conversation)
        log.update(
            {**new, _LogInfo: _LogInfo(address, first, end, note, expires, old.size + grown)}
        )
        self._logs[address.chat] = log
        self._bytes += grown
        for position in gone:
            if position not in new:
                del log[position]
        self._make_room()
        return True

    @_locked
    def conversations(self, address: Address, limit: int = EVERYTHING) -> list[str]:
        now, logs = time.monotonic(), self._logs
        names = reversed(self._indexes.get(address.directory, {}))
        found = ((name, logs.get(address.at(name).chat)) for name in names)
        return list(
            islice((name for name, log in found if log and log[_LogInfo].expires > now), limit)
        )

    @_locked
    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> bool:
        if self._profiles.get(address.profile, b"") != seen:
            return False
        self._profiles[address.profile] = new
        if not new:
            del self._profiles[address.profile]
        return True

    @_locked
    def clear(self, address: Address) -> None:
        self._markers.set(address.cleared)
        self._remove(address)

    @_locked
    def forget(self, address: Address) -> None:
        self._markers.set(address.forgotten)
        self._profiles.pop(address.profile, None)
        if not address.member:
            for name in list(self._indexes.get(address.directory, ())):
                self._remove(address.at(name))

    def users(self, agent: str) -> Emitting[Address, None]:
        logs = self.guard.run(lambda: [log[_LogInfo] for log in self._logs.values()])
        now = time.monotonic()
        owners = [Address(*info.address[:2]) for info in logs if info.expires > now]
        owners += map(Address.of_key, list(self._profiles))
        yield from (owner for owner in owners if owner.agent == agent)

    def _page(
        self, address: Address, log: _Log, limit: int, since: int, before: int = EVERYTHING
    ) -> Page:
        info = log[_LogInfo]
        part = span(info.first, info.end, limit, since, before, log.__getitem__)
        profile = self._profiles.get(address.profile, b"")
        return Page(*part, info.note, profile, self._markers.of(address))

    def _log(self, address: Address) -> _Log:
        if log := self._live(address):
            self._logs.move_to_end(address.chat)
        return log or {_LogInfo: _LogInfo(address)}

    def _live(self, address: Address) -> _Log | None:
        log = self._logs.get(address.chat)
        if log and log[_LogInfo].expires <= time.monotonic():
            self._remove(address)
            return None
        return log

    def _remove(self, address: Address) -> None:
        if log := self._logs.pop(address.chat, None):
            self._bytes -= log[_LogInfo].size
        index = self._indexes.get(address.directory, OrderedDict())
        index.pop(address.conversation, None)
        if not index:
            self._indexes.pop(address.directory, None)

    def _make_room(self) -> None:
        while len(self._logs) > 1:
            oldest = next(iter(self._logs.values()))[_LogInfo].address
            if not self._live(oldest):
                continue
            if len(self._logs) <= self._max_conversations and self._bytes <= self._max_bytes:
                return
            self._remove(oldest)
            logger.warning(
                "Process memory holds its limit of %d conversations or %d bytes, so the least "
                "recently used one was dropped. Set persistent_store to keep them all.",
                self._max_conversations,
                self._max_bytes,
            )
