"""Keeping a provider client's connections to the process and event loop that opened them.

The providers' HTTP clients hold one pool for life. On a second event loop it fails with "Event
loop is closed", after the request was sent. After a fork, parent and child write to one socket
and can read each other's replies. Each pool is therefore swapped for one that makes a copy of it
per process or loop. httpx has no public way to do that to a client that LangChain made.
"""

import copy
import weakref
from functools import partial
from typing import Any, Self

from coldagent.providers.dialect import chat_models_in
from coldagent.runtime import PerLoop, PerProcess

_CLIENT_PATHS = (
    *("root_client._client", "root_async_client._client"),  # OpenAI and Azure
    *("_client._client", "_async_client._client"),  # Anthropic and Ollama
    *("client", "async_client"),  # Mistral
    *("client._api_client._httpx_client", "client._api_client._async_httpx_client"),  # Gemini
)


def isolate_connections(runnable: object) -> None:
    for model in chat_models_in(runnable):
        for path in _CLIENT_PATHS:
            client: Any = model
            for name in path.split("."):
                client = getattr(client, name, None)
            if not hasattr(client, "_mounts"):
                continue
            for transport in client._transport, *client._mounts.values():
                if hasattr(pool := getattr(transport, "_pool", None), "_connections"):
                    is_async = hasattr(pool, "handle_async_request")
                    transport._pool = _PoolPerLoop(pool) if is_async else _PoolPerProcess(pool)


def _empty_copy(pool: Any) -> Any:
    fresh = copy.copy(pool)
    fresh._connections, fresh._requests = [], []
    fresh._optional_thread_lock = type(pool._optional_thread_lock)()
    return fresh


def _close(original: Any, copies: PerProcess[Any]) -> None:
    for pool in filter(None, (original, copies.pop())):
        pool.close()


class _PoolPerProcess:
    def __init__(self, pool: Any) -> None:
        self._pools = PerProcess(lambda: _empty_copy(pool))
        self.close = partial(_close, pool, self._pools)
        weakref.finalize(self, self.close)  # some clients never close their pool

    def handle_request(self, request: Any) -> Any:
        return self._pools.get().handle_request(request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _PoolPerLoop:
    def __init__(self, pool: Any) -> None:
        self._pools = PerLoop(lambda: _empty_copy(pool), lambda opened: opened.aclose())

    async def handle_async_request(self, request: Any) -> Any:
        return await (await self._pools.get()).handle_async_request(request)

    async def aclose(self) -> None:
        await self._pools.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
