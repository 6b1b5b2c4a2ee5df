"""OpenAI's real client: URLs, patches, odd streams, stopping, and reasoning that is sent back."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from pathlib import Path
from unittest import mock

import openai
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai import StreamChunkTimeoutError
from openai.resources.chat.completions import AsyncCompletions, Completions
from openai.types.chat import ChatCompletion

from coldagent import Agent
from coldagent.errors import EmptyReplyError
from tests.support.provider import Reply
from tests.support.raw_provider import RawProvider, event
from tests.support.tools import add

CALL = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a": 2}'}}


async def astreamed(agent, text):
    return "".join([piece async for piece in agent.achat_stream(text)])


WAYS = {
    "chat": lambda agent, text: agent.chat(text).message,
    "achat": lambda agent, text: asyncio.run(agent.achat(text)).message,
    "stream": lambda agent, text: "".join(agent.chat_stream(text)),
    "astream": lambda agent, text: asyncio.run(astreamed(agent, text)),
}
every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def raw():
    with RawProvider() as server:
        yield server


@every_way
@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
def test_a_request_goes_to_the_configured_host(provider, way, path):
    agent = Agent(chat_model=provider.config(base_url=provider.url + path))
    assert WAYS[way](agent, "a") == "You said: a"
    assert provider.requests[-1].path == path.rstrip("/") + "/chat/completions"


@every_way
@pytest.mark.parametrize("name", ["openai", "azureOpenAI"])
def test_a_wrapper_of_create_sees_the_messages(provider, monkeypatch, way, name):
    agent, seen = Agent(chat_model=provider.config(name), tools=[add]), []
    WAYS[way](agent, "before the wrapper")
    kind = AsyncCompletions if way.startswith("a") else Completions

    @wraps(create := kind.create)
    def traced(self, **arguments):
        seen.append(arguments["messages"][-1]["content"])
        return create(self, **arguments)

    monkeypatch.setattr(kind, "create", traced)
    provider.script(Reply("", [("add", {"a": 2})]), "Three.")
    assert WAYS[way](agent, "a") == "Three."
    assert seen == ["a", "3"]


def test_a_wrapper_of_request_is_given_the_sdks_models(provider, monkeypatch):
    request, seen = openai.OpenAI.request, []

    def traced(*args, **kwargs):
        seen.append(request(*args, **kwargs))
        return seen[-1]

    monkeypatch.setattr(openai.OpenAI, "request", traced)
    Agent(chat_model=provider.config()).chat("a")
    assert seen[0].usage.total_tokens == 13


def test_a_mock_of_create_keeps_the_call_from_the_service(provider):
    choice = {"message": {"role": "assistant", "content": "Mocked."}, "finish_reason": "stop"}
    reply = ChatCompletion.construct(choices=[choice])
    with mock.patch.object(Completions, "create", return_value=reply):
        assert Agent(chat_model=provider.config()).chat("a").message == "Mocked."
    assert not provider.requests


def test_a_patch_of_generate_sees_the_messages(provider):
    spy = {"autospec": True, "side_effect": BaseChatModel.generate}
    with mock.patch.object(BaseChatModel, "generate", **spy) as generate:
        Agent(chat_model=provider.config()).chat("a")
    assert generate.call_args.args[1][0][-1].content == "a"


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("then", ["stays open", "breaks off", "sends more"])
def test_a_stream_is_whole_at_done(raw, way, newline, then):
    def answer(handler):
        end = newline * 2
        handler.begin()
        handler.write(f": waiting{end}" + event({"content": "Whole."}, "stop", end))
        handler.write(f"data: [DONE]{end}: idle{end}")
        if then == "sends more":
            handler.write(event({"content": "More."}) + "data: not JSON\n\n")
        if then == "stays open":
            handler.wait_for_hangup()
        handler.close_connection = True

    raw.answer = answer
    assert WAYS[way](Agent(chat_model=raw.config(timeout=5)), "a") == "Whole."


def test_keep_alive_comments_do_not_hold_off_the_chunk_timeout(raw):
    def answer(handler):
        handler.begin()
        for _ in range(500):
            handler.write(": keep-alive\n\n")
            time.sleep(0.02)
        handler.close_connection = True

    raw.answer = answer
    agent = Agent(chat_model=raw.config(options={"stream_chunk_timeout": 0.3}))
    with pytest.raises(StreamChunkTimeoutError):
        WAYS["astream"](agent, "a")


@pytest.mark.parametrize(
    ("keys", "error"),
    [({"timeout": 0.3}, "timed out"), ({"options": {"stream_chunk_timeout": 0.3}}, "No streaming")],
)
def test_a_silent_async_stream_from_anthropic_ends(raw, keys, error):
    def answer(handler):
        handler.begin()
        handler.wait_for_hangup()

    raw.answer = answer
    agent = Agent(chat_model=raw.config(provider="anthropic", max_retries=0, **keys))
    with pytest.raises(Exception, match=error):
        WAYS["astream"](agent, "a")


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("has_headers", [False, True])
def test_stop_closes_the_request_of_a_silent_model(raw, name, has_headers):
    def answer(handler):
        if has_headers:
            handler.begin()
        handler.wait_for_hangup()

    raw.answer = answer
    stream = Agent(chat_model=raw.config(provider=name, max_retries=2)).chat_stream("a")
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    assert raw.is_waiting.wait(20)
    stream.stop()
    reader.join()
    assert raw.was_hung_up.wait(10)
    assert len(raw.bodies) == 1


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("is_async", [False, True])
def test_closing_a_stream_ends_a_reader_that_waits_and_stores_nothing(raw, name, is_async):
    def answer(handler):
        handler.begin()
        handler.wait_for_hangup()

    async def read_and_close():
        stream = agent.achat_stream("a", "ada")
        reader = asyncio.ensure_future(anext(stream, None))
        assert await asyncio.to_thread(raw.is_waiting.wait, 20)
        await stream.aclose()
        assert await reader is None

    raw.answer = answer
    agent = Agent(chat_model=raw.config(provider=name), chat_memory=True)
    if is_async:
        asyncio.run(read_and_close())
    else:
        stream = agent.chat_stream("a", "ada")
        with ThreadPoolExecutor() as pool:
            reader = pool.submit(list, stream)
            assert raw.is_waiting.wait(20)
            stream.close()
            assert reader.result() == []
    assert raw.was_hung_up.wait(10)
    assert agent.memory.turns("ada") == []


def test_stop_closes_a_reused_connection_and_no_other(raw):
    agent, ports = Agent(chat_model=raw.config(max_retries=1)), []
    may_answer, is_asked = threading.Event(), threading.Event()

    def answer(handler):
        if handler.body["messages"][-1]["content"] == "other":
            is_asked.set()
            may_answer.wait(20)
            return handler.reply({"content": "Fine."})
        ports.append(handler.client_address[1])
        return handler.wait_for_hangup() if ports[1:] else handler.whole("{}", status=401)

    raw.answer, heard = answer, []
    other = threading.Thread(target=lambda: heard.append(WAYS["stream"](agent, "other")))
    other.start()
    assert is_asked.wait(20)
    with pytest.raises(openai.AuthenticationError):  # which leaves its connection open
        WAYS["stream"](agent, "first")
    reader = threading.Thread(target=list, args=[stream := agent.chat_stream("a")])
    reader.start()
    assert raw.is_waiting.wait(20)
    stream.stop()
    assert raw.was_hung_up.wait(10)
    may_answer.set()
    other.join()
    reader.join()
    assert (heard, len(raw.bodies), len(set(ports))) == (["Fine."], 3, 1)


def deepseek(handler):
    messages = handler.body["messages"]
    if any(m["role"] == "assistant" and "reasoning_content" not in m for m in messages):
        error = {"message": "The `reasoning_content` in the thinking mode must be passed back."}
        handler.whole(json.dumps({"error": error}), status=400)
    elif messages[-1]["content"] == "add":
        handler.reply({"reasoning_content": "Add for ada@example.com."}, {"tool_calls": [CALL]})
    else:
        handler.reply({"reasoning_content": "Say it."}, {"content": "Three."})


@every_way
def test_deepseek_is_sent_its_earlier_reasoning_and_others_are_not(raw, provider, tmp_path, way):
    memory = {"persistent_store": f"sqlite:///{tmp_path}/chat.db", "redact": [r"\w+@example\.com"]}
    raw.answer, model = deepseek, raw.config(model_name="deepseek-v4-pro")
    keys = {"chat_model": model, "chat_memory": memory}
    assert WAYS[way](Agent(**keys, tools=[add]), "add") == "Three."
    program = "from coldagent import Agent; from tests.support.tools import add; "
    program += f"Agent(**{keys!r}, tools=[add]).chat('again')"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
    replies = [m for m in raw.bodies[-1]["messages"] if m["role"] == "assistant"]
    first, second = (reply["reasoning_content"] for reply in replies)
    assert (first[:7], second, len(raw.bodies)) == ("Add for", "Say it.", 3)
    assert "ada@example.com" not in first
    for name in "openai", "responses", "anthropic", "gemini", "mistral", "ollama":
        Agent(chat_model=provider.config(name), chat_memory=memory, tools=[add]).chat("other")
        assert "Three." in (sent := json.dumps(provider.body))
        assert "Say it." not in sent


def test_other_services_reasoning_is_not_stored_and_deepseek_takes_their_turns(raw, tmp_path):
    keys = {"chat_memory": {"persistent_store": f"sqlite:///{tmp_path}/chat.db"}, "tools": [add]}
    raw.answer = lambda handler: handler.reply({"reasoning_content": "Hmm."}, {"content": "Hi."})
    (agent := Agent(chat_model=raw.config(), **keys)).chat("a")
    assert not agent.memory.turns()[0].messages[-1].additional_kwargs
    raw.answer = deepseek
    Agent(chat_model=raw.config(model_name="deepseek-flash"), **keys).chat("b")
    assert raw.bodies[-1]["messages"][-2]["reasoning_content"] == ""


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_the_pieces_of_a_reasoning_block_are_sent_back_joined(raw, way):
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in "xy"]
    second = text | {"index": 1, "text": "Next."}
    pieces = [text | {"text": "Let", "signature": ""}, text | {"text": " me."}]
    pieces += [text | {"signature": "signed"}, *sealed, second]

    def answer(handler):
        if handler.body["messages"][-1]["role"] == "tool":
            return handler.reply({"content": "Three."})
        return handler.reply(*({"reasoning_details": [p]} for p in pieces), {"tool_calls": [CALL]})

    raw.answer = answer
    assert WAYS[way](Agent(chat_model=raw.config(), tools=[add]), "a") == "Three."
    joined = text | {"text": "Let me.", "signature": "signed"}
    assert raw.bodies[-1]["messages"][-2]["reasoning_details"] == [joined, *sealed, second]


@pytest.mark.parametrize("stock", ["ChatOpenAI", "chat_models.base.BaseChatOpenAI"])
@every_way
def test_a_patch_of_the_stock_class_keeps_calls_from_the_service(provider, way, stock):
    result = ChatResult(generations=[ChatGeneration(message=AIMessage("Mock"))])
    chunk = ChatGenerationChunk(
        message=AIMessageChunk("Mock"), generation_info={"finish_reason": "stop"}
    )

    async def chunks(*args, **kwargs):
        yield chunk

    name, fake = {
        "chat": ("_generate", mock.Mock(return_value=result)),
        "achat": ("_agenerate", mock.AsyncMock(return_value=result)),
        "stream": ("_stream", mock.Mock(return_value=iter([chunk]))),
        "astream": ("_astream", chunks),
    }[way]
    agent = Agent(chat_model=provider.config())
    with mock.patch(f"langchain_openai.{stock}.{name}", fake):
        assert WAYS[way](agent, "hi") == "Mock"
    assert not provider.requests


def test_a_mock_that_is_no_completion_is_named(provider):
    reply = mock.MagicMock(choices=[mock.MagicMock()])
    with (
        mock.patch.object(Completions, "create", return_value=reply),
        pytest.raises(EmptyReplyError, match=r"MagicMock.*ChatCompletion"),
    ):
        Agent(chat_model=provider.config()).chat("hi")


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize(
    ("body", "kind"), [("<html>hi</html>", "text/html"), ('{"error": "No."}', "application/json")]
)
def test_a_page_in_place_of_a_stream_points_to_base_url(raw, way, body, kind):
    raw.answer = lambda handler: handler.whole(body, kind)
    with pytest.raises(EmptyReplyError, match=f"{kind}.*base_url"):
        WAYS[way](Agent(chat_model=raw.config()), "hi")


@every_way
def test_a_server_that_asks_for_earlier_reasoning_gets_it_under_any_name(raw, way):
    raw.answer = deepseek
    agent = Agent(chat_model=raw.config(model_name="my-alias"), chat_memory=True, tools=[add])
    assert [WAYS[way](agent, text) for text in "abc"] == ["Three."] * 3
    assert [len(body["messages"]) for body in raw.bodies] == [1, 3, 3, 5]
    assert [m["reasoning_content"] for m in raw.bodies[-1]["messages"][1::2]] == ["", "Say it."]


@pytest.mark.parametrize("words", [150, 1500])
def test_reasoning_that_is_sent_back_stays_within_max_tokens(raw, words):
    def answer(handler):
        is_question = handler.body["messages"][-1]["role"] == "user"
        said = {"tool_calls": [CALL]} if is_question else {"content": "Three."}
        handler.reply({"reasoning_content": "hmm " * words}, said)

    raw.answer, model = answer, raw.config(model_name="deepseek-reasoner")
    agent = Agent(chat_model=model, chat_memory={"max_tokens": 900}, tools=[add])
    for number in range(5):
        agent.chat(f"q{number}")
    assert max(json.dumps(body).count("hmm") for body in raw.bodies) < 900
    assert "q3" in (sent := json.dumps(raw.bodies[-1]))
    assert "truncated" not in sent
