"""A store waits as long as it is told to, and no retry goes on forever."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle

import pymemcache
import pytest

from coldagent import ConfigError, StoreError
from coldagent.stores.memcached import items as memcached_items
from coldagent.stores.redis import clients as redis_clients
from coldagent.stores.redis import store as redis
from coldagent.stores.sql import postgres
from harness import servers
from harness.proxy import Proxy
from tests.support.dumps import dump_memcached
from tests.support.helpers import scripted, stored


def on(url):
    return scripted(memory={"persistent_store": url})[0]


@pytest.fixture
def impatient(monkeypatch):
    """Shortens PostgreSQL's default wait to 2 seconds, the least that libpq takes."""
    monkeypatch.setattr(postgres, "TIMEOUT_SECONDS", 2)


@pytest.mark.parametrize("where", ["url", "environment"])
def test_postgres_waits_for_its_connect_timeout(
    postgres_server, postgres_url, impatient, monkeypatch, where
):
    if where == "url":
        postgres_url += "&connect_timeout=30"
    else:
        monkeypatch.setenv("PGCONNECT_TIMEOUT", "30")
    with (
        Proxy(postgres_server.port) as proxy,
        on(postgres_url.replace(f":{postgres_server.port}/", f":{proxy.port}/")) as agent,
        ThreadPoolExecutor() as threads,
    ):
        proxy.accept_delay = 2.5
        turn = threads.submit(agent.chat, "hello", "ada")
        asyncio.run(agent.achat("hello", "bob"))
        turn.result()
        assert stored(agent, "ada")[0] == stored(agent, "bob")[0] == "hello"


def test_postgres_waits_as_long_for_a_reply(postgres_server, postgres_url, impatient):
    with on(f"{postgres_url}&connect_timeout=30&application_name=sleeper") as agent:
        agent.chat("one")
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'sleeper'"
        backends = [pid for (pid,) in postgres_server.do(query)]

        def send(number):
            for pid in backends:
                with suppress(ProcessLookupError):  # the one that made the tables has left
                    os.kill(pid, number)

        send(signal.SIGSTOP)
        threading.Timer(2.5, send, [signal.SIGCONT]).start()
        agent.chat("two")
        assert stored(agent)[::2] == ["one", "two"]


def test_a_connect_timeout_that_is_no_number_is_refused(postgres_url):
    with pytest.raises(ConfigError, match="options"):
        on(f"{postgres_url}&connect_timeout=soon")


def test_memcached_without_compare_and_swap_is_an_error_and_stores_no_message():
    with servers.Memcached("-C") as server, on(server.url) as agent:
        with pytest.raises(StoreError, match="without -C"):
            agent.chat("tulip", "ada")
        with pytest.raises(StoreError, match="without -C"):
            agent.memory.forget("ada")
        assert "tulip" not in str(dump_memcached(server))


@pytest.mark.parametrize("erase", ["clear", "forget"])
def test_an_erasure_that_loses_every_swap_gives_up(monkeypatch, erase):
    with servers.Memcached() as server, on(server.url) as agent:
        agent.chat("hello", "ada")
        monkeypatch.setattr(memcached_items, "RETRY_SECONDS", 0.1)
        monkeypatch.setattr(pymemcache.PooledClient, "cas", lambda *args, **kwargs: False)
        with pytest.raises(StoreError, match="too busy"):
            getattr(agent.memory, erase)("ada")


def test_users_are_not_listed_without_one_whose_slot_is_half_moved(monkeypatch):
    with servers.cluster(spare=1) as (url, nodes), on(url) as agent:
        agent.chat("hello", "ada")
        (source,), target = [node for node in nodes if node.do("KEYS", "*")], nodes[3]
        keys = source.do("KEYS", "*")
        slot = source.do("CLUSTER", "KEYSLOT", keys[0])
        ids = [node.do("CLUSTER", "MYID") for node in (source, target)]
        servers.wait_until(lambda: target.do("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0]))
        servers.wait_until(lambda: source.do("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1]))
        source.do("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys)
        with monkeypatch.context() as patch:
            patch.setattr(redis_clients, "RETRY_SECONDS", 0.1)
            with pytest.raises(StoreError, match="--cluster fix"):
                list(agent.memory.users())
        with ThreadPoolExecutor() as threads:
            users = threads.submit(lambda: list(agent.memory.users()))
            servers.move_slot(nodes, slot, source, target, pause=0.3)
            assert users.result() == ["ada"]


def test_listing_users_gives_up_on_a_cluster_that_keeps_moving(monkeypatch):
    with servers.cluster() as (url, nodes), on(url) as agent:
        moves, scan = cycle([nodes[:2], nodes[1::-1]]), redis_clients.Clients.scan

        def scan_and_move(*args):  # once for each of three nodes, so each pass ends differently
            servers.move_slot(nodes, 0, *next(moves))
            return scan(*args)

        monkeypatch.setattr(redis, "RETRY_SECONDS", 0)
        monkeypatch.setattr(redis_clients.Clients, "scan", scan_and_move)
        with pytest.raises(StoreError, match="keeps moving"):
            list(agent.memory.users())
