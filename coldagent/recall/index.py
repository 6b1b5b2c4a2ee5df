"""An in-process word index of messages. Adding appends rows, and removing only masks them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coldagent.prompt.framing import StoredMessage
from coldagent.text import english
from coldagent.text.languages import ANY_ENDING, SHORTEST_ROOT, longest_ending
from coldagent.text.words import terms_of, words_in

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

NO_MESSAGE = 0
"""The id of no message. It stands for a missing neighbour, and scores 0."""
TRAITS = ("assistant", "length", "asks", "first_person", "time_words", "digits", "names", "opens")
_ROW = np.dtype(
    [
        *((link, "i4") for link in ("before", "after", "conversation", "speaker", "day", "vector")),
        ("tokens", "f4"),
        ("traits", "f4", len(TRAITS)),
    ]
)
_COUNT_BITS = 4
_MAX_COUNT = 2**_COUNT_BITS - 1
_K1, _B, _FEW = 1.2, 0.5, 20
_BYTES_PER_MESSAGE, _BYTES_PER_TERM = 400, 200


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
        self.messages: list[StoredMessage | None] = [None]
        self.rows = np.zeros(1, _ROW)
        self.speakers: dict[str, int] = {"": 0}
        self.count = self.first_year = self.last_year = 0
        self._conversations: dict[str | None, int] = {}
        self._lengths = np.zeros(1, np.float32)
        """Each message's length in terms, or 0 once it is removed."""
        self._postings: dict[str, array[int]] = defaultdict(partial(array, "I"))
        self._by_start: dict[str, list[str]] = defaultdict(list)
        """The terms by their first letters. It is filled when a question has a root to look up."""
        self._total_length = self._bytes = self._grouped = 0

    @property
    def size(self) -> int:
        return self._bytes + _BYTES_PER_TERM * len(self._postings)

    @property
    def live(self) -> NDArray[np.bool_]:
        return self._lengths[: len(self.messages)] > 0

    def add(self, messages: Sequence[StoredMessage], before: int) -> range:
        """Add consecutive messages that follow the one with the id `before`, and give their ids."""
        ids = range(len(self.messages), len(self.messages) + len(messages))
        self.rows, self._lengths = grown(self.rows, ids.stop), grown(self._lengths, ids.stop)
        if before and ids:
            self.rows["after"][before] = ids.start
        postings, rows, lengths = self._postings, [], []
        for id_, message in zip(ids, messages, strict=True):
            words = words_in(message.text)
            counts = Counter(terms_of(words))
            packed = id_ << _COUNT_BITS
            for term, count in counts.items():
                postings[term].append(packed + (count if count < _MAX_COUNT else _MAX_COUNT))
            lengths.append(1 + counts.total())
            after = id_ + 1 if id_ + 1 < ids.stop else NO_MESSAGE
            rows.append((before, after, *self._row_fields(message, words, before)))
            self._bytes += _BYTES_PER_MESSAGE + 2 * message.text.__sizeof__() + 4 * len(counts)
            before = id_
        self.rows[ids.start : ids.stop] = rows
        self._lengths[ids.start : ids.stop] = lengths
        self.messages += messages
        self.count += len(ids)
        self._total_length += sum(lengths)
        return ids

    def remove(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            before, after = self.rows[id_][["before", "after"]]
            self.rows["after"][before] = self.rows["before"][after] = NO_MESSAGE
            self._total_length -= int(self._lengths[id_])
            self.messages[id_], self._lengths[id_] = None, 0
            self.count -= 1

    def matches(self, term: str) -> tuple[Ids, Floats, float]:
        """The messages that hold a term, its BM25 weight in each, and its rarity."""
        forms = [np.array(self._postings[form], np.intp) for form in self._forms(term)]
        packed = np.concatenate([np.zeros(0, np.intp), *forms])
        if len(forms) > 1:  # a message that holds several forms counts once
            packed = packed[np.unique(packed >> _COUNT_BITS, return_index=True)[1]]
        lengths = self._lengths[packed >> _COUNT_BITS]
        if self.count + 1 < len(self.messages):
            packed, lengths = packed[lengths > 0], lengths[lengths > 0]
        counts = (packed & _MAX_COUNT).astype(np.float32)
        usual = _K1 * (1 - _B) + lengths * (_K1 * _B * self.count / self._total_length)
        rarity = log(1 + (self.count - len(packed) + 0.5) / (len(packed) + 0.5))
        if len(packed) > max(_FEW, self.count / 2):  # as good as a stop word, in any language
            rarity /= 10
        return packed >> _COUNT_BITS, counts * (_K1 + 1) / (counts + usual), rarity

    def frequency(self, term: str) -> int:
        return sum(len(self._postings[form]) for form in self._forms(term))

    def _forms(self, term: str) -> list[str]:
        """The indexed terms that a question's term stands for."""
        root = term.removesuffix(ANY_ENDING)
        if root == term:
            return [form for form in english.related_stems(term) if form in self._postings]
        if self._grouped < len(self._postings):
            for new in islice(self._postings, self._grouped, None):
                self._by_start[new[:SHORTEST_ROOT]].append(new)
            self._grouped = len(self._postings)
        longest = len(root) + longest_ending(root)
        alike = self._by_start.get(root[:SHORTEST_ROOT], ())
        return [form for form in alike if form.startswith(root) and len(form) <= longest]

    def _row_fields(self, message: StoredMessage, words: list[str], before: int) -> tuple[Any, ...]:
        text, when = message.text, message.created_at
        if when:
            self.first_year = min(self.first_year or when.year, when.year)
            self.last_year = max(self.last_year, when.year)
        tokens = 4 + (len(text) + len(text.encode(errors="replace"))) / 9
        traits = (
            message.role != "human" and not message.name,
            log(tokens / 32),
            text.endswith("?"),
            not english.FIRST_PERSON.isdisjoint(words),
            not english.TIME_WORDS.isdisjoint(words),
            any(map(str.isdigit, words)),
            log(1 + sum(map(str.istitle, text[:400].split()))),
            before == NO_MESSAGE,
        )
        return (
            self._conversations.setdefault(message.conversation, len(self._conversations) + 1),
            self.speakers.setdefault(message.name, len(self.speakers)),
            when.toordinal() if when else 0,
            0,  # no vector yet
            tokens,
            traits,
        )
