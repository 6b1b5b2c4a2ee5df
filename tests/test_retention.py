"""Size never deletes, and retention belongs to the conversation."""

import json
from collections import Counter

import jsonschema
import pytest
from langchain_core.messages import BaseMessage

from coldagent import Agent, ConfigError, StoreError
from coldagent.config.file_schema import agent_file_schema
from coldagent.prompt import budget
from coldagent.stores.in_process import InProcessStore
from coldagent.stores.redis.message_list import RedisList
from coldagent.stores.sql.sqlite import SQLiteStore
from coldagent.testing import ScriptedChatModel, tool_call
from coldagent.turn.with_history import TurnWithHistory
from tests.support.helpers import FILLER, exchanges, scripted, sent, stored

LONG = "Start. " + "word " * 5000 + "End."


@pytest.fixture
def make(store_url, name):
    def make(replies=None, tools=(), **memory):
        memory["persistent_store"] = store_url
        return scripted(replies, memory=memory, name=name, tools=list(tools))[0]

    return make


def look(size: int) -> str:
    """Look something up."""
    return "word " * size


def test_one_long_answer_deletes_nothing_and_is_sent_abridged(make):
    agent = make([LONG, "ok"], max_tokens=4000)
    agent.memory.history().add_messages(exchanges(*FILLER[:30]))
    agent.chat("Write")
    assert all(part in sent(agent, "next") for part in ("Start.", "End.", FILLER[29]))
    assert agent.preview("next").tokens <= 4000
    agent.chat("Thanks")
    assert (len(stored(agent)), stored(agent)[61]) == (64, LONG)


@pytest.mark.parametrize("calls", [16, 40])
def test_many_tool_calls_leave_earlier_turns(make, calls):
    agent = make([[tool_call("look", size=1) for _ in range(calls)], "Found.", "ok"], [look])
    agent.memory.history().add_messages(exchanges(*FILLER[:4]))
    agent.chat("Look"), agent.chat("Thanks")
    assert len(stored(agent)) == 8 + calls + 3 + 2
    assert FILLER[0] in sent(agent, "next")


def test_a_long_result_is_stored_whole(make):
    agent = make([tool_call("look", size=50_000), "ok"], [look], max_tokens=500, keep_messages=99)
    agent.chat("Look")
    assert stored(agent)[2] == look(50_000)


@pytest.mark.parametrize(("keep", "left"), [(1000, 802), ("all", 802), (800, 800)])
@pytest.mark.parametrize("keys", [{}, {"max_tokens": 100}, {"evict_to": 4}])
def test_an_agent_that_states_no_limit_leaves_the_archive(make, keep, left, keys):
    make(keep_messages=keep).memory.history().add_messages(exchanges(*map(str, range(400))))
    script = make(**keys)
    script.chat("hi")
    assert len(stored(script)) == left
    make(keep_messages=30).chat("hi")
    assert len(stored(script)) == 30


def test_expiry_stays_until_a_writer_says_never(redis_server, redis_url):
    def expiries(**keys):
        scripted(memory={"persistent_store": redis_url, **keys})[0].chat("hi", "ada")
        return {redis_server.do("TTL", key) > 0 for key in redis_server.do("KEYS", "*")}

    assert [expiries(ttl=900), expiries()] == [{True}, {True}]
    assert [expiries(ttl="never"), expiries()] == [{False}, {False}]


@pytest.mark.parametrize("key", ["persistent_store", "encryption_key", "redact", "ttl"])
@pytest.mark.parametrize("unset", [None, ""])
def test_an_unset_value_is_not_a_choice(tmp_path, key, unset):
    with pytest.raises(ConfigError, match=key):
        scripted(memory={key.upper(): unset})
    (tmp_path / "a.json").write_text(json.dumps({"chat_memory": {key: unset}}))
    (tmp_path / "b.json").write_text(json.dumps({"chat_memory": {"max_messages": 4}}))
    for file, keys in ("a.json", {}), ("b.json", {"chat_memory": {key: unset}}):
        with pytest.raises(ConfigError, match=key):
            Agent.from_file(file, chat_model=ScriptedChatModel(), **keys)


@pytest.mark.parametrize("is_named", [True, False])
def test_process_memory_without_limits_from_a_file(tmp_path, name, is_named):
    memory = {"persistent_store": f"memory://{name * is_named}", "keep_messages": "all"}
    described = {"chat_memory": memory | {"ttl": "never"}}
    jsonschema.validate(described, agent_file_schema())
    (tmp_path / "a.json").write_text(json.dumps(described))
    one, other = (Agent.from_file("a.json", chat_model=ScriptedChatModel()) for _ in range(2))
    one.memory.history().add_messages(exchanges(*FILLER))
    assert (len(stored(one)), len(stored(other))) == (120, 120 * is_named)


def test_process_memory_is_bounded_in_bytes(caplog):
    agent, _ = scripted(lambda _: "ok", memory={"persistent_store": InProcessStore(9, 25_000)})
    for user in "abc":
        agent.chat("x" * 10_000, user)
    with pytest.raises(StoreError, match="25,000 bytes"):
        agent.chat("x" * 20_000, "c")
    assert [len(stored(agent, user)) for user in "abc"] == [0, 2, 2]
    assert "25000 bytes" in caplog.text


def test_undo_reads_no_more_of_a_long_log(redis_server, redis_url, sqlite_url, monkeypatch):
    read, page = [], SQLiteStore.read

    def counted(*args):
        found = yield from page(*args)
        read.extend(found.records)
        return found

    def traffic():
        return redis_server.do("INFO", "stats")["total_net_output_bytes"] + sum(map(len, read))

    def cost(url, turns):
        agent, _ = scripted(memory={"persistent_store": url, "keep_messages": "all"})
        agent.memory.history(turns).add_messages(exchanges(*["hello"] * turns))
        before = traffic()
        assert len(agent.memory.undo(turns)) == 2
        return traffic() - before

    monkeypatch.setattr(SQLiteStore, "read", counted)
    for url in redis_url, sqlite_url:
        assert cost(url, 2000) < 2 * cost(url, 10)


def test_a_turn_on_redis_runs_through_the_langchain_classes(ask, redis_url, monkeypatch):
    calls, trimmed = Counter(), []

    def spy(owner, method):
        def counted(*args, **kwargs):
            calls[owner, method] += 1
            trimmed.extend(args[0] if owner is budget else ())
            return original(*args, **kwargs)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, counted)

    agent, _ = scripted(memory={"persistent_store": redis_url})
    agent.chat("one", "ada")
    spy(RedisList, "read"), spy(RedisList, "write"), spy(budget, "trim_messages")
    spy(TurnWithHistory, "turn"), spy(TurnWithHistory, "_merge_configs")
    ask(agent, "two", "ada")
    assert calls[RedisList, "read"] == calls[RedisList, "write"] == 1
    assert calls[TurnWithHistory, "turn"] + calls[TurnWithHistory, "_merge_configs"] == 1
    assert {m.text for m in trimmed if isinstance(m, BaseMessage)} == {"one", "You said: one"}


def test_an_agent_that_does_not_summarise_leaves_the_turns_that_wait_for_a_summary(name):
    memory = {"persistent_store": f"memory://{name}"}
    failing = {"chat_model": scripted(lambda prompt: OSError())[1]}
    app, _ = scripted(memory=memory | {"summarize": failing})
    for number in range(30):
        app.chat(f"fact{number}")
    scripted(memory=memory)[0].chat("from a script")
    assert len(stored(app)) == 60
