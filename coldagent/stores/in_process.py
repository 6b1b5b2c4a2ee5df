"""The default store: this process's memory."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from math import inf
from typing import Concatenate, ParamSpec, TypeVar

from coldagent.flow import Flow
from coldagent.runtime import PerProcess
from coldagent.stores.contract import Address, Append, Snapshot, Store, mark_of

P = ParamSpec("P")
T = TypeVar("T")

MAX_CONVERSATIONS = 100_000
logger = logging.getLogger("coldagent")


@dataclass(slots=True)
class _Chat:
    address: Address
    records: list[bytes] = field(default_factory=list)
    summary: bytes | None = None
    expires: float = inf


def _locked(
    operation: Callable[Concatenate["InProcessStore", P], T],
) -> Callable[Concatenate["InProcessStore", P], Flow[T]]:
    @wraps(operation)
    def flow(store: "InProcessStore", /, *args: P.args, **kwargs: P.kwargs) -> Flow[T]:
        yield from ()
        with store.lock.get():
            return operation(store, *args, **kwargs)

    return flow


class InProcessStore(Store):
    label = "process memory"

    def __init__(self, max_conversations: int = MAX_CONVERSATIONS) -> None:
        self.lock = PerProcess(threading.Lock)
        self._max_conversations = max_conversations
        self._chats: OrderedDict[str, _Chat] = OrderedDict()  # least recently used first
        self._indexes: dict[str, dict[str, None]] = {}  # least recently written first
        self._profiles: dict[str, bytes] = {}

    @_locked
    def load(self, address: Address, limit: int) -> Snapshot:
        if chat := self._live(address):
            self._chats.move_to_end(address.chat)
        chat = chat or _Chat(address)
        profile = self._profiles.get(address.profile)
        return Snapshot(chat.records[-limit:], len(chat.records), chat.summary, profile)

    @_locked
    def append(self, address: Address, write: Append) -> None:
        chat = self._live(address) or _Chat(address)
        records = chat.records
        if plan := write.plan(len(records), lambda age: records[-1 - age], chat.summary):
            records += write.records
            del records[: -plan.length]
            chat.summary = plan.summary
            chat.expires = time.monotonic() + (write.ttl or inf)
            self._remove(address)
            self._chats[address.chat] = chat
            self._indexes.setdefault(address.directory, {})[address.conversation] = None
            self._make_room()

    @_locked
    def pop(self, address: Address, newest: bytes, count: int, drop_summary: bool) -> bool:
        chat = self._live(address)
        if not chat or not chat.records or mark_of(chat.records[-1]) != newest:
            return False
        del chat.records[-count:]
        if drop_summary:
            chat.summary = None
        if not chat.records and not chat.summary:
            self._remove(address)
        return True

    @_locked
    def clear(self, address: Address) -> None:
        self._remove(address)

    @_locked
    def conversations(self, address: Address) -> list[str]:
        names = list(self._indexes.get(address.directory, ()))
        return [name for name in reversed(names) if self._live(address.at(name))]

    @_locked
    def swap_profile(self, address: Address, seen: bytes | None, new: bytes | None) -> bool:
        if self._profiles.get(address.profile) != seen:
            return False
        self._profiles.pop(address.profile, None)
        if new:
            self._profiles[address.profile] = new
        return True

    @_locked
    def forget(self, address: Address) -> None:
        for name in list(self._indexes.get(address.directory, ())):
            self._remove(address.at(name))
        self._profiles.pop(address.profile, None)

    def _live(self, address: Address) -> _Chat | None:
        chat = self._chats.get(address.chat)
        if chat and chat.expires <= time.monotonic():
            self._remove(address)
            return None
        return chat

    def _remove(self, address: Address) -> None:
        if self._chats.pop(address.chat, None):
            del self._indexes[address.directory][address.conversation]
            if not self._indexes[address.directory]:
                del self._indexes[address.directory]

    def _make_room(self) -> None:
        while self._chats and not self._live((oldest := next(iter(self._chats.values()))).address):
            pass
        if len(self._chats) > self._max_conversations:
            self._remove(oldest.address)
            logger.warning(
                "Process memory holds its limit of %d conversations, so the least recently used "
                "one was dropped. Set persistent_store to keep them all.",
                self._max_conversations,
            )
