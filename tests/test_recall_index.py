"""What the recall index must hide, and what it must let go of."""

import itertools
import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage

from coldagent.conversation.log import indexes
from coldagent.flow import run
from coldagent.recall.terms import number_of, words_of
from coldagent.stores.contract import Write
from coldagent.text.words import terms_of, words_in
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


def test_a_cleared_conversation_leaves_the_index_at_once(name):
    agent, _ = scripted(memory={"recall": {"scope": "user", "semantic": True}}, name=name)
    agent.memory.history("ada", "gym").add_messages(exchanges("It is 4711"))
    assert agent.memory.search("4711", "ada")
    agent.memory.clear("ada", "gym")
    (synced,) = indexes.all_of(log_of(agent, "gym").cache_key[0])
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


WORDS = [
    *("Anna", "apples", "I", "the", "2024", "yesterday", "don’t", "loadInvoiceTotals", "Straße"),
    *(
        "Häuser",
        "собака",
        "собаки",
        "寿司が好き",
        "🙂",
        "a-b",
        "ＦＵＬＬ",
        "x" * 90,
        "\ud83d",
        "\x1c",
    ),
]


@given(st.lists(st.lists(st.sampled_from([*WORDS, *" .,\n"])).map(" ".join) | st.text()))
@settings(derandomize=True, deadline=None)
def test_terms_found_in_bulk_are_those_found_one_text_at_a_time(texts):
    texts = [text.replace("_", " ") for text in texts]  # in bulk, a camel case name may follow it
    words = words_of([text.encode(errors="replace") for text in texts])
    for at, text in enumerate(texts):
        found = filter(None, words.terms[words.texts == at].tolist())
        assert sorted(found) == sorted(map(number_of, terms_of(words_in(text))))


@pytest.mark.parametrize("seed", range(6))
def test_an_index_that_followed_every_change_finds_what_a_new_one_does(seed, name):
    chance = random.Random(seed)
    keys = {"recall": {"scope": "user"}, "keep_messages": chance.choice([20, "all"])}
    agent, _ = scripted(memory=keys, name=name)
    memory, serial = agent.memory, itertools.count()

    def said(kind):
        text = " ".join(chance.choices(WORDS[:13], k=chance.choice([1, 3, 400])))
        return kind(f"{text} n{next(serial)}", name=chance.choice([None, None, "Anna"]))

    def found():
        queries = "apples", "Anna invoice", "Wo ist das Haus?", "Где моя собака?", "寿司"
        hits = (memory.search(query, "ada", limit=1000) for query in queries)
        return [{hit.text for hit in each} for each in hits]

    for _ in range(40):
        conversation = chance.choice("ab")
        turns, action = memory.turns("ada", conversation), chance.random()
        if action < 0.6 or not turns:
            new = [said(kind) for kind in [HumanMessage, AIMessage] * chance.choice([1, 3])]
            memory.history("ada", conversation).add_messages(new)
        elif action < 0.75:
            memory.undo("ada", conversation)
        elif action < 0.95:
            memory.delete(chance.choice(turns).id, "ada", conversation)
        else:
            memory.clear("ada", conversation)
        followed = found()
    assert any(followed)
    log_of(agent, "a").drop_cached_user()
    assert followed == found()


@pytest.mark.parametrize("scope", ["user", "conversation"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_text_that_is_erased_while_a_question_is_embedded_is_not_found(scope, is_warm, name):
    erasures = []

    class Slow(DeterministicFakeEmbedding):
        def embed_query(self, text):
            while erasures:
                agent.memory.delete(erasures.pop(), "ada")
            return super().embed_query(text)

    recall = {"scope": scope, "embeddings": Slow(size=4)}
    agent, _ = scripted(memory={"max_messages": 2, "recall": recall}, name=name)
    agent.memory.history("ada").add_messages(exchanges("My locker code is 4711", *FILLER[:5]))
    if is_warm:
        assert "4711" in prompt(agent, None)
    erasures.append(agent.memory.turns("ada")[0].id)
    assert "4711" not in prompt(agent, None)
    assert not erasures


def test_of_equal_matches_that_of_the_latest_conversation_comes_first(name):
    agent, _ = scripted(memory={"recall": {"scope": "user"}}, name=name)
    for number in range(12):
        agent.memory.history("ada", number).add_messages([HumanMessage(f"locker n{number:02}")])
    hits = agent.memory.search("locker", "ada", limit=12)
    assert [hit.conversation for hit in hits] == [str(number) for number in reversed(range(12))]
