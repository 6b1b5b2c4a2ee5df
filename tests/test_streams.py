"""A stream's events, stopping it, and a request's context."""

import asyncio
import threading

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda

from coldagent import Agent, Caller
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import scripted, stored, texts
from tests.support.provider import Reply
from tests.support.tools import add


class Stalling(ScriptedChatModel):
    def _stream(self, *args, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("One "))
        threading.Event().wait(600)

    async def _astream(self, *args, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("One "))
        await asyncio.sleep(600)


def kept(agent):
    return [(turn.status, texts(turn.messages)) for turn in agent.memory.turns()]


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("is_async", [False, True])
def test_events_tell_of_reasoning_tools_and_text(provider, name, is_async):
    thought = "<think>Hmm.</think>" * (name == "openai")
    provider.script(Reply(thought, [("add", {"a": 2})], reasoning=True), "Three.")
    agent = Agent(chat_model=provider.config(name), tools=[add])

    async def read():
        return [event async for event in agent.achat_stream("go").events()]

    thinking, call, result, text = (
        asyncio.run(read()) if is_async else agent.chat_stream("go").events()
    )
    assert [e.type for e in (thinking, call, result, text)] == [
        "reasoning",
        "tool_call",
        "tool_result",
        "text",
    ]
    assert (thinking.text, call.arguments, result.result, text.text) == (
        "Hmm.",
        {"a": 2},
        "3",
        "Three.",
    )
    assert call.id == result.id


def test_stop_stores_exactly_what_was_delivered(provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    stream = agent.chat_stream("one two three")
    assert (next(stream), next(stream)) == ("You ", "said: ")
    stream.stop()
    assert kept(agent) == [("stopped", ["one two three", "You said: "])]
    assert (list(stream), stream.response.message) == ([], "You said: ")
    assert agent.chat("on").message == "You said: on"


def test_another_thread_stops_a_reader_that_waits_for_a_silent_model():
    agent = Agent(chat_model=Stalling(), chat_memory=True)
    stream = agent.chat_stream("go")
    next(stream)
    threading.Timer(0.05, stream.stop).start()
    assert (list(stream), kept(agent)) == ([], [("stopped", ["go", "One "])])


@pytest.mark.parametrize("by", ["task", "thread", "reader"])
def test_an_async_stream_is_stopped_from_anywhere(redis_url, by):
    agent = Agent(chat_model=Stalling(), chat_memory={"persistent_store": redis_url})

    async def scenario():
        async with agent.achat_stream("go") as stream:
            async for _ in stream:
                if by == "reader":
                    stream.stop()
                    break
                if by == "task":
                    asyncio.get_running_loop().call_later(0.05, stream.stop)
                else:
                    threading.Timer(0.05, stream.stop).start()
        return stream.response.message

    assert (asyncio.run(scenario()), kept(agent)) == ("One ", [("stopped", ["go", "One "])])


def test_stop_at_a_tool_call_does_not_run_it():
    agent, _ = scripted([AIMessage("Adding. ", tool_calls=[tool_call("add", a=1)])], tools=[add])
    stream = agent.chat_stream("go")
    for event in stream.events():
        if event.type == "tool_call":
            stream.stop()
    assert (stream.response.tool_execution_requests, stored(agent)[1]) == ([], "Adding. ")
    assert "was not run" in stored(agent)[2]


def test_stop_shows_and_stores_nothing_that_guardrails_have_not_passed():
    agent = Agent(
        chat_model=Stalling(),
        chat_memory=True,
        output_guardrails=[lambda text: {"result": "fatal"}],
    )
    stream = agent.chat_stream("go")
    threading.Timer(0.05, stream.stop).start()
    assert (list(stream), kept(agent)) == ([], [("stopped", ["go"])])


def test_stopping_a_replacement_before_its_first_word_keeps_the_old_answer():
    agent, _ = scripted()
    stream = agent.chat_stream("again", replace=agent.chat("one").turn_id)
    stream.stop()
    assert (stream.response.turn_id, stored(agent)) == (None, ["one", "You said: one"])


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager, caller: Caller):
        return [Document(caller.context["tenant"])]


@pytest.mark.parametrize(
    "retriever",
    [
        Shelf(),
        lambda query, caller: [Document(caller.context["tenant"])],
        RunnableLambda(
            lambda query, config: [Document(config["configurable"]["caller"].context["tenant"])]
        ),
    ],
)
def test_context_reaches_tools_approval_guardrails_and_retrievers(respond, retriever):
    seen = []

    def look(caller: Caller) -> str:
        seen.append(repr(caller) + caller.context["token"])
        return "ok"

    def check(text, who: Caller):
        seen.append(who.context["token"])
        return {"result": "success"}

    agent, model = scripted(
        [tool_call("look"), "done"],
        tools=[look],
        approve_tool=lambda name, arguments, caller: caller.context["token"] == "hush",
        input_guardrails=[check],
        output_guardrails=[check],
        retriever=retriever,
    )
    response = respond(agent, "go", "ada", context={"tenant": "acme", "token": "hush"})
    assert seen == ["hush", "Caller(user_id='ada', conversation=None)hush", "hush"]
    assert response.sources[0].page_content == "acme"
    assert "hush" not in str(model.prompts) + str(agent.memory.export("ada"))
