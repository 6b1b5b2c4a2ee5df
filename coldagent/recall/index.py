"""An in-process word index of messages. Adding appends rows, and removing only masks them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from math import log
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coldagent.prompt.framing import StoredMessage
from coldagent.recall import terms
from coldagent.recall.message_blocks import MessageBlocks
from coldagent.recall.postings import Postings
from coldagent.text import english
from coldagent.text.languages import ANY_ENDING, longest_ending

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

NO_MESSAGE = 0
"""The id of no message. It stands for a missing neighbour, and scores 0."""
TRAITS = ("assistant", "length", "asks", "first_person", "time_words", "digits", "names", "opens")
_ROW = np.dtype(
    [
        *((link, "i4") for link in ("before", "after", "conversation", "speaker", "day", "vector")),
        ("text_hash", "i8"),
        ("tokens", "f4"),
        ("traits", "f4", len(TRAITS)),
    ]
)
_K1, _B, _FEW = 1.2, 0.5, 20
_ADDED_AT_ONCE = 1000
_BYTES_PER_TERM = 70


class Matches(NamedTuple):
    """The matches of a term are the messages that hold it, with its BM25 weight in each."""

    ids: Ids
    weights: Floats
    rarity: float


def grown(table: NDArray[Any], length: int) -> NDArray[Any]:
    """The table, or a larger copy of it, with at least `length` rows."""
    if length <= len(table):
        return table
    larger = np.zeros((length + length // 4, *table.shape[1:]), table.dtype)
    larger[: len(table)] = table
    return larger


class Index:
    """An index finds messages by their terms, and keeps a row of facts about each for ranking."""

    def __init__(self) -> None:
        self.end = 1
        """The id that the next message gets."""
        self.messages = MessageBlocks()
        self.rows = np.zeros(1, _ROW)
        self.speakers: dict[str, int] = defaultdict(count(1).__next__, {"": 0})
        """A number for each name that a message has."""
        self.count = self.first_year = self.last_year = 0
        self._conversations: dict[str | None, int] = {}
        self._lengths = np.zeros(1, np.float32)
        """Each message's length in terms, or 0 once it is removed."""
        self._total_length = 0
        self._postings = Postings()
        self._vocabulary: list[str] = []
        """The terms in order. It is filled when a question has a root to look up."""
        self._vocabulary_end = 1

    @property
    def size(self) -> int:
        tables = self.rows.nbytes + self._lengths.nbytes + _BYTES_PER_TERM * len(self._vocabulary)
        return tables + self.messages.size + self._postings.size

    @property
    def live(self) -> NDArray[np.bool_]:
        return self._lengths[: self.end] > 0

    def live_from(self, first: int) -> list[int]:
        """The ids of the messages that were not removed, from `first` on."""
        return list((first + np.flatnonzero(self._lengths[first : self.end])).tolist())

    def add(self, messages: Sequence[StoredMessage], before: int) -> range:
        """Add consecutive messages that follow the one with the id `before`, and give their ids."""
        first = self.end
        for at in range(0, len(messages), _ADDED_AT_ONCE):
            self._add(messages[at : at + _ADDED_AT_ONCE], before)
            before = self.end - 1
        return range(first, self.end)

    def remove(self, ids: Sequence[int]) -> None:
        if not ids:
            return
        self.rows["after"][self.rows["before"][ids]] = NO_MESSAGE
        self.rows["before"][self.rows["after"][ids]] = NO_MESSAGE
        self._total_length -= int(self._lengths[ids].sum(dtype=np.int64))
        self._lengths[ids] = 0
        self.count -= len(ids)

    def erase(self, ids: Sequence[int]) -> None:
        """Drop the terms, text and speakers of messages that were removed."""
        self._postings.erase(ids)
        if known := self._vocabulary:
            for term in terms.distinct_terms(message.text for message in self.messages.get(ids)):
                if not len(self._postings.get([terms.number_of(term)])[0]):
                    del known[bisect_left(known, term) : bisect_right(known, term)]
        self.messages.erase(ids)
        if len(self.speakers) > 1:
            heard = {0, *np.unique(self.rows["speaker"][: self.end][self.live]).tolist()}
            for name in [name for name, number in self.speakers.items() if number not in heard]:
                del self.speakers[name]

    def matches(self, term: str) -> Matches:
        ids, counts = self._postings.get([terms.number_of(form) for form in self._forms(term)])
        lengths = self._lengths[ids]
        if self.count + 1 < self.end:
            ids, counts, lengths = ids[lengths > 0], counts[lengths > 0], lengths[lengths > 0]
        usual = _K1 * (1 - _B) + lengths * (_K1 * _B * self.count / self._total_length)
        rarity = log(1 + (self.count - len(ids) + 0.5) / (len(ids) + 0.5))
        if len(ids) > max(_FEW, self.count / 2):  # as good as a stop word, in any language
            rarity /= 10
        return Matches(ids, counts * (_K1 + 1) / (counts + usual), rarity)

    def _forms(self, term: str) -> list[str]:
        """The terms that a question's term stands for."""
        root = term.removesuffix(ANY_ENDING)
        if root == term:
            return english.related_stems(term)
        self._extend_vocabulary()
        known, longest = self._vocabulary, len(root) + longest_ending(root)
        alike = known[bisect_left(known, root) : bisect_left(known, f"{root}\U0010ffff")]
        return [form for form in alike if len(form) <= longest]

    def _extend_vocabulary(self) -> None:
        known, ids = self._vocabulary, self.live_from(self._vocabulary_end)
        new = set[str]()
        for at in range(0, len(ids), _ADDED_AT_ONCE):
            messages = self.messages.get(ids[at : at + _ADDED_AT_ONCE])
            new |= terms.distinct_terms(message.text for message in messages)
        for term in sorted(new):
            at = bisect_left(known, term)
            if known[at : at + 1] != [term]:
                known.insert(at, term)
        self._vocabulary_end = self.end

    def _add(self, messages: Sequence[StoredMessage], before: int) -> None:
        first, end = self.end, self.end + len(messages)
        self.rows, self._lengths = grown(self.rows, end), grown(self._lengths, end)
        texts = [message.text.encode(errors="replace") for message in messages]
        words = terms.words_of(texts)
        is_term = words.terms != terms.NO_TERM
        self._postings.add(first + words.texts[is_term], words.terms[is_term])
        lengths = 1 + np.bincount(words.texts[is_term], minlength=len(texts))
        kinds, has_kind = np.zeros(len(texts), np.uint32), words.kinds > 0
        np.bitwise_or.at(kinds, words.texts[has_kind], words.kinds[has_kind])

        befores, afters = [before, *range(first, end - 1)], [*range(first + 1, end), NO_MESSAGE]
        self.rows[first:end] = list(
            map(self._row, messages, texts, kinds.tolist(), befores, afters)
        )
        if before:
            self.rows["after"][before] = first
        self._lengths[first:end] = lengths
        self._total_length += int(lengths.sum())
        self.messages.add(messages)
        self.count += len(messages)
        self.end = end

    def _row(
        self, message: StoredMessage, utf8: bytes, kinds: int, before: int, after: int
    ) -> tuple[Any, ...]:
        text, when = message.text, message.created_at
        if when:
            self.first_year = min(self.first_year or when.year, when.year)
            self.last_year = max(self.last_year, when.year)
        tokens = 4 + (len(text) + len(utf8)) / 9
        traits = (
            message.role != "human" and not message.name,
            log(tokens / 32),
            text.endswith("?"),
            bool(kinds & terms.FIRST_PERSON),
            bool(kinds & terms.TIME_WORD),
            bool(kinds & terms.DIGITS),
            log(1 + sum(map(str.istitle, text[:400].split()))),
            before == NO_MESSAGE,
        )
        return (
            before,
            after,
            self._conversations.setdefault(message.conversation, len(self._conversations) + 1),
            self.speakers[message.name],
            when.toordinal() if when else 0,
            0,  # no vector yet
            hash(text),
            tokens,
            traits,
        )
