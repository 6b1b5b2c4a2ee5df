"""What only PostgreSQL needs, and what the two SQL stores share."""

import asyncio
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from coldagent import ConfigError, StoreError
from coldagent.flow import stream
from coldagent.stores.contract import SHARED, Address
from coldagent.stores.sql import store as sql
from coldagent.stores.sql.postgres import PostgresStore
from coldagent.stores.sql.sqlite import SQLiteStore
from coldagent.testing import StoreContract
from harness import faults, servers
from harness.proxy import Proxy
from tests.support.helpers import scripted, stored


def agent_on(url, name=None, **memory):
    return scripted(memory={"persistent_store": url, **memory}, name=name)[0]


def through(proxy, url):
    return url.replace(f":{proxy.target_port}/", f":{proxy.port}/")


@pytest.fixture(scope="module")
def bouncer_url(postgres_server):
    with servers.PgBouncer(postgres_server) as bouncer:
        yield bouncer.url


class TestPgBouncer(StoreContract):
    @pytest.fixture
    def store(self, bouncer_url):
        return bouncer_url


def test_a_crowd_behind_pgbouncer_loses_nothing(bouncer_url):
    assert faults.crowd(bouncer_url, turns=128, users=4) == {"stored": 128, "lost": 0}


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg2", "postgresql+asyncpg"])
def test_other_spellings_reach_the_same_data(postgres_url, scheme):
    with agent_on(postgres_url) as one, agent_on(postgres_url.replace("postgresql", scheme)) as two:
        one.chat("hello")
        assert stored(two)[0] == "hello"


@pytest.mark.parametrize("rest", ["a:hu@sh@", "a:hu/sh@", "a:hush%zz@", "a:hush@127.0.0.1?x="])
def test_a_bad_url_does_not_show_its_password(rest):
    with pytest.raises(ConfigError, match="percent-encode") as raised:
        agent_on(f"postgresql://{rest}127.0.0.1/chats")
    assert not any(part in str(raised.value) for part in ("hu", "sh@"))


def test_workers_that_start_together_all_get_tables(postgres_url):
    def work(number):
        time.sleep(max(0, start - time.time()))
        agent_on(postgres_url).chat("hello", number)

    start = time.time() + 0.5
    faults.join([faults.fork(work, number) for number in range(6)], 60)
    with agent_on(postgres_url) as agent:
        assert [len(stored(agent, number)) for number in range(6)] == [2] * 6


def test_a_role_that_may_not_create_tables_is_told_what_to_run(postgres_server, postgres_url, name):
    postgres_server.do(f"CREATE ROLE r{name} LOGIN; GRANT USAGE ON SCHEMA s{name} TO r{name}")
    with agent_on(postgres_url.replace("//postgres@", f"//r{name}@")) as agent:
        with pytest.raises(StoreError, match="may not create") as raised:
            agent.chat("hello")
        with psycopg.connect(postgres_url) as administrator:
            administrator.execute(str(raised.value).partition("\n")[2])
        agent.chat("hello", "ada")
        agent.preferences.update("ada", {"size": 42})
        assert stored(agent, "ada")[0] == "hello"
        agent.memory.forget("ada")


def test_any_text_and_the_longest_names_are_stored(postgres_url):
    chance = random.Random(0)  # random, or the index would compress them
    long = "".join(chr(chance.randrange(0x10000, 0x30000)) for _ in range(254))
    with agent_on(postgres_url) as agent:
        for end in "ab":
            agent.chat(f"\0 %s :now {end}", long + end, conversation=long + end)
            agent.preferences.update(long + end, {"\0": end})
        for end in "ab":
            assert agent.memory.conversations(long + end) == [long + end]
            assert agent.memory.history(long + end, long + end).messages[0].text[-1] == end
            assert agent.preferences.get(long + end) == {"\0": end}


def test_expired_rows_go_with_the_next_write(postgres_server, postgres_url, name):
    with agent_on(postgres_url, ttl=0.05) as passing, agent_on(postgres_url) as lasting:
        passing.chat("passing", "ada")
        time.sleep(0.1)
        assert stored(passing, "ada") == []
        lasting.chat("later", "bob")
    assert postgres_server.do(f"SELECT count(*) FROM s{name}.coldagent_records") == [(2,)]


def test_a_turn_takes_three_round_trips(postgres_server, postgres_url):
    with Proxy(postgres_server.port) as proxy, agent_on(through(proxy, postgres_url)) as agent:
        for _ in range(15):
            agent.chat("until it trims")
        before = proxy.round_trips
        agent.chat("hello")
        assert proxy.round_trips - before == 3


def test_a_commit_whose_reply_is_lost_stores_one_turn(postgres_server, postgres_url, respond):
    with Proxy(postgres_server.port) as proxy, agent_on(through(proxy, postgres_url)) as agent:
        respond(agent, "one")
        proxy.cut_after = b"COMMIT\0"
        respond(agent, "two")
        assert (proxy.cuts, stored(agent)[::2]) == (1, ["one", "two"])


def test_a_burst_queues_and_cut_connections_go_unnoticed(postgres_server, postgres_url):
    async def bursts():
        for _ in range(2):
            await asyncio.gather(*(agent.achat("hello", user % 50) for user in range(200)))
            postgres_server.cut_clients()

    with agent_on(postgres_url, max_messages=100) as agent, ThreadPoolExecutor(20) as threads:
        asyncio.run(bursts())
        for _ in range(2):
            list(threads.map(lambda user: agent.chat("hello", user), range(50)))
            postgres_server.cut_clients()
        assert {len(stored(agent, user)) for user in range(50)} == {20}


def test_a_frozen_server_is_an_error_and_the_agent_recovers(postgres_server, postgres_url):
    with agent_on(postgres_url) as agent:
        agent.chat("one")
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'coldagent'"
        backends = [pid for (pid,) in postgres_server.do(query)]
        for pid in backends:
            os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(StoreError, match="no reply"):
                agent.chat("lost")
        finally:
            for pid in backends:
                os.kill(pid, signal.SIGCONT)
        agent.chat("two")
        assert stored(agent)[::2] == ["one", "two"]


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_users_are_listed_in_batches(request, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "_USERS_PER_BATCH", 2)
    url = request.getfixturevalue(f"{kind}_url")
    store = PostgresStore(url) if kind == "postgres" else SQLiteStore(tmp_path / "chats.db")
    with agent_on(store, "a") as agent:
        for user in "ada", "bob", "cy":
            for conversation in "xyz":
                agent.chat("hello", user, conversation=conversation)
        agent.preferences.update("dee", {"size": 42})
        agent_on(store, "a", per_user=False).chat("hello", "eve")
        agent_on(store, "ab").chat("hello", "other")
        agent_on(store, "a", ttl=0.01).chat("hello", "expired")
        time.sleep(0.02)
        users = {Address("a", user) for user in ("ada", "bob", "cy", "dee", SHARED)}
        assert set(stream(store.users("a"))) == users
