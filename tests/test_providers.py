"""Each provider's real LangChain client, against a loopback server with that provider's rules."""

import asyncio
import json

import pytest
from langchain_core.exceptions import ModelAuthenticationError, ModelError
from langchain_openai import ChatOpenAI

from coldagent import Agent, ChatModel, ConfigError, EmptyReplyError
from tests.support.helpers import stored
from tests.support.provider import PROVIDERS, Reply

every_provider = pytest.mark.parametrize("name", PROVIDERS)
VALUES = {
    "temperature": 0.25,
    "maxTokens": 77,
    "topP": 0.5,
    "topK": 7,
    "stop": ["END"],
    "seed": 11,
    "presencePenalty": 0.75,
    "frequencyPenalty": 0.125,
    "reasoningEffort": "low",
}
OPENAI = {
    "temperature": "temperature",
    "maxTokens": "max_tokens",
    "topP": "top_p",
    "stop": "stop",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
    "seed": "seed",
    "reasoningEffort": "reasoning_effort",
}
ON_THE_WIRE = {
    "openai": OPENAI,
    "azureOpenAI": OPENAI | {"maxTokens": "max_completion_tokens"},
    "mistral": OPENAI | {"seed": "random_seed"},
    "responses": {
        "temperature": "temperature",
        "maxTokens": "max_output_tokens",
        "topP": "top_p",
        "reasoningEffort": "reasoning.effort",
    },
    "anthropic": {
        "temperature": "temperature",
        "maxTokens": "max_tokens",
        "topP": "top_p",
        "topK": "top_k",
        "stop": "stop_sequences",
        "reasoningEffort": "output_config.effort",
    },
    "gemini": {
        **{key: f"generationConfig.{key}" for key in VALUES},
        "maxTokens": "generationConfig.maxOutputTokens",
        "stop": "generationConfig.stopSequences",
        "reasoningEffort": "generationConfig.thinkingConfig.thinking_level",
    },
    "ollama": {
        **{key: f"options.{key}" for key in ("temperature", "stop", "seed")},
        "maxTokens": "options.num_predict",
        "topP": "options.top_p",
        "topK": "options.top_k",
        "reasoningEffort": "think",
    },
}


def at(body, path):
    for key in path.split("."):
        body = body[key]
    return body


def weather(city: str) -> str:
    return f"Sunny in {city}"


@every_provider
@pytest.mark.parametrize("key", VALUES)
def test_a_key_reaches_the_wire_or_is_refused(provider, name, key):
    config = provider.config(name, **{key: VALUES[key]})
    if name == "responses":
        config["model_name"] = "gpt-4.1"
    if key not in ON_THE_WIRE[name]:
        with pytest.raises(ConfigError, match="cannot take"):
            ChatModel(config)
        return
    ChatModel(config).chat("hi")
    sent = at(provider.body, ON_THE_WIRE[name][key])
    assert (sent.lower() if isinstance(sent, str) else sent) == VALUES[key]


@every_provider
def test_the_key_and_model_name_are_sent(provider, name):
    config = provider.config(name)
    response = ChatModel(config).chat("hi")
    (sent,) = provider.requests
    assert any(value.endswith("test-key") for value in sent.headers.values())
    assert config["model_name"] in sent.path + json.dumps(sent.body)
    assert ("api-version=2024-10-21" in sent.path) == (name == "azureOpenAI")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (10, 3)
    assert response.metadata["finish_reason"]


@every_provider
def test_timeout(provider, name):
    provider.script(Reply("late", delay=3))
    model = ChatModel(provider.config(name, timeout=0.2))  # refusing the key would match too
    with pytest.raises(Exception, match="(?i)timed? ?out"):
        model.chat("hi")


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name != "ollama"])
def test_max_retries_counts_retries(provider, name):
    failure = Reply(status=503)
    provider.script(failure, "second try")
    assert (
        ChatModel(provider.config(name, max_retries=1, timeout=1)).chat("hi").message
        == "second try"
    )


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        *[
            (name, "response_format.type", "json_object")
            for name in ("openai", "azureOpenAI", "mistral")
        ],
        ("responses", "text.format.type", "json_object"),
        ("gemini", "generationConfig.responseMimeType", "application/json"),
        ("ollama", "format", "json"),
    ],
)
def test_response_format(provider, name, path, value):
    provider.script("{}")
    Agent(chat_model=provider.config(name, responseFormat="JSON")).chat("hi")
    assert at(provider.body, path) == value


