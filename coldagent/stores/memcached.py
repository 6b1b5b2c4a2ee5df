"""Memcached: volatile, with compare-and-swap so that no update is lost.

A conversation is one item: its generation, its summary and its records, a line each. A user's
index holds the current generation. If Memcached evicts the index, `forget` can no longer find the
conversations, so those of an older generation count as gone too.
"""

import hashlib
import json
import random
import time
from collections.abc import Callable
from functools import partial, wraps
from math import ceil
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast
from urllib.parse import urlsplit

from coldagent.config.urls import without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, threaded
from coldagent.runtime import KeyedLocks, PerProcess, require
from coldagent.stores.codec import new_id, unreadable
from coldagent.stores.contract import TIMEOUT_SECONDS, Address, Append, Snapshot, Store, mark_of

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_RELATIVE_EXPIRY = 30 * 86400  # Memcached reads anything above as a Unix time
_CONTENTION_SECONDS = 30
_EXPIRE_NOW = -1
_PRUNE_EVERY = 128


class _Index(NamedTuple):
    generation: str
    expiries: dict[str, int]
    """Each conversation's Unix expiry time or 0, least recently written first."""


class _Item(NamedTuple):
    """A value to store; None deletes. `expires` is a Unix time, or 0 for never."""

    value: bytes | None
    expires: int = 0


def _remote(
    operation: Callable[Concatenate["MemcachedStore", P], T],
) -> Callable[Concatenate["MemcachedStore", P], Flow[T]]:
    @wraps(operation)
    def flow(store: "MemcachedStore", /, *args: P.args, **kwargs: P.kwargs) -> Flow[T]:
        return threaded(store.attempt, partial(operation, store, *args, **kwargs))

    return flow


