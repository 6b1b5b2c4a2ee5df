"""Our `ChatOpenAI` beside the stock one, so that an upgrade of either cannot drift in silence."""

import asyncio
from functools import reduce
from operator import add

import httpx2
import langchain_openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from coldagent.providers.openai import ChatOpenAI
from tests.support.provider import Reply

LOOK = {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}}
text = st.text(min_size=1, max_size=30).filter(str.strip)
arguments = st.dictionaries(st.sampled_from("abc"), st.integers(0, 99) | text, max_size=2)
picture = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
question = st.builds(
    HumanMessage,
    text | text.map(lambda said: [{"type": "text", "text": said}, picture]),
    name=st.none() | st.just("ada"),
)
options = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.just(0.25),
        "max_tokens": st.just(50),
        "stop": st.just(["END"]),
        "extra_body": st.just({"seed": 3}),
        "default_query": st.just({"tenant": "a b"}),
        "output_version": st.just("v1"),
        "streaming": st.booleans(),
    },
)


@st.composite
def prompts(draw):
    messages = draw(st.lists(st.builds(SystemMessage, text), max_size=1))
    for number in range(draw(st.integers(0, 3))):
        messages.append(draw(question))
        if draw(st.booleans()):
            call = {"name": "look", "args": draw(arguments), "id": f"call_{number}"}
            messages += [AIMessage("", tool_calls=[call])]
            messages += [ToolMessage(draw(text), tool_call_id=call["id"])]
        messages.append(AIMessage(draw(text)))
    return [*messages, draw(question)]


async def astreamed(model, prompt):
    return reduce(add, [chunk async for chunk in model.astream(prompt)])


WAYS = {
    "invoke": lambda loop, model, prompt: model.invoke(prompt),
    "ainvoke": lambda loop, model, prompt: loop.run(model.ainvoke(prompt)),
    "stream": lambda loop, model, prompt: reduce(add, model.stream(prompt)),
    "astream": lambda loop, model, prompt: loop.run(astreamed(model, prompt)),
}


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def build(provider, loop):
    with httpx2.Client() as client:
        keys = {"http_client": client, "http_async_client": httpx2.AsyncClient(), "api_key": "key"}
        keys |= {"model": "gpt-4o-mini", "base_url": f"{provider.url}/v1", "stream_usage": True}
        yield lambda kind, **more: kind(**keys, **more)
        loop.run(keys["http_async_client"].aclose())


def comparable(message):
    """Without the ids, which are new in each reply."""
    fields = message.model_dump()
    fields["id"] = fields["id"][:7]
    fields["response_metadata"].pop("id", None)
    blocks = fields["content"] if isinstance(fields["content"], list) else []
    for call in *fields["tool_calls"], *fields.get("tool_call_chunks", ()), *blocks:
        call.pop("id", None)
    return fields


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(prompts(), options, text, st.lists(arguments, max_size=2), st.booleans())
def test_it_sends_and_returns_what_the_stock_class_does(
    provider, build, loop, way, prompt, keys, answer, calls, is_observed
):
    seen = []
    for kind in langchain_openai.ChatOpenAI, ChatOpenAI:
        model = build(kind, callbacks=[BaseCallbackHandler()] * is_observed, **keys)
        provider.script(Reply(answer, [("look", each) for each in calls]))
        reply = WAYS[way](loop, model.bind_tools([LOOK]) if calls else model, prompt)
        request = provider.requests[-1]
        # The stock class says so only if `streaming` is set.
        body = {"stream": False, **request.body}
        headers = [request.headers.get(name) for name in ("authorization", "content-type")]
        seen.append((request.path, headers, body, comparable(reply)))
    for stock, ours in zip(*seen, strict=True):
        assert ours == stock


def test_a_cache_and_a_callback_from_the_context_still_see_the_call(provider, build):
    cached = build(ChatOpenAI, cache=InMemoryCache())
    assert cached.invoke([HumanMessage("a")]).text == cached.invoke([HumanMessage("a")]).text
    assert len(provider.requests) == 1
    with get_usage_metadata_callback() as usage:
        build(ChatOpenAI).invoke([HumanMessage("a")])
    assert len(usage.usage_metadata) == 1
