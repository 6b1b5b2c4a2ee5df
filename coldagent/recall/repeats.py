"""Keeping what was said many times from crowding out what was said once."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from coldagent.recall.index import Floats, Ids, Index

_COPIES, _NEWEST = 3, 3


def varied_best(index: Index, scores: Floats, limit: int) -> Ids:
    """The newest matches and the best ones, with only the newest few copies of any text."""
    ids = newest_first(index, np.flatnonzero(scores > 0))
    chosen = dict.fromkeys(ids[:_NEWEST].tolist())
    copies: Counter[str] = Counter()
    for id_ in ids[np.argsort(-scores[ids], kind="stable")].tolist():
        if len(chosen) == limit:
            break
        if message := index.messages[id_]:
            copies[message.text] += 1
            if copies[message.text] <= _COPIES:
                chosen[id_] = None
    return np.fromiter(chosen, np.intp)


def are_repeats(index: Index, ids: Ids) -> NDArray[np.bool_]:
    """Which of the messages have a newer one among them with the same text."""
    texts = {id_: m.text for id_ in newest_first(index, ids).tolist() if (m := index.messages[id_])}
    newest = {text: id_ for id_, text in reversed(texts.items())}
    return ~np.isin(ids, list(newest.values()))


def newest_first(index: Index, ids: Ids) -> Ids:
    return ids[np.lexsort((-ids, -index.rows["day"][ids]))]
