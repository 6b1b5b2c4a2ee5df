"""One conversation's list in Redis. Only this module imports langchain-community."""

import time
from math import ceil, inf
from typing import Any

from coldagent.flow import Flow
from coldagent.runtime import without_community_warning
from coldagent.stores.contract import Address, Page, Write
from coldagent.stores.redis import scripts
from coldagent.stores.redis.clients import Clients

with without_community_warning():
    from langchain_community.chat_message_histories.redis import RedisChatMessageHistory

KEY_PREFIX = "coldagent:"


def keys_of(*names: str) -> list[str]:
    return [KEY_PREFIX + name for name in names]


def indexes_of(address: Address) -> list[str]:
    return [KEY_PREFIX + address.directory, KEY_PREFIX + address.key("expiries")]


def fence_of(address: Address) -> str:
    """A key that never exists, so Cluster holds a script back while its slot is being moved.

    If all of a script's keys exist, Cluster runs it during the move, and then aborts it halfway
    when it touches a key that it has just emptied.
    """
    return address.key("fence")


class RedisList(RedisChatMessageHistory):
    """This LangChain Redis history can also read from a position and write atomically.

    LangChain's own class, given this `session_id` and `key_prefix`, reads the same messages.
    """

    def __init__(self, clients: Clients, address: Address) -> None:
        # The parent's constructor is skipped, because it opens a connection each time.
        self._clients, self._address = clients, address
        self.session_id, self.key_prefix, self.ttl = address.chat, KEY_PREFIX, None

    @property
    def redis_client(self) -> Any:  # type: ignore[override]
        return self._clients.sync()

    def key_list(self) -> list[str]:
        address = self._address
        first = address.key("first", address.conversation)
        return [self.key, KEY_PREFIX + address.note, KEY_PREFIX + first]

    def read(self, limit: int, since: int, before: int) -> Flow[Page]:
        keys = self.key_list() + keys_of(self._address.profile, *self._address.markers)
        first, start, anchor, records, note, profile, markers = yield from self._clients.run(
            scripts.READ, keys, f"{limit} {since} {before}"
        )
        return Page(first, start, anchor, records[::-1], note, profile, tuple(markers.split(b" ")))

    def write(self, write: Write) -> Flow[list[bytes] | None]:
        """None if it is rejected; otherwise other conversations that may have expired."""
        address, seen = self._address, write.seen
        ttl: int | str = ""  # leaves the expiry as it is
        if write.ttl is not None:
            ttl = -1 if write.ttl == inf else ceil(write.ttl * 1000)
        # The numbers are joined into one argument, because redis-py is slow to encode many.
        numbers = f"{seen.end} {'' if write.at is None else write.at} {write.keep_from} {ttl}"
        edits = [part for edit in write.edits.items() for part in edit]
        numbers += f" {time.time_ns() // 1_000_000} {len(edits)}"
        state = seen.newest + seen.note + b" ".join(seen.markers)
        markers = address.markers
        if all(seen.markers):  # otherwise a missing marker is as good as the fence
            markers, state = [*markers, fence_of(address)], state + b" "
        others = yield from self._clients.run(
            scripts.WRITE,
            self.key_list() + indexes_of(address) + keys_of(*markers),
            b"\n".join([numbers.encode(), write.own, state]),
            address.conversation,
            b"=" if write.note is None else write.note,
            *edits,
            *write.records,
        )
        return None if others == 0 else others
