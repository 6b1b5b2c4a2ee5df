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
    copies: Counter[int] = Counter()
    ids = ids[np.argsort(-scores[ids], kind="stable")]
    for id_, text_hash in zip(ids.tolist(), index.rows["text_hash"][ids].tolist(), strict=True):
        if len(chosen) == limit:
            break
        copies[text_hash] += 1
        if copies[text_hash] <= _COPIES:
            chosen[id_] = None
    return np.fromiter(chosen, np.intp)


def are_repeats(index: Index, ids: Ids) -> NDArray[np.bool_]:
    """Which of the messages have a newer one among them with the same text."""
    in_order = newest_first(index, ids)
    _, first_of_each = np.unique(index.rows["text_hash"][in_order], return_index=True)
    return ~np.isin(ids, in_order[first_of_each])


def newest_first(index: Index, ids: Ids) -> Ids:
    return ids[np.lexsort((-ids, -index.rows["day"][ids]))]
