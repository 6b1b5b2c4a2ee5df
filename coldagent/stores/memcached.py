"""Memcached: volatile, with compare-and-swap so that no update is lost.

A conversation is one item: its generation, its note and its records, a line each, with the
position of the first in the item's flags. A user's index holds the current generation.
If Memcached evicts the index, `forget` can no longer find the conversations, so those of an older
generation count as gone too.
"""

import hashlib
import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial, wraps
from itertools import islice
from math import ceil, inf
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import urlsplit

from coldagent.config.urls import without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, threaded
from coldagent.runtime import KeyedLocks, PerProcess, require
from coldagent.stores.codec import new_id, unreadable
from coldagent.stores.contract import (
    EVERYTHING,
    MARKER_SECONDS,
    TIMEOUT_SECONDS,
    Address,
    Page,
    Store,
    Write,
    span,
)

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

    @property
    def expires(self) -> int:
        return max(self.expiries.values()) if all(self.expiries.values()) else 0


class _Item(NamedTuple):
    value: bytes = b""
    flags: int = 0
    version: bytes | None = None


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
                deserializer=lambda key, value, flags: (value, flags),
                default_noreply=False,  # or a refused write would pass in silence
            )
        )
        # Threads queue for a busy item, so that only processes have to race for it.
        self._locks = KeyedLocks()

    @_remote
    def read(self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING) -> Page:
        listing, chat, profile, *markers = self._get(
            address.directory, address.chat, address.profile, *address.markers
        )
        return _page(chat, _read_index(listing), limit, since, before, profile, markers)

    @_remote
    def write(self, address: Address, write: Write) -> bool:
        is_listed = False
        with self._locks[address.chat]:
            for _ in self._attempts():
                # The markers come last: an erasure that they miss also changes the chat's version.
                listing, chat, *markers = self._get(
                    address.directory, address.chat, *address.markers
                )
                index = _read_index(listing)
                page = _page(chat, index, EVERYTHING, write.since, EVERYTHING, _Item(), markers)
                if write.is_in(page) or not write.fits(page):
                    return write.is_in(page)
                # The index comes first: it may name a chat that is not there, never the reverse.
                if (
                    not is_listed
                    and (changed := self._listed(address, index, write)) != listing.value
                ):
                    is_listed = self._swap(address.directory, listing, changed, index.expires)
                    continue
                value, first = _written(chat, index, write)
                expires = index.expiries.get(address.conversation, 0)
                if self._swap(address.chat, chat, value, expires, first):
                    break
        return True

    @_remote
    def conversations(self, address: Address, limit: int = EVERYTHING) -> list[str]:
        index = _read_index(*self._get(address.directory))
        names, found = reversed(index.expiries), list[str]()
        while batch := list(islice(names, min(limit - len(found), _PRUNE_EVERY))):
            found += self._stored(address, index, batch)
        return found

    @_remote
    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> bool:
        (profile,) = self._get(address.profile)
        return profile.value == seen and self._swap(address.profile, profile, new)

    @_remote
    def clear(self, address: Address) -> None:
        # The name stays in the index, where a turn that is being written may need it.
        self._erase({address.cleared: new_id().encode(), address.chat: b""})

    @_remote
    def forget(self, address: Address) -> None:
        self._erase({address.forgotten: new_id().encode(), address.profile: b""})
        if not address.member:
            try:
                names = [*_read_index(*self._get(address.directory)).expiries]
            except StoreError:
                names = []  # a damaged index must not stand in the way of erasing the rest
            chats = [address.at(name).chat for name in {*names, ""}]
            self._erase(dict.fromkeys([*chats, address.directory], b""))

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

    def _listed(self, address: Address, index: _Index, write: Write) -> bytes:
        """Enter the write in `index`, and give that as an item's value."""
        expiries, name = index.expiries, address.conversation
        if name not in expiries and expiries and len(expiries) % _PRUNE_EVERY == 0:
            # Cleared and evicted ones go. The newest may only be waiting for their write.
            older = list(expiries)[: -_PRUNE_EVERY // 2]
            for gone in set(older) - set(self._stored(address, index, older)):
                del expiries[gone]
        expires = expiries.pop(name, 0) if write.own else expiries.get(name, 0)
        if write.ttl is not None:
            expires = 0 if write.ttl == inf else ceil(time.time() + write.ttl)
        expiries[name] = expires
        return json.dumps({"v": 1, **index._asdict()}).encode()

    def _stored(self, address: Address, index: _Index, names: list[str]) -> list[str]:
        chats = self._get(*(address.at(name).chat for name in names))
        return [name for name, c in zip(names, chats, strict=True) if any(_read_chat(c, index))]

    def _get(self, *names: str) -> list[_Item]:
        keys = [_key(name) for name in names]
        found = self._client.get().gets_many(keys)
        items = {key: _Item(value, flags, cas) for key, ((value, flags), cas) in found.items()}
        return [items.get(key, _Item()) for key in keys]

    def _swap(self, name: str, old: _Item, value: bytes, expires: int = 0, flags: int = 0) -> bool:
        if not value:
            expires = _EXPIRE_NOW  # Memcached has no conditional delete
        elif expires and (left := ceil(expires - time.time())) < _LONGEST_RELATIVE_EXPIRY:
            expires = max(left, 1)
        if old.version is None:
            return bool(self._client.get().add(_key(name), value, expires, flags=flags))
        return bool(self._client.get().cas(_key(name), value, old.version, expires, flags=flags))

    def _erase(self, values: dict[str, bytes]) -> None:
        """Emptied, not deleted, so that a write under way cannot add the item again."""
        for name, value in values.items():
            self._client.get().set(_key(name), value, MARKER_SECONDS)

    def _attempts(self) -> Iterator[None]:
        deadline = time.monotonic() + _CONTENTION_SECONDS
        yield from (None, None)
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0, 0.005))
            yield
        raise StoreError(f"{self.label} is too busy with this conversation. Try again.")


