"""Redis and Valkey: standalone, behind Sentinel, or as a Cluster."""

from math import ceil
from typing import Any

from redis import exceptions
from redis.client import NEVER_DECODE

from coldagent.errors import StoreError
from coldagent.flow import Flow, either
from coldagent.stores import redis_scripts as scripts
from coldagent.stores.contract import Address, Append, Snapshot, Store
from coldagent.stores.redis_clients import Clients

KEY_PREFIX = "coldagent:"
_AS_BYTES: dict[str, Any] = {NEVER_DECODE: True}  # even from an app's decoding client
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)


class RedisStore(Store):
    is_redis = True

    def __init__(self, clients: Clients) -> None:
        self.clients = clients
        self.label = clients.label

    def load(self, address: Address, limit: int) -> Flow[Snapshot]:
        records, length, summary, profile = yield from self._run(
            scripts.LOAD, address, limit, address.member
        )
        return Snapshot(records[::-1], length, summary or None, profile or None)

    def append(self, address: Address, write: Append) -> Flow[None]:
        numbers = b"%d %d %d" % (write.keep, write.protect, ceil((write.ttl or 0) * 1000))
        summaries = write.summary or b"", write.summary_seen or b""
        yield from self._run(
            scripts.APPEND, address, numbers, write.seen, *summaries, *write.records
        )

    def pop(self, address: Address, newest: bytes, count: int, drop_summary: bool) -> Flow[bool]:
        return bool((yield from self._run(scripts.POP, address, newest, count, int(drop_summary))))

    def clear(self, address: Address) -> Flow[None]:
        yield from self._run(scripts.CLEAR, address)

    def conversations(self, address: Address) -> Flow[list[str]]:
        return [name.decode() for name in (yield from self._run(scripts.CONVERSATIONS, address))]

    def swap_profile(self, address: Address, seen: bytes | None, new: bytes | None) -> Flow[bool]:
        arguments = address.member, seen or b"", new or b""
        return bool((yield from self._run(scripts.SWAP_PROFILE, address, *arguments)))

    def forget(self, address: Address) -> Flow[None]:
        yield from self._run(scripts.FORGET, address, address.member)

    def disconnect(self) -> None:
        self.clients.disconnect()

    def _run(self, script: scripts.Script, address: Address, *arguments: object) -> Flow[Any]:
        rest = (1, KEY_PREFIX + address.chat, *arguments)
        try:
            try:
                return (yield from either(self._send, self._asend, "EVALSHA", script.sha, *rest))
            except exceptions.NoScriptError:
                return (yield from either(self._send, self._asend, "EVAL", script.source, *rest))
        except _FAILURES as error:
            # The cause is left out: redis-py's errors can quote a command, and so a message.
            problem = str(error).partition(" script:")[0].partition(", with args")[0][:200]
            raise StoreError(
                f"{self.label} failed with {type(error).__name__}: {problem.rstrip('.')}. "
                "Check that it is running, writable and reachable with these credentials."
            ) from None

    def _send(self, *command: object) -> Any:
        return self.clients.sync().execute_command(*command, **_AS_BYTES)

    async def _asend(self, *command: object) -> Any:
        return await self.clients.asend(*command, **_AS_BYTES)
