"""Listing users, restoring exports and changing keys."""

import asyncio
import copy
import json
import threading
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage

from coldagent import ConfigError, RequestError, StoreError
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import KEY, OTHER_KEY, exchanges, list_facts, scripted, sent, stored
from tests.support.tools import add


def reply(prompt):
    return tool_call("add", a=1) if prompt[-1].text == "Add" else "ok"


def agent_on(store="memory://", name=None, **memory):
    memory = {"persistent_store": store, "max_messages": 4, **memory}
    return scripted(reply, memory=memory, name=name, tools=[add], needs_approval="add")[0]


def filled(store="memory://", name=None, **memory):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent = agent_on(store, name, summarize=summary, keep_messages=10, ttl=3600, **memory)
    agent.memory.history("ada", "old").add_messages([AIMessage("Welcome\0"), *exchanges("é")])
    for number in range(12):
        turn = agent.chat(f"fact{number}", "ada", metadata={"n": number}).turn_id
    agent.memory.annotate(turn, {"thumbs": "up"}, "ada")
    agent.memory.set_title("Empty", "ada", "titled")
    agent.chat("Add", "ada", conversation="waiting")
    agent.preferences.update("ada", {"units": "metric"})
    agent.system_message("Be brief.", "ada")
    return agent


@pytest.mark.parametrize("key", [{}, {"encryption_key": KEY}])
def test_a_restored_export_is_the_same_export_and_goes_on(store_url, name, key):
    exported = json.loads(json.dumps(filled().memory.export("ada")))
    target = agent_on(
        store_url, name, summarize={"chat_model": ScriptedChatModel(list_facts)}, **key
    )
    target.memory.restore(exported), asyncio.run(target.memory.arestore(exported))
    assert target.memory.export("ada") == exported
    assert all(f"fact{number}" in sent(target, "next", "ada") for number in range(12))
    (call,) = target.memory.pending("ada", "waiting")
    target.resume({call.id: True}, "ada", conversation="waiting")
    target.preferences.update("ada", {"units": "imperial"})
    later = target.memory.export("ada")
    target.memory.restore(exported)
    assert target.memory.export("ada") == later


def test_turns_taken_before_the_restore_stay():
    exported, target = filled().memory.export("ada"), agent_on()
    target.chat("meanwhile", "ada")
    target.memory.restore(exported)
    assert stored(target, "ada")[-4::2] == ["fact11", "meanwhile"]


def test_an_export_of_the_first_release_is_restored_whole_and_once():
    source = agent_on(keep_messages="all")
    source.memory.history("ada").add_messages(exchanges(*"aab" * 10))
    exported = source.memory.export("ada")
    messages = exported["conversations"][0]["messages"]
    exported["conversations"] = [{"name": None, "summary": "The gist.", "messages": messages}]
    Path("ada.json").write_text(json.dumps(exported), "utf-8-sig")
    for target in agent_on(), source:
        target.memory.restore(Path("ada.json")), target.memory.restore("ada.json")
        assert target.memory.export("ada")["conversations"][0]["messages"] == messages
    target = agent_on()
    target.memory.restore(exported), target.chat("more", "ada")
    (kept,) = target.memory.export("ada")["conversations"]
    assert (kept["summary"], len(kept["messages"])) == ("The gist.", 60)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda e: e.update(format=2), "format"),
        (lambda e: e.pop("user_id"), "user_id"),
        (lambda e: e["conversations"][0]["messages"].pop(), "do not add up"),
        (lambda e: e["conversations"][0]["messages"][0].update(type="alien"), "LangChain message"),
        (lambda e: e["conversations"][0]["turns"][0].update(id='x"'), "id"),
        (lambda e: e.update(preferences={"a": "x" * 70_000}), "64,000"),
        (lambda e: e.update(delegates={"lost": copy.deepcopy(e)}), "delegate 'lost'"),
    ],
)
def test_a_damaged_export_is_refused_before_any_write(damage, cause):
    exported, target = filled().memory.export("ada"), agent_on()
    damage(exported)
    with pytest.raises(RequestError, match=cause):
        target.memory.restore(exported)
    assert list(target.memory.users()) == []


def test_after_rekey_the_old_key_can_go_and_no_turn_is_lost(store_url, name):
    old = filled(store_url, name, encryption_key=KEY)
    agent = agent_on(store_url, name, encryption_key=[OTHER_KEY, KEY], keep_messages="all")
    agent_on(store_url, name, encryption_key=KEY, keep_messages="all").memory.history(
        "ada", "long"
    ).add_messages(exchanges(*map(str, range(600))))
    before = old.memory.export("ada")
    chatting = threading.Thread(
        target=lambda: [agent.chat("on", "ada", conversation="long") for _ in range(20)]
    )
    chatting.start(), agent.memory.rekey("ada"), chatting.join()
    after = agent_on(store_url, name, encryption_key=OTHER_KEY).memory.export("ada")
    assert len(after["conversations"].pop(0)["messages"]) == 1240
    assert after == {**before, "conversations": before["conversations"][1:]}


def test_plain_data_is_sealed_only_when_asked(sqlite_url):
    before = filled(sqlite_url).memory.export("ada")
    with pytest.raises(ConfigError, match="encryption_key"):
        agent_on(sqlite_url).memory.rekey("ada")
    with agent_on(sqlite_url, encryption_key=KEY) as sealed:
        with pytest.raises(StoreError, match="from_plain"):
            sealed.memory.rekey("ada")
        sealed.memory.rekey("ada", from_plain=True)
        assert sealed.memory.export("ada") == before


def test_users_lists_each_of_this_agents_users_once(store_url, name):
    agent, users = agent_on(store_url, name), ["a:b", "é*", "!anonymous", *map(str, range(30))]
    if store_url.startswith("memcached"):
        with pytest.raises(StoreError, match="cannot list"):
            list(agent.memory.users())
        return
    for user in *users, "gone":
        agent.chat("one", user), agent.chat("two", user, conversation="other")
    agent.chat("anonymous"), agent.memory.forget("gone")
    agent.preferences.update("quiet", {"a": 1})
    agent_on(store_url, name + "2").chat("hi", "stranger")

    async def listed():
        return [user async for user in agent.memory.ausers()]

    assert (
        sorted(agent.memory.users()) == sorted(asyncio.run(listed())) == sorted([*users, "quiet"])
    )


def test_a_call_restored_under_redaction_runs_with_its_real_arguments():
    mailed = []

    def mail(to: str) -> str:
        mailed.append(to)
        return "Sent."

    keys = {"tools": [mail], "needs_approval": "mail"}
    source, _ = scripted([tool_call("mail", to="ada@example.com")], **keys)
    target, _ = scripted(["Done."], memory={"redact": True}, **keys)
    (call,) = source.chat("Mail her", "ada").pending
    target.memory.restore(source.memory.export("ada"))
    target.resume({call.id: True}, "ada")
    assert mailed == ["ada@example.com"]
    assert "ada@example.com" not in str(target.memory.export("ada"))
