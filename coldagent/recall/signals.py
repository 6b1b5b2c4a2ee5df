"""The evidence that a message is relevant to a question, as numbers for the ranker to weigh."""

from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldagent.recall.index import NO_MESSAGE, TRAITS, Floats, Ids, Index, Matches
from coldagent.recall.repeats import varied_best
from coldagent.text import english, languages, relative_dates
from coldagent.text.first_person import is_first_person
from coldagent.text.words import folded, query_in, terms_of, words_in

MAX_TERMS = 24
_SEEDS = 100
_LATEST = 20
_REACH = 3
_DAYS_TOLD_LATER = 7
_PLEASANTRIES = frozenset(terms_of(words_in(english.PLEASANTRIES)))


class Question(NamedTuple):
    """A question is the text to search for, in the forms that a search needs."""

    query: str
    """As much of the message as is searched, as it was written."""
    plain: str
    """The query without case or accents."""
    terms: list[str]
    """Empty if the question asks only for the conversations of some time."""
    today: date
    written_in: list[str]
    """Its likeliest languages, other than English."""
    times: list[tuple[str, str]]
    """Phrases such as "yesterday", each with its language."""

    @classmethod
    def of(cls, text: str, today: date | None = None) -> "Question":
        query = query_in(text)
        written_in = languages.languages_of(query)
        subject, times = relative_dates.split_times(query, written_in)
        has_subject = not times or languages.has_subject(subject, written_in)
        terms = languages.question_terms(query, written_in) if has_subject else []
        today = today or datetime.now(UTC).date()
        return cls(query, folded(query), terms, today, written_in, times)

    @property
    def is_first_person(self) -> bool:
        return is_first_person(self.query)

    @property
    def asks_about_self(self) -> bool:
        if english.ASKS_ABOUT_SELF.search(self.plain):
            return True
        may_be_english = self.plain.isascii() and not self.written_in
        return not may_be_english and "?" in self.plain and self.is_first_person

    @property
    def is_small_talk(self) -> bool:
        is_polite = _PLEASANTRIES.issuperset(self.terms) or languages.is_small_talk(
            self.query, self.written_in
        )
        return is_polite and not self.times and not self.asks_about_self


class Signals(NamedTuple):
    """The signals are the candidate messages, with an array for each kind of evidence."""

    ids: Ids
    matches: NDArray[np.bool_]
    """Whether each matches by itself, and is not just near one that does."""
    values: dict[str, NDArray[Any]]
    by_term: list[Matches]
    """The matches of each of the question's terms, rarest first."""


def signals_of(index: Index, question: Question, similarity: Floats | None) -> Signals:
    """The signals of the best matches by words, meaning and date, and of their neighbours."""
    as_written = set(terms_of(words_in(question.query))) if len(index.speakers) > 1 else set()
    speakers = {
        number: names
        for name, number in index.speakers.items()
        if (names := set(terms_of(words_in(name))).intersection(as_written))
    }
    # A speaker's name is mostly found in what the others say to them.
    named = set[str]().union(*speakers.values())
    by_term = {term: index.matches(term) for term in question.terms}
    subjects = [matches for term, matches in by_term.items() if term not in named]
    words, term_bits, rarities = _word_scores(index, _rarest_first(subjects or by_term.values()))
    on_day, soon_after = _dated(index, question)
    seeds: list[Any] = [
        varied_best(index, words, _SEEDS),
        _best((on_day | soon_after & bool(question.terms)) * (0.1 + words)) if on_day.ndim else [],
    ]
    seeds.append([] if similarity is None else _best(similarity - 0.5))
    is_seed = np.zeros(len(words), bool)
    is_seed[np.concatenate(seeds).astype(np.intp)] = True
    centres = np.flatnonzero(is_seed)
    if not len(centres) and question.asks_about_self:
        live = np.flatnonzero(index.live)  # "What do you know about me?" gets the latest
        centres = live[np.argsort(index.rows["day"][live], kind="stable")[-_LATEST:]]
    is_near = np.zeros(len(words), bool)
    is_near[_around(index, centres)] = True
    if question.times and not question.terms:  # "What did we talk about yesterday?"
        is_seed &= on_day
        is_near &= on_day
    is_near[NO_MESSAGE] = False
    ids = np.flatnonzero(is_near)
    rows, around = index.rows.take(ids), _around(index, ids)
    traits = dict(zip(TRAITS, rows["traits"].T, strict=True))
    follows_question = index.rows["traits"][rows["before"], TRAITS.index("asks")]
    is_named = rows["speaker"] == (min(speakers) if len(speakers) == 1 else -1)
    covered = _coverage(term_bits[around], rows["conversation"], rarities)
    values = {
        **_spread("words", words[around], rows["conversation"]),
        "words_root": np.sqrt(words[ids]),
        **{
            f"terms_{n}": row for n, row in zip(("own", "near", "far", "all"), covered, strict=True)
        },
        "answers_match": words[around[_REACH - 1]] * follows_question,
        "speaker_named": is_named,
        "other_named": ~is_named & (len(speakers) == 1),
        "on_day": on_day[ids] if on_day.ndim else np.zeros(len(ids)),
        "soon_after": soon_after[ids] if on_day.ndim else np.zeros(len(ids)),
        **traits,
        "length_squared": traits["length"] ** 2,
        "tells_when": traits["time_words"] * bool(english.ASKS_WHEN.search(question.plain)),
    }
    if similarity is not None:
        values |= _spread("meaning", similarity[around] / 4, rows["conversation"])
    return Signals(ids, is_seed[ids], values, _rarest_first(by_term.values()))


