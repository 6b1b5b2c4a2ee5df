"""Redis while it is resharded, fails over, is flooded or is listed."""

import asyncio
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import redis

from coldagent import StoreError, flow
from coldagent.stores.contract import SHARED, Address
from coldagent.stores.redis.clients import AppClient, UrlClients
from coldagent.stores.redis.store import RedisStore
from harness import servers
from harness.proxy import Proxy
from tests.support.helpers import ROOT, exchanges, scripted, stored


def on(url, name=None, **memory):
    return scripted(memory={"persistent_store": url, **memory}, name=name)[0]


def every_operation(agent):
    agent.memory.forget("ada"), agent.memory.clear("ada")
    for name in None, None, None, "work":
        agent.chat("hello", "ada", conversation=name)
    asyncio.run(agent.achat("hello", "ada"))
    agent.preferences.update("ada", {"units": "metric"})
    agent.memory.undo("ada")
    assert agent.memory.conversations("ada") == [None, "work"]
    agent.memory.forget("ada")
    assert stored(agent, "ada") == []


def listed(clients, agent):
    async def in_a_loop():
        return {each async for each in flow.astream(store.users(agent))}

    store = RedisStore(clients)
    found = set(flow.stream(store.users(agent)))
    assert asyncio.run(in_a_loop()) == found
    store.disconnect()
    return found


def test_scripts_touch_only_the_keys_that_they_declare(redis_server, redis_url):
    with redis_server.client() as client, client.monitor() as monitor:
        with on(redis_url, max_messages=4, ttl=60) as agent:
            every_operation(agent)
        redis_server.do("ECHO", "done")
        touched, declared = set(), set()
        while (line := monitor.next_command())["command"] != "ECHO done":
            words = line["command"].split(" ")
            if line["client_type"] == "lua":
                keys = {word for word in words if word.startswith("coldagent:")}
                assert words[1] in keys <= declared
                touched |= {key.split(":")[3] for key in keys}
            elif words[0] == "EVALSHA":
                declared = set(words[3 : 3 + int(words[2])])
    assert touched >= {"chat", "summary", "first", "index", "expiries", "profile", "cleared"}


def owner(nodes):
    (node,) = (node for node in nodes if node.do("KEYS", "*"))
    return node, node.do("CLUSTER", "KEYSLOT", node.do("KEYS", "*")[0])


