"""An index of some conversations, with the state of the store that each part of it reflects."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import StoredTurn, StoredVector, text_key
from coldagent.prompt.framing import StoredMessage, messages_in
from coldagent.recall.index import NO_MESSAGE, Floats, Ids, Index
from coldagent.recall.shared_work import SharedWork
from coldagent.recall.signals import Question, Signals, signals_of
from coldagent.recall.vectors import Vectors
from coldagent.runtime import Guard

T = TypeVar("T")
Order = Callable[[Index, Signals], Ids]

_SPARE_MESSAGES = 100
_BYTES_WHEN_EMPTY, _BYTES_PER_CONVERSATION, _BYTES_PER_TURN = 3000, 500, 270


class _IndexedTurn(NamedTuple):
    """An indexed turn links one version of a stored turn to the ids of its messages."""

    start: int
    version: str
    is_private: bool
    ids: range


_NewTurn = tuple[int, str, bool, list[StoredMessage]]
"""The fields of an indexed turn, with the messages in place of their ids."""


@dataclass
class IndexedConversation:
    """An indexed conversation records which state of a stored conversation the index holds.

    A change of content replaces the object, so it can be read without the lock.
    """

    turns: list[_IndexedTurn]
    stamp: bytes | None
    """The store's stamp for this state, or None if an equal stamp would not prove it current."""
    revision: int
    checked: int
    """When this copy was last checked against the store: a counter's value as the check began."""

    def is_reached_by(self, snapshot: Snapshot) -> bool:
        """Whether this copy holds every turn before the snapshot, so the two leave no gap."""
        if snapshot.start == snapshot.first:
            return True
        if not (snapshot.turns and self.stamp and self.revision == snapshot.header.revision):
            return False
        at = self.index_at(snapshot.start)
        if at == len(self.turns):
            return False
        turn = self.turns[at]
        return turn.start == snapshot.start and turn.version == snapshot.turns[0].version

    def index_at(self, position: int) -> int:
        return bisect_left(self.turns, position, key=attrgetter("start"))


NOT_INDEXED = IndexedConversation([], None, 0, -1)


