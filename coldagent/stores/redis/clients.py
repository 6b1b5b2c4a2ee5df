"""Connecting to Redis: from a URL, with a pool per process and event loop, or an app's client."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from inspect import isawaitable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
import redis.asyncio
from redis.backoff import ExponentialWithJitterBackoff
from redis.client import NEVER_DECODE
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url

from coldagent.config.keys import suggest, without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, either
from coldagent.runtime import PerLoop, PerProcess
from coldagent.stores.contract import RETRY_SECONDS, TIMEOUT_SECONDS
from coldagent.stores.redis.scripts import Script

RETRIES = 2
MAX_ASYNC_COMMANDS = 32
"""Commands in flight per event loop. The rest queue, so a burst opens no more connections."""
_SCAN_KEYS = 1000
_WILDCARD = re.compile(r"[][*?\\]")
_TICKS = 10
_AS_BYTES: dict[str, Any] = {NEVER_DECODE: True}  # even from an app's decoding client
_NO_CLUSTER = redis.exceptions.RedisClusterException
_FAILURES = (redis.RedisError, _NO_CLUSTER, OSError)
_SENTINEL_PORT = 26379
_UNBOUNDED = 2**31
_OPTIONS = {
    *URL_QUERY_ARGUMENT_PARSERS,
    *("client_name", "username", "password", "sentinel_username", "sentinel_password"),
    *("ssl_ca_certs", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"),
    *("host", "port", "ssl_password"),
}


class ClusterLayout(NamedTuple):
    """A layout lists a Cluster's masters and their slots; outside Cluster, the node is None."""

    nodes: tuple[str | None, ...] = (None,)
    slots: object = None


class Clients(ABC):
    """This base class sends commands to Redis, sync or async, and retries them."""

    label: str

    @abstractmethod
    def sync(self) -> Any: ...

    @abstractmethod
    async def ause(self, action: Callable[..., Any], *arguments: object) -> Any: ...

    def use(self, action: Callable[..., Any], *arguments: object) -> Any:
        """Call `action` with the client. For an async client it gives an awaitable."""
        return action(self.sync(), *arguments)

    def disconnect(self) -> None:  # noqa: B027
        pass

    def run(self, script: Script, keys: list[str], *arguments: object) -> Flow[Any]:
        rest = (len(keys), *keys, *arguments)
        try:
            return (yield from self._do(_send, "EVALSHA", script.sha, *rest))
        except redis.exceptions.NoScriptError:
            return (yield from self._do(_send, "EVAL", script.source, *rest))

    def command(self, *command: object) -> Flow[Any]:
        return self._do(_send, *command)

    def layout(self) -> Flow[ClusterLayout]:
        """Waits while a slot is half moved, when its keys may be on a node that is not listed."""
        if not (nodes := (yield from self._do(_nodes_manager))):
            return ClusterLayout()
        began = time.monotonic()
        while True:
            yield from self._do(lambda client: nodes.initialize())
            masters = sorted({owners[0].name for owners in nodes.slots_cache.values() if owners})
            reports = []
            for master in masters:
                # Only a node's own line tells which slots it is giving away.
                known = yield from self._do(_cluster_nodes, master)
                reports += [each for each in known.values() if "myself" in each["flags"]]
            if not any(report["migrations"] for report in reports):
                return ClusterLayout(tuple(masters), [report["slots"] for report in reports])
            yield from self._wait_for_slot(began)

    def scan(self, node: str | None, cursor: int, prefix: str) -> Flow[tuple[int, list[bytes]]]:
        """The next cursor, which is 0 at the end, and a batch of the keys with this prefix."""
        pattern = _WILDCARD.sub(r"\\\g<0>", prefix) + "*"

        def step(client: Any) -> Any:
            where = {"target_nodes": client.get_node(node_name=node)} if node else {}
            return client.scan(cursor, pattern, _SCAN_KEYS, **where, **_AS_BYTES)

        after, keys = yield from self._do(step)
        return after[node] if node else after, keys

    def _do(self, action: Callable[..., Any], *arguments: object) -> Flow[Any]:
        began, reconnects = time.monotonic(), 0
        while True:
            try:
                if reconnects:
                    yield from either(self.use, self.ause, _close_idle)
                return (yield from either(self.use, self.ause, action, *arguments))
            except redis.exceptions.NoScriptError:
                raise
            except AttributeError as error:
                # redis-py raises this when redirected to a new node that has no slot yet.
                if error.obj is not None or not (yield from self._do(_nodes_manager)):
                    raise
            except _FAILURES as error:
                # The cause is left out: redis-py's errors can quote a command, and so a message.
                problem = str(error).partition(" script:")[0].partition(", with args")[0][:200]
                is_replica = isinstance(error, redis.ReadOnlyError) or "-READONLY" in problem
                if is_replica and reconnects < RETRIES:
                    reconnects += 1
                    continue  # after a failover, the host name leads to the new master
                if problem != "TTL exhausted.":  # redis-py waits under a second for a slot
                    raise StoreError(
                        f"{self.label} failed with {type(error).__name__}: {problem.rstrip('.')}. "
                        "Check that it is running, writable and reachable with these credentials."
                    ) from None
            yield from self._wait_for_slot(began)

    def _wait_for_slot(self, began: float) -> Flow[None]:
        if time.monotonic() - began > RETRY_SECONDS:
            raise StoreError(
                f"{self.label} has been moving a hash slot for {RETRY_SECONDS} seconds. "
                "If the resharding has stopped, run redis-cli --cluster fix."
            )
        yield from either(time.sleep, asyncio.sleep, 0.05)


