"""The sizes of the process's caches, and the work that they save."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.embeddings import Embeddings

from coldagent import Agent, ConfigError, Settings
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import FILLER, exchanges, run_python


class Counted(Embeddings):
    def __init__(self, seconds=0):
        self.embedded, self.seconds = [], seconds

    def embed_documents(self, texts):
        self.embedded += texts
        time.sleep(self.seconds)
        return [[1.0, len(text)] for text in texts]

    def embed_query(self, text):
        return [1.0, 1.0]


@pytest.fixture
def recalling(name):
    def build(embeddings=None, **sizes):
        recall = {"scope": "user", "embeddings": embeddings}
        agent = Agent(
            chat_model=ScriptedChatModel(),
            chat_memory={"recall": recall},
            name=name,
            settings=Settings(**sizes),
        )
        for user in "ada", "bob":
            agent.memory.history(user).add_messages(exchanges(*FILLER[:40], f"I am {user}"))
        return agent

    yield build
    build(turn_cache_mb=200, index_cache_mb=1000)


@pytest.fixture
def indexed(monkeypatch):
    """The messages that have been put into an index."""
    from coldagent.recall.index import Index

    messages, add = [], Index.add

    def counted(self, new, before):
        messages.extend(new)
        return add(self, new, before)

    monkeypatch.setattr(Index, "add", counted)
    return messages


@pytest.mark.parametrize(("megabytes", "builds"), [(1000, 2), (0.04, 4)])
def test_the_index_cache_has_the_size_that_is_set(recalling, indexed, megabytes, builds):
    agent = recalling(index_cache_mb=megabytes)
    for user in "ada", "bob", "ada", "bob":
        assert agent.memory.search(user, user)[0].text == f"I am {user}"
    assert len(indexed) == builds * 82


def test_an_index_larger_than_the_cache_is_kept_while_smaller_ones_come_and_go(recalling, indexed):
    agent = recalling(index_cache_mb=0.01)
    for number in range(20):
        assert agent.memory.search("ada", "ada")[0].text == "I am ada"
        assert agent.memory.search("anything", f"new {number}") == []
    assert len(indexed) == 82


def test_clearing_a_conversation_leaves_the_others_indexed(recalling, indexed):
    agent = recalling()
    agent.memory.history("ada", "gym").add_messages(exchanges("My locker is 4711"))
    assert agent.memory.search("4711", "ada")
    agent.memory.clear("ada", "gym")
    assert agent.memory.search("4711", "ada") == []
    assert agent.memory.search("ada", "ada")[0].text == "I am ada"
    assert len(indexed) == 84


def test_empty_indexes_fill_the_cache_too(recalling, indexed):
    agent = recalling(index_cache_mb=0.1)
    for user in "ada", *range(100), "ada":
        agent.memory.search("ada", user)
    assert len(indexed) == 2 * 82


def test_turns_are_whole_with_a_tiny_turn_cache(recalling):
    agent = recalling(turn_cache_mb=0.001)
    for user in "ada", "bob", "ada":
        assert f"I am {user}" in [each.text for each in agent.preview("Hi", user).messages]


def test_the_sizes_are_read_from_the_environment_and_the_file(monkeypatch, tmp_path):
    (tmp_path / "coldagent.toml").write_text("indexCacheMb = 7")
    monkeypatch.setenv("COLDAGENT_TURN_CACHE_MB", "5")
    code = """
from coldagent import Agent, Settings
from coldagent.conversation import log
from coldagent.testing import ScriptedChatModel
Agent(chat_model=ScriptedChatModel(), chat_memory=True)
print(log._cache.megabytes, log.indexes.megabytes)
Agent(chat_model=ScriptedChatModel(), settings=Settings(index_cache_mb=9))
Agent(chat_model=ScriptedChatModel())
print(log.indexes.megabytes)
"""
    assert run_python(code).split() == ["5.0", "7.0", "9.0"]


@pytest.mark.parametrize("size", [0, -1, "lots", float("nan")])
def test_a_size_must_be_a_positive_number(size):
    with pytest.raises(ConfigError, match="index_cache_mb"):
        Settings(index_cache_mb=size)


def test_first_searches_in_several_threads_embed_each_text_once(recalling, indexed):
    embeddings = Counted(seconds=0.1)
    agent = recalling(embeddings)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: agent.memory.search("ada", "ada")[0].text, range(6)))
    assert found == ["I am ada"] * 6
    assert len(indexed) == 82
    assert len(embeddings.embedded) == len(set(embeddings.embedded)) > 40


def test_first_turns_in_several_tasks_embed_each_text_once(recalling):
    embeddings = Counted(seconds=0.1)
    agent = recalling(embeddings)

    async def turns():
        await asyncio.gather(*(agent.apreview("ada?", "ada", conversation=n) for n in range(6)))

    asyncio.run(turns())
    assert len(embeddings.embedded) == len(set(embeddings.embedded)) > 40


def test_one_waiting_turn_takes_over_from_a_cancelled_one(recalling):
    embeddings = Counted(seconds=0.2)
    agent = recalling(embeddings)

    async def searches():
        first, *others = [asyncio.create_task(agent.memory.asearch("ada", "ada")) for _ in range(8)]
        while not embeddings.embedded:
            await asyncio.sleep(0.001)
        first.cancel()
        assert all(await asyncio.gather(*others))

    asyncio.run(searches())
    assert len(embeddings.embedded) <= 2 * len(set(embeddings.embedded))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_sync_search_does_not_wait_for_a_task_on_its_own_loop(recalling, is_cancelled):
    agent = recalling(Counted())

    async def both():
        first = asyncio.create_task(agent.memory.asearch("ada", "ada"))
        await asyncio.sleep(0)
        if is_cancelled:
            first.cancel()
            assert await asyncio.wait_for(agent.memory.asearch("ada", "ada"), 30)
        assert agent.memory.search("ada", "ada")[0].text == "I am ada"
        await asyncio.wait([first])

    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, both()).result(30)


def test_settings_must_be_a_settings_object():
    with pytest.raises(ConfigError, match="expected Settings"):
        Agent(chat_model=ScriptedChatModel(), settings={"turn_cache_mb": 1})
