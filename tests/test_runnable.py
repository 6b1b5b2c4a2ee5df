"""RunnableWithMemory, beside the stock class and on its own."""

import asyncio
import random
import secrets
import warnings
from collections import defaultdict
from operator import itemgetter

import pytest
from langchain.agents import create_agent
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import (
    ConfigurableFieldSpec,
    RunnableLambda,
    RunnableParallel,
    RunnablePassthrough,
)
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from coldagent import Agent, ChatModel, ConfigError, RequestError, RunnableWithMemory, StoreError
from coldagent.testing import ScriptedChatModel, tool_call
from harness import servers

ADA = {"configurable": {"session_id": "ada"}}
KEYS = {"input_messages_key": "question", "history_messages_key": "history"}
TEMPLATE = ChatPromptTemplate(
    [("system", "Be brief."), MessagesPlaceholder("history"), ("human", "{question}")]
)


def plain(value):
    if isinstance(value, BaseMessage):
        return value.type.removesuffix("MessageChunk").lower(), str(value.text)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


def recording(prompts):
    def answer(prompt):
        prompts.append(plain(prompt))
        if "fail" in prompt[-1].text:
            raise ZeroDivisionError
        return f"answer {len(prompt)} to {prompt[-1].text[-20:]}"

    return ScriptedChatModel(answer)


def stored(chat, user="ada", **where):
    return plain(chat.memory.history(user, **where).messages)


def as_list(text, rng):
    earlier = [HumanMessage(f"before {text}"), AIMessage(f"reply {text}")]
    return [*rng.choice([[], [], earlier]), HumanMessage(text)]


def any_form(text, rng):
    return rng.choice([text, HumanMessage(text), as_list(text, rng)])


LISTS = ChatPromptTemplate([MessagesPlaceholder("history"), MessagesPlaceholder("question")])
INPUTS = [  # the step before the model, the keys, and how to make an input
    (None, {}, any_form),
    (None, {}, lambda text, rng: {"only": any_form(text, rng)}),
    (
        RunnableLambda(itemgetter("all")),
        {"input_messages_key": "all"},
        lambda text, rng: {"all": any_form(text, rng), "other": 1},
    ),
    (TEMPLATE, KEYS, lambda text, rng: {"question": text, "other": 1}),
    (LISTS, KEYS, lambda text, rng: {"question": as_list(text, rng)}),
    (
        ChatPromptTemplate([MessagesPlaceholder("history"), ("human", "Q: {input}")]),
        {"history_messages_key": "history"},
        lambda text, rng: {"input": text},
    ),
]
OUTPUTS = [  # the step after the model, and the keys
    (None, {}),
    (StrOutputParser(), {}),
    (RunnableLambda(lambda reply: [AIMessage("One moment."), AIMessage(reply.text)]), {}),
    (RunnableParallel(only=StrOutputParser()), {}),
    (RunnableLambda(lambda reply: {"output": reply.text, "other": 1}), {}),
    (RunnableLambda(lambda reply: {"said": reply, "other": 1}), {"output_messages_key": "said"}),
]


async def listed(pieces):
    return [piece async for piece in pieces]


def by_events(chat, value, config):
    events = asyncio.run(listed(chat.astream_events(value, config)))
    tokens = [e["data"]["chunk"] for e in events if e["event"] == "on_chat_model_stream"]
    return [tokens, events[-1]["data"]["output"]]


WAYS = [
    lambda chat, value, config: chat.invoke(value, config),
    lambda chat, value, config: asyncio.run(chat.ainvoke(value, config)),
    lambda chat, value, config: list(chat.stream(value, config)),
    lambda chat, value, config: asyncio.run(listed(chat.astream(value, config))),
    lambda chat, value, config: chat.batch([value], [config]),
    lambda chat, value, config: asyncio.run(chat.abatch([value], config)),
    lambda chat, value, config: chat.with_config(config).invoke(value),
    lambda chat, value, config: list((RunnablePassthrough() | chat).stream(value, config)),
    lambda chat, value, config: (chat | RunnablePassthrough()).invoke(value, config),
    by_events,
]


