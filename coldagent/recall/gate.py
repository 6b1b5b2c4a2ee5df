"""How much a question needs the past. `benchmarks/fit_recall.py` makes the weights.

Some message shares a word with almost any request, and the ranker only says which is the best.
"""

from math import log1p

import numpy as np
from numpy.typing import NDArray

from coldagent.prompt.packing import PASSAGE_TOKENS
from coldagent.recall.index import TRAITS, Floats, Ids, Index
from coldagent.recall.signals import MAX_TERMS, Question, Signals
from coldagent.text.words import terms_of, words_in

_LEAST_OPENING = 0.25
_MOST_OF_THE_QUESTION = 0.7
_OUTSTANDING_MEANING = 1.25  # five standard deviations above the user's other messages
_RARE_MESSAGES, _BRIEF_TOKENS, _SHORT_HISTORY_TOKENS = 5, 30, 12_000


def evidence_of(index: Index, question: Question, signals: Signals) -> dict[str, float]:
    """The signs that a question is about the past, as numbers to weigh."""
    scores = _scores(index, signals)[0][signals.ids]
    is_users = _is_users(index)[signals.ids]
    values, speakers = signals.values, " ".join(index.speakers)
    unknown = sum(not len(matches.ids) for matches in signals.by_term)
    evidence = {
        "constant": 1.0,
        "best_score": log1p(scores.max()),
        "best_users_score": log1p((scores * is_users).max()),
        "first_person": question.is_first_person,
        "length": log1p(len(question.terms)),
        "speaker_named": not set(question.terms).isdisjoint(terms_of(words_in(speakers))),
        "unknown_share": unknown / (len(question.terms) or 1),
    }
    if "meaning+0" in values:
        evidence["best_meaning"] = values["meaning+0"].max()
        evidence["best_users_meaning"] = (values["meaning+0"] * is_users).max()
    return {name: float(value) for name, value in evidence.items()}


def opening(evidence: dict[str, float], weights: dict[str, float]) -> float:
    """The share of recall's room that a question gets: the odds that it needs any, up to 1."""
    odds = float(np.exp(min(0, sum(weight * evidence[name] for name, weight in weights.items()))))
    return odds if odds >= _LEAST_OPENING else 0


def clear_matches(index: Index, question: Question, signals: Signals) -> NDArray[np.bool_]:
    """Which candidates are unlikely to match by chance, and so pass even a closed gate."""
    ids, values = signals.ids, signals.values
    if not signals.matches.any():  # these are the latest messages, for a question about oneself
        return np.ones(len(ids), bool)
    # One long paste does not make a history long: it counts as the passage that is quoted of it.
    tokens = np.minimum(index.rows["tokens"][: index.end], PASSAGE_TOKENS) * index.live
    is_brief = tokens <= _BRIEF_TOKENS
    holds_rare_term = np.zeros(len(tokens), bool)
    for matches in signals.by_term:
        if len(matches.ids) <= _RARE_MESSAGES:
            holds_rare_term[matches.ids] = True
    is_clear = _scores(index, signals)[1] >= _MOST_OF_THE_QUESTION
    # The more words there are on either side, the likelier it is that two of them meet by chance.
    if tokens.sum() <= _SHORT_HISTORY_TOKENS:
        is_clear |= holds_rare_term
        is_clear[_closest_in_meaning(index, signals, 0)] = True
        is_reply_wanted = np.ones(len(ids), bool)
    else:
        is_clear &= _is_users(index)
        if len(question.query.encode()) <= 2 * _BRIEF_TOKENS:
            is_clear |= holds_rare_term & is_brief & _is_users(index)
            closest = _closest_in_meaning(index, signals, _OUTSTANDING_MEANING)
            is_clear[closest] |= is_brief[closest]
        is_reply_wanted = is_brief[ids]
    is_reply = is_clear[index.rows["before"][ids]] & is_reply_wanted
    return np.asarray(is_clear[ids] | is_reply | (values["on_day"] > 0))


def _closest_in_meaning(index: Index, signals: Signals, least: float) -> Ids:
    """The user's message that is closest to the question, if its signal is above `least`."""
    meaning = signals.values.get("meaning+0", 0) * _is_users(index)[signals.ids]
    return signals.ids.compress((meaning == meaning.max()) & (meaning > least))


def _scores(index: Index, signals: Signals) -> tuple[Floats, Floats]:
    """Each message's BM25 score, and its share of the question's terms, absent ones included.

    Rare terms count for more. A score of 1 is one use of the rarest term that there can be.
    """
    scores, shares = np.zeros((2, index.end), np.float32)
    total = 0.0
    for ids, weights, rarity in signals.by_term[: 4 * MAX_TERMS]:
        scores[ids] += weights * rarity
        shares[ids] += rarity
        total += rarity
    return scores / log1p(index.count), shares / (total or 1)


def _is_users(index: Index) -> NDArray[np.bool_]:
    return np.asarray(index.rows["traits"][: index.end, TRAITS.index("assistant")] == 0)