@pytest.mark.parametrize(
    ("call", "is_new"),
    [*product(["chat", "achat"], [False, True]), ("clear", False), ("forget", False)],
)
def test_a_call_waits_while_its_slot_moves_to_a_node_added_since(call, is_new):
    with servers.cluster(spare=1) as (url, nodes), on(url, max_messages=2) as agent:
        agent.memory.forget("ada"), agent.memory.clear("ada")  # so that every key exists
        agent.chat("one", "ada"), agent.chat("two", "ada")
        agent.preferences.update("ada", {"units": "metric"})
        source, slot = owner(nodes)
        if is_new:
            source.do("FLUSHALL")
        ids = [node.do("CLUSTER", "MYID") for node in (source, nodes[3])]
        servers.wait_until(lambda: nodes[3].do("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0]))
        servers.wait_until(lambda: source.do("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1]))
        with ThreadPoolExecutor() as pool:
            moved = pool.submit(
                lambda: time.sleep(1.5) or servers.move_slot(nodes, slot, source, nodes[3], 0.2)
            )
            if call == "achat":
                asyncio.run(agent.achat("three", "ada"))
            elif call in ("clear", "forget"):
                getattr(agent.memory, call)("ada")
            else:
                agent.chat("three", "ada")
            moved.result()
        assert stored(agent, "ada")[:1] == ([] if call in ("clear", "forget") else ["three"])
        assert owner(nodes) == (nodes[3], slot)


def test_a_failover_behind_one_address_reconnects():
    async def scenario():
        await asyncio.gather(*(agent.achat("before", f"user{n}") for n in range(20)))
        agent.chat("before", "ada")
        servers.wait_until(lambda: sorted(new.do("KEYS", "*")) == sorted(old.do("KEYS", "*")))
        new.do("REPLICAOF", "NO", "ONE"), old.do("REPLICAOF", "127.0.0.1", new.port)
        address.target_port = new.port
        agent.chat("after", "ada")
        await asyncio.gather(*(agent.achat("after", f"user{n}") for n in range(20)))

    with (
        servers.Redis("--repl-diskless-sync-delay", 0) as old,
        servers.Redis("--replicaof", "127.0.0.1", old.port) as new,
        Proxy(old.port) as address,
        on(f"redis://127.0.0.1:{address.port}") as agent,
        on(new.url) as direct,
    ):
        asyncio.run(scenario())
        for user in "ada", *(f"user{n}" for n in range(20)):
            assert stored(direct, user)[::2] == ["before", "after"]


def test_the_documented_acl_is_enough_on_cluster():
    row = re.search(r"Use an ACL user.*", (ROOT / "docs/stores.md").read_text())[0]
    rules = " ".join(re.findall(r"`(.*?)`", row)).replace("\\|", "|")
    with servers.cluster() as (url, nodes):
        for node in nodes:
            node.do("ACL", "SETUSER", "app", "on", ">secret", *rules.split())
        with on(url := url.replace("//", "//app:secret@"), "shop") as agent:
            every_operation(agent)
            source, slot = owner(nodes)
            servers.move_slot(nodes, slot, source, next(n for n in nodes if n is not source))
            agent.chat("hello", "ada")
            assert listed(UrlClients(url), "shop") == {Address("shop", "ada")}
        assert [node.do("ACL", "LOG") for node in nodes] == [[]] * 3


async def flood(agent, turns):
    calls = (agent.achat("hello", f"user{number}") for number in range(turns))
    return await asyncio.gather(*calls, return_exceptions=True)


def test_a_burst_queues_for_longer_than_the_timeout(redis_server, redis_url):
    with Proxy(redis_server.port) as proxy:
        proxy.delay = 0.03  # 4,000 commands, 32 at a time, take 3.75 seconds
        with on(f"redis://127.0.0.1:{proxy.port}?socket_timeout=0.5") as agent:
            results = asyncio.run(flood(agent, 2000))
    assert {getattr(each, "message", each) for each in results} == {results[0].message}
    assert len(redis_server.do("KEYS", "*:chat:")) == 2000


def test_a_busy_event_loop_is_not_a_timeout(redis_url):
    async def scenario():
        await agent.achat("one")
        turn = asyncio.create_task(agent.achat("two"))
        await asyncio.sleep(0)
        time.sleep(1)
        await turn

    with on(f"{redis_url}?socket_timeout=0.3") as agent:
        asyncio.run(scenario())
        assert stored(agent)[::2] == ["one", "two"]


def test_a_frozen_server_fails_the_whole_queue_at_once_and_then_recovers():
    async def scenario():
        server.process.send_signal(signal.SIGSTOP)
        results = await flood(agent, 500)
        server.process.send_signal(signal.SIGCONT)
        return results, proxy.connections, await agent.achat("again")

    with (
        servers.Redis() as server,
        Proxy(server.port) as proxy,
        on(f"redis://127.0.0.1:{proxy.port}?socket_timeout=0.5") as agent,
    ):
        results, connections, _ = asyncio.run(scenario())
    assert all(isinstance(each, StoreError) and "Timeout" in str(each) for each in results)
    assert connections <= 32  # no second batch waited out a timeout of its own


def test_expired_names_leave_the_index_with_the_users_next_turn(redis_server, redis_url):
    with on(redis_url) as lasting, on(redis_url, ttl=0.5) as brief:
        lasting.chat("hello", "ada", conversation="kept")
        for number in range(40):
            brief.chat("hello", "ada", conversation=f"brief{number}")
        servers.wait_until(lambda: not redis_server.do("KEYS", "*brief*"))
        time.sleep(0.01)
        lasting.chat("again", "ada", conversation="kept")
    assert redis_server.do("ZRANGE", "coldagent:{:ada}:index:", 0, -1) == [b"kept"]
    assert not redis_server.do("KEYS", "*expiries*")


@pytest.mark.parametrize("kind", ["redis", "memcached"])
def test_undo_moves_no_more_with_100_000_messages(request, kind, name):
    url, moved = request.getfixturevalue(f"{kind}_url"), []
    port = url.rpartition(":")[2]
    with (
        Proxy(int(port)) as proxy,
        on(url.replace(port, str(proxy.port)), name, keep_messages="all") as agent,
    ):
        for user, turns in ("few", 10), ("many", 50_000):
            agent.memory.history(user).add_messages(exchanges(*map(str, range(turns))))
            before = proxy.bytes
            assert agent.memory.undo(user)[0].text == str(turns - 1)
            moved.append(proxy.bytes - before)
    assert moved[1] < (2 * moved[0] if kind == "redis" else 400_000)  # of 10 MB


@pytest.mark.parametrize("kind", ["redis", "sentinel", "cluster"])
def test_users_are_those_with_data(request, kind, name):
    url = request.getfixturevalue(f"{kind}_url")
    with on(url, name) as agent, on(url, name + "x") as other, on(url, name, ttl=0.01) as brief:
        for number in range(600):
            agent.chat("hello", f"user{number}", conversation="work")
        agent.preferences.update("a:b*", {"units": "metric"})
        other.chat("hello", "another agent's"), brief.chat("hello", "expired")
        agent.memory.forget("user0"), agent.memory.clear("user1", "work")
        with on(url, name, per_user=False) as shared:
            shared.chat("hello", "cy"), shared.preferences.update("cy", {"units": "metric"})
    time.sleep(0.02)
    expected = {Address(name, f"user{number}") for number in range(2, 600)}
    expected |= {Address(name, "a%3Ab%2A"), Address(name, SHARED), Address(name, SHARED, "", "cy")}
    assert listed(UrlClients(url), name) == expected
    assert listed(UrlClients(url), "*") == set()


def test_users_through_an_apps_decoding_client(redis_server, redis_url):
    with redis.from_url(redis_url, decode_responses=True) as client:
        on(client).chat("hello", "ada")
        assert listed(AppClient(client), "") == {Address("", "ada")}


def test_a_user_who_moves_to_a_scanned_node_is_still_listed():
    with servers.cluster() as (url, nodes), on(url) as agent:
        for number in range(30):
            agent.chat("hello", f"user{number}")
        store = RedisStore(UrlClients(url))
        users = flow.stream(store.users(""))
        found = {next(users)}
        first, *_, last = sorted(nodes, key=lambda node: node.port)
        slot = last.do("CLUSTER", "KEYSLOT", last.do("KEYS", "*")[0])
        servers.move_slot(nodes, slot, last, first)
        assert len({*found, *users}) == 30
        store.disconnect()
