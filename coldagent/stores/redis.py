"""Redis and Valkey: standalone, behind Sentinel, or as a Cluster."""

from contextlib import suppress
from typing import Any

from coldagent.errors import StoreError
from coldagent.flow import Flow
from coldagent.stores import redis_scripts as scripts
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, Address, Page, Store, Write
from coldagent.stores.redis_clients import Clients
from coldagent.stores.redis_list import RedisList, keys_of

_BATCH = 500


class RedisStore(Store):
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
            if len(live := (yield from self._live(address, names))) >= limit or len(names) < asked:
                return live[:limit]
            asked = min(4 * asked, EVERYTHING)

    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        return bool(
            (yield from self.clients.run(scripts.SWAP, keys_of(address.profile), seen, new))
        )

    def clear(self, address: Address) -> Flow[None]:
        yield from self._erase(address, [address.conversation], address.cleared)

    def forget(self, address: Address) -> Flow[None]:
        # The marker comes first, so that no running turn adds a name after they are listed.
        yield from self._erase(address, [], address.profile, address.forgotten)
        for names in _batches([] if address.member else (yield from self._names(address))):
            yield from self._erase(address, names, address.forgotten)

    def disconnect(self) -> None:
        self.clients.disconnect()

    def _names(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        listed = yield from self.clients.run(scripts.NAMES, keys_of(address.directory), limit - 1)
        # The default conversation may be unlisted: LangChain's own class keeps no index.
        return list(dict.fromkeys([*(name.decode() for name in listed), ""]))[:limit]

    def _live(self, address: Address, names: list[str]) -> Flow[list[str]]:
        """Those that exist. The others leave the index."""
        live: list[bytes] = []
        for batch in _batches(names):
            live += yield from self.clients.run(scripts.LIVE, self._keys(address, batch), *batch)
        return [name.decode() for name in live]

    def _erase(self, address: Address, names: list[str], *more: str) -> Flow[Any]:
        keys = self._keys(address, names) + keys_of(*more)
        return self.clients.run(scripts.ERASE, keys, *names, new_id())

    def _keys(self, address: Address, names: list[str]) -> list[str]:
        lists = (RedisList(self.clients, address.at(name)) for name in names)
        return [*keys_of(address.directory), *(key for each in lists for key in each.key_list())]


def _batches(names: list[str]) -> list[list[str]]:
    return [names[at : at + _BATCH] for at in range(0, len(names), _BATCH)]
