"""Reads MCP settings, and editors' MCP files, into the MCP library's config classes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import json5
from fastmcp.mcp_config import MCPConfig, RemoteMCPServer, StdioMCPServer
from pydantic import ValidationError

from coldagent.config.documents import read_document, read_text
from coldagent.config.keys import Keys, describe, fold
from coldagent.config.sections import MCPKeys, TransportKeys
from coldagent.config.settings import dotenv_variables, read_dotenv
from coldagent.errors import ConfigError

_SERVER_LIST_KEYS = "mcpservers", "servers", "contextservers"
_SYNONYMS = {
    "serverurl": "url",
    "httpurl": "url",
    "httpheaders": "headers",
    "transport": "type",
    "transporttype": "type",
}
_ALLOW_LISTS = {"tools", "includetools", "enabledtools", "allowedtools", "allowtools"}
_DENY_LISTS = {"excludetools", "disabledtools", "disallowedtools", "blockedtools"}
_TYPES = {"streamablehttp": "http", "local": "stdio"}
_EDITOR_FOLDERS = {".vscode", ".cursor", ".windsurf", ".gemini", ".roo", ".zed", ".codex"}
# Matches ${kind:name} or ${NAME}, either of which may end in :-default.
_VARIABLE = re.compile(r"\$\{(?:([a-z][A-Za-z]*):(?!-)([^{}]+?)|([A-Za-z_]\w*|/))(?::-([^{}]*))?\}")
MAX_EVENT_BYTES = 64 * 2**20
"""The largest event that a server may send. A screenshot can exceed the library's default."""


class _FileKeys(Keys):
    """These keys are what a server's entry in a file may have besides its transport."""

    env_file: str | None = None


@dataclass(frozen=True, repr=False)
class ServerConfig:
    """A server config says how to reach one server, and which of its tools may be used."""

    name: str
    transport: StdioMCPServer | RemoteMCPServer
    allow_lists: Sequence[list[str]] = ()
    deny_list: Sequence[str] = ()

    def offers(self, tool: str) -> bool:
        def is_in(patterns: Sequence[str]) -> bool:
            return any(tool == each or fnmatchcase(tool, each) for each in patterns)

        return all(map(is_in, self.allow_lists)) and not is_in(self.deny_list)


def server_configs(keys: MCPKeys, folder: Path) -> list[ServerConfig]:
    folder = folder.resolve()
    if keys.transport:
        return [ServerConfig("", _transport(keys.transport, folder, {}))]
    assert keys.config_file
    path = folder / keys.config_file.expanduser()
    document = _read(path)
    with _errors_at(path):
        workspace = _workspace(path, folder)
        variables = _Variables(workspace, keys.inputs, document.get("inputs"))
        configs = []
        for name, entry in _entries(document).items():
            with _errors_at(name):
                if not isinstance(entry, dict):
                    raise ConfigError("expected a server's keys, such as command or url.")
                if not _is_off(entry):
                    configs.append(_server(name, entry, variables, workspace))
    return configs


