"""One conversation in its store, read through the process's one cache."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from coldagent.conversation import paused
from coldagent.conversation.cache import Cache
from coldagent.conversation.header import ConversationHeader
from coldagent.conversation.profile import UserProfile
from coldagent.conversation.records import VectorOf, decode_turns, encode_turn, id_of, with_vector
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import StoredTurn, extended, position_in
from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.response import Fact
from coldagent.stores.codec import Codec, new_id, unreadable
from coldagent.stores.contract import (
    EVERYTHING,
    RETRY_SECONDS,
    SHARED,
    Address,
    Cursor,
    Page,
    Store,
    Write,
    opens_turn,
    unescape,
)

_DECODED_ON_THE_LOOP = 256
_BYTES_PER_MESSAGE_OBJECT = 1500
_RESEALED_AT_ONCE = 500
_GUESSES = 2
_RECORDS_AROUND_GUESS = 16
_LARGEST_PAGE = 4096


class Snapshot(NamedTuple):
    """A conversation's newest turns, as they were at one moment."""

    turns: list[StoredTurn]
    header: ConversationHeader
    profile: UserProfile
    cursor: Cursor
    first: int
    """The position of the oldest record in the store."""

    @property
    def start(self) -> int:
        return self.turns[0].start if self.turns else self.cursor.end

    @property
    def length(self) -> int:
        return self.cursor.end - self.first

    def is_all_since(self, stamp: bytes) -> bool:
        """Whether it ends where the conversation with this stamp does."""
        ends = bool(self.turns) and self.turns[-1].end == self.cursor.end
        return ends and self.cursor.is_unique and self.cursor.stamp == stamp

    def before(self, index: int) -> "Snapshot":
        """The snapshot as it was before the turn at that index."""
        header = self.header.before(self.turns[index].start)
        return self._replace(turns=self.turns[:index], header=header)

    @property
    def retention(self) -> Retention:
        """The recorded retention or, if there is none, one that keeps the present length."""
        return self.header.retention or Retention(messages=self.length)


class _Cached(NamedTuple):
    """A cache entry holds a snapshot, the key that decrypted it and its stored size."""

    snapshot: Snapshot
    key_fingerprint: bytes
    stored_bytes: int


_cache = Cache[_Cached](megabytes=200)
indexes = Cache[Any](megabytes=1000)
"""Recall's indexes. They have their own cache, since rebuilding one may cost provider calls."""


def bound_caches(turn_megabytes: float | None, index_megabytes: float | None) -> None:
    """Set the size of the process's two caches. None leaves one as it is."""
    _cache.megabytes = turn_megabytes or _cache.megabytes
    indexes.megabytes = index_megabytes or indexes.megabytes


