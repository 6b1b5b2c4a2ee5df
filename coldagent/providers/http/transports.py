"""What Ollama's and Mistral's clients have no argument for, added around our transport."""

import asyncio
import json
import random
import time
from itertools import count
from typing import Any

import httpx

_LONGEST_WAIT = 60


class Untruncated(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """This transport makes Ollama refuse a prompt longer than `num_ctx` instead of cutting it."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def handle_request(self, request: httpx.Request) -> Any:
        return self._inner.handle_request(_untruncated(request))

    async def handle_async_request(self, request: httpx.Request) -> Any:
        return await self._inner.handle_async_request(_untruncated(request))


def _untruncated(request: httpx.Request) -> httpx.Request:
    if request.method != "POST" or not request.url.path.endswith("/api/chat"):
        return request
    headers = request.headers.copy()
    headers.pop("content-length", None)
    body = {"truncate": False, **json.loads(request.read())}
    return httpx.Request(
        "POST", request.url, headers=headers, json=body, extensions=request.extensions
    )


class Retrying(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """This transport repeats a request that a busy or failing server turned down."""

    def __init__(self, inner: Any, attempts: int) -> None:
        self._inner, self._attempts = inner, attempts

    def handle_request(self, request: httpx.Request) -> Any:
        for attempt in count(1):
            response = self._inner.handle_request(request)
            if (seconds := self._wait(response, attempt)) is None:
                break
            response.close()
            time.sleep(seconds)
        return response

    async def handle_async_request(self, request: httpx.Request) -> Any:
        for attempt in count(1):
            response = await self._inner.handle_async_request(request)
            if (seconds := self._wait(response, attempt)) is None:
                break
            await response.aclose()
            await asyncio.sleep(seconds)
        return response

    def _wait(self, response: httpx.Response, attempt: int) -> float | None:
        """Seconds until the next attempt, or None if this response stands."""
        status = response.status_code
        if attempt >= self._attempts or not (status in (408, 429) or status >= 500):
            return None
        if (asked := response.headers.get("retry-after", "")).isdecimal():
            return min(int(asked), _LONGEST_WAIT)
        return 2.0 ** min(attempt - 2, 3) * random.uniform(0.75, 1)
