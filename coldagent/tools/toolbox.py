"""An agent's tools, and running the model's calls to them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ValidationError

from coldagent.config.keys import suggest
from coldagent.errors import ConfigError
from coldagent.flow import Flow, call, either, resolved
from coldagent.request import Caller
from coldagent.tools.collect import Collection
from coldagent.tools.prepared import PreparedTool
from coldagent.tools.results import explain, failure, presentable


class Toolbox:
    """A toolbox holds an agent's tools by name, and checks and runs calls to them."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._unlisted = bool(collection.mcp_entries)
        self._offered: list[list[BaseTool]] = []
        self._own = [PreparedTool(tool) for tool in collection.tools]
        self._set_tools([])

    def open(self) -> Flow[None]:
        """Take the MCP servers' tools as they are now. Clients ask a server only after a change."""
        sources, offered = self._collection.mcp_entries, []
        for source in sources:
            offered.append((yield from source.offered()))
            if self._unlisted:  # a tool that goes away later must not fail every turn
                source.check(offered[-1])
        if offered != self._offered:
            pairs = zip(sources, offered, strict=True)
            self._set_tools([tool for source, tools in pairs for tool in source.chosen(tools)])
            self._offered, self._unlisted = offered, False

    def close(self) -> None:
        for client in self._collection.own_clients:
            client.close()

    def description(self) -> str:
        names = list(self._by_name)
        if self._unlisted:
            names.append("MCP tools (not listed yet)")
        return ", ".join(names)

    @property
    def tools(self) -> list[BaseTool]:
        """The app's own tools, without those of MCP servers."""
        return self._collection.tools

    def names(self) -> set[str] | None:
        """None until the MCP servers have been asked."""
        return None if self._unlisted else set(self._by_name)

    def tool_named(self, name: str) -> BaseTool | None:
        return self._by_name[name].tool if name in self._by_name else None

    def verdict(
        self,
        asked: Mapping[str, Any],
        caller: Caller,
        approvers: Sequence[Callable[..., Any]],
        needs_approval: Sequence[Callable[..., Any]],
    ) -> Flow[ToolMessage | Literal["run", "ask"]]:
        """Whether to run the call or ask the user first; or else what the model is told."""
        name = asked["name"]
        if not (prepared := self._by_name.get(name)):
            return failure(
                asked, f"There is no tool named '{name}'. {suggest(name, self._by_name)}"
            )
        if not (approvers or needs_approval):
            return "run"
        try:
            arguments = prepared.validated(asked["args"], caller)
        except ValidationError as invalid:
            return failure(asked, explain(prepared.tool, invalid))
        for approve in approvers:
            verdict = yield from call(approve, name, arguments, caller)
            if verdict is not True:
                reason = f": {verdict}" if isinstance(verdict, str) and verdict else "."
                return failure(asked, f"The app refused this call{reason}")
        for must_ask in needs_approval:
            if (yield from call(must_ask, name, arguments, caller)):
                return "ask"
        return "run"

    def run(
        self, asked: Mapping[str, Any], caller: Caller, config: RunnableConfig
    ) -> Flow[tuple[ToolMessage, Exception | None]]:
        """The result for the model, and what the tool raised."""
        if not (prepared := self._by_name.get(asked["name"])):
            return failure(asked, "The tool's server has withdrawn it."), None
        tool_call = {
            **asked,
            "args": prepared.arguments(asked["args"], caller),
            "type": "tool_call",
        }
        try:
            return presentable((yield from _invoke(prepared.tool, tool_call, config))), None
        except Exception as error:
            # LangGraph's interrupt() and similar errors are control flow, meant for the graph.
            if isinstance(error, getattr(sys.modules.get("langgraph.errors"), "GraphBubbleUp", ())):
                raise
            return failure(asked, explain(prepared.tool, error)), error

    def _set_tools(self, remote: list[BaseTool]) -> None:
        by_name: dict[str, PreparedTool] = {}
        for prepared in *self._own, *map(PreparedTool, remote):
            name = prepared.tool.name
            if by_name.setdefault(name, prepared) is not prepared:
                raise ConfigError(
                    f"tools: two tools are named '{name}'. Rename one, or leave it out of methods."
                )
        self._by_name, self.schemas = by_name, [each.schema for each in by_name.values()]


def _invoke(tool: BaseTool, tool_call: Any, config: RunnableConfig) -> Flow[Any]:
    if getattr(tool, "func", True) is None:
        return resolved(tool.ainvoke(tool_call, config))
    # LangChain would run a sync tool in a pool whose threads keep the process from exiting.
    if getattr(tool, "coroutine", True) is None or type(tool)._arun is BaseTool._arun:
        return call(tool.invoke, tool_call, config)
    return either(tool.invoke, tool.ainvoke, tool_call, config)
