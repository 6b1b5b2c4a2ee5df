"""Bringing older turns back into the prompt."""

import asyncio
import re

import pytest
from langchain_core.embeddings import Embeddings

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
        {"max_tokens": 1000, "evict_to": 990},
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
    agent.memory.history("ada").add_messages(exchanges(*FILLER[:30], fact, *FILLER[30:]))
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


def test_embeddings_add_meaning_embed_each_turn_once_and_may_fail(caplog):
    embeddings = Topics()
    agent, _ = scripted(
        lambda prompt: "ok", memory={"max_messages": 2, "recall": {"embeddings": embeddings}}
    )
    agent.memory.history().add_messages(exchanges("I got a puppy", *FILLER))
    prompt = sent(agent, "dog?")
    assert ("puppy" in prompt, FILLER[30] in prompt) == (True, False)
    asyncio.run(agent.achat("hello")), agent.chat("again")
    assert embeddings.embedded == 62
    embeddings.is_down = True
    assert "I got a puppy" in sent(agent, "what have I got?")
    assert "embedding raised OSError" in caplog.text


def test_embeddings_that_are_not_numbers_leave_the_words_to_match():
    embeddings = Topics()
    embeddings.embed_query = lambda text: [float("nan"), float("inf")]
    agent, _ = scripted(memory={"max_messages": 2, "recall": {"embeddings": embeddings}})
    agent.memory.history().add_messages(exchanges("I got a puppy", *FILLER))
    assert "I got a puppy" in sent(agent, "puppy?")
