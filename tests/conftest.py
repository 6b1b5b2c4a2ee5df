import asyncio
import os
import re
import socket
import uuid

import pytest
from hypothesis import settings
from langchain_core.messages import message_chunk_to_message

from harness import servers
from tests.support.provider import Provider

pytest.register_assert_rewrite("coldagent.testing.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_OUTSIDE_SETTINGS = ("COLDAGENT_", "LANGCHAIN_", "LANGSMITH_", "OPENAI_", "AZURE_", "ANTHROPIC_")
_OUTSIDE_SETTINGS += ("GOOGLE_API", "GEMINI_", "MISTRAL_", "OLLAMA_")

_SERVERS = re.compile("redis|sentinel|cluster|postgres|pgbouncer|memcached", re.IGNORECASE)
_SLOW_FILES = re.compile(
    "cli|connections|docs|faults|hostile|imported_histories|mcp|openai_sdk|providers|recall|server"
    "|state_machine|store_contract|store_deadlines|web_chat|windows"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        names = " ".join([item.nodeid, *getattr(item, "fixturenames", ())])
        if _SERVERS.search(names) or _SLOW_FILES.search(item.path.name):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path):
    """No developer's settings or keys, and no host but this one."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(_OUTSIDE_SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
    look_up, refused = socket.getaddrinfo, []

    def loopback_only(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1", "localhost"):
            refused.append(host)
            raise AssertionError(f"a test tried to reach {host}")
        return look_up(host, *args, **kwargs)

    if not request.node.get_closest_marker("local_model"):
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert refused == []  # a client may have swallowed the error


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with servers.Redis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.do("FLUSHALL")
    return redis_server.url


@pytest.fixture(scope="session")
def memcached_url():
    with servers.Memcached() as server:
        yield server.url


@pytest.fixture(scope="session")
def sentinel_url():
    with servers.sentinel() as (url, _, _):
        yield url


@pytest.fixture(scope="session")
def cluster_url():
    with servers.cluster() as (url, _):
        yield url


@pytest.fixture(scope="session")
def postgres_server():
    with servers.Postgres("--fsync=off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server, name):
    """An empty schema of its own."""
    postgres_server.do(f"CREATE SCHEMA s{name}")
    url = f"{postgres_server.url}?options=-csearch_path%3Ds{name}"
    yield url
    postgres_server.cut_clients()  # those of agents that the test left open


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/chats.db"


@pytest.fixture(params=["redis", "sentinel", "cluster", "postgres", "sqlite", "memcached"])
def shared_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "redis", "postgres", "sqlite", "memcached"])
def store_url(request, name):
    """One store of each kind."""
    if request.param == "memory":
        return f"memory://{name}"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def name():
    """An agent name that keeps a test's data apart on a shared server."""
    return uuid.uuid4().hex


async def _read(pieces):
    return [piece async for piece in pieces]


def _config(user):
    return {"configurable": {"session_id": user}}


def _joined(chunks):
    return message_chunk_to_message(sum(chunks[1:], chunks[0])).text


_WAYS = {
    "chat": lambda agent, said, user: agent.chat(said, user).message,
    "achat": lambda agent, said, user: asyncio.run(agent.achat(said, user)).message,
    "chat_stream": lambda agent, said, user: "".join(agent.chat_stream(said, user)),
    "achat_stream": lambda agent, said, user: "".join(
        asyncio.run(_read(agent.achat_stream(said, user)))
    ),
    "invoke": lambda agent, said, user: agent.invoke(said, _config(user)).text,
    "ainvoke": lambda agent, said, user: asyncio.run(agent.ainvoke(said, _config(user))).text,
    "stream": lambda agent, said, user: _joined(list(agent.stream(said, _config(user)))),
    "astream": lambda agent, said, user: _joined(
        asyncio.run(_read(agent.astream(said, _config(user))))
    ),
}


@pytest.fixture(params=_WAYS)
def ask(request):
    """`ask(agent, request, user)` gives the reply's text, by each way of taking a turn."""
    return _WAYS[request.param]


@pytest.fixture(params=["chat", "achat", "chat_stream", "achat_stream"])
def respond(request):
    """`respond(agent, request, ...)` gives the ChatResponse, by each of the four drivers."""

    def respond(agent, *args, **kwargs):
        result = getattr(agent, request.param)(*args, **kwargs)
        if request.param == "achat":
            return asyncio.run(result)
        if request.param == "chat":
            return result
        list(result) if request.param == "chat_stream" else asyncio.run(_read(result))
        return result.response

    return respond
