"""What single providers need: their endings, cache breakpoints, call ids and private names."""

import json
import sys
from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain.chat_models import base as langchain_models
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from coldagent import Agent, ChatModel, ConfigError, EmptyReplyError
from coldagent.middleware import MemoryMiddleware
from tests.support.helpers import stored
from tests.support.provider import PROVIDERS, Reply
from tests.support.wire_formats import Gemini, text_in

CACHING = {"max_messages": 8, "evict_to": 4, "recall": True}


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


def answer(agent, question, streams):
    return list(agent.chat_stream(question)) if streams else agent.chat(question)


@pytest.mark.filterwarnings("ignore:.* is not a valid FinishReason")
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", "MODEL_ARMOR", "OTHER", "NEW_FAULT"])
def test_gemini_failing_after_some_text_is_an_error(provider, reason, streams):
    agent = Agent(chat_model=provider.config("gemini"), chat_memory=True)
    provider.script(Reply("Let me look", finish=reason), Reply("Cut sh", out_of_tokens=True))
    with pytest.raises(EmptyReplyError, match=reason):
        answer(agent, "one", streams)
    answer(agent, "two", streams)
    assert stored(agent) == ["two", "Cut sh"]


def test_gemini_failing_as_a_fallback_is_an_error(provider):
    first, second = (ChatModel(provider.config(name)).runnable for name in ("openai", "gemini"))
    provider.script(Reply(status=500), Reply("Let me look", finish="MALFORMED_FUNCTION_CALL"))
    with pytest.raises(EmptyReplyError, match="MALFORMED_FUNCTION_CALL"):
        Agent(chat_model=first.with_fallbacks([second])).chat("hi")


def test_the_middleware_does_not_store_geminis_failure_as_an_answer(provider, name):
    provider.script(Reply("Let me look", finish="MALFORMED_FUNCTION_CALL"), "Hello.")
    with MemoryMiddleware(name=name) as memory:
        app = create_agent(ChatModel(provider.config("gemini")).runnable, middleware=[memory])
        for question in "one", "two":
            app.invoke({"messages": question}, {"configurable": {"session_id": "ada"}})
    assert [text_in(each["parts"]) for each in provider.body["contents"]] == ["two"]


def prefixes_at_breakpoints(body):
    messages = body.get("messages") or body["input"]
    said = [text_in(message["content"]) for message in messages]
    return [said[: at + 1] for at, m in enumerate(messages) if "cache_breakpoint" in json.dumps(m)]


@pytest.mark.parametrize("name", ["openai", "responses"])
@pytest.mark.parametrize("model", ["gpt-5.6", "gpt-6-mini"])
def test_each_prompt_has_a_breakpoint_that_the_one_before_wrote(provider, name, model):
    config = provider.config(name, model_name=model)
    agent = Agent(chat_model=config, chat_memory=CACHING, system_message="Be brief.")
    provider.script(*["Noted."] * 30)
    for number in range(30):
        agent.chat(f"My parrot learned word {number}")
    bodies = [request.body for request in provider.requests]
    assert len(bodies) == 30
    last = (bodies[-1].get("messages") or bodies[-1]["input"])[-1]
    assert text_in(last["content"]).count("parrot") > 1  # recalled messages, which vary
    assert "cache_breakpoint" not in json.dumps(last)
    hits = [
        any(len(prefix) > 1 and prefix in old for prefix in new)
        for old, new in pairwise(map(prefixes_at_breakpoints, bodies))
    ]
    assert sum(hits) >= 18  # all but the turns that cut the window
    assert "cache_breakpoint" not in repr(agent.memory.history().messages)


@pytest.mark.parametrize("models", [["gpt-5.5"], ["gpt-35-turbo"], ["gpt-5.6", "gpt-4o"]])
def test_older_models_get_no_breakpoint(provider, models):
    first, *others = (ChatModel(provider.config(model_name=each)).runnable for each in models)
    Agent(chat_model=first.with_fallbacks(others), chat_memory=CACHING).chat("hi")
    assert [r.body["messages"][0]["content"] for r in provider.requests] == ["hi"]