def _key(name: str) -> str:
    return "coldagent:" + hashlib.sha256(name.encode()).hexdigest()  # keys are at most 250 bytes


def _read_index(item: _Item) -> _Index:
    if not item.value:
        return _Index(new_id(), {})
    try:
        index, now = json.loads(item.value), time.time()
        live = {name: at for name, at in index["expiries"].items() if not at or at > now}
        return _Index(index["generation"], live)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise unreadable() from None


def _read_chat(item: _Item, index: _Index) -> tuple[int, bytes, list[bytes]]:
    """The position of its first record, its note and its records."""
    if not item.value:
        return 0, b"", []
    if len(lines := item.value.split(b"\n")) < 3:
        raise unreadable()
    if lines[0] != index.generation.encode():
        return 0, b"", []
    return item.flags, lines[1], lines[2:] if lines[2] else []


def _page(
    chat: _Item,
    index: _Index,
    limit: int,
    since: int,
    before: int,
    profile: _Item,
    markers: list[_Item],
) -> Page:
    first, note, records = _read_chat(chat, index)
    part = span(first, first + len(records), limit, since, before, lambda at: records[at - first])
    return Page(*part, note, profile.value, tuple(marker.value for marker in markers))


def _written(chat: _Item, index: _Index, write: Write) -> tuple[bytes, int]:
    """The chat's value and flags after the write."""
    first, note, records = _read_chat(chat, index)
    for position in write.edits.keys() & range(first, first + len(records)) if write.edits else ():
        records[position - first] = write.edits[position]
    records[len(records) if write.at is None else write.at - first :] = write.records
    note = note if write.note is None else write.note
    start = write.first_kept(first, first + len(records), lambda at: records[at - first])
    lines = [index.generation.encode(), note, *(records[start - first :] or [b""])]
    return b"\n".join(lines) if records or note else b"", start
