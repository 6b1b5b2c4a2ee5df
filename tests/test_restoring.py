"""Restoring an export into a store that holds another copy of the conversation."""

import json
import re
from datetime import datetime

import pytest

from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import exchanges, list_facts, scripted, sent, stored


def summarising(name, store="memory://", **memory):
    memory |= {"max_messages": 6, "summarize": {"chat_model": ScriptedChatModel(list_facts)}}
    return scripted(lambda _: "ok", name=name, memory={"persistent_store": store, **memory})[0]


def tell(agent, numbers):
    for number in numbers:
        agent.chat(f"fact{number}", "ada")


def facts_in(agent):
    return {int(number) for number in re.findall(r"fact(\d+)", sent(agent, "next", "ada"))}


def summary_of(agent):
    return agent.memory.export("ada")["conversations"][0]["summary"]


@pytest.mark.parametrize("memory", [{}, {"keep_messages": "all"}])
@pytest.mark.parametrize("backed_up", [2, 14, 34, 37])
def test_an_older_backup_leaves_the_newer_summary(backed_up, memory):
    agent = summarising("a", **memory)
    tell(agent, range(backed_up))
    backup = agent.memory.export("ada")
    tell(agent, range(backed_up, 40))
    newer = summary_of(agent)
    agent.memory.restore(backup)
    assert (summary_of(agent), facts_in(agent)) == (newer, set(range(40)))
    tell(agent, range(40, 50))
    assert facts_in(agent) == set(range(50))


@pytest.mark.parametrize("copied", [2, 14, 37])
def test_a_second_copy_brings_the_newer_summary(store_url, name, copied):
    old, new = summarising("old"), summarising(name, store_url)
    for numbers in range(copied), range(copied, 40):
        tell(old, numbers)
        new.memory.restore(old.memory.export("ada"))
    assert (summary_of(new), facts_in(new)) == (summary_of(old), set(range(40)))


@pytest.mark.parametrize("split", [2, 14, 20, 28, 35])
def test_two_pasts_that_began_apart_keep_the_facts_of_both(split):
    old, new = summarising("old"), summarising("new")
    tell(old, range(split)), tell(new, range(split, 40))
    new.memory.restore(old.memory.export("ada"))
    tell(new, [40])
    assert facts_in(new) == set(range(41))


def test_turns_with_one_time_keep_their_order():
    old, new = scripted(name="old")[0], scripted(name="new")[0]
    for question, year in ("a", 2020), ("b", 2020), ("c", 2010):
        old.memory.history("ada").add_messages(exchanges(question), at=datetime(year, 1, 1))
        new.memory.restore(old.memory.export("ada"))
    assert stored(new, "ada")[::2] == ["a", "b", "c"]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(paid):
    def pay() -> str:
        """Pay."""
        paid.append(1)
        return "Paid."

    def reply(prompt):
        if prompt[-1].text == "Pay twice" or (prompt[-1].type == "tool" and len(prompt) == 3):
            return tool_call("pay") if prompt[0].text == "Pay twice" else "ok"
        return tool_call("pay") if prompt[-1].text == "Pay" else "ok"

    def make(name, store="memory://", **memory):
        memory = {"persistent_store": store, "max_messages": 8, **memory}
        return scripted(reply, name=name, memory=memory, tools=[pay], needs_approval="pay")[0]

    return make


def answer(agent, verdict=True, user="ada"):
    agent.resume({call.id: verdict for call in agent.memory.pending(user)}, user)


@pytest.mark.parametrize("verdict", [True, False])
@pytest.mark.parametrize("question", ["Pay", "Pay twice"])
def test_the_later_state_of_a_turn_wins_in_either_order(shop, store_url, name, question, verdict):
    old, new = shop("old"), shop(name, store_url)
    old.chat(question, "ada")
    backups = [old.memory.export("ada")]
    while old.memory.pending("ada"):
        answer(old, verdict)
        backups.append(old.memory.export("ada"))
    for at, backup in enumerate(backups):
        for each in backup, *backups[:at]:
            new.memory.restore(each)
            assert (
                new.memory.export("ada")["conversations"][0]["messages"]
                == (backup["conversations"][0]["messages"])
            )
    assert new.memory.pending("ada") == []