def _cluster_nodes(client: Any, node: str) -> Any:
    return client.execute_command("CLUSTER NODES", target_nodes=client.get_node(node_name=node))


def _send(client: Any, *command: object) -> Any:
    return client.execute_command(*command, **_AS_BYTES)


def _nodes_manager(client: Any) -> Any:
    return getattr(client, "nodes_manager", None)


def _close_idle(client: Any) -> Any:
    pool = getattr(client, "connection_pool", None)
    return pool and pool.disconnect(inuse_connections=False)


async def _result(value: Any) -> Any:
    return await value if isawaitable(value) else value


class _Queue:
    """This queue limits the commands in flight on one event loop's client.

    A command may wait in it for as long as the server keeps answering others.
    """

    def __init__(self, client: Any, seconds: float) -> None:
        self.client, self._seconds = client, seconds
        self._slots = asyncio.Semaphore(MAX_ASYNC_COMMANDS)
        self._failure, self._answered = redis.RedisError(), 0.0

    async def use(self, action: Callable[..., Any], *arguments: object) -> Any:
        failure, loop = self._failure, asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick(left: int) -> None:
            # In steps, so that time in which the loop was busy is not held against the server.
            nonlocal timer
            if left:
                timer = loop.call_later(self._seconds / _TICKS, tick, left - 1)
            else:
                deadline.reschedule(0)

        async with self._slots:
            if failure is not self._failure:
                raise self._failure.with_traceback(None)
            began = loop.time()
            timer = loop.call_later(self._seconds / _TICKS, tick, _TICKS - 1)
            try:
                async with asyncio.timeout(None) as deadline:
                    result = await _result(action(self.client, *arguments))
            except (TimeoutError, redis.TimeoutError, redis.ConnectionError, _NO_CLUSTER) as error:
                late = redis.TimeoutError("Timeout waiting for a reply")
                if loop.time() - max(began, self._answered) >= self._seconds / 4:
                    self._failure = late  # the server is silent, so those who wait give up too
                raise late if isinstance(error, TimeoutError) else error from None
            finally:
                timer.cancel()
            self._answered = loop.time()
            return result


class AppClient(Clients):
    """This class wraps an app's own client, whose timeouts and closing are left to the app."""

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

    async def ause(self, action: Callable[..., Any], *arguments: object) -> Any:
        if self._is_async:
            return await _result(action(self._client, *arguments))
        return await asyncio.to_thread(self.use, action, *arguments)


class UrlClients(Clients):
    """This class makes clients from a URL: one per process, and one per event loop."""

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
            # Once for connecting, and once for the command.
            lambda: _Queue(self._connect(redis.asyncio), 2 * self._options["socket_timeout"]),
            lambda queue: _aclose(queue.client),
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
            options["socket_timeout"] = None  # it costs a task per command; `_Queue` has a deadline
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

    async def ause(self, action: Callable[..., Any], *arguments: object) -> Any:
        return await (await self._async.get()).use(action, *arguments)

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
