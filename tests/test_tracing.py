"""What a turn shows to tracers and to the debug log."""

import asyncio
import logging
from unittest.mock import MagicMock

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers import LangChainTracer
from langgraph.graph import MessagesState, StateGraph

from coldagent import EmptyReplyError, RunnableWithMemory
from coldagent.middleware import MemoryMiddleware
from coldagent.testing import tool_call
from tests.support.helpers import scripted
from tests.support.tools import add

ADA = {"session_id": "ada", "conversation_id": "trip"}


class Runs(BaseCallbackHandler):
    def __init__(self):
        self.metadata, self.outputs, self.names = {}, {}, {}

    def on_chain_start(self, serialized, given, *, run_id, metadata, name=None, **kwargs):
        self.names[run_id] = name = name or serialized["name"]
        self.metadata[name] = dict(metadata)

    on_chat_model_start = on_tool_start = on_chain_start

    def on_chain_end(self, outputs, *, run_id, **kwargs):
        self.outputs[self.names[run_id]] = outputs


def test_every_run_says_whose_turn_it_is_and_none_has_the_context(respond):
    agent, _ = scripted([tool_call("add", a=1), "Two."], tools=[add], name="shop")
    runs, given = Runs(), {**ADA, "context": {"token": "hunter2"}}
    respond(agent.with_config(configurable=given, callbacks=[runs]), "Add")
    (turn,) = agent.memory.turns("ada", conversation="trip")
    assert {"shop", "read_memory", "add", "write_memory"} < set(runs.metadata)
    for name, labels in runs.metadata.items():
        assert labels["user_id"] == labels["langfuse_user_id"] == "ada"
        assert (labels["agent_name"], labels["conversation_name"]) == ("shop", "trip")
        assert labels["session_id"] == labels["conversation_id"] == labels["langfuse_session_id"]
        assert labels.get("turn_id") == (None if name in ("shop", "read_memory") else turn.id)
    assert "hunter2" not in repr(runs.metadata)


def test_each_conversation_is_one_session_unless_the_app_names_it():
    agent, _ = scripted()

    def session(user, conversation, **metadata):
        config = {"callbacks": [runs := Runs()], "metadata": metadata}
        agent.chat("hi", user, conversation=conversation, config=config)
        return runs.metadata["write_memory"]["session_id"]

    assert len({session(user, name) for user in ("ada", "bob") for name in "aab"}) == 4
    assert session("ada", "a", session_id="mine") == "mine"


def test_a_pseudonym_replaces_the_user_under_every_key():
    config = {"callbacks": [runs := Runs()], "metadata": {"user_id": "anon", "session_id": "mine"}}
    scripted()[0].chat("hi", "grace", config=config)
    assert "grace" not in repr(runs.metadata)
    assert runs.metadata["write_memory"]["langfuse_session_id"] == "mine"


def test_a_tools_turn_for_another_user_is_traced_as_theirs():
    inner, _ = scripted(name="inner")

    def notify() -> str:
        """Tell Bob."""
        return inner.chat("hi", "bob").message

    agent, _ = scripted([tool_call("notify"), "Done."], tools=[notify], name="outer")
    agent.chat("Go", "ada", conversation="trip", config={"callbacks": [runs := Runs()]})
    ada, bob = runs.metadata["outer"], runs.metadata["inner"]
    assert (ada["user_id"], bob["user_id"], bob["langfuse_user_id"]) == ("ada", "bob", "bob")
    assert ada["session_id"] != bob["session_id"]
    assert bob["conversation_name"] == ""


def test_an_agent_in_a_graph_has_a_session_for_each_conversation():
    agent, _ = scripted(name="shop")
    builder = StateGraph(MessagesState)
    builder.add_node("ask", lambda state: {"messages": [agent.invoke("hi")]})
    graph, sessions = builder.set_entry_point("ask").compile(), set()
    for user in "ada", "bob":
        given = {"session_id": user, "conversation_id": "trip"}
        graph.invoke({"messages": []}, {"configurable": given, "callbacks": [runs := Runs()]})
        sessions.add(runs.metadata["shop"]["langfuse_session_id"])
    assert len(sessions - {"ada", "bob", "trip"}) == 2


def test_langsmith_does_not_take_the_session_or_the_context_from_configurable():
    client, given = MagicMock(), {**ADA, "context": {"token": "hunter2"}}
    config = {"configurable": given, "callbacks": [LangChainTracer(client=client)]}
    reply = scripted()[0].invoke("hi", config)
    sent = [call.kwargs["extra"]["metadata"] for call in client.create_run.call_args_list]
    ids = {labels[key] for labels in sent for key in ADA}
    assert ids == {reply.response_metadata["turn_scope"]}
    assert "hunter2" not in repr(client.mock_calls)


def test_recall_and_the_summary_are_runs():
    agent, _ = scripted(memory={"max_messages": 4, "recall": True, "summarize": True})
    for text in "My cat is Miso.", "I live in Oslo.", "I teach maths.", "I row on Sundays.":
        agent.chat(text, "ada", config={"callbacks": [runs := Runs()]})
        if "summarize" in runs.metadata:
            break
    assert runs.metadata["summarize"]["user_id"] == "ada"
    agent.chat("What is my cat called?", "ada", config={"callbacks": [runs]})
    assert runs.outputs["recall"]["messages_found"] > 0
    assert runs.outputs["read_memory"]["has_summary"]
    assert runs.outputs["write_memory"]["stored"]


def test_memory_adds_no_events():
    async def names():
        events = scripted()[0].astream_events("hi", {"configurable": ADA})
        return {event["name"] async for event in events if "chain" in event["event"]}

    assert asyncio.run(names()) == {"Agent"}


def test_a_wrapped_runnable_is_labelled():
    chat, runs = RunnableWithMemory(scripted()[1], {}, name="shop"), Runs()
    chat.invoke("hi", {"configurable": ADA, "callbacks": [runs]})
    assert {"read_memory", "write_memory"} < set(runs.outputs)
    assert {(m["agent_name"], m["user_id"]) for m in runs.metadata.values()} == {("shop", "ada")}


def test_the_middleware_shows_its_reads_and_writes():
    graph, runs = create_agent(scripted()[1], middleware=[MemoryMiddleware()]), Runs()
    graph.invoke({"messages": ["hi"]}, {"configurable": ADA, "callbacks": [runs]})
    assert runs.outputs["read_memory"]["turns_read"] == 0
    assert runs.outputs["write_memory"]["stored"]


def test_one_debug_line_has_counts_and_no_text(respond, caplog):
    agent, _ = scripted()
    agent.chat("hunter2", "grace")
    with caplog.at_level(logging.DEBUG, "coldagent"):
        respond(agent.with_config(configurable={"session_id": "grace"}), "hunter2")
    (line,) = [record.getMessage() for record in caplog.records if record.name == "coldagent"]
    assert all(part in line for part in ("outcome=answered", "stored=2 window=2", "store_ms="))
    assert "hunter2" not in line
    assert "grace" not in line


@pytest.mark.parametrize(("reply", "kind"), [(OSError(), OSError), ("", EmptyReplyError)])
def test_an_error_has_the_usage_before_it(respond, reply, kind):
    agent, _ = scripted([tool_call("add", a=1), reply, reply, reply], tools=[add])
    with pytest.raises(kind) as raised:
        respond(agent, "Add these up")
    assert raised.value.usage.input_tokens >= 3
