"""Keeping what was said many times from crowding out what was said once."""

import numpy as np
from numpy.typing import NDArray

from coldagent.recall.index import Floats, Ids, Index

_COPIES, _NEWEST = 3, 3
_SORTED_FIRST = 1000
"""Sorting every match of a large history would be a third of the search."""


def varied_best(index: Index, scores: Floats, limit: int) -> Ids:
    """The newest matches and the best ones, with only the newest few copies of any text."""
    ids = newest_first(index, np.flatnonzero(scores > 0))
    scores, most = scores[ids], _SORTED_FIRST
    while True:
        least = np.partition(scores, -most)[-most] if most < len(ids) else 0
        is_high = scores >= least
        best = _without_surplus(index, ids[is_high][np.argsort(-scores[is_high], kind="stable")])
        if len(best) >= limit or is_high.all():
            break
        most *= 10
    chosen = dict.fromkeys([*ids[:_NEWEST].tolist(), *best[:limit].tolist()])
    return np.fromiter(chosen, np.intp)[:limit]


def _without_surplus(index: Index, ids: Ids) -> Ids:
    hashes = index.rows["text_hash"][ids]
    by_text = np.argsort(hashes, kind="stable")
    # Sorted by text, a copy is one too many if the same text stands `_COPIES` places before it.
    is_surplus = hashes[by_text[_COPIES:]] == hashes[by_text[:-_COPIES]]
    return np.delete(ids, by_text[_COPIES:][is_surplus])


def are_repeats(index: Index, ids: Ids) -> NDArray[np.bool_]:
    """Which of the messages have a newer one among them with the same text."""
    in_order = newest_first(index, ids)
    _, first_of_each = np.unique(index.rows["text_hash"][in_order], return_index=True)
    return ~np.isin(ids, in_order[first_of_each])


def newest_first(index: Index, ids: Ids) -> Ids:
    return ids[np.lexsort((-ids, -index.rows["day"][ids]))]
