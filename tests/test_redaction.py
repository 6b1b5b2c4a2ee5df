"""What `redact: true` removes, and what it leaves."""

import json
import random
import re
import uuid
from datetime import datetime, timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from coldagent.text.cards import without_cards
from tests.support.helpers import scripted, stored


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("mail o'neil+x@mail.example.co.uk, or josé@exämple.de.", "mail [email], or [email]."),
        ("card 4111 1111 1111 1111 12/29", "card [card number] 12/29"),
        ("4111-1111-1111-1111 378282246310005!", "[card number] [card number]!"),
        ("卡号4111111111111111。", "卡号[card number]。"),
        ("order 4111111111111112 at 1735689600000", None),
        ("key=sk-proj-" + "a1B2" * 8 + " ok", "key=[api key] ok"),
        ("AKIA" + "A1" * 8 + " ghp_" + "x" * 36, "[api key] [api key]"),
        ("Authorization: Bearer " + "t0k" * 9, "Authorization: [api key]"),
        ('{"api_key": "' + "9f" * 16 + '"}', '{"api_key": "[api key]"}'),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- hm", "[api key] hm"),
        ("我的邮箱是ada@example.com请联系", "我的邮箱是[email]请联系"),
        (r"to:\nada@example.com key:\nsk-" + "a1" * 9, r"to:\n[email] key:\n[api key]"),
        (r'"{\"api_key\": \"' + "9f" * 16 + r'\"}"', r'"{\"api_key\": \"[api key]\"}"'),
        ("a task-management-application-overview, @home", None),
    ],
)
def test_the_built_in_kinds(text, kept):
    agent, model = scripted(["ok"], memory={"redact": True})
    agent.chat(text)
    assert (model.prompts[0][0].text, stored(agent)[0]) == (text, kept or text)


MARK = "[card number]"
NETWORKS = {
    "Visa": (["4"], [13, 16, 19]),
    "Mastercard": (["51", "55", "2221", "2500", "2720"], [16]),
    "American Express": (["34", "37"], [15]),
    "Discover": (["6011", "644", "649", "65"], [16, 19]),
    "Diners Club": (["300", "305", "3095", "36", "38", "39"], [14, 16]),
    "JCB": (["3528", "3589"], [16, 19]),
    "UnionPay": (["62", "8100"], [16]),
    "UnionPay debit": (["62"], [17, 18, 19]),
    "Maestro": (["5018", "5893", "6304", "6759"], [13, 14, 15, 16, 18, 19]),
    "Mir": (["2200", "2204"], [16, 19]),
    "RuPay, Elo and Troy": (["60", "508", "82", "5067", "6363", "9792"], [16]),
}
GROUPINGS = {13: [[4, 3, 3, 3]], 14: [[4, 6, 4]], 15: [[4, 6, 5]], 19: [[6, 13]]}


def digits(chance, count):
    return "".join(chance.choices("0123456789", k=count))


def card(chance, network):
    prefixes, lengths = NETWORKS[network]
    prefix, length = chance.choice(prefixes), chance.choice(lengths)
    body = prefix + digits(chance, length - len(prefix) - 1)
    weighted = (int(digit) * (2 - at % 2) for at, digit in enumerate(reversed(body)))
    rest = body + str(-sum(each // 10 + each % 10 for each in weighted) % 10)
    groups = []
    for width in chance.choice([[length], [4] * 5, *GROUPINGS.get(length, [])]):
        groups.append(rest[:width])
        rest = rest[width:]
    return chance.choice("  --\xa0\u202f\u2013").join(filter(None, groups))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "pay with {}.",
        "cc{}exp",
        "7,{},12/29",
        "{} 12/29 123",
        "No.{}",
        "{}.0",
        "q=pay+{}",
        r"\u53f7{}\n",
    ],
)
def test_a_card_goes_and_the_text_around_it_stays(network, text):
    chance = random.Random(1)
    for _ in range(200):
        assert without_cards(text.format(card(chance, network))) == text.format(MARK)


@pytest.mark.parametrize(
    "text",
    [
        "{} 1229",
        "{} 12 29 123",
        "{} 12 2029",
        "{} 0130 4321",
        "4012 {}",
        "2024-01-31 12 {} 150",
        "{} {}",
        "{} 1229 {} 0130 {}",
        "Card and phone: {} 9123 4567",
    ],
)
def test_a_card_goes_from_among_other_numbers(text):
    chance = random.Random(2)
    for _ in range(1000):
        cards = [card(chance, chance.choice(list(NETWORKS))) for _ in range(text.count("{}"))]
        left = without_cards(text.format(*cards))
        # A neighbour that happens to pass for part of the card goes with it.
        neighbours = iter(re.findall(r"\d+", text))
        assert all(number in neighbours for number in re.findall(r"\d+", left)), cards


def test_two_cards_leave_two_marks():
    chance = random.Random(3)
    for _ in range(500):
        pair = f"{card(chance, 'Mastercard')} {card(chance, 'Mastercard')}"
        assert without_cards(pair) == f"{MARK} {MARK}"


def moment(chance):
    return datetime(1990, 1, 1) + timedelta(seconds=chance.uniform(0, 1.5e9))


def row(chance, count, low, high):
    return " ".join(str(chance.randint(low, high)) for _ in range(count))


