"""`MCPClient` offers MCP servers' tools, and keeps its connections open between calls."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool

from coldagent.config.keys import suggest
from coldagent.config.sections import MCPKeys
from coldagent.errors import ToolError
from coldagent.flow import Flow, async_form, either, sync_form
from coldagent.messages.content import blocks_of, text_of
from coldagent.runtime import LoopThread, PerProcess, require

if TYPE_CHECKING:
    from mcp.types import Tool

    from coldagent.tools.mcp.server import Server

T = TypeVar("T")
_METADATA_FIELDS = {"name", "annotations", "meta"}


class MCPClient:
    """An MCP client lists and calls the tools of one or more MCP servers.

    It connects on first use, and again after a server dies or hangs, or after `close`. As a
    context manager, it calls `close` on exit.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | MCPKeys | None = None,
        *,
        folder: Path = Path(),
        **keys: Any,
    ) -> None:
        given = config if isinstance(config, MCPKeys) else MCPKeys.parse(config or {}, keys)
        self._configs = require("coldagent.tools.mcp.config", "mcp").server_configs(given, folder)
        server = require("coldagent.tools.mcp.server", "mcp").Server
        self._session = PerProcess(lambda: _Session([server(c, given) for c in self._configs]))
        self._lock = PerProcess(threading.Lock)
        # The last listing and the tools made from it, in one value so that threads see both.
        self._known: tuple[list[tuple[int, Tool]], list[BaseTool]] = [], []

    def _list_tools(self) -> Flow[list[BaseTool]]:
        """The servers' tools, as LangChain tools that work from sync and async code."""
        from coldagent.tools.mcp.forms import tool_names

        listed = yield from either(self._wait, self._await, _Session.list_tools)
        if listed != self._known[0]:
            names = tool_names([(self._configs[index].name, tool.name) for index, tool in listed])
            proxies = [self._proxy(name, *each) for name, each in zip(names, listed, strict=True)]
            self._known = listed, proxies
        return list(self._known[1])

    def _call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> Flow[str]:
        """The tool's result as text. A failure is a `ToolError`."""
        tools = yield from self._list_tools()
        found = named(name, tools)
        if len(found) != 1:
            hint = suggest(name, [tool.name for tool in found or tools])
            raise ToolError(f"No MCP tool is named '{name}'. {hint}")
        tool = found[0]
        tool_call = {"type": "tool_call", "name": name, "args": dict(arguments or {}), "id": name}
        result: ToolMessage = yield from either(tool.invoke, tool.ainvoke, tool_call)
        if result.status == "error":
            raise ToolError(text_of(result))
        return "\n".join(
            b["text"] for b in blocks_of(result) if isinstance(b, dict) and "text" in b
        )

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

    def _proxy(self, name: str, index: int, tool: "Tool") -> BaseTool:
        """A LangChain tool that calls `tool` on the server at `index`."""
        from coldagent.tools.mcp.schemas import parameters

        def work(arguments: dict[str, Any]) -> Callable[[_Session], Awaitable[Any]]:
            return lambda session: session.servers[index].call(tool.name, arguments)

        def call(**arguments: Any) -> Any:
            return self._wait(work(arguments))

        async def acall(**arguments: Any) -> Any:
            return await self._await(work(arguments))

        return _RemoteTool(
            name=name,
            description=tool.description or tool.title or tool.name,
            args_schema=parameters(tool.input_schema),
            func=call,
            coroutine=acall,
            handle_tool_error=True,
            metadata={
                "mcp": {"tool": tool.model_dump(include=_METADATA_FIELDS, exclude_none=True)}
            },
        )

    def _open(self) -> "_Session":
        with self._lock.get():
            return self._session.get()

    def _wait(self, work: Callable[["_Session"], Awaitable[T]]) -> T:
        session = self._open()
        return session.thread.run(work(session))

    async def _await(self, work: Callable[["_Session"], Awaitable[T]]) -> T:
        session = self._open()
        return await asyncio.wrap_future(session.thread.submit(work(session)))


def named(name: str, tools: list[BaseTool]) -> list[BaseTool]:
    """Find tools by their name on the server, or else by the name that the model sees."""
    by_server_name = [
        tool for tool in tools if tool.metadata and tool.metadata["mcp"]["tool"]["name"] == name
    ]
    return by_server_name or [tool for tool in tools if tool.name == name]


class _RemoteTool(StructuredTool):
    """This tool passes on every argument, even `config`, which LangChain's own would keep."""

    def _run(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return self.func(**arguments)  # type: ignore[misc]

    async def _arun(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        return await self.coroutine(**arguments)  # type: ignore[misc]


class _Session:
    """A session keeps the servers' connections on an event loop that outlives the callers'."""

    def __init__(self, servers: list["Server"]) -> None:
        self.servers = servers
        self.thread = LoopThread()
        self._process = os.getpid()
        atexit.register(self.close)

    async def list_tools(self) -> list[tuple[int, "Tool"]]:
        listed = await asyncio.gather(*(server.list_tools() for server in self.servers))
        return [(index, tool) for index, tools in enumerate(listed) for tool in tools]

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process:  # a forked child has neither the thread nor the servers
            for server in self.servers:
                self.thread.run(server.disconnect())
            self.thread.close()