def play(seed, wrap):
    rng, prompts, outputs = random.Random(seed), [], []
    (before, input_keys, make), (after, output_keys) = INPUTS[seed % 6], OUTPUTS[seed // 6 % 6]
    chain = recording(prompts)
    chain = before | chain if before else chain
    chat = wrap(chain | after if after else chain, **input_keys, **output_keys)
    for turn in range(10):
        text = rng.choice([f"question {turn}", f"{{é}} {turn}", f"fail {turn}"])
        config = {"configurable": {"session_id": rng.choice(["ada", "auth0|1", "bo"])}}
        try:
            outputs.append(plain(rng.choice(WAYS)(chat, make(text, rng), config)))
        except ZeroDivisionError:
            outputs.append("failed")
    return prompts, outputs


@pytest.mark.parametrize("seed", range(72))
def test_prompts_and_outputs_are_those_of_the_stock_class(seed, name):
    def stock(chain, **keys):
        return RunnableWithMessageHistory(chain, lambda session_id: histories[session_id], **keys)

    def ours(chain, **keys):
        return RunnableWithMemory(chain, {"max_messages": 1000}, name=name, **keys)

    histories = defaultdict(InMemoryChatMessageHistory)
    with warnings.catch_warnings(action="ignore"):
        expected = play(seed, stock)
    assert play(seed, ours) == expected


def test_it_is_the_stock_class_without_its_warning(name):
    with warnings.catch_warnings(action="error"):
        chat = RunnableWithMemory(TEMPLATE | recording([]), {}, name=name, **KEYS)
        chat.invoke({"question": "hi"}, ADA)
    assert isinstance(chat, RunnableWithMessageHistory)
    assert list(chat.get_input_jsonschema()["properties"]) == ["question"]
    assert "AIMessage" in str(chat.get_output_jsonschema())
    assert {spec.id for spec in chat.config_specs} == {"session_id", "conversation_id"}
    assert (chat | StrOutputParser()).get_graph().nodes


def test_a_window_applies_and_conversations_are_apart(store_url, name):
    prompts, memory = [], {"persistent_store": store_url, "max_messages": 2}
    with RunnableWithMemory(recording(prompts), memory, name=name) as chat:
        for text in "abc":
            chat.invoke(text, ADA)
        chat.invoke("d", {"configurable": {"session_id": "ada", "conversation_id": "other"}})
    assert [[text for role, text in p if role == "human"] for p in prompts[2:]] == [
        ["b", "c"],
        ["d"],
    ]


def test_summary_recall_and_preferences_leave_the_question_alone(name):
    prompts = []
    summarize = {"chat_model": ScriptedChatModel(lambda prompt: "They chatted.")}
    memory = {"max_messages": 4, "recall": True, "summarize": summarize}
    chat = RunnableWithMemory(TEMPLATE | recording(prompts), memory, name=name, **KEYS)
    chat.preferences.update("ada", {"units": "metric"})
    for text in ["My parrot is called Zanzibar.", *(f"filler {n}" for n in range(8))]:
        chat.invoke({"question": text}, ADA)
    chat.invoke({"question": "What is my parrot called?"}, ADA)
    assert prompts[-1][-1] == ("human", "What is my parrot called?")
    for text, role in [("Zanzibar", "human"), ("They chatted.", "human"), ("metric", "system")]:
        assert {kind for kind, said in prompts[-1] if text in said} == {role}


def test_what_is_stored_is_redacted_and_erasure_wins(name):
    def answer(prompt):
        if prompt[-1].text == "forget me":
            chat.memory.forget("ada")
        return "Noted."

    chat = RunnableWithMemory(ScriptedChatModel(answer), {"redact": True}, name=name)
    chat.invoke("My card is 4111 1111 1111 1111.", ADA)
    assert len(stored(chat)) == 2
    assert "4111 1111" not in str(stored(chat))
    chat.invoke("forget me", ADA)
    assert stored(chat) == []


def test_an_abandoned_stream_stores_nothing(name):
    async def leave():
        pieces = chat.astream("hello there", ADA)
        await anext(pieces)
        await pieces.aclose()

    chat = RunnableWithMemory(recording([]), {}, name=name)
    pieces = chat.stream("hello there", ADA)
    next(pieces)
    pieces.close()
    asyncio.run(leave())
    assert stored(chat) == []


@pytest.mark.parametrize("way", WAYS[:4])
def test_a_failed_write_is_an_error(way):
    def answer(prompt):
        server.do("CONFIG", "SET", "maxmemory", "1")
        return "Noted."

    with servers.Redis() as server:
        memory = {"persistent_store": server.url}
        with (
            RunnableWithMemory(ScriptedChatModel(answer), memory) as chat,
            pytest.raises(StoreError),
        ):
            way(chat, "hi", ADA)


@pytest.mark.parametrize("has_keys", [False, True])
def test_the_app_runs_tools_itself(has_keys, name):
    def answer(prompt):
        prompts.append([message.type for message in prompt])
        return tool_call("add", a=1) if len(prompt) == 1 else "Two."

    def ask(message):
        return chat.invoke({"question": [message]} if has_keys else message, ADA)

    prompts, model = [], ScriptedChatModel(answer)
    chain, keys = (LISTS | model, KEYS) if has_keys else (model, {})
    chat = RunnableWithMemory(chain, {}, name=name, **keys)
    result = ToolMessage("2", tool_call_id=ask(HumanMessage("Add.")).tool_calls[0]["id"])
    ask(result)
    with pytest.raises(RequestError, match="must follow"):
        ask(result)
    ask(HumanMessage("Thanks."))
    assert prompts[1:] == [["human", "ai", "tool"], ["human", "ai", "tool", "ai", "human"]]


def team(prompts, **options):
    graph = StateGraph(MessagesState)
    graph.add_node("researcher", create_agent(recording(prompts)))
    graph.add_node("writer", create_agent(ScriptedChatModel(lambda prompt: "Final words.")))
    return graph.add_edge(START, "researcher").add_edge("researcher", "writer").compile(**options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream_mode": "values"},
        {"stream_mode": "messages", "subgraphs": True},
        {"stream_mode": ["updates", "custom"]},
        {"version": "v2"},
    ],
)
def test_a_team_of_agents_has_one_memory(options, name):
    prompts = []
    chat = RunnableWithMemory(team(prompts), {}, name=name)
    assert len(chat.invoke({"messages": "a"}, ADA)["messages"]) == 3
    assert list(chat.stream({"messages": [("user", "b")]}, ADA, **options))
    assert asyncio.run(listed(chat.astream({"messages": "c"}, ADA, **options)))
    by_events(chat, {"messages": [{"role": "user", "content": "d"}]}, ADA)
    expected = [m for text in "abcd" for m in (("human", text), ("ai", "Final words."))]
    assert stored(chat) == expected
    assert prompts[-1] == expected[:-1]


