"""`MemoryMiddleware` inside LangChain's `create_agent`."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as stock
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.exceptions import ModelError
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from coldagent import Agent, ChatModel
from coldagent.errors import ConfigError, RequestError
from coldagent.middleware import MemoryMiddleware
from tests.support.helpers import FILLER, KEY, exchanges, stored, texts
from tests.support.provider import PROVIDERS, Reply

ADA = {"configurable": {"session_id": "ada"}}
THREAD = {"configurable": {"session_id": "ada", "thread_id": "1", "conversation_id": None}}
ADDS = Reply(calls=[("add", {"a": 1, "b": 2})])
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class City(BaseModel):
    city: str


@pytest.fixture
def memory(name):
    with MemoryMiddleware(name=name) as middleware:
        yield middleware


@pytest.fixture
def app(provider):
    def app(*middleware, kind="openai", tools=(add,), **keys):
        model = ChatModel(provider.config(kind)).runnable
        return create_agent(model, tools, middleware=middleware, **keys)

    return app


def say(graph, text, config=ADA):
    return graph.invoke({"messages": [text]}, config)


def prompt(provider):
    return [message["content"] or "" for message in provider.body["messages"]]


async def read(pieces):
    return [piece async for piece in pieces]


WAYS = {
    "invoke": lambda graph, given: graph.invoke(given, ADA),
    "ainvoke": lambda graph, given: asyncio.run(graph.ainvoke(given, ADA)),
    "stream": lambda graph, given: list(graph.stream(given, ADA, stream_mode="messages")),
    "astream": lambda graph, given: asyncio.run(
        read(graph.astream(given, ADA, stream_mode="messages"))
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_run_is_one_turn_with_its_steps(app, memory, provider, kind, way):
    graph = app(memory, kind=kind, system_prompt="Be brief.")
    provider.script(ADDS, "Three.", "Welcome.")
    for question in "Sum it", "Thanks":
        WAYS[way](graph, {"messages": [question]})
    assert stored(memory, "ada") == ["Sum it", "", "3", "Three.", "Thanks", "Welcome."]
    assert [json.dumps(provider.body).count(t) for t in ("Sum it", "Be brief.")] == [1, 1]


def test_an_agent_shares_the_conversation(app, provider, store_url, name):
    keys = {"persistent_store": store_url, "max_messages": 4, "encryption_key": KEY}
    config = {"configurable": {"session_id": "ada", "conversation_id": "trip"}}
    with (
        MemoryMiddleware(name=name, redact=True, **keys) as memory,
        Agent(chat_model=provider.config(), chat_memory=keys, name=name) as agent,
    ):
        provider.script("A", ADDS, "B", "C")
        agent.chat("one", "ada", conversation="trip")
        agent.preferences.update("ada", {"units": "metric"})
        say(app(memory, system_prompt="Be brief."), "I am ada@example.com", config)
        system, *rest = prompt(provider)
        assert system.startswith("Be brief.")
        assert "metric" in system
        assert rest[:3] == ["one", "A", "I am ada@example.com"]
        assert stored(agent, "ada", "trip")[-3:] == ["", "3", "B"]
        assert "example.com" not in str(stored(agent, "ada", "trip"))
        assert stored(agent, "ada") == []


def test_bad_input_is_named(app, memory, provider):
    with pytest.raises(RequestError, match="needs a user"):
        say(app(memory), "Hi", {})
    with pytest.raises(RequestError, match="end with a user message"):
        app(memory).invoke({"messages": []}, ADA)
    with pytest.raises(ConfigError, match="max_messages"):
        MemoryMiddleware(max_mesages=4)
    assert not provider.requests


def test_a_client_may_resend_its_history(app, memory, provider):
    messages = [SystemMessage("In Dutch."), *exchanges("old")]
    for question in "one", "two":
        messages = app(memory).invoke({"messages": [*messages, question]}, ADA)["messages"]
    assert prompt(provider) == ["In Dutch.", "old", "re: old", "one", "You said: one", "two"]
    assert stored(memory, "ada")[::2] == ["old", "one", "two"]


def test_a_thread_keeps_its_messages_and_never_holds_the_history(app, name, provider):
    memory, saver = MemoryMiddleware(name=name, max_messages=4, recall=True), InMemorySaver()
    memory.memory.history("ada").add_messages(exchanges("My parrot is Zanzibar", *FILLER[:5]))
    say(app(checkpointer=saver), "before the middleware", THREAD)
    graph = app(memory, checkpointer=saver)
    updates = list(graph.stream({"messages": ["Hello"]}, THREAD))
    provider.script("I know.")
    state = say(graph, "What is my parrot called?", THREAD)
    assert "Zanzibar" in prompt(provider)[-1]
    asked = ["before the middleware", "Hello", "What is my parrot called?"]
    assert prompt(provider)[:4:2] == asked[:2]
    assert texts(state["messages"])[::2] == stored(memory, "ada")[-6::2] == asked
    assert "Zanzibar" not in str([updates, *saver.list(THREAD)])
    assert "idle" not in str([updates, *saver.list(THREAD)])
    memory.memory.forget("ada")
    say(graph, "Anew", THREAD)
    assert (prompt(provider), stored(memory, "ada")[::2]) == (["Anew"], ["Anew"])


@pytest.mark.parametrize("forgets", [False, True])
def test_another_instance_resumes_an_approval(app, provider, sqlite_url, forgets):
    def run(given, config=THREAD):
        with MemoryMiddleware(persistent_store=sqlite_url) as memory:
            gate = stock.HumanInTheLoopMiddleware({"add": True})
            return app(gate, memory, checkpointer=saver).invoke(given, config)

    saver = InMemorySaver()
    provider.script("Hello.", ADDS, ADDS, "Three.")
    run({"messages": ["Hi"]})
    assert run({"messages": ["Sum it"]})["__interrupt__"]
    assert run(APPROVE)["__interrupt__"]
    with MemoryMiddleware(persistent_store=sqlite_url) as memory:
        if forgets:
            memory.memory.forget("ada")
        with pytest.raises(RequestError, match="began with"):
            run(APPROVE, {"configurable": {**THREAD["configurable"], "session_id": "bob"}})
        run(None)
        said = ["Hi", "Hello.", "Sum it", "", "3", "", "3"]
        assert prompt(provider) == said[2 * forgets :]
        assert stored(memory, "ada") == ([] if forgets else [*said, "Three."])
        assert stored(memory, "bob") == []


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
def test_structured_output_is_stored_as_json(app, memory, provider, strategy):
    answer = '{"city":"Oslo"}'
    provider.script(
        Reply(calls=[("City", json.loads(answer))]) if strategy is ToolStrategy else answer
    )
    result = say(app(memory, response_format=strategy(City)), "Where?")
    assert result["structured_response"] == City(city="Oslo")
    say(app(memory), "Why?")
    assert prompt(provider) == ["Where?", answer, "Why?"]


def test_a_direct_result_is_the_answer(app, memory, provider):
    provider.script(ADDS)
    say(app(memory, tools=[tool(return_direct=True)(add)]), "Sum it")
    assert stored(memory, "ada") == ["Sum it", "", "3", "3"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_retried_call_is_stored_once(app, memory, provider, order):
    retry = stock.ModelRetryMiddleware(initial_delay=0, jitter=False)
    provider.script(Reply(status=500), ADDS, Reply(status=500), "Three.")
    say(app(*[retry, memory][::order]), "Sum it")
    assert prompt(provider) == ["Sum it", "", "3"]
    assert stored(memory, "ada") == ["Sum it", "", "3", "Three."]


def test_a_system_prompt_from_other_middleware_keeps_its_blocks(app, memory, provider):
    block = {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}
    memory.preferences.update("ada", {"units": "metric"})
    edit = stock.dynamic_prompt(lambda request: SystemMessage([block]))
    say(app(edit, memory, kind="anthropic"), "Hi")
    own, personal = provider.body["system"]
    assert own == block
    assert "metric" in personal["text"]


@pytest.mark.parametrize(("order", "more"), [(1, []), (-1, ["stop", "No."])])
def test_a_jump_to_the_end(app, memory, order, more):
    @stock.before_agent(can_jump_to=["end"])
    def guard(state, runtime):
        if state["messages"][-1].text == "stop":
            return {"messages": [AIMessage("No.")], "jump_to": "end"}
        return None

    graph = app(*[guard, memory][::order], checkpointer=InMemorySaver())
    for question in "Hi", "stop":
        say(graph, question, THREAD)
    assert stored(memory, "ada") == ["Hi", "You said: Hi", *more]


@pytest.mark.parametrize("again", [None, {"messages": ["Sum it"]}])
def test_a_run_that_fails_after_a_tool_is_continued(app, memory, provider, again):
    graph = app(memory, checkpointer=InMemorySaver())
    provider.script(ADDS, Reply(status=500), ADDS, "Three.")
    with pytest.raises(ModelError):
        say(graph, "Sum it", THREAD)
    assert stored(memory, "ada") == ["Sum it", "", "3"]
    graph.invoke(again, THREAD)
    turns = memory.memory.turns("ada")
    assert [turn.status for turn in turns] == [*["interrupted"] * bool(again), "complete"]
    assert prompt(provider)[:3] + prompt(provider)[-2:] == ["Sum it", "", "3", "", "3"]


def test_forget_during_a_run_stores_nothing(app, memory, provider):
    def erase() -> str:
        """Erase the user."""
        memory.memory.forget("ada")
        return "done"

    provider.script(ADDS, Reply(calls=[("erase", {})]), "Gone.")
    assert say(app(memory, tools=[add, erase]), "Forget me")["messages"][-1].text == "Gone."
    assert stored(memory, "ada") == []


def test_users_at_once(app, memory):
    def talk(user):
        for number in range(3):
            say(graph, f"{user}.{number}", {"configurable": {"session_id": user}})
        return stored(memory, user)[::2]

    graph = app(memory)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(talk, range(8))) == [[f"{u}.{n}" for n in range(3)] for u in range(8)]


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_summary_is_made_but_not_streamed(app, name, provider, way):
    graph = app(MemoryMiddleware(name=name, max_messages=6, summarize=True))
    for question in FILLER[:6]:
        pieces = WAYS[way](graph, {"messages": [question]})
        assert "".join(chunk.text for chunk, _ in pieces).count("You said") == 1
    bodies = [json.dumps(request.body["messages"][0]) for request in provider.requests]
    assert any("You keep the notes" in body for body in bodies)
    assert any("summary" in body and "You said" in body for body in bodies)


def test_a_refused_prompt_is_shortened(app, memory, provider):
    memory.memory.history("ada").add_messages(exchanges(*(text * 20 for text in FILLER[:8])))
    provider.context_characters = 4000
    assert say(app(memory), "Hi")["messages"][-1].text == "You said: Hi"
    assert len(provider.requests) > 1


def test_a_token_window_is_the_agents(app, provider, name):
    keys = {"max_tokens": 300, "evict_to": 150}
    graph = app(MemoryMiddleware(name=name, **keys), system_prompt="Be brief.")
    agent = Agent(
        chat_model=provider.config(), chat_memory=keys, system_message="Be brief.", tools=[add]
    )
    for question in FILLER[:20]:
        agent.chat(question, name)
        expected = prompt(provider)
        say(graph, question)
        assert prompt(provider) == expected
    assert FILLER[0] not in expected


def test_a_paused_turn_is_found_behind_later_ones(app, name, provider):
    memory = MemoryMiddleware(name=name, max_messages=4, keep_messages="all")
    graph = app(stock.HumanInTheLoopMiddleware({"add": True}), memory, checkpointer=InMemorySaver())
    provider.script(ADDS, ADDS, "Three.")
    say(graph, "Sum it", THREAD)
    graph.invoke(APPROVE, THREAD)
    memory.memory.history("ada").add_messages(exchanges(*FILLER))
    graph.invoke(APPROVE, THREAD)
    later = texts(exchanges(*FILLER))
    assert stored(memory, "ada") == ["Sum it", "", "3", "", "3", "Three.", *later]
