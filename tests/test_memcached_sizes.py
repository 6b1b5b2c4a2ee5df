"""Memcached with more than fits in an item."""

import time
from contextlib import closing

import pymemcache
import pytest

from harness import faults, servers
from harness.proxy import Proxy
from tests.support.dumps import dump_memcached
from tests.support.helpers import KEY, exchanges, scripted, sent, stored

PADDING = " " + "x" * 3000


@pytest.fixture
def server():
    with servers.Memcached("-m", "256") as server:
        yield server


def on(url, **memory):
    return scripted(lambda prompt: "ok", memory={"persistent_store": url, **memory})[0]


def fill(agent, turns):
    questions = [f"tulip{number}{PADDING}" for number in range(turns)]
    agent.memory.history("ada").add_messages(exchanges(*questions))
    return stored(agent, "ada")


def parts(server):
    return {key: value for key, value in dump_memcached(server).items() if key.count(":") > 1}


def evict(server, word):
    with closing(pymemcache.Client(("127.0.0.1", server.port))) as client:
        (key,) = (key for key, value in parts(server).items() if word in value)
        client.delete(key, noreply=False)


def test_recall_goes_on_and_a_turn_moves_only_the_ends(server):
    with (
        Proxy(server.port) as proxy,
        on(f"memcached://127.0.0.1:{proxy.port}", recall=True, keep_messages=1000) as agent,
    ):
        for number in range(560):
            before = proxy.bytes
            agent.chat(f"tulip{number}{PADDING}", "ada")
            assert proxy.bytes - before < 600_000  # of 1.6 MB
        assert stored(agent, "ada")[::2] == [f"tulip{n}{PADDING}" for n in range(60, 560)]
        assert "tulip99 " in sent(agent, "What about tulip99?", "ada")
    assert "tulip59 " not in str(dump_memcached(server))


@pytest.mark.parametrize("keys", [{}, {"encryption_key": KEY}])
def test_a_message_larger_than_an_item(server, keys):
    with on(server.url, **keys) as agent:
        agent.chat(large := "é\n\1" * 400_000, "ada"), agent.chat("small", "ada")
        assert stored(agent, "ada") == [large, "ok", "small", "ok"]
        agent.memory.forget("ada")
    assert parts(server) == {}


def test_undo_goes_back_through_the_pages(server):
    with on(server.url, keep_messages="all") as agent:
        everything = fill(agent, 40)
        for left in reversed(range(40)):
            agent.memory.undo("ada")
            assert stored(agent, "ada") == everything[: 2 * left]
    assert "tulip" not in str(dump_memcached(server))


def test_an_index_larger_than_an_item(server):
    names = [f"{number}" + "🧠" * 250 for number in range(400)]
    with on(server.url) as agent:
        for name in names:
            agent.chat("tulip", "ada", conversation=name)
        assert agent.memory.conversations("ada") == names[::-1]
        agent.memory.forget("ada")
    assert (parts(server), "tulip" in str(dump_memcached(server))) == ({}, False)


def test_an_evicted_page_leaves_the_whole_turns_after_it(server, caplog):
    with on(server.url, keep_messages="all") as agent:
        everything = fill(agent, 100)
        evict(server, '"tulip50 ')
        left = stored(agent, "ada")
        assert 60 < len(left) < 100
        assert (left, len(left) % 2) == (everything[-len(left) :], 0)
        assert "evicted part of a conversation" in caplog.text
        agent.chat("next", "ada")
        assert stored(agent, "ada") == [*left, "next", "ok"]
    assert "tulip10 " not in str(dump_memcached(server))


def test_a_message_that_lost_a_part_is_never_served(server):
    with on(server.url) as agent:
        agent.chat("x" * 600_000 + "middle" + "x" * 600_000, "ada")
        evict(server, "middle")
        agent.chat("next", "ada")
        assert stored(agent, "ada") == ["next", "ok"]


@pytest.mark.parametrize("erase", ["clear", "forget"])
def test_erasure_finds_the_pages_of_a_writer_that_was_cut_off(server, erase):
    with Proxy(server.port) as proxy, on(f"memcached://127.0.0.1:{proxy.port}") as agent:
        proxy.cut_after = b'"tulip0 '  # the page is stored, and its writer starts again
        fill(agent, 1), agent.chat("tulip" * 100_000, "ada")
        proxy.cut_after = b'"daisy'
        agent.chat("daisy" * 100_000, "ada")
        assert (proxy.cuts, len(stored(agent, "ada"))) == (2, 6)
        getattr(agent.memory, erase)("ada")
    assert parts(server) == {}


def test_pages_live_as_long_as_their_conversation(server):
    with on(server.url, keep_messages="all", ttl=3) as agent:
        everything = fill(agent, 30)
        for _ in range(14):
            time.sleep(0.5)
            agent.chat("again", "ada")
        assert stored(agent, "ada")[:60] == everything
        servers.wait_until(lambda: not dump_memcached(server))


def test_processes_that_race_to_add_pages_lose_nothing_and_leave_none_over(server):
    def work(number):
        for turn in range(15):
            agent.chat(f"{number}.{turn} " + "x" * 40_000, "ada")

    with on(server.url, keep_messages="all") as agent:
        faults.join([faults.fork(work, number) for number in range(4)], 60)
        assert len(set(stored(agent, "ada")[::2])) == 60
        assert 59 <= len(parts(server)) <= 60
