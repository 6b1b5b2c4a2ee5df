"""Bringing back the older turns that bear on a new message."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from langchain_core.embeddings import Embeddings

from coldagent.flow import Flow, either, threaded
from coldagent.memory.cache import ConversationCache
from coldagent.memory.search import Scores, SearchIndex, key_of, words_of
from coldagent.memory.turns import Turn
from coldagent.memory.words import SEARCHED_CHARACTERS
from coldagent.runtime import PerProcess
from coldagent.stores.contract import Address

CACHE_BYTES = 128_000_000
_NEIGHBOUR_WEIGHT = 0.3
logger = logging.getLogger("coldagent")

_indexes = PerProcess(lambda: ConversationCache[SearchIndex](CACHE_BYTES))


@dataclass(frozen=True)
class Recall:
    embeddings: Embeddings | None
    max_tokens: int

    def rank(self, address: Address, turns: Sequence[Turn], query: str) -> Flow[list[int]]:
        """The positions of the turns that match at all, best first."""
        index = _indexes.get().get(address) or SearchIndex()
        scores = _scaled((yield from threaded(index.scores, turns, query)))
        if self.embeddings and query.strip():
            try:
                scores += _scaled((yield from _similarities(self.embeddings, index, turns, query)))
            except Exception as error:
                logger.warning(
                    "Recall used words alone: embedding raised %s.", type(error).__name__
                )
        _indexes.get().put(address, index, index.size(turns))
        # A subject is named once and then talked about, so a match vouches for its neighbours.
        padded = np.pad(scores, 1)
        scores += _NEIGHBOUR_WEIGHT * (padded[:-2] + padded[2:])
        newest_first = np.argsort(scores, kind="stable")[::-1]
        return newest_first[scores[newest_first] > 0].tolist()  # type: ignore[no-any-return]

    def drop_user(self, address: Address) -> None:
        _indexes.get().drop_user(address)


def _similarities(
    embeddings: Embeddings, index: SearchIndex, turns: Sequence[Turn], query: str
) -> Flow[Scores]:
    model = type(embeddings), *(str(getattr(embeddings, n, "")) for n in _MODEL_ATTRIBUTES)
    known = dict(index.vectors.get(model, {}))
    if missing := [turn for turn in turns if key_of(turn) not in known]:
        texts = [words_of(turn)[:SEARCHED_CHARACTERS].strip() or "." for turn in missing]
        made = yield from either(embeddings.embed_documents, embeddings.aembed_documents, texts)
        known.update(zip(map(key_of, missing), map(_unit, made), strict=True))
    index.vectors = {model: {key: known[key] for key in map(key_of, turns)}}
    asked = yield from either(embeddings.embed_query, embeddings.aembed_query, query)
    similarities = np.stack([known[key_of(turn)] for turn in turns]) @ _unit(asked)
    # Everything is somewhat similar to everything; only what stands out counts.
    return np.maximum(similarities - np.median(similarities), 0)


_MODEL_ATTRIBUTES = ("model", "model_name", "model_id", "dimensions", "size")


def _unit(vector: Sequence[float]) -> Scores:
    array = np.nan_to_num(np.array(vector, np.float32), posinf=0, neginf=0)
    return array / np.float32(np.linalg.norm(array) or 1)


def _scaled(scores: Scores) -> Scores:
    return scores / np.float32(scores.max() or 1)
