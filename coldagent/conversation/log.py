"""One conversation in its store, read through the process's one cache."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from coldagent.conversation import paused
from coldagent.conversation.cache import Cache
from coldagent.conversation.header import ConversationHeader
from coldagent.conversation.profile import UserProfile
from coldagent.conversation.records import decode_turns, encode_turn, id_of
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import StoredTurn, extended, position_in
from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.stores.codec import Codec, new_id, unreadable
from coldagent.stores.contract import (
    EVERYTHING,
    RETRY_SECONDS,
    Address,
    Cursor,
    Page,
    Store,
    Write,
    opens_turn,
)

CACHE_BYTES, INDEX_BYTES = 200_000_000, 1_000_000_000
_DECODED_ON_THE_LOOP = 256
_BYTES_PER_MESSAGE_OBJECT = 1500
_RESEALED_AT_ONCE = 500
_GUESSES, _NEAR, _LARGEST_PAGE = 2, 16, 4096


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
        """As it was before that turn."""
        header = self.header.before(self.turns[index].start)
        return self._replace(turns=self.turns[:index], header=header)

    @property
    def retention(self) -> Retention:
        """What was stored without one keeps its present length and expiry."""
        return self.header.retention or Retention(messages=self.length)


class _Cached(NamedTuple):
    snapshot: Snapshot
    key_fingerprint: bytes
    stored_bytes: int


_cache = Cache[_Cached](CACHE_BYTES)
indexes = Cache[Any](INDEX_BYTES)
"""Recall's. They have room of their own, since rebuilding one may cost calls to a provider."""