class SyncedIndex:
    """A synced index keeps an index of some conversations in step with the store.

    Its methods may take long, so they are called through `locked`, off the event loop.
    """

    def __init__(self, stored_model: str = "") -> None:
        self.stored_model = stored_model
        """The identity of the embedding model, if its vectors are kept in the store."""
        self.first_search = SharedWork()
        """It reads and embeds everything, so searches that begin meanwhile wait for it."""
        self._guard = Guard()
        self._reset(Vectors())

    def _reset(self, vectors: Vectors) -> None:
        self.conversations: dict[str | None, IndexedConversation] = {}
        self.is_complete = False
        """Whether it has seen every conversation that is older than the newest one it holds."""
        self.index = Index()
        self.vectors = vectors
        self._first_unembedded = 1
        self._private: dict[str | None, set[int]] = {}
        """The ids of the private messages in each conversation."""
        self._unstored: dict[str | None, set[int]] = {}
        """The positions of the records in each conversation that lack their vector."""

    @property
    def size(self) -> int:
        turns = _BYTES_PER_TURN * self.index.count // 2
        conversations = _BYTES_PER_CONVERSATION * len(self.conversations)
        return _BYTES_WHEN_EMPTY + conversations + turns + self.index.size + self.vectors.size

    def locked(self, method: Callable[..., T], *args: Any) -> T:
        return self._guard.run(method, *args)

    def update(self, name: str | None, snapshot: Snapshot | None, tick: int) -> None:
        """Replace a conversation by what a read begun at `tick` found. None means it is empty."""
        old = self.conversations.get(name, NOT_INDEXED)
        if tick < old.checked:
            return
        with self._reset_on_failure():
            if snapshot and snapshot.turns:
                self.conversations[name] = self._advanced(name, old, snapshot, tick)
            else:
                ids = _ids_of(old.turns)
                self.index.remove(ids)
                self._erase(ids)
                self.conversations.pop(name, None)
                self._private.pop(name, None)
                self._unstored.pop(name, None)

    def drop_conversation(self, name: str | None) -> None:
        """Erase a conversation that this process has cleared, without waiting for a search."""
        self.update(name, None, self.conversations.get(name, NOT_INDEXED).checked)
        self.is_complete = False  # it may have been written again already

    def unembedded(self) -> list[str]:
        """Point each message at its vector, and give the texts that have none yet."""
        index = self.index
        ids = index.live_from(self._first_unembedded)
        rows = list(map(self.vectors.row_of, index.rows["text_hash"][ids].tolist()))
        index.rows["vector"][ids] = rows
        missing = [id_ for id_, row in zip(ids, rows, strict=True) if not row]
        self._first_unembedded = missing[0] if missing else index.end
        return list(dict.fromkeys(message.text for message in index.messages.get(missing)))

    def add_vectors(self, texts: Sequence[str], vectors: Sequence[Sequence[float]]) -> None:
        self.vectors.add(texts, vectors)

    def expect_width(self, width: int) -> None:
        """Drop vectors of another length. The model has changed, though its identity has not."""
        if not self.vectors.fits(width):
            self.vectors, self._first_unembedded = Vectors(), 1
            self._mark_unstored(self.index.messages.get(self.index.live_from(1)))

    def unstored(self) -> list[tuple[str | None, list[int]]]:
        """The positions of the records that lack their vector, unless some are yet to be made."""
        if self.unembedded():  # another search has added messages, and will store them all
            return []
        return [
            (name, sorted(positions)) for name, positions in self._unstored.items() if positions
        ]

    def to_store(self, text: str) -> StoredVector | None:
        values = self.vectors.encoded(text)
        return StoredVector(text_key(text), self.stored_model, values) if values else None

    def mark_stored(self, name: str | None, positions: Iterable[int]) -> None:
        self._unstored.get(name, set()).difference_update(positions)

    def _mark_unstored(self, messages: Iterable[StoredMessage]) -> None:
        if self.stored_model:
            for message in messages:
                self._unstored.setdefault(message.conversation, set()).add(message.position)

    def _load_vectors(self, turn: StoredTurn, messages: list[StoredMessage]) -> None:
        for message in messages:
            vector = turn.vectors.get(text_key(message.text))
            is_ours = vector and vector.model == self.stored_model
            if not (vector and is_ours and self.vectors.add_encoded(message.text, vector.values)):
                self._mark_unstored([message])

    def signals(self, question: Question, query_vector: Sequence[float] | None) -> Signals:
        index = self.index
        similarity: Floats | None = None
        if query_vector is not None:
            self.unembedded()
            rows = index.rows["vector"][: index.end] * index.live
            similarity = self.vectors.similarity(query_vector, rows)
        return signals_of(index, question, similarity)

    def search(
        self,
        question: Question,
        query_vector: Sequence[float] | None,
        order: Order,
        since: int,
        private_in: Collection[str | None],
    ) -> tuple[list[StoredMessage], dict[str | None, IndexedConversation]]:
        """What is found, and those of its conversations that were last checked before `since`.

        Private turns are found only in the conversations that `private_in` names.
        """
        if self.index.end > 2 * self.index.count + _SPARE_MESSAGES:
            with self._reset_on_failure():
                self._compact()
        if not self.index.count:
            return [], {}
        hidden = [
            id_ for name, ids in self._private.items() if name not in private_in for id_ in ids
        ]
        ids = order(self.index, _without(hidden, self.signals(question, query_vector))).tolist()
        found = self.index.messages.get(ids)
        names = {message.conversation for message in found}
        indexed = self.conversations
        return found, {name: indexed[name] for name in names if indexed[name].checked < since}

    @contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # such as an interrupt, which leaves it half changed
            self._reset(self.vectors)
            raise

    def _advanced(
        self, name: str | None, old: IndexedConversation, snapshot: Snapshot, tick: int
    ) -> IndexedConversation:
        is_whole = old.is_reached_by(snapshot)
        first = old.index_at(snapshot.first if is_whole else snapshot.start)
        end, same = old.index_at(snapshot.start), 0
        for known, turn in zip(old.turns[end:], snapshot.turns, strict=False):
            if known[:3] != (turn.start, turn.version, turn.is_private):
                break
            same += 1
        kept = old.turns[first : end + same]
        gone = old.turns[:first] + old.turns[end + same :]
        new = [
            (turn.start, turn.version, turn.is_private, messages_in(turn, name))
            for turn in snapshot.turns[same:]
        ]
        if self.stored_model:
            for turn, (*_, messages) in zip(snapshot.turns[same:], new, strict=True):
                self._load_vectors(turn, messages)
        gone_ids = _ids_of(gone)
        self.index.remove(gone_ids)
        self._private.get(name, set()).difference_update(gone_ids)
        turns = self._extended(name, kept, new)
        # Trimming happens on every turn, so what it removes waits for the usual compaction.
        is_edited = old.revision != snapshot.header.revision
        self._erase(gone_ids if is_edited else _ids_of(gone[first:]))
        stamp = snapshot.cursor.stamp if is_whole and snapshot.cursor.is_unique else None
        return IndexedConversation(turns, stamp, snapshot.header.revision, tick)

    def _erase(self, ids: list[int]) -> None:
        """Drop the text, terms and vectors of removed messages. A live twin keeps its vector."""
        if not ids:
            return
        self.index.erase(ids)
        hashes = self.index.rows["text_hash"][: self.index.end]
        erased = hashes[ids]
        self.vectors.erase(erased[~np.isin(erased, hashes[self.index.live])].tolist())

    def _extended(
        self, name: str | None, turns: list[_IndexedTurn], new: list[_NewTurn]
    ) -> list[_IndexedTurn]:
        # A private turn is no neighbour of the others, so that it cannot get them recalled.
        for is_private, group in groupby(new, key=itemgetter(2)):
            run = list(group)
            alike = (turn for turn in reversed(turns) if turn.is_private == is_private)
            before = next((turn.ids[-1] for turn in alike if turn.ids), NO_MESSAGE)
            ids = self.index.add([each for *_, messages in run for each in messages], before)
            if is_private:
                self._private.setdefault(name, set()).update(ids)
            at = ids.start
            for start, version, _, messages in run:
                turns.append(
                    _IndexedTurn(start, version, is_private, range(at, at + len(messages)))
                )
                at += len(messages)
        return turns

    def _compact(self) -> None:
        """Rebuild the index without the rows of removed messages."""
        before, conversations = self.index, dict(self.conversations)
        self.index, self._first_unembedded, self._private = Index(), 1, {}
        self.vectors = self.vectors.only(before.rows["text_hash"][before.live_from(1)].tolist())
        for name, old in conversations.items():
            messages = iter(before.messages.get(_ids_of(old.turns)))
            turns = [
                (start, version, is_private, list(islice(messages, len(ids))))
                for start, version, is_private, ids in old.turns
            ]
            self.conversations[name] = IndexedConversation(
                self._extended(name, [], turns), old.stamp, old.revision, old.checked
            )


def _ids_of(turns: list[_IndexedTurn]) -> list[int]:
    return [id_ for turn in turns for id_ in turn.ids]


def _without(hidden: list[int], signals: Signals) -> Signals:
    if not hidden:
        return signals
    kept = ~np.isin(signals.ids, hidden)
    values = {name: each[kept] for name, each in signals.values.items()}
    return signals._replace(ids=signals.ids[kept], matches=signals.matches[kept], values=values)
