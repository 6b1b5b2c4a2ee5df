"""MCP servers that return media, name tools freely, change, hang and refuse."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from coldagent import Agent, ConfigError, MCPClient, ToolError
from coldagent.testing import tool_call
from harness import servers
from tests.support.helpers import ROOT, scripted
from tests.support.provider import PROVIDERS, Reply
from tests.support.tools import offered, results

SCRIPT = str(ROOT / "tests/support/odd_mcp_server.py")
STDIO = {"command": sys.executable, "args": [SCRIPT]}


@pytest.fixture(scope="module")
def odd():
    with MCPClient(transport=STDIO, initialization_timeout=60) as client:
        yield client


@contextmanager
def served(kind, **keys):
    server = servers.Server()
    server.command = ["env", "-C", str(Path.cwd()), sys.executable, SCRIPT, server.port, kind]
    url = f"http://127.0.0.1:{server.port}/mcp"
    transport = {"type": "sse" if kind == "sse" else "http", "url": url}
    with server, MCPClient(transport=transport, **keys) as client:
        yield client


def eventually(check):
    for _ in range(1500):
        if check():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


@pytest.mark.parametrize("kind", PROVIDERS)
def test_every_kind_of_content_reaches_the_model_and_is_replayed(provider, odd, kind):
    agent = Agent(chat_model=provider.config(kind), chat_memory=True, tools=[odd])
    provider.script(Reply(calls=[("everything", {}), ("files_read", {})]), "Seen.", "Again.")
    for question in "Show me", "And now?":
        agent.chat(question, "ada")
        sent = json.dumps(provider.body)
        for part in "A chart.", "UElDVFVSRSEh", "file:///plan.png", "1250", "application/zip":
            assert sent.count(part) == 1
        assert ("U09VTkQh" if kind == "gemini" else "audio/wav") in sent
        assert '\\"base64' not in sent  # media as JSON text


def test_a_model_that_hears_gets_the_sound(provider, odd):
    provider.script(Reply(calls=[("everything", {})]), "Heard.")
    Agent(chat_model=provider.config(model_name="gpt-audio"), tools=[odd]).chat("Listen")
    sound = {"type": "input_audio", "input_audio": {"data": "U09VTkQh", "format": "wav"}}
    assert sound in provider.body["messages"][-1]["content"]


def test_each_renamed_tool_runs_its_own_original(provider, odd):
    names = [tool.name for tool in odd.list_tools()[:3]]
    provider.script(Reply(calls=[(name, {}) for name in names]), "Done.")
    response = Agent(chat_model=provider.config(), tools=[odd]).chat("go")
    assert results(response) == ["ran files.read", "ran files_read", "ran 3d/" + "x" * 80]
    assert odd.call_tool("files.read") == "ran files.read"


def test_methods_is_an_allow_list(odd):
    methods = ["files.read", {"method": "files_read", "description": "Read."}]
    agent, model = scripted(
        [tool_call("everything"), "ok"], tools=[{"mcp_client": odd, "methods": methods}]
    )
    assert "no tool named" in results(agent.chat("go"))[0]
    assert [each["description"] for each in offered(model).values()] == ["Files.Read", "Read."]
    with pytest.raises(ConfigError, match="Did you mean 'everything'"):
        scripted(tools=[{"mcp_client": odd, "methods": ["everythin"]}])[0].chat("go")


def test_a_time_out_spares_other_calls_and_a_frozen_server_is_replaced():
    client = MCPClient(transport=STDIO, request_timeout=6, initialization_timeout=60)
    with client, ThreadPoolExecutor() as pool:
        client.list_tools()
        doomed = pool.submit(client.call_tool, "wait_for", {"file": "never"})
        eventually(Path("never.waiting").exists)
        time.sleep(3)
        other = pool.submit(client.call_tool, "wait_for", {"file": "later"})
        assert "timed out" in str(doomed.exception())
        assert client.call_tool("files_read") == "ran files_read"
        Path("later").touch()
        assert other.result() == "came"
        with pytest.raises(ToolError, match="timed out"):
            client.call_tool("freeze")
        assert client.call_tool("files_read") == "ran files_read"


@pytest.mark.parametrize("kind", ["http", "legacy", "sse"])
def test_a_changed_list_reaches_the_agent(kind):
    with served(kind) as client:
        agent, model = scripted([tool_call("grow"), "ok", tool_call("grown"), "ok"], tools=[client])
        agent.chat("go")
        assert "grown" not in offered(model)
        eventually(lambda: "grown" in [tool.name for tool in client.list_tools()])
        assert results(agent.chat("go")) == ["ran grown"]


def test_an_expired_session_is_renewed_and_a_401_is_named():
    with served("legacy") as client:
        client.list_tools()
        Path("expire").touch()
        assert client.call_tool("files_read") == "ran files_read"
        assert not Path("expire").exists()
        Path("deny").touch()
        for _ in "in the session", "when connecting":
            with pytest.raises(ToolError, match="HTTP 401"):
                client.call_tool("files_read")
        Path("deny").unlink()
        assert client.call_tool("files_read") == "ran files_read"
