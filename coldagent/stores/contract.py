"""What every store does: it keeps a log of opaque records and one note for each conversation,
and a profile for each user. The layers above decide what to keep and what to send.

A note is the record that holds a conversation's header. A mark is a record's first bytes, which
identify it. A marker is a random token that `clear` or `forget` leaves, so that a turn that was
running at the time can tell that it must not be stored.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from coldagent.errors import StoreError
from coldagent.flow import Emitting, Flow

EVERYTHING = 2**31 - 1
MARKER_SECONDS = 3600
MARK_BYTES = 32
TIMEOUT_SECONDS = 5
RETRY_SECONDS = 30
"""How long an operation is tried again while the store answers but cannot finish it."""
# Escaping turns "!" into "%21", so no user can be given either name.
ANONYMOUS, SHARED = "!anonymous", "!shared"


def escape(name: str | None) -> str:
    return quote(name, safe="@+", errors="surrogatepass") if name else ""


def unescape(name: str) -> str | None:
    return unquote(name, errors="surrogatepass") or None


class Address(NamedTuple):
    """An address names a conversation, in parts escaped to hold no `:`, `{` or `}`."""

    agent: str
    user: str
    conversation: str = ""
    member: str = ""
    """Which user is calling, when users share the conversation."""

    def key(self, kind: str, name: str = "") -> str:
        """The braces are a Redis Cluster hash tag: all of a user's keys are in one slot."""
        return f"{{{self.agent}:{self.user}}}:{kind}:{name}"

    @property
    def chat(self) -> str:
        return self.key("chat", self.conversation)

    @property
    def note(self) -> str:
        return self.key("summary", self.conversation)

    @property
    def profile(self) -> str:
        return self.key("profile", self.member)

    @property
    def directory(self) -> str:
        return self.key("index")

    @property
    def forgotten(self) -> str:
        return self.key("forgotten", self.member)

    @property
    def cleared(self) -> str:
        return self.key("cleared", hashlib.sha256(self.conversation.encode()).hexdigest()[:32])

    @property
    def markers(self) -> list[str]:
        """The keys of the erasure markers that apply to this conversation."""
        keys = [self.cleared, self.forgotten]
        if self.member:
            keys.append(self.key("forgotten"))
        return keys

    @classmethod
    def of_key(cls, key: str) -> Self:
        """The address of the user who owns this key."""
        owner, _, rest = key.removeprefix("{").partition("}:")
        agent, _, user = owner.partition(":")
        kind, _, name = rest.partition(":")
        return cls(agent, user, member=name if kind == "profile" else "")

    def at(self, conversation: str) -> Self:
        return self._replace(conversation=conversation)


def mark_of(record: bytes) -> bytes:
    """A record's first bytes, which identify it even when it is encrypted."""
    return record[:MARK_BYTES]


def opens_turn(record: bytes) -> bool:
    # "human" is how a turn begins in a list that LangChain's own class wrote.
    return b'"turn"' in record[:18] or b'"human"' in record[:18]


class Cursor(NamedTuple):
    """A cursor identifies a conversation's state at one moment.

    Positions count records from the first ever written.
    """

    end: int
    newest: bytes
    """The mark of the record before `end`, which differs if the log was cut since."""
    note: bytes
    markers: tuple[bytes, ...]

    @property
    def stamp(self) -> bytes:
        """Differs after any change to the conversation, and is empty if it has no record."""
        return self.newest + self.note if self.newest else b""

    @property
    def is_unique(self) -> bool:
        """Whether the newest mark has an id. LangChain's own class writes records without."""
        return self.newest.startswith(b'{"v":')

    def was_erased_since(self, earlier: "Cursor") -> bool:
        pairs = zip(self.markers, earlier.markers, strict=True)
        return any(now and now != then for now, then in pairs)  # an expired marker is no erasure


