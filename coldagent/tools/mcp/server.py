"""One MCP server's connection. Everything here runs on its client's event loop."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from fastmcp import Client
from fastmcp.mcp_config import RemoteMCPServer
from langchain_core.tools import ToolException
from mcp import MCPError, SessionNotFoundError, types
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared._httpx_utils import create_mcp_http_client

from coldagent.config.keys import without_secrets
from coldagent.config.sections import MCPKeys
from coldagent.errors import ToolError
from coldagent.tools.mcp.config import ServerConfig
from coldagent.tools.mcp.forms import content_of


class Server:
    """A server lists and calls one MCP server's tools, and reconnects when it has to."""

    def __init__(self, config: ServerConfig, keys: MCPKeys) -> None:
        self._config, self._keys = config, keys
        self._label = config.name or _label(config)
        self._lock = asyncio.Lock()
        self._current: _Connection | None = None
        self._open: set[_Connection] = set()
        self._tools: list[types.Tool] | None = None

    async def list_tools(self) -> list[types.Tool]:
        if self._tools is None:
            await self._ready()
        elif self._current and self._current.is_stale:
            with suppress(ToolError):  # a server that is down must not fail the whole turn
                await self._ready()
        return self._tools or []

    async def call(self, name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            try:
                result = await self._call(name, arguments)
            except _SessionExpiredError:  # the server did not run it
                result = await self._call(name, arguments)
        except _SessionExpiredError:
            raise ToolError(f"The MCP server {self._label} keeps ending its session.") from None
        content = content_of(result)
        if result.is_error:
            text = "\n".join(block["text"] for block in content if "text" in block)
            raise ToolException(text or f"The MCP tool '{name}' reported an error.")
        return content or [{"type": "text", "text": ""}]

    async def disconnect(self) -> None:
        self._current = None
        while self._open:
            await self._open.pop().close()

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        connection = await self._ready()
        if not any(tool.name == name for tool in self._tools or ()):
            raise ToolError(f"The MCP server no longer has the tool '{name}'.")
        connection.running_calls += 1
        try:
            return await connection.client.call_tool_mcp(name, arguments)
        except Exception as error:
            # Other calls share the connection, so it is replaced only if listing tools fails too.
            connection.is_stale = True
            if isinstance(error, SessionNotFoundError) or connection.lost_session(error):
                raise _SessionExpiredError from None
            problem = connection.denial or _problem(error)
            raise ToolException(f"The MCP tool '{name}' {problem}") from None
        finally:
            connection.running_calls -= 1
            await self._close_retired()

    async def _ready(self) -> "_Connection":
        """The current connection, or a new one if that no longer answers."""
        seconds = self._keys.initialization_timeout
        async with self._lock:
            old = self._current
            if old and (old.is_stale or not old.client.is_connected()):
                try:
                    await self._refresh_tools(old, seconds)
                except Exception:
                    self._current = None
                    await self._close_retired()
            if not self._current:
                self._current = await self._connect(seconds)
                self._open.add(self._current)
            return self._current

    async def _connect(self, seconds: float) -> "_Connection":
        connection = _Connection(self._config, self._keys.request_timeout)
        try:
            async with asyncio.timeout(seconds):
                await connection.client.__aenter__()  # type: ignore[no-untyped-call]
                await self._refresh_tools(connection, None)
        except BaseException as error:
            await connection.close()
            if not isinstance(error, Exception):
                raise
            cause = type(error.__cause__ or error).__name__
            if isinstance(error, TimeoutError):
                cause = f"no answer within initialization_timeout, {seconds:g} s"
            problem = (
                connection.denial or f"could not be reached ({cause}). Check its command or URL."
            )
            raise ToolError(f"The MCP server {self._label} {problem}") from None
        return connection

    async def _refresh_tools(self, connection: "_Connection", seconds: float | None) -> None:
        async with asyncio.timeout(seconds):
            listed = await connection.list_tools()
        self._tools = [tool for tool in listed if self._config.offers(tool.name)]

    async def _close_retired(self) -> None:
        """Close the connections that were replaced and have no call still running."""
        idle = {each for each in self._open if each is not self._current and not each.running_calls}
        self._open -= idle
        for connection in idle:
            await connection.close()


class _SessionExpiredError(Exception):
    """The server no longer knows the session, so it did not run the call."""


class _Connection:
    """A connection is one session with a server, which concurrent calls share."""

    def __init__(self, config: ServerConfig, request_timeout: float) -> None:
        self.running_calls = 0
        self.is_stale = False
        """Whether to list the tools again, which also shows that the server is alive."""
        self._http_status = 200
        self._listener: asyncio.Task[None] | None = None
        transport: Any = config.transport.to_transport()
        if isinstance(config.transport, RemoteMCPServer):
            transport.httpx_client_factory = self._http_client
        else:  # in a notebook, sys.stderr is not something that a child process can inherit
            transport.log_file = sys.__stderr__ or Path(os.devnull)
        self.client: Client[Any] = Client(
            transport, timeout=request_timeout, message_handler=self._on_message
        )

    @property
    def denial(self) -> str | None:
        """The error text if the server has denied access."""
        if self._http_status not in (401, 403):
            return None
        return f"refused access (HTTP {self._http_status}). Check the credentials in its headers."

    def lost_session(self, error: Exception) -> bool:
        """Many servers answer 400 for a session that they do not know, where the spec says 404."""
        return self._http_status == 400 and "session" in str(error).lower()

    async def list_tools(self) -> list[types.Tool]:
        self.is_stale = False
        capabilities = self.client.server_capabilities
        if capabilities and not capabilities.tools:  # it has only prompts or resources
            return []
        is_listening = self._listener is not None and not self._listener.done()
        if (
            capabilities
            and capabilities.tools
            and capabilities.tools.list_changed
            and not is_listening
        ):
            listening = asyncio.Event()
            self._listener = asyncio.create_task(self._listen(listening))
            with suppress(TimeoutError):  # a proxy may hold the stream back
                await asyncio.wait_for(listening.wait(), 1)
        return await self.client.list_tools(cache_mode="refresh")

    async def close(self) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        with suppress(Exception):  # closing re-raises whatever broke the session
            await self.client.close()  # type: ignore[no-untyped-call]
        with suppress(Exception):
            await self.client.transport.close()

    async def _listen(self, listening: asyncio.Event) -> None:
        """Subscribe to changes of the tools. Older servers send them to `_on_message` unasked."""
        try:
            async with self.client.listen(tools_list_changed=True) as changes:
                listening.set()
                async for _ in changes:
                    self.is_stale = True
        except ListenNotSupportedError:
            return
        except Exception:
            pass
        finally:
            listening.set()
        self.is_stale = True  # the subscription has ended, so a change could be missed

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification | Exception):
            self.is_stale = True

    def _http_client(
        self, headers: Any = None, timeout: Any = None, auth: Any = None, **_: Any
    ) -> httpx2.AsyncClient:
        """An HTTP client that records the status, which the MCP library's errors leave out."""

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST" or response.status_code == 401:
                self._http_status = response.status_code

        client = create_mcp_http_client(headers, timeout, auth)
        client.event_hooks["response"].append(record_status)
        return client


def _label(config: ServerConfig) -> str:
    """How errors refer to a server that has no name."""
    if isinstance(transport := config.transport, RemoteMCPServer):
        return without_secrets(transport.url)
    # Other arguments may be secrets.
    scripts = [word for word in transport.args[:1] if word.endswith((".py", ".js"))]
    return " ".join([transport.command, *scripts])


def _problem(error: Exception) -> str:
    """Describe a failed call. Errors may hold secrets, so only one about arguments is quoted."""
    if not isinstance(error, MCPError) or error.code == types.CONNECTION_CLOSED:
        return f"failed with {type(error.__cause__ or error).__name__}. Its server may be down."
    if error.code == types.REQUEST_TIMEOUT:
        return "timed out. It may still be running, so another call could repeat its work."
    if error.code == types.INVALID_PARAMS:
        return f"refused the arguments: {error.message}"
    return f"failed with JSON-RPC error {error.code}."
