"""One conversation's search index, in this process: SQLite's FTS5, and embedding vectors."""

import sqlite3
import threading
import weakref
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from coldagent.memory.turns import Turn
from coldagent.memory.words import searchable, terms_of
from coldagent.messages import text_of

Scores = NDArray[np.float32]
TurnKey = str

MAX_SCORED_TERMS = 16
_CONNECTION_BYTES = 100_000


def key_of(turn: Turn) -> TurnKey:
    return turn.version or turn.id


def words_of(turn: Turn) -> str:
    return "\n".join(map(text_of, turn.messages))


class SearchIndex:
    """Each search first matches the index to the turns just read, so it knows no others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[TurnKey, int] = {}
        self._next_row = count()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        # M* keeps the vowel signs of Indic scripts inside their words.
        self._database.execute(
            "CREATE VIRTUAL TABLE turns USING fts5(text, "
            "tokenize = \"porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'\")"
        )
        self.vectors: dict[object, dict[TurnKey, Scores]] = {}
        """By embedding model."""

    def size(self, turns: Sequence[Turn]) -> int:
        vectors = sum(v.nbytes for known in self.vectors.values() for v in known.values())
        return _CONNECTION_BYTES + 3 * sum(turn.stored_bytes for turn in turns) + vectors

    def scores(self, turns: Sequence[Turn], query: str) -> Scores:
        """Each turn's BM25 score."""
        keys = [key_of(turn) for turn in turns]
        terms = [f'"{term}"' for term in terms_of(query)]  # quoted, none is read as FTS5 syntax
        with self._lock:
            self._hold_only(dict(zip(keys, turns, strict=True)))
            any_term = " OR ".join(self._rarest(terms)) or '""'
            found = dict(
                self._database.execute(
                    "SELECT rowid, -bm25(turns) FROM turns WHERE turns MATCH ?", [any_term]
                )
            )
            return np.array([found.get(self._rows[key], 0) for key in keys], np.float32)

    def _rarest(self, terms: list[str]) -> list[str]:
        """Common terms take most of BM25's time, and add next to nothing to a score."""
        if len(terms) <= MAX_SCORED_TERMS:
            return terms
        counting = "SELECT count(*) FROM turns WHERE turns MATCH ?"
        counts = {term: self._database.execute(counting, [term]).fetchone()[0] for term in terms}
        return sorted(filter(counts.get, terms), key=counts.__getitem__)[:MAX_SCORED_TERMS]

    def _hold_only(self, turns: dict[TurnKey, Turn]) -> None:
        rows = dict(self._rows)  # an interrupt rolls the table back, so this changes only after it
        with self._database:
            for gone in rows.keys() - turns.keys():
                self._database.execute("DELETE FROM turns WHERE rowid = ?", [rows.pop(gone)])
            for key in turns.keys() - rows.keys():
                rows[key] = next(self._next_row)
                row = rows[key], searchable(words_of(turns[key]))
                self._database.execute("INSERT INTO turns (rowid, text) VALUES (?, ?)", row)
        self._rows = rows
