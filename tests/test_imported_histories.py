"""Histories that other programs wrote, continued on every provider."""

import json

import pytest
from langchain_core import messages as lc
from openai.types.chat import ChatCompletionMessage

from coldagent import Agent, RequestError
from tests.support.provider import PROVIDERS, Reply

FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}]}
ASKED, ANSWERED = {"role": "user", "content": "Asked"}, {"role": "assistant", "content": "Answered"}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "Sunny"}
SDK = [ChatCompletionMessage(**CALL), ChatCompletionMessage(**ANSWERED)]
BROKEN = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Os'}}
CLASSES = [
    lc.HumanMessageChunk("Asked"),
    lc.AIMessageChunk("", additional_kwargs={"function_call": FUNCTION}),
    lc.FunctionMessageChunk("Sunny", name="weather"),
    lc.ChatMessageChunk("Answered", role="assistant"),
    lc.ChatMessage("Be brief", role="critic"),
    lc.AIMessage("Unwanted", id="x"),
]
HISTORIES = {
    "no content key": [ASKED, CALL, RESULT, ANSWERED],
    "sdk objects": [ASKED, SDK[0], RESULT, SDK[1]],
    "sdk dumps": [ASKED, SDK[0].model_dump(), RESULT, SDK[1].model_dump()],
    "refusal": [ASKED, CALL, RESULT, {"role": "assistant", "content": None, "refusal": "Answered"}],
    "broken arguments": [ASKED, {"role": "assistant", "tool_calls": [BROKEN]}, RESULT, ANSWERED],
    "no call": [ASKED, lc.FunctionMessage("Sunny", name="weather"), ANSWERED],
    "no result": [ASKED, CALL, {**ANSWERED, "content": "Answered: Sunny"}],
    "no answer": [ANSWERED, ASKED, CALL, RESULT],
    "classes": [*CLASSES, lc.RemoveMessage(id="x")],
    "class dumps": [each.model_dump() for each in CLASSES[:-1]],
    "responses items": [
        {"role": "user", "content": [{"type": "input_text", "text": "Asked"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        *[{"type": "function_call", "call_id": id_, **FUNCTION} for id_ in "ab"],
        *[{"type": "function_call_output", "call_id": id_, "output": "Sunny"} for id_ in "ab"],
        {**ANSWERED, "type": "message", "content": [{"type": "output_text", "text": "Answered"}]},
    ],
    "anthropic": [
        ASKED,
        {**ANSWERED, "content": [{"type": "tool_use", "id": "t", "name": "weather", "input": {}}]},
        {**ASKED, "content": [{"type": "tool_result", "tool_use_id": "t", "content": "Sunny"}]},
        ANSWERED,
    ],
}


def weather(city: str) -> str:
    return f"Sunny in {city}"


def assert_all_sent(provider):
    sent = json.dumps(provider.body)
    assert all(word in sent for word in ("Asked", "weather", "Sunny", "Answered"))
    assert "Unwanted" not in sent
    assert len(provider.requests) == 1


@pytest.mark.parametrize("name", PROVIDERS)
@pytest.mark.parametrize("kind", HISTORIES)
def test_a_loaded_history_goes_on(provider, name, kind, sqlite_url):
    with Agent(chat_model=provider.config(name), chat_memory={"persistent_store": sqlite_url}) as a:
        a.memory.history("ada").add_messages(HISTORIES[kind])
        a.chat("Next", "ada")
    assert_all_sent(provider)


@pytest.mark.parametrize("name", PROVIDERS)
@pytest.mark.parametrize("kind", HISTORIES)
def test_a_history_in_a_request(provider, name, kind):
    agent = Agent(chat_model=provider.config(name))
    agent.chat([*HISTORIES[kind], ("user", "Next")])
    assert_all_sent(provider)


@pytest.mark.parametrize("source", PROVIDERS)
@pytest.mark.parametrize("name", PROVIDERS)
def test_an_export_goes_on_with_any_provider(provider, source, name):
    provider.script(Reply(calls=[("weather", {"city": "Oslo"})], reasoning=True), "Answered")
    old = Agent(chat_model=provider.config(source), chat_memory=True, tools=[weather])
    old.chat("Asked", "ada")
    (chat,) = json.loads(json.dumps(old.memory.export("ada")))["conversations"]
    new = Agent(chat_model=provider.config(name), chat_memory=True)
    new.memory.history("ada").add_messages(chat["messages"])
    assert new.memory.history("ada").messages == old.memory.history("ada").messages
    provider.requests.clear()
    new.chat("Next", "ada")
    assert_all_sent(provider)


def test_system_messages_are_left_out_with_a_warning(provider, caplog):
    history = Agent(chat_model=provider.config(), chat_memory=True).memory.history("ada")
    history.add_messages([{"role": "developer", "content": "Secret"}, ASKED])
    assert [each.text for each in history.messages] == ["Asked"]
    assert "left out 1 system message" in caplog.text
    assert "Secret" not in caplog.text


@pytest.mark.parametrize("item", [lc.RemoveMessage(id="x"), {"role": "tool"}, {"data": 1}, 7, {}])
def test_an_unreadable_item_is_named_and_nothing_is_stored(provider, item):
    history = Agent(chat_model=provider.config(), chat_memory=True).memory.history("ada")
    with pytest.raises(RequestError, match="Item 1 "):
        history.add_messages([ASKED, item])
    assert history.messages == []
