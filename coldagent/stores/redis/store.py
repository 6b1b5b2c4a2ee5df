"""Redis and Valkey: standalone, behind Sentinel, or as a Cluster."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

from coldagent.errors import StoreError
from coldagent.flow import Emitting, Flow
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, RETRY_SECONDS, Address, Page, Store, Write
from coldagent.stores.redis import scripts
from coldagent.stores.redis.clients import Clients
from coldagent.stores.redis.message_list import KEY_PREFIX, RedisList, fence_of, indexes_of, keys_of

_BATCH = 500
_HOLDS_DATA = re.compile(rb"[^}]*}:(chat|summary|profile):")


class RedisStore(Store):
    """This store keeps each conversation in a Redis list, and changes it with Lua scripts."""

    is_redis = True

    def __init__(self, clients: Clients) -> None:
        self.clients = clients
        self.label = clients.label

    def read(
        self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING
    ) -> Flow[Page]:
        return RedisList(self.clients, address).read(limit, since, before)

    def write(self, address: Address, write: Write) -> Flow[bool]:
        if others := (yield from RedisList(self.clients, address).write(write)):
            with suppress(StoreError):  # the write itself has succeeded
                yield from self._live(address, [name.decode() for name in others])
        return others is not None

    def conversations(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        asked = limit
        while True:
            names = yield from self._names(address, asked)
            live = yield from self._live(address, names)
            if len(live) >= limit or len(names) < asked:
                return live[:limit]
            asked = min(4 * asked, EVERYTHING)

    def stamps(self, address: Address, conversations: Sequence[str]) -> Flow[list[bytes]]:
        stamps: list[bytes] = []
        for batch in _batches(list(conversations)):
            chat, note = keys_of(address.at("").chat, address.at("").note)
            keys = [kind + name for name in batch for kind in (chat, note)]
            stamps += yield from self.clients.run(scripts.STAMPS, keys)
        return stamps

    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        return bool(
            (yield from self.clients.run(scripts.SWAP, keys_of(address.profile), seen, new))
        )

    def clear(self, address: Address) -> Flow[None]:
        yield from self._erase(address, [address.conversation], address.cleared)

    def forget(self, address: Address) -> Flow[None]:
        # The marker comes first, so that no running turn adds a name after they are listed.
        yield from self._erase(address, [], address.profile, address.forgotten)
        if address.member:
            return  # shared conversations stay
        for names in _batches((yield from self._names(address))):
            yield from self._erase(address, names, address.forgotten)

    def users(self, agent: str) -> Emitting[Address, None]:
        prefix = f"{KEY_PREFIX}{{{agent}:"
        scanned, deadline = None, inf
        # Again if slots have moved, perhaps to a node that was already scanned.
        while (layout := (yield from self.clients.layout())) != scanned:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"{self.label} keeps moving hash slots, so the list of users may be "
                    "incomplete. Try again when the resharding has finished."
                )
            for node in layout.nodes:
                cursor = None
                while cursor != 0:
                    cursor, keys = yield from self.clients.scan(node, cursor or 0, prefix)
                    names = (
                        key.decode(errors="replace") for key in filter(_HOLDS_DATA.match, keys)
                    )
                    yield from {Address.of_key(name.removeprefix(KEY_PREFIX)) for name in names}
            scanned, deadline = layout, min(deadline, time.monotonic() + RETRY_SECONDS)

    def disconnect(self) -> None:
        self.clients.disconnect()

    def _names(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        listed = yield from self.clients.run(scripts.NAMES, keys_of(address.directory), limit - 1)
        # The default conversation may be unlisted: LangChain's own class keeps no index.
        return list(dict.fromkeys([*(name.decode() for name in listed), ""]))[:limit]

    def _live(self, address: Address, names: list[str]) -> Flow[list[str]]:
        """Return the conversations that exist, and remove the others from the index."""
        live: list[bytes] = []
        for batch in _batches(names):
            live += yield from self.clients.run(scripts.LIVE, self._keys(address, batch), *batch)
        return [name.decode() for name in live]

    def _erase(self, address: Address, names: list[str], *more: str) -> Flow[Any]:
        keys = self._keys(address, names) + keys_of(fence_of(address), *more)
        return self.clients.run(scripts.ERASE, keys, *names, new_id())

    def _keys(self, address: Address, names: list[str]) -> list[str]:
        lists = (RedisList(self.clients, address.at(name)) for name in names)
        return [*indexes_of(address), *(key for each in lists for key in each.key_list())]


def _batches(names: list[str]) -> list[list[str]]:
    return [names[at : at + _BATCH] for at in range(0, len(names), _BATCH)]
