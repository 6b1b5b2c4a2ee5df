"""Histories from chat front ends and the Responses API, as providers are then sent them."""

import json

import pytest
from langchain_core.messages import AIMessage

from coldagent import Agent, RequestError
from tests.support.provider import PROVIDERS

QUESTION = {"role": "user", "parts": [{"type": "text", "text": "Weather?"}]}
TEXT = {"type": "text", "text": "Sunny."}
MESSAGE = {"type": "message", "role": "assistant", "content": [{**TEXT, "type": "output_text"}]}
STEP = {"type": "tool-look", "toolCallId": "c1", "input": {"city": "Oslo"}}
DETAILS = '<details type="reasoning" done="true">\n<summary>x</summary>\n> hidden\n</details>\n'
CALL = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"city": "Oslo"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "21C"}
SEARCH = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "Oslo"}}


def parts(*given):
    return [{"role": "assistant", "parts": [{"type": "step-start"}, *given]}]


ANSWERS = [
    (parts({"type": "reasoning", "text": "hidden"}, TEXT), []),
    (parts({**STEP, "state": "output-available", "output": {"t": "21C"}}, TEXT), ["Oslo", "21C"]),
    (parts({**STEP, "state": "output-error", "errorText": "Offline"}, TEXT), ["Offline"]),
    ([{"role": "model", "parts": [{"text": "hidden", "thought": True}, {"text": "Sunny."}]}], []),
    ([{"role": "assistant", "content": "", "output": [CALL, OUTPUT, MESSAGE]}], ["Oslo", "21C"]),
    ([{"role": "assistant", "output": "Sunny."}], []),
    ([{"role": "assistant", "content": DETAILS + "Sunny."}], []),
    ([AIMessage("<think>hidden</think>\nSunny.")], []),
    ([AIMessage([{"type": "text", "text": "<think>hidden</think>"}, TEXT])], []),
    ([AIMessage("<think> is a tag. Sunny.")], ["is a tag"]),
    ([{"type": "mcp_list_tools", "tools": ["hidden"]}, SEARCH, MESSAGE], ["Oslo"]),
    ([{"type": "mcp_call", "name": "look", "arguments": "{}", "output": "21C"}, MESSAGE], ["21C"]),
    ([{"type": "file_search_call", "results": [{"text": "21C"}]}, MESSAGE], ["21C"]),
    (
        [
            {"type": "shell_call", "call_id": "c1", "action": {"commands": ["look Oslo"]}},
            {"type": "shell_call_output", "call_id": "c1", "output": [{"stdout": "21C"}]},
            MESSAGE,
        ],
        ["Oslo", "21C"],
    ),
]


@pytest.mark.parametrize("kind", PROVIDERS)
def test_what_was_said_is_sent_and_reasoning_is_not(provider, kind):
    agent = Agent(chat_model=provider.config(kind), chat_memory=True)
    for user, (items, expected) in enumerate(ANSWERS):
        agent.memory.history(str(user)).add_messages([QUESTION, *items])
        agent.chat("And now?", str(user))
        sent = json.dumps(provider.body)
        for part in "Weather?", "Sunny.", *expected:
            assert sent.count(part) == 1, items
        assert "hidden" not in sent


@pytest.mark.parametrize(
    "item",
    [
        {"role": "assistant", "text": "Sunny."},
        {"role": "assistant", "parts": [{"type": "new", "value": "Sunny."}]},
        {"role": "assistant", "output": {"answer": "Sunny."}},
        {"type": "item_reference", "id": "msg_1"},
        {"type": "compaction", "encrypted_content": "x"},
    ],
)
def test_text_that_cannot_be_read_is_an_error(provider, item):
    history = Agent(chat_model=provider.config(), chat_memory=True).memory.history("ada")
    with pytest.raises(RequestError, match="Item 1"):
        history.add_messages([QUESTION, item])
    assert history.messages == []


def test_the_summary_model_is_told_of_pictures_and_files(provider):
    memory = {"max_messages": 4, "summarize": True}
    agent = Agent(chat_model=provider.config(), chat_memory=memory)
    picture = {"type": "file", "mediaType": "image/png", "url": provider.picture_url("secret")}
    lease = {"type": "file", "mediaType": "application/pdf", "filename": "lease.pdf"}
    lease["url"] = "data:application/pdf;base64,UERG"
    agent.chat([{"role": "user", "parts": [picture, lease]}], "ada")
    for text in "one", "two", "three":
        agent.chat(text, "ada")
    bodies = [json.dumps(each.body) for each in provider.requests]
    summary = next(body for body in bodies if "You keep the notes" in body)
    assert "User: [attached image] [attached file: lease.pdf]" in summary
    assert "UERG" in bodies[0]


@pytest.mark.parametrize("at_once", [True, False])
def test_calls_that_share_an_id_get_their_results_in_order(provider, at_once):
    calls = [{"id": "a", "name": "look", "args": {"city": city}} for city in ("Oslo", "Cairo")]
    results = [{"role": "tool", "tool_call_id": "a", "content": text} for text in ("-5C", "35C")]
    items = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results, MESSAGE]
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    for batch in [items] if at_once else [[item] for item in items]:
        agent.memory.history("u").add_messages(batch)
    (turn,) = agent.memory.turns("u")
    pairs = [(call.arguments["city"], call.result) for call in turn.calls]
    assert pairs == [("Oslo", "-5C"), ("Cairo", "35C")]
    if at_once:
        assert len({call["id"] for call in turn.messages[1].tool_calls}) == 2
    agent.chat("next", "u")
    _, asked, first, second, *_ = provider.body["messages"]
    assert [c["id"] for c in asked["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]


NAMED = {"toolCallId": "c1", "toolName": "look"}
INVOKED = {**NAMED, "state": "result", "args": {"city": "Oslo"}, "result": "21C"}
INVOCATION = {"type": "tool-invocation", "toolInvocation": INVOKED}


def model_messages(**result):
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool-call", **NAMED, "input": {"city": "Oslo"}}],
        },
        {"role": "tool", "content": [{"type": "tool-result", **NAMED, **result}]},
        MESSAGE,
    ]


@pytest.mark.parametrize(
    ("items", "state"),
    [
        ([{"role": "assistant", "content": "Sunny.", "parts": [INVOCATION, TEXT]}], "done"),
        ([{"role": "assistant", "content": "Sunny.", "parts": [INVOCATION]}], "done"),
        (model_messages(output={"type": "text", "value": "21C"}), "done"),
        (model_messages(output={"type": "content", "value": [{**TEXT, "text": "21C"}]}), "done"),
        (model_messages(output={"type": "error-text", "value": "21C"}), "failed"),
        (model_messages(result="21C"), "done"),
    ],
)
def test_vercels_tool_calls_are_kept(provider, items, state):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    agent.memory.history("u").add_messages([QUESTION, *items])
    (call,) = agent.memory.turns("u")[0].calls
    assert (call.arguments, call.result, call.state) == ({"city": "Oslo"}, "21C", state)
    agent.chat("next", "u")
    assert json.dumps(provider.body).count("Sunny.") == 1
