"""HTTP connections that stay with the process and event loop that opened them.

A stock client holds one pool for life. On a second event loop it fails with "Event loop is
closed", after the request was sent. After a fork, parent and child write to one socket and can
read each other's replies.
"""

import importlib
import os
import socket
import ssl
import weakref
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any
from urllib.request import getproxies

from coldagent.runtime import PerLoop, PerProcess

# As the OpenAI and Anthropic clients do: a silent wait for a long reply must survive a NAT.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]
_FOR_POOL = "verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "socket_options"


class Transport:
    """A sync and async httpx transport. Models share it, so closing one's client leaves it open."""

    def __init__(self, httpx: Any, connect: float | None, arguments: dict[str, Any]) -> None:
        self._connect = connect
        limits = httpx.Limits(max_connections=1000, max_keepalive_connections=100)
        arguments = {"limits": limits, **arguments}
        socket_options = arguments.pop("socket_options", _KEEP_ALIVE)
        # Only a whole client knows httpx's rules for HTTPS_PROXY and NO_PROXY.
        self._by_client = arguments.get("trust_env", True) and bool(getproxies().keys() - {"no"})
        if self._by_client:
            pool, async_pool = httpx.Client, httpx.AsyncClient
        else:
            pool, async_pool = httpx.HTTPTransport, httpx.AsyncHTTPTransport
            arguments["socket_options"] = socket_options
        self._pools = PerProcess(lambda: pool(**arguments))
        self._async_pools = PerProcess(
            lambda: PerLoop(lambda: async_pool(**arguments), lambda opened: opened.aclose())
        )
        weakref.finalize(self, _close, self._pools)

    def handle_request(self, request: Any) -> Any:
        self._limit_connecting(request)
        pool = self._pools.get()
        return pool.send(request, stream=True) if self._by_client else pool.handle_request(request)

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


def _close(pools: PerProcess[Any]) -> None:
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
def _shared(library: str, connect: float | None, proxy: object, *apart: object) -> Transport:
    """So that a model built per request finds an open connection. `apart` only keys the cache."""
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
def _ssl_context(library: str, *apart: object) -> ssl.SSLContext:
    context: ssl.SSLContext = importlib.import_module(library).create_ssl_context()
    return context