class Log:
    def __init__(self, store: Store, codec: Codec, address: Address) -> None:
        self.store, self.address, self._codec = store, address, codec
        self._place = address.chat
        self.cache_key = (id(store), address.agent, address.user), address.conversation

    def snapshot(self, limit: int, suffices: Callable[[Snapshot], bool]) -> Flow[Snapshot]:
        """Enough of the log, starting with a read of at most `limit` records that are new."""
        cached = _cache.get(*self.cache_key)
        if cached and cached.key_fingerprint != self._codec.fingerprint:
            cached = None
        since = cached.snapshot.cursor.end if cached else 0
        while True:
            page = yield from self.store.read(self.address, limit, since)
            snapshot, size = self._advanced(cached, page)
            if snapshot.start == snapshot.first or suffices(snapshot):
                break
            limit, since = limit if since else min(8 * limit, EVERYTHING), 0
        if snapshot.cursor.end - snapshot.start > 2 * limit:
            shorter = snapshot._replace(turns=snapshot.turns[len(snapshot.turns) // 2 :])
            if suffices(shorter):
                snapshot, size = shorter, _bytes(shorter.turns)
        if snapshot.cursor.is_unique:
            held = 3 * size + _BYTES_PER_MESSAGE_OBJECT * (1 + snapshot.cursor.end - snapshot.start)
            entry = _Cached(snapshot, self._codec.fingerprint, size)
            _cache.put(*self.cache_key, entry, held + len(page.note))
        else:
            _cache.drop(*self.cache_key)
        return snapshot

    def fresh(
        self, limit: int, suffices: Callable[[Snapshot], bool], before: int = EVERYTHING
    ) -> Flow[Snapshot]:
        """Past the cache: with metadata as it is now, and for the caller to keep or change."""
        while True:
            page = yield from self.store.read(self.address, limit, 0, before)
            if len(page.records) > _DECODED_ON_THE_LOOP:
                snapshot, _ = yield from threaded(self._advanced, None, page)
            else:
                snapshot, _ = self._advanced(None, page)
            if snapshot.start == snapshot.first or suffices(snapshot):
                return snapshot
            limit = min(4 * limit, EVERYTHING)

    def head(self) -> Flow[Snapshot]:
        """The note and the cursor, without any turn."""
        return self.fresh(0, lambda snapshot: True)

    def whole(self) -> Flow[Snapshot]:
        return self.fresh(EVERYTHING, lambda snapshot: True)

    def find(self, turn_id: str) -> Flow[int | None]:
        """Where a turn starts."""
        guess = hinted = position_in(turn_id)
        for _ in range(_GUESSES):
            if guess is None or hinted is None:
                break
            ids = _ids_in(
                (yield from self.store.read(self.address, 2 * _NEAR, 0, max(0, guess) + _NEAR))
            )
            if turn_id in ids:
                return ids[turn_id]
            # The log may have moved as a whole, as when it is restored.
            hints = ((position_in(id_), position) for id_, position in ids.items())
            guess = next((hinted + at - hint for hint, at in hints if hint is not None), None)
        before, limit = EVERYTHING, _NEAR
        while (page := (yield from self.store.read(self.address, limit, 0, before))).records:
            if turn_id in (ids := _ids_in(page)):
                return ids[turn_id]
            before, limit = page.start, min(4 * limit, _LARGEST_PAGE)
        return None

    def attempts(self) -> Iterator[None]:
        """For a loop that repeats while other writers get in its way. It ends in a `StoreError`."""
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
        """Newest first, a page at a time. A new note makes each write exclusive of other edits."""
        before, revision, attempts = EVERYTHING, 0, self.attempts()
        while True:
            next(attempts)
            now = yield from self.head()
            if now.header.revision != revision:  # turns have moved, perhaps past `before`
                before, revision = EVERYTHING, now.header.revision
            page = yield from self.store.read(self.address, _RESEALED_AT_ONCE, 0, before)
            if not (now.length or now.cursor.note):
                return
            edits = {
                at: self._codec.encode(
                    "turn" if opens_turn(r) else "step", id_of(r, at), body, self._place
                )
                for at, r in enumerate(page.records, page.start)
                if (body := self._codec.decode(r, self._place)).pop("old_key", True)
            }
            header = self.encoded_header(now.header._replace(retention=now.retention))
            if (
                yield from self.store.write(
                    self.address, Write(now.cursor, [], header, edits=edits, erases=True)
                )
            ):
                if page.start == page.first:
                    return
                before, attempts = page.start, self.attempts()

    def clear(self) -> Flow[None]:
        yield from self.store.clear(self.address)
        _cache.drop(*self.cache_key)
        indexes.drop(self.cache_key[0])
        paused.drop_conversation(self.address)

    def drop_cached_user(self) -> None:
        paused.drop_user(self.address)
        indexes.drop(self.cache_key[0])
        _cache.drop(self.cache_key[0])

    def was_erased_since(self, cursor: Cursor) -> Flow[bool]:
        return (yield from self.store.read(self.address, 0)).cursor.was_erased_since(cursor)

    def profile(self) -> Flow[UserProfile]:
        return self._profile((yield from self.store.read(self.address, 0)))

    def change_profile(self, change: Callable[[UserProfile], UserProfile]) -> Flow[None]:
        for _ in self.attempts():  # a failed swap means that another writer's succeeded
            page = yield from self.store.read(self.address, 0)
            profile = change(self._profile(page))
            record = (
                self._document(profile._asdict(), self.address.profile) if any(profile) else b""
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

    def encoded_header(self, header: ConversationHeader) -> bytes:
        return self._document(header.to_json(), self.address.note) if any(header) else b""

    def _advanced(self, cached: _Cached | None, page: Page) -> tuple[Snapshot, int]:
        """The cached tail after this page, and its stored size."""
        cursor, known = page.cursor, cached.snapshot if cached else None
        header = known.header if known and known.cursor.note == cursor.note else self._header(page)
        new, older, size = decode_turns(page, self._codec, self._place), list[StoredTurn](), 0
        follows = known and (page.start, page.anchor) == known.cursor[:2]
        is_valid = known and page.start > page.first and known.header.revision == header.revision
        if page.start > page.first and not (follows and is_valid):
            new = new if not new or opens_turn(page.records[0]) else new[1:]
        if cached and known and is_valid:
            oldest, newest = _index_at(page.first, known.turns), len(known.turns)
            if not follows:  # after an undo, the page may still begin with a turn that is known
                newest = _index_at(new[0].start, known.turns) if new else newest
                same = [(t.id, t.start) for t in (*known.turns[newest : newest + 1], *new[:1])]
                newest = newest if len(same) == 2 and same[0] == same[1] else oldest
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
        if not fields.keys() >= set(UserProfile._fields):
            raise unreadable()
        return UserProfile(fields["persona"], fields["preferences"])


def _ids_in(page: Page) -> dict[str, int]:
    numbered = enumerate(page.records, page.start)
    return {
        id_of(record, at): at for at, record in numbered if opens_turn(record) or at == page.first
    }


def _index_at(position: int, turns: list[StoredTurn]) -> int:
    return bisect_left(turns, position, key=attrgetter("start"))


def _bytes(turns: list[StoredTurn]) -> int:
    return sum(turn.stored_bytes for turn in turns)
