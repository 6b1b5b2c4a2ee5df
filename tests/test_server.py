"""The server, through OpenAI's SDK and ChatOpenAI, on a real uvicorn."""

import asyncio
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import openai
import pytest
import uvicorn
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from coldagent import Agent, Caller, ConfigError, Memory
from coldagent.server import create_app
from coldagent.testing import ScriptedChatModel, tool_call

OPEN_WEBUI = {"X-OpenWebUI-User-Id": "ada", "X-OpenWebUI-Chat-Id": "c1"}
TITLE = "### Task:\nGenerate a concise title summarizing the chat history.\n### Guidelines:"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(agent, api_key=None, under=""):
            app = create_app(agent, api_key=api_key)
            if under:
                app = Starlette(routes=[Mount(under, app)])
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            eventually(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{under}/v1"
            client = openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0)
            return stack.enter_context(client)

        yield start


def helper(model=None, **keys):
    return Agent({"name": "helper", "chat_memory": True, **keys}, chat_model=model or echo())


def echo():
    return ScriptedChatModel()


def messages(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def ask(client, *texts, stream=False, **more):
    arguments = {"model": "helper", "messages": messages(*texts), "user": "ada", **more}
    if stream:
        chunks = client.chat.completions.create(stream=True, **arguments)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return client.chat.completions.create(**arguments).choices[0].message.content


def chats(agent, user="ada"):
    """The questions of each conversation."""
    return sorted(
        [turn.messages[0].text for turn in agent.memory.turns(user, name)]
        for name in agent.memory.conversations(user)
    )


def test_models_replies_and_usage_when_mounted(serve):
    client = serve(helper(description="Helps."), under="/ai")
    assert [(m.id, m.description) for m in client.models.list()] == [("helper", "Helps.")]
    assert client.models.retrieve("helper").id == "helper"
    asked = {"model": "helper", "messages": messages("one two"), "user": "ada", "temperature": 0}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in whole, streamed:
        assert reply.choices[0].message.content == "You said: one two"
        assert reply.choices[0].finish_reason == "stop"
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 4)


def test_chat_openai_with_memory_streams_and_a_schema(serve):
    class City(BaseModel):
        name: str

    model = ScriptedChatModel(["Hello.", "You are Ada.", '{"name": 7}', '{"name": "Porto"}'])
    client = serve(helper(model))
    headers = {"X-User-Id": "ada", "X-Conversation-Id": "c"}
    with httpx2.Client() as http:
        chat = ChatOpenAI(
            model="helper",
            base_url=str(client.base_url),
            api_key="none",
            default_headers=headers,
            http_client=http,
        )
        assert chat.invoke("I am Ada.").text == "Hello."
        assert "".join(chunk.text for chunk in chat.stream("Who am I?")) == "You are Ada."
        assert [m.text for m in model.prompts[1]] == ["I am Ada.", "Hello.", "Who am I?"]
        assert chat.with_structured_output(City).invoke("A city?") == City(name="Porto")


def test_system_messages_pictures_and_context(serve):
    def plan(caller: Caller) -> str:
        """The user's plan."""
        return f"{caller.user_id} {caller.context['plan']}"

    model = ScriptedChatModel([tool_call("plan"), lambda prompt: prompt[-1].text])
    client = serve(helper(model, system_message="Be kind.", tools=[plan]))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    sent = [{"role": "system", "content": "In French."}, *messages([picture])]
    assert ask(client, messages=sent, metadata={"plan": "pro"}) == "ada pro"
    assert model.prompts[0][0].text == "Be kind.\n\nIn French."
    assert "AAAA" in str(model.prompts[0][1].content)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("memory", [True, {"redact": True}, {"persistent_store": "sqlite:///m.db"}])
def test_chats_that_open_alike_stay_apart(serve, memory, stream):
    with helper(chat_memory=memory) as agent:
        client = serve(agent)
        transcripts = {"a": [], "b": [], "c": []}
        for chat, text in zip(
            "abacbabc", ["hi", "hi", "a1", "hi", "b1", "a2", "b2", "c1"], strict=True
        ):
            transcripts[chat].append(text)
            transcripts[chat].append(ask(client, *transcripts[chat], stream=stream))
        assert chats(agent) == [["hi", "a1", "a2"], ["hi", "b1", "b2"], ["hi", "c1"]]


