"""Copying LangChain's own histories with `memory.move_in`."""

import asyncio
from urllib.parse import unquote

import pytest
import redis
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from sqlalchemy import create_engine

from coldagent import Agent, RequestError
from tests.support.stock import (
    FileChatMessageHistory,
    RedisChatMessageHistory,
    SQLChatMessageHistory,
)


def agent_on(store, **memory):
    model = FakeListChatModel(responses=["ok"])
    return Agent(chat_model=model, chat_memory={"persistent_store": store, **memory})


def say(history, *texts):
    for text in texts:
        history.add_messages([HumanMessage(text), AIMessage("ok")])
    return history


def asked(agent, *where):
    return [m.text for m in agent.memory.history(*where).messages if m.type == "human"]


@pytest.fixture
def client(redis_url):
    with redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def engine():
    engine = create_engine("sqlite:///old.db")
    yield engine
    engine.dispose()


def test_repeating_stores_each_message_once_and_in_order(store_url, redis_url, name):
    old = say(RedisChatMessageHistory(name, redis_url), "yes", "yes", "yes")
    old.add_user_message("unanswered")
    agent = agent_on(store_url, max_messages=2)
    assert agent.memory.move_in(redis_url) == 7
    assert agent.memory.move_in(redis_url) == 0
    agent.chat("here", name)
    old.add_ai_message("late")
    say(old, "yes")
    assert asyncio.run(agent.memory.amove_in(redis_url)) == 3
    agent.chat("again", name)
    assert agent.memory.move_in(old, name) == 0
    texts = [m.text for m in agent.memory.history(name).messages]
    assert texts == [*(m.text for m in old.messages), "here", "ok", "again", "ok"]
    assert len(old.messages) == 10


@pytest.mark.parametrize("kind", ["sql", "file"])
def test_any_history_goes_before_what_was_said_here(kind, engine, sqlite_url):
    old = SQLChatMessageHistory("s", connection=engine)
    old = say(old if kind == "sql" else FileChatMessageHistory("old.json"), "a", "b")
    agent = agent_on(sqlite_url)
    agent.chat("here", "ada", conversation="trip")
    assert [agent.memory.move_in(old, "ada", conversation="trip") for _ in "12"] == [4, 0]
    assert asked(agent, "ada", "trip") == ["a", "b", "here"]


def test_trimmed_turns_do_not_come_back(redis_url):
    say(RedisChatMessageHistory("ada", redis_url), *"abcd")
    agent = agent_on(redis_url, max_messages=4, keep_messages=4)
    agent.memory.move_in(redis_url)
    assert asked(agent, "ada") == ["c", "d"]
    for text in "xyz":
        agent.chat(text, "ada")
        assert agent.memory.move_in(redis_url) == 0
    assert asked(agent, "ada") == ["y", "z"]


@pytest.mark.parametrize(("ttl", "left", "after_a_turn"), [("never", -1, -1), (9000, 500, 9000)])
def test_a_list_keeps_its_remaining_expiry_until_a_turn(redis_url, client, ttl, left, after_a_turn):
    say(RedisChatMessageHistory("ada/trip", redis_url, key_prefix="[a]:", ttl=500), "a")
    agent = agent_on(redis_url, ttl=ttl)
    agent.memory.move_in(redis_url, key_prefix="[a]:", owner=lambda id_: id_.split("/"))
    key = "coldagent:{:ada}:chat:trip"
    assert client.ttl(key) == pytest.approx(left, rel=0.2)
    agent.chat("here", "ada", conversation="trip")
    assert client.ttl(key) == pytest.approx(after_a_turn, rel=0.2)


def test_an_expiry_that_no_turn_would_renew_is_an_error(redis_url):
    say(RedisChatMessageHistory("ada", redis_url, ttl=500), "a")
    with pytest.raises(RequestError, match=r"Set chat_memory\.ttl"):
        agent_on(redis_url).memory.move_in(redis_url)


def test_a_summarised_conversation_goes_on_after_a_later_run(redis_url):
    old = say(RedisChatMessageHistory("ada", redis_url), *"abcd")
    agent = agent_on(redis_url, max_messages=4, summarize=True)
    for text in "xyz":
        agent.memory.move_in(redis_url)
        agent.chat(text, "ada")
        say(old, text.upper())
    assert asked(agent, "ada") == list("abcdXYxyz")
    assert agent.memory.export("ada")["conversations"][0]["summary"]


def test_bad_lists_are_named_and_the_rest_are_copied(redis_url, client):
    client.lpush("message_store:a", "secret text")
    client.set("message_store:b", "secret text")
    say(RedisChatMessageHistory("c", redis_url), "fine")
    agent = agent_on(redis_url)
    with pytest.raises(RequestError, match=r"(?s)2 list.*store:a.*store:b") as raised:
        agent.memory.move_in(redis_url)
    assert "secret" not in str(raised.value)
    assert asked(agent, "c") == ["fine"]


def test_a_list_that_began_again_is_an_error(redis_url):
    old, agent = say(RedisChatMessageHistory("ada", redis_url), "a"), agent_on(redis_url)
    agent.memory.move_in(redis_url)
    old.clear()
    say(old, "b")
    with pytest.raises(RequestError, match="no longer starts with"):
        agent.memory.move_in(redis_url)
    assert asked(agent, "ada") == ["a"]


def test_redaction_and_encryption_apply(redis_url, client):
    say(RedisChatMessageHistory("ada", redis_url), "Write to ada@example.com")
    agent = agent_on(redis_url, redact=True, encryption_key="A" * 43)
    assert [agent.memory.move_in(redis_url) for _ in "12"] == [2, 0]
    (text,) = asked(agent, "ada")
    assert text.startswith("Write to")
    assert "example.com" not in text
    records = client.lrange("coldagent:{:ada}:chat:", 0, -1)
    assert records
    assert b"Write to" not in b"".join(records)


def test_a_custom_store_finds_old_sessions_once_it_decodes_ids(engine):
    def history(id_):
        return SQLChatMessageHistory(id_, connection=engine)

    say(history("auth0|123"), "old")
    say(history("a-1@b.c"), "plain")
    assert asked(agent_on(history), "a-1@b.c") == ["plain"]
    assert asked(agent_on(history), "auth0|123") == []
    assert asked(agent_on(lambda id_: history(unquote(id_))), "auth0|123") == ["old"]
