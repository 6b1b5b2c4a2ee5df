"""Recall and summaries around a turn that is larger than the room for it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from coldagent.testing import ScriptedChatModel
from tests.support.helpers import FILLER, exchanges, list_facts, scripted, sent, stored

LONG = "lorem ipsum " * 5000
LIMITS = [{"max_messages": 4}, {"max_tokens": 600}, {"max_tokens": 600, "evict_to": 200}]


def with_long_tool_result(question, answer):
    call = AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "1"}])
    return [HumanMessage(question), call, ToolMessage(LONG, tool_call_id="1"), AIMessage(answer)]


def with_long_question(question, answer):
    return [HumanMessage(f"{question} {LONG}"), AIMessage(answer)]


def with_long_answer(question, answer):
    return [HumanMessage(question), AIMessage(f"{answer} {LONG}")]


LARGE_TURNS = [with_long_tool_result, with_long_question, with_long_answer]


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("large_turn", LARGE_TURNS)
def test_a_large_turn_is_recalled_in_part_and_leaves_room_for_others(limits, large_turn):
    agent, _ = scripted(memory={**limits, "recall": True})
    large = large_turn("Where is my parcel?", "It is in Oslo.")
    agent.memory.history().add_messages([*large, *exchanges(*FILLER, "A blue parcel", *FILLER)])
    prompt = sent(agent, "parcel")
    assert "User: Where is my parcel?" in prompt
    assert "Assistant: It is in Oslo." in prompt
    assert "User: A blue parcel" in prompt


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("depth", [0, 7, 20, 33, 100, 2500, 5000])
@pytest.mark.parametrize(
    ("filler", "fact", "question"),
    [
        ("the terms is ", "The PENALTY is 777. ", "What is the penalty?"),
        ("双方同意条款。", "罚款是七百。", "罚款是多少？"),
    ],
)
def test_the_passage_of_a_paste_that_matches_is_recalled(limits, depth, filler, fact, question):
    agent, _ = scripted(memory={**limits, "recall": True}, model_name="gpt-4o")
    paste = f"Contract: {filler * depth}{fact}{filler * (5000 - depth)}"
    agent.memory.history().add_messages(
        [HumanMessage(paste), AIMessage("Read."), *exchanges(*FILLER)]
    )
    prompt = sent(agent, question)
    assert prompt.index("User: Contract:") < prompt.index(fact) < prompt.index("Assistant: Read.")


@pytest.mark.parametrize("limits", LIMITS[1:])
@pytest.mark.parametrize("large_turn", LARGE_TURNS)
def test_recall_goes_on_right_after_a_large_turn_and_includes_it(limits, large_turn):
    agent, _ = scripted(memory={**limits, "recall": True})
    large = large_turn("Where is my parcel?", "It is in Oslo.")
    agent.memory.history().add_messages([*exchanges("I keep bees", *FILLER), *large])
    prompt = sent(agent, "bees")
    assert "User: I keep bees" in prompt
    assert "It is in Oslo." in prompt


@pytest.mark.parametrize("large_turn", LARGE_TURNS)
def test_the_summary_gets_both_sides_of_a_large_turn(large_turn):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(memory={"max_messages": 4, "summarize": summary})
    agent.memory.history().add_messages([*large_turn("fact1", "fact2"), *exchanges(*FILLER)])
    assert "fact1 fact2" in sent(agent, "next")


@pytest.mark.parametrize("large_turn", LARGE_TURNS[1:])
def test_a_turn_too_large_for_the_window_is_abridged_until_it_is_summarised(large_turn):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    agent, _ = scripted(memory={"max_tokens": 600, "summarize": summary})
    agent.memory.history().add_messages([*exchanges("fact1"), *large_turn("fact2", "fact3")])
    assert set(re.findall(r"fact\d", sent(agent, "next"))) == {"fact1", "fact2", "fact3"}
    for text in FILLER:
        agent.chat(text)
    assert "fact1 fact2 fact3" in sent(agent, "next")
    assert stored(agent)[0] in FILLER


@given(
    st.lists(st.sampled_from([1, 10, 60, 200, 900]), min_size=2, max_size=16),
    st.integers(100, 700),
    st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_the_limit_holds_whatever_the_turns_sizes(sizes, limit, switches):
    recall, summarize = switches
    summary = summarize and {"chat_model": ScriptedChatModel(lambda prompt: LONG)}
    agent, _ = scripted(memory={"max_tokens": limit, "recall": recall, "summarize": summary})
    for at, size in enumerate(sizes):
        agent.memory.history().add_message((AIMessage if at % 2 else HumanMessage)("tea " * size))
        assert agent.preview("tea?").tokens <= limit
    agent.chat("coffee")
    assert "coffee" in sent(agent, "next"), "an empty prompt is within any limit"