def test_a_chat_is_found_after_trimming_and_redaction(serve):
    agent = helper(chat_memory={"max_messages": 2, "redact": True})
    client, transcript = serve(agent), []
    for number in range(8):
        transcript.append(f"{number}: write to ada@example.com")
        transcript.append(ask(client, *transcript))
    assert len(chats(agent)) == 1


def test_without_a_name_regenerate_replaces_and_an_edit_branches(serve):
    model = ScriptedChatModel(["A", "B", "B again", "C"])
    agent = helper(model)
    client = serve(agent)
    for transcript in ["a"], ["a", "A", "b"], ["a", "A", "b"], ["a", "A", "c"]:
        ask(client, *transcript)
        assert [m.text for m in model.prompts[-1]] == transcript
    assert chats(agent) == [["a", "b"], ["a", "c"]]


def test_open_webui_edits_in_place(serve):
    model = ScriptedChatModel(["A", "B", "C", "D"])
    agent = helper(model)
    client = serve(agent)
    tools = [{"type": "function", "function": {"name": "get_time"}}]
    for transcript in ["a"], ["a", "A", "b"], ["a", "A", "c"], ["d"]:
        ask(client, *transcript, stream=True, tools=tools, extra_headers=OPEN_WEBUI)
        assert [m.text for m in model.prompts[-1]] == transcript
        assert chats(agent) == [transcript[::2]]


@pytest.mark.parametrize("other_question", ["a", "b"])
def test_open_webui_goes_back_to_another_version_of_the_first_turn(serve, other_question):
    model = ScriptedChatModel(["A", "B", "C", "D"])
    agent = helper(model)
    client = serve(agent)
    for transcript in ["a"], [other_question], ["a", "A", "c"], ["a", "A", "d"]:
        ask(client, *transcript, stream=True, extra_headers=OPEN_WEBUI)
        assert [m.text for m in model.prompts[-1]] == transcript
        assert chats(agent) == [transcript[::2]]


@pytest.mark.parametrize(
    ("transcript", "kept"),
    [
        (["a", "OK", "new"], ["a", "new"]),
        (["a", "OK", "b", "OK", "new"], ["a", "b", "new"]),
        (["c", "C", "new"], ["a", "b", "c", "new"]),
    ],
)
def test_an_open_webui_edit_keeps_the_turns_before_it(serve, transcript, kept):
    agent = helper(ScriptedChatModel(["OK", "OK", "C", "D", "E"]))
    client, chat = serve(agent), []
    for question in "abcd":
        chat += [question, ask(client, *chat, question, stream=True, extra_headers=OPEN_WEBUI)]
    ask(client, *transcript, stream=True, extra_headers=OPEN_WEBUI)
    assert chats(agent) == [kept]


def test_open_webui_may_compact_every_earlier_turn_away(serve):
    agent = helper()
    client = serve(agent)
    ask(client, "a", stream=True, extra_headers=OPEN_WEBUI)
    compacted = [{"role": "system", "content": "[CONVERSATION SUMMARY]\nIt was a."}, *messages("b")]
    ask(client, messages=compacted, stream=True, extra_headers=OPEN_WEBUI)
    assert chats(agent) == [["a", "b"]]


def test_a_chat_is_continued_without_reading_the_others(serve, monkeypatch):
    agent = helper()
    client, other_worker = serve(agent), serve(agent)
    first = ["a", ask(client, "a")]
    for question in "bcd":
        ask(client, question)
    with monkeypatch.context() as patched:
        patched.delattr(Memory, "aconversations")
        second = [*first, "e", ask(client, *first, "e")]
    # The other worker has no hint, and makes the first one's stale.
    ask(other_worker, *second, "f")
    ask(client, *second, "g")
    assert chats(agent) == [["a", "e", "f"], ["a", "e", "g"], ["b"], ["c"], ["d"]]


