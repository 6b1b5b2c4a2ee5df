"""Samples of format 1, which every later version must open. They are never regenerated."""

import json
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from coldagent.testing import ScriptedChatModel
from harness import servers
from tests.support import dumps, stock
from tests.support.helpers import KEY, scripted, texts

SAMPLES = Path(__file__).parent / "fixtures" / "format-1"
USER = "ada@example.com/é"


@pytest.fixture(params=["redis", "memcached", "sqlite", "custom"])
def store(request):
    sample = json.loads((SAMPLES / f"{request.param}.json").read_text("utf-8"))
    if request.param in ("sqlite", "custom"):
        dumps.load_sqlite("sample.db", sample)
        engine = create_engine("sqlite:///sample.db")
        custom = lambda session: stock.SQLChatMessageHistory(session, connection=engine)  # noqa: E731
        yield custom if request.param == "custom" else "sqlite:///sample.db"
        engine.dispose()
    else:
        with (servers.Redis if request.param == "redis" else servers.Memcached)() as server:
            getattr(dumps, f"load_{request.param}")(server, sample)
            yield server.url


@pytest.mark.parametrize(("name", "key"), [("plain", {}), ("sealed", {"encryption_key": KEY})])
def test_format_1_opens_whole_and_takes_new_turns(store, name, key):
    summary = {"chat_model": ScriptedChatModel(["A newer summary."])}
    memory = {
        "persistent_store": store,
        "max_messages": 6,
        "keep_messages": 50,
        "summarize": summary,
    }
    with scripted(memory=memory | key, name=name)[0] as agent:
        history = agent.memory.history(USER)
        assert texts(history.messages) == ["one", "1", "two", "2", "Add 你好", "", "5", "Five."]
        assert history.messages[5].tool_calls[0]["args"] == {"a": 2, "b": 3}
        assert texts(agent.memory.history(USER, "work").messages) == ["three", "3"]
        window = [m for m in agent.preview("next", USER).messages if m.type != "system"]
        assert "The summary." in window[0].text
        assert len(window) == 5
        if not callable(store):
            exported = agent.memory.export(USER)
            assert (exported["system_message"], exported["preferences"]) == (
                "Be brief.",
                {"units": "metric"},
            )
            assert agent.memory.conversations(USER) == ["work", None]
        agent.chat("four", USER)
        assert len(history.messages) == 10


@pytest.mark.parametrize("store", ["redis", "memcached", "sqlite"], indirect=True)
@pytest.mark.parametrize("undoes", [False, True])
def test_format_1_keeps_its_length_under_an_agent_that_states_none(store, undoes):
    memory = {"persistent_store": store, "max_messages": 4}
    with scripted(memory=memory, name="plain")[0] as agent:
        if undoes:
            agent.memory.undo(USER)
        for number in range(6):
            agent.chat(str(number), USER)
        assert len(agent.memory.history(USER).messages) == 8
