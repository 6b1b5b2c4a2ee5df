"""An index of some conversations, with the state of the store that each part of it reflects."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from coldagent.conversation.log import Snapshot
from coldagent.prompt.framing import StoredMessage, messages_in
from coldagent.recall.index import NO_MESSAGE, Floats, Ids, Index
from coldagent.recall.signals import Question, Signals, signals_of
from coldagent.recall.vectors import Vectors
from coldagent.runtime import Guard

T = TypeVar("T")
Order = Callable[[Index, Signals], Ids]

_SPARE_MESSAGES = 100


class _IndexedTurn(NamedTuple):
    """An indexed turn links one version of a stored turn to the ids of its messages."""

    start: int
    version: str
    ids: range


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

    def __init__(self) -> None:
        self._guard = Guard()
        self._reset(Vectors())

    def _reset(self, vectors: Vectors) -> None:
        self.conversations: dict[str | None, IndexedConversation] = {}
        self.is_complete = False
        """Whether it has seen every conversation that is older than the newest one it holds."""
        self.index = Index()
        self.vectors = vectors
        self._first_unembedded = 1

    @property
    def size(self) -> int:
        return self.index.size + self.vectors.size

    def locked(self, method: Callable[..., T], *args: Any) -> T:
        return self._guard.run(method, *args)

    def update(self, name: str | None, snapshot: Snapshot | None, tick: int) -> None:
        """Replace a conversation by what a read begun at `tick` found. None means it is empty."""
        old = self.conversations.get(name, NOT_INDEXED)
        if tick < old.checked:
            return
        try:
            if snapshot and snapshot.turns:
                self.conversations[name] = self._advanced(name, old, snapshot, tick)
            else:
                self.index.remove(id_ for turn in old.turns for id_ in turn.ids)
                self.conversations.pop(name, None)
            if len(self.index.messages) > 2 * self.index.count + _SPARE_MESSAGES:
                self._compact()
        except BaseException:  # such as an interrupt, which leaves it half changed
            self._reset(self.vectors)
            raise

    def unembedded(self) -> list[str]:
        """Point each message at its vector, and give the texts that have none yet."""
        index, missing = self.index, {}
        for id_ in range(self._first_unembedded, len(index.messages)):
            if message := index.messages[id_]:
                index.rows["vector"][id_] = row = self.vectors.row_of(message.text)
                if not row:
                    missing[message.text] = id_
            if not missing:
                self._first_unembedded = id_ + 1
        return list(missing)

    def add_vectors(self, texts: Sequence[str], vectors: Sequence[Sequence[float]]) -> None:
        self.vectors.add(texts, vectors)

    def signals(self, question: Question, query_vector: Sequence[float] | None) -> Signals:
        index = self.index
        similarity: Floats | None = None
        if query_vector is not None:
            self.unembedded()
            rows = index.rows["vector"][: len(index.messages)] * index.live
            similarity = self.vectors.similarity(query_vector, rows)
        return signals_of(index, question, similarity)

    def search(
        self, question: Question, query_vector: Sequence[float] | None, order: Order, since: int
    ) -> tuple[list[StoredMessage], dict[str | None, IndexedConversation]]:
        """What is found, and those of its conversations that were last checked before `since`."""
        if not self.index.count:
            return [], {}
        ids = order(self.index, self.signals(question, query_vector)).tolist()
        found = list(filter(None, map(self.index.messages.__getitem__, ids)))
        names = {message.conversation for message in found}
        indexed = self.conversations
        return found, {name: indexed[name] for name in names if indexed[name].checked < since}

    def _advanced(
        self, name: str | None, old: IndexedConversation, snapshot: Snapshot, tick: int
    ) -> IndexedConversation:
        is_whole = old.is_reached_by(snapshot)
        first = old.index_at(snapshot.first if is_whole else snapshot.start)
        end, same = old.index_at(snapshot.start), 0
        for known, turn in zip(old.turns[end:], snapshot.turns, strict=False):
            if (known.start, known.version) != (turn.start, turn.version):
                break
            same += 1
        kept = old.turns[first : end + same]
        gone = old.turns[:first] + old.turns[end + same :]
        self.index.remove(id_ for turn in gone for id_ in turn.ids)
        new = [
            (turn.start, turn.version, messages_in(turn, name)) for turn in snapshot.turns[same:]
        ]
        stamp = snapshot.cursor.stamp if is_whole and snapshot.cursor.is_unique else None
        return IndexedConversation(self._extended(kept, new), stamp, snapshot.header.revision, tick)

    def _extended(
        self, turns: list[_IndexedTurn], new: list[tuple[int, str, list[StoredMessage]]]
    ) -> list[_IndexedTurn]:
        before = next((turn.ids[-1] for turn in reversed(turns) if turn.ids), NO_MESSAGE)
        at = self.index.add([each for *_, messages in new for each in messages], before).start
        for start, version, messages in new:
            turns.append(_IndexedTurn(start, version, range(at, at + len(messages))))
            at += len(messages)
        return turns

    def _compact(self) -> None:
        """Rebuild the index without the rows of removed messages."""
        messages, conversations = self.index.messages, dict(self.conversations)
        self.index, self._first_unembedded = Index(), 1
        self.vectors = self.vectors.only(each.text for each in messages if each)
        for name, old in conversations.items():
            turns = [
                (start, version, list(filter(None, messages[ids.start : ids.stop])))
                for start, version, ids in old.turns
            ]
            self.conversations[name] = IndexedConversation(
                self._extended([], turns), old.stamp, old.revision, old.checked
            )
