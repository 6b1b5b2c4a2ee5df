"""An agent's tools: their schemas, and running the model's calls."""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from pydantic import PydanticUserError, ValidationError

from coldagent.config.keys import describe, suggest
from coldagent.errors import ConfigError, ToolError
from coldagent.flow import Flow, call, either, parallel, resolved
from coldagent.messages import CUT_MARK, text_of, with_text
from coldagent.request import Caller, sendable
from coldagent.response import ToolExecution
from coldagent.tools.collect import Collection
from coldagent.tools.delegate import ANONYMOUS_CALLER

MAX_RESULT_CHARACTERS = 200_000
logger = logging.getLogger("coldagent")


class _Entry(NamedTuple):
    tool: BaseTool
    schema: dict[str, Any]
    hidden: set[str]
    """Injected parameters, which the model neither sees nor sets."""
    wants_caller: set[str]


class Toolbox:
    def __init__(self, collection: Collection, approve: Callable[..., Any] | None) -> None:
        self._collection = collection
        self._approve = approve
        self._entries = _by_name(collection.tools)
        self._unlisted = bool(collection.mcp_clients)
        self.schemas = [entry.schema for entry in self._entries.values()]

    def description(self) -> str:
        return ", ".join([*self._entries, *["MCP tools (not listed yet)"] * self._unlisted])

    def open(self) -> Flow[None]:
        """Ask the MCP servers for their tools, the first time that they are needed."""
        if self._unlisted:
            tools = list(self._collection.tools)
            for client in self._collection.mcp_clients:
                tools += yield from either(client.list_tools, client.alist_tools)
            self._entries = _by_name(tools)
            self.schemas = [entry.schema for entry in self._entries.values()]
            self._unlisted = False

    def close(self) -> None:
        for client in self._collection.own_clients:
            client.close()

    def answer(
        self, reply: AIMessage, caller: Caller, config: RunnableConfig, log: list[ToolExecution]
    ) -> Flow[list[ToolMessage]]:
        """A result for each call in `reply`. `log` gets each finished call, even if interrupted."""
        calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
        ids = {
            "session_id": caller.user_id,
            "conversation_id": caller.conversation,
            ANONYMOUS_CALLER: caller.user_id is None,
        }
        config = {**config, "configurable": {**config.get("configurable", {}), **ids}}
        refusals = []
        for each in calls:  # one at a time, as an approval may be a question to a person
            refusals.append((yield from self._refusal(each, caller)))
        finished: dict[int, ToolExecution] = {}

        def answer_one(index: int) -> Flow[ToolMessage]:
            each, exception = calls[index], None
            if refusal := refusals[index]:
                result = _failure(each, refusal)
            else:
                try:
                    result = yield from self._run(each, caller, config)
                except Exception as error:
                    result, exception = _failure(each, _explain(each["name"], error)), error
            arguments = each["args"] if isinstance(each["args"], dict) else {}
            failed = result.status == "error"
            finished[index] = ToolExecution(
                each["name"] or "", arguments, text_of(result), failed, exception
            )
            return result

        try:
            return (yield from parallel([answer_one(index) for index in range(len(calls))]))
        finally:
            log += [finished[index] for index in sorted(finished)]

    def _refusal(self, asked: Mapping[str, Any], caller: Caller) -> Flow[str | None]:
        if (name := asked["name"]) not in self._entries:
            return f"There is no tool named '{name}'. {suggest(name, self._entries)}"
        if not isinstance(asked["args"], dict):
            return "The arguments are not a valid JSON object."
        if self._approve:
            verdict = yield from call(self._approve, name, self._arguments(asked), caller)
            if verdict is not True:
                reason = f": {verdict}" if isinstance(verdict, str) and verdict else "."
                return f"The app refused this call{reason}"
        return None

    def _arguments(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        hidden = self._entries[asked["name"]].hidden
        # A copy, so that a tool that changes its arguments does not change the history.
        return copy.deepcopy({key: v for key, v in asked["args"].items() if key not in hidden})

    def _run(
        self, asked: Mapping[str, Any], caller: Caller, config: RunnableConfig
    ) -> Flow[ToolMessage]:
        tool, _, _, wants_caller = self._entries[asked["name"]]
        arguments = {**self._arguments(asked), **dict.fromkeys(wants_caller, caller)}
        tool_call: Any = {**asked, "args": arguments, "type": "tool_call"}
        if getattr(tool, "func", True) is None:
            result = yield from resolved(tool.ainvoke(tool_call, config))
        else:
            result = yield from either(tool.invoke, tool.ainvoke, tool_call, config)
        if len(text := text_of(result)) > MAX_RESULT_CHARACTERS:
            result = with_text(result, text[:MAX_RESULT_CHARACTERS] + CUT_MARK)
        # The artifact is for the app, and need not be something that a store can hold.
        update = {"artifact": None, "content": result.content or "(no output)"}
        return sendable(result.model_copy(update=update))  # type: ignore[no-any-return]


def _failure(asked: Mapping[str, Any], text: str) -> ToolMessage:
    return ToolMessage(
        f"Error: {text}", tool_call_id=asked["id"], name=asked["name"], status="error"
    )


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, ToolError | ToolException):
        return str(error)
    if isinstance(error, ValidationError):
        return f"Invalid arguments. {describe(error)}"
    # Any other message may hold a password, a query or someone else's data.
    logger.warning("Tool %s raised %s.", name, type(error).__name__)
    return f"The tool failed with {type(error).__name__}."


def _by_name(tools: list[BaseTool]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for tool in tools:
        if tool.name in entries:
            raise ConfigError(f"tools: two tools are named '{tool.name}'. Rename one.")
        entries[tool.name] = _entry(tool)
    return entries


def _entry(tool: BaseTool) -> _Entry:
    try:
        schema = copy.deepcopy(convert_to_openai_tool(tool))
    except (TypeError, ValueError, PydanticUserError) as error:
        raise ConfigError(f"tools: a parameter of {tool.name} has no JSON form.") from error
    fields: Mapping[str, Any] = {}
    if isinstance(tool.args_schema, type):
        fields = get_fields(tool.args_schema)
    wants_caller = {
        name
        for name, field in fields.items()
        if Caller in (field.annotation, *get_args(field.annotation))
    }
    parameters = schema["function"]["parameters"]
    for name in wants_caller:
        parameters["properties"].pop(name, None)
    if "required" in parameters:
        parameters["required"] = [n for n in parameters["required"] if n not in wants_caller]
    hidden = {*fields, *tool._injected_args_keys} - parameters.get("properties", {}).keys()
    return _Entry(tool, schema, hidden, wants_caller)