@every_provider
def test_a_schema_reaches_the_provider_along_with_tools(provider, name, respond):
    provider.script(Reply(calls=[("weather", {"city": "Oslo"})]), '{"forecast": "sun"}')
    agent = Agent(chat_model=provider.config(name), tools=[weather])
    assert respond(agent, {"userMessage": "Oslo?", "schema": {"forecast": "String"}}).data == {
        "forecast": "sun"
    }
    settings = {
        k: v for k, v in provider.body.items() if k not in ("messages", "contents", "input")
    }
    assert ('"forecast"' in json.dumps(settings)) == (name not in ("mistral", "ollama"))


@every_provider
@pytest.mark.parametrize("limit", [{"max_messages": 7}, {"max_tokens": 260}])
def test_trimmed_tool_history_from_a_store_obeys_the_rules(
    provider, name, respond, limit, sqlite_url
):
    for number in range(5):
        memory = {"persistent_store": sqlite_url, **limit}
        with Agent(chat_model=provider.config(name), chat_memory=memory, tools=[weather]) as agent:
            agent.system_message(f"Persona {number}.")
            calls = [("weather", {"city": city}) for city in ("Oslo", "Lima")[: 1 + number % 2]]
            provider.script(
                Reply(calls=calls, reasoning=True), Reply(f"Answer {number}", reasoning=True)
            )
            assert respond(agent, f"Question {number}", "ada").message == f"Answer {number}"
    sent = json.dumps(provider.body)
    assert "Question 0" not in sent
    assert "Answer 3" in sent
    assert "Sunny in Lima" in sent


@every_provider
def test_successive_event_loops(provider, name):
    model = ChatModel(provider.config(name))
    assert [asyncio.run(model.achat(text)).message for text in "ab"] == [
        "You said: a",
        "You said: b",
    ]
    assert len(provider.requests) == 2


def test_an_apps_own_model_object_also_survives_successive_event_loops(provider):
    model = ChatOpenAI(model="m", base_url=provider.url + "/v1", api_key="k", max_retries=0)
    agent = Agent(chat_model=model.with_fallbacks([model]), chat_memory=True)
    asyncio.run(agent.achat("a")), asyncio.run(agent.achat("b"))
    assert (len(provider.requests), len(stored(agent))) == (2, 4)


@every_provider
def test_running_out_of_tokens_with_no_text(provider, name):
    provider.script(Reply(out_of_tokens=True, reasoning=True))
    with pytest.raises(EmptyReplyError, match="maxTokens"):
        ChatModel(provider.config(name)).chat("hi")


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_failures_pass_through_as_langchains_own(provider, name):
    provider.script(Reply(status=401), Reply(status=429))
    model = ChatModel(provider.config(name))
    with pytest.raises(ModelAuthenticationError):
        model.chat("hi")
    with pytest.raises(ModelError) as raised:
        model.chat("hi")
    assert raised.value.is_retryable


def test_anthropic_keeps_its_reasoning_within_a_turn_until_the_window_moves(provider):
    def read(words: int) -> str:
        return "word " * words

    agent = Agent(
        chat_model=provider.config("anthropic"), chat_memory={"max_tokens": 400}, tools=[read]
    )
    agent.chat("filler " * 40)
    rounds = [Reply(calls=[("read", {"words": words})], reasoning=True) for words in (1, 150)]
    provider.script(*rounds, "done")
    agent.chat("go")
    assert ["thinking" in json.dumps(each.body) for each in provider.requests[-2:]] == [True, False]


def test_gpt_5_takes_temperature_and_says_once_that_it_is_dropped(provider, caplog):
    for _ in range(2):
        ChatModel(provider.config(model_name="gpt-5-nano-x", temperature=0.3, max_tokens=50)).chat(
            "hi"
        )
    assert "temperature" not in provider.body
    assert provider.body["max_completion_tokens"] == 50
    assert caplog.text.count("takes no temperature") == 1


def test_the_environments_key_never_goes_to_another_server(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    ChatModel(model_name="llama", base_url=provider.url + "/v1").chat("hi")
    assert "for-openai-only" not in str(provider.requests[0].headers)


def test_options_go_to_the_langchain_class_as_they_are(provider):
    options = {"default_headers": {"X-Team_Name": "Blue"}, "extra_body": {"Top_K": 3}}
    ChatModel(provider.config(options=options, max_tokens=5)).chat("hi")
    assert provider.requests[0].headers["x-team_name"] == "Blue"
    assert (provider.body["Top_K"], provider.body["max_tokens"]) == (3, 5)


def test_any_other_provider_that_langchain_knows(provider):
    config = provider.config(temperature=0.5) | {"provider": "LangSmith"}
    ChatModel({**config, "options": {"use_responses_api": False}}).chat("hi")
    assert provider.body["temperature"] == 0.5
    with pytest.raises(ConfigError, match="top_k"):
        ChatModel({**config, "top_k": 3})