def test_background_requests_have_guardrails_but_no_memory_or_tools(serve):
    def refund() -> str:
        """Refund."""

    def no_secrets(text):
        return {"result": "fatal" if "secret" in text else "success"}

    model = echo()
    agent = helper(model, tools=[refund], input_guardrails=[no_secrets])
    client = serve(agent)
    ask(client, "hi", extra_headers=OPEN_WEBUI)
    for text, more in (TITLE, {}), ("Name it.", {"X-OpenWebUI-Task": "title_generation"}):
        ask(client, text, extra_headers=OPEN_WEBUI | more)
        assert ([m.text for m in model.prompts[-1]], model.tools) == ([text], [])
    with pytest.raises(openai.BadRequestError, match="guardrail"):
        ask(client, TITLE + " secret", extra_headers=OPEN_WEBUI)
    assert chats(agent) == [["hi"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("headers", [{}, OPEN_WEBUI])
@pytest.mark.parametrize("answer", ["/approve", "/decline too much", "resume", "Never mind."])
def test_a_waiting_call_is_answered(serve, answer, headers, stream):
    refunds = []

    def refund(amount: int) -> str:
        """Refund."""
        refunds.append(amount)
        return "done"

    model = ScriptedChatModel([tool_call("refund", amount=5), "Handled.", "Bye."])
    agent = helper(model, tools=[refund], needs_approval=["refund"])
    client, more = serve(agent), {"stream": stream, "extra_headers": headers}
    transcript = ["Refund me.", ask(client, "Refund me.", **more)]
    (call,) = agent.memory.pending("ada", *agent.memory.conversations("ada"))
    assert f'{call.id}: refund {{"amount": 5}}' in transcript[1]
    if answer == "resume":
        body = {"resume": {call.id: True}}
        with pytest.raises(openai.BadRequestError, match="No call with that id"):
            ask(client, user="bob", extra_body=body)
        transcript[1] = ask(client, extra_body=body, **more)
    else:
        transcript += [answer, ask(client, *transcript, answer, **more)]
    assert transcript[-1] == "Handled."
    assert ask(client, *transcript, "Thanks.", **more) == "Bye."
    assert refunds == ([5] if answer in ("/approve", "resume") else [])
    between = [answer] if answer == "Never mind." else []
    assert chats(agent) == [["Refund me.", *between, "Thanks."]]


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"user": None}, 400, "user"),
        ({"user": " "}, 400, None),
        ({"model": "other"}, 404, "model"),
        ({"n": 2}, 400, "n"),
        ({"stop": ["x"]}, 400, "stop"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"stream": "yes"}, 400, "stream"),
        ({"messages": []}, 400, None),
        ({"messages": [{"content": "hi"}]}, 400, "messages[0]"),
        (
            {"messages": messages([{"type": "image_url", "image_url": {"url": "a.png"}}])},
            400,
            "messages[0]",
        ),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"metadata": {"padding": "x" * 20_000_000}}, 413, None),
    ],
)
def test_bad_requests_are_refused_by_name(serve, change, status, param):
    model = echo()
    body = {"model": "helper", "messages": messages("hi"), "user": "ada"} | change
    reply = httpx2.post(f"{serve(helper(model)).base_url}chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert model.prompts == []


@pytest.mark.parametrize("memory", [None, {"per_user": False}])
def test_some_agents_need_no_user(serve, memory):
    assert ask(serve(helper(chat_memory=memory)), "hi", user=openai.omit) == "You said: hi"


@pytest.mark.parametrize("stream", [False, True])
def test_a_providers_text_reaches_neither_client_nor_log(serve, caplog, stream):
    client = serve(helper(ScriptedChatModel(lambda prompt: RuntimeError("bad key sk-123"))))
    with pytest.raises(openai.InternalServerError, match="RuntimeError") as caught:
        ask(client, "hi", stream=stream)
    assert "sk-123" not in caught.value.response.text + caplog.text


def test_access(serve):
    unkeyed, keyed = (f"{serve(helper(), key).base_url}models" for key in (None, "k"))
    for url, headers, status in [
        (unkeyed, {}, 200),
        (unkeyed, {"Host": "[::1]:80"}, 200),
        (unkeyed, {"Host": "other.test"}, 403),
        (unkeyed, {"Origin": "http://other.test"}, 403),
        (unkeyed, {"Origin": "null"}, 403),
        (keyed, {}, 401),
        (keyed, {"Authorization": "Bearer wrong"}, 401),
        (keyed, {"Authorization": "Bearer k", "Host": "other.test"}, 200),
        (keyed.replace("v1/models", "health"), {}, 200),
    ]:
        assert httpx2.get(url, headers=headers).status_code == status, headers


def test_agents_need_different_names():
    with pytest.raises(ConfigError, match="needs a name"):
        create_app(Agent(chat_model=echo()))
    with pytest.raises(ConfigError, match="Two agents"):
        create_app(helper(), helper())


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_turn(serve, stream):
    began, ended = threading.Event(), threading.Event()

    class Endless(ScriptedChatModel):
        async def _agenerate(self, *args, **kwargs):
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        async def _astream(self, *args, **kwargs):
            yield ChatGenerationChunk(message=AIMessageChunk("Once"))
            await self._agenerate()

    agent = helper(Endless())
    body = b'{"model": "helper", "user": "ada", "messages": [{"role": "user", "content": "hi"}], '
    body += b'"stream": %s}' % (b"true" if stream else b"false")
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", serve(agent).base_url.port)) as connection:
        connection.sendall(head % len(body) + body)
        assert began.wait(30)
    assert ended.wait(30)
    if stream:
        eventually(lambda: chats(agent))
        (turn,) = agent.memory.turns("ada", *agent.memory.conversations("ada"))
        assert (turn.status, turn.messages[-1].text) == ("stopped", "Once")
    else:
        assert chats(agent) == []


def test_chats_that_open_alike_at_once_each_see_only_their_own_turns(serve, redis_url):
    def all_questions(prompt):
        return "|".join(message.text for message in prompt if message.type == "human")

    memory = {"persistent_store": redis_url}
    with helper(ScriptedChatModel(all_questions), chat_memory=memory) as agent:
        client, user = serve(agent), uuid.uuid4().hex

        def chat(number):
            transcript = []
            for text in "hi", f"{number}a", f"{number}b", f"{number}c":
                transcript += [text, ask(client, *transcript, text, stream=True, user=user)]
                assert transcript[-1] == "|".join(transcript[::2])
            return transcript[::2]

        with ThreadPoolExecutor(8) as pool:
            asked = list(pool.map(chat, range(8)))
        assert sorted(chats(agent, user)) == asked


def test_a_chat_that_is_being_continued_is_not_continued_by_its_twin(serve):
    began, may_end = threading.Event(), threading.Event()

    def reply(prompt):
        if prompt[-1].text == "slow":
            began.set()
            assert may_end.wait(30)
        return "ok"

    agent = helper(ScriptedChatModel(reply))
    client = serve(agent)
    ask(client, "hi")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, client, "hi", "ok", "slow")
        assert began.wait(30)
        ask(client, "hi", "ok", "quick")
        may_end.set()
        slow.result()
    assert sorted(chats(agent)) == [["hi", "quick"], ["hi", "slow"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_goes_on_in_its_conversation_after_a_failed_request(serve, stream):
    def reply(prompt):
        if prompt[-1].text == "fails":
            raise RuntimeError
        return "ok"

    agent = helper(ScriptedChatModel(reply))
    client = serve(agent)
    ask(client, "hi")
    with pytest.raises(openai.APIError):
        ask(client, "hi", "ok", "fails", stream=stream)
    ask(client, "hi", "ok", "works")
    assert chats(agent) == [["hi", "works"]]


def test_an_error_after_some_text_ends_the_stream(serve):
    class Breaks(ScriptedChatModel):
        async def _astream(self, *args, **kwargs):
            yield ChatGenerationChunk(message=AIMessageChunk("Once"))
            raise RuntimeError("sk-123")

    with pytest.raises(openai.APIError, match=r"^The turn failed with RuntimeError\.$"):
        ask(serve(helper(Breaks())), "hi", stream=True)


def test_the_sdk_does_not_retry_a_turn_whose_tools_ran(serve):
    def refund() -> str:
        """Refund."""
        return "done"

    model = ScriptedChatModel([tool_call("refund"), RuntimeError()])
    with pytest.raises(openai.InternalServerError):
        ask(serve(helper(model, tools=[refund])).with_options(max_retries=2), "Refund me.")
    assert len(model.prompts) == 2
