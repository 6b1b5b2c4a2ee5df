"""The agent and the model as LangChain runnables."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI

from coldagent import Agent, ChatModel, RequestError
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import scripted, stored, texts
from tests.support.provider import Reply
from tests.support.tools import add

PROMPT = ChatPromptTemplate([("system", "Speak {language}."), ("human", "{text}")])


def as_user(user, **more):
    return {"configurable": {"session_id": user, **more}}


def tree(run):
    return {run.name: [tree(child) for child in run.child_runs]} if run.child_runs else run.name


def test_the_runnables_behind_the_facades(provider):
    model = ChatModel(provider.config())
    agent = Agent(chat_model=model, chat_memory=True)
    assert isinstance(model.runnable, ChatOpenAI)
    assert isinstance(agent.runnable, RunnableWithMessageHistory)
    assert isinstance(
        agent.runnable.invoke("hi", as_user("ada", conversation_id="work")), AIMessage
    )
    assert len(agent.runnable.get_session_history("ada", "work").messages) == 2
    assert [spec.id for spec in (PROMPT | agent).config_specs] == ["conversation_id", "session_id"]
    assert agent.runnable.get_graph().nodes
    with pytest.raises(RequestError, match="'session_id' argument"):
        agent.invoke("hi", as_user("ada"), session_id="bob")


@pytest.mark.parametrize("memory", [True, None])
def test_a_user_id_in_place_of_the_config_is_explained(memory):
    agent, _ = scripted(memory=memory)
    for call in agent.invoke, agent.stream, agent.astream:
        with pytest.raises(RequestError, match="config, not a str"):
            call("hi", "ada")
    with pytest.raises(RequestError, match="config, not a str"):
        asyncio.run(agent.ainvoke("hi", "ada"))


def test_a_chain_streams_and_stores_only_the_users_words():
    agent, model = scripted()
    chain = PROMPT | agent | StrOutputParser()
    inputs = {"language": "Dutch", "text": "a {b}"}
    assert list(filter(None, chain.stream(inputs, as_user("ada")))) == [
        "You ",
        "said: ",
        "a ",
        "{b}",
    ]
    assert asyncio.run(chain.ainvoke(inputs, as_user("ada"))) == "You said: a {b}"
    assert texts(model.prompts[1]) == ["Speak Dutch.", "a {b}", "You said: a {b}", "a {b}"]


def test_batch_keeps_users_apart():
    agent, _ = scripted()
    configs = [as_user("ada"), as_user("bob"), {}]
    *replies, error = agent.batch(["a", "b", "c"], configs, return_exceptions=True)
    asyncio.run(agent.abatch(["d", "e"], configs[:2]))
    assert (texts(replies), type(error)) == (["You said: a", "You said: b"], RequestError)
    assert stored(agent, "bob")[::2] == ["b", "e"]


@pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke"])
def test_callbacks_see_one_nested_run_tree(way):
    retriever = RunnableLambda(lambda query: [], name="shelf")
    agent, _ = scripted(
        [tool_call("add", a=1), "2"], tools=[add], retriever=retriever, name="helper"
    )
    collector = RunCollectorCallbackHandler()
    chain = (PROMPT | agent).with_config(callbacks=[collector], **as_user("ada"))
    result = getattr(chain, way)({"language": "Dutch", "text": "1 + 1"})
    asyncio.run(result) if way == "ainvoke" else list(result)
    model, write = "ScriptedChatModel", "write_memory"
    turn = {"helper": ["read_memory", "shelf", model, write, "add", write, model, write]}
    assert [tree(run) for run in collector.traced_runs] == [
        {"RunnableSequence": ["ChatPromptTemplate", turn]}
    ]


def test_astream_events():
    agent, _ = scripted([tool_call("add", a=1), "It is 2"], tools=[add])

    async def events():
        return [event async for event in agent.astream_events("1 + 1", as_user("ada"))]

    seen = asyncio.run(events())
    kinds = [event["event"] for event in seen]
    assert (kinds[0], kinds[-1], kinds.count("on_tool_end")) == (
        "on_chain_start",
        "on_chain_end",
        1,
    )
    for kind in "on_chat_model_stream", "on_chain_stream":
        assert "".join(e["data"]["chunk"].text for e in seen if e["event"] == kind) == "It is 2"
    assert seen[-1]["data"]["output"].text == "It is 2"


def test_a_streams_chunks_add_up_to_the_answer_and_the_whole_turns_usage(provider):
    provider.script(Reply(calls=[("add", {"a": 1})]), "It is 2")
    first, *rest = Agent(chat_model=provider.config(), tools=[add]).stream("1 + 1")
    whole = sum(rest, first)
    assert (whole.text, whole.tool_calls, whole.usage_metadata["input_tokens"]) == (
        "It is 2",
        [],
        20,
    )


def test_retries_and_fallbacks_store_one_turn(sqlite_url):
    memory = {"persistent_store": sqlite_url}
    flaky, _ = scripted([OSError(), "second try", OSError()], memory=memory)
    backup, model = scripted(["from the backup"], memory=memory)
    flaky.with_retry(wait_exponential_jitter=False).invoke("one", as_user("ada"))
    flaky.with_fallbacks([backup]).invoke("two", as_user("ada"))
    assert stored(flaky, "ada") == ["one", "second try", "two", "from the backup"]
    assert len(model.prompts[0]) == 3


def test_a_chat_model_inside_create_agent():
    graph = create_agent(ChatModel(ScriptedChatModel([tool_call("add", a=2), "Three."])), [add])
    assert texts(graph.invoke({"messages": ["2 + 1?"]})["messages"]) == [
        "2 + 1?",
        "",
        "3",
        "Three.",
    ]


def test_a_cached_reply_carries_no_other_users_turn_id():
    model = ScriptedChatModel(cache=InMemoryCache())
    agent = Agent(chat_model=model, chat_memory=True)
    ada, bob = agent.chat("hi", "ada"), agent.chat("hi", "bob")
    assert len(model.prompts) == 1
    assert ada.raw.response_metadata["turn_id"] == ada.turn_id != bob.turn_id
    assert "turn_id" not in Agent(chat_model=model).chat("hi").raw.response_metadata
