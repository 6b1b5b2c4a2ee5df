"""Replies as providers and compatible servers really send them, streamed and not."""

import asyncio
import json
import random
from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import IncompleteStreamError, ModelError
from langchain_openai import ChatOpenAI

from coldagent import Agent, ChatModel, EmptyReplyError
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import scripted, stored
from tests.support.provider import PROVIDERS, Reply
from tests.support.tools import results


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int = 1, note: str = "") -> str:
        """Pay."""
        paid.append((amount, note))
        return "paid"

    return pay


@pytest.fixture(params=["built", "passed"])
def model(request, provider):
    if request.param == "built":
        return provider.config()
    return ChatOpenAI(model="m", base_url=provider.url + "/v1", api_key="k", max_retries=0)


def sse(*deltas, finish=("stop",)):
    choices = [{"delta": delta} for delta in ({"role": "assistant"}, *deltas)]
    choices += [{"delta": {}, "finish_reason": reason} for reason in finish]
    events = ({"model": "m", "choices": [{"index": 0, **choice}]} for choice in choices)
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)


def whole(finish="stop", **message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish}
    return Reply(body=json.dumps({"model": "m", "choices": [choice]}))


def call(arguments, name="pay", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def fragments(*calls):
    return [{"tool_calls": [each]} for each in calls]


def streamed(agent, text="go"):
    stream = agent.chat_stream(text)
    return "".join(stream), stream.response


@pytest.mark.parametrize("finish", [("tool_calls",), ("stop",), ("length",), ()])
@pytest.mark.parametrize("arguments", ['{"amount": 12', '{"note": "a [b\\', '{"amount": 12,', "{"])
@pytest.mark.parametrize("way", ["stream", "events"])
def test_arguments_that_break_off_never_run(provider, model, pay, paid, finish, arguments, way):
    provider.script(Reply(body=sse(*fragments(call(arguments, index=0, id="a")), finish=finish)))
    agent = Agent(chat_model=model, tools=[pay])

    async def events():
        return [event async for event in agent.astream_events("go")]

    def ask():
        return streamed(agent) if way == "stream" else asyncio.run(events())

    if finish in (("length",), ()):
        with pytest.raises((EmptyReplyError, IncompleteStreamError)):
            ask()
    else:
        ask()
        *_, asked, told = provider.body["messages"]
        assert asked["tool_calls"][0]["function"]["arguments"] == "{}"
        assert "not a valid JSON" in told["content"]
    assert paid == []


@pytest.mark.parametrize("arguments", ['{"amount": 12', '{"amount": 12, "note": "a [b'])
def test_nor_do_they_run_in_langchains_own_agent(provider, pay, paid, arguments):
    provider.script(Reply(body=sse(*fragments(call(arguments, index=0, id="a")))))
    graph = create_agent(ChatModel(provider.config()), [pay])
    assert list(graph.stream({"messages": ["go"]}, stream_mode="messages"))
    assert paid == []


@pytest.mark.parametrize("name", PROVIDERS)
def test_a_stream_that_is_cut_is_an_error_on_every_provider(provider, name):
    provider.script(Reply("one two three four", breaks_off=True))
    agent = Agent(chat_model=provider.config(name), chat_memory=True)
    with pytest.raises(IncompleteStreamError):
        streamed(agent)
    assert stored(agent) == []


def test_a_server_that_sends_no_finish_reason_can_be_allowed(provider):
    provider.script(Reply(body=sse({"content": "Hi"}, finish=())))
    config = provider.config(options={"require_finish_signal": False})
    assert streamed(Agent(chat_model=config))[0] == "Hi"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("openai", "content_filter"),
        ("azureOpenAI", "content_filter"),
        ("anthropic", "refusal"),
        ("gemini", "SAFETY"),
    ],
)
def test_a_filtered_reply_is_an_error_that_names_the_filter(respond, provider, name, reason):
    provider.script(Reply("Here is how", finish=reason))
    agent = Agent(chat_model=provider.config(name), chat_memory=True)
    with pytest.raises(EmptyReplyError, match=f"filter stopped it .{reason}") as raised:
        respond(agent, "go")
    assert (stored(agent), "max_tokens" in str(raised.value)) == ([], False)


