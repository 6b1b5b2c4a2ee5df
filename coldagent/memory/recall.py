"""Bringing back the older turns that bear on a new message."""

import logging
from collections.abc import Sequence

import numpy as np
from langchain_core.embeddings import Embeddings

from coldagent.config import dotted
from coldagent.config.sections import RecallKeys
from coldagent.errors import ConfigError
from coldagent.flow import Flow, either, threaded
from coldagent.memory.log import IndexSlot
from coldagent.memory.search import Scores, SearchIndex, key_of, words_of
from coldagent.memory.turns import Turn
from coldagent.memory.words import SEARCHED_CHARACTERS

_NEIGHBOUR_WEIGHT = 0.3
logger = logging.getLogger("coldagent")


class Recall:
    def __init__(self, keys: RecallKeys) -> None:
        self.embeddings = dotted.instance(keys.embeddings, "chat_memory.recall.embeddings")
        if self.embeddings is not None and not hasattr(self.embeddings, "aembed_query"):
            raise ConfigError("chat_memory.recall.embeddings: expected LangChain Embeddings.")

    def rank(self, slot: IndexSlot, turns: Sequence[Turn], query: str) -> Flow[list[int]]:
        """The indices of the turns that match at all, best first."""
        index = slot.index = slot.index or SearchIndex()
        scores = _scaled((yield from threaded(index.scores, turns, query)))
        if self.embeddings and query.strip():
            try:
                scores += _scaled((yield from _similarities(self.embeddings, index, turns, query)))
            except Exception as error:
                logger.warning(
                    "Recall used words alone: embedding raised %s.", type(error).__name__
                )
        slot.size = index.size(turns)
        # A subject is named once and then talked about, so a match vouches for its neighbours.
        padded = np.pad(scores, 1)
        scores += _NEIGHBOUR_WEIGHT * (padded[:-2] + padded[2:])
        newest_first = np.argsort(scores, kind="stable")[::-1]
        return newest_first[scores[newest_first] > 0].tolist()  # type: ignore[no-any-return]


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
