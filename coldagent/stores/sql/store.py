"""The SQL of SQLite and PostgreSQL, as operations that leave the I/O to a driver.

Each driver gives its own meaning to `:now` and `indexed(name)`, and SQLite respells what it lacks.
Positions count from 0, but in the tables from 1.
"""

import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeVar

from coldagent.flow import Emitting, Flow
from coldagent.stores.codec import new_id
from coldagent.stores.contract import (
    EVERYTHING,
    MARK_BYTES,
    MARKER_SECONDS,
    Address,
    Page,
    Store,
    Write,
    opens_turn,
    span,
)

T = TypeVar("T")


class Statement(NamedTuple):
    """A statement is SQL text with its named values."""

    text: str
    values: dict[str, Any]
    is_query: bool = False
    """Only a query is answered with rows. Others may wait to be sent with the next."""


Operation = Generator[Statement, Any, T]

INDEXED_CHARACTERS = 900
"""How much of a name `indexed` keeps in order."""
_PURGED_PER_WRITE, _ROWS_PER_INSERT, _USERS_PER_BATCH, _MARKS_AHEAD = 100, 50, 1000, 4
_NAMES_PER_QUERY = 128
_LIVE = "(expires IS NULL OR expires > :now)"
_OWNED = "indexed(owner) = indexed(:owner)"
_NAMED = f"{_OWNED} AND indexed(name) = indexed(:name)"
_PROFILE = "coldagent_profiles WHERE indexed(key) = indexed(:profile)"
_NEXT_RECENCY = f"(SELECT coalesce(max(recency), 0) + 1 FROM coldagent_chats WHERE {_OWNED})"
_CHAT = f"FROM coldagent_chats WHERE {_NAMED} AND {_LIVE}"
_STOP = "greatest(first - 1, least(last, :before))"
_MARKER = "(SELECT token FROM coldagent_markers WHERE key = :marker{})"
# The first column of each row of a page says what the row holds.
_CHAT_ROW, _RECORD_ROW, _PROFILE_ROW, _MARKER_ROW, _MARK_ROW, _EXPIRED_ROW = range(6)
# A page is read in one statement, so that all of it is from the same moment.
_PAGE = f"""
SELECT {_CHAT_ROW}, id, first - 1, last, summary {_CHAT}
UNION ALL SELECT {_RECORD_ROW}, position - 1, 0, 0, record FROM coldagent_records, (
    SELECT id, {_STOP} AS stop, first {_CHAT}) AS found
    WHERE chat = id AND position <= stop
    AND position >= greatest(first - 1, least(:since, stop), stop - :limit)
UNION ALL SELECT {_PROFILE_ROW}, 0, 0, 0, record FROM {_PROFILE}
""" + " ".join(
    f"UNION ALL SELECT {_MARKER_ROW}, {at}, 0, 0, {_MARKER.format(at)}" for at in range(3)
)
# For a write: how the records begin where it may trim, and whether anything has expired.
_PAGE_TO_WRITE = f"""{_PAGE}
UNION ALL SELECT {_MARK_ROW}, position - 1, 0, 0, substr(record, 1, {MARK_BYTES})
    FROM coldagent_records
    WHERE chat = (SELECT id {_CHAT}) AND position > :keep_from AND position <= :keep_to
UNION ALL SELECT {_EXPIRED_ROW}, 0, 0, 0, NULL
    WHERE (SELECT min(expires) FROM coldagent_chats WHERE expires IS NOT NULL) <= :now
    OR (SELECT min(expires) FROM coldagent_markers) <= :now
"""


class _Found(NamedTuple):
    """This tuple holds a page, and what a write must know about the conversation's rows."""

    page: Page
    id: int | None
    end: int
    marks: dict[int, bytes]
    has_expired_rows: bool