def test_anthropics_pause_is_sent_back_and_goes_on(respond, provider):
    provider.script(Reply("Searching. ", finish="pause_turn"), "Found it.")
    response = respond(Agent(chat_model=provider.config("anthropic")), "go")
    assert (response.message, response.usage.output_tokens) == ("Searching. Found it.", 6)
    assert provider.body["messages"][-1]["role"] == "assistant"


def test_a_full_context_ends_an_answer_or_is_retried_with_less(respond, provider):
    full = "model_context_window_exceeded"
    agent = Agent(chat_model=provider.config("anthropic"), chat_memory=True)
    provider.script(Reply("A start " * 200, finish=full), Reply(finish=full), "Short.")
    assert respond(agent, "one").metadata["finish_reason"] == full
    assert respond(agent, "two").message == "Short."


A, B = '{"amount": 5}', '{"amount": 7}'


@pytest.mark.parametrize(
    "calls",
    [
        [call(A[:4], index=0, id="a"), call(A[4:], index=0, id="a"), call(B, index=1, id="b")],
        [call(A[:4], id="a"), call(A[4:], None), call(B, id="b")],
        [call(A[:4]), call(A[4:]), call(B)],
        [call(A, index=0, id="a"), call(B, index=0, id="b")],
        [call(A, index=0, id="a"), call(B, index=1, id="a")],
        [call(A, index=0, id="a"), call(A, index=0, id="a"), call(B, index=1, id="b")],
        [call("", index=0), call("", index=1), call(B, None, index=1), call(A, None, index=0)],
        [call(json.dumps(A), index=0, id="a"), call(B, index=1, id="b")],
    ],
)
def test_odd_deltas_read_like_clean_ones(provider, model, pay, paid, calls):
    provider.script(Reply(body=sse(*fragments(*calls), finish=("tool_calls", "tool_calls"))))
    provider.script(Reply(body=sse({"content": "a\u2028b"}, finish=("stop", "stop"))))
    text, response = streamed(Agent(chat_model=model, tools=[pay]))
    assert (text, response.metadata) == ("a\u2028b", {"model": "m", "finish_reason": "stop"})
    assert sorted(paid) == [(5, ""), (7, "")]
    assert len({each["id"] for each in provider.body["messages"][1]["tool_calls"]}) == 2


def test_odd_arguments_run_or_the_model_is_told(provider, pay, paid):
    odd = [json.dumps(A), {"amount": 7}, "[1, 2]", [1], "", None, '"text"', "[" * 5000]
    provider.script(whole(tool_calls=[call(each, id="same") for each in odd]), "ok")
    response = Agent(chat_model=provider.config(), tools=[pay]).chat("go")
    assert sorted(paid) == [(1, ""), (1, ""), (5, ""), (7, "")]
    assert ["not a valid JSON" in result for result in results(response)].count(True) == 4


def test_a_passed_model_that_cannot_read_a_reply_gives_our_error(provider, pay):
    provider.script(whole(tool_calls=[{"id": "a"}, call("[1]", id="b")]))
    model = ChatOpenAI(model="m", base_url=provider.url + "/v1", api_key="k")
    with pytest.raises(EmptyReplyError, match="could not read"):
        Agent(chat_model=model, tools=[pay]).chat("go")


@pytest.mark.parametrize("body", ["<html>Hi</html>", "{}", '{"choices": null}', '{"choices": []}'])
def test_a_body_that_is_no_completion_is_named(provider, body):
    provider.script(Reply(body=body))
    with pytest.raises(EmptyReplyError, match="no chat completion"):
        ChatModel(provider.config()).chat("go")


def test_an_error_within_a_stream_is_raised(provider):
    error = {"error": {"message": "Overloaded", "type": "server_error"}}
    provider.script(
        Reply(body=sse({"content": "Hi"}, finish=()) + f"data: {json.dumps(error)}\n\n")
    )
    with pytest.raises(ModelError, match="Overloaded"):
        streamed(Agent(chat_model=provider.config()))


@pytest.mark.parametrize("name", PROVIDERS)
def test_thinking_aloud_is_not_the_answer(ask, provider, name):
    agent = Agent(chat_model=provider.config(name), chat_memory=True)
    provider.script("\n<think>A secret plan.</think>\n\nUse <think> tags.")
    assert ask(agent, "go", "ada") == stored(agent, "ada")[1] == "Use <think> tags."


