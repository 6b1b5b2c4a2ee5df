"""evict_to, summarize and recall."""

import asyncio
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import RunnableLambda

from coldagent import Agent
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import (
    FILLER,
    KEY,
    exchanges,
    list_facts,
    run_python,
    scripted,
    sent,
    stored,
    texts,
)


@pytest.mark.parametrize("keep", [{}, {"keep_messages": 500}])
@pytest.mark.parametrize(
    "limits", [{"max_messages": 12, "evict_to": 4}, {"max_tokens": 200, "evict_to": 70}]
)
def test_between_cuts_each_prompt_starts_with_the_one_before(limits, keep):
    agent, model = scripted(memory=limits | keep, system_message="Be brief.")
    for number in range(40):
        assert agent.preview(f"question {number}").tokens <= limits.get("max_tokens", 999)
        agent.chat(f"question {number}")
    prompts = [texts(prompt) for prompt in model.prompts]
    cuts = [at for at, (old, new) in enumerate(pairwise(prompts)) if new[: len(old)] != old]
    assert 5 <= len(cuts) <= 9
    assert all(later - earlier >= 4 for earlier, later in pairwise(cuts))
    assert max(map(len, prompts)) <= 14 + ("max_tokens" in limits) * 4


def test_undo_steps_back_over_a_cut():
    agent, _ = scripted(memory={"max_messages": 4, "evict_to": 2, "keep_messages": 100})
    for text in "abc":
        agent.chat(text)
    agent.memory.undo()
    assert texts(agent.preview("next").messages)[::2] == ["a", "b", "next"]


def test_anthropics_cache_marker_goes_before_whatever_varies(provider):
    memory = {"max_messages": 8, "evict_to": 4}
    Agent(chat_model=provider.config("anthropic"), chat_memory=True).chat("hi")
    assert "cache_control" not in json.dumps(provider.body)
    Agent(chat_model=provider.config("anthropic"), chat_memory=memory).chat("hi")
    assert provider.body["cache_control"] == {"type": "ephemeral"}
    retriever = RunnableLambda(lambda query: [Document(f"about {query}")])
    agent = Agent(chat_model=provider.config("anthropic"), chat_memory=memory, retriever=retriever)
    for text in "abc":
        agent.chat(text)
    marked = ["cache_control" in json.dumps(message) for message in provider.body["messages"]]
    assert marked == [False, False, False, True, False]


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


@pytest.mark.parametrize(
    "limits", [{"max_messages": 4}, {"max_tokens": 300}, {"max_tokens": 500, "evict_to": 150}]
)
@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("I adopted two kittens", "Did I adopt a kitten?"),
        ("我的猫叫小白", "猫的名字是什么？"),
        ("私は東京に住んでいます", "東京はどう？"),
        ("แมวของฉันชื่อส้ม", "แมวชื่ออะไร"),
        ("मेरी बिल्ली काली है", "बिल्ली का रंग?"),
        ("Le café est fermé", 'cafe" OR * NEAR('),
    ],
)
def test_recall_brings_back_the_relevant_turn_word_for_word(limits, fact, question):
    agent, _ = scripted(memory={**limits, "recall": True, "encryption_key": KEY})
    agent.memory.history("ada").add_messages(exchanges(*FILLER[:30], fact, *FILLER[30:]))
    preview = agent.preview(question, "ada")
    assert f"User: {fact}\nAssistant: re: {fact}" in preview.messages[-1].text
    assert preview.messages[-1].text.endswith(question)
    assert preview.messages[-2].text == f"re: {FILLER[-1]}"
    assert preview.tokens <= limits.get("max_tokens", 4000)
    assert fact not in sent(agent, question, "bob")


def test_a_long_question_is_searched_by_its_rarest_words():
    common = " ".join(f"common{number}" for number in range(25))
    unknown = " ".join(f"unknown{number}" for number in range(25))
    agent, _ = scripted(memory={"max_messages": 2, "recall": {"share": 0.1}})
    agent.memory.history().add_messages(exchanges("I keep bees", *FILLER, *[common] * 70))
    assert "I keep bees" in sent(agent, f"{common} {unknown} bees?")


def test_recalled_turns_are_in_order_and_not_stored_again():
    agent, _ = scripted(["ok"], memory={"max_messages": 2, "recall": True})
    agent.memory.history().add_messages(
        exchanges("tea first", *FILLER, "tea tea tea second", *FILLER)
    )
    assert re.findall(r"User: tea.* (\w+)", sent(agent, "tea")) == ["first", "second"]
    agent.chat("tea")
    assert stored(agent)[-2:] == ["tea", "ok"]


@pytest.mark.parametrize("erase", ["undo", "clear", "forget"])
def test_recall_never_serves_what_another_node_erased(redis_url, erase):
    memory = {"max_messages": 2, "recall": True, "persistent_store": redis_url}
    agent, _ = scripted(memory=memory)
    agent.memory.history("ada").add_messages(exchanges(*FILLER, "my password is tulip", "filler"))
    assert "tulip" in sent(agent, "password?", "ada")
    program = "import sys; from tests.support.helpers import scripted\n"
    program += "memory = scripted(memory={'persistent_store': sys.argv[1]})[0].memory\n"
    run_python(program + f"memory.{erase}('ada'); memory.{erase}('ada')", redis_url)
    agent.memory.history("ada").add_messages(exchanges("one", "two", "three"))
    assert "tulip" not in sent(agent, "password?", "ada")


class Topics(Embeddings):
    def __init__(self):
        self.embedded, self.is_down = 0, False

    def embed_documents(self, texts):
        self.embedded += len(texts)
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        if self.is_down:
            raise OSError
        return [float(bool(re.search("dog|puppy", text))), 0.1]


def test_embeddings_add_meaning_embed_each_turn_once_and_may_fail(caplog):
    embeddings = Topics()
    agent, _ = scripted(
        lambda prompt: "ok", memory={"max_messages": 2, "recall": {"embeddings": embeddings}}
    )
    agent.memory.history().add_messages(exchanges("I got a puppy", *FILLER))
    assert "puppy" in sent(agent, "dog?")
    asyncio.run(agent.achat("hello")), agent.chat("again")
    assert embeddings.embedded == 62
    embeddings.is_down = True
    assert "I got a puppy" in sent(agent, "what have I got?")
    assert "embedding raised OSError" in caplog.text


def test_a_long_question_drops_only_what_it_must_until_the_summary_is_made():
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(memory={"max_tokens": 400, "summarize": summary}, model_name="gpt-4o")
    agent.memory.history().add_messages(exchanges(*(f"fact{n}" for n in range(25))))
    assert agent.preview("word " * 60).tokens > 380
    agent.chat("word " * 60)
    assert len(set(re.findall(r"fact\d+", sent(agent, "next")))) == 25
