"""The vectors of an app's own embedding model are kept with their messages."""

import asyncio
import re
import secrets
from dataclasses import replace

import pytest
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage

from coldagent import StoreError
from coldagent.flow import run
from coldagent.stores.contract import EVERYTHING
from tests.support.helpers import FILLER, KEY, exchanges, scripted, sent, stored


class Topics(Embeddings):
    def __init__(self, model="one", width=2):
        self.model, self.width, self.embedded = model, width, []

    def embed_documents(self, texts):
        self.embedded += texts
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return [float(bool(re.search("dog|puppy", text))), *[-0.1] * (self.width - 1)]


def log_of(agent, conversation=None):
    return agent.memory._scope.history("ada", conversation).log


def records(agent):
    log = log_of(agent)
    return run(log.store.read(log.address, EVERYTHING)).records


@pytest.fixture
def worker(store_url, name):
    """Makes an agent that has nothing cached, as after a restart."""

    def worker(embeddings=None, **keys):
        embeddings = embeddings or Topics()
        recall = {"embeddings": embeddings, "scope": "user"}
        memory = {"persistent_store": store_url, "max_messages": 2, "recall": recall, **keys}
        agent, _ = scripted(lambda prompt: "ok", memory=memory, name=name)
        log_of(agent).drop_cached_user()
        return agent, embeddings.embedded

    return worker


def test_no_stored_text_is_embedded_again_even_after_a_change_of_key(worker):
    agent, embedded = worker(encryption_key=KEY)
    many = [f"note {n}" for n in range(120)]
    agent.memory.history("ada", "old").add_messages(exchanges("I got a puppy", *many))
    agent.memory.history("ada", "new").add_messages(exchanges(*FILLER[:3]))
    before = agent.memory.recent("ada"), agent.memory.turns("ada", "old")
    assert "puppy" in sent(agent, "dog?", "ada")
    assert len(embedded) == 248
    assert (agent.memory.recent("ada"), agent.memory.turns("ada", "old")) == before
    asyncio.run(agent.achat("Which dog?", "ada"))
    agent.chat("And the dog's name?", "ada")
    assert b"vector" not in b"".join(records(agent))

    new_key = secrets.token_urlsafe(32)
    worker(encryption_key=[new_key, KEY])[0].memory.rekey("ada")
    agent, embedded = worker(encryption_key=new_key)
    assert "puppy" in sent(agent, "dog?", "ada")
    assert embedded == ["And the dog's name?"]  # the only text that no search had seen


@pytest.mark.parametrize("change", [{"model": "two"}, {"width": 3}])
def test_another_model_makes_its_own_vectors_once(worker, change):
    agent, _ = worker()
    agent.memory.history("ada").add_messages(exchanges("I got a puppy", *FILLER[:9]))
    agent.memory.search("dog", "ada")
    for count in 20, 0:
        agent, embedded = worker(Topics(**change))
        assert "puppy" in sent(agent, "dog?", "ada")
        assert len(embedded) == count


def test_a_vector_stays_and_goes_with_its_message(worker):
    agent, _ = worker()
    agent.memory.history("ada").add_messages(exchanges("I got a puppy", "one", "two"))
    agent.memory.search("dog", "ada")
    agent.memory.annotate(agent.memory.turns("ada")[0].id, {"liked": True}, "ada")
    agent.memory.undo("ada")
    assert b"".join(records(agent)).count(b'"vector"') == 4
    agent, embedded = worker()
    assert "puppy" in agent.memory.search("dog", "ada")[0].text
    assert embedded == []


def test_a_turn_that_is_undone_while_its_vector_is_written_stays_undone(worker, monkeypatch):
    agent, _ = worker()
    history = agent.memory.history("ada")
    history.add_messages(exchanges("one", "I got a puppy"))
    store = log_of(agent).store
    write = store.write

    def after_another_writer(address, change):
        monkeypatch.setattr(store, "write", write)
        agent.memory.undo("ada")
        history.add_messages(exchanges("two"))
        return write(address, change)

    monkeypatch.setattr(store, "write", after_another_writer)
    agent.memory.search("dog", "ada")
    assert stored(agent, "ada") == ["one", "re: one", "two", "re: two"]
    assert b"".join(records(agent)).count(b'"vector"') == 2


def test_a_failure_to_store_vectors_fails_no_turn_and_is_made_good(worker, monkeypatch, caplog):
    agent, _ = worker()
    agent.memory.history("ada").add_messages(exchanges("I got a puppy", *FILLER[:9]))
    store = log_of(agent).store
    write = store.write

    def without_edits(address, change):
        if change.edits:
            raise StoreError("The store is full.")
        return write(address, change)

    monkeypatch.setattr(store, "write", without_edits)
    response = agent.chat("dog?", "ada")
    assert response.turn_id
    assert "I got a puppy" in [hit.text for hit in response.recalled]
    assert "could not store its vectors" in caplog.text
    monkeypatch.setattr(store, "write", write)
    agent.memory.search("dog", "ada")
    agent, embedded = worker()
    agent.memory.search("dog", "ada")
    assert embedded == []


def test_storing_vectors_leaves_the_expiry(redis_server, redis_url):
    memory = {"persistent_store": redis_url, "ttl": 1000, "recall": {"embeddings": Topics()}}
    agent, _ = scripted(memory=memory)
    agent.memory.history("ada").add_messages(exchanges("I got a puppy"))
    [key] = redis_server.do("KEYS", "*:chat:*")
    redis_server.do("EXPIRE", key, 100)
    agent.memory.search("dog", "ada")
    assert b'"vector"' in records(agent)[0]
    assert 0 < redis_server.do("TTL", key) <= 100


def test_the_bundled_models_vectors_are_not_stored():
    agent, _ = scripted(memory={"recall": {"semantic": True}})
    agent.memory.history("ada").add_messages(exchanges("I got a puppy"))
    assert agent.memory.search("puppy", "ada")
    assert b'"vector"' not in b"".join(records(agent))


def test_wide_vectors_of_a_long_conversation_are_all_kept(worker):
    agent, _ = worker(Topics(width=3072), encryption_key=KEY)
    agent.memory.history("ada").add_messages(exchanges(*(f"note {n}" for n in range(250))))
    agent.memory.search("note", "ada")
    agent, embedded = worker(Topics(width=3072), encryption_key=KEY)
    assert agent.memory.search("note 7", "ada")
    assert embedded == []


def test_a_turn_that_is_written_again_keeps_only_its_unchanged_messages_vectors(worker):
    agent, _ = worker()
    history = agent.memory.history("ada")
    history.add_messages(exchanges("one", "two"))
    agent.memory.search("dog", "ada")
    log = log_of(agent)
    turn = run(log.whole()).turns[1]
    assert [b'"vector"' in record for record in log.encoded([turn])] == [True, True]
    rewritten = replace(turn, messages=[turn.messages[0], AIMessage("Another answer")])
    assert [b'"vector"' in record for record in log.encoded([rewritten])] == [True, False]


@pytest.mark.parametrize("at", [0, 1, 2])
def test_delete_erases_one_turns_vectors_and_keeps_the_others(worker, at):
    agent, _ = worker()
    agent.memory.history("ada").add_messages(exchanges("one", "two", "three"))
    agent.memory.search("dog", "ada")
    agent.memory.delete(agent.memory.turns("ada")[at].id, "ada")
    assert b"".join(records(agent)).count(b'"vector"') == 4
    agent, embedded = worker()
    agent.memory.search("dog", "ada")
    assert embedded == []