@contextmanager
def _errors_at(place: object) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
    except ValidationError as invalid:
        raise ConfigError(f"{place}: {describe(invalid)}") from None


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".toml", ".yaml", ".yml"):
        return read_document(path)
    text = read_text(path)
    try:
        document = json5.loads(text, allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {str(error).replace('<string>:', 'line ')}.") from None
    return document if isinstance(document, dict) else {}


def _workspace(path: Path, folder: Path) -> Path:
    """The folder of the project that the file belongs to, or `folder` if it belongs to none."""
    if path.parent.name in _EDITOR_FOLDERS and path.parent.parent != Path.home():
        return path.parent.parent
    return path.parent if path.name == ".mcp.json" else folder


def _entries(document: dict[str, Any]) -> dict[str, Any]:
    """Each server's entry by name, from whichever key this file lists them under."""
    if isinstance(document.get("mcp"), dict) and "servers" in document["mcp"]:
        document = document["mcp"]  # VS Code's settings.json
    lists = [value for key, value in document.items() if fold(key) in _SERVER_LIST_KEYS]
    if not lists:
        lists = [MCPConfig.wrap_servers_at_root(document).get("mcpServers")]  # type: ignore[operator]
    if not any(lists) or not all(isinstance(each, dict) for each in lists):
        raise ConfigError("expected an mcpServers or servers object that lists the servers.")
    return {name: entry for each in lists for name, entry in each.items()}


def _server(
    name: str, entry: dict[str, Any], variables: "_Variables", workspace: Path
) -> ServerConfig:
    given = {_SYNONYMS.get(fold(key), fold(key)): value for key, value in entry.items()}
    if "type" in given:
        given["type"] = _TYPES.get(fold(given["type"]), given["type"] or None)

    def read(*keys: str) -> dict[str, Any]:
        """Only these keys, with variables filled in. Others may be meant for an editor."""
        found = (key for key in keys if given.get(key) not in (None, ""))
        return {key: variables.expand(given[key]) for key in found}

    env_file = _FileKeys.parse(read("envfile")).env_file
    keys = ("url", "headers") if given.get("url") else ("args", "env", "cwd")
    transport = TransportKeys.parse(read("type", "command", *keys))
    from_file = {}
    if env_file and not transport.url:
        from_file = read_dotenv(workspace / Path(env_file).expanduser())
    allow_lists, deny_list = _tool_lists(entry, variables)
    return ServerConfig(name, _transport(transport, workspace, from_file), allow_lists, deny_list)


def _tool_lists(
    entry: dict[str, Any], variables: "_Variables"
) -> tuple[list[list[str]], list[str]]:
    """The lists that a tool must be in, and the one that it must not be in."""

    def names(key: str, value: object) -> list[str]:
        listed = variables.expand(value)
        if isinstance(listed, str):
            listed = listed.split(",")
        if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
            raise ConfigError(f"{key}: expected a list of tool names.")
        return [each.strip() for each in listed]

    allowed, denied = list[list[str]](), list[str]()
    for key, value in entry.items():
        if fold(key) == "tools" and isinstance(value, dict):
            for name, setting in value.items():
                if name == "include":
                    allowed.append(names(key, setting))
                elif name == "exclude":
                    denied += names(key, setting)
                elif setting is False or (isinstance(setting, dict) and _is_off(setting)):
                    denied.append(name)
        elif fold(key) in _ALLOW_LISTS and value is not None:
            allowed.append(names(key, value))
        elif fold(key) in _DENY_LISTS and value is not None:
            denied += names(key, value)
    return allowed, denied


def _is_off(entry: dict[str, Any]) -> bool:
    switches = {fold(key): value for key, value in entry.items() if value is not None}
    for key in switches.keys() & {"enabled", "disabled"}:
        if switches[key] not in (True, False):
            raise ConfigError(f"{key}: expected true or false, without quotes.")
    return bool(switches.get("disabled")) or not switches.get("enabled", True)


def _transport(
    keys: TransportKeys, folder: Path, variables: dict[str, str]
) -> StdioMCPServer | RemoteMCPServer:
    if keys.url:
        return RemoteMCPServer(
            url=keys.url, type=keys.type, headers=keys.headers, max_sse_event_size=MAX_EVENT_BYTES
        )
    return StdioMCPServer(
        command=os.path.expanduser(keys.command or ""),
        args=keys.args,
        env=variables | {name: value for name, value in keys.env.items() if value is not None},
        cwd=str(folder / os.path.expanduser(keys.cwd or "")),
    )


class _Variables:
    """This class fills in `${...}` after parsing, so no value can change the file's structure."""

    def __init__(self, workspace: Path, inputs: Mapping[str, str], declared: object) -> None:
        self._workspace, self._inputs = workspace, inputs
        self._environment = {**dotenv_variables(workspace), **os.environ}
        self._defaults = {
            str(each.get("id")): each.get("default")
            for each in (declared if isinstance(declared, list) else ())
            if isinstance(each, dict)
        }
        self._predefined = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(workspace)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "CLAUDE_PROJECT_DIR": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
        }

    def expand(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._filled(item) for item in value]
        return self._filled(value)

    def _filled(self, value: Any) -> Any:
        return _VARIABLE.sub(self._look_up, value) if isinstance(value, str) else value

    def _look_up(self, match: re.Match[str]) -> str:
        kind, name, default = match[1], match[2] or match[3], match[4]
        if kind == "file":
            return read_text(self._workspace / Path(name).expanduser()).strip()
        if kind == "workspaceFolder":
            return self._predefined[kind]
        if not kind and name in self._predefined:
            return self._predefined[name]
        if kind == "input":
            variable = re.sub(r"\W", "_", name).upper()
            value = self._inputs.get(
                name, self._environment.get(variable, self._defaults.get(name))
            )
            remedy = f"Give it in inputs, or set {variable}"
        elif kind in (None, "env"):
            value, remedy = self._environment.get(name), "Set it in the environment or .env"
        else:
            value, remedy = None, "Only an editor can fill it in"
        if default is not None:
            return value or default
        if value is None:
            raise ConfigError(f"{match[0]} has no value. {remedy}.")
        return str(value)
