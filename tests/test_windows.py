"""What a window sends."""

import base64
import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    HumanMessageChunk,
    SystemMessage,
    ToolMessage,
)

from coldagent import ConfigError, MessageTooLargeError, RequestError
from coldagent.testing import tool_call
from tests.support.helpers import exchanges, scripted, stored, texts
from tests.support.wire_formats import check_order

turn_shapes = st.tuples(
    st.integers(1, 12), st.lists(st.integers(1, 3), max_size=3), st.integers(1, 12)
)


def make_turn(number, shape):
    asked, rounds, answered = shape
    messages = [HumanMessage(f"q{number}" + " w" * asked)]
    for size in rounds:
        calls = [tool_call("look_up") for _ in range(size)]
        messages += [AIMessage("", tool_calls=calls)]
        messages += [ToolMessage("found it", tool_call_id=call["id"]) for call in calls]
    return [*messages, AIMessage("a" + " w" * answered)]


def words(messages):
    return sum(1 + len(message.text.split()) for message in messages)


def assert_valid(prompt):
    roles = {"human": "user", "ai": "assistant", "tool": "tool"}
    check_order(
        [
            (
                roles[m.type],
                [m.tool_call_id]
                if m.type == "tool"
                else [c["id"] for c in getattr(m, "tool_calls", [])],
            )
            for m in prompt
            if m.type != "system"
        ]
    )


