"""What messages mean, as the vectors of an embedding model."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings

from coldagent.messages.content import well_formed
from coldagent.recall.index import Floats, Ids, grown
from coldagent.runtime import missing, require

_BYTES_PER_KEY = 100


class Vectors:
    """This table holds a vector for each distinct text; row 0 stands for a text without one."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        """Each vector's row, by the hash of its text."""
        self._matrix = np.zeros((1, 0), np.float32)
        self._end = 1

    @property
    def size(self) -> int:
        return self._matrix.nbytes + _BYTES_PER_KEY * len(self._rows)

    def fits(self, width: int) -> bool:
        """Whether a vector of this length can be compared with those in the table."""
        return not self._rows or self._matrix.shape[1] == width

    def encoded(self, text: str) -> str:
        """The text's vector in base64, at one byte for each dimension. Empty if it has none."""
        if not (row := self.row_of(hash(text))):
            return ""
        vector = self._matrix[row]
        scaled = np.rint(vector * 127 / (np.abs(vector).max(initial=0) or 1))
        return b64encode(scaled.astype(np.int8).tobytes()).decode()

    def add_encoded(self, text: str, values: str) -> bool:
        """Add what `encoded` gave, unless it is damaged or has another length than the rest."""
        try:
            vector = np.frombuffer(b64decode(values), np.int8)
        except (TypeError, ValueError):
            return False
        if not self.fits(len(vector)):
            return False
        self.add([text], vector[None].astype(np.float32))
        return True

    def row_of(self, text_hash: int) -> int:
        return self._rows.get(text_hash, 0)

    def add(self, texts: Sequence[str], vectors: Sequence[Sequence[float]] | Floats) -> None:
        self._add(list(map(hash, texts)), _unit(vectors))

    def erase(self, text_hashes: Iterable[int]) -> None:
        for text_hash in text_hashes:
            self._matrix[self._rows.pop(text_hash, 0)] = 0

    def only(self, text_hashes: Iterable[int]) -> "Vectors":
        kept, known = Vectors(), list(filter(self.row_of, text_hashes))
        kept._add(known, self._matrix[list(map(self.row_of, known))])
        return kept

    def _add(self, text_hashes: Sequence[int], units: Floats) -> None:
        if not self._rows:
            self._matrix, self._end = np.zeros((1, units.shape[1]), np.float32), 1
        self._matrix = grown(self._matrix, self._end + len(text_hashes))
        for text_hash, unit in zip(text_hashes, units, strict=True):
            if text_hash not in self._rows:
                self._rows[text_hash] = self._end
                self._end += 1
            self._matrix[self._rows[text_hash]] = unit

    def similarity(self, query: Sequence[float], rows: Ids) -> Floats | None:
        """Each row's similarity to the query, in standard deviations, as models' scales differ."""
        if not rows.any():
            return None
        cosines = (self._matrix[: self._end] @ _unit(query))[rows]
        known = cosines[rows > 0]
        similarity: Floats = (cosines - known.mean()) / (known.std() + 1e-3) * (rows > 0)
        return similarity


def _unit(vectors: Any) -> Floats:
    array = np.nan_to_num(np.array(vectors, np.float32), posinf=0, neginf=0)
    unit: Floats = array / np.maximum(np.linalg.norm(array, axis=-1, keepdims=True), 1e-9)
    return unit


class WordLlama(Embeddings):
    """This model embeds a text as the sum of its tokens' WordLlama vectors.

    It reads the package's files itself, because the package's loader would use the network.
    """

    def __init__(self) -> None:
        load_file = require("safetensors.numpy", "semantic").load_file
        tokenizers = require("tokenizers", "semantic")
        if not (package := find_spec("wordllama")):  # importing it would configure logging
            raise missing("wordllama", "semantic")
        files = Path(package.origin or "").parent
        self._table = load_file(f"{files}/weights/l2_supercat_256.safetensors")["embedding.weight"]
        self._table = self._table.astype(np.float32)
        self._tokenizer = tokenizers.Tokenizer.from_file(
            f"{files}/tokenizers/l2_supercat_tokenizer_config.json"
        )

    def embed_documents(self, texts: list[str]) -> Any:
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text: str) -> Any:
        ids = self._tokenizer.encode(well_formed(text), add_special_tokens=False).ids
        return self._table[ids].sum(axis=0)


bundled_model = cache(WordLlama)
