"""Text that is made to stall. Each input is too large for quadratic work ever to finish.

They run in another process, since a stall inside one C call cannot be interrupted.
"""

import sys
from unicodedata import combining, normalize

from coldagent.text.words import folded
from tests.support.helpers import run_python


def test_recall_works_around_a_million_combining_marks():
    program = r"""
        from tests.support.helpers import FILLER, exchanges, scripted, sent
        for marks in "\u0301\u0316", "\u05b1\u05b0", "\u0f73\u0f73", "\uff9e\u0e38":
            agent, _ = scripted(lambda prompt: "ok", memory={"max_messages": 2, "recall": True})
            agent.memory.history().add_messages(exchanges(*FILLER))
            agent.chat("I keep bees a" + marks * 500_000)
            agent.chat("Hello")
            print("User: I keep bees" in sent(agent, "bees?"))
    """
    assert run_python(program).split() == ["True"] * 4


def test_no_character_that_decomposes_into_marks_makes_a_long_run():
    """A run that was sorted as a whole would have all its overlays at its start."""
    characters = map(chr, range(sys.maxunicode + 1))
    marks = [each for each in characters if combining(normalize("NFKD", each)[0])]
    assert {"\u0301", "\u0f73", "\uff9e", "\U0001d165"} <= set(marks)
    overlay, above = "\u20d2", "\u20d0"
    for mark in marks:
        text = folded((above + mark + overlay) * 100)
        assert text.count(overlay) >= 100
        assert overlay * 70 not in text, ascii(mark)


def test_a_word_under_a_heap_of_accents_is_still_that_word():
    assert folded("CA" + "\u0301\u0316" * 500 + "FÉ か\u3099 ｶﾞ") == "cafe が ガ"


def test_redaction_gets_through_a_million_characters_of_near_misses():
    program = r"""
        from tests.support.helpers import scripted, stored
        for unit in "4", "4 ", "4111 ", "4111-", "0.4", "+4", "abc-", "a@", "a.", "sk-", "eyJ":
            agent, _ = scripted(["ok"], memory={"redact": True})
            agent.chat(unit * (1_000_000 // len(unit)) + "; 4111 1111 1111 1111")
            print(stored(agent)[0].endswith("; [card number]"))
    """
    assert run_python(program).split() == ["True"] * 11
