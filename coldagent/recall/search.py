"""A search of what the store holds now, through an index that this process keeps."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from itertools import count
from typing import cast

from langchain_core.embeddings import Embeddings

from coldagent.config import dotted
from coldagent.config.sections import RecallKeys
from coldagent.conversation.log import Log, Snapshot, indexes
from coldagent.conversation.turn import text_key
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, either, threaded
from coldagent.messages.content import well_formed
from coldagent.prompt.framing import StoredMessage
from coldagent.recall import ranking
from coldagent.recall.signals import Question
from coldagent.recall.stored_vectors import store_vectors
from coldagent.recall.synced_index import NOT_INDEXED, Order, SyncedIndex
from coldagent.recall.vectors import bundled_model
from coldagent.stores.contract import EVERYTHING, escape, unescape
from coldagent.text.words import SEARCHED_CHARACTERS

_NEWEST_CONVERSATIONS, _NEWEST_RECORDS, _EMBEDDED_AT_ONCE = 4, 16, 1000
_MODEL_ATTRIBUTES = (
    "model",
    "model_name",
    "model_id",
    "model_path",
    "deployment",
    "dimensions",
    "size",
)
_ticks = count()
logger = logging.getLogger("coldagent")


class RecallSearch:
    """A recall search finds the stored messages that are relevant to a text."""

    def __init__(self, keys: RecallKeys) -> None:
        self.spans_conversations = keys.scope == "user"
        model = dotted.instance(keys.embeddings, "chat_memory.recall.embeddings")
        if model is not None and not hasattr(model, "aembed_query"):
            raise ConfigError("chat_memory.recall.embeddings: expected LangChain Embeddings.")
        self._model: Embeddings | None = model or (bundled_model() if keys.semantic else None)
        attributes = (str(getattr(self._model, name, "")) for name in _MODEL_ATTRIBUTES)
        kind = type(self._model)
        self._model_identity = text_key(repr((kind.__module__, kind.__qualname__, *attributes)))
        self._stores_vectors = model is not None  # the bundled model's cost nothing to make again

    def recall(
        self, log: Log, past: Snapshot, text: str, room: int, today: date | None
    ) -> Flow[list[StoredMessage]]:
        """The messages that are most worth `room` tokens of the prompt, best first."""
        if (question := Question.of(text, today)).is_small_talk:
            return []
        order = partial(ranking.by_worth, question=question, room=room)
        return (
            yield from self.find(
                log, question, order, self.spans_conversations, past, is_within=True
            )
        )

    def search(self, log: Log, text: str, limit: int) -> Flow[list[StoredMessage]]:
        """The best matches in all of the user's conversations, apart from private turns."""
        return self.find(log, Question.of(text), _most_relevant(limit), everywhere=True)

    def search_from(self, log: Log, text: str, limit: int) -> Flow[list[StoredMessage]]:
        """The best matches among all that the log's conversation may recall."""
        question, order = Question.of(text), _most_relevant(limit)
        return self.find(log, question, order, self.spans_conversations, is_within=True)

    def find(
        self,
        log: Log,
        question: Question,
        order: Order,
        everywhere: bool,
        past: Snapshot | None = None,
        is_within: bool = False,
    ) -> Flow[list[StoredMessage]]:
        """With `is_within`, the log's conversation asks, so its own private turns are found."""
        user, name = log.cache_key
        private_in = [unescape(name)] if is_within else []
        key = None if everywhere else name, log.key_fingerprint, self._model_identity
        if not (synced := indexes.get(user, key)):
            stores_vectors = self._stores_vectors and log.store.can_trim
            synced = SyncedIndex(self._model_identity if stores_vectors else "")
            synced = cast("SyncedIndex", indexes.get_or_put(user, key, synced, synced.size))
        yield from synced.first_search.wait_or_take()
        if synced.stored_model:  # cached turns lack any vectors that another worker has added
            past = None
        reader = _Reader(log, synced, past)
        try:
            if everywhere:
                yield from reader.discover()
            else:
                yield from reader.check([unescape(name)])
            query_vector = yield from self._embed(synced, question.query)
            if synced.stored_model and query_vector is not None:
                yield from store_vectors(log, synced)
            synced.first_search.is_done = True
            since = next(_ticks)  # text may have been erased while all that was done
            while True:
                found, unchecked = yield from threaded(
                    synced.locked, synced.search, question, query_vector, order, since, private_in
                )
                yield from reader.check(list(unchecked))
                # Search again if any had changed, even if another search updated it first.
                if all(indexed.checked > since for indexed in unchecked.values()):
                    return list(found)
        except StoreError:  # those who wait would otherwise fail one after another
            synced.first_search.is_done = True
            raise
        finally:
            synced.first_search.give_up()
            indexes.put(user, key, synced, synced.size)

    def _embed(self, synced: SyncedIndex, query: str) -> Flow[Sequence[float] | None]:
        """Embed the messages that have no vector yet, and give the query's vector."""
        model = self._model
        if not (model and query.strip() and synced.conversations):
            return None
        try:
            query_vector: Sequence[float] = yield from either(
                model.embed_query, model.aembed_query, query
            )
            yield from threaded(synced.locked, synced.expect_width, len(query_vector))
            missing = yield from threaded(synced.locked, synced.unembedded)
            for at in range(0, len(missing), _EMBEDDED_AT_ONCE):
                texts = missing[at : at + _EMBEDDED_AT_ONCE]
                starts = [well_formed(text.strip()[:SEARCHED_CHARACTERS]) for text in texts]
                made = yield from either(model.embed_documents, model.aembed_documents, starts)
                yield from threaded(synced.locked, synced.add_vectors, texts, made)
            return query_vector
        except Exception as error:
            logger.warning("Recall used words alone: embedding raised %s.", type(error).__name__)
            return None