def turn_with_call_0(*cities, content="", **fields):
    calls = [{"name": "weather", "args": {"city": city}, "id": "call_0"} for city in cities]
    return [
        HumanMessage(f"Weather in {cities}?"),
        AIMessage(content, tool_calls=calls, **fields),
        *(ToolMessage(weather(city), tool_call_id="call_0") for city in cities),
        AIMessage("Sunny."),
    ]


@pytest.mark.parametrize("name", PROVIDERS)
def test_turns_that_share_a_call_id_are_sent_with_unique_and_stable_ones(provider, name):
    agent = Agent(chat_model=provider.config(name), chat_memory=True, tools=[weather])
    for city in "Oslo", "Rome", "Lima":
        agent.memory.history().add_messages(turn_with_call_0(city))
    agent.chat("one")
    agent.chat("two")
    bodies = [request.body for request in provider.requests]
    first, second = (b.get("messages") or b.get("input") or b["contents"] for b in bodies)
    assert second[: len(first)] == first
    assert all(weather(city) in json.dumps(first) for city in ("Oslo", "Rome", "Lima"))
    results = [m for m in agent.memory.history().messages if m.type == "tool"]
    assert [m.tool_call_id for m in results] == ["call_0"] * 3


def test_a_repeated_id_changes_in_the_content_block_too(provider):
    agent = Agent(chat_model=provider.config("anthropic"), chat_memory=True, tools=[weather])
    for city in "Oslo", "Rome":
        block = {"type": "tool_use", "id": "call_0", "name": "weather", "input": {"city": city}}
        agent.memory.history().add_messages(turn_with_call_0(city, content=[block]))
    agent.chat("one")
    assert len(provider.requests) == 1
    assert json.dumps(provider.body).count('"type": "tool_use"') == 2


def test_a_signature_follows_its_call_to_the_new_id(provider):
    agent = Agent(chat_model=provider.config("gemini"), chat_memory=True, tools=[weather])
    signed = {"__gemini_function_call_thought_signatures__": {"call_0": Gemini.SIGNATURE}}
    for city in "Oslo", "Rome":
        agent.memory.history().add_messages(turn_with_call_0(city, additional_kwargs=signed))
    agent.chat("one")
    parts = [p for each in provider.body["contents"] for p in each["parts"] if "functionCall" in p]
    assert [part.get("thoughtSignature") for part in parts] == [Gemini.SIGNATURE] * 2


def test_mistral_is_sent_what_it_wrote_beside_a_call(provider):
    agent = Agent(chat_model=provider.config("mistral"), chat_memory=True, tools=[weather])
    provider.script(Reply("Your code is 4711.", calls=[("weather", {"city": "Oslo"})]), "Sunny.")
    agent.chat("one")
    agent.chat("What was my code?")
    assert [json.dumps(r.body).count("4711") for r in provider.requests] == [0, 1, 1]
    assert "Sunny in Oslo" in stored(agent)


def test_without_langchains_table_of_providers_building_says_what_to_do(monkeypatch):
    monkeypatch.delattr(langchain_models, "_BUILTIN_PROVIDERS")
    with pytest.raises(ConfigError, match="init_chat_model"):
        Agent(chat_model={"provider": "groq", "model_name": "any"})


@pytest.mark.parametrize("responses", [False, True])
def test_tools_work_without_langchains_private_choice_of_api(provider, responses):
    class Renamed(ChatOpenAI):
        @property
        def _use_responses_api(self):
            if sys._getframe(1).f_globals["__name__"].startswith("coldagent"):
                raise AttributeError
            return super()._use_responses_api

    model = Renamed(base_url=f"{provider.url}/v1", api_key="key", use_responses_api=responses)
    provider.script(Reply(calls=[("weather", {"city": "Oslo"})]), "Sunny.")
    agent = Agent(chat_model=model, chat_memory=True, tools=[weather])
    agent.chat("hi")
    assert stored(agent)[-2:] == ["Sunny in Oslo", "Sunny."]
