"""From the entries of `tools` to LangChain tools."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool
from pydantic import PydanticUserError

from coldagent.config import dotted
from coldagent.config.context import Context
from coldagent.config.keys import suggest
from coldagent.config.sections import MCPKeys, MethodKeys, ToolKeys
from coldagent.errors import ConfigError
from coldagent.flow import Flow, either
from coldagent.tools.mcp.client import MCPClient, named

_RESERVED = {"args", "callbacks", "config", "run_manager"}


class MCPEntry:
    """An MCP entry offers the tools of its clients, or only those that `methods` lists."""

    def __init__(
        self, clients: list[MCPClient], methods: list[MethodKeys] | None, path: str
    ) -> None:
        self._clients, self._methods, self._path = clients, methods, path

    def offered(self) -> Flow[list[BaseTool]]:
        tools: list[BaseTool] = []
        for client in self._clients:
            tools += yield from either(client.list_tools, client.alist_tools)
        return tools

    def check(self, offered: list[BaseTool]) -> None:
        for keys in self._methods or ():
            if not named(keys.method, offered):
                hint = suggest(keys.method, [tool.name for tool in offered])
                raise ConfigError(f"{self._path}: no MCP tool is named '{keys.method}'. {hint}")

    def chosen(self, offered: list[BaseTool]) -> list[BaseTool]:
        if not self._methods:
            return offered
        return [
            tool.model_copy(update={"description": keys.description or tool.description})
            for keys in self._methods
            for tool in named(keys.method, offered)
        ]


class Collection:
    """A collection sorts the entries of `tools` into local tools and MCP entries."""

    def __init__(self, entries: list[Any], context: Context) -> None:
        self.tools: list[BaseTool] = []
        self.mcp_entries: list[MCPEntry] = []
        self.own_clients: list[MCPClient] = []
        """The clients made here from configs, which the agent closes."""
        self._folder = context.tools_folder or context.folder
        self._open_agent = context.open_agent
        errors: list[ConfigError] = []
        for index, entry in enumerate(entries):
            try:
                self._add(entry, f"tools.{index}")
            except ConfigError as error:
                errors.append(error)
        if errors:
            raise ConfigError("\n".join(map(str, errors))) from errors[0].__cause__

    def _add(self, entry: Any, path: str) -> None:
        if isinstance(entry, Mapping):
            keys = ToolKeys.parse(entry, path=path)
            if keys.agent is not None:
                self.tools.append(self._delegate(keys, f"{path}.agent"))
            elif keys.mcp_client:
                clients = [
                    self._client(client, f"{path}.mcp_client.{index}")
                    for index, client in enumerate(keys.mcp_client)
                ]
                self.mcp_entries.append(MCPEntry(clients, keys.methods, path))
            else:
                self.tools += _methods(dotted.instance(keys.cfc, path), keys.methods, path)
        elif isinstance(entry := dotted.instance(entry, path), MCPClient):
            self.mcp_entries.append(MCPEntry([entry], None, path))
        elif isinstance(entry, BaseTool):
            self.tools.append(entry)
        elif hasattr(entry, "as_tool"):
            self.tools.append(entry.as_tool())
        elif inspect.isroutine(entry) or isinstance(entry, partial):
            self.tools.append(_from_function(entry, path))
        else:
            self.tools += _methods(entry, None, path)

    def _delegate(self, keys: ToolKeys, path: str) -> BaseTool:
        from coldagent.config.documents import is_document

        is_file = isinstance(keys.agent, str | Path) and is_document(Path(keys.agent))
        agent: Any = None if is_file else dotted.load(keys.agent, path)
        try:
            if is_file and self._open_agent:
                agent = self._open_agent(self._folder / Path(keys.agent).expanduser())
            if not (hasattr(agent, "as_tool") and hasattr(agent, "memory")):
                raise ConfigError(f"expected an Agent or its file, not {type(agent).__name__}.")
            tool: BaseTool = agent.as_tool(
                name=keys.name, description=keys.description, handoff=keys.handoff
            )
        except ConfigError as error:
            lines = (f"{path}: {line}" for line in str(error).splitlines())
            raise ConfigError("\n".join(lines)) from error.__cause__
        return tool

    def _client(self, client: Any, path: str) -> MCPClient:
        if isinstance(given := dotted.load(client, path), MCPClient):
            return given
        made = MCPClient(MCPKeys.parse(given, path=path), folder=self._folder)
        self.own_clients.append(made)
        return made


def _methods(component: object, listed: list[MethodKeys] | None, path: str) -> Iterator[BaseTool]:
    kind = type(component)
    if kind.__module__ == "builtins" and not inspect.ismodule(component):
        raise ConfigError(f"{path}: expected a function, a tool or an object, not {kind.__name__}.")
    # Static look-up, so that no property runs.
    public = [
        name
        for name, member in inspect.getmembers_static(component)
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, staticmethod | classmethod))
        and not _is_defined_elsewhere(member, component)
    ]
    if not listed and not public:
        raise ConfigError(f"{path}: {kind.__name__} has no public method.")
    for keys in listed or [MethodKeys(method=name) for name in public]:
        if keys.method.startswith("_") or not callable(getattr(component, keys.method, None)):
            raise ConfigError(
                f"{path}: {kind.__name__} has no public method '{keys.method}'. "
                f"{suggest(keys.method, public)}"
            )
        yield _from_function(getattr(component, keys.method), path, keys.method, keys.description)


def _is_defined_elsewhere(member: Any, component: object) -> bool:
    """Whether a function is only imported by a module, or inherited from pydantic."""
    home = str(getattr(member, "__module__", ""))
    if inspect.ismodule(component):
        return home != component.__name__
    return home.startswith("pydantic.")


def _from_function(
    function: Callable[..., Any], path: str, name: str | None = None, description: str | None = None
) -> BaseTool:
    if isinstance(function, partial):
        function = _with_bound_arguments_hidden(function)
    name = name or function.__name__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{path}: {name} is a generator. A tool must return its result.")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in _RESERVED and not re.search("Runnable|Callback", str(parameter)):
            raise ConfigError(
                f"{path}: LangChain keeps the parameter name '{parameter.name}' for itself. "
                f"Rename it in {name}."
            )
    summary = re.split(r"\n\s*(?:Args|Arguments):", inspect.getdoc(function) or "")[0].strip()
    form: dict[str, Any] = {
        "coroutine" if inspect.iscoroutinefunction(function) else "func": function
    }
    description = description or summary or name.replace("_", " ")
    build = partial(StructuredTool.from_function, name=name, description=description, **form)
    try:
        with suppress(ValueError):  # the docstring's Args name a parameter without a type
            return build(parse_docstring=True)
        return build()
    except (NameError, PydanticUserError) as error:
        raise ConfigError(f"{path}: the signature of {name} cannot be read: {error}") from error


def _with_bound_arguments_hidden(bound: partial[Any]) -> Any:
    """A plain function, so that the model neither sees nor overrides what the app has fixed."""

    async def call_async(**arguments: Any) -> Any:
        return await bound(**arguments)

    def call(**arguments: Any) -> Any:
        return bound(**arguments)

    function: Any = wraps(bound.func)(call_async if inspect.iscoroutinefunction(bound) else call)
    signature = inspect.signature(bound)
    free = [each for each in signature.parameters.values() if each.name not in bound.keywords]
    function.__signature__ = signature.replace(parameters=free)
    return function
