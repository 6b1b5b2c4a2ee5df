"""Which messages hold each term, and how often, in sorted arrays.

Each batch of messages makes a segment. Small segments are merged into larger ones, so there are few
to look in, and adding a turn seldom touches the large ones.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_COUNT_BITS = 4
_MAX_COUNT = 2**_COUNT_BITS - 1
_GROWTH = 8
_BYTES_PER_SEGMENT = 500

Keys = NDArray[np.uint64]
"""Numbers with a term in their upper half, and an entry in their lower half."""


class _Segment(NamedTuple):
    """A segment lists the entries of each term. An entry is a message's id, and then a count."""

    terms: NDArray[np.uint32]
    starts: NDArray[np.uint32]
    """Where each term's entries start, and then where the last one's end."""
    entries: NDArray[np.uint32]

    @classmethod
    def of(cls, keys: Keys) -> Self:
        keys = np.sort(keys)
        terms = (keys >> 32).astype(np.uint32)
        is_first = np.ones(len(terms) + 1, bool)
        is_first[1:-1] = terms[1:] != terms[:-1]
        starts = np.flatnonzero(is_first).astype(np.uint32)
        return cls(terms[starts[:-1]], starts, keys.astype(np.uint32))

    def keys(self) -> Keys:
        return np.repeat(self.terms.astype(np.uint64) << 32, np.diff(self.starts)) | self.entries

    def entries_of(self, term: int) -> NDArray[np.uint32]:
        terms = self.terms.data  # for one value, bisecting this is faster than numpy's search
        at = bisect_left(terms, term)
        if at == len(terms) or terms[at] != term:
            return self.entries[:0]
        return self.entries[self.starts[at] : self.starts[at + 1]]


class Postings:
    """The postings give the messages that hold a term."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._first_ids: list[int] = []
        """The lowest id that each segment may hold."""
        self._new: list[Keys] = []
        """The keys that are in no segment yet. They are sorted together when first needed."""

    @property
    def size(self) -> int:
        arrays: list[Any] = [
            *self._new,
            *(array for segment in self._segments for array in segment),
        ]
        return sum(array.nbytes for array in arrays) + _BYTES_PER_SEGMENT * len(self._segments)

    def add(self, ids: NDArray[np.intp], terms: NDArray[np.uint32]) -> None:
        """Add one use of each term by the message beside it. Ids never go down."""
        if not len(ids):
            return
        if not self._new:
            self._first_ids.append(int(ids[0]))
        uses = terms.astype(np.uint64) << 32 | ids.astype(np.uint64) << _COUNT_BITS
        keys, counts = np.unique(uses, return_counts=True)
        self._new.append(keys | np.minimum(counts, _MAX_COUNT).astype(np.uint64))

    def get(self, terms: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The messages that hold any of the terms, each once, and how often they hold it."""
        self._settle()
        found = [segment.entries_of(term) for term in terms for segment in self._segments]
        entries = np.concatenate([np.zeros(0, np.intp), *found])
        if len(terms) > 1:
            entries = entries[np.unique(entries >> _COUNT_BITS, return_index=True)[1]]
        return entries >> _COUNT_BITS, (entries & _MAX_COUNT).astype(np.float32)

    def erase(self, ids: Sequence[int]) -> None:
        self._settle()
        for at in {bisect_left(self._first_ids, id_ + 1) - 1 for id_ in ids} - {-1}:
            segment = self._segments[at]
            is_kept = ~np.isin(segment.entries >> _COUNT_BITS, ids)
            self._segments[at] = _Segment.of(segment.keys()[is_kept])

    def _settle(self) -> None:
        if not self._new:
            return
        merged, length = self._new, sum(map(len, self._new))
        while self._segments and len(self._segments[-1].entries) < _GROWTH * length:
            merged.append(self._segments.pop().keys())
            length += len(merged[-1])
            self._first_ids.pop()
        self._segments.append(_Segment.of(np.concatenate(merged)))
        self._new = []