NOT_CARDS = {
    "epoch milliseconds": lambda c: str(c.randrange(10**12, 21 * 10**11)),
    "epoch microseconds": lambda c: str(c.randrange(10**15, 21 * 10**14)),
    "epoch nanoseconds": lambda c: str(c.randrange(10**18, 21 * 10**17)),
    "stamps": lambda c: f"{moment(c):%Y%m%d%H%M%S%f}"[: c.choice([14, 17])],
    "split stamps": lambda c: f"{moment(c):%Y%m%d-%H%M%S}",
    "pairs of dates": lambda c: f"{moment(c):%Y-%m-%d} {moment(c):%Y-%m-%d}",
    "pairs of dates, day first": lambda c: f"{moment(c):%d-%m-%Y} {moment(c):%d-%m-%Y}",
    "pairs of compact dates": lambda c: f"{moment(c):%Y%m%d}-{moment(c):%Y%m%d}",
    "fractions": lambda c: f"{c.random()} {c.uniform(-90, 90)} {c.random() / 1e9}",
    "phone numbers": lambda c: f"+49{digits(c, 11)}, +62{digits(c, 11)}, +34 6{digits(c, 8)}",
    "pairs of phone numbers": lambda c: "{}-{} {}-{}".format(*row(c, 4, 2000, 9999).split()),
    "ISBNs": lambda c: f"978{digits(c, 10)} 978-3-{digits(c, 2)}-{digits(c, 6)}-0",
    "IMEIs": lambda c: f"35{digits(c, 13)}",
    "UUIDs": lambda c: str(uuid.UUID(f"abcd{digits(c, 16)}f{digits(c, 11)}")),
    "hashes": lambda c: f"9f{digits(c, 16)}e{c.getrandbits(84):021x}",
    "years": lambda c: row(c, c.randint(4, 12), 1900, 2099),
    "small numbers": lambda c: row(c, 20, 0, 999),
}


@pytest.mark.parametrize("kind", NOT_CARDS)
def test_other_numbers_are_unchanged(kind):
    chance = random.Random(4)
    texts = [NOT_CARDS[kind](chance) for _ in range(2000)]
    assert [text for text in texts if without_cards(text) != text] == []


@pytest.mark.parametrize(("count", "percent"), [(4, 6), (5, 11), (6, 2), (10, 2), (30, 0)])
def test_a_row_of_four_digit_numbers_seldom_passes_for_a_card(count, percent):
    chance = random.Random(5)
    rows = [row(chance, count, 1000, 9999) for _ in range(2000)]
    assert sum(without_cards(text) != text for text in rows) <= 20 * percent


ADDRESS = "ada@example.com"


def kept(messages, rules=True):
    agent, _ = scripted(memory={"redact": rules})
    agent.memory.history().add_messages(messages)
    return agent.memory.history().messages


@pytest.mark.parametrize("role", [HumanMessage, AIMessage])
@pytest.mark.parametrize(
    "fields",
    [
        {"name": ADDRESS},
        {"additional_kwargs": {"author": {"id": ADDRESS, "name": ADDRESS}}},
        {"additional_kwargs": {"id": ADDRESS, "signature": ADDRESS, "task": ADDRESS}},
        {"additional_kwargs": {"type": [ADDRESS]}},
        {"additional_kwargs": {"upload": {"type": "file", "owner": ADDRESS}}},
        {"additional_kwargs": {ADDRESS: 4111111111111111}},
        {"response_metadata": {"call": {"id": ADDRESS}, "progress": ADDRESS}},
        {"content": [{"type": "text", "text": "hi", "author": {"id": ADDRESS}}]},
        {"content": [{"type": "text", "text": "hi", "extras": {"name": ADDRESS}}]},
    ],
)
def test_a_key_that_providers_use_is_redacted_in_any_other_place(role, fields):
    messages = kept([role(**{"content": "hi", **fields})])
    assert "[email]" in repr(messages)
    assert not re.search("example.com|41111111", repr(messages))


def test_ids_signatures_and_our_record_of_a_call_stay():
    reply = AIMessage(
        [
            {"type": "thinking", "thinking": "x1", "signature": "s1", "index": 1},
            {"type": "tool_use", "id": "c1", "name": "t1", "input": {"id": "x1"}},
        ],
        tool_calls=[{"id": "c1", "name": "t1", "args": {"name": "x1"}}],
        additional_kwargs={
            "reasoning_details": [{"type": "reasoning.text", "text": "x1", "signature": "s1"}],
            "extra_content": {"c1": {"google": {"thought_signature": "s1"}}},
        },
    )
    ours = {"call": {"id": "o1", "state": "done"}, "task": "n1"}
    result = ToolMessage(
        "x1", tool_call_id="c1", name="t1", artifact={"call": "x1"}, response_metadata=ours
    )
    messages = [HumanMessage("x1"), reply, result]
    for before, after in zip(messages, kept(messages, r"\w\d"), strict=True):
        assert after.model_dump() == json.loads(
            before.model_dump_json().replace("x1", "[redacted]")
        )


@pytest.mark.parametrize("pattern", [r"[a-z]{5,}", r"(?<=pin )\S+", r"\[.*?\]", r"z*"])
def test_redacting_twice_changes_nothing_more(pattern):
    message = HumanMessage(f"pin 12 [a] {ADDRESS} secret", additional_kwargs={ADDRESS: "a@b.org"})
    once = kept([message], [True, pattern])
    assert once != [message]
    assert kept(once, [True, pattern]) == once


def test_keys_that_redact_alike_keep_their_values():
    agent, _ = scripted(memory={"redact": True})
    agent.preferences.update("ada", {"owed": {ADDRESS: 1, "bob@example.com": 2, "[email]": 3}})
    owed = {"[email]": 3, "[email] (2)": 1, "[email] (3)": 2}
    assert agent.preferences.get("ada") == {"owed": owed}


def test_a_redacted_name_has_no_space():
    assert kept([HumanMessage("hi", name="4111111111111111")])[0].name == "[card_number]"
