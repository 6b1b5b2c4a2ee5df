"""Copying the start of a conversation into a new one."""

import asyncio

import numpy as np
import pytest

from coldagent import RequestError
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import KEY, scripted


def questions(agent, conversation=None):
    return [turn.messages[0].text for turn in agent.memory.turns("ada", conversation)]


def test_a_fork_goes_its_own_way(store_url, name):
    agent, _ = scripted(memory={"persistent_store": store_url, "encryption_key": KEY}, name=name)
    ids = [agent.chat(said, "ada", metadata={"n": 1}).turn_id for said in ("a", "b", "c")]
    asyncio.run(agent.memory.afork(ids[1], "ada", to="other"))
    agent.chat("d", "ada", conversation="other")
    assert (questions(agent), questions(agent, "other")) == (["a", "b", "c"], ["a", "b", "d"])
    copy = agent.memory.turns("ada", "other")[0]
    assert (copy.id in ids, copy.metadata) == (False, {"n": 1})
    with pytest.raises(RequestError, match="has turns already"):
        agent.memory.fork(ids[0], "ada", to="other")
    with pytest.raises(RequestError, match="no turn with that id"):
        agent.memory.fork(ids[0], "bob", to="other")
    assert questions(agent, "other") == ["a", "b", "d"]
    agent.memory.clear("ada", "other")
    agent.memory.fork(ids[0], "ada", to="other")
    assert questions(agent, "other") == ["a"]


def test_a_waiting_call_can_be_approved_only_in_the_original():
    paid = []

    def refund() -> str:
        """Refund the order."""
        paid.append(1)
        return "Paid."

    agent, _ = scripted([tool_call("refund"), "Done."], tools=[refund], needs_approval="refund")
    response = agent.chat("Refund me", "ada")
    answers = {response.pending[0].id: True}
    agent.memory.fork(response.turn_id, "ada", to="other")
    assert agent.memory.pending("ada", "other") == []
    with pytest.raises(RequestError):
        agent.resume(answers, "ada", conversation="other")
    agent.resume(answers, "ada")
    assert paid == [1]


def test_a_private_turn_stays_private():
    agent, _ = scripted(memory={"recall": True})
    turn_id = agent.chat("My diagnosis is gout", "ada", private=True).turn_id
    agent.memory.fork(turn_id, "ada", to="other")
    (copy,) = [c for c in agent.memory.export("ada")["conversations"] if c["name"] == "other"]
    assert [turn["private"] for turn in copy["turns"]] == [True]


def test_a_fork_has_no_summary_of_later_turns():
    summarizer = ScriptedChatModel(replies=[f"Summary {n}." for n in range(30)])
    memory = {"max_messages": 4, "keep_messages": "all", "summarize": {"chat_model": summarizer}}
    agent, _ = scripted(memory=memory)
    ids, prompts = [], []
    for number in range(8):
        ids.append(agent.chat(f"Question {number}", "ada").turn_id)
        prompts.append(agent.preview("next", "ada").messages)
    assert "Summary" in prompts[-1][0].text
    for at in (0, 7):
        agent.memory.fork(ids[at], "ada", to=at)
        assert agent.preview("next", "ada", conversation=at).messages == prompts[at]


def test_an_id_may_be_a_numpy_integer():
    agent, _ = scripted(memory={})
    agent.chat("Hi", np.int64(7), conversation=np.uint8(2))
    assert agent.memory.conversations(7) == ["2"]
    with pytest.raises(RequestError, match="not bool"):
        agent.chat("Hi", np.True_)


def test_a_copy_is_not_recalled_twice_or_after_its_fact_is_forgotten():
    remember = tool_call("remember", topic="allergy", quote="allergic to peanuts")
    agent, _ = scripted(
        [remember, "Noted.", tool_call("forget", topic="allergy"), "Gone.", "Nice."],
        memory={"learn": True, "recall": {"scope": "user"}},
    )
    agent.memory.fork(agent.chat("I am allergic to peanuts", "ada").turn_id, "ada", to="other")
    assert {hit.conversation for hit in agent.memory.search("peanuts", "ada")} == {None}
    agent.chat("Drop that", "ada")
    assert agent.memory.search("peanuts", "ada") == []
    agent.chat("I keep bees", "ada", conversation="other")
    assert [hit.conversation for hit in agent.memory.search("bees", "ada")] == ["other"]


@pytest.mark.parametrize("rounds", [6, 7, 8, 70])
def test_a_fork_at_a_long_turn_has_all_of_it_and_nothing_later(rounds):
    def step() -> str:
        """Take a step."""
        return "Stepped."

    replies = [*(tool_call("step") for _ in range(rounds)), "Done.", "Later."]
    agent, _ = scripted(replies, tools=[step], max_tool_rounds=rounds)
    long_turn = agent.chat("Walk", "ada").turn_id
    agent.chat("And now?", "ada")
    agent.memory.fork(long_turn, "ada", to="other")
    (copy,) = agent.memory.turns("ada", "other")
    assert (len(copy.calls), copy.messages[-1].text) == (rounds, "Done.")
