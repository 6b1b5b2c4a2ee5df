"""What is at rest: encryption, redaction and erasure."""

import json
import re
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage

from coldagent import RequestError, StoreError
from coldagent.testing import ScriptedChatModel, tool_call
from harness import servers
from tests.support.dumps import dump_memcached, dump_postgres, dump_redis
from tests.support.helpers import KEY, OTHER_KEY, scripted, stored


@pytest.fixture(params=["redis", "postgres", "sqlite", "memcached"])
def at_rest(request):
    """A store's URL, and a function that gives every byte that it holds."""
    if request.param == "sqlite":
        yield (
            "sqlite:///chats.db",
            lambda: str([file.read_bytes() for file in Path().glob("chats.db*")]),
        )
    else:
        kind, dump = {
            "redis": (servers.Redis, dump_redis),
            "postgres": (servers.Postgres, dump_postgres),
            "memcached": (servers.Memcached, dump_memcached),
        }[request.param]
        with kind() as server:
            yield server.url, lambda: str(dump(server))


def fill(url, user, word, **memory):
    summary = {"chat_model": ScriptedChatModel(lambda prompt: f"{word} summary")}
    agent, _ = scripted(
        memory={"persistent_store": url, "max_messages": 2, "summarize": summary, **memory}
    )
    for name in None, None, "work":
        agent.chat(f"{word} message", user, conversation=name)
    agent.preferences.update(user, {f"{word} key": f"{word} value"})
    agent.system_message(f"{word} persona", user)
    return agent


def test_forget_leaves_nothing_of_the_user_and_touches_nobody_else(at_rest):
    url, everything = at_rest
    with fill(url, "user-ada", "tulip") as agent, fill(url, "user-bob", "daisy"):
        bob = agent.memory.export("user-bob")
        assert "tulip summary" in everything()
        agent.memory.forget("user-ada")
        assert not re.search("tulip|user-ada(?!}:forgotten)", everything())
        assert agent.memory.export("user-bob") == bob


def test_redis_is_never_scanned(redis_server, redis_url):
    redis_server.do("CONFIG", "RESETSTAT")
    memory = fill(redis_url, "ada", "tulip").memory
    memory.export("ada"), memory.undo("ada"), memory.clear("ada"), memory.forget("ada")
    commands = redis_server.do("INFO", "commandstats")
    assert "cmdstat_lrange" in commands
    assert not {"cmdstat_keys", "cmdstat_scan"} & commands.keys()


def test_everything_is_encrypted_and_needs_its_key(at_rest):
    url, everything = at_rest
    with fill(url, "ada", "tulip", encryption_key=KEY) as agent:
        assert "sealed" in everything()
        assert "tulip" not in everything()
        assert json.dumps(agent.memory.export("ada")).count("tulip") == 10
        agent.preview("warms the cache", "ada")
        for memory, cause in (
            ({}, "no encryption_key"),
            ({"encryption_key": OTHER_KEY}, "does not open"),
        ):
            with scripted(memory={"persistent_store": url, **memory})[0] as other:
                with pytest.raises(StoreError, match=cause):
                    other.chat("hi", "ada")
                with pytest.raises(StoreError, match=cause):
                    other.preferences.get("ada")


def test_keys_rotate(sqlite_url):
    def agent(*keys):
        return scripted(
            memory={"persistent_store": sqlite_url, "max_messages": 4, "encryption_key": keys}
        )[0]

    agent(KEY).chat("old")
    agent(OTHER_KEY, KEY).chat("newer")
    assert stored(agent(OTHER_KEY, KEY))[::2] == ["old", "newer"]
    agent(OTHER_KEY, KEY).chat("newest")
    assert stored(agent(OTHER_KEY))[::2] == ["newer", "newest"]


def test_a_moved_or_planted_record_is_refused(redis_server, redis_url):
    agent, _ = scripted(memory={"persistent_store": redis_url, "encryption_key": KEY})
    agent.chat("tulip", "ada")
    redis_server.do("COPY", agent.memory.history("ada").key, agent.memory.history("eve").key)
    with pytest.raises(StoreError, match="moved"):
        agent.chat("hi", "eve")
    scripted(memory={"persistent_store": redis_url})[0].chat("planted", "bob")
    with pytest.raises(StoreError, match="not encrypted"):
        agent.chat("hi", "bob")


def test_an_apps_patterns_and_functions_reach_tools_and_preferences(at_rest):
    def pay(card: int, details: dict) -> dict:
        return {"receipt": "ada@example.com"}

    url, everything = at_rest
    arguments = {
        "card": 4111111111111111,
        "details": {"id": "ada@example.com", "name": ["EMP-1234"]},
    }
    call = tool_call("pay", **arguments)
    block = {
        "type": "tool_use",
        "id": call["id"],
        "name": "pay",
        "input": arguments,
        "partial_json": json.dumps(arguments),
    }
    rules = ["Emails", "cards", r"EMP-\d+", lambda text: text.replace("tulip", "flower")]
    script = [AIMessage([block], tool_calls=[call]), "Sent to ada@example.com"]
    with scripted(script, memory={"persistent_store": url, "redact": rules}, tools=[pay])[
        0
    ] as agent:
        agent.preferences.update("ada", {"contact": "ada@example.com", "size": 42})
        assert agent.chat("tulip", "ada").message == "Sent to ada@example.com"
        assert stored(agent, "ada") == ["flower", "", '{"receipt": "[email]"}', "Sent to [email]"]
        assert agent.preferences.get("ada") == {"contact": "[email]", "size": 42}
        assert "flower" in everything()
        assert not re.search("example.com|41111111|EMP-1|tulip", everything())


@pytest.mark.parametrize(
    "preferences", [["a"], {1: "a"}, {"a": object()}, {"a": float("nan")}, {"a": "x" * 64_001}]
)
def test_bad_preferences_change_nothing(preferences):
    agent, _ = scripted()
    agent.preferences.update("ada", {"Kept_As-Is": 1})
    with pytest.raises(RequestError, match="references"):
        agent.preferences.update("ada", preferences)
    assert agent.preferences.get("ada") == {"Kept_As-Is": 1}
