"""The record of a call stays true when requests overlap, or when one ends another's wait."""

from contextvars import Context

import pytest

from coldagent import RequestError
from coldagent.testing import tool_call
from tests.support.helpers import scripted


def pay() -> str:
    return "Paid."


def calls(agent):
    return [(call.name, call.state) for turn in agent.memory.turns("ada") for call in turn.calls]


def test_ending_a_waiting_edit_does_not_trim_the_turn_that_is_edited_again():
    replies = ["One.", "Two.", tool_call("pay"), "Three."]
    agent, _ = scripted(replies, memory={"max_messages": 4}, tools=[pay], needs_approval="pay")
    first = agent.chat("First", "ada").turn_id
    agent.chat("Second", "ada")
    assert agent.chat("Pay", "ada", replace=first).pending
    agent.chat("Do not pay", "ada", replace=first)
    assert [turn.messages[0].text for turn in agent.memory.turns("ada")] == ["Do not pay"]


def test_a_delegates_payment_stays_listed_when_its_own_turn_is_taken_over():
    def answer_after_a_rival(_):
        Context().run(clerk.chat, "Pay", "ada")  # not as a part of this run
        return "Paid."

    replies = [tool_call("pay"), answer_after_a_rival, "It is paid."]
    clerk, _ = scripted(replies, name="clerk", tools=[pay])
    agent, _ = scripted(
        [tool_call("clerk", message="Pay"), "Done."], tools=[clerk], needs_approval="pay"
    )
    (call,) = agent.chat("Go", "ada").pending
    agent.resume({call.id: True}, "ada")
    assert len(clerk.memory.turns("ada")) == 2
    assert calls(agent) == [("clerk", "done"), ("pay", "done")]


def test_a_delegate_that_is_overtaken_before_it_can_wait_is_not_left_as_started():
    def call_after_a_rival(_):
        Context().run(agent.chat, "Go", "ada")
        return tool_call("pay")

    clerk, _ = scripted(call_after_a_rival, name="clerk", tools=[pay])
    agent, _ = scripted(
        [tool_call("clerk", message="Pay"), "Soon."], tools=[clerk], needs_approval="pay"
    )
    with pytest.raises(RequestError, match="Another request"):
        agent.chat("Go", "ada")
    assert calls(agent) == [("clerk", "failed"), ("pay", "failed")]
