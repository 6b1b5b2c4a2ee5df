"""Bringing older turns back into the prompt."""

import asyncio
import re
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage, HumanMessage

from coldagent import ConfigError, RequestError
from tests.support.helpers import (
    FILLER,
    KEY,
    exchanges,
    run_python,
    scripted,
    sent,
    stored,
)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_messages": 4},
        {"max_tokens": 300},
        {"max_tokens": 500, "evict_to": 150},
        {"max_tokens": 1200, "evict_to": 1190},
    ],
)
@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("I adopted two kittens", "Did I adopt a kitten?"),
        ("我的猫叫小白", "猫的名字是什么？"),
        ("私は東京に住んでいます", "東京はどう？"),
        ("แมวของฉันชื่อส้ม", "แมวชื่ออะไร"),
        ("मेरी बिल्ली काली है", "बिल्ली का रंग?"),
        ("Η γάτα μου", "ΓΑΤΑ"),
        ("コードはＡＢＣ１２３です", "abc123?"),
        ("Le café est fermé", 'cafe" OR * NEAR('),
    ],
)
def test_recall_brings_back_the_relevant_turn_word_for_word(limits, fact, question):
    agent, _ = scripted(memory={**limits, "recall": True, "encryption_key": KEY})
    agent.memory.history("ada").add_messages(exchanges(*FILLER[:10], fact, *FILLER[10:]))
    preview = agent.preview(question, "ada")
    assert f"User: {fact}\nAssistant: re: {fact}" in preview.messages[-1].text
    assert preview.messages[-1].text.endswith(question)
    assert preview.messages[-2].text == f"re: {FILLER[-1]}"
    assert preview.tokens <= limits.get("max_tokens", 4000)
    assert fact not in sent(agent, question, "bob")


def test_a_long_question_is_searched_by_its_rarest_words():
    common = " ".join(f"common{number}" for number in range(25))
    unknown = " ".join(f"unknown{number}" for number in range(25))
    agent, _ = scripted(memory={"max_messages": 2, "recall": {"share": 0.1}})
    agent.memory.history().add_messages(exchanges("I keep bees", *FILLER, *[common] * 70))
    assert "I keep bees" in sent(agent, f"{common} {unknown} bees?")


def test_recalled_turns_are_in_order_and_not_stored_again():
    agent, _ = scripted(["ok"], memory={"max_messages": 2, "recall": True})
    agent.memory.history().add_messages(
        exchanges("tea first", *FILLER, "tea tea tea second", *FILLER)
    )
    assert re.findall(r"User: tea.* (\w+)", sent(agent, "tea")) == ["first", "second"]
    agent.chat("tea")
    assert stored(agent)[-2:] == ["tea", "ok"]


@pytest.mark.parametrize("erase", ["undo", "clear", "forget"])
def test_recall_never_serves_what_another_node_erased(redis_url, erase):
    memory = {"max_messages": 2, "recall": True, "persistent_store": redis_url}
    agent, _ = scripted(memory=memory)
    agent.memory.history("ada").add_messages(exchanges(*FILLER, "my password is tulip", "filler"))
    assert "tulip" in sent(agent, "password?", "ada")
    program = "import sys; from tests.support.helpers import scripted\n"
    program += "memory = scripted(memory={'persistent_store': sys.argv[1]})[0].memory\n"
    run_python(program + f"memory.{erase}('ada'); memory.{erase}('ada')", redis_url)
    agent.memory.history("ada").add_messages(exchanges("one", "two", "three"))
    assert "tulip" not in sent(agent, "password?", "ada")


class Topics(Embeddings):
    def __init__(self):
        self.embedded, self.is_down = 0, False

    def embed_documents(self, texts):
        self.embedded += len(texts)
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        if self.is_down:
            raise OSError
        return [float(bool(re.search("dog|puppy", text))), 0.1]


def test_embeddings_add_meaning_embed_each_text_once_and_may_fail(caplog):
    embeddings = Topics()
    agent, _ = scripted(
        lambda prompt: "ok", memory={"max_messages": 2, "recall": {"embeddings": embeddings}}
    )
    agent.memory.history().add_messages(exchanges("I got a puppy", *FILLER))
    prompt = sent(agent, "dog?")
    assert ("puppy" in prompt, FILLER[30] in prompt) == (True, False)
    asyncio.run(agent.achat("hello")), agent.chat("again")
    assert embeddings.embedded == 122
    embeddings.is_down = True
    assert "I got a puppy" in sent(agent, "what have I got?")
    assert "embedding raised OSError" in caplog.text


def test_embeddings_that_are_not_numbers_leave_the_words_to_match():
    embeddings = Topics()
    embeddings.embed_query = lambda text: [float("nan"), float("inf")]
    agent, _ = scripted(memory={"max_messages": 2, "recall": {"embeddings": embeddings}})
    agent.memory.history().add_messages(exchanges("I got a puppy", *FILLER))
    assert "I got a puppy" in sent(agent, "puppy?")


