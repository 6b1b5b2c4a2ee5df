"""An index of some conversations, with the state of the store that each part of it reflects."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from coldagent.conversation.log import Snapshot
from coldagent.prompt.framing import StoredMessage, messages_in
from coldagent.recall.index import NOBODY, Floats, Ids, Index
from coldagent.recall.signals import Question, Signals, signals_of
from coldagent.recall.vectors import Vectors
from coldagent.runtime import Guard

T = TypeVar("T")
Order = Callable[[Index, Signals], Ids]

_SPARE_MESSAGES = 100


class _Turn(NamedTuple):
    start: int
    version: str
    ids: range


@dataclass
class IndexedConversation:
    """One conversation. A change replaces it, so it can be read without the lock."""

    turns: list[_Turn]
    stamp: bytes | None
    """None if the store's stamp cannot vouch for it."""
    revision: int
    checked: int
    """A tick from before the store last showed it to be so."""

    def is_reached_by(self, snapshot: Snapshot) -> bool:
        """Whether what came before the tail is here."""
        if snapshot.start == snapshot.first:
            return True
        if not (snapshot.turns and self.stamp and self.revision == snapshot.header.revision):
            return False
        at = self.index_at(snapshot.start)
        return [turn[:2] for turn in self.turns[at : at + 1]] == [
            (snapshot.start, snapshot.turns[0].version)
        ]

    def index_at(self, position: int) -> int:
        return bisect_left(self.turns, position, key=attrgetter("start"))


NOTHING = IndexedConversation([], None, 0, -1)


class SyncedIndex:
    """Its methods may take long, and are called through `locked`, off the event loop."""

    def __init__(self) -> None:
        self._guard = Guard()
        self._reset(Vectors())

    def _reset(self, vectors: Vectors) -> None:
        self.held: dict[str | None, IndexedConversation] = {}
        self.is_complete = False
        """Whether it has seen every conversation that is older than the newest one it holds."""
        self.index, self.vectors, self._embedded = Index(), vectors, 1

    @property
    def size(self) -> int:
        return self.index.size + self.vectors.size

    def locked(self, method: Callable[..., T], *args: Any) -> T:
        return self._guard.run(method, *args)

    def update(self, name: str | None, snapshot: Snapshot | None, tick: int) -> None:
        """Make a conversation what a read that began at `tick` found. None is an empty one."""
        old = self.held.get(name, NOTHING)
        if tick < old.checked:
            return
        try:
            if snapshot and snapshot.turns:
                self.held[name] = self._advanced(name, old, snapshot, tick)
            else:
                self.index.remove(id_ for turn in old.turns for id_ in turn.ids)
                self.held.pop(name, None)
            if len(self.index.said) > 2 * self.index.count + _SPARE_MESSAGES:
                self._compact()
        except BaseException:  # such as an interrupt, which leaves it half changed
            self._reset(self.vectors)
            raise

    def unembedded(self) -> list[str]:
        """Point each message at its vector, and give the texts that have none yet."""
        index, missing = self.index, {}
        for id_ in range(self._embedded, len(index.said)):
            if said := index.said[id_]:
                index.rows["vector"][id_] = row = self.vectors.row_of(said.text)
                if not row:
                    missing[said.text] = id_
            if not missing:
                self._embedded = id_ + 1
        return list(missing)

    def learn(self, texts: Sequence[str], vectors: Sequence[Sequence[float]]) -> None:
        self.vectors.add(texts, vectors)

    def signals(self, question: Question, meaning: Sequence[float] | None) -> Signals:
        index = self.index
        likeness: Floats | None = None
        if meaning is not None:
            self.unembedded()
            rows = index.rows["vector"][: len(index.said)] * index.live
            likeness = self.vectors.likeness(meaning, rows)
        return signals_of(index, question, likeness)

    def search(
        self, question: Question, meaning: Sequence[float] | None, order: Order, since: int
    ) -> tuple[list[StoredMessage], dict[str | None, IndexedConversation]]:
        """What is found, and those of its conversations that were last checked before `since`."""
        if not self.index.count:
            return [], {}
        ids = order(self.index, self.signals(question, meaning)).tolist()
        found = list(filter(None, map(self.index.said.__getitem__, ids)))
        names = {said.conversation for said in found}
        return found, {name: held for name in names if (held := self.held[name]).checked < since}

    def _advanced(
        self, name: str | None, old: IndexedConversation, snapshot: Snapshot, tick: int
    ) -> IndexedConversation:
        is_whole = old.is_reached_by(snapshot)
        first = old.index_at(snapshot.first if is_whole else snapshot.start)
        end, same = old.index_at(snapshot.start), 0
        for known, turn in zip(old.turns[end:], snapshot.turns, strict=False):
            if known[:2] != (turn.start, turn.version):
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
        self, turns: list[_Turn], new: list[tuple[int, str, list[StoredMessage]]]
    ) -> list[_Turn]:
        before = next((turn.ids[-1] for turn in reversed(turns) if turn.ids), NOBODY)
        at = self.index.add([each for *_, said in new for each in said], before).start
        for start, version, said in new:
            turns.append(_Turn(start, version, range(at, at := at + len(said))))
        return turns

    def _compact(self) -> None:
        said, held = self.index.said, dict(self.held)
        self.index, self._embedded = Index(), 1
        self.vectors = self.vectors.only(each.text for each in said if each)
        for name, old in held.items():
            turns = [
                (start, version, list(filter(None, said[ids.start : ids.stop])))
                for start, version, ids in old.turns
            ]
            self.held[name] = IndexedConversation(
                self._extended([], turns), old.stamp, old.revision, old.checked
            )
