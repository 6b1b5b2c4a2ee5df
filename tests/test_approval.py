"""Calls that wait for the user's approval."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from coldagent import Caller, ConfigError, RequestError
from coldagent.testing import tool_call
from harness import faults
from tests.support.helpers import KEY, scripted, stored
from tests.support.tools import add, results


class Shop:
    def __init__(self):
        self.refunds = []

    def refund(self, amount: int, caller: Caller, to: str = "") -> str:
        self.refunds.append((amount, to or caller.context.get("tenant")))
        return "refunded"


def clerk(*calls):
    """Makes these calls, and then answers with their results."""

    def reply(prompt):
        if prompt[-1].text == "Refund":
            return list(calls)
        return " | ".join(m.text for m in prompt if m.type == "tool") or "Hello"

    return reply


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def build(store_url, name, shop):
    def build(*calls, **memory):
        memory = {"persistent_store": store_url, "encryption_key": KEY, **memory}
        reply = clerk(*calls or [tool_call("refund", amount=10)])
        return scripted(
            reply, memory=memory, name=name, tools=[shop, add], needs_approval="refund"
        )[0]

    return build


def test_another_agent_resumes_the_very_call(build, shop, respond):
    paused = respond(build(tool_call("refund", amount=10), tool_call("add", a=1)), "Refund", "ada")
    (call,) = paused.pending
    assert (call.name, call.arguments, results(paused)) == ("refund", {"amount": 10}, ["2"])
    other = build(tool_call("refund", amount=500))
    assert (other.memory.pending("ada"), shop.refunds) == ([call], [])
    done = respond(other, {"resume": {call.id: True}}, "ada", context={"tenant": "t1"})
    assert (done.message, done.pending, shop.refunds) == ("refunded | 2", [], [(10, "t1")])
    (turn,) = other.memory.turns("ada")
    assert (turn.id, turn.status, turn.usage) == (
        paused.turn_id,
        "complete",
        paused.usage + done.usage,
    )
    assert "t1" not in json.dumps(other.memory.export("ada"))
    with pytest.raises(RequestError, match="answered already"):
        other.resume({call.id: True}, "ada")


def test_answers_may_come_one_at_a_time(build, shop):
    agent = build(*(tool_call("refund", amount=amount) for amount in (1, 2, 3)))
    one, two, three = agent.chat("Refund", "ada").pending
    assert agent.resume({one.id: True}, "ada").pending == [two, three]
    for wrong in {one.id: False}, {two.id: True, "nonsense": True}, {}, {two.id: 1}:
        with pytest.raises(RequestError):
            agent.resume(wrong, "ada")
    assert "".join(agent.resume_stream({two.id: False, three.id: "Too much."}, "ada")).split(
        " | "
    ) == [
        "refunded",
        "Error: The user declined this call.",
        "Error: The user declined this call. Too much.",
    ]
    assert shop.refunds == [(1, None)]


def test_of_eight_that_resume_at_once_one_runs_the_tool(build, shop):
    (call,) = build().chat("Refund", "ada").pending

    def resume(agent):
        try:
            return agent.resume({call.id: True}, "ada").message
        except RequestError:
            return ""

    with ThreadPoolExecutor(8) as threads:
        assert "".join(threads.map(resume, [build() for _ in range(8)])) == "refunded"
    assert (len(shop.refunds), len(build().memory.turns("ada"))) == (1, 1)


@pytest.mark.parametrize("memory", [{}, {"per_user": False}])
def test_only_its_user_answers_and_their_new_message_declines(build, shop, memory):
    agent = build(**memory)
    (call,) = agent.chat("Refund", "ada").pending
    with pytest.raises(RequestError, match="for this user"):
        agent.resume({call.id: True}, "bob")
    agent.chat("Hi", "bob"), agent.preview("Never mind", "ada")
    assert agent.memory.pending("ada") == [call]
    assert "declined" in agent.chat("Never mind", "ada").message
    agent.memory.undo("ada")
    with pytest.raises(RequestError):
        agent.resume({call.id: True}, "ada")
    assert shop.refunds == []


def test_a_shared_turn_is_resumed_in_its_place(build):
    agent = build(per_user=False)
    (call,) = agent.chat("Refund", "ada").pending
    agent.chat("Hi", "bob")
    agent.resume({call.id: True}, "ada")
    assert [(t.messages[0].text, t.status) for t in agent.memory.turns()] == [
        ("Refund", "complete"),
        ("Hi", "complete"),
    ]


def test_a_process_that_dies_in_the_tool_leaves_an_unknown_outcome(sqlite_url):
    def refund(amount: int) -> str:
        os._exit(0)

    memory = {"persistent_store": sqlite_url}
    agent, _ = scripted(
        clerk(tool_call("refund", amount=1)),
        memory=memory,
        tools=[refund],
        needs_approval=["refund"],
    )
    (call,) = agent.chat("Refund", "ada").pending
    faults.join([faults.fork(agent.resume, {call.id: True}, "ada")], 30)
    with pytest.raises(RequestError, match="unknown"):
        agent.resume({call.id: True}, "ada")
    assert "outcome is unknown" in agent.chat("Refund", "ada").message


@pytest.mark.parametrize("whose", ["parent", "delegate"])
@pytest.mark.parametrize("memory", [True, None])
def test_a_delegates_call_pauses_its_parent(shop, whose, memory):
    gate = {"needs_approval": lambda name, arguments, caller: arguments.get("amount", 0) > 5}
    reply = clerk(tool_call("refund", amount=1), tool_call("refund", amount=10))
    billing, _ = scripted(
        reply, memory=memory, name="billing", tools=[shop], **gate if whose == "delegate" else {}
    )
    front, _ = scripted(
        clerk(tool_call("billing", message="Refund")),
        tools=[billing],
        **gate if whose == "parent" else {},
    )
    (call,) = front.chat("Refund", "ada").pending
    assert (call.name, call.arguments, shop.refunds) == ("refund", {"amount": 10}, [(1, None)])
    assert (
        front.resume({call.id: True}, "ada", context={"tenant": "t"}).message
        == "refunded | refunded"
    )
    assert shop.refunds == [(1, None), (10, "t")]
    if memory:
        assert [turn.status for turn in billing.memory.turns("ada")] == ["complete"]


def test_an_agent_inside_a_tools_own_code_cannot_pause_and_is_refused(shop):
    inner, _ = scripted(clerk(tool_call("refund", amount=1)), tools=[shop])

    def consult() -> str:
        return inner.chat("Refund", "ada").message

    outer, _ = scripted(
        clerk(tool_call("consult")),
        tools=[consult],
        needs_approval=lambda name, *_: name == "refund",
    )
    assert "cannot be asked for here" in outer.chat("Refund", "ada").message
    assert shop.refunds == []


def test_with_redaction_the_real_arguments_run_and_are_kept_only_while_they_wait(build, shop):
    agent = build(tool_call("refund", amount=1, to="a@b.example"), redact=True)
    (call,) = agent.chat("Refund", "ada").pending
    build(redact=True).resume({call.id: True}, "ada")
    assert shop.refunds == [(1, call.arguments["to"])] == [(1, "a@b.example")]
    assert "a@b.example" not in json.dumps(agent.memory.export("ada"))


def test_the_schema_and_the_turn_to_replace_wait_too(shop):
    class Outcome(BaseModel):
        done: bool

    agent, _ = scripted(
        ["old", tool_call("refund", amount=1), '{"done": true}'],
        tools=[shop],
        needs_approval="refund",
    )
    first = agent.chat("one").turn_id
    (call,) = agent.chat({"user_message": "Refund", "schema": Outcome}, replace=first).pending
    assert stored(agent)[:2] == ["one", "old"]
    assert agent.resume({call.id: True}).data == Outcome(done=True)
    assert stored(agent) == ["Refund", "", "refunded", '{"done": true}']


def test_a_gate_that_could_not_work_is_refused(shop):
    with pytest.raises(ConfigError, match="Did you mean 'refund'"):
        scripted(tools=[shop], needs_approval=["refnud"])
    with pytest.raises(ConfigError, match="chat_memory"):
        scripted(memory=None, tools=[shop], needs_approval=["refund"])[0].chat("hi")