def expected_window(turns, limit):
    """The latest turn whole if it fits, and an older one if it is at most half the window."""
    window = []
    for turn in reversed(turns):
        if len(turn) > (max(2, limit // 2) if window else limit):
            mark = "[truncated to fit] Tools called: look_up.\n"
            turn = [turn[0], AIMessage(mark + turn[-1].text)]
        if len(turn + window) > limit:
            break
        window = turn + window
    return window


@settings(max_examples=300)
@given(st.lists(turn_shapes, max_size=12), st.integers(2, 30), st.booleans())
def test_a_message_window_is_valid_and_as_long_as_whole_turns_allow(shapes, limit, keeps):
    turns = [make_turn(*each) for each in enumerate(shapes)]
    script = [m for turn in turns for m in turn if m.type == "ai"]
    memory = {"max_messages": limit, **({"keep_messages": 500} if keeps else {})}

    def look_up():
        return "found it"

    agent, model = scripted(script, memory=memory, tools=[look_up])
    before = []
    for number, turn in enumerate(turns):
        agent.chat(turn[0].text, "ada")
        assert_valid(model.prompts[-1])
        sent = texts(model.prompts[-1])
        kept = [t for t in turns[:number] if t[0].text in before]
        assert sent == texts(expected_window(kept, limit) + turn[:-1])
        before = stored(agent, "ada")
        held = [t for t in turns[: number + 1] if t[0].text in before]
        assert before == texts(m for t in turns[number + 1 - len(held) : number + 1] for m in t)
        weights = [min(len(t), max(2, limit // 2)) for t in reversed(turns[: number + 1])]
        assert len(held) == sum(total <= (500 if keeps else limit) for total in accumulate(weights))


@settings(max_examples=300)
@given(st.lists(turn_shapes, max_size=12), st.integers(16, 150), st.integers(1, 12))
def test_a_token_window_is_valid_and_as_long_as_whole_turns_allow(shapes, limit, asked):
    turns = [make_turn(*each) for each in enumerate(shapes)]
    memory = {"max_tokens": limit, "token_counter": words, "keep_messages": 500}
    agent, _ = scripted(memory=memory, system_message="Hi.")
    agent.memory.history("ada").add_messages([message for turn in turns for message in turn])
    preview = agent.preview("w " * asked, "ada")
    assert_valid(preview.messages)
    assert preview.tokens == words(preview.messages) <= limit
    sent, room, whole = texts(preview.messages[1:-1]), limit - asked - 3, []
    for turn in reversed(turns):
        if words(turn) > (limit // 2 if whole else room):  # abridged, if there is room for it
            assert sent == texts(whole) or "[truncated to fit]" in "".join(sent)
            assert sent[len(sent) - len(whole) :] == texts(whole)
            return
        if words(turn + whole) > room:
            break
        whole = turn + whole
    assert sent == texts(whole)


any_text = st.text(min_size=1, max_size=120).filter(str.strip)
features = st.fixed_dictionaries(
    {}, optional={"evict_to": st.just(60), "recall": st.just(True), "summarize": st.just(True)}
)


@settings(max_examples=120)
@given(
    st.lists(st.tuples(any_text, st.lists(any_text, max_size=3), any_text), min_size=1, max_size=8),
    st.integers(150, 900),
    features,
)
def test_no_call_exceeds_max_tokens_whatever_is_turned_on(turns, limit, memory):
    def look_up(text: str):
        return text * 20

    def reply(prompt):
        if prompt[-1].type == "human" and lookups:
            return [tool_call("look_up", text=text) for text in lookups]
        return answer

    if "summarize" in memory:
        memory = {**memory, "summarize": {"chat_model": scripted()[1]}}
    agent, model = scripted(
        reply, memory={"max_tokens": limit, **memory}, tools=[look_up], system_message="Hi."
    )
    meter, _ = scripted(memory=None, tools=[look_up])

    def tokens(prompt):
        return meter.preview([*prompt, AIMessage("x"), HumanMessage("x")]).tokens - 12

    def least_needed():
        """What no cut can shorten: the persona, the question, the calls and a mark for each."""
        prompt = [SystemMessage("Hi."), HumanMessage(question)]
        if model.prompts and lookups:
            calls = [tool_call("look_up", text=text) for text in lookups]
            prompt += [AIMessage("", tool_calls=calls)]
            prompt += [ToolMessage("mark " * 10, tool_call_id=call["id"]) for call in calls]
        return tokens(prompt)

    for number, (text, lookups, answer) in enumerate(turns):  # noqa: B007 (`reply` reads them)
        question = f"{number}. {text}"
        model.prompts.clear()
        try:
            agent.chat(question, "ada")
        except MessageTooLargeError:
            assert least_needed() > limit, "a turn that fits was refused"
        else:
            assert len(model.prompts) == 1 + bool(lookups)
        for prompt in model.prompts:
            assert_valid(prompt)
            assert tokens(prompt) <= limit


def test_a_turn_with_more_calls_than_the_window_is_sent_whole_then_as_question_and_answer():
    script = ["old", *[tool_call("step") for _ in range(4)], "done", "ok"]

    def step():
        return "stepped"

    agent, model = scripted(script, memory={"max_messages": 4}, tools=[step])
    for text in "before", "work", "after":
        agent.chat(text, "ada")
    assert texts(model.prompts[5]) == ["before", "old", "work", *["", "stepped"] * 4]
    assert texts(model.prompts[6]) == [
        "before",
        "old",
        "work",
        "[truncated to fit] Tools called: step.\ndone",
        "after",
    ]


def test_a_message_that_cannot_fit_is_refused_and_memory_is_unchanged():
    agent, model = scripted(memory={"max_tokens": 100})
    agent.chat("hello", "ada")
    with pytest.raises(MessageTooLargeError, match="max_tokens is 100"):
        agent.chat("word " * 200, "ada")
    assert (len(model.prompts), len(stored(agent, "ada"))) == (1, 2)


def test_one_long_persona_does_not_erase_history():
    agent, _ = scripted(memory={"max_tokens": 200})
    agent.chat("My name is Ada.", "ada")
    agent.chat({"system_message": "word " * 140, "user_message": "hi"}, "ada")
    assert agent.preview("Who?", "ada").messages[0].text == "My name is Ada."


def test_irregular_history_is_kept_but_sent_in_a_valid_form():
    agent, _ = scripted()
    unanswered = AIMessage("", tool_calls=[tool_call("lost")])
    loaded = [
        AIMessage("Welcome!"),
        HumanMessage("a"),
        unanswered,
        AIMessage("b"),
        HumanMessage("c"),
        AIMessage(""),
    ]
    agent.memory.history("ada").add_messages(loaded)
    assert agent.memory.history("ada").messages == loaded
    assert texts(agent.preview("d", "ada").messages) == [
        "[The conversation begins.]",
        "Welcome!",
        "a",
        "",
        "[No result was recorded.]",
        "b",
        "c",
        "d",
    ]


def content_tokens(model_name, text):
    agent, _ = scripted(model_name=model_name)
    return agent.preview(text).tokens - 7  # less OpenAI's framing of one message and its reply


@pytest.mark.parametrize(
    ("model_name", "text", "tokens"),
    [
        ("gpt-4", "tiktoken is great!", 6),
        ("gpt-4", "お誕生日おめでとう", 9),
        ("gpt-4o", "お誕生日おめでとう", 8),
        ("gpt-5-nano", "2 + 2 = 4", 7),
        ("gpt-4o", "<|endoftext|>", 7),
    ],
)
def test_openai_models_are_counted_exactly_and_offline(model_name, text, tokens):
    assert content_tokens(model_name, text) == tokens


@pytest.mark.parametrize(
    "text",
    [
        "Plain English words. " * 50,
        "今天天气很好" * 50,
        "🧠🎉" * 50,
        "1234567890" * 50,
        base64.b64encode(random.Random(1).randbytes(900)).decode(),
    ],
    ids=["english", "chinese", "emoji", "digits", "base64"],
)
def test_an_unknown_model_gets_a_cautious_estimate(text):
    known = max(content_tokens(name, text) for name in ("gpt-4", "gpt-4o"))
    assert 1.2 * known < content_tokens("never-heard-of-it", text) < 3.2 * known


@pytest.mark.parametrize("kind", ["image", "file"])
def test_media_is_not_costed_as_text(kind):
    block = {"type": kind, "base64": "QUJD" * 100_000, "mime_type": "application/pdf"}
    assert content_tokens("gpt-4o", HumanMessage([block])) == 1600


def test_a_token_counter_of_the_wrong_shape_is_refused():
    with pytest.raises(ConfigError, match="list of LangChain messages"):
        scripted(memory={"max_tokens": 100, "token_counter": lambda text: len(text.split())})


@pytest.mark.parametrize("limit", [{"max_messages": 20}, {"max_tokens": 300}])
def test_a_long_transcript_is_read_only_as_far_as_the_window(redis_server, redis_url, limit):
    agent, _ = scripted(memory={"persistent_store": redis_url, "keep_messages": 2000, **limit})
    agent.memory.history("ada").add_messages(exchanges(*map(str, range(1000))))
    agent.chat("learns how much it needs", "ada")
    before = redis_server.do("INFO", "stats")["total_net_output_bytes"]
    agent.chat("next", "ada")
    assert redis_server.do("INFO", "stats")["total_net_output_bytes"] - before < 10_000


def test_an_empty_question_a_chunk_and_a_string_in_loaded_history():
    agent, _ = scripted()
    history = agent.memory.history()
    history.add_messages([HumanMessage(""), AIMessage("hi")])
    agent.chat([HumanMessageChunk(content="I am Ada")])
    assert texts(agent.preview("next").messages)[1:] == [
        "hi",
        "I am Ada",
        "You said: I am Ada",
        "next",
    ]
    with pytest.raises(RequestError, match="list of LangChain messages"):
        history.add_messages("hello")


def test_keep_messages_never_drops_what_the_window_still_sends():
    agent, _ = scripted(memory={"max_messages": 6, "keep_messages": 8})
    agent.memory.history().add_messages([*exchanges("a"), *make_turn(0, (1, [3, 3], 1))])
    assert texts(agent.preview("next").messages)[::2] == ["a", "q0 w", "next"]
