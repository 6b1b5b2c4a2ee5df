"""A turn is stored whole or not at all: each fault of LangChain's stock classes, and more."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.exceptions import IncompleteStreamError, ModelError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from coldagent import Agent, EmptyReplyError, RequestError, StoreError
from coldagent.testing import tool_call
from harness import servers
from harness.proxy import Proxy
from tests.support import stock
from tests.support.helpers import scripted, stored, texts
from tests.support.provider import Reply


@pytest.mark.parametrize(
    "limit", [{"max_messages": 40}, {"max_tokens": 999}, {"max_messages": 40, "evict_to": 9}]
)
def test_eight_overlapping_turns_see_the_same_past_and_are_all_stored(redis_url, limit):
    everyone_has_read = threading.Barrier(8)

    def reply(prompt):
        everyone_has_read.wait(10)
        return f"re: {prompt[-1].text}"

    agent, model = scripted(reply, memory={"persistent_store": redis_url, **limit})
    agent.memory.history("ada").add_messages([HumanMessage("before"), AIMessage("re: before")])
    config = {"configurable": {"session_id": "ada"}}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: agent.invoke(f"q{n}", config), range(8)))
    assert {tuple(texts(prompt[:-1])) for prompt in model.prompts} == {("before", "re: before")}
    history = stored(agent, "ada")
    assert sorted(history[::2]) == ["before", *(f"q{n}" for n in range(8))]
    assert history[1::2] == [f"re: {question}" for question in history[::2]]


def test_a_refused_write_raises_and_carries_the_reply(ask):
    with servers.Redis() as server:
        agent, _ = scripted(memory={"persistent_store": server.url})
        server.do("CONFIG", "SET", "maxmemory", 1)
        with agent, pytest.raises(StoreError, match="memory") as raised:
            ask(agent, "private words", "ada")
        assert raised.value.response.message == "You said: private words"
        assert "private" not in str(raised.value)
        assert server.do("DBSIZE") == 0


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hush@127.0.0.1:{}",
        "redis+cluster://:hush@127.0.0.1:{}",
        "redis+sentinel://:hush@127.0.0.1:{}/main",
        "memcached://127.0.0.1:{}",
        "postgresql://app:hush@127.0.0.1:{}/chats",
        "sqlite:///no/such/folder/{}.db",
    ],
)
def test_an_unreachable_store_fails_before_the_model_is_called(respond, url):
    port = servers.free_port()
    agent, model = scripted(memory={"persistent_store": url.format(port)})
    with agent, pytest.raises(StoreError, match=str(port)) as raised:
        respond(agent, "hello", "ada")
    assert (model.prompts, raised.value.response) == ([], None)
    assert "hush" not in str(raised.value)


def test_a_failed_call_that_is_retried_stores_the_message_once(ask, provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    provider.script(Reply(status=500))
    with pytest.raises(ModelError):
        ask(agent, "hello", "ada")
    ask(agent, "hello", "ada")
    assert stored(agent, "ada") == ["hello", "You said: hello"]


def test_an_empty_reply_is_an_error_and_is_not_stored(ask, provider):
    agent = Agent(
        chat_model=provider.config(model_name="gpt-5-nano", max_tokens=16), chat_memory=True
    )
    provider.script(Reply(out_of_tokens=True))
    with pytest.raises(EmptyReplyError, match="length.*maxTokens.*reasoningEffort"):
        ask(agent, "hello", "ada")
    assert stored(agent, "ada") == []


def test_a_stream_that_breaks_off_is_not_stored(provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    provider.script(Reply("one two three four", breaks_off=True))
    with pytest.raises(IncompleteStreamError):
        list(agent.chat_stream("hello", "ada"))
    assert stored(agent, "ada") == []


def test_an_abandoned_stream_stores_nothing(provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    config = {"configurable": {"session_id": "ada"}}
    with agent.chat_stream("closed", "ada") as stream:
        assert next(stream) == "You "
    with pytest.raises(RequestError, match="read to its end"):
        _ = stream.response
    next(agent.chat_stream("dropped", "ada"))
    next(agent.stream("dropped", config))

    async def abandon():
        async with agent.achat_stream("closed", "ada") as stream:
            await anext(stream)
        async for _ in agent.astream("dropped", config):
            break
        await agent.achat("kept", "ada")

    asyncio.run(abandon())
    assert stored(agent, "ada") == ["kept", "You said: kept"]


@pytest.mark.parametrize("calls", [1, 2])
def test_cancelling_during_a_tool_stores_that_its_outcome_is_unknown(redis_url, calls):
    async def scenario():
        started = asyncio.Event()

        async def slow():
            started.set()
            await asyncio.sleep(60)

        script = [[tool_call("slow") for _ in range(calls)], "fine"]
        agent, _ = scripted(script, memory={"persistent_store": redis_url}, tools=[slow])
        task = asyncio.create_task(agent.achat("cancelled", "ada"))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await agent.achat("next", "ada")
        return stored(agent, "ada")

    asked, _, *results, question, _ = asyncio.run(scenario())
    assert (asked, question) == ("cancelled", "next")
    assert ["outcome is unknown" in result for result in results] == [True] * calls


def test_interrupting_a_tool_stores_that_its_outcome_is_unknown():
    def slow():
        raise KeyboardInterrupt

    agent, _ = scripted([tool_call("slow"), "fine"], tools=[slow])
    with pytest.raises(KeyboardInterrupt):
        list(agent.chat_stream("interrupted", "ada"))
    agent.chat("next", "ada")
    asked, _, result, *rest = stored(agent, "ada")
    assert (asked, "outcome is unknown" in result, rest) == ("interrupted", True, ["next", "fine"])


def test_sync_calls_then_two_event_loops_then_sync_inside_one(provider, shared_url, name):
    agent = Agent(
        chat_model=provider.config(), chat_memory={"persistent_store": shared_url}, name=name
    )

    async def inside_a_loop():
        agent.chat("5", "ada")

    agent.chat("1", "ada"), agent.chat("2", "ada")
    asyncio.run(agent.achat("3", "ada")), asyncio.run(agent.achat("4", "ada"))
    asyncio.run(inside_a_loop())
    assert stored(agent, "ada")[::2] == list("12345")
    assert len(provider.requests) == 5


def test_hundreds_of_turns_at_once(shared_url, name):
    agent, _ = scripted(memory={"persistent_store": shared_url}, name=name)

    async def burst():
        return await asyncio.gather(*(agent.achat(f"q{user}", user) for user in range(300)))

    assert [each.message for each in asyncio.run(burst())] == [
        f"You said: q{n}" for n in range(300)
    ]


def test_redis_takes_two_round_trips_on_one_connection_and_stays_trimmed(redis_server, redis_url):
    with Proxy(redis_server.port) as proxy:
        memory = {"persistent_store": f"redis://127.0.0.1:{proxy.port}", "ttl": 60}
        agent, _ = scripted(memory=memory)
        agent.preferences.update("ada", {"units": "metric"})
        agent.system_message("Be brief.", "ada")
        agent.chat("first", "ada")
        before = proxy.round_trips
        for number in range(30):
            agent.invoke(f"q{number}", {"configurable": {"session_id": "ada"}})
        assert (proxy.round_trips - before, proxy.connections) == (60, 1)
        key = agent.memory.history("ada").key
        agent.close()
    assert redis_server.do("LLEN", key) == 20
    assert 50 < redis_server.do("TTL", key) <= 60
    assert 50 < redis_server.do("TTL", "coldagent:{:ada}:index:") <= 60


def test_the_stock_redis_history_and_ours_read_each_other(redis_url):
    agent, _ = scripted(memory={"persistent_store": redis_url, "max_messages": 4})
    ours = agent.memory.history("ada")
    theirs = stock.RedisChatMessageHistory(ours.session_id, redis_url, key_prefix=ours.key_prefix)
    assert isinstance(ours, stock.RedisChatMessageHistory)
    assert ours.redis_client.ping()
    old = [
        HumanMessage("a"),
        AIMessage("b"),
        SystemMessage("stale persona"),
        HumanMessage("é"),
        AIMessage("d"),
    ]
    theirs.add_messages(old)
    assert ours.messages == old
    assert agent.memory.conversations("ada") == [None]
    assert texts(agent.preview("next", "ada").messages) == ["a", "b", "é", "d", "next"]
    agent.chat("new", "ada")
    assert texts(theirs.messages) == ["é", "d", "new", "You said: new"]
    assert theirs.messages == ours.messages
    theirs.redis_client.close()
