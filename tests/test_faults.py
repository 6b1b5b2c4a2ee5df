"""Stores under load and under faults. benchmarks/reliability.py runs the long forms."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import redis.asyncio
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine

from coldagent import Agent, StoreError
from harness import faults, servers
from harness.proxy import Proxy
from tests.support import stock
from tests.support.helpers import scripted, stored


@pytest.mark.parametrize("users", [1, 16])
def test_forked_processes_and_threads_lose_nothing(shared_url, users):
    assert faults.crowd(shared_url, turns=128, users=users) == {"stored": 128, "lost": 0}


@pytest.mark.parametrize("store", ["redis_url", "postgres_url", "sqlite_url", "memcached_url"])
def test_killed_writers_leave_whole_turns(request, store):
    result = faults.kill_writers(request.getfixturevalue(store), times=5)
    assert (result["stored"] > 5, result["lost"]) == (True, 0)


@pytest.mark.parametrize("store", ["redis_url", "postgres_url", "sqlite_url", "memcached_url"])
@pytest.mark.parametrize(("scenario", "times"), [("kill_and_retry", 5), ("time_out_and_retry", 40)])
def test_a_retry_doubles_nothing(request, store, scenario, times):
    result = getattr(faults, scenario)(request.getfixturevalue(store), times)
    assert (result["runs doubled"], result["turns doubled"]) == (0, 0)


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_loses_no_acknowledged_turn_and_the_agent_recovers(fault):
    result = faults.FAULTS[fault](times=1)
    # Replication is asynchronous: each of the three writers may lose its last turns.
    assert result["lost"] <= (6 if "fails over" in fault else 0)
    assert (result["failures"] == 0) == ("connection cut" in fault or "resharded" in fault)


def test_forked_children_do_not_share_the_providers_connection(provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    agent.chat("parent")

    def child():
        assert agent.chat("child").message == "You said: child"
        assert asyncio.run(agent.achat("async")).message == "You said: async"

    faults.join([faults.fork(child)], 60)
    agent.chat("parent again")
    parent, in_child, _, again = (each.port for each in provider.requests)
    assert parent == again != in_child


def test_an_undo_whose_reply_is_lost_removes_one_turn(redis_server, redis_url):
    with Proxy(redis_server.port) as proxy:
        agent, _ = scripted(memory={"persistent_store": f"redis://127.0.0.1:{proxy.port}"})
        for text in "abc":
            agent.chat(text)
        agent.memory.undo()
        proxy.cut_after = b'{"v":1,"step"'
        assert agent.memory.undo()[0].text == "b"
        assert (proxy.cuts, stored(agent)[::2]) == (1, ["a"])
        agent.close()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"\xff not json", "damaged"),
        (b"[]", "damaged"),
        (b'{"type":"alien","data":{}}', "damaged"),
        (b'{"v":2,"turn":"x"}', "newer format"),
    ],
)
def test_unreadable_data_is_an_error_and_can_be_erased(redis_server, redis_url, record, cause):
    agent, model = scripted(memory={"persistent_store": redis_url})
    agent.chat("one", "ada"), agent.chat("two", "ada")
    redis_server.do("LSET", agent.memory.history("ada").key, 2, record)
    for read in lambda: agent.chat("three", "ada"), lambda: agent.memory.export("ada"):
        with pytest.raises(StoreError, match=cause):
            read()
    assert len(model.prompts) == 2
    agent.memory.forget("ada")
    assert redis_server.do("KEYS", "*") == [b"coldagent:{:ada}:forgotten:"]


def test_a_file_that_is_not_a_database_is_left_alone():
    Path("notes.txt").write_text("my notes " * 99)
    with pytest.raises(StoreError, match="not a database"):
        scripted(memory={"persistent_store": "sqlite:///notes.txt"})[0].chat("hi")
    assert Path("notes.txt").read_text() == "my notes " * 99


def test_a_wrong_redis_password_is_not_shown():
    with servers.Redis("--requirepass", "right") as server:
        agent, _ = scripted(memory={"persistent_store": server.url.replace("//", "//:wrong-one@")})
        with agent, pytest.raises(StoreError, match="Authentication") as raised:
            agent.chat("hi")
    assert "wrong-one" not in str(raised.value)


def test_memcached_refusing_a_large_value_is_an_error_and_loses_nothing():
    with servers.Memcached("-I", "64k", "-o", "slab_chunk_max=16384") as server:
        agent, _ = scripted(["a", "b"], memory={"persistent_store": server.url})
        with agent:
            agent.chat("small")
            with pytest.raises(StoreError, match="too large") as raised:
                agent.chat("x" * 2_000_000)
            assert (raised.value.response.message, stored(agent)) == ("b", ["small", "a"])


def test_memcached_takes_a_ttl_of_over_thirty_days(memcached_url, name):
    agent, _ = scripted(memory={"persistent_store": memcached_url, "ttl": 90 * 86400}, name=name)
    agent.chat("hello")
    assert len(stored(agent)) == 2


def test_sqlite_is_private_and_really_removes_expired_rows():
    agent, _ = scripted(memory={"persistent_store": "sqlite:///chats.db", "ttl": 0.05})
    with agent:
        agent.chat("passing", "ada")
        time.sleep(0.1)
        agent.chat("later", "bob")
        assert {os.stat(file).st_mode & 0o777 for file in Path().glob("chats.db*")} == {0o600}
    with closing(sqlite3.connect("chats.db")) as database:
        assert database.execute("SELECT count(*) FROM coldagent_records").fetchone() == (2,)
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert b"passing" not in Path("chats.db").read_bytes()


def test_an_apps_async_redis_client_serves_async_calls_only(redis_url):
    async def scenario():
        async with redis.asyncio.from_url(redis_url) as client:
            agent, _ = scripted(memory={"persistent_store": client})
            await agent.achat("hello")
            with pytest.raises(StoreError, match="only async"):
                agent.chat("hello")
            return await agent.memory.history().aget_messages()

    assert len(asyncio.run(scenario())) == 2


def test_a_custom_history_that_is_async_only():
    engine = create_async_engine("sqlite+aiosqlite:///chats.db", poolclass=NullPool)
    agent, _ = scripted(
        memory={"persistent_store": lambda id_: stock.SQLChatMessageHistory(id_, connection=engine)}
    )
    asyncio.run(agent.achat("one", "ada")), agent.chat("two", "ada")
    assert stored(agent, "ada")[::2] == ["one", "two"]


def test_a_custom_store_that_fails_gives_a_store_error():
    with pytest.raises(StoreError, match="AttributeError"):
        scripted(memory={"persistent_store": lambda session: None})[0].chat("hi")


def test_sqlite_forget_says_so_when_a_reader_keeps_the_old_pages(sqlite_url):
    with scripted(memory={"persistent_store": sqlite_url})[0] as agent:
        agent.chat("tulip", "ada")
        with closing(sqlite3.connect("chats.db")) as backup:
            backup.execute("BEGIN").execute("SELECT * FROM coldagent_records")
            with pytest.raises(StoreError, match="Call forget again"):
                agent.memory.forget("ada")
        agent.memory.forget("ada")
        assert b"tulip" not in Path("chats.db").read_bytes() + Path("chats.db-wal").read_bytes()


def test_cleared_conversations_do_not_fill_memcacheds_index(memcached_url, name):
    agent, _ = scripted(memory={"persistent_store": memcached_url}, name=name)
    agent.chat("hello", "ada", conversation="kept")
    for number in range(400):  # these names would overflow an item of 1 MB
        agent.chat("hello", "ada", conversation=(long := f"{number}" + "🧠" * 250))
        agent.memory.clear("ada", long)
    assert agent.memory.conversations("ada") == ["kept"]
