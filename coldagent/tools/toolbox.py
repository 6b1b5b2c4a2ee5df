"""An agent's tools, and running the model's calls to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ValidationError

from coldagent.config.keys import suggest
from coldagent.errors import ConfigError
from coldagent.flow import Flow, call, either, resolved
from coldagent.request import Caller
from coldagent.tools.collect import Collection
from coldagent.tools.entry import Entry
from coldagent.tools.results import explain, failure, presentable


class Toolbox:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._unlisted = bool(collection.mcp_clients)
        self._enter(collection.tools)

    def open(self) -> Flow[None]:
        """Ask the MCP servers for their tools, the first time that they are needed."""
        if self._unlisted:
            tools = list(self._collection.tools)
            for client in self._collection.mcp_clients:
                tools += yield from either(client.list_tools, client.alist_tools)
            self._enter(tools)
            self._unlisted = False

    def close(self) -> None:
        for client in self._collection.own_clients:
            client.close()

    def description(self) -> str:
        return ", ".join([*self._entries, *["MCP tools (not listed yet)"] * self._unlisted])

    @property
    def tools(self) -> list[BaseTool]:
        """The app's own, without those of MCP servers."""
        return self._collection.tools

    def refusal(
        self, asked: Mapping[str, Any], caller: Caller, approvers: Sequence[Callable[..., Any]]
    ) -> Flow[ToolMessage | None]:
        """What the model is told instead, if this call may not run."""
        if not (entry := self._entries.get(name := asked["name"])):
            return failure(
                asked, f"There is no tool named '{name}'. {suggest(name, self._entries)}"
            )
        if not isinstance(asked["args"], dict):
            return failure(asked, "The arguments are not a valid JSON object.")
        for approve in approvers:
            try:
                arguments = entry.validated(asked["args"], caller)
            except ValidationError as invalid:
                return failure(asked, explain(entry.tool, invalid))
            if (verdict := (yield from call(approve, name, arguments, caller))) is not True:
                reason = f": {verdict}" if isinstance(verdict, str) and verdict else "."
                return failure(asked, f"The app refused this call{reason}")
        return None

    def run(
        self, asked: Mapping[str, Any], caller: Caller, config: RunnableConfig
    ) -> Flow[tuple[ToolMessage, Exception | None]]:
        """The result for the model, and what the tool raised."""
        entry = self._entries[asked["name"]]
        tool_call = {**asked, "args": entry.arguments(asked["args"], caller), "type": "tool_call"}
        try:
            return presentable((yield from _invoke(entry.tool, tool_call, config))), None
        except Exception as error:
            return failure(asked, explain(entry.tool, error)), error

    def _enter(self, tools: list[BaseTool]) -> None:
        entries: dict[str, Entry] = {}
        for tool in tools:
            if tool.name in entries:
                raise ConfigError(f"tools: two tools are named '{tool.name}'. Rename one.")
            entries[tool.name] = Entry(tool)
        self._entries, self.schemas = entries, [entry.schema for entry in entries.values()]


def _invoke(tool: BaseTool, tool_call: Any, config: RunnableConfig) -> Flow[Any]:
    if getattr(tool, "func", True) is None:
        return resolved(tool.ainvoke(tool_call, config))
    # LangChain would run a sync tool in a pool whose threads keep the process from exiting.
    if getattr(tool, "coroutine", True) is None or type(tool)._arun is BaseTool._arun:
        return call(tool.invoke, tool_call, config)
    return either(tool.invoke, tool.ainvoke, tool_call, config)