class Log:
    """A log reads one conversation from its store, and encodes what is written to it."""

    def __init__(self, store: Store, codec: Codec, address: Address) -> None:
        self.store, self.address, self._codec = store, address, codec
        self._place = address.chat
        self.cache_key = (id(store), address.agent, address.user), address.conversation

    def snapshot(self, limit: int, suffices: Callable[[Snapshot], bool]) -> Flow[Snapshot]:
        """Read back until `suffices` is true, starting with at most `limit` uncached records."""
        cached = _cache.get(*self.cache_key)
        if cached and cached.key_fingerprint != self._codec.fingerprint:
            cached = None
        since = cached.snapshot.cursor.end if cached else 0
        while True:
            page = yield from self.store.read(self.address, limit, since)
            snapshot, size = self._snapshot_after(cached, page)
            if snapshot.start == snapshot.first or suffices(snapshot):
                break
            if not since:
                limit = min(8 * limit, EVERYTHING)
            since = 0
        if snapshot.cursor.end - snapshot.start > 2 * limit:
            shorter = snapshot._replace(turns=snapshot.turns[len(snapshot.turns) // 2 :])
            if suffices(shorter):
                snapshot, size = shorter, _bytes(shorter.turns)
        if snapshot.cursor.is_unique:
            in_memory = 3 * size + _BYTES_PER_MESSAGE_OBJECT * (
                1 + snapshot.cursor.end - snapshot.start
            )
            entry = _Cached(snapshot, self._codec.fingerprint, size)
            _cache.put(*self.cache_key, entry, in_memory + len(page.note))
        else:
            _cache.drop(*self.cache_key)
        return snapshot

    def fresh(
        self, limit: int, suffices: Callable[[Snapshot], bool], before: int = EVERYTHING
    ) -> Flow[Snapshot]:
        """Read without the cache, so metadata is current and the caller may change the turns."""
        while True:
            page = yield from self.store.read(self.address, limit, 0, before)
            if len(page.records) > _DECODED_ON_THE_LOOP:
                snapshot, _ = yield from threaded(self._snapshot_after, None, page)
            else:
                snapshot, _ = self._snapshot_after(None, page)
            if snapshot.start == snapshot.first or suffices(snapshot):
                return snapshot
            limit = min(4 * limit, EVERYTHING)

    def head(self) -> Flow[Snapshot]:
        """The header and the cursor, without any turn."""
        return self.fresh(0, lambda snapshot: True)

    def whole(self) -> Flow[Snapshot]:
        return self.fresh(EVERYTHING, lambda snapshot: True)

    def find(self, turn_id: str) -> Flow[int | None]:
        """Where a turn starts."""
        guess = hinted = position_in(turn_id)
        for _ in range(_GUESSES):
            if guess is None or hinted is None:
                break
            end = max(0, guess) + _RECORDS_AROUND_GUESS
            page = yield from self.store.read(self.address, 2 * _RECORDS_AROUND_GUESS, 0, end)
            ids = _ids_in(page)
            if turn_id in ids:
                return ids[turn_id]
            # The log may have moved as a whole, as when it is restored.
            hints = ((position_in(id_), position) for id_, position in ids.items())
            guess = next((hinted + at - hint for hint, at in hints if hint is not None), None)
        before, limit = EVERYTHING, _RECORDS_AROUND_GUESS
        while (page := (yield from self.store.read(self.address, limit, 0, before))).records:
            if turn_id in (ids := _ids_in(page)):
                return ids[turn_id]
            before, limit = page.start, min(4 * limit, _LARGEST_PAGE)
        return None

    def attempts(self) -> Iterator[None]:
        """Yield once for each try at a contested write. Raise `StoreError` when time is up."""
        deadline = time.monotonic() + RETRY_SECONDS
        while time.monotonic() < deadline:
            yield
        raise StoreError(f"{self.store.label} is too busy with this conversation.")

    def at(self, conversation: str) -> "Log":
        return Log(self.store, self._codec, self.address.at(conversation))

    @property
    def key_fingerprint(self) -> bytes:
        return self._codec.fingerprint

    def trusting(self, plain: bool) -> "Log":
        return Log(self.store, self._codec.trusting(plain), self.address)

    def reseal(self) -> Flow[None]:
        """Encrypt the conversation with the current key, a page at a time, newest first.

        Each write also replaces the header, so the store rejects it if another edit came first.
        """
        before = EVERYTHING
        revision = 0
        attempts = self.attempts()
        while True:
            next(attempts)
            now = yield from self.head()
            if now.header.revision != revision:  # turns have moved, perhaps past `before`
                before, revision = EVERYTHING, now.header.revision
            page = yield from self.store.read(self.address, _RESEALED_AT_ONCE, 0, before)
            if not (now.length or now.cursor.note):
                return
            edits = {}
            for at, record in enumerate(page.records, page.start):
                body = self._codec.decode(record, self._place)
                if body.pop("old_key", True):
                    edits[at] = self._codec.encode(
                        "turn" if opens_turn(record) else "step",
                        id_of(record, at),
                        body,
                        self._place,
                    )
            header = self.encoded_header(now.header._replace(retention=now.retention))
            write = Write(now.cursor, records=[], note=header, edits=edits, erases=True)
            if (yield from self.store.write(self.address, write)):
                if page.start == page.first:
                    return
                before, attempts = page.start, self.attempts()

    def clear(self) -> Flow[None]:
        members, name = {self.address.member}, unescape(self.address.conversation)
        if self.address.user == SHARED:
            with suppress(StoreError):  # a damaged conversation can still be cleared
                members.update(turn.member for turn in (yield from self.whole()).turns)
        yield from self.store.clear(self.address)
        for member in members if self.store.can_trim else ():
            yield from self.remove_facts(
                lambda f: bool(f.turn_id) and f.conversation == name, member
            )
        _cache.drop(*self.cache_key)
        paused.drop_conversation(self.address)
        for index in indexes.all_of(self.cache_key[0]):
            yield from threaded(index.locked, index.drop_conversation, name)

    def drop_cached_user(self) -> None:
        paused.drop_user(self.address)
        indexes.drop(self.cache_key[0])
        _cache.drop(self.cache_key[0])

    def was_erased_since(self, cursor: Cursor) -> Flow[bool]:
        return (yield from self.store.read(self.address, 0)).cursor.was_erased_since(cursor)

    def profile(self) -> Flow[UserProfile]:
        return self._profile((yield from self.store.read(self.address, 0)))

    def remove_facts(
        self, is_gone: Callable[[Fact], bool], member: str | None = None
    ) -> Flow[None]:
        """Remove some of the caller's facts, or of another member's in a shared conversation."""
        log = self
        if member is not None:
            log = Log(self.store, self._codec, self.address._replace(member=member))
        if any(map(is_gone, (yield from log.profile()).facts)):
            yield from log.change_profile(lambda profile: profile.without_facts(is_gone))

    def remove_facts_of(self, turns: Sequence[StoredTurn]) -> Flow[None]:
        ids = {turn.id for turn in turns}
        for member in {turn.member for turn in turns}:
            yield from self.remove_facts(lambda fact: fact.turn_id in ids, member)

    def change_profile(self, change: Callable[[UserProfile], UserProfile]) -> Flow[None]:
        for _ in self.attempts():  # a failed swap means that another writer's succeeded
            page = yield from self.store.read(self.address, 0)
            profile = change(self._profile(page))
            record = (
                self._document(profile.to_json(), self.address.profile) if any(profile) else b""
            )
            if (yield from self.store.swap_profile(self.address, page.profile, record)):
                return

    def encoded(self, turns: Sequence[StoredTurn], skip: int = 0) -> list[bytes]:
        """The turns' records, without the first `skip` of the first turn."""
        records = []
        for turn in turns:
            records += encode_turn(turn, self._codec, self._place, skip)
            skip = 0
        return records

    def with_vectors(self, records: dict[int, bytes], vector_of: VectorOf) -> dict[int, bytes]:
        """The edits that give these records, by position, the vectors that they lack."""
        return {
            at: edit
            for at, record in records.items()
            if (edit := with_vector(record, at, vector_of, self._codec, self._place))
        }

    def encoded_header(self, header: ConversationHeader) -> bytes:
        return self._document(header.to_json(), self.address.note) if any(header) else b""

    def _snapshot_after(self, cached: _Cached | None, page: Page) -> tuple[Snapshot, int]:
        """The snapshot made from this page and the cached turns, and its stored size."""
        cursor = page.cursor
        known = cached.snapshot if cached else None
        header = known.header if known and known.cursor.note == cursor.note else self._header(page)
        new = decode_turns(page, self._codec, self._place)
        older: list[StoredTurn] = []
        size = 0
        follows = known and (page.start, page.anchor) == known.cursor[:2]
        is_valid = known and page.start > page.first and known.header.revision == header.revision
        starts_within_turn = new and page.start > page.first and not opens_turn(page.records[0])
        if starts_within_turn and not (follows and is_valid):
            new = new[1:]  # the start of that turn is in neither the page nor the cache
        if cached and known and is_valid:
            oldest, newest = _index_at(page.first, known.turns), len(known.turns)
            if not follows:  # after an undo, the page may still begin with a turn that is known
                newest = _index_at(new[0].start, known.turns) if new else newest
                same = [(t.id, t.start) for t in (*known.turns[newest : newest + 1], *new[:1])]
                if len(same) != 2 or same[0] != same[1]:
                    newest = oldest
            older = known.turns[oldest:newest]
            size = cached.stored_bytes - _bytes(known.turns[:oldest] + known.turns[newest:])
        snapshot = Snapshot(extended(older, new), header, self._profile(page), cursor, page.first)
        return snapshot, size + _bytes(new)

    def _document(self, fields: dict[str, Any], place: str) -> bytes:
        return self._codec.encode("note", new_id(), fields, place)

    def _header(self, page: Page) -> ConversationHeader:
        if not page.note:
            return ConversationHeader()
        try:
            return ConversationHeader.from_json(self._codec.decode(page.note, self.address.note))
        except (KeyError, TypeError, ValueError):
            raise unreadable() from None

    def _profile(self, page: Page) -> UserProfile:
        if not page.profile:
            return UserProfile()
        fields = self._codec.decode(page.profile, self.address.profile)
        try:
            return UserProfile.from_json(fields)
        except (KeyError, TypeError, ValueError):
            raise unreadable() from None


def _ids_in(page: Page) -> dict[str, int]:
    numbered = enumerate(page.records, page.start)
    return {
        id_of(record, at): at for at, record in numbered if opens_turn(record) or at == page.first
    }


def _index_at(position: int, turns: list[StoredTurn]) -> int:
    return bisect_left(turns, position, key=attrgetter("start"))


def _bytes(turns: list[StoredTurn]) -> int:
    return sum(turn.stored_bytes for turn in turns)