def _most_relevant(limit: int) -> Order:
    return lambda _, signals: ranking.by_relevance(signals, limit)


@dataclass
class _Reader:
    """A reader brings a synced index up to date with the store, for one search."""

    log: Log
    synced: SyncedIndex
    past: Snapshot | None
    changed: set[str | None] = field(default_factory=set)

    def discover(self) -> Flow[None]:
        """Check the most recently written conversations, back to one that has not changed."""
        limit = _NEWEST_CONVERSATIONS if self.synced.is_complete else EVERYTHING
        done: set[str | None] = set()
        while True:
            listed = yield from self.log.store.conversations(self.log.address, limit)
            names = [unescape(name) for name in listed]
            is_all = len(names) < limit
            wanted = names[::-1]  # oldest first, since a tie goes to the message added later
            if is_all:  # an indexed conversation that is not listed may have been deleted
                wanted += list(self.synced.conversations)
            self.synced.is_complete = False  # until the end, in case this is cancelled
            yield from self.check([name for name in dict.fromkeys(wanted) if name not in done])
            if is_all or names[-1] not in self.changed:
                self.synced.is_complete = True
                return
            limit *= 4
            done.update(wanted)

    def check(self, names: Sequence[str | None]) -> Flow[None]:
        if not names:
            return
        log, tick = self.log, next(_ticks)
        stamps = yield from log.store.stamps(log.address, [escape(name) for name in names])
        for name, stamp in zip(names, stamps, strict=True):
            indexed = self.synced.conversations.get(name, NOT_INDEXED)
            if indexed.stamp == stamp:
                indexed.checked = max(indexed.checked, tick)
                continue
            snapshot = self.past if stamp and escape(name) == log.address.conversation else None
            if stamp and not (
                snapshot and snapshot.is_all_since(stamp) and indexed.is_reached_by(snapshot)
            ):
                limit = _NEWEST_RECORDS if indexed.stamp else EVERYTHING
                snapshot = yield from log.at(escape(name)).fresh(limit, indexed.is_reached_by)
            yield from threaded(self.synced.locked, self.synced.update, name, snapshot, tick)
            self.changed.add(name)
