"""`MCPClient`: MCP servers' tools, over connections that last."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool

from coldagent.config.documents import read_document
from coldagent.config.keys import fold, suggest
from coldagent.config.sections import MCPKeys, TransportKeys
from coldagent.errors import ConfigError, ToolError
from coldagent.flow import Flow, async_form, either, sync_form
from coldagent.messages import text_of
from coldagent.runtime import LoopThread, PerProcess, require

if TYPE_CHECKING:
    from coldagent.tools.mcp_server import Server

T = TypeVar("T")


class MCPClient:
    """Connects on first use, and again after a server dies or hangs, or after `close`."""

    def __init__(
        self,
        config: Mapping[str, Any] | MCPKeys | None = None,
        *,
        folder: Path = Path(),
        **keys: Any,
    ) -> None:
        given = config if isinstance(config, MCPKeys) else MCPKeys.parse(config or {}, keys)
        transports = (
            {"": given.transport} if given.transport else _read_servers(folder / given.config_file)
        )
        server = require("coldagent.tools.mcp_server", "mcp").Server
        self._session = PerProcess(
            lambda: _Session([server(*each, given, folder) for each in transports.items()])
        )
        self._lock = PerProcess(threading.Lock)
        self._tools: dict[str, BaseTool] | None = None

    def _list_tools(self) -> Flow[list[BaseTool]]:
        """The servers' tools, as LangChain tools that work from sync and async code."""
        listed = yield from either(self._wait, self._await, _Session.list_tools)
        self._tools = {tool.name: self._proxy(index, tool) for index, tool in listed}
        if len(self._tools) < len(listed):
            names = [tool.name for _, tool in listed]
            twice = next(name for name in names if names.count(name) > 1)
            raise ConfigError(f"config_file: two MCP servers have a tool named '{twice}'.")
        return list(self._tools.values())

    def _call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Flow[str]:
        """The tool's result as text. A failure is a `ToolError`."""
        if self._tools is None:
            yield from self._list_tools()
        if (tool := (self._tools or {}).get(name)) is None:
            raise ToolError(f"No MCP tool is named '{name}'. {suggest(name, self._tools or ())}")
        tool_call = {"type": "tool_call", "name": name, "args": dict(arguments or {}), "id": name}
        result: ToolMessage = yield from either(tool.invoke, tool.ainvoke, tool_call)
        if result.status == "error":
            raise ToolError(text_of(result))
        return text_of(result)

    list_tools, alist_tools = sync_form(_list_tools), async_form(_list_tools)
    call_tool, acall_tool = sync_form(_call_tool), async_form(_call_tool)

    def close(self) -> None:
        """Disconnect, and stop the servers that this client started."""
        if session := self._session.pop():
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _proxy(self, index: int, tool: StructuredTool) -> BaseTool:
        def work(arguments: dict[str, Any]) -> Callable[[_Session], Awaitable[Any]]:
            return lambda session: session.servers[index].call(tool.name, arguments)

        def call(**arguments: Any) -> Any:
            return self._wait(work(arguments))

        async def acall(**arguments: Any) -> Any:
            return await self._await(work(arguments))

        return _RemoteTool(**{**dict(tool), "func": call, "coroutine": acall})

    def _open(self) -> "_Session":
        with self._lock.get():
            return self._session.get()

    def _wait(self, work: Callable[["_Session"], Awaitable[T]]) -> T:
        session = self._open()
        return session.thread.run(work(session))

    async def _await(self, work: Callable[["_Session"], Awaitable[T]]) -> T:
        session = self._open()
        return await asyncio.wrap_future(session.thread.submit(work(session)))


class _RemoteTool(StructuredTool):
    """Passes on every argument, even one named `config`, which LangChain's own tool would take."""

    def _run(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return self.func(**arguments)  # type: ignore[misc]

    async def _arun(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return await self.coroutine(**arguments)  # type: ignore[misc]


class _Session:
    """The servers' connections, on an event loop that outlives the callers' own."""

    def __init__(self, servers: list["Server"]) -> None:
        self.servers = servers
        self.thread = LoopThread()
        self._process = os.getpid()
        atexit.register(self.close)

    async def list_tools(self) -> list[tuple[int, StructuredTool]]:
        listed = await asyncio.gather(*(server.list_tools() for server in self.servers))
        return [(index, tool) for index, tools in enumerate(listed) for tool in tools]

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process:  # a forked child has neither the thread nor the servers
            for server in self.servers:
                self.thread.run(server.disconnect())
            self.thread.close()


def _read_servers(path: Path) -> dict[str, TransportKeys]:
    """The usual `mcpServers` file. Keys that are meant for other programs are passed over."""
    servers = read_document(path).get("mcpServers")
    if not isinstance(servers, dict) or not servers:
        raise ConfigError(f"{path}: expected an mcpServers object that lists the servers.")
    transports = {}
    for name, entry in servers.items():
        if isinstance(entry, dict):
            if entry.get("disabled"):
                continue
            entry = {key: v for key, v in entry.items() if fold(key) in TransportKeys.model_fields}
            if fold(entry.get("type")) == "streamablehttp":
                entry["type"] = "http"
        transports[name] = TransportKeys.parse(entry, path=f"{path}: mcpServers.{name}")
    return transports