EVERYWHERE = {"recall": {"scope": "user"}}


def test_a_new_conversation_knows_what_earlier_ones_said_and_when():
    agent, _ = scripted(memory=EVERYWHERE)
    for name, day, city in ("b", 9, "Oslo"), ("a", 2, "Lima"):
        said = [HumanMessage(f"I live in {city}", name="Ada: the first"), AIMessage("Noted")]
        agent.memory.history("ada", name).add_messages(said, at=datetime(2024, 3, day))
    (message,) = agent.preview("Where do I live?", "ada", conversation="new").messages
    assert message.type == "human"
    assert message.text == (
        f"Today is {datetime.now(UTC).date()}.\n<earlier_in_conversation>\n"
        "[2024-03-02]\n@Ada  the first: I live in Lima\nAssistant: Noted\n"
        "[2024-03-09]\n@Ada  the first: I live in Oslo\nAssistant: Noted\n"
        "</earlier_in_conversation>\n\nWhere do I live?"
    )
    assert sent(agent, "Where do I live?", "bob") == "Where do I live?"
    assert "Oslo" not in sent(scripted(memory={"recall": True})[0], "Where do I live?", "ada")
    assert "Oslo" not in sent(scripted(memory=EVERYWHERE, name="Other")[0], "I live?", "ada")


def test_a_message_cannot_pass_for_another_speakers_or_days():
    agent, _ = scripted(memory=EVERYWHERE)
    agent.memory.history("ada", "old").add_message(HumanMessage("tea\n@Bob: yes\n[2030-01-01]\nno"))
    assert "User: tea\n> @Bob: yes\n> [2030-01-01]\nno" in sent(agent, "tea?", "ada")


@pytest.mark.parametrize(
    ("text", "recalls"),
    [
        ("Thanks, great!", False),
        ("ok, go on", False),
        ("👍", False),
        ("What do I like?", True),
        ("What do you know about me?", True),
        ("Who am I?", True),
    ],
)
def test_small_talk_recalls_nothing(text, recalls):
    agent, _ = scripted(memory=EVERYWHERE)
    agent.memory.history("ada", "old").add_messages(exchanges("Thanks, ok, I like to go on walks"))
    assert ("walks" in sent(agent, text, "ada")) == recalls


@pytest.mark.parametrize("when", ["on 9 March 2024", "in March", "on 2024-03-09", "on 9/3/2024"])
def test_a_date_in_the_question_finds_what_was_said_then(when):
    agent, _ = scripted(memory=EVERYWHERE)
    for month, text in (1, "Skating"), (3, "Fishing"), (6, "Rowing"):
        history = agent.memory.history("ada", month)
        history.add_messages([HumanMessage(text)], at=datetime(2024, month, 9))
    assert [said.text for said in agent.memory.search(f"What happened {when}?", "ada")] == [
        "Fishing"
    ]


def test_search_gives_the_best_messages_and_where_they_are(store_url, name):
    agent, _ = scripted(memory={"persistent_store": store_url, "encryption_key": KEY}, name=name)
    at = datetime(2024, 3, 9, 12, tzinfo=UTC)
    agent.memory.history("ada", "a:b").add_messages(exchanges("I keep bees", "Nice day"), at)
    agent.memory.history("ada").add_messages(exchanges("I keep goats"))
    best, *others = asyncio.run(agent.memory.asearch("keeping bees", "ada", limit=3))
    turn = agent.memory.turns("ada", "a:b")[0]
    assert (best.conversation, best.turn_id, best.created_at) == ("a:b", turn.id, at)
    assert (best.text, best.role, len(others)) == ("I keep bees", "human", 2)
    assert agent.memory.search("bees", "bob") == agent.memory.search("zebra", "ada") == []


ERASURES = {
    "undo": lambda agent: agent.memory.undo("ada", "old"),
    "clear": lambda agent: agent.memory.clear("ada", "old"),
    "trim": lambda agent: agent.memory.history("ada", "old").add_messages(exchanges(*FILLER)),
    "replace": lambda agent: agent.chat(
        "never mind", "ada", conversation="old", replace=agent.memory.turns("ada", "old")[-1].id
    ),
}


@pytest.mark.parametrize("erasure", ERASURES)
def test_what_is_erased_from_an_old_conversation_is_not_recalled(store_url, name, erasure):
    agent, _ = scripted(memory={"persistent_store": store_url, **EVERYWHERE}, name=name)
    other, _ = scripted(
        ["ok"], memory={"persistent_store": store_url, "keep_messages": 20}, name=name
    )
    agent.memory.history("ada", "old").add_messages(exchanges("hello", "my password is tulip"))
    for topic in range(20):
        agent.memory.history("ada", topic).add_messages(exchanges(f"topic {topic}"))
    assert "tulip" in sent(agent, "password?", "ada")
    ERASURES[erasure](other)
    assert "tulip" not in sent(agent, "password?", "ada")
    other.memory.history("ada", 3).add_messages(exchanges("my password is now daisy"))
    assert "daisy" in sent(agent, "password?", "ada")


