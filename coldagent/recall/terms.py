"""The terms of many texts at once, as numbers.

A term's number is its checksum, so an index needs no table of its words.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from coldagent.text import english
from coldagent.text.words import terms_of, words_in

NO_TERM = 0
FIRST_PERSON, TIME_WORD, DIGITS = 1, 2, 4
_WORD = np.dtype([("term", "<u4"), ("kinds", "<u4")])
_PUNCTUATION_AS_SPACES = re.sub(rb"[^a-zA-Z0-9\x80-\xff]", b" ", bytes(range(256)))
_LONGEST_KNOWN_PIECE, _MOST_KNOWN_PIECES = 40, 150_000


class Words(NamedTuple):
    """These arrays describe the words of some texts, except stop words that have no kind."""

    texts: NDArray[np.intp]
    """The index of each word's text."""
    terms: NDArray[np.uint32]
    kinds: NDArray[np.uint32]
    """A sum of `FIRST_PERSON`, `TIME_WORD` and `DIGITS`."""


def number_of(term: str) -> int:
    return crc32(term.encode()) or 1


def words_of(texts: Sequence[bytes]) -> Words:
    """The words of UTF-8 texts. They are those of `words_in`, found several times as fast."""
    look_up = _known_pieces.__getitem__
    encoded = [b"".join(map(look_up, _pieces(text))) for text in texts]
    words = np.frombuffer(b"".join(encoded), _WORD)
    counts = [len(each) // _WORD.itemsize for each in encoded]
    return Words(np.repeat(np.arange(len(texts)), counts), words["term"], words["kinds"])


def distinct_terms(texts: Iterable[str]) -> set[str]:
    pieces = set(_pieces(" ".join(texts).encode(errors="replace")))
    return set(terms_of(words_in(b" ".join(pieces).decode())))


def _pieces(text: bytes) -> list[bytes]:
    """The text, cut at ASCII spaces and punctuation. A piece is most often one word."""
    return text.translate(_PUNCTUATION_AS_SPACES).split()


class _KnownPieces(dict[bytes, bytes]):
    """This cache gives the words of a piece, each as the bytes of a `_WORD`."""

    def __missing__(self, piece: bytes) -> bytes:
        words = b"".join(map(_encoded, words_in(piece.decode())))
        if len(self) >= _MOST_KNOWN_PIECES:
            self.clear()
        if len(piece) <= _LONGEST_KNOWN_PIECE:
            self[piece] = words
        return words


def _encoded(word: str) -> bytes:
    term = next(map(number_of, terms_of([word])), NO_TERM)
    kinds = FIRST_PERSON * (word in english.FIRST_PERSON) + TIME_WORD * (word in english.TIME_WORDS)
    kinds += DIGITS * word.isdigit()
    return term.to_bytes(4, "little") + kinds.to_bytes(4, "little") if term or kinds else b""


_known_pieces = _KnownPieces()