def test_nor_is_it_json_or_a_summary():
    summary = {"chat_model": ScriptedChatModel(["<think>Hmm.</think>the gist"])}
    script = ['<think>{"a": "no"}</think>{"a": "yes"}', "ok"]
    agent, _ = scripted(script, memory={"max_messages": 2, "summarize": summary})
    assert agent.chat({"user_message": "go", "schema": {"a": "String"}}).data == {"a": "yes"}
    agent.chat("more")
    assert agent.memory.export()["conversations"][0]["summary"] == "the gist"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_and_signatures_go_back_within_the_turn_only(provider, pay, key, streams):
    signed = call(A, index=0, id="a", extra_content={"google": {"thought_signature": "sig"}})
    asked = Reply(body=sse({key: "Let me "}, {key: "pay."}, *fragments(signed)))
    provider.script(asked if streams else whole(tool_calls=[signed], **{key: "Let me pay."}))
    provider.script(Reply(status=500))
    agent = Agent(chat_model=provider.config(), tools=[pay], chat_memory=True)
    with pytest.raises(ModelError):
        streamed(agent) if streams else agent.chat("go")
    agent.chat("go")
    for request in provider.requests[1:]:
        sent = request.body["messages"][1]
        assert sent[key] == "Let me pay."
        assert sent["tool_calls"][0]["extra_content"] == signed["extra_content"]
    agent.chat("next")
    assert not any(word in json.dumps(provider.body) for word in ("Let me", "thought_sig"))


def test_a_schema_works_on_a_server_that_refuses_json_schema(provider):
    refusal = {"error": {"message": "response_format type json_schema is not supported"}}
    provider.script(Reply(status=400, error=refusal), '{"a": "one"}', '{"a": "two"}')
    agent, request = (
        Agent(chat_model=provider.config()),
        {"user_message": "go", "schema": {"a": "String"}},
    )
    assert [agent.chat(request).data["a"] for _ in range(2)] == ["one", "two"]
    assert ["response_format" in each.body for each in provider.requests] == [True, False, False]


def cut(text, chance):
    edges = sorted(
        {0, len(text), *(chance.randint(0, len(text)) for _ in range(chance.randint(0, 9)))}
    )
    return [text[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize("seed", range(25))
def test_any_cut_gives_the_same_turn_and_no_prefix_runs_a_tool(provider, model, pay, paid, seed):
    chance = random.Random(seed)
    words = ["<think>", "</think>", "<", " ", "\n", "é", "🧠", '"', "}", "\\", "{", "ok"]
    said, answer, *notes = (
        "".join(chance.choices(words, k=chance.randint(0, 8))) for _ in range(5)
    )
    answer = chance.choice(["", "<think>hm</think>", " <think></think>\n"]) + "A" + answer
    arguments = [json.dumps({"amount": 1250 + at, "note": note}) for at, note in enumerate(notes)]
    calls = [call(each, id=f"c{at}") for at, each in enumerate(arguments[: chance.randint(1, 3)])]
    deltas = [{"content": piece} for piece in cut(said, chance)]
    has_index, repeats = chance.random() < 0.7, chance.random() < 0.3
    for at, each in enumerate(calls):
        for number, piece in enumerate(cut(each["function"]["arguments"], chance)):
            named = {"id": each["id"]} if not number or repeats else {}
            deltas += fragments(
                call(piece, "pay" if named else None, **named, **{"index": at} if has_index else {})
            )

    def turn(ask, *replies):
        paid.clear(), provider.script(*replies)
        agent = Agent(chat_model=model, tools=[pay], chat_memory=True)
        return ask(agent).message, sorted(paid), stored(agent), provider.body["messages"]

    body = sse(*deltas, finish=("tool_calls",))
    plain = turn(lambda agent: agent.chat("go"), whole(content=said, tool_calls=calls), answer)
    ending = Reply(body=sse(*({"content": piece} for piece in cut(answer, chance))))
    assert turn(lambda agent: streamed(agent)[1], Reply(body=body), ending) == plain
    assert len(plain[1]) == len(calls)

    paid.clear()
    agent = Agent(chat_model=model, tools=[pay])
    events = body.split("\n\n")[:-1]
    for count in range(1, len(events)):
        provider.script(Reply(body="".join(f"{event}\n\n" for event in events[:count])))
        try:
            assert not streamed(agent)[1].tool_execution_requests  # a passed model's bare text
        except (EmptyReplyError, IncompleteStreamError):
            assert paid == []