class SqlStore(Store):
    """This base class implements a store in SQL, which a subclass runs on its database."""

    @abstractmethod
    def run(self, start: Callable[[], Operation[T]], changes: Address | None = None) -> Flow[T]:
        """Run one query or, given `changes`, a transaction that locks that user's rows."""

    def read(
        self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING
    ) -> Flow[Page]:
        return (yield from self.run(partial(_find, _PAGE, address, limit, since, before))).page

    def write(self, address: Address, write: Write) -> Flow[bool]:
        return self.run(partial(_write, address, write), address)

    def conversations(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        query = (
            f"SELECT name FROM coldagent_chats WHERE {_OWNED} AND {_LIVE} "
            "ORDER BY recency DESC LIMIT :limit"
        )
        return self.run(partial(_column, query, owner=address.directory, limit=limit))

    def stamps(self, address: Address, conversations: Sequence[str]) -> Flow[list[bytes]]:
        found: dict[str, bytes] = {}
        for at in range(0, len(conversations), _NAMES_PER_QUERY):
            names = conversations[at : at + _NAMES_PER_QUERY]
            found |= yield from self.run(partial(_stamps, address, names))
        return [found.get(name, b"") for name in conversations]

    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        return self.run(partial(_swap_profile, address, seen, new), address)

    def clear(self, address: Address) -> Flow[None]:
        return self.run(partial(_clear, address), address)

    def forget(self, address: Address) -> Flow[None]:
        return self.run(partial(_forget, address), address)

    def users(self, agent: str) -> Emitting[Address, None]:
        start = f"{{{agent}:"[:INDEXED_CHARACTERS]
        for table, key, live in ("chats", "owner", _LIVE), ("profiles", "key", "TRUE"):
            query = (
                f"SELECT {key} FROM coldagent_{table} WHERE indexed({key}) > indexed(:after) AND "
                f"indexed({key}) < :end AND {live} ORDER BY indexed({key}) LIMIT {_USERS_PER_BATCH}"
            )
            batch, keys = partial(_column, query, end=f"{start}\x7f"), [start]
            while keys := (yield from self.run(partial(batch, after=keys[-1]))):
                for address in map(Address.of_key, dict.fromkeys(keys)):
                    if address.agent == agent:
                        yield address


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _names(address: Address) -> dict[str, Any]:
    return {"owner": address.directory, "name": address.conversation, "profile": address.profile}


def _column(query: str, **values: object) -> Operation[list[Any]]:
    return [row[0] for row in (yield Statement(query, values, is_query=True))]


def _find(
    query: str, address: Address, limit: int, since: int, before: int, **more: int
) -> Operation[_Found]:
    markers = address.markers
    values = _names(address)
    values.update(limit=limit, since=since, before=before, **more)
    values["marker2"] = ""  # the query reads three markers, and most addresses have two
    for at, key in enumerate(markers):
        values[f"marker{at}"] = _digest(key)
    id_, first, end, note = None, 0, 0, b""
    kinds = defaultdict[int, dict[int, bytes]](dict)
    for kind, number, oldest, last, data in (yield Statement(query, values, is_query=True)):
        if kind != _CHAT_ROW:
            kinds[kind][number] = data
        else:
            id_, first, end, note = number, oldest, last, data or b""
    page = Page(
        *span(first, end, limit, since, before, kinds[_RECORD_ROW].__getitem__),
        note,
        kinds[_PROFILE_ROW].get(0, b""),
        tuple(kinds[_MARKER_ROW][at] or b"" for at in range(len(markers))),
    )
    return _Found(
        page, id=id_, end=end, marks=kinds[_MARK_ROW], has_expired_rows=_EXPIRED_ROW in kinds
    )


def _stamps(address: Address, names: Sequence[str]) -> Operation[dict[str, bytes]]:
    # Padded to a power of two, so that few statements are prepared.
    values = {f"n{n}": names[n % len(names)] for n in range(1 << (len(names) - 1).bit_length())}
    rows = yield Statement(
        f"SELECT name, (SELECT substr(record, 1, {MARK_BYTES}) FROM coldagent_records WHERE chat = "
        f"id AND position = last), substr(summary, 1, {MARK_BYTES}) FROM coldagent_chats "
        f"WHERE {_OWNED} AND {_LIVE} "
        f"AND indexed(name) IN ({', '.join(f'indexed(:{key})' for key in values)})",
        {"owner": address.directory, **values},
        is_query=True,
    )
    return {name: newest + (note or b"") for name, newest, note in rows if newest}


def _write(address: Address, write: Write) -> Operation[bool]:
    keep_to = write.keep_from + _MARKS_AHEAD if write.keep_from else 0
    found = yield from _find(
        _PAGE_TO_WRITE,
        address,
        limit=EVERYTHING,
        since=write.since,
        before=EVERYTHING,
        keep_from=write.keep_from,
        keep_to=keep_to,
    )
    page = found.page
    if write.is_in(page) or not write.fits(page):
        return write.is_in(page)
    at = found.end if write.at is None else write.at
    end = at + len(write.records)
    note = page.note if write.note is None else write.note
    is_empty = end == page.first and not note
    if found.id is None or is_empty:
        yield _removal(address)  # if it was not found, it may be there, expired
    if not is_empty:
        yield from _store(address, write, found, at, note)
    if found.has_expired_rows:
        # The purge runs last and skips locked rows, so that it cannot cause a deadlock.
        for table, key in ("coldagent_chats", "id"), ("coldagent_markers", "key"):
            yield Statement(
                f"DELETE FROM {table} WHERE {key} IN (SELECT {key} FROM {table} WHERE expires <= "
                f":now ORDER BY expires LIMIT {_PURGED_PER_WRITE} FOR UPDATE SKIP LOCKED)",
                {},
            )
    return True


def _store(address: Address, write: Write, found: _Found, at: int, note: bytes) -> Operation[None]:
    first = yield from _first_kept(write, found, at)
    values = _names(address) | {
        "id": found.id,
        "note": note or None,
        "first": first,
        "at": at,
        "end": at + len(write.records),
        "ttl": None if write.ttl == inf else write.ttl,
    }
    if found.id is None:
        (values["id"],) = yield from _column(
            "INSERT INTO coldagent_chats (owner, name, recency, expires, summary, first, last) "
            f"VALUES (:owner, :name, {_NEXT_RECENCY}, :now + :ttl, :note, :first + 1, :end) "
            "RETURNING id",
            **values,
        )
    else:
        changes = "first = :first + 1, last = :end"
        if write.note is not None:
            changes += ", summary = :note"
        if write.ttl is not None:
            changes += ", expires = :now + :ttl"
        if write.own:
            changes += f", recency = {_NEXT_RECENCY}"
        yield Statement(f"UPDATE coldagent_chats SET {changes} WHERE id = :id", values)
    if at < found.end:
        yield Statement("DELETE FROM coldagent_records WHERE chat = :id AND position > :at", values)
    for done in range(0, len(write.records), _ROWS_PER_INSERT):
        some = {f"r{n}": r for n, r in enumerate(write.records[done : done + _ROWS_PER_INSERT], 1)}
        rows = ", ".join(f"(:id, :at + {n}, :{name})" for n, name in enumerate(some, 1))
        yield Statement(
            f"INSERT INTO coldagent_records VALUES {rows}",
            {"id": values["id"], "at": at + done, **some},
        )
    for position, record in write.edits.items():
        yield Statement(
            "UPDATE coldagent_records SET record = :record WHERE chat = :id AND position = :at + 1",
            {"id": values["id"], "at": position, "record": record},
        )
    if first > found.page.first:
        yield Statement(
            "DELETE FROM coldagent_records WHERE chat = :id AND position <= :first", values
        )


def _first_kept(write: Write, found: _Found, at: int) -> Operation[int]:
    marks, first = found.marks, found.page.first
    while write.keep_from > first and not any(map(opens_turn, marks.values())):
        if (known := write.keep_from + len(marks)) >= at:
            break
        more = yield from _column(
            f"SELECT substr(record, 1, {MARK_BYTES}) FROM coldagent_records "
            "WHERE chat = :id AND position > :known ORDER BY position LIMIT :limit",
            id=found.id,
            known=known,
            limit=8 * len(marks) + _MARKS_AHEAD,
        )
        if not more:
            break
        marks.update(enumerate(more, known))
    marks.update(enumerate(write.records, at))
    return write.first_kept(first, at + len(write.records), lambda each: marks.get(each, b""))


def _swap_profile(address: Address, seen: bytes, new: bytes) -> Operation[bool]:
    values = {"profile": address.profile, "new": new}
    if b"".join((yield from _column(f"SELECT record FROM {_PROFILE}", **values))) != seen:
        return False
    yield Statement(f"DELETE FROM {_PROFILE}", values)
    if new:
        yield Statement("INSERT INTO coldagent_profiles VALUES (:profile, :new)", values)
    return True


def _clear(address: Address) -> Operation[None]:
    yield _marking(address.cleared)
    yield _removal(address)


def _forget(address: Address) -> Operation[None]:
    yield _marking(address.forgotten)
    if not address.member:
        yield Statement(f"DELETE FROM coldagent_chats WHERE {_OWNED}", _names(address))
    yield Statement(f"DELETE FROM {_PROFILE}", _names(address))


def _marking(key: str) -> Statement:
    return Statement(
        f"INSERT INTO coldagent_markers VALUES (:key, :token, :now + {MARKER_SECONDS}) "
        "ON CONFLICT (key) DO UPDATE SET token = excluded.token, expires = excluded.expires",
        {"key": _digest(key), "token": new_id().encode()},
    )


def _removal(address: Address) -> Statement:
    return Statement(f"DELETE FROM coldagent_chats WHERE {_NAMED}", _names(address))