class MemcachedStore(Store):
    def __init__(self, url: str) -> None:
        self.label = without_secrets(url)
        self._library = require("pymemcache", "memcached")
        parts = urlsplit(url)
        try:
            server = parts.hostname or "localhost", parts.port or 11211
            if parts.username or parts.query or parts.path.strip("/") or "," in parts.netloc:
                raise ValueError
        except ValueError:
            raise ConfigError(f"{self.label} must have the form memcached://host:port") from None
        self._client = PerProcess(
            lambda: self._library.PooledClient(
                server,
                connect_timeout=TIMEOUT_SECONDS,
                timeout=TIMEOUT_SECONDS,
                no_delay=True,
                default_noreply=False,  # or a refused write would pass in silence
            )
        )
        # Threads queue for a busy item, so that only processes have to race for it.
        self._locks = KeyedLocks()

    @_remote
    def load(self, address: Address, limit: int) -> Snapshot:
        index, chat, profile = self._get(address.directory, address.chat, address.profile)
        summary, lines = _read_chat(chat, _read_index(index))
        records = lines.rsplit(b"\n", limit)[-limit:] if lines else []
        length = lines.count(b"\n") + 1 if len(records) == limit else len(records)
        return Snapshot(records, length, summary, profile)

    @_remote
    def append(self, address: Address, write: Append) -> None:
        expires = ceil(time.time() + write.ttl) if write.ttl else 0

        def listed(stored: bytes | None) -> _Item:
            index = _read_index(stored)
            is_new = index.expiries.pop(address.conversation, None) is None
            if is_new and index.expiries and len(index.expiries) % _PRUNE_EVERY == 0:
                # Cleared and evicted ones go. The newest may only be waiting for their write.
                older = list(index.expiries)[: -_PRUNE_EVERY // 2]
                for name in set(older) - set(self._stored(address, index, older)):
                    del index.expiries[name]
            index.expiries[address.conversation] = expires
            return _index_item(index)

        def extended(stored: bytes | None) -> _Item | None:
            summary, records = _read_records(stored, index)
            if not (plan := write.plan(len(records), lambda age: records[-1 - age], summary)):
                return None
            kept = [*records, *write.records][-plan.length :]
            return _chat_item(index, address, plan.summary, kept)

        # The index comes first: it may name a conversation that is not there, never the reverse.
        index = _read_index(self._update(address.directory, listed))
        self._update(address.chat, extended)

    @_remote
    def pop(self, address: Address, newest: bytes, count: int, drop_summary: bool) -> bool:
        index, popped = _read_index(*self._get(address.directory)), False

        def shortened(stored: bytes | None) -> _Item | None:
            nonlocal popped
            summary, records = _read_records(stored, index)
            if not (popped := bool(records) and mark_of(records[-1]) == newest):
                return None
            return _chat_item(index, address, None if drop_summary else summary, records[:-count])

        self._update(address.chat, shortened)
        return popped

    @_remote
    def clear(self, address: Address) -> None:
        # The name stays in the index, where a turn that is being written may need it.
        self._client.get().delete(_key(address.chat))

    @_remote
    def conversations(self, address: Address) -> list[str]:
        index = _read_index(*self._get(address.directory))
        return self._stored(address, index, list(reversed(index.expiries)))

    @_remote
    def swap_profile(self, address: Address, seen: bytes | None, new: bytes | None) -> bool:
        return new == self._update(address.profile, lambda old: _Item(new) if old == seen else None)

    @_remote
    def forget(self, address: Address) -> None:
        try:
            names = [*_read_index(*self._get(address.directory)).expiries]
        except StoreError:
            names = []  # a damaged index must not stand in the way of erasing the rest
        chats = [address.at(name).chat for name in {*names, ""}]
        self._client.get().delete_many(map(_key, [*chats, address.profile, address.directory]))

    def disconnect(self) -> None:
        if client := self._client.pop():
            client.close()

    def attempt(self, operation: Callable[[], T], retries: int | None = None) -> T:
        try:
            return operation()
        except (self._library.MemcacheError, OSError) as error:
            closed = self._library.MemcacheUnexpectedCloseError
            if retries is None:  # after a restart, every idle connection fails once
                retries = 1 + len(self._client.get().client_pool.free)
            if retries and isinstance(error, ConnectionError | closed):
                return self.attempt(operation, retries - 1)
            raise StoreError(
                f"{self.label} failed with {type(error).__name__}: {error}. Check that it is "
                "running, and that its item size (-I) holds a whole conversation, or keep less: "
                "keep_messages is 1,000 by default with recall."
            ) from error

    def _stored(self, address: Address, index: _Index, names: list[str]) -> list[str]:
        chats = self._get(*(address.at(name).chat for name in names))
        return [name for name, c in zip(names, chats, strict=True) if any(_read_chat(c, index))]

    def _get(self, *names: str) -> list[bytes | None]:
        keys = [_key(name) for name in names]
        found = self._client.get().get_many(keys)
        return [found.get(key) for key in keys]

    def _update(self, name: str, change: Callable[[bytes | None], _Item | None]) -> bytes | None:
        """Apply `change` until no other writer gets in between, and return the item's value."""
        key, client, deadline = _key(name), self._client.get(), time.monotonic()
        deadline += _CONTENTION_SECONDS
        lock = self._locks[key]
        if lock.acquire(timeout=_CONTENTION_SECONDS):
            try:
                while time.monotonic() < deadline:
                    stored, version = cast("tuple[bytes | None, bytes | None]", client.gets(key))
                    if (item := change(stored)) is None or item.value == stored:
                        return stored
                    if _swap(client, key, item, version):
                        return item.value
                    time.sleep(random.uniform(0, 0.005))
            finally:
                lock.release()
        raise StoreError(f"{self.label} is too busy with this conversation. Try again.")


def _swap(client: Any, key: str, item: _Item, version: bytes | None) -> bool:
    expires = item.expires
    if item.value is None:
        expires = _EXPIRE_NOW  # Memcached has no conditional delete
    elif expires and (left := ceil(expires - time.time())) < _LONGEST_RELATIVE_EXPIRY:
        expires = max(left, 1)
    if version is None:
        return bool(client.add(key, item.value, expires))
    return bool(client.cas(key, item.value or b"", version, expires))


def _key(name: str) -> str:
    return "coldagent:" + hashlib.sha256(name.encode()).hexdigest()  # keys are at most 250 bytes


def _read_index(stored: bytes | None) -> _Index:
    if not stored:
        return _Index(new_id(), {})
    try:
        index, now = json.loads(stored), time.time()
        live = {name: at for name, at in index["expiries"].items() if not at or at > now}
        return _Index(index["generation"], live)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise unreadable() from None


def _index_item(index: _Index) -> _Item:
    expiries = index.expiries.values()
    value = json.dumps({"v": 1, **index._asdict()}).encode()
    return _Item(value, max(expiries) if all(expiries) else 0)


def _read_chat(stored: bytes | None, index: _Index) -> tuple[bytes | None, bytes]:
    if not stored:
        return None, b""
    if len(parts := stored.split(b"\n", 2)) < 3:
        raise unreadable()
    return (parts[1] or None, parts[2]) if parts[0] == index.generation.encode() else (None, b"")


def _read_records(stored: bytes | None, index: _Index) -> tuple[bytes | None, list[bytes]]:
    summary, lines = _read_chat(stored, index)
    return summary, lines.split(b"\n") if lines else []


def _chat_item(
    index: _Index, address: Address, summary: bytes | None, records: list[bytes]
) -> _Item:
    if not records and not summary:
        return _Item(None)
    value = b"\n".join([index.generation.encode(), summary or b"", *(records or [b""])])
    return _Item(value, index.expiries.get(address.conversation, 0))
