"""A delegate that takes the rest of its parent's turn."""

import json

import pytest

from coldagent import Agent, GuardrailError
from coldagent.testing import tool_call
from tests.support.helpers import scripted, stored, texts
from tests.support.provider import PROVIDERS, Reply


def team(replies, parent_replies=None, parent=(), **keys):
    billing, model = scripted(replies, name="billing", system_message="You bill.", **keys)
    triage, first = scripted(
        parent_replies or [tool_call("billing"), "Triage again."],
        system_message="You sort.",
        tools=[billing.as_tool(handoff=True)],
        **dict(parent),
    )
    return triage, billing, model, first


def test_the_delegate_answers_one_turn_with_the_conversation(respond):
    triage, billing, model, first = team(["Paid."], ["Hi.", tool_call("billing"), "Triage again."])
    triage.chat("I am Ada.", "ada")
    response = respond(triage, "Is it paid?", "ada")
    assert (response.message, response.handed_to) == ("Paid.", "billing")
    assert texts(model.prompts[0])[:4] == ["You bill.", "I am Ada.", "Hi.", "Is it paid?"]
    assert respond(triage, "Thanks", "ada").handed_to is None
    assert texts(first.prompts[-1])[0] == "You sort."
    assert [turn.handed_to for turn in triage.memory.turns("ada")] == [None, "billing", None]
    assert (triage.memory.turns("ada")[1].usage, stored(billing, "ada")) == (response.usage, [])


def test_it_streams():
    assert list(team(["It is paid."])[0].chat_stream("Paid?")) == ["It ", "is ", "paid."]


@pytest.mark.parametrize("whose", ["parent", "delegate"])
def test_a_call_waits_is_redacted_and_is_resumed_by_the_delegate(whose):
    mailed = []

    def mail(to: str) -> str:
        mailed.append(to)
        return "Sent."

    asks = {"needs_approval": "mail"}
    triage, *_ = team(
        [tool_call("mail", to="a@b.example"), OSError("down"), "Mailed."],
        parent={"memory": {"redact": True}, **(asks if whose == "parent" else {})},
        tools=[mail],
        **asks if whose == "delegate" else {},
    )
    (call,) = triage.chat("Mail me", "ada").pending
    with pytest.raises(OSError, match="down"):
        triage.resume({call.id: True}, "ada")
    assert (triage.chat("Mail me", "ada").message, mailed) == ("Mailed.", ["a@b.example"])
    exported = triage.memory.export("ada")
    assert "a@b.example" not in json.dumps(exported)
    triage.memory.forget("ada"), triage.memory.restore(exported)
    assert [turn.handed_to for turn in triage.memory.turns("ada")] == ["billing"]


@pytest.mark.parametrize("whose", ["parent", "delegate"])
def test_both_agents_guardrails_hold_the_answer_back(whose):
    check = {"output_guardrails": [lambda text: {"result": "fatal"}]}
    triage, *_ = team(["A secret."], **({"parent": check} if whose == "parent" else check))
    read = []
    with pytest.raises(GuardrailError):
        read.extend(triage.chat_stream("Tell me"))
    assert (read, "secret" in str(stored(triage))) == ([], False)


def test_the_delegates_input_guardrail_applies():
    triage, _, model, _ = team(["Paid."], input_guardrails=[lambda text: {"result": "fatal"}])
    with pytest.raises(GuardrailError):
        triage.chat("Tell me")
    assert model.prompts == []


def test_a_delegate_may_hand_on():
    refunds, _ = scripted(["Refunded."], name="refunds")
    triage, *_ = team([tool_call("refunds")], tools=[refunds.as_tool(handoff=True)])
    response = triage.chat("Refund it")
    assert (response.message, response.handed_to) == ("Refunded.", "refunds")


@pytest.mark.parametrize("kind", PROVIDERS)
def test_every_provider_takes_another_ones_steps(provider, kind):
    billing = Agent(name="billing", chat_model=provider.config(kind))
    # Gemini's client signs another provider's calls with a stand-in, which this server refuses.
    first = provider.config("gemini" if kind == "gemini" else "openai")
    triage = Agent(chat_model=first, tools=[billing.as_tool(handoff=True)])
    provider.script(Reply(calls=[("billing", {})]), "Paid.")
    assert (triage.chat("Paid?").message, len(provider.requests)) == ("Paid.", 2)
