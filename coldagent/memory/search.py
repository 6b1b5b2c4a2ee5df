"""One conversation's search index, in this process: SQLite's FTS5, and embedding vectors."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from coldagent.memory.turns import Turn
from coldagent.messages import text_of

Scores = NDArray[np.float32]
TurnKey = tuple[str, int]

MAX_QUERY_TERMS, MAX_SCORED_TERMS = 64, 16
_CONNECTION_BYTES = 100_000
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where a space does not end each word.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+"
)
_SEPARATORS = re.compile(
    r"[\s!-/:-@\[-`{-~\x00-\x1f\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1f]+"
)


def key_of(turn: Turn) -> TurnKey:
    return turn.id, len(turn.messages)  # an app can add a message to the newest turn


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
        return _CONNECTION_BYTES + 3 * sum(len(turn.quoted) for turn in turns) + vectors

    def scores(self, turns: Sequence[Turn], query: str) -> Scores:
        """Each turn's BM25 score."""
        keys = [key_of(turn) for turn in turns]
        with self._lock:
            self._hold_only(dict(zip(keys, turns, strict=True)))
            any_term = " OR ".join(self._rarest(_terms(query))) or '""'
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
                row = rows[key], _spaced(words_of(turns[key]))
                self._database.execute("INSERT INTO turns (rowid, text) VALUES (?, ?)", row)
        self._rows = rows


def _spaced(text: str) -> str:
    """Spell unspaced scripts as overlapping pairs, and Han also as single characters."""

    def pairs(match: re.Match[str]) -> str:
        run = match[0]
        singles = [character for character in run if "\u3400" <= character <= "\u9fff"]
        return f" {' '.join([run[i : i + 2] for i in range(max(1, len(run) - 1))] + singles)} "

    return text if text.isascii() else _UNSPACED.sub(pairs, text)


def _terms(query: str) -> list[str]:
    """The query's words, quoted so that none is read as FTS5 syntax."""
    terms = list(dict.fromkeys(filter(None, _SEPARATORS.split(_spaced(query.lower())))))
    if len(terms) > MAX_QUERY_TERMS:  # around a long paste, the question is at one end
        terms = terms[: MAX_QUERY_TERMS // 2] + terms[-MAX_QUERY_TERMS // 2 :]
    return [f'"{term}"' for term in terms]
