"""Memcached items of any size, each changed by one compare-and-swap.

What does not fit in an item goes into blobs, which have random names and never change. The item
names every blob that may exist, before it is written and until it is deleted, so that erasure
finds even those of a writer that was killed. An item without blobs is stored as it is.
"""

import hashlib
import json
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from math import ceil
from typing import Any, NamedTuple

from coldagent.errors import StoreError
from coldagent.stores.codec import new_id, unreadable
from coldagent.stores.contract import MARKER_SECONDS, RETRY_SECONDS

PART_BYTES = 400_000
_LONGEST_RELATIVE_EXPIRY = 30 * 86400  # Memcached reads anything above as a Unix time
_EXPIRE_NOW = -1
# JSON never holds these bytes. An item with blobs has `_LINE` in place of newlines, so that
# version 0.1.0, which knows nothing of blobs, reports it as damaged and does not misread it.
_HEADED, _LINE = b"\0", b"\1"


class SwapError(Exception):
    """Compare-and-swap cannot succeed. The message says why, and follows the store's label."""


def attempts() -> Iterator[None]:
    """Paces a loop that races other writers, and raises once it has gone on too long."""
    deadline = time.monotonic() + RETRY_SECONDS
    yield  # the first two attempts do not wait
    yield
    for failures in count(1):
        if time.monotonic() > deadline:
            raise SwapError("is too busy with this conversation. Try again.")
        time.sleep(random.uniform(0, 0.005 * min(failures, 10)))
        yield


class Blob(NamedTuple):
    """A blob names immutable data that is stored in parts, outside its item."""

    id: str
    parts: int
    lines: int

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        return cls(new_id(), ceil(len(data) / PART_BYTES), data.count(b"\n") + 1)


class Item(NamedTuple):
    """An item is one Memcached value, with its version and the blobs that it names."""

    name: str
    value: bytes = b""
    flags: int = 0
    version: bytes | None = None
    pages: Sequence[Blob] = ()
    """Blobs that are read on demand."""
    body: Sequence[Blob] = ()
    """The blob that holds the value, if that is large."""
    loose: Sequence[Blob] = ()
    """Blobs that are about to be used, or no longer are."""
    until: int = 0
    """When the blobs expire."""

    def stored(self) -> bytes:
        if not (self.pages or self.body or self.loose):
            return self.value
        head = json.dumps([self.pages, self.body, self.loose, self.until], separators=(",", ":"))
        value = b"" if self.body else self.value.replace(b"\n", _LINE)
        return _HEADED + head.encode() + _LINE + value


