"""Erasure wins over a running turn, and takes nothing of other people's."""

import json

import pytest

from coldagent import RequestError
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support import stock
from tests.support.helpers import list_facts, scripted, sent, stored


@pytest.fixture
def make(store_url, name):
    def make(replies=None, tools=(), suffix="", **memory):
        memory["persistent_store"] = store_url
        return scripted(replies, memory=memory, name=name + suffix, tools=list(tools))[0]

    return make


@pytest.mark.parametrize("erase", ["forget", "clear"])
@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("ending", ["Noted.", OSError()])
def test_a_turn_that_was_running_stores_nothing(make, erase, earlier, ending):
    def wipe() -> str:
        """Stands for another node's erasure."""
        getattr(other.memory, erase)("ada")
        return "1 Elm Street"

    other, agent = make(), make([tool_call("wipe"), ending], [wipe])
    for _ in range(earlier):
        other.chat("hi", "ada")
    try:
        assert agent.chat("My address", "ada").message == ending
    except OSError as error:
        assert error is ending  # noqa: PT017
    assert (stored(agent, "ada"), agent.memory.conversations("ada")) == ([], [])
    other.chat("again", "ada")
    assert stored(agent, "ada") == ["again", "You said: again"]


def test_erasing_something_else_spares_a_running_turn(make):
    def reply(prompt):
        agent.memory.forget("bob"), agent.memory.clear("ada", "work")
        return "Kept."

    agent = make(reply)
    agent.chat("hi", "ada")
    assert stored(agent, "ada") == ["hi", "Kept."]


@pytest.mark.parametrize("erase", ["forget", "clear"])
def test_a_delegate_that_is_called_after_the_erasure_stores_nothing(make, erase):
    def reply(prompt):
        getattr(agent.memory, erase)("ada")
        return tool_call("helper", message="1 Elm Street")

    helper = make(suffix="helper")
    agent = make([reply, "Done."], [helper.as_tool(name="helper")])
    assert "Elm" in agent.chat("hi", "ada").tool_execution_requests[0].result
    assert stored(agent, "ada") == stored(helper, "ada") == []


def test_a_members_export_and_forget_touch_only_their_turns(make):
    agent = make(per_user=False)
    for user in "ada", "bob", "ada", "bob":
        agent.chat(f"from {user}", user, conversation="room")
    exported = json.dumps(agent.memory.export("ada"))
    assert (exported.count("from ada"), "bob" in exported) == (4, False)
    agent.memory.forget("ada")
    assert stored(agent, "bob", "room") == ["from bob", "You said: from bob"] * 2
    assert "from ada" not in str(agent.preview("next", "bob", conversation="room").messages)


@pytest.mark.parametrize("operation", ["export", "forget"])
def test_a_lost_id_does_not_stand_for_every_member(operation):
    agent, _ = scripted(memory={"per_user": False})
    agent.chat("hi", "bob")
    with pytest.raises(RequestError, match="None"):
        getattr(agent.memory, operation)(None)
    assert len(stored(agent)) == 2


@pytest.mark.parametrize(("speaker", "left"), [("ada", []), ("bob", ["now", "Reply."])])
def test_forgetting_a_member_during_a_turn(make, speaker, left):
    def reply(prompt):
        other.memory.forget("ada")
        return "Reply."

    other, agent = make(per_user=False), make(reply, per_user=False)
    other.chat("a", "ada"), other.chat("b", "bob")
    agent.chat("now", speaker)
    assert stored(agent) == ["b", "You said: b", *left]


def test_a_forgotten_member_leaves_the_summary(make):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent = make(lambda _: "ok", per_user=False, max_messages=4, summarize=summary)
    for number in range(8):
        agent.chat(f"fact{number}", "ada" if number == 2 else "bob")
    assert "fact2" in sent(agent, "next", "bob")
    assert "fact0" not in json.dumps(agent.memory.export("ada"))
    agent.memory.forget("ada")
    agent.chat("fact8", "bob")
    assert "fact2" not in sent(agent, "next", "bob")
    assert "fact7" in sent(agent, "next", "bob")


class Histories:
    def __init__(self, name):
        self.name = name

    def get(self, session):
        return stock.FileChatMessageHistory(f"{self.name}-{session}.json")


@pytest.mark.parametrize("is_same_store", [True, False])
def test_a_custom_stores_clear_reaches_other_agents_on_that_store_only(is_same_store):
    def reply(prompt):
        other.memory.clear("ada")
        return "Noted."

    own = Histories("own")
    theirs = own if is_same_store else Histories("theirs")
    other, _ = scripted(memory={"persistent_store": theirs.get})
    agent, _ = scripted(reply, memory={"persistent_store": own.get})
    agent.chat("My address", "ada")
    assert stored(agent, "ada") == ([] if is_same_store else ["My address", "Noted."])
