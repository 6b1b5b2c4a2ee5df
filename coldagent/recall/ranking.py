"""Ordering messages by their signals. `benchmarks/fit_recall.py` makes the weights."""

import json
from importlib.resources import files
from typing import Any

import numpy as np

from coldagent.prompt.packing import PASSAGE_TOKENS
from coldagent.recall import gate, repeats
from coldagent.recall.index import Ids, Index
from coldagent.recall.signals import Question, Signals

_FEW_MATCHES, _SPARE = 5, 1.5
WEIGHTS: dict[str, dict[str, float]] = json.loads(
    files(__package__).joinpath("weights.json").read_bytes()
)


def kind_of(signals: Signals) -> str:
    return "semantic" if "meaning+0" in signals.values else "words"


def by_relevance(signals: Signals, limit: int) -> Ids:
    order = np.argsort(-_log_odds(signals), kind="stable")
    return signals.ids[order[signals.matches[order]][:limit]]


def by_worth(index: Index, signals: Signals, question: Question, room: int) -> Ids:
    """The ids that pass the gate, by relevance per token, up to somewhat more than `room` holds."""
    if not len(signals.ids):
        return signals.ids
    tokens, words = index.rows["tokens"][signals.ids], signals.values["words+0"]
    tokens = np.where(tokens > room / 2, PASSAGE_TOKENS, tokens)
    # However long they are, a few matches come first with their replies; of many, the best one.
    if np.count_nonzero(words) <= _FEW_MATCHES:
        rank = 2 * (words > 0) + (signals.values["words-1"] > 0)
    else:
        rank = np.arange(len(words)) == words.argmax()
    # The newest of the fullest matches may correct all the others.
    if words.any():
        terms = signals.values["terms_own"]
        fullest = signals.ids[terms == terms.max()]
        rank = rank | (signals.ids == repeats.newest_first(index, fullest)[0])
    rank = np.where(repeats.are_repeats(index, signals.ids), -1, rank)
    worth = _log_odds(signals) - np.log(tokens) + 100 * rank
    order = np.argsort(-worth, kind="stable")
    filled = np.cumsum(np.minimum(tokens[order], room / 4)) / room
    evidence = gate.evidence_of(index, question, signals)
    opening = gate.opening(evidence, WEIGHTS[f"{kind_of(signals)}_gate"])
    passes = filled <= _SPARE
    if opening < 1:
        passes &= (filled <= opening) | gate.clear_matches(index, question, signals)[order]
    return np.asarray(signals.ids[order[passes]])


def _log_odds(signals: Signals) -> Any:
    weights = WEIGHTS[kind_of(signals)]
    values = np.array([signals.values[name] for name in weights], np.float32)
    # A tie goes to the later message, which is less likely to be out of date.
    return np.fromiter(weights.values(), float) @ values + 1e-9 * signals.ids