class Items:
    """This class reads, swaps and erases items, together with their blobs."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def get(self, *names: str) -> list[Item]:
        """Read the items in the order given. An item whose body was evicted is empty."""
        for _ in attempts():
            items = self._get_without_blobs(names)
            large = [item for item in items if item.body and not item.value]
            bodies = {item.name: self.load(item.name, item.body)[0] for item in large}
            lost = [item for item in large if not bodies[item.name]]
            # If its item has changed, a body was not evicted, but replaced.
            if not lost or self._get_without_blobs([item.name for item in lost]) == lost:
                break
        return [item._replace(value=bodies.get(item.name, item.value)) for item in items]

    def load(self, name: str, blobs: Sequence[Blob]) -> list[bytes]:
        """The data of each blob, which is empty if any part of it is missing."""
        found = self.client.get_many(_part_keys(name, blobs))
        each = ([found.get(key) for key in _part_keys(name, [blob])] for blob in blobs)
        return [b"".join(part[0] for part in parts) if all(parts) else b"" for parts in each]

    def swap(
        self, old: Item, new: Item, expires: int = 0, data: Mapping[Blob, bytes] | None = None
    ) -> bool:
        """`new` is `old` with another value, flags or pages. `data` has the pages to add."""
        added, name = dict(data or {}), old.name
        body = [Blob.of(new.value)] if len(new.value) > PART_BYTES else []
        added.update(dict.fromkeys(body, new.value))
        used, until = {*new.pages, *body}, _blob_expiry(old.until, expires)
        if added:
            announced = old._replace(loose=[*old.loose, *added])
            if not self._put(announced, expires):
                return False
            (now,) = self._get_without_blobs([name])
            if now.stored() != announced.stored():
                return False
            new = new._replace(version=now.version)
            for blob, content in added.items():
                for at, key in enumerate(_part_keys(name, [blob])):
                    part = content[at * PART_BYTES : (at + 1) * PART_BYTES]
                    self.client.set(key, part, _expiry(until))
        if until != old.until:
            for key in _part_keys(name, used - added.keys()):
                self.client.touch(key, _expiry(until))
        dropped = [blob for blob in (*old.pages, *old.body) if blob not in used]
        new = new._replace(body=body, loose=dropped, until=until)
        if not new.value:  # Memcached has no conditional delete
            expires = _in_an_hour() if dropped else _EXPIRE_NOW
        is_done = self._put(new, expires)
        self._delete(name, [*old.loose, *dropped] if is_done else added)
        return is_done

    def erase(self, name: str) -> None:
        """Empty the item. If it were deleted, a write under way could add it again."""
        for _ in attempts():
            try:
                (old,) = self._get_without_blobs([name])
            except StoreError:
                self.mark(name, b"")
                return
            blobs = [*old.pages, *old.body, *old.loose]
            if self._put(Item(name, version=old.version, loose=blobs), _in_an_hour()):
                self._delete(name, blobs)
                return

    def mark(self, name: str, token: bytes) -> None:
        self.client.set(_key(name), token, MARKER_SECONDS)

    def _get_without_blobs(self, names: Sequence[str]) -> list[Item]:
        """Read the items without loading their blobs."""
        keys = [_key(name) for name in names]
        found = self.client.gets_many(keys)
        if any(version == b"0" for _, version in found.values()):
            raise SwapError("has compare-and-swap turned off. Restart it without -C.")
        return [
            _parsed(name, *found[key]) if key in found else Item(name)
            for name, key in zip(names, keys, strict=True)
        ]

    def _put(self, item: Item, expires: int) -> bool:
        key, value, expiry = _key(item.name), item.stored(), _expiry(expires)
        if item.version is None:
            return bool(self.client.add(key, value, expiry, flags=item.flags))
        return bool(self.client.cas(key, value, item.version, expiry, flags=item.flags))

    def _delete(self, name: str, blobs: Iterable[Blob]) -> None:
        if blobs:
            self.client.delete_many(_part_keys(name, blobs))


def _parsed(name: str, content: tuple[bytes, int], version: bytes) -> Item:
    value, flags = content
    if not value.startswith(_HEADED):
        return Item(name, value, flags, version)
    head, _, value = value[1:].partition(_LINE)
    try:
        *lists, until = json.loads(head)
        pages, body, loose = ([Blob(*blob) for blob in each] for each in lists)
    except (TypeError, ValueError):
        raise unreadable() from None
    return Item(
        name,
        value.replace(_LINE, b"\n"),
        flags=flags,
        version=version,
        pages=pages,
        body=body,
        loose=loose,
        until=until,
    )


def _key(name: str) -> str:
    return "coldagent:" + hashlib.sha256(name.encode()).hexdigest()  # keys are at most 250 bytes


def _part_keys(name: str, blobs: Iterable[Blob]) -> list[str]:
    key = _key(name)
    return [f"{key}:{blob.id}:{part}" for blob in blobs for part in range(blob.parts)]


def _in_an_hour() -> int:
    return int(time.time()) + MARKER_SECONDS


def _expiry(at: int) -> int:
    left = ceil(at - time.time())
    return max(left, 1) if at > 0 and left < _LONGEST_RELATIVE_EXPIRY else at


def _blob_expiry(present: int, expires: int) -> int:
    """When blobs expire: a little after their item, so that few writes must renew them."""
    latest = 0  # never
    if expires:
        latest = expires + 2 + max(0, ceil((expires - time.time()) / 10))
    return present if expires < present <= latest + 1 else latest
