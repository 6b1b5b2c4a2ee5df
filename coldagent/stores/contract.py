"""What every store does. Stores hold opaque records; which ones to keep is decided above them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from coldagent.flow import Flow

MARK_BYTES = 32
TIMEOUT_SECONDS = 5
# Escaping turns "!" into "%21", so no user can be given either name.
ANONYMOUS, SHARED = "!anonymous", "!shared"


def escape(name: str | None) -> str:
    return quote(name, safe="@+", errors="surrogatepass") if name else ""


def unescape(name: str) -> str | None:
    return unquote(name, errors="surrogatepass") or None


class Address(NamedTuple):
    """Where a conversation lives. Every part is escaped, so none holds `:`, `{` or `}`."""

    agent: str
    user: str
    conversation: str = ""
    member: str = ""
    """Whose profile applies, when users share the conversation."""

    def key(self, kind: str, name: str = "") -> str:
        """The braces are a Redis Cluster hash tag: all of a user's keys are in one slot."""
        return f"{{{self.agent}:{self.user}}}:{kind}:{name}"

    @property
    def chat(self) -> str:
        return self.key("chat", self.conversation)

    @property
    def summary(self) -> str:
        return self.key("summary", self.conversation)

    @property
    def profile(self) -> str:
        return self.key("profile", self.member)

    @property
    def directory(self) -> str:
        return self.key("index")

    def at(self, conversation: str) -> Self:
        return self._replace(conversation=conversation)


def mark_of(record: bytes) -> bytes:
    """A record's first bytes, which identify it even when it is encrypted."""
    return record[:MARK_BYTES]


def opens_turn(record: bytes) -> bool:
    # "human" is how a turn begins in a list that LangChain's own class wrote.
    return b'"turn"' in record[:18] or b'"human"' in record[:18]


class Snapshot(NamedTuple):
    records: list[bytes]
    """The newest records, oldest first."""
    length: int
    summary: bytes | None
    profile: bytes | None


class Plan(NamedTuple):
    length: int
    """How many records are left, counting from the newest."""
    summary: bytes | None


class Append(NamedTuple):
    """One atomic write: add records, replace the summary, drop old turns and set the expiry."""

    records: list[bytes]
    seen: bytes
    """The mark of the newest record when the writer read the conversation; empty if none."""
    keep: int
    """Whole turns are dropped, oldest first, until at most this many records are left."""
    protect: int
    """If not 0: this many records stay regardless, as do any that others have added since."""
    ttl: float | None
    summary: bytes | None = None
    summary_seen: bytes | None = None

    def plan(
        self, length: int, record_at: Callable[[int], bytes], summary: bytes | None
    ) -> Plan | None:
        """What the store should hold after this write, or None if it was already applied.

        `record_at(0)` is the newest of the `length` stored records. Redis runs the same steps in
        Lua.
        """
        own, since = mark_of(self.records[-1]), None if self.seen else length
        for age in range(length):
            if (mark := mark_of(record_at(age))) == own:
                return None
            if mark == self.seen:
                since = age
                break
        everything = length + len(self.records)
        keep = self.keep
        if self.protect:
            if since is None or (self.summary and summary != self.summary_seen):
                return Plan(everything, summary)  # the writer's view is stale: drop nothing
            keep, summary = max(keep, self.protect + since), self.summary or summary
        while 0 < keep < everything:
            age = keep - 1 - len(self.records)
            if opens_turn(self.records[-keep] if age < 0 else record_at(age)):
                return Plan(keep, summary)
            keep -= 1
        return Plan(everything, summary)


class Store(ABC):
    """Each operation is atomic and safe to repeat, and fails only with a `StoreError`."""

    label: str
    """Names the store in errors and displays, without its password."""
    is_redis = False

    @abstractmethod
    def load(self, address: Address, limit: int) -> Flow[Snapshot]:
        """The newest `limit` records, with the summary and the user's profile."""

    @abstractmethod
    def append(self, address: Address, write: Append) -> Flow[None]:
        """Apply the write's plan, and make this the user's most recent conversation."""

    @abstractmethod
    def pop(self, address: Address, newest: bytes, count: int, drop_summary: bool) -> Flow[bool]:
        """Remove the newest `count` records, if `newest` is still the mark of the last one."""

    @abstractmethod
    def clear(self, address: Address) -> Flow[None]:
        """Remove one conversation and its summary."""

    @abstractmethod
    def conversations(self, address: Address) -> Flow[list[str]]:
        """The user's conversations, most recently written first."""

    @abstractmethod
    def swap_profile(self, address: Address, seen: bytes | None, new: bytes | None) -> Flow[bool]:
        """Replace or remove the user's profile, if it is still `seen`."""

    @abstractmethod
    def forget(self, address: Address) -> Flow[None]:
        """Remove everything of the user's."""

    def disconnect(self) -> None:  # noqa: B027
        """Close idle connections. The next operation reopens them."""
