"""Text in the form that recall searches."""

import re
from collections.abc import Iterable
from functools import lru_cache
from unicodedata import normalize

from Stemmer import Stemmer

from coldagent.text.english import IRREGULAR, STOP_WORDS

SEARCHED_CHARACTERS = 2000
# Accents, Hebrew points, and Arabic vowel marks, hamza and stretching: writers often omit them.
_ACCENTS = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670]"
)
# Unicode does not take these apart into a letter and an accent.
_PLAIN_LETTERS = dict(zip("łøıđħœæىة", [*"loidh", "oe", "ae", *"يه"], strict=True))
_SPECIAL_LETTER = re.compile(f"[{''.join(_PLAIN_LETTERS)}]")
_HUMP = re.compile("[A-Z](?<=[a-z]{2}[A-Z])")
# Names such as "YouTube" and "iPhone" are not identifiers, and stay whole.
_IDENTIFIER = re.compile(r"\b(?:[a-z]{2,}+|(?:[A-Z][a-z]++){2})[A-Z][A-Za-z\d]*+")
_IDENTIFIER_PART = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Combining marks are never letters or spaces, but two half-width kana letters decompose into them.
_MANY_MARKS = re.compile(r"((?:[^\w\s\x00-\x7f]|[\uff9e\uff9f]){32})")
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where a space does not end each word.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+"
)
# Not \w, which would split Indic words at their vowel signs.
_WORD = re.compile(
    r"[^\s\x00-/:-@\[-`{-\xbf\u060c\u061f\u0964\u2000-\u2bff\u3000-\u303f\ud800-\udfff"
    r"\ufe0f\U0001f000-\U0001faff]{1,40}"
)


def folded(text: str) -> str:
    """The text without case, accents, or forms such as full-width letters."""
    if text.isascii():
        return text.lower()
    # `normalize` sorts each run of marks in quadratic time. No real word has a run this long.
    text = "".join(
        normalize("NFC", _ACCENTS.sub("", normalize("NFKD", piece).casefold()))
        for piece in _MANY_MARKS.split(text)
    )
    return _SPECIAL_LETTER.sub(lambda match: _PLAIN_LETTERS[match[0]], text)


def searchable(text: str) -> str:
    """The plain text, with unspaced scripts as overlapping pairs, and Han also one by one."""

    def pairs(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([run[i : i + 2] for i in range(max(1, len(run) - 1))] + singles)} "

    text = folded(text)
    return text if text.isascii() else _UNSPACED.sub(pairs, text)


def words_in(text: str) -> list[str]:
    """The words, and also the parts of an identifier such as `loadInvoiceTotals`."""
    if hump := _HUMP.search(text):
        identifiers = _IDENTIFIER.findall(text, text.rfind(" ", 0, hump.start()) + 1)
        text = " ".join([text, *_IDENTIFIER_PART.findall(" ".join(identifiers))])
    return _WORD.findall(searchable(text))


def terms_of(words: Iterable[str]) -> Iterable[str]:
    return filter(None, map(_term, words))


@lru_cache(50_000)
def _term(word: str) -> str:
    # A stemmer may not be shared between threads, and costs little to make.
    return "" if word in STOP_WORDS else Stemmer("english", 0).stemWord(IRREGULAR.get(word, word))


def query_in(text: str) -> str:
    """The text to search for: both ends of a long one, where a question about a paste is."""
    half = SEARCHED_CHARACTERS // 2
    return f"{text[:half]}\n{text[-half:]}" if len(text) > SEARCHED_CHARACTERS else text
