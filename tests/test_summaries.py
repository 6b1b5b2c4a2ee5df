"""The running summary of evicted turns."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage

from coldagent.testing import ScriptedChatModel
from tests.support.helpers import (
    FILLER,
    exchanges,
    list_facts,
    scripted,
    sent,
    stored,
)
from tests.support.provider import Reply
from tests.support.stock import FileChatMessageHistory


@given(
    st.lists(st.booleans(), min_size=20, max_size=20),
    st.sampled_from(
        [{"max_messages": 6}, {"max_messages": 4, "keep_messages": 8}, {"max_tokens": 250}]
    ),
)
def test_no_fact_is_lost_however_the_summary_calls_fail(failures, limits):
    def summarize(prompt):
        return OSError("down") if failures and failures.pop() else list_facts(prompt)

    summary = {"chat_model": ScriptedChatModel(summarize), "max_tokens": 120}
    agent, _ = scripted(memory={**limits, "summarize": summary})
    for number in range(24):
        if number == 20:
            failures.clear()
        agent.chat(f"fact{number}")
    assert set(re.findall(r"fact\d+", sent(agent, "next"))) == {f"fact{n}" for n in range(24)}
    assert len(stored(agent)) <= 24


def test_the_summary_is_batched_bounded_counted_and_never_a_system_message(respond):
    script = ["a", "b", "c", "long " * 999, "d"]
    agent, model = scripted(
        script, memory={"max_messages": 4, "summarize": {"max_tokens": 20}}, system_message="Hi."
    )
    usage = [respond(agent, text).usage.output_tokens for text in "1234"]
    assert usage == [1, 1, 1000, 1]
    assert "User: 1\nAssistant: a\nUser: 2\nAssistant: b" in model.prompts[3][-1].text
    system, first, *_ = model.prompts[4]
    assert (system.text, first.type) == ("Hi.", "human")
    assert 5 < first.text.count("long") < 20


@pytest.mark.parametrize("reason", ["content_filter", "refusal", "SAFETY", "length"])
def test_a_refused_or_barely_begun_summary_replaces_nothing(reason, caplog):
    flawed = AIMessage("I cannot", response_metadata={"finish_reason": reason})
    summary = {"chat_model": ScriptedChatModel([list_facts, flawed, list_facts])}
    agent, _ = scripted(memory={"max_messages": 2, "summarize": summary})
    for number in range(4):
        agent.chat(f"fact{number}")
    assert "fact0 fact1 fact2" in sent(agent, "next")
    assert "The summary is put off" in caplog.text


@pytest.mark.parametrize("sentence", ["I live in Porto. ", "Я живу в Порту. ", "我住在波尔图。"])
def test_a_summary_of_the_asked_length_is_kept_whole_in_any_script(sentence):
    def obedient(prompt):
        length = int(re.search(r"(\d+) characters", prompt[0].text)[1])
        return (sentence * length)[: length - 3] + "END"

    summary = {"chat_model": ScriptedChatModel(obedient)}
    agent, _ = scripted(memory={"max_messages": 2, "summarize": summary})
    agent.chat(sentence * 20), agent.chat(sentence * 20)
    kept = agent.memory.export()["conversations"][0]["summary"]
    assert kept.endswith("END")
    assert kept.count(sentence) > 15


def test_a_summary_goes_with_the_history_that_an_app_cleared_in_its_own_store(tmp_path):
    def history(session):
        return FileChatMessageHistory(str(tmp_path / session.replace(":", "_")))

    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(
        memory={"max_messages": 2, "summarize": summary, "persistent_store": history}
    )
    agent.chat("fact1", "ada"), agent.chat("fact2", "ada")
    assert "fact1" in sent(agent, "next", "ada")
    history("ada").clear()
    assert sent(agent, "next", "ada") == "next"
    agent.chat("hello", "ada")
    assert history(":ada::summary").messages == []


@pytest.mark.parametrize("store", ["redis_url", "sqlite_url", "memcached_url"])
def test_a_slow_turn_does_not_overwrite_a_newer_summary(request, store, name):
    memory = {"max_messages": 2, "persistent_store": request.getfixturevalue(store)}
    quick, _ = scripted(
        memory=memory | {"summarize": {"chat_model": ScriptedChatModel(list_facts)}}, name=name
    )

    def overtaken(prompt):
        quick.chat("fact2"), quick.chat("fact3")
        return "stale"

    slow, _ = scripted(
        memory=memory | {"summarize": {"chat_model": ScriptedChatModel(overtaken)}}, name=name
    )
    quick.chat("fact1"), slow.chat("fact4"), quick.chat("fact5")
    assert "stale" not in sent(quick, "next")
    assert set(re.findall(r"fact\d", sent(quick, "next"))) == {f"fact{n}" for n in range(1, 6)}


def test_a_summary_made_during_forget_is_not_stored(shared_url, name):
    def erased_meanwhile(prompt):
        agent.memory.forget("ada")
        return list_facts(prompt)

    summary = {"chat_model": ScriptedChatModel(erased_meanwhile)}
    agent, _ = scripted(
        memory={"max_messages": 2, "persistent_store": shared_url, "summarize": summary}, name=name
    )
    agent.chat("fact1", "ada"), agent.chat("hello", "ada")
    assert "fact1" not in json.dumps(agent.memory.export("ada"))


def test_undoing_a_summarised_turn_removes_it_from_the_summary():
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(memory={"max_messages": 2, "keep_messages": 100, "summarize": summary})
    for number in range(3):
        agent.chat(f"fact{number}")
    agent.memory.undo(), agent.memory.undo()
    agent.chat("hello")
    assert set(re.findall(r"fact\d", sent(agent, "next"))) == {"fact0"}


def test_loaded_history_is_summarised_and_summaries_stay_out_of_event_streams():
    summary = {"chat_model": ScriptedChatModel(lambda prompt: "GIST " + list_facts(prompt))}
    agent, _ = scripted(lambda prompt: "ok", memory={"max_messages": 2, "summarize": summary})
    agent.memory.history("ada").add_messages(exchanges("fact1", *FILLER * 20))
    assert "GIST fact1" in sent(agent, "next", "ada")

    async def streamed():
        events = agent.astream_events("go", {"configurable": {"session_id": "ada"}})
        return [
            e["data"]["chunk"].text async for e in events if e["event"] == "on_chat_model_stream"
        ]

    assert "".join(asyncio.run(streamed())) == "ok"


def test_a_long_question_drops_only_what_it_must_until_the_summary_is_made():
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(memory={"max_tokens": 400, "summarize": summary}, model_name="gpt-4o")
    agent.memory.history().add_messages(exchanges(*(f"fact{n}" for n in range(25))))
    assert agent.preview("word " * 60).tokens > 380
    agent.chat("word " * 60)
    assert len(set(re.findall(r"fact\d+", sent(agent, "next")))) == 25


REFUSALS = [
    AIMessage("", response_metadata={"finish_reason": "content_filter"}),
    "I am sorry, but I cannot help with that.",
    "Dieser Inhalt verstößt gegen unsere Richtlinien.",
    "",
    ModelInvalidRequestError("flagged"),
]


def facts_in(agent):
    return {int(number) for number in re.findall(r"fact(\d+)", sent(agent, "next"))}


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize(("window", "bad"), [(2, 0), (2, 5), (12, 0), (12, 2), (12, 7)])
def test_a_turn_that_is_always_refused_is_passed_over(refusal, window, bad, caplog):
    def summarize(prompt):
        return refusal if "poison" in prompt[-1].text else list_facts(prompt) or "Monday"

    summary = {"chat_model": (model := ScriptedChatModel(summarize))}
    agent, _ = scripted(lambda _: "ok", memory={"max_messages": window, "summarize": summary})
    paying_turns = 0
    for number in range(40):
        before = len(model.prompts)
        agent.chat("poison" if number == bad else f"fact{number}")
        paying_turns += any("poison" in prompt[-1].text for prompt in model.prompts[before:])
    assert paying_turns <= 2
    assert facts_in(agent) == set(range(40)) - {bad}
    assert len(stored(agent)) <= 2 * window
    assert caplog.text.count("passes over a turn") == 1


@pytest.mark.parametrize("failure", [*REFUSALS, OSError("down"), RuntimeError("odd")])
def test_a_model_that_takes_no_turn_costs_none(failure):
    model = ScriptedChatModel(lambda prompt: failure if is_down else list_facts(prompt))
    agent, _ = scripted(memory={"max_messages": 4, "summarize": {"chat_model": model}})
    for number in range(15):
        is_down = number < 12
        agent.chat(f"fact{number}")
    assert facts_in(agent) == set(range(15))
    assert len(model.prompts) <= 2 * 15


@pytest.mark.parametrize(("status", "kept"), [(400, "fact1"), (429, None), (503, None)])
def test_only_a_status_that_refuses_the_text_passes_over_a_turn(provider, status, kept):
    failure = Reply(status=status, error={"error": {"message": "No."}})
    provider.script(failure, "Monday", failure, "fact1")
    summary = {"chat_model": provider.config(max_retries=0)}
    agent, _ = scripted(memory={"max_messages": 4, "summarize": summary})
    for number in range(3):
        agent.chat(f"fact{number}")
    assert agent.memory.export()["conversations"][0]["summary"] == kept