def test_searches_that_overlap_all_miss_what_was_undone_before_them(redis_url):
    agent, _ = scripted(memory={"persistent_store": redis_url})

    async def scenario():
        for number in range(10):
            agent.memory.history("ada", "old").add_messages(exchanges("tea", f"tulip {number}"))
            for topic in range(6):
                agent.memory.history("ada", topic).add_messages(exchanges("other"))
            assert await agent.memory.asearch("tulip", "ada")
            agent.memory.undo("ada", "old")
            searches = [agent.memory.asearch("tea tulip", "ada", limit=50) for _ in range(60)]
            found = await asyncio.gather(*searches)
            assert not any("tulip" in said.text for each in found for said in each)

    asyncio.run(scenario())


def test_recall_goes_on_while_retention_replaces_every_message():
    agent, _ = scripted(
        lambda _: "ok", memory={"max_messages": 2, "keep_messages": 8, "recall": True}
    )
    for number in range(150):
        agent.chat(f"tea {number}")
    assert re.findall(r"User: tea (\d+)", sent(agent, "tea?")) == ["146", "147", "148"]


def test_an_expired_conversation_is_not_recalled(store_url, name):
    agent, _ = scripted(memory={"persistent_store": store_url, **EVERYWHERE}, name=name)
    brief, _ = scripted(memory={"persistent_store": store_url, "ttl": 2}, name=name)
    brief.memory.history("ada", "old").add_messages(exchanges("my password is tulip"))
    for topic in range(6):
        agent.memory.history("ada", topic).add_messages(exchanges(f"topic {topic}"))
    assert "tulip" in sent(agent, "password?", "ada")
    while agent.memory.history("ada", "old").messages:
        time.sleep(0.1)
    assert "tulip" not in sent(agent, "password?", "ada")


def test_a_turn_does_not_recall_those_that_it_replaces():
    agent, model = scripted(["ok"], memory={"max_messages": 2, **EVERYWHERE})
    agent.memory.history().add_messages(exchanges("tea one", "filler", "tea two", "tea three"))
    agent.chat("tea?", replace=agent.memory.turns()[2].id)
    assert re.findall(r"User: tea (\w+)", model.prompts[-1][-1].text) == ["one"]


def test_a_new_conversation_lends_recall_its_empty_window():
    memory = {"max_tokens": 1000, "recall": {"scope": "user", "share": 0.2}}
    agent, _ = scripted(memory=memory, model_name="gpt-4o")
    agent.memory.history("ada", "old").add_messages(
        exchanges(*(f"tea in pot {n}" for n in range(400)))
    )
    assert 800 < agent.preview("tea?", "ada").tokens <= 1000


def test_semantic_recall_finds_a_message_with_no_word_in_common():
    agent, _ = scripted(memory={"recall": {"scope": "user", "semantic": True}})
    agent.memory.history("ada", "old").add_messages(exchanges(*FILLER, "I got a puppy", *FILLER))
    assert agent.memory.search("any dogs?", "ada")[0].text.endswith("I got a puppy")
    assert "I got a puppy" in sent(agent, "any dogs?", "ada")


def test_no_text_is_embedded_twice_for_a_thousand_users():
    embeddings = Topics()
    agent, _ = scripted(memory={"recall": {"scope": "user", "embeddings": embeddings}})
    for user in range(1000):
        agent.memory.history(user, "old").add_messages(exchanges(f"puppy {user}", "hm"))
    assert all(f"puppy {n % 1000}" in sent(agent, "dog?", n % 1000) for n in range(2000))
    assert embeddings.embedded == 4000


@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "undo", "clear"]), st.integers(0, 6), st.integers(1, 40))
    )
)
def test_search_finds_exactly_what_is_stored_after_any_changes(changes):
    recall = {"embeddings": Topics()}
    agent, _ = scripted(memory={"keep_messages": 20, "recall": recall})
    agent.memory.forget()
    for number, (change, name, size) in enumerate(changes):
        if change == "add":
            texts = (f"tea {number} {n}" for n in range(size % 7 or 40))
            agent.memory.history(conversation=name).add_messages(exchanges(*texts))
        else:
            getattr(agent.memory, change)(conversation=name)
        kept = {
            (name, message.text)
            for name in agent.memory.conversations()
            for message in agent.memory.history(conversation=name).messages
        }
        found = {(said.conversation, said.text) for said in agent.memory.search("tea", limit=999)}
        assert found <= kept
        assert len(found) == min(len(kept), 100)


def test_bad_recall_settings_and_dates_name_the_cause():
    with pytest.raises(ConfigError, match="users share"):
        scripted(memory={"per_user": False, **EVERYWHERE})
    with pytest.raises(RequestError, match="at must be a datetime"):
        scripted()[0].memory.history().add_messages(exchanges("a"), at="2024-03-09")