def _rarest_first(by_term: Iterable[Matches]) -> list[Matches]:
    return sorted(by_term, key=lambda matches: len(matches.ids))


def _coverage(bits: NDArray[np.uint32], conversations: Ids, rarities: Floats) -> NDArray[Any]:
    """The share of the question's terms in each message, near it, further off, and overall."""
    # Each of the question's terms is a bit, so `|` gives those that any of several messages holds.
    stretches = [np.bitwise_or.reduce(bits[_REACH - n : _REACH + n + 1]) for n in (0, 1, _REACH)]
    in_conversation = np.zeros(conversations.max(initial=0) + 1, np.uint32)
    np.bitwise_or.at(in_conversation, conversations, stretches[0])
    stretches.append(in_conversation[conversations])
    shares = np.unpackbits(np.stack(stretches)[..., None].view(np.uint8), -1, bitorder="little")
    return shares[..., : len(rarities)] @ rarities


def _word_scores(index: Index, by_term: list[Matches]) -> tuple[Floats, NDArray[np.uint32], Floats]:
    """Each message's BM25 score out of 1, the terms that it holds as bits, and their shares."""
    rarest = [matches for matches in by_term if len(matches.ids)][:MAX_TERMS]
    scores, term_bits = (
        np.zeros(index.end, np.float32),
        np.zeros(index.end, np.uint32),
    )
    rarities = np.zeros(len(rarest), np.float32)
    for bit, matches in enumerate(rarest):
        ids, weights, rarities[bit] = matches
        scores[ids] += weights * rarities[bit]
        term_bits[ids] |= 1 << bit
    return scores / (scores.max() or 1), term_bits, rarities / (rarities.sum() or 1)


def _dated(index: Index, question: Question) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which messages are from a time that the question names, and from just after it."""
    within = after = np.zeros((), bool)
    years = range(max(index.first_year, index.last_year - 9), index.last_year + 1)
    periods = [
        *relative_dates.periods_of(question.times, question.today),
        *english.periods_in(question.plain, years),
    ]
    for first, last in periods[:20]:
        days = index.rows["day"][: index.end] * index.live
        within = within | (days >= first) & (days <= last)
        after = after | (days > last) & (days <= last + _DAYS_TOLD_LATER)
    return within, after


def _best(scores: NDArray[np.floating]) -> Ids:
    ids = np.flatnonzero(scores > 0)
    return ids if len(ids) <= _SEEDS else ids[np.argpartition(scores[ids], -_SEEDS)[-_SEEDS:]]


def _around(index: Index, ids: Ids) -> Ids:
    """A row for each distance, from `_REACH` messages before to as many after."""
    rows = [ids]
    for _ in range(_REACH):
        rows = [index.rows["before"][rows[0]], *rows, index.rows["after"][rows[-1]]]
    return np.stack(rows)


def _spread(name: str, around: NDArray[Any], conversations: Ids) -> dict[str, Floats]:
    """The scores of each message's neighbours, and the best score in its conversation.

    People name a subject once and then talk about it, so messages near a match are often relevant.
    """
    best = np.zeros(conversations.max(initial=0) + 1, np.float32)
    np.maximum.at(best, conversations, around[_REACH])
    near = {f"{name}{at - _REACH:+}": row for at, row in enumerate(around)}
    return {**near, f"{name}_conversation": best[conversations]}
