"""Recall adds only what bears on the question. All sentences here are model-written."""

import random
from datetime import datetime, timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from tests.support.helpers import scripted, sent

SUBJECTS = ["bakery", "garden", "thesis", "marathon", "website", "kitchen", "podcast", "budget"]
NEEDS = ["working capital", "a schedule", "better light", "new tools", "a short poem", "water"]
ADVICE = """Start small, write down each cost, and compare the results after a few weeks. Many
people explain their plans to a friend, list the risks, and keep some capital in reserve."""
MODES = pytest.mark.parametrize("semantic", [False, True])


def remembering(semantic=False):
    recall = {"scope": "user", "semantic": semantic}
    return scripted(memory={"max_tokens": 4000, "recall": recall}, model_name="gpt-4o")[0]


def say(agent, conversation, texts, day=0, reply="Noted."):
    messages = [each for text in texts for each in (HumanMessage(text), AIMessage(reply))]
    at = datetime(2024, 1, 1) + timedelta(day)
    agent.memory.history("ada", conversation).add_messages(messages, at=at)


def with_a_long_past(semantic):
    agent, choose = remembering(semantic), random.Random(0).choice
    for day in range(30):
        texts = [
            f"My {choose(SUBJECTS)} needs {choose(NEEDS)}, in step {day}.{step}. Any advice?"
            for step in range(10)
        ]
        say(agent, day, texts, day, ADVICE)
    return agent


@MODES
@pytest.mark.parametrize(
    "question",
    [
        "What is the capital of Mongolia?",
        "Explain how volcanoes form",
        "Write a poem about autumn in Lisbon",
        "At what temperature does water boil on Everest?",
    ],
)
def test_a_general_question_recalls_nothing_from_a_long_past(semantic, question):
    agent = with_a_long_past(semantic)
    assert agent.memory.search(question, "ada")
    assert sent(agent, question, "ada") == question
    assert "My bakery needs" in sent(agent, "What did my bakery need?", "ada")


@MODES
@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("The wifi password is tulip42", "What is the wifi code again?"),
        ("Der Zahnarzt heißt Dr. Vogel", "Welcher Zahnarzt war das gleich?"),
        ("El vuelo sale a las nueve", "¿Cuándo era el vuelo?"),
        ("Пароль от сейфа 4711", "Какой там был пароль?"),
        ("我的猫叫小白", "猫的名字是什么？"),
        ("会議は金曜日です", "会議はいつでしたか？"),
    ],
)
def test_a_short_question_finds_the_one_message_with_its_term(semantic, is_long, fact, question):
    agent = with_a_long_past(semantic) if is_long else remembering(semantic)
    say(agent, "fact", [fact], day=10)
    assert fact in sent(agent, question, "ada")


@MODES
@pytest.mark.parametrize("leeds", ["I live in Leeds", "I live in Leeds ({})"])
@pytest.mark.parametrize("porto", ["I now live in Porto", "We sold the flat, and I live in Porto"])
@pytest.mark.parametrize("days_apart", [0, 1])
def test_repeats_do_not_crowd_out_a_newer_message(semantic, leeds, porto, days_apart):
    agent = remembering(semantic)
    for number in range(120):
        say(agent, number * days_apart, [leeds.format(number)], number * days_apart)
    say(agent, "move", [porto], day=200)
    prompt = sent(agent, "Where do I live?", "ada")
    assert 0 < prompt.rindex("Leeds") < prompt.index(porto)


def test_repeats_do_not_crowd_out_an_older_message():
    agent = remembering()
    say(agent, "old", ["As a small child I used to live in Porto"])
    say(agent, "new", ["I live in Leeds"] * 120, day=1)
    assert "Porto" in sent(agent, "Where did I live?", "ada")


@MODES
@pytest.mark.parametrize("places", [(40, 260), (260, 40), (0, 299), (150, 151), (150, 153)])
def test_a_long_message_gives_a_passage_for_each_thing_asked(semantic, places):
    clauses = [f"{n}. The tenant shall keep room {n} clean and in good repair." for n in range(300)]
    wanted = "The deposit is 1,450 pounds.", "The notice period is two months."
    for place, clause in zip(places, wanted, strict=True):
        clauses[place] = clause
    agent = remembering(semantic)
    say(agent, "lease", ["Here is my lease.\n" + "\n".join(clauses)])
    prompt = sent(agent, "Deposit and notice period?", "ada")
    assert [clause for clause in wanted if clause not in prompt] == []
    assert len(prompt) < 2500
