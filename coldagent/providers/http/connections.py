"""HTTP connections that stay with the process and event loop that opened them.

A stock client holds one pool for life. On a second event loop it fails with "Event loop is
closed", after the request was sent. After a fork, parent and child write to one socket and can
read each other's replies.
"""

import importlib
import os
import socket
import ssl
import threading
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, TypeVar
from urllib.request import getproxies

from coldagent.runtime import PerLoop, PerProcess

T = TypeVar("T")

# As the OpenAI and Anthropic clients do: a silent wait for a long reply must survive a NAT.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]
_MOST_IDLE = 100
_FOR_POOL = "verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "socket_options"


class HungUp(BaseException):
    """This ends a stopped request. It is no `Exception`, since clients would retry after one."""


class _Line:
    """A line is a pool lent to one stream at a time, so that stopping it closes no other's."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.sockets = pool, weakref.WeakSet[socket.socket]()


class Hangup:
    """A hangup lets another thread end sync requests, even before their headers arrive."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may stop a stream on its own thread
        self._is_hung_up = self._is_over = False
        self._borrowed: dict[Transport, _Line] = {}

    @property
    def has_sockets(self) -> bool:
        return any(line.sockets for line in self._borrowed.values())

    def watching(self, source: Generator[T]) -> Generator[T]:
        """Read `source`, and cover its requests through our transport. Use it in one context."""
        token = _hangup.set(self)
        try:
            yield from source
        finally:
            _hangup.reset(token)
            with self._lock:
                borrowed, self._borrowed, self._is_over = self._borrowed, {}, True
            for owner, line in borrowed.items():
                owner.take_back(line)

    def hang_up(self) -> None:
        with self._lock:
            self._is_hung_up = True
            for line in self._borrowed.values():
                for each in line.sockets:
                    with suppress(OSError):  # it is closed already
                        # Unlike `close`, this wakes a blocked read. TLS's own would drop its state.
                        socket.socket.shutdown(each, socket.SHUT_RDWR)

    def send(self, owner: "Transport", request: Any, send: Callable[[Any], Any]) -> Any:
        """Call `send` with a pool whose sockets `hang_up` can reach."""
        with self._lock:
            if self._is_hung_up:
                raise HungUp
            if not (line := self._borrowed.get(owner)):
                line = self._borrowed[owner] = owner.lend()
        theirs = request.extensions.get("trace")

        def trace(event: str, details: dict[str, Any]) -> None:
            if event.endswith(("connect_tcp.complete", "start_tls.complete")):
                with self._lock:
                    line.sockets.add(details["return_value"].get_extra_info("socket"))
                if self._is_hung_up:
                    self.hang_up()
            if theirs:
                theirs(event, details)

        request.extensions["trace"] = trace
        try:
            return send(line.pool)
        except Exception:
            if self._is_hung_up:
                raise HungUp from None
            raise

    @staticmethod
    def current() -> "Hangup | None":
        hangup = _hangup.get()
        return None if hangup is None or hangup._is_over else hangup


_hangup = ContextVar[Hangup | None]("hangup", default=None)


class Transport:
    """This httpx transport keeps a pool for each process and event loop.

    Models share it, so closing one model's client leaves it open.
    """

    def __init__(self, httpx: Any, connect: float | None, arguments: dict[str, Any]) -> None:
        self._connect = connect
        limits = httpx.Limits(max_connections=1000, max_keepalive_connections=_MOST_IDLE)
        arguments = {"limits": limits, **arguments}
        socket_options = arguments.pop("socket_options", _KEEP_ALIVE)
        # Only a whole client knows httpx's rules for HTTPS_PROXY and NO_PROXY.
        self._by_client = arguments.get("trust_env", True) and bool(getproxies().keys() - {"no"})
        if self._by_client:
            pool, async_pool = httpx.Client, httpx.AsyncClient
        else:
            pool, async_pool = httpx.HTTPTransport, httpx.AsyncHTTPTransport
            arguments["socket_options"] = socket_options
        self._new_pool: Callable[[], Any] = lambda: pool(**arguments)
        self._pools = PerProcess(self._new_pool)
        self._idle_lines = PerProcess(list[_Line])
        self._async_pools = PerProcess(
            lambda: PerLoop(lambda: async_pool(**arguments), lambda opened: opened.aclose())
        )
        weakref.finalize(self, _close, self._pools, self._idle_lines)

    def lend(self) -> _Line:
        try:
            return self._idle_lines.get().pop()
        except IndexError:
            return _Line(self._new_pool())

    def take_back(self, line: _Line) -> None:
        if len(idle := self._idle_lines.get()) < _MOST_IDLE:
            idle.append(line)
        else:
            line.pool.close()

    def handle_request(self, request: Any) -> Any:
        self._limit_connecting(request)

        def send(pool: Any) -> Any:
            if self._by_client:
                return pool.send(request, stream=True)
            return pool.handle_request(request)

        if hangup := Hangup.current():
            return hangup.send(self, request, send)
        return send(self._pools.get())

    async def handle_async_request(self, request: Any) -> Any:
        self._limit_connecting(request)
        pool = await self._async_pools.get().get()
        if self._by_client:
            return await pool.send(request, stream=True)
        return await pool.handle_async_request(request)

    def _limit_connecting(self, request: Any) -> None:
        """Some clients take only one number for all phases. Unequal ones were the app's choice."""
        timeout = request.extensions.get("timeout", {})
        if self._connect and (seconds := timeout.get("read")) and timeout["connect"] == seconds:
            request.extensions["timeout"] = {**timeout, "connect": min(seconds, self._connect)}


def _close(pools: PerProcess[Any], idle_lines: PerProcess[list[_Line]]) -> None:
    for line in idle_lines.pop() or ():
        line.pool.close()
    if pool := pools.pop():
        pool.close()


def transport(
    library: str, server: object, connect: float | None, client_arguments: Mapping[str, Any]
) -> Transport:
    """The transport for a client of `library` (httpx or httpx2) with these arguments."""
    given = {k: v for k, v in client_arguments.items() if k in _FOR_POOL and v is not None}
    if given.keys() - {"proxy"}:
        return _new(library, connect, given)
    environment = ssl_context(library), *getproxies().items()
    return _shared(library, connect, given.get("proxy"), str(server), environment)


@lru_cache
def _shared(library: str, connect: float | None, proxy: object, *cache_key: object) -> Transport:
    """Cached, so that a model built per request reuses connections."""
    return _new(library, connect, {"verify": ssl_context(library), "proxy": proxy})


def _new(library: str, connect: float | None, arguments: dict[str, Any]) -> Transport:
    return _transport_class(library)(importlib.import_module(library), connect, arguments)


@cache
def _transport_class(library: str) -> type[Transport]:
    # The SDKs tell the two libraries apart by a transport's base classes.
    httpx = importlib.import_module(library)
    return type("Transport", (Transport, httpx.BaseTransport, httpx.AsyncBaseTransport), {})


def ssl_context(library: str) -> ssl.SSLContext:
    """The library's default, made once: reading the certificates takes longer than many calls."""
    return _ssl_context(library, os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))


@cache
def _ssl_context(library: str, *cache_key: object) -> ssl.SSLContext:
    context: ssl.SSLContext = importlib.import_module(library).create_ssl_context()
    return context