@pytest.mark.parametrize("exact", [False, True])
def test_a_call_that_ran_in_the_new_store_does_not_wait_after_another_copy(shop, exact):
    old, new = shop("old"), shop("new")
    old.chat("Pay", "ada")
    new.memory.restore(old.memory.export("ada"))
    answer(new)
    new.memory.restore(old.memory.export("ada"), exact=exact)
    assert (new.memory.pending("ada"), "Paid." in stored(new, "ada")) == ([], True)


@pytest.mark.parametrize(("memory", "talker"), [({}, "ada"), ({"per_user": False}, "bob")])
def test_a_call_that_ran_and_was_trimmed_does_not_wait_again(shop, memory, talker):
    agent = shop("a", **memory)
    agent.chat("Pay", "ada")
    backup = agent.memory.export("ada")
    answer(agent)
    for _ in range(12):
        agent.chat("more", talker)
    agent.memory.restore(backup)
    assert stored(agent, "ada")[0] == "Pay"
    assert not any(turn.pending for turn in agent.memory.turns("ada"))


def test_a_copied_call_stops_waiting_once_its_user_has_gone_on_in_the_old_store(shop):
    old, new = shop("old"), shop("new")
    old.chat("Pay", "ada")
    new.memory.restore(old.memory.export("ada"))
    answer(old)
    for _ in range(12):
        old.chat("more", "ada")
    new.memory.restore(old.memory.export("ada"))
    assert not any(turn.pending for turn in new.memory.turns("ada"))


def test_a_turn_that_an_approved_edit_replaced_does_not_come_back(shop):
    old, new = shop("old"), shop("new")
    old.chat("Pay", "ada", replace=old.chat("typo", "ada").turn_id)
    backup = old.memory.export("ada")
    new.memory.restore(backup)
    answer(old)
    new.memory.restore(old.memory.export("ada")), old.memory.restore(backup)
    assert stored(new, "ada") == stored(old, "ada") == ["Pay", "", "Paid.", "ok"]


def test_an_exact_restore_carries_edits_and_erasures(store_url, name):
    old, new = summarising("old"), summarising(name, store_url)
    tell(old, range(9))
    old.chat("secret", "ada", conversation="other")
    old.preferences.update("ada", {"a": "secret"}), old.memory.set_title("secret", "ada")
    last = old.chat("secret", "ada").turn_id
    new.memory.restore(old.memory.export("ada"))
    old.chat("edited", "ada", replace=last), old.memory.clear("ada", "other")
    old.preferences.update("ada", {"a": 2}), old.memory.set_title("", "ada")
    old.memory.annotate(old.memory.turns("ada")[0].id, {"thumbs": "up"}, "ada")
    new.memory.restore(old.memory.export("ada"), exact=True)
    assert new.memory.export("ada") == old.memory.export("ada")
    assert "secret" not in json.dumps(new.memory.export("ada"))


def test_an_exact_restore_leaves_other_users_of_a_shared_conversation(shop):
    agent = shop("a", per_user=False)
    agent.chat("one", "ada")
    backup = agent.memory.export("ada")
    agent.chat("two", "bob"), agent.chat("three", "ada")
    agent.memory.restore(backup, exact=True)
    assert stored(agent, "ada")[::2] == ["one", "two"]


def test_recall_follows_a_turn_that_is_rewritten_under_its_id(shop, store_url, name):
    def found(agent, word):
        return [each.turn_id for each in agent.memory.search(word, "ada") if word in each.text]

    old, new = shop("old"), shop(name, store_url)
    old.chat("hello", "ada")
    turn = old.chat("Pay", "ada").turn_id
    new.memory.restore(old.memory.export("ada"))
    assert found(old, "approval") == found(new, "approval") == [turn]
    answer(old)
    new.memory.restore(old.memory.export("ada"))
    for agent in old, new:
        assert (found(agent, "approval"), found(agent, "Paid")) == ([], [turn])
