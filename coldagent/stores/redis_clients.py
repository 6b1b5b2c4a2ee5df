"""Connecting to Redis: from a URL, with a pool per process and event loop, or an app's client."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
from redis.backoff import ExponentialWithJitterBackoff
from redis.client import NEVER_DECODE
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url

from coldagent.config.keys import suggest
from coldagent.config.urls import without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, either
from coldagent.runtime import PerLoop, PerProcess
from coldagent.stores.contract import TIMEOUT_SECONDS
from coldagent.stores.redis_scripts import Script

RETRIES = 2
MAX_ASYNC_COMMANDS = 32
"""Commands in flight per event loop. The rest queue, so a burst opens no more connections."""
_AS_BYTES: dict[str, Any] = {NEVER_DECODE: True}  # even from an app's decoding client
_FAILURES = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)
_SENTINEL_PORT = 26379
_UNBOUNDED = 2**31
_OPTIONS = {
    *URL_QUERY_ARGUMENT_PARSERS,
    *("client_name", "username", "password", "sentinel_username", "sentinel_password"),
    *("ssl_ca_certs", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"),
    *("host", "port", "ssl_password"),
}


class Clients(ABC):
    label: str

    @abstractmethod
    def sync(self) -> Any: ...

    @abstractmethod
    async def asend(self, *command: object) -> Any: ...

    def send(self, *command: object) -> Any:
        return self.sync().execute_command(*command, **_AS_BYTES)

    def disconnect(self) -> None:  # noqa: B027
        pass

    def run(self, script: Script, keys: list[str], *arguments: object) -> Flow[Any]:
        rest = (len(keys), *keys, *arguments)
        try:
            try:
                return (yield from either(self.send, self.asend, "EVALSHA", script.sha, *rest))
            except redis.exceptions.NoScriptError:
                return (yield from either(self.send, self.asend, "EVAL", script.source, *rest))
        except _FAILURES as error:
            # The cause is left out: redis-py's errors can quote a command, and so a message.
            problem = str(error).partition(" script:")[0].partition(", with args")[0][:200]
            raise StoreError(
                f"{self.label} failed with {type(error).__name__}: {problem.rstrip('.')}. "
                "Check that it is running, writable and reachable with these credentials."
            ) from None


class AppClient(Clients):
    """A client that the app made, and whose timeouts, retries and closing stay the app's."""

    def __init__(self, client: Any) -> None:
        self.label = f"the {type(client).__name__} client"
        self._client = client
        self._is_async = isinstance(client, redis.asyncio.Redis | redis.asyncio.RedisCluster)

    def sync(self) -> Any:
        if self._is_async:
            raise StoreError(
                "An async Redis client serves only async calls, such as achat. "
                "Set persistent_store to a URL to use both kinds."
            )
        return self._client

    async def asend(self, *command: object) -> Any:
        if self._is_async:
            return await self._client.execute_command(*command, **_AS_BYTES)
        return await asyncio.to_thread(self.send, *command)


class UrlClients(Clients):
    def __init__(self, url: str) -> None:
        self.label = without_secrets(url)
        try:
            self._read(url)
        except ValueError:
            raise ConfigError(
                f"{self.label} has an invalid port, database number or option."
            ) from None
        self._sync = PerProcess(lambda: self._connect(redis))
        self._async = PerLoop(
            lambda: (self._connect(redis.asyncio), asyncio.Semaphore(MAX_ASYNC_COMMANDS)),
            lambda opened: _aclose(opened[0]),
        )

    def _read(self, url: str) -> None:
        parts = urlsplit(url)
        if (
            "#" in url
            or "@" in parts.path
            or any("@" in o.partition("=")[0] for o in parts.query.split("&"))
        ):
            # The rest of the password would be read as the host.
            raise ConfigError(f"{self.label}: percent-encode any #, / or ? in its password.")
        scheme, _, self._topology = parts.scheme.partition("+")
        login, at, hosts = parts.netloc.rpartition("@")
        default_port = _SENTINEL_PORT if self._topology == "sentinel" else 6379
        nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
        self._nodes = [(node.hostname or "localhost", node.port or default_port) for node in nodes]
        database = parts.path.strip("/")
        if self._topology == "sentinel":
            self._service, _, database = database.partition("/")
            if not self._service:
                raise ConfigError(f"{self.label} needs the master's name: .../mymaster")
        elif len(nodes) > 1 and not self._topology:
            raise ConfigError(f"{self.label} lists several hosts, so it needs redis+cluster://")
        given = parse_url(f"redis://{login}{at}?{parts.query}")  # type: ignore[no-untyped-call]
        if unknown := min(given.keys() - _OPTIONS, default=None):
            raise ConfigError(f"{self.label} has an unknown option. {suggest(unknown, _OPTIONS)}")
        self._options: dict[str, Any] = {
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "max_connections": _UNBOUNDED,  # at most one per thread; redis-py fails past its 100
            **({"db": int(database)} if database.strip("0") else {}),
            **({"ssl": True} if scheme == "rediss" else {}),
            **given,
        }

    def _connect(self, api: Any) -> Any:
        # Repeating a script is safe. A timeout is not retried, so that it bounds the wait.
        backoff = ExponentialWithJitterBackoff(base=0.02, cap=0.2)
        retry = api.retry.Retry(backoff, RETRIES, supported_errors=(redis.ConnectionError,))
        options = {**self._options, "retry": retry}
        if self._topology == "cluster":
            nodes = [api.cluster.ClusterNode(*node) for node in self._nodes]
            return api.RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
        if api is redis.asyncio:
            options["socket_timeout"] = None  # it costs a task per command; `asend` has a deadline
        if self._topology == "sentinel":
            login = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
            shared = {k: v for k, v in self._options.items() if k.startswith(("socket_", "ssl"))}
            watching = {**shared, **login, "retry": api.retry.Retry(backoff, 0)}
            sentinel = api.Sentinel(self._nodes, sentinel_kwargs=watching, **options)
            return sentinel.master_for(self._service)
        host, port = self._nodes[0]
        return api.Redis(**{"host": host, "port": port, **options})

    def sync(self) -> Any:
        return self._sync.get()

    async def asend(self, *command: object) -> Any:
        client, slots = await self._async.get()
        try:
            # Once for waiting in the queue, and once for the command.
            async with asyncio.timeout(2 * self._options["socket_timeout"]), slots:
                return await client.execute_command(*command, **_AS_BYTES)
        except TimeoutError:
            raise redis.TimeoutError("Timeout waiting for a reply") from None

    def disconnect(self) -> None:
        if client := self._sync.pop():
            for each in _with_sentinels(client):
                each.close()


def _with_sentinels(client: Any) -> list[Any]:
    manager = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
    return [client, *(manager.sentinels if manager else ())]


async def _aclose(client: Any) -> None:
    for each in _with_sentinels(client):
        await each.aclose()
