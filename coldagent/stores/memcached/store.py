"""Memcached: volatile, with compare-and-swap so that no update is lost.

A user's index lists their conversations and holds the current generation.
If Memcached evicts the index, `forget` can no longer find the conversations, so those of an older
generation count as gone too.
"""

import json
import logging
import time
from collections.abc import Callable
from functools import partial, wraps
from itertools import islice
from math import ceil, inf
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import urlsplit

from coldagent.config.keys import without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, threaded
from coldagent.runtime import KeyedLocks, PerProcess, require
from coldagent.stores.codec import new_id, unreadable
from coldagent.stores.contract import EVERYTHING, TIMEOUT_SECONDS, Address, Page, Store, Write
from coldagent.stores.memcached.chat import Chat, MissingPageError
from coldagent.stores.memcached.items import Blob, Item, Items, SwapError, attempts

P = ParamSpec("P")
T = TypeVar("T")

_PRUNE_EVERY = 128
logger = logging.getLogger("coldagent")


class _Index(NamedTuple):
    """An index lists one user's conversations."""

    generation: str
    expiries: dict[str, int]
    """Each conversation's Unix expiry time or 0, least recently written first."""

    @property
    def expires(self) -> int:
        return max(self.expiries.values()) if all(self.expiries.values()) else 0


def _remote(
    operation: Callable[Concatenate["MemcachedStore", P], T],
) -> Callable[Concatenate["MemcachedStore", P], Flow[T]]:
    """Turn a blocking method into a flow, with retries and `StoreError` for failures."""

    @wraps(operation)
    def flow(store: "MemcachedStore", /, *args: P.args, **kwargs: P.kwargs) -> Flow[T]:
        return threaded(store.attempt, partial(operation, store, *args, **kwargs))

    return flow


class MemcachedStore(Store):
    """This store keeps each conversation in an item on one Memcached server."""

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
                default_noreply=False,  # or a rejected write would go unnoticed
            )
        )
        # Threads queue for a busy item, so that only processes have to race for it.
        self._locks = KeyedLocks()

    @property
    def _items(self) -> Items:
        return Items(self._client.get())

    @_remote
    def read(self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING) -> Page:
        loaded: dict[Blob, list[bytes]] = {}
        for _ in attempts():
            listing, item, profile, *markers = self._items.get(
                address.directory, address.chat, address.profile, *address.markers
            )
            index = _read_index(listing)
            chat = Chat(self._items, item, index.generation, loaded)
            try:
                part = chat.span(limit, since, before)
                break
            except MissingPageError as missing:
                self._drop_evicted_turns(address, index, chat, missing)
        return Page(*part, chat.note, profile.value, tuple(marker.value for marker in markers))

    @_remote
    def write(self, address: Address, write: Write) -> bool:
        is_listed, loaded = False, dict[Blob, list[bytes]]()
        with self._locks[address.chat]:
            for _ in attempts():
                # The markers come last: an erasure that they miss also changes the chat's version.
                listing, item, *markers = self._items.get(
                    address.directory, address.chat, *address.markers
                )
                index = _read_index(listing)
                chat = Chat(self._items, item, index.generation, loaded)
                try:
                    part = chat.span(EVERYTHING, write.since, EVERYTHING)
                    page = Page(*part, chat.note, b"", tuple(marker.value for marker in markers))
                    if write.is_in(page) or not write.fits(page) or write.since < chat.first:
                        return write.is_in(page)
                    # Update the index first: `forget` would miss a chat that it does not list.
                    listed = listing.value if is_listed else self._listed(address, index, write)
                    if listed != listing.value:
                        changed = listing._replace(value=listed)
                        is_listed = self._items.swap(listing, changed, index.expires)
                    elif chat.write(write, index.expiries.get(address.conversation, 0)):
                        break
                except MissingPageError as missing:
                    self._drop_evicted_turns(address, index, chat, missing)
        return True

    @_remote
    def conversations(self, address: Address, limit: int = EVERYTHING) -> list[str]:
        index = _read_index(*self._items.get(address.directory))
        names, found = reversed(index.expiries), list[str]()
        while batch := list(islice(names, min(limit - len(found), _PRUNE_EVERY))):
            found += self._stored(address, index, batch)
        return found

    @_remote
    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> bool:
        (old,) = self._items.get(address.profile)
        return old.value == seen and self._items.swap(old, old._replace(value=new))

    @_remote
    def clear(self, address: Address) -> None:
        # The name stays in the index, where a turn that is being written may need it.
        self._items.mark(address.cleared, new_id().encode())
        self._items.erase(address.chat)

    @_remote
    def forget(self, address: Address) -> None:
        self._items.mark(address.forgotten, new_id().encode())
        self._items.erase(address.profile)
        if not address.member:
            try:
                names = [*_read_index(*self._items.get(address.directory)).expiries]
            except StoreError:
                names = []  # a damaged index must not stand in the way of erasing the rest
            for name in {*names, ""}:
                self._items.erase(address.at(name).chat)
            self._items.erase(address.directory)

    def disconnect(self) -> None:
        if client := self._client.pop():
            client.close()

    def attempt(self, operation: Callable[[], T], retries: int | None = None) -> T:
        try:
            return operation()
        except SwapError as error:
            raise StoreError(f"{self.label} {error}") from None
        except (self._library.MemcacheError, OSError) as error:
            closed = self._library.MemcacheUnexpectedCloseError
            if retries is None:  # after a restart, every idle connection fails once
                retries = 1 + len(self._client.get().client_pool.free)
            if retries and isinstance(error, ConnectionError | closed):
                return self.attempt(operation, retries - 1)
            raise StoreError(
                f"{self.label} failed with {type(error).__name__}: {error}. Check that it is "
                "running, and that its item size (-I) is at least the default, 1 MB."
            ) from error

    def _drop_evicted_turns(
        self, address: Address, index: _Index, chat: Chat, missing: MissingPageError
    ) -> None:
        # If another writer has only replaced the page, the swap fails.
        if chat.drop_before(missing.end, index.expiries.get(address.conversation, 0)):
            logger.warning("%s evicted part of a conversation. Its later turns remain.", self.label)

    def _listed(self, address: Address, index: _Index, write: Write) -> bytes:
        """Enter the write in `index`, and give that as an item's value."""
        expiries, name = index.expiries, address.conversation
        if name not in expiries and expiries and len(expiries) % _PRUNE_EVERY == 0:
            # Unlist cleared and evicted chats. Skip the newest, which may not be written yet.
            older = list(expiries)[: -_PRUNE_EVERY // 2]
            for gone in set(older) - set(self._stored(address, index, older)):
                del expiries[gone]
        expires = expiries.pop(name, 0) if write.own else expiries.get(name, 0)
        if write.ttl is not None:
            expires = 0 if write.ttl == inf else ceil(time.time() + write.ttl)
        expiries[name] = expires
        return json.dumps({"v": 1, **index._asdict()}).encode()

    def _stored(self, address: Address, index: _Index, names: list[str]) -> list[str]:
        items = self._items.get(*(address.at(name).chat for name in names))
        chats = (Chat(self._items, item, index.generation, {}) for item in items)
        return [name for name, chat in zip(names, chats, strict=True) if chat.exists]


def _read_index(item: Item) -> _Index:
    if not item.value:
        return _Index(new_id(), {})
    try:
        index, now = json.loads(item.value), time.time()
        live = {name: at for name, at in index["expiries"].items() if not at or at > now}
        return _Index(index["generation"], live)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise unreadable() from None
