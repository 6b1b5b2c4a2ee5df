"""Schemas and reply formats on every provider, with and without tools."""

import json
from typing import Any

import pytest
from pydantic import BaseModel, RootModel, field_validator

from coldagent import Agent, ChatModel, GuardrailError
from tests.support.provider import PROVIDERS, Reply

CALL = Reply(calls=[("weather", {"city": "Oslo"})])
OSLO = '{"city": "Oslo"}'
CITY = {"user_message": "Where?", "schema": {"city": "String"}}
APART = [("ollama", "llama3.2"), ("gemini", "gemini-2.5-flash")]
APART += [("mistral", "mistral-small-latest"), ("openai", "qwen3")]


def weather(city: str) -> str:
    return f"Sunny in {city}"


class Scores(BaseModel):
    value: dict[str, int]


class Anything(BaseModel):
    value: Any


class Pair(BaseModel):
    value: tuple[int, str]


class Tree(BaseModel):
    value: list["Tree"]


@pytest.mark.parametrize(("name", "model"), APART)
def test_a_schema_leaves_tools_working(provider, respond, name, model):
    provider.script(CALL, OSLO)
    agent = Agent(chat_model=provider.config(name, model_name=model), tools=[weather])
    assert respond(agent, CITY).data == {"city": "Oslo"}
    assert "Sunny in Oslo" in json.dumps(provider.body)
    assert not provider.body.get("response_format")


@pytest.mark.parametrize(("name", "model"), APART)
@pytest.mark.parametrize("schema", [None, {"type": "object", "properties": {"town": {}}}])
def test_the_response_format_key_leaves_tools_working(provider, respond, name, model, schema):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    config = provider.config(name, model_name=model, response_format=form if schema else "json")
    provider.script(CALL, OSLO)
    assert respond(Agent(chat_model=config, tools=[weather]), "Where?").message == OSLO
    sent = json.dumps(provider.body)
    assert "Sunny in Oslo" in sent
    assert "Reply with JSON alone" in sent
    assert ("town" in sent) == bool(schema)
    assert provider.body.get("response_format", {"type": "text"}) == {"type": "text"}


@pytest.mark.parametrize("name", PROVIDERS)
def test_without_tools_every_provider_enforces_a_schema(provider, name):
    provider.script(OSLO)
    ChatModel(provider.config(name)).chat(CITY)
    rest = {k: v for k, v in provider.body.items() if k not in ("messages", "contents", "input")}
    assert '"city"' in json.dumps(rest)


@pytest.mark.parametrize("name", PROVIDERS)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Scores, {"value": {"ada": 1}}),
        (Anything, {"value": [1]}),
        (Pair, {"value": [1, "a"]}),
        (Tree, {"value": [{"value": []}]}),
        (RootModel[dict[str, int]], {"ada": 1}),
    ],
)
def test_schemas_that_anthropic_has_no_form_for(provider, name, schema, value):
    provider.script(json.dumps(value))
    response = ChatModel(provider.config(name)).chat({"user_message": "Go", "schema": schema})
    assert response.data.model_dump(mode="json") == value
    assert "output_config" not in provider.body


@pytest.mark.parametrize(
    "text",
    [
        f"Here it is:\n```json\n{OSLO}\n```\nAnything else?",
        f"```JSON\r\n{OSLO}\r\n```",
        f"```json\n{OSLO}",
        f"~~~\n{OSLO}\n~~~",
        f"As [1] says of {{places}}, it is {OSLO}.",
        f'Like {{"city": <name>}}:\n```python\nx = 1\n```\n```\n{OSLO}\n```',
        f"\ufeff{OSLO}",
    ],
)
def test_json_is_found_amid_other_text(provider, text):
    provider.script(text)
    response = ChatModel(provider.config()).chat(CITY)
    assert (response.message, response.data, len(provider.requests)) == (OSLO, {"city": "Oslo"}, 1)


@pytest.mark.parametrize(
    "text",
    [
        f'{{"wrong": {OSLO}, "city": "Li',
        f'{{"wrong": {OSLO}}}',
        f'{OSLO} or {{"city": "Lima"}}',
        "[" * 100_000,
        "{" * 100_000,
        "[" + "9" * 5000 + "]",
    ],
    ids=range(6),
)
def test_a_broken_or_ambiguous_answer_is_asked_for_again(provider, text):
    provider.script(text, '{"city": "Rome"}')
    assert ChatModel(provider.config()).chat(CITY).data == {"city": "Rome"}


def test_a_validator_that_trips_over_a_value_gives_our_error(provider):
    class Place(BaseModel):
        city: str

        @field_validator("city")
        @classmethod
        def known(cls, city):
            return {"Rome": "Roma"}[city]

    provider.script(OSLO, OSLO, OSLO)
    with pytest.raises(GuardrailError) as raised:
        ChatModel(provider.config()).chat({"user_message": "Where?", "schema": Place})
    assert "KeyError" in raised.value.reason
