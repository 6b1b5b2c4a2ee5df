"""LangGraph's `interrupt()` inside a tool."""

import asyncio
import itertools

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from coldagent import ConfigError
from coldagent.testing import tool_call
from tests.support.helpers import scripted

CONFIG = {"configurable": {"thread_id": "1", "session_id": "ada"}}


def graph_of(agent, is_async=False):
    def node(state):
        return {"messages": [agent.invoke(state["messages"][-1])]}

    async def anode(state):
        return {"messages": [await agent.ainvoke(state["messages"][-1])]}

    builder = StateGraph(MessagesState).add_node("node", anode if is_async else node)
    graph = builder.add_edge(START, "node").compile(checkpointer=InMemorySaver())
    return lambda given: (
        asyncio.run(graph.ainvoke(given, CONFIG)) if is_async else graph.invoke(given, CONFIG)
    )


@pytest.mark.parametrize("memory", [True, None])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_runs_is_what_was_approved(memory, is_async):
    paid, amounts = [], itertools.count(10, 490)

    def pay(amount: int) -> str:
        if interrupt(amount):
            paid.append(amount)
        return "handled"

    def reply(prompt):
        made = sum(message.type == "tool" for message in prompt)
        return [tool_call("pay", amount=next(amounts)) for _ in range(2 - made // 2)] or "Done."

    agent, _ = scripted(
        lambda prompt: reply(prompt) if len(prompt) < 6 else "Done.", memory=memory, tools=[pay]
    )
    run = graph_of(agent, is_async)
    asked, state = [], run({"messages": ["Pay them"]})
    for answer in True, False, True:
        asked.append(state["__interrupt__"][0].value)
        state = run(Command(resume=answer))
    assert (asked, paid, state["messages"][-1].text) == ([10, 500, 990], [10, 990], "Done.")
    if memory:
        assert [m.text for m in agent.memory.history("ada").messages].count("handled") == 3


def asking_graph(replies):
    """One node asks about each waiting call, and one of its tools asks for itself."""
    done = []

    def mail() -> str:
        done.append(("mail", interrupt("mail?")))
        return "ok"

    def refund(amount: int) -> str:
        done.append(("refund", amount))
        return "ok"

    agent, _ = scripted(replies, tools=[mail, refund], needs_approval="refund")

    def node(state):
        reply = agent.invoke(state["messages"][-1])
        calls = reply.response_metadata["pending"]
        answers = {call["id"]: interrupt(call["arguments"]) for call in calls}
        return {"messages": [agent.invoke({"resume": answers})]}

    builder = StateGraph(MessagesState).add_node("node", node).add_edge(START, "node")
    graph = builder.compile(checkpointer=InMemorySaver())
    return lambda given: graph.invoke(given, CONFIG), done


def test_a_replayed_node_answers_the_very_call_that_it_showed():
    run, done = asking_graph([tool_call("mail"), tool_call("refund", amount=1), "Done."])
    assert run({"messages": ["Go"]})["__interrupt__"][0].value == "mail?"
    assert run(Command(resume="later"))["__interrupt__"][0].value == {"amount": 1}
    assert run(Command(resume=True))["messages"][-1].text == "Done."
    assert done == [("mail", "later"), ("refund", 1)]


def test_an_interrupt_beside_a_waiting_call_is_refused():
    run, done = asking_graph([[tool_call("refund", amount=1), tool_call("mail")]])
    with pytest.raises(ConfigError, match="one of those two ways"):
        run({"messages": ["Go"]})
    assert done == []
