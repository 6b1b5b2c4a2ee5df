"""MCP, with a real server on each transport."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from coldagent import Agent, ConfigError, MCPClient, ToolError
from coldagent.testing import tool_call
from harness import servers
from tests.support import mcp_server
from tests.support.helpers import run_python, scripted, stored
from tests.support.provider import Reply
from tests.support.tools import STDIO, Orders, results

PATIENT = {"initializationTimeout": 60}


@pytest.fixture
def http_server():
    server = servers.Server()
    server.command = [sys.executable, mcp_server.__file__, server.port]
    server.transport = {
        "type": "http",
        "url": f"http://127.0.0.1:{server.port}/mcp",
        "headers": {"X-Team": "Blue"},
    }
    with server:
        yield server


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return STDIO if request.param == "stdio" else request.getfixturevalue("http_server").transport


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def test_one_connection_serves_sync_async_and_notebook_calls(transport):
    with MCPClient({"transport": transport, **PATIENT}) as client:
        assert {"add", "count"} < {tool.name for tool in client.list_tools()}
        agent, _ = scripted([tool_call("count"), "ok"] * 3, tools=[{"MCPCLIENT": [client]}])

        async def notebook_cell():
            return agent.chat("go")

        responses = [agent.chat("go"), asyncio.run(agent.achat("go")), asyncio.run(notebook_cell())]
        agent.close()  # the client is the app's, so it stays open
        assert [*map(results, responses), client.call_tool("count")] == [["1"], ["2"], ["3"], "4"]
        given = client.call_tool("describe", {"config": "kept"}).split()[1:]
        assert given == (["Hi", "None", "kept"] if transport is STDIO else ["None", "Blue", "kept"])
        with pytest.raises(ToolError, match="Out of stock"):
            client.call_tool("refuse")
        with pytest.raises(ToolError, match="Did you mean 'count'"):
            client.call_tool("cont")


def test_errors_death_and_hangs_are_results_and_the_server_comes_back():
    script = [
        tool_call(name)
        for name in ("describe", "refuse", "count", "die", "count", "hang", "describe")
    ]
    config = {"transport": STDIO, "requestTimeout": 2, **PATIENT}
    agent, _ = scripted([*script, "done"], tools=[{"MCPCLIENT": config}])
    with agent:
        response = agent.chat("go")
    first, refused, one, _, one_again, hung, last = results(response)
    assert [each.is_error for each in response.tool_execution_requests] == [0, 1, 0, 1, 0, 1, 0]
    assert (refused, one, one_again) == ("Out of stock", "1", "1")
    assert "timed out" in hung
    assert not is_running(first.split()[0])
    assert not is_running(last.split()[0])


def test_an_http_server_that_restarts_is_reconnected(http_server):
    with MCPClient(transport=http_server.transport, request_timeout=5) as client:
        assert client.call_tool("add", {"a": 1, "b": 2}) == "3"
        http_server.kill()
        with pytest.raises(ToolError):
            client.call_tool("add", {"a": 1, "b": 2})
        http_server.start()
        assert client.call_tool("add", {"a": 2, "b": 2}) == "4"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "FileNotFoundError"),
        ([sys.executable, "-c", "import time; time.sleep(60)"], "initialization_timeout"),
    ],
)
def test_a_server_that_does_not_start_fails_before_the_model_is_called(command, cause):
    config = {
        "transport": {"command": command[0], "args": command[1:]},
        "initialization_timeout": 1,
    }
    agent, model = scripted(tools=[{"mcp_client": [config]}])
    with agent, pytest.raises(ToolError, match=cause):
        agent.chat("go")
    assert model.prompts == []


def test_a_config_file_and_a_program_that_never_closes_its_client():
    listed = {"mine": {**STDIO, "autoApprove": []}, "off": {"command": "nothing", "disabled": True}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": listed}))
    program = """
        from coldagent import MCPClient
        client = MCPClient({"configFile": "mcp.json", "initializationTimeout": 60})
        print(client.call_tool("describe"))
    """
    pid, greeting, _ = run_python(program).split()
    assert (greeting, is_running(pid)) == ("Hi", False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "either transport or config_file"),
        ({"transport": {"type": "http", "command": "x"}}, "needs url"),
        ({"transport": {"type": "pigeon"}}, "stdio, http"),
        ({"configFile": "gone.json"}, "gone.json"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(ConfigError, match=message):
        MCPClient(config)


def test_a_support_assistant(provider, redis_url):
    agent = Agent(
        {
            "CHATMODEL": provider.config(),
            "CHATMEMORY": {"MAXTOKENS": 2000, "PERUSER": True, "PERSISTENTSTORE": redis_url},
            "TOOLS": [
                {"CFC": Orders, "METHODS": ["status"]},
                {"MCPCLIENT": [{"transport": STDIO, **PATIENT}]},
            ],
            "RETRIEVER": RunnableLambda(lambda query: [Document("Returns take 30 days.")]),
        }
    )
    provider.script(
        Reply(calls=[("status", {"order": "7"}), ("add", {"a": 30, "b": 2})]), "In 32 days."
    )
    with agent:
        stream = agent.chat_stream("When can I return order 7?", "ada")
        assert "".join(stream) == "In 32 days."
        assert "Returns take 30 days." in provider.body["messages"][0]["content"]
        agent.chat("Thanks", "ada")
        assert stored(agent, "ada")[:5] == [
            "When can I return order 7?",
            "",
            "7 of ada/None has shipped",
            "32",
            "In 32 days.",
        ]
    assert [source.page_content for source in stream.response.sources] == ["Returns take 30 days."]


@pytest.mark.parametrize(
    "document",
    [
        lambda entry: {
            "mcpServers": {"a": {"serverUrl": entry["url"], "headers": entry["headers"]}}
        },
        lambda entry: {"mcpServers": {"a": entry | {"type": "streamable-http", "env": {}}}},
        lambda entry: {"editor.tabSize": 2, "mcp": {"servers": {"a": entry}}},
        lambda entry: {"a": entry},
    ],
)
def test_remote_servers_in_each_layout(document, http_server, monkeypatch):
    monkeypatch.setenv("TEAM", "Red")
    entry = http_server.transport | {"headers": {"X-Team": "${env:TEAM}"}}
    Path("mcp.json").write_text(json.dumps(document(entry)))
    with MCPClient(config_file="mcp.json") as client:
        assert client.call_tool("describe").split()[2] == "Red"