class Page(NamedTuple):
    """A page is the result of one read: consecutive records, the note, profile and markers."""

    first: int
    """The position of the oldest record that the store still has."""
    start: int
    anchor: bytes
    """The mark of the record before `start`, if the store has it."""
    records: list[bytes]
    note: bytes
    profile: bytes
    markers: tuple[bytes, ...]

    @property
    def cursor(self) -> Cursor:
        newest = mark_of(self.records[-1]) if self.records else self.anchor
        return Cursor(self.start + len(self.records), newest, mark_of(self.note), self.markers)


def span(
    first: int, end: int, limit: int, since: int, before: int, record_at: Callable[[int], bytes]
) -> tuple[int, int, bytes, list[bytes]]:
    """The first four fields of the page that `Store.read` gives."""
    end = max(first, min(end, before))
    start = max(first, min(since, end), end - limit)
    anchor = mark_of(record_at(start - 1)) if start > first else b""
    return first, start, anchor, [record_at(position) for position in range(start, end)]


class Write(NamedTuple):
    """A write is one atomic change to a conversation.

    The store rejects it if anything but appends has happened since `seen`.
    """

    seen: Cursor
    records: Sequence[bytes]
    note: bytes | None = None
    """None leaves the note. A conversation with an empty note and no record is removed."""
    keep_from: int = 0
    """Remove the records before the first turn that starts at or after this position."""
    at: int | None = None
    """Put the records here, in place of all later ones. An append since `seen` rejects it."""
    ttl: float | None = None
    """None leaves the expiry; infinity removes it."""
    own: bytes = b""
    """The mark by which to tell that this write was already applied."""
    edits: Mapping[int, bytes] = {}
    """Records to put in place of those at these positions. They must come with a new note."""
    erases: bool = False
    """It removes text on purpose, so the store also takes slow steps to leave no copy of it."""

    @property
    def since(self) -> int:
        """From where to read the page that `is_in` and `fits` need."""
        return self.seen.end if self.at is None else self.at

    def is_in(self, page: Page) -> bool:
        """Whether this write has already been applied."""
        return self.own in map(mark_of, page.records)

    def fits(self, page: Page) -> bool:
        """Whether the conversation has changed only in ways that this write allows."""
        if self.at is None:  # an append may follow other writers' appends
            page = page._replace(records=[])
        return self.seen == page.cursor

    def first_kept(self, first: int, end: int, record_at: Callable[[int], bytes]) -> int:
        """The position of the oldest record that is left after trimming."""
        candidates = range(self.keep_from, end) if self.keep_from > first else ()
        return next((at for at in candidates if opens_turn(record_at(at))), first)


class Store(ABC):
    """A store keeps conversations and profiles.

    Each operation is atomic and safe to repeat, and fails only with a `StoreError`.
    """

    label: str
    """Names the store in errors and displays, without its password."""
    is_redis = False
    can_trim = True

    @abstractmethod
    def read(
        self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING
    ) -> Flow[Page]:
        """The newest `limit` records from the position `since`, and before `before`."""

    @abstractmethod
    def write(self, address: Address, write: Write) -> Flow[bool]:
        """Apply a write, or return False to reject it.

        A write with `own` set makes this the user's latest conversation.
        """

    @abstractmethod
    def conversations(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        """The user's conversations, most recently written first."""

    @abstractmethod
    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        """Replace the user's profile, if it is still `seen`. An empty one is none."""

    @abstractmethod
    def clear(self, address: Address) -> Flow[None]:
        """Remove one conversation, and set its marker."""

    @abstractmethod
    def forget(self, address: Address) -> Flow[None]:
        """Set the user's marker; remove their profile and, unless shared, their conversations."""

    def stamps(self, address: Address, conversations: Sequence[str]) -> Flow[list[bytes]]:
        """The `Cursor.stamp` of each of these conversations of the user."""
        stamps = []
        for name in conversations:
            stamps.append((yield from self.read(address.at(name), 0)).cursor.stamp)
        return stamps

    def users(self, agent: str) -> Emitting[Address, None]:
        """Emit, a batch at a time and perhaps repeatedly, each user and member that has data."""
        raise StoreError(
            f"{self.label} cannot list its users. Take their ids from your own records."
        )

    def disconnect(self) -> None:  # noqa: B027
        """Close idle connections. The next operation reopens them."""
