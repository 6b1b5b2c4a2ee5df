"""Schemas, guardrails, retrieval and streaming handlers."""

import asyncio
import json

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel

from coldagent import ConfigError, GuardrailError, RequestError
from coldagent.testing import tool_call
from tests.support.helpers import scripted, stored, texts

CITY = {
    "city": "String",
    "mayor": "String?",
    "tags": ["string"],
    "Head-Office": {"model_config": "Number", "open": "Boolean"},
}
OSLO = {"city": "Oslo", "tags": ["cold"], "Head-Office": {"model_config": 3, "open": True}}


def test_the_short_form(respond):
    agent, _ = scripted([f"```json\n{json.dumps(OSLO)}\n```"])
    response = respond(agent, {"USERMESSAGE": "Oslo?", "SCHEMA": CITY})
    assert (json.loads(response.message), response.data) == (OSLO, {**OSLO, "mayor": None})
    assert stored(agent) == ["Oslo?", response.message]


def test_a_pydantic_schema_is_asked_for_again_a_bounded_number_of_times():
    class City(BaseModel):
        people: int

    agent, model = scripted(["Lots", '{"people": 5}', *["no"] * 3])
    assert agent.chat({"user_message": "Oslo?", "schema": City}).data == City(people=5)
    assert "does not match" in model.prompts[1][-1].text
    with pytest.raises(GuardrailError, match="schema"):
        agent.chat({"user_message": "Lima?", "schema": City})
    assert stored(agent) == ["Oslo?", '{"people": 5}']


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"a": {"b": "Strng"}}, "schema.a.b: .*Did you mean 'String'"),
        ({"a": []}, "exactly one"),
        ({}, "with fields"),
        ({"a": str}, "named by text"),
        ("String", "Pydantic"),
        ({str(n): "String" for n in range(1001)}, "1,000 fields"),
    ],
)
def test_a_bad_schema_fails_before_the_model_call(schema, message):
    with pytest.raises(RequestError, match=message):
        scripted([])[0].chat({"user_message": "hi", "schema": schema})


class NoSecrets:
    def validate(self, text):
        if "secret" in text:
            return {
                "RESULT": "FAILURE",
                "MESSAGE": f"found in {text}",
                "repromptMessage": "Try again.",
            }
        return {"result": "success"}


async def mask_digits(text):
    return {"result": "successWith", "repromptMessage": text.replace("1234", "****")}


def test_input_guardrails_run_in_order_and_block_before_the_model(ask):
    agent, model = scripted(input_guardrails=[mask_digits, f"{__name__}.NoSecrets"])
    assert ask(agent, "pin 1234", "ada") == "You said: pin ****"
    with pytest.raises(GuardrailError, match="input_guardrails.1 .NoSecrets") as raised:
        ask(agent, "secret 1234", "ada")
    assert raised.value.reason == "found in secret ****"
    assert "secret " not in str(raised.value)
    assert (len(model.prompts), stored(agent, "ada")[0]) == (1, "pin ****")


def test_an_output_failure_asks_again_and_the_blocked_text_goes_nowhere(ask):
    agent, model = scripted(["a secret", "pin 1234"], output_guardrails=[NoSecrets, mask_digits])
    assert ask(agent, "tell me", "ada") == "pin ****"
    assert texts(model.prompts[1]) == ["tell me", "a secret", "Try again."]
    assert stored(agent, "ada") == ["tell me", "pin ****"]


@pytest.mark.parametrize(
    ("guardrail", "calls"),
    [
        (NoSecrets(), 3),
        (lambda text: {"result": "fatal"}, 1),
        (lambda text: 1 / 0, 1),
        (lambda text: None, 1),
        (lambda text: {"result": "successWith"}, 1),
    ],
)
def test_anything_but_success_blocks(guardrail, calls):
    agent, model = scripted(lambda prompt: "a secret", output_guardrails=[guardrail])
    seen = []
    with pytest.raises(GuardrailError):
        seen.extend(agent.chat_stream("tell me", "ada"))
    assert (seen, stored(agent, "ada"), len(model.prompts)) == ([], [], calls)


def test_blocked_text_is_not_in_astream_events_nor_around_tool_calls():
    def noop():
        return "ok"

    script = [AIMessage("my secret plan", tool_calls=[tool_call("noop")]), "a secret", "fine"]
    agent, _ = scripted(script, output_guardrails=[NoSecrets], tools=[noop])

    async def events():
        chain = RunnableLambda(lambda text: text) | agent
        return [
            e async for e in chain.astream_events("go", {"configurable": {"session_id": "ada"}})
        ]

    seen = str(asyncio.run(events()))
    assert "fine" in seen
    assert "secret" not in seen + str(stored(agent, "ada"))


class Shelf(BaseRetriever):
    passages: list[str]

    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(f"{query}: {passage}") for passage in self.passages]


def test_passages_go_into_one_prompt_and_never_into_memory(respond):
    agent, model = scripted(
        ["a", "b"], retriever=Shelf(passages=["{30} days"]), system_message="Hi."
    )
    assert [each.page_content for each in respond(agent, "returns").sources] == [
        "returns: {30} days"
    ]
    agent.chat("shipping")
    assert texts(model.prompts[1])[:3] == ["Hi.", "returns", "a"]
    assert "shipping: {30} days" in model.prompts[1][-1].text
    assert stored(agent) == ["returns", "a", "shipping", "b"]


@pytest.mark.parametrize(
    ("passages", "kept"),
    [
        (["word " * 999, "short", "word " * 999], "q: short"),
        (["word " * 999], "[truncated to fit]"),
    ],
)
def test_passages_stay_within_the_budget(passages, kept):
    agent, _ = scripted(memory={"max_tokens": 200}, retriever=Shelf(passages=passages))
    assert agent.preview("q").tokens <= 200
    (source,) = agent.chat("q").sources
    assert source.page_content.endswith(kept)


def test_a_streaming_handler_hears_every_way_of_calling(ask):
    heard = []

    class Handler:
        def onPartialResponse(self, text):
            heard.append(text)

        async def on_complete_response(self, response):
            heard.append((response.message, len(await agent.memory.history("ada").aget_messages())))

        def on_error(self, error):
            heard.append(type(error))

    agent, _ = scripted(["one two", OSError()], streaming_handler=Handler)
    ask(agent, "hi", "ada")
    with pytest.raises(OSError, match="^$"):
        ask(agent, "hi", "ada")
    assert heard == ["one ", "two", ("one two", 2), OSError]


@pytest.mark.parametrize(
    "key", ["input_guardrails", "retriever", "streaming_handler", "approve_tool"]
)
def test_the_wrong_kind_of_object_is_refused(key):
    with pytest.raises(ConfigError, match=key):
        scripted(**{key: 3})


def test_a_failing_completion_handler_does_not_fail_a_stored_turn(caplog):
    agent, _ = scripted(streaming_handler={"on_complete_response": lambda response: 1 / 0})
    assert agent.chat("hi").message == stored(agent)[1]
    assert "ZeroDivisionError" in caplog.text
