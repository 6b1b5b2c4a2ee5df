"""Cutting the window in one step, so that prompt caches hit."""

import json
from itertools import pairwise

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from coldagent import Agent
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import (
    exchanges,
    scripted,
    sent,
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


@pytest.mark.parametrize("rules", [0, 300, 600])
@pytest.mark.parametrize("extras", [False, True])
def test_cuts_stay_rare_when_the_rest_of_the_prompt_is_large(rules, extras):
    summary = ScriptedChatModel(lambda prompt: "gist " * 99)
    memory = {"max_tokens": 1200, "evict_to": 600, "recall": extras}
    memory["summarize"] = extras and {"chat_model": summary}
    agent, model = scripted(
        ["Let me see."] * 100, memory=memory, system_message="rule " * rules, model_name="gpt-4o"
    )
    for number in range(100):
        agent.chat(f"question {number}")
    histories = [texts(prompt[:-1]) for prompt in model.prompts]
    assert 1 <= sum(new[: len(old)] != old for old, new in pairwise(histories)) <= 20
    assert extras <= len(summary.prompts) <= 20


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


def test_the_displayed_window_is_cut_like_the_prompt(sqlite_url):
    writer, _ = scripted(memory={"max_messages": 20, "persistent_store": sqlite_url})
    writer.memory.history().add_messages(exchanges(*"abcde"))
    agent, _ = scripted(memory={"max_messages": 8, "evict_to": 2, "persistent_store": sqlite_url})
    sliding, _ = scripted(memory={"max_messages": 2, "persistent_store": sqlite_url})
    assert sent(agent, "next") == sent(sliding, "next") == "e\nre: e\nnext"
    assert agent.memory.history()._repr_html_() == sliding.memory.history()._repr_html_()
