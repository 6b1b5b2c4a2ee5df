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
from langchain_core.rate_limiters import BaseRateLimiter
from pydantic import BaseModel

from coldagent.providers.openai.chat import ChatOpenAI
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
        "model_kwargs": st.just({"extra_headers": {"x-team": "a"}, "extra_query": {"q": "1"}}),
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


class Recorder(BaseCallbackHandler, BaseRateLimiter):
    """A callback and a rate limiter that notes what it is told."""

    run_inline = True

    def __init__(self):
        self.seen = []

    def on_chat_model_start(self, serialized, messages, **kwargs):
        self.seen.append(messages)

    def on_llm_end(self, response, **kwargs):
        self.seen.append(response.generations[0][0].text)

    def acquire(self, *, blocking=True):
        self.seen.append("acquired")
        return True

    async def aacquire(self, *, blocking=True):
        return self.acquire()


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
@settings(
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    prompts(),
    options,
    text,
    st.lists(arguments, max_size=2),
    st.sets(st.sampled_from(["callbacks", "cache", "rate_limiter"])),
)
def test_it_sends_and_returns_what_the_stock_class_does(
    provider, build, loop, way, prompt, keys, answer, calls, attached
):
    seen = []
    for kind in langchain_openai.ChatOpenAI, ChatOpenAI:
        recorder, before = Recorder(), len(provider.requests)
        extras = {"callbacks": [recorder], "cache": InMemoryCache(), "rate_limiter": recorder}
        model = build(kind, **{name: extras[name] for name in attached}, **keys)
        model = model.bind_tools([LOOK]) if calls else model
        provider.replies.clear()
        provider.script(*[Reply(answer, [("look", each) for each in calls])] * 2)
        reply = comparable(WAYS[way](loop, model, prompt))
        WAYS[way](loop, model, prompt)  # which a cache may answer
        request, count = provider.requests[-1], len(provider.requests) - before
        # The stock class says so only if `streaming` is set.
        body = {"stream": False, **request.body}
        headers = [request.headers.get(n) for n in ("authorization", "content-type", "x-team")]
        seen.append((request.path, headers, body, reply, count, recorder.seen))
    for stock, ours in zip(*seen, strict=True):
        assert ours == stock


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # from the stock class
def test_what_only_the_stock_class_can_do_is_left_to_it(provider, build, loop, way):
    def ask(model):
        return WAYS[way](loop, model, [HumanMessage("a")])

    class Answer(BaseModel):
        city: str

    assert "headers" in ask(build(ChatOpenAI, include_response_headers=True)).response_metadata
    parsed = ask(build(ChatOpenAI).bind(response_format=Answer)).additional_kwargs["parsed"]
    assert parsed == Answer(city="text")
    ask(build(ChatOpenAI, use_responses_api=True))
    assert provider.requests[-1].path == "/v1/responses"
    other = build(langchain_openai.ChatOpenAI, default_query={"own": "1"})
    name = "async_client" if way.startswith("a") else "client"
    ask(build(ChatOpenAI).model_copy(update={name: getattr(other, name)}))
    assert provider.requests[-1].path.endswith("?own=1")


def test_a_cache_and_a_callback_from_the_context_still_see_the_call(provider, build):
    cached = build(ChatOpenAI, cache=InMemoryCache())
    assert cached.invoke([HumanMessage("a")]).text == cached.invoke([HumanMessage("a")]).text
    assert len(provider.requests) == 1
    with get_usage_metadata_callback() as usage:
        build(ChatOpenAI).invoke([HumanMessage("a")])
    assert len(usage.usage_metadata) == 1
