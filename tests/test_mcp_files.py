"""MCP files as editors write them."""

import json
import sys
from pathlib import Path

import pytest

from coldagent import ConfigError, MCPClient, ToolError
from tests.support.tools import STDIO

VS_CODE = """{
  // Each server greets with another kind of variable.
  "inputs": [{"id": "api-key", "type": "promptString"}, {"id": "tone", "default": "calm"}],
  "servers": {
    "one": {
      "type": "stdio", "command": "${env:PYTHON}", "args": ["${SCRIPT}",], "dev": {"watch": "${x}"},
      "env": {
        "GREETING": "${input:api-key},${input:tone},${UNSET:-else},${workspaceFolder}${/}a//b",
        "PORT": 8080, "DEBUG": true, "GONE": null,
      },
      "disabledTools": ["die"],
    },
    /* Its tools have the same names. */
    "two": {"command": "${PYTHON}", "args": ["${SCRIPT}"], "envFile": "${workspaceFolder}/x.env"},
    "off": {"command": "${UNSET}", "disabled": true},
  },
}"""


def test_a_vs_code_file(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("SCRIPT", STDIO["args"][0])
    Path("app/.vscode").mkdir(parents=True)
    Path("app/.vscode/mcp.json").write_text(VS_CODE, "utf-8-sig")
    Path("app/x.env").write_text("GREETING=filed")
    keys = {"inputs": {"api-key": 'k"1'}, "initialization_timeout": 60}
    with MCPClient(config_file="app/.vscode/mcp.json", **keys) as client:
        assert client.call_tool("one_describe").split()[1] == f'k"1,calm,else,{tmp_path}/app/a//b'
        assert client.call_tool("two_describe").split()[1] == "filed"
        assert [tool.name for tool in client.list_tools() if "die" in tool.name] == ["die"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"servers": {"a": {"command": "${env:UNSET}"}}}', "a: .*UNSET} has no value"),
        ('{"servers": {"a": {"command": "${input:my-key}"}}}', "inputs, or set MY_KEY"),
        ('{"servers": {"a": {"command": "${command:pick}"}}}', "Only an editor"),
        ('{"servers": {"a": {"command": "x", "envFile": "gone.env"}}}', "gone.env"),
        ('{"servers": {"a": {"type": "ws", "url": "http://localhost"}}}', "type: unknown value"),
        ('{"servers": {"a": 1}}', "expected a server's keys"),
        ('{"servers": {\n"a": secret}}', "line 2"),
        ('{"servers": {"a": {"command": "x", "tools": [1]}}}', "tools: expected a list"),
        ('{"servers": {"a": {"command": "x", "enabled": "false"}}}', "expected true or false"),
        ("[]", "expected an mcpServers or servers object"),
    ],
)
def test_bad_files(text, message):
    Path("mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        MCPClient(config_file="mcp.json")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"enabled_tools": ["add", "die"], "disabled_tools": ["die"]}, {"add"}),
        ({"tools": ["add", "count"], "includeTools": ["*"]}, {"add", "count"}),
        ({"tools": []}, set()),
        ({"disabledTools": ["d*"], "excludeTools": ["hang", "refuse"]}, {"add", "count"}),
        ({"tools": {"include": "add, die", "die": {"enabled": False}}}, {"add"}),
    ],
)
def test_lists_of_tools_are_honoured(keys, names):
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"a": {**STDIO, **keys}}}))
    with MCPClient(config_file="mcp.json", initialization_timeout=60) as client:
        assert {tool.name for tool in client.list_tools()} == names
        with pytest.raises(ToolError, match="No MCP tool is named"):
            client.call_tool("die")
