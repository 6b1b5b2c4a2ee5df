"""Recall in other languages, with no setting. The sentences are model-written."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from benchmarks.languages import SENTENCES, failures
from tests.support.helpers import exchanges, scripted

EVERYWHERE = {"recall": {"scope": "user"}}


def knowing(*texts):
    agent, _ = scripted(memory=EVERYWHERE)
    for number, text in enumerate(texts):
        agent.memory.history("ada", number).add_messages(exchanges(text))
    return agent


def quoted(agent, question, **options):
    hits = agent.preview(question, "ada", **options).recalled
    return {hit.text for hit in hits if hit.role == "human"}


@pytest.mark.parametrize(
    "line",
    [
        "Danke, das ist gut",
        "Merci, c'est bien",
        "Спасибо, это хорошо",
        "好的，谢谢",
        "Merci infiniment",
    ],
)
def test_small_talk_recalls_nothing(line):
    assert not quoted(knowing(line, "Das Wetter ist gut"), line)


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("Ich habe zwei Katzen", "Wie heißt meine Katze?"),
        ("Danke, die Katzen schlafen", "Danke! Und meine Katze?"),
        ("I have a nut allergy", "allergic"),
        ("I am allergic to nuts", "allergy"),
        ("اسمي أحمد", "احمد"),
        ("שָׁלוֹם עוֹלָם", "עולם"),
        ("Mieszkam w Łodzi", "lodzi"),
        ("Jeg bor i Tromsø", "tromso"),
        ("Diyarbakır güzel", "DIYARBAKIR"),
        ("The bug is in loadInvoiceTotals", "invoice totals"),
        ("The bug is in loadInvoiceTotals", "loadinvoicetotals"),
        ("My car is red", "car on sale"),
        ("My son is six", "my son's car"),
    ],
)
def test_another_form_of_a_word_is_found(fact, question):
    agent = knowing(fact, "Wie ist das Wetter?", "Meine Schuhe sind neu", "The sky is blue")
    assert {hit.text for hit in agent.memory.search(question, "ada")} == {fact, f"re: {fact}"}


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Etc/GMT+12"])
@pytest.mark.parametrize(
    "questions",
    [
        "What did we talk about {}?|yesterday|three days ago|last week",
        "Worüber haben wir {} gesprochen?|gestern|vor drei Tagen|letzte Woche",
        "¿De qué hablamos {}?|ayer|hace tres días|la semana pasada",
        "De quoi avons-nous parlé {} ?|hier|il y a trois jours|la semaine dernière",
        "Sobre o que falamos {}?|ontem|há três dias|na semana passada",
        "О чём мы говорили {}?|вчера|три дня назад|на прошлой неделе",
        "我们{}聊了什么？|昨天|三天前|上周",
        "{}何を話しましたか？|昨日|三日前に|先週",
    ],
)
def test_a_relative_time_recalls_that_times_conversations(questions, zone):
    agent, now = knowing(), datetime.now(ZoneInfo(zone))
    for ago in range(16):
        history = agent.memory.history("ada", "diary")
        history.add_messages(exchanges(f"topic{ago}"), at=now - timedelta(ago))
    old = exchanges("We talk about yesterday, last week and days long ago")
    agent.memory.history("ada", "old").add_messages(old, at=now - timedelta(90))
    form, *times = questions.split("|")
    last_week = range(now.weekday() + 1, now.weekday() + 8)
    for time, days in zip(times, ([1], [3], last_week), strict=True):
        assert quoted(agent, form.format(time), timezone=zone) == {f"topic{n}" for n in days}


def test_most_facts_are_found_and_most_small_talk_recalls_nothing():
    for key, failed in zip(("facts", "small_talk"), failures(), strict=True):
        assert len(failed) <= 0.15 * sum(len(each[key]) for each in SENTENCES.values()), failed
