"""What the recall index must hide, and what it must let go of."""

import re
from dataclasses import replace

import pytest

from coldagent.conversation.log import indexes
from coldagent.flow import run
from coldagent.recall.terms import number_of
from coldagent.stores.contract import Write
from tests.support.helpers import FILLER, exchanges, scripted


def log_of(agent, conversation):
    return agent.memory._scope.history("ada", conversation).log


def make_private(log, text):
    """Rewrite only the turn's first record, so that its version stays the same."""
    now = run(log.whole())
    [turn] = [turn for turn in now.turns if turn.messages[0].text == text]
    edits = {turn.start: log.encoded([replace(turn, is_private=True)])[0]}
    header = log.encoded_header(now.header._replace(revision=now.header.revision + 1))
    assert run(log.store.write(log.address, Write(now.cursor, [], header, edits=edits)))


def prompt(agent, conversation):
    preview = agent.preview("What is my locker code?", "ada", conversation=conversation)
    return "".join(message.text for message in preview.messages)


@pytest.mark.parametrize("scope", ["user", "conversation"])
def test_a_turn_that_becomes_private_is_found_only_from_its_own_conversation(scope):
    agent, _ = scripted(memory={"max_messages": 2, "recall": {"scope": scope}})
    secret = "My locker code is 4711"
    agent.memory.history("ada", "gym").add_messages(exchanges(*FILLER[:20], secret, *FILLER[20:40]))
    agent.memory.history("ada", "work").add_messages(exchanges("The locker room is shut"))

    def found_from(conversation):
        search = agent.memory._scope.recall_search
        return {m.text for m in run(search.search_from(log_of(agent, conversation), "locker", 5))}

    assert secret in [hit.text for hit in agent.memory.search("locker", "ada")]
    assert ("4711" in prompt(agent, "work")) == (scope == "user")
    make_private(log_of(agent, "gym"), secret)
    assert {hit.conversation for hit in agent.memory.search("locker", "ada")} == {"work"}
    assert "4711" not in prompt(agent, "work")
    assert "4711" in prompt(agent, "gym")
    assert "The locker room is shut" in found_from("work")
    assert "4711" not in str(found_from("work"))
    assert secret in found_from("gym")
    assert ("The locker room is shut" in found_from("gym")) == (scope == "user")


@pytest.mark.parametrize("at", [0, 10, 20])
def test_the_words_and_vector_of_an_erased_turn_leave_the_index(monkeypatch, at):
    agent, _ = scripted(memory={"recall": {"scope": "user", "semantic": True}})
    agent.memory.history("ada").add_messages(exchanges(*FILLER[:at], "It is 4711", *FILLER[at:20]))
    kept = []
    put = indexes.put
    monkeypatch.setattr(indexes, "put", lambda *args: (kept.append(args[2]), put(*args)))
    agent.memory.search("locker", "ada")
    synced = kept[-1]
    assert len(synced.index._postings.get([number_of("4711")])[0])
    assert synced.vectors.row_of(hash("It is 4711"))
    if at == 20:
        agent.memory.undo("ada")
    else:
        agent.memory.delete(agent.memory.search("4711", "ada")[0].turn_id, "ada")
    agent.memory.search("locker", "ada")
    assert not len(synced.index._postings.get([number_of("4711")])[0])
    assert not synced.vectors.row_of(hash("It is 4711"))


@pytest.mark.parametrize("limit", [{"max_messages": 2}, {"max_tokens": 300}])
def test_recalled_lists_just_the_messages_that_were_quoted(limit, respond):
    agent, _ = scripted(["ok", "ok"], memory={**limit, "recall": True})
    facts = exchanges(*FILLER[:30], "My locker code is 4711", *FILLER[30:], "Nice locker")
    agent.memory.history("ada").add_messages(facts)
    preview = agent.preview("What is my locker code?", "ada")
    quotes = re.findall(r"(?m)^(?:User|Assistant): (.*)", preview.messages[-1].text)
    assert sorted(hit.text for hit in preview.recalled) == sorted(quotes)
    assert agent.memory.search("4711", "ada")[0] in preview.recalled
    assert respond(agent, "What is my locker code?", "ada").recalled == preview.recalled
    assert respond(agent, "Thanks!", "ada").recalled == []