def test_history_factory_config_names_the_user_and_the_conversation(name):
    specs = [ConfigurableFieldSpec(key, str) for key in ("chat_id", "user_id", "tenant")]
    chat = RunnableWithMemory(recording([]), {}, name=name, history_factory_config=specs[:2])
    chat.invoke("hi", {"configurable": {"user_id": "ada", "chat_id": "trip"}})
    assert len(stored(chat, conversation="trip")) == 2
    with pytest.raises(RequestError, match="chat_id"):
        chat.invoke("hi", {"configurable": {"user_id": "ada"}})
    with pytest.raises(ConfigError, match="history_factory_config"):
        RunnableWithMemory(recording([]), {}, history_factory_config=specs)


def test_mistakes_get_clear_errors(name):
    with pytest.raises(ConfigError, match="get_session_history"):
        RunnableWithMemory(recording([]), lambda session_id: None)
    with pytest.raises(ConfigError, match="checkpointer"):
        RunnableWithMemory(team([], checkpointer=InMemorySaver()), {})
    with pytest.raises(ConfigError, match=r"summarize\.chat_model"):
        RunnableWithMemory(team([]), {"summarize": True})
    chat = RunnableWithMemory(RunnableLambda(lambda _: {"a": "x", "b": "y"}), {}, name=name)
    with pytest.raises(RequestError, match="session_id"):
        chat.invoke("hi")
    with pytest.raises(RequestError, match="input_messages_key"):
        chat.invoke({"a": "x", "b": "y"}, ADA)
    with pytest.raises(ConfigError, match="output_messages_key"):
        chat.invoke("hi", ADA)


def test_an_agent_shares_the_encrypted_conversation(sqlite_url, tmp_path):
    prompts = []
    memory = {"persistent_store": sqlite_url, "encryption_key": secrets.token_urlsafe(32)}
    with RunnableWithMemory(ChatModel(recording([])), memory, name="shop") as chat:
        chat.invoke("Zanzibar", ADA)
    with Agent(chat_model=recording(prompts), chat_memory=memory, name="shop") as agent:
        agent.chat("Again?", "ada")
    assert prompts[0][0] == ("human", "Zanzibar")
    assert b"Zanzibar" not in b"".join(file.read_bytes() for file in tmp_path.glob("chats.db*"))
