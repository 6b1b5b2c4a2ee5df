"""An agent's tools, and running the model's calls to them."""

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ValidationError

from coldagent.config.keys import suggest
from coldagent.errors import ConfigError
from coldagent.flow import Flow, call, either, parallel, resolved
from coldagent.messages import calls_of, text_of
from coldagent.request import Caller
from coldagent.response import ToolExecution
from coldagent.tools.collect import Collection
from coldagent.tools.entry import Entry
from coldagent.tools.results import explain, failure, presentable


class Toolbox:
    def __init__(self, collection: Collection, approve: Callable[..., Any] | None) -> None:
        self._collection = collection
        self._approve = approve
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

    def answer(
        self, reply: AIMessage, caller: Caller, config: RunnableConfig, log: list[ToolExecution]
    ) -> Flow[list[ToolMessage]]:
        """A result for each call in `reply`. `log` gets each finished call, even if interrupted."""
        calls = calls_of(reply)
        refusals = []
        for asked in calls:  # one at a time, as an approval may be a question to a person
            refusals.append((yield from self._refusal(asked, caller)))
        finished: dict[int, ToolExecution] = {}

        def answer_one(index: int) -> Flow[ToolMessage]:
            asked, refusal, exception = calls[index], refusals[index], None
            try:
                result = presentable(
                    failure(asked, refusal)
                    if refusal
                    else (yield from self._run(asked, caller, config))
                )
            except Exception as error:
                text, exception = explain(self._entries[asked["name"]].tool, error), error
                result = presentable(failure(asked, text))
            arguments = asked["args"] if isinstance(asked["args"], dict) else {}
            finished[index] = ToolExecution(
                asked["name"] or "", arguments, text_of(result), result.status == "error", exception
            )
            return result

        try:
            return (yield from parallel([answer_one(index) for index in range(len(calls))]))
        finally:
            log += [finished[index] for index in sorted(finished)]

    def _enter(self, tools: list[BaseTool]) -> None:
        entries: dict[str, Entry] = {}
        for tool in tools:
            if tool.name in entries:
                raise ConfigError(f"tools: two tools are named '{tool.name}'. Rename one.")
            entries[tool.name] = Entry(tool)
        self._entries, self.schemas = entries, [entry.schema for entry in entries.values()]

    def _refusal(self, asked: Mapping[str, Any], caller: Caller) -> Flow[str | None]:
        if not (entry := self._entries.get(name := asked["name"])):
            return f"There is no tool named '{name}'. {suggest(name, self._entries)}"
        if not isinstance(asked["args"], dict):
            return "The arguments are not a valid JSON object."
        if not self._approve:
            return None
        try:
            arguments = entry.validated(asked["args"], caller)
        except ValidationError as invalid:
            return explain(entry.tool, invalid)
        if (verdict := (yield from call(self._approve, name, arguments, caller))) is True:
            return None
        reason = f": {verdict}" if isinstance(verdict, str) and verdict else "."
        return f"The app refused this call{reason}"

    def _run(self, asked: Mapping[str, Any], caller: Caller, config: RunnableConfig) -> Flow[Any]:
        entry = self._entries[asked["name"]]
        tool, arguments = entry.tool, entry.arguments(asked["args"], caller)
        tool_call: Any = {**asked, "args": arguments, "type": "tool_call"}
        if getattr(tool, "func", True) is None:
            return resolved(tool.ainvoke(tool_call, config))
        if getattr(tool, "coroutine", True) is None:
            return call(tool.invoke, tool_call, config)
        return either(tool.invoke, tool.ainvoke, tool_call, config)
