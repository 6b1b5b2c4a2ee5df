"""One MCP server's connection. Everything here runs on its client's event loop."""

import asyncio
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from fastmcp import Client
from fastmcp.client.transports import ClientTransport, StdioTransport, StreamableHttpTransport
from langchain_core.tools import StructuredTool, ToolException
from mcp import MCPError
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from coldagent.config.sections import MCPKeys, TransportKeys
from coldagent.config.urls import without_secrets
from coldagent.errors import ToolError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`langchain.mcp` is in beta")
    from langchain.mcp import as_langchain_tool


class Server:
    def __init__(self, name: str, transport: TransportKeys, keys: MCPKeys, folder: Path) -> None:
        # Other arguments may be secrets.
        scripts = [word for word in transport.args[:1] if word.endswith((".py", ".js"))]
        self._label = name or " ".join(
            [transport.command or without_secrets(transport.url or ""), *scripts]
        )
        self._transport = transport
        self._keys = keys
        self._folder = folder.resolve()
        self._lock = asyncio.Lock()
        self._client: Client[Any] | None = None
        self._tools: dict[str, Any] = {}

    async def list_tools(self) -> list[StructuredTool]:
        await self._connect()
        return cast("list[StructuredTool]", list(self._tools.values()))

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        client = await self._connect()
        if name not in self._tools:
            raise ToolError(f"The MCP server no longer has the tool '{name}'.")
        try:
            return await self._tools[name].coroutine(**arguments)
        except Exception as error:
            if _connection_is_suspect(error):
                await self.disconnect(only=client)
            raise

    async def disconnect(self, only: Client[Any] | None = None) -> None:
        async with self._lock:
            if self._client and only in (None, self._client):
                client, self._client = self._client, None
                await _close(client)

    async def _connect(self) -> Client[Any]:
        async with self._lock:
            if self._client and not self._client.is_connected():
                client, self._client = self._client, None
                await _close(client)
            if not self._client:
                self._client = await self._open()
            return self._client

    async def _open(self) -> Client[Any]:
        seconds = self._keys.initialization_timeout
        client = Client(self._new_transport(), timeout=self._keys.request_timeout)
        try:
            async with asyncio.timeout(seconds):
                await client.__aenter__()  # type: ignore[no-untyped-call]
                listed = await client.list_tools()
            self._tools = {tool.name: await as_langchain_tool(tool, client) for tool in listed}
        except BaseException as error:
            await _close(client)
            if not isinstance(error, Exception):
                raise
            problem = type(error.__cause__ or error).__name__
            if isinstance(error, TimeoutError):
                problem = f"no answer within initialization_timeout, {seconds:g} s"
            raise ToolError(
                f"The MCP server {self._label} could not be reached ({problem}). "
                "Check its command or URL."
            ) from None
        return client

    def _new_transport(self) -> ClientTransport:
        keys = self._transport
        if keys.url:
            return StreamableHttpTransport(keys.url, keys.headers)
        folder = str(self._folder / (keys.cwd or ""))
        # In a notebook, sys.stderr is not something that a child process can inherit.
        log = sys.__stderr__ or Path(os.devnull)
        return StdioTransport(keys.command or "", keys.args, keys.env, folder, log_file=log)


def _connection_is_suspect(error: Exception) -> bool:
    """False when the server answered, even if with an error."""
    cause = error.__cause__ if isinstance(error, ToolException) else error
    if isinstance(cause, MCPError):
        return cause.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT) or "ession" in str(cause)
    return cause is not None and not isinstance(cause, NotImplementedError)


async def _close(client: Client[Any]) -> None:
    with suppress(Exception):  # closing re-raises whatever broke the session
        await client.close()  # type: ignore[no-untyped-call]
    with suppress(Exception):
        await client.transport.close()
