"""Wrapped models, keys from the environment, retries and limits, through the real clients."""

import json
from pathlib import Path

import pytest

from coldagent import Agent, ChatModel, ConfigError
from tests.support.provider import PROVIDERS, Reply

CALL = Reply(calls=[("weather", {"city": "Oslo"})])


def weather(city: str) -> str:
    """Tell the weather."""
    return f"Sunny in {city}"


@pytest.mark.parametrize("name", PROVIDERS)
def test_retries_stay_with_tools(provider, name):
    model = ChatModel(provider.config(name)).runnable.with_retry(wait_exponential_jitter=False)
    provider.script(Reply(status=503), CALL, "done")
    assert Agent(chat_model=model, tools=[weather]).chat("hi").message == "done"
    assert "Sunny in Oslo" in json.dumps(provider.body)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.with_retry(),
        lambda model: model.with_config(tags=["a"]),
        lambda model: model.with_retry().with_fallbacks([model]),
    ],
)
def test_bound_arguments_stay_with_tools_and_a_schema(provider, respond, wrap):
    model = wrap(ChatModel(provider.config()).runnable.bind(seed=7, extra_body={"top_k": 3}))
    request = {"user_message": "hi", "schema": {"city": "String"}}
    respond(Agent(chat_model=model, tools=[weather]), request)
    assert "response_format" in provider.body
    ChatModel(model).bind_tools([weather]).invoke("hi")
    sent = [(r.body["seed"], r.body["top_k"], len(r.body["tools"])) for r in provider.requests]
    assert sent == [(7, 3, 1)] * 2


def test_a_hosted_tool_stays_and_a_bound_function_is_not_doubled(provider):
    model = ChatModel(provider.config("responses")).bind_tools([{"type": "web_search"}, weather])
    Agent(chat_model=model, tools=[weather]).chat("hi")
    assert [tool["type"] for tool in provider.body["tools"]] == ["web_search", "function"]


def test_ollama_never_answers_part_of_a_prompt(provider, respond):
    provider.context_characters = 500
    with pytest.raises(Exception, match="context|too l"):
        respond(ChatModel(provider.config("ollama")), "word " * 500)


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {"headers": {"X-Team": "blue"}}}])
def test_ollamas_key_never_goes_to_another_server(provider, respond, monkeypatch, options):
    monkeypatch.setenv("OLLAMA_API_KEY", "for-ollama-only")
    respond(ChatModel(provider.config("ollama", api_key=None, options=options)), "hi")
    assert "for-ollama-only" not in str(provider.requests[0].headers)


@pytest.mark.parametrize("status", [429, 502])
def test_mistral_retries(provider, respond, status):
    provider.script(Reply(status=status), "done")
    assert respond(ChatModel(provider.config("mistral", max_retries=1)), "hi").message == "done"


@pytest.mark.parametrize(("status", "attempts"), [(429, 2), (401, 1)])
def test_mistral_stops_retrying(provider, status, attempts):
    provider.script(*[Reply(status=status)] * 3)
    with pytest.raises(Exception, match=str(status)):
        ChatModel(provider.config("mistral", max_retries=1)).chat("hi")
    assert len(provider.requests) == attempts


@pytest.mark.parametrize("model", ["gpt-5-pro", "codex-mini-latest", "gpt-6"])
def test_names_that_switch_to_the_responses_api(provider, respond, model):
    with pytest.raises(ConfigError, match="stop: OpenAI's Responses API"):
        Agent(chat_model=provider.config(model_name=model, stop=["x"]), tools=[weather]).chat("hi")
    config = provider.config(model_name=model, max_tokens=50, response_format="json")
    provider.script(CALL, "{}")
    response = respond(Agent(chat_model=config, tools=[weather]), "hi")
    assert provider.body["max_output_tokens"] == 50
    assert provider.body["text"]["format"] == {"type": "json_object"}
    assert (response.usage.input_tokens, response.usage.output_tokens) == (20, 6)
    agents = [Agent(chat_model=provider.config(model_name=each)) for each in (model, "gpt-5")]
    assert len({agent.preview("Привет 12345").tokens for agent in agents}) == 1


@pytest.mark.parametrize(
    ("name", "key", "server"),
    [
        ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        ("azureOpenAI", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"),
        ("azureOpenAI", "AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_ENDPOINT"),
        ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
        ("mistral", "MISTRAL_API_KEY", "MISTRAL_BASE_URL"),
        ("ollama", "OLLAMA_API_KEY", "OLLAMA_HOST"),
    ],
)
def test_a_key_in_dotenv_goes_to_the_server_named_beside_it(provider, name, key, server):
    config = provider.config(name, api_key=None)
    Path(".env").write_text(f"{key}=from-the-file\n{server}={config['base_url']}\n")
    ChatModel(config | {"base_url": None}).chat("hi")
    ChatModel(config).chat("hi")
    sent = ["from-the-file" in str(each.headers) for each in provider.requests]
    assert sent == [True, name == "azureOpenAI"]


def test_the_environment_comes_before_dotenv(provider, monkeypatch):
    Path(".env").write_text("OPENAI_API_KEY=from-the-file\n")
    monkeypatch.setenv("OPENAI_API_KEY", "from-the-shell")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1")
    ChatModel(model_name="gpt-4o-mini").chat("hi")
    assert provider.requests[0].headers["authorization"] == "Bearer from-the-shell"
