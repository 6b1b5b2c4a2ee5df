"""The terms of a question that is not in English.

Messages are indexed in one way whatever their language, so a history may mix languages. Only the
question's language is guessed, and its words are cut to roots that match their other forms.
"""

import re
from functools import cache

from Stemmer import Stemmer

from coldagent.text import english, small_talk
from coldagent.text.words import folded, terms_of, words_in

ANY_ENDING = "*"
"""This ends a term that stands for every word with that root."""
SHORTEST_ROOT = 3

_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_HIRAGANA = re.compile("[\u3040-\u309f]+")
_WORD = re.compile(r"[^\W\d_]+")
_OWN_LETTERS = {
    "german": re.compile("[äöüß]"),
    "spanish": re.compile("[¿¡ñáíóú]"),
    "french": re.compile("[èêàçùœ]"),
    "portuguese": re.compile("[ãõçêáíóú]"),
    "russian": re.compile("[а-я]"),
}
# The library's lists hold these too, but people tell and ask about them: work, names and the like.
_NOT_FUNCTION_WORDS = re.compile(
    "trabaj|trabalh|emple[aeo]|nom[em]?$|имя|cara$|caminho|dos$|piece|lugar|valor|valeur|tiempo|"
    "tempo|жизнь|ultim|cuenta|essai|amp$|force|circa|via$|versus|vs$|sub$|ie$|point|ex$|total"
)
_MISSING_FUNCTION_WORDS = {
    "german": "worüber",
    "french": "quoi",
    "chinese": "私 何 什 了 吗 呢 吧 啊",
}


@cache
def _function_words(language: str) -> frozenset[str]:
    from stop_words import get_stop_words

    words = map(
        folded, [*get_stop_words(language), *_MISSING_FUNCTION_WORDS.get(language, "").split()]
    )
    return frozenset(word for word in words if not _NOT_FUNCTION_WORDS.match(word))


def languages_of(text: str) -> list[str]:
    """The languages with most evidence in the text. There are none if it may be English."""
    text = text.lower()
    words = set(_WORD.findall(folded(text)))
    in_english = words & english.STOP_WORDS
    scores = {}
    for language, letters in _OWN_LETTERS.items():
        own = words & _function_words(language)
        # One short word proves little: "car" and "son" are French function words.
        evidence = sum(1 if len(word) < 5 else 2 for word in own - in_english)
        scores[language] = evidence + 2 * bool(letters.search(text)) - 2 * len(in_english - own)
    best = max(2, *scores.values())
    return [language for language, score in scores.items() if score == best]


def question_terms(text: str, languages: list[str]) -> list[str]:
    words = words_in(text)
    for language in languages:
        words = [word for word in words if word not in _function_words(language)]
    if _HAN_OR_KANA.search(text):
        # A longer run of hiragana may hold a noun, so it is kept if there is nothing else.
        words = [word for word in words if not _is_particles(word)] or list(
            filter(_HIRAGANA.fullmatch, words)
        )
    # Stemmers need the accents that `words_in` removes.
    written = {folded(word): word for word in _WORD.findall(text.lower())} if languages else {}
    terms = (
        _root(term, written[word], languages) if word in written else term
        for word in words
        for term in terms_of([word])
    )
    return list(dict.fromkeys(terms))


def has_subject(text: str, languages: list[str]) -> bool:
    """Whether the text has any word but function words."""
    terms = question_terms(text, languages)
    return not all(map(_is_particles, terms))


def is_small_talk(text: str, languages: list[str]) -> bool:
    """Whether the text is thanks, a greeting or the like, with nothing else but function words."""
    rest, thanks = small_talk.THANKS.subn(" ", folded(text))
    rest, pleasantries = small_talk.PHRASES.subn(" ", rest)
    if not (thanks or pleasantries) or any(len(run) > 4 for run in _HIRAGANA.findall(rest)):
        return False
    ignored = [*map(_function_words, languages or _OWN_LETTERS), small_talk.FILLERS]
    others = [
        word
        for word in words_in(rest)
        if not _is_particles(word) and not any(word in each for each in ignored)
    ]
    # No list holds every word that goes with thanks, as in "merci infiniment".
    return len(others) <= (1 if thanks and "?" not in rest else 0)


def longest_ending(root: str) -> int:
    """How many letters a word may add to a root. A short root begins many unrelated words."""
    return 4 if len(root) > 4 else len(root) - 1


def _root(term: str, word: str, languages: list[str]) -> str:
    stems = [folded(Stemmer(language, 0).stemWord(word)) for language in languages]
    root = term
    while not all(stem.startswith(root) for stem in stems):
        root = root[:-1]
    while len(root) < min(SHORTEST_ROOT, len(term)) or len(term) - len(root) > longest_ending(root):
        root = term[: len(root) + 1]
    return root + ANY_ENDING if len(root) >= SHORTEST_ROOT else term


def _is_particles(word: str) -> bool:
    """Whether Chinese or Japanese characters are only grammar, such as Japanese hiragana."""
    return bool(_HAN_OR_KANA.match(word)) and all(
        _HIRAGANA.match(each) or each in _function_words("chinese") for each in word
    )
