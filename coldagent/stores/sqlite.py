"""SQLite: durable on one server, with nothing to run."""

import hashlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial, wraps
from math import inf
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.stores.codec import new_id
from coldagent.stores.contract import (
    EVERYTHING,
    MARKER_SECONDS,
    TIMEOUT_SECONDS,
    Address,
    Page,
    Store,
    Write,
    mark_of,
)

P = ParamSpec("P")
T = TypeVar("T")

_PURGED_PER_WRITE = 100
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS coldagent_chats (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, name TEXT NOT NULL, recency INTEGER NOT NULL,
    expires REAL, summary BLOB, first INTEGER NOT NULL, last INTEGER NOT NULL,
    UNIQUE (owner, name));
CREATE INDEX IF NOT EXISTS coldagent_recency ON coldagent_chats (owner, recency);
CREATE INDEX IF NOT EXISTS coldagent_expiry ON coldagent_chats (expires) WHERE expires NOT NULL;
CREATE TABLE IF NOT EXISTS coldagent_records (
    chat INTEGER NOT NULL REFERENCES coldagent_chats ON DELETE CASCADE,
    position INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (chat, position));
CREATE TABLE IF NOT EXISTS coldagent_profiles (key TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS coldagent_markers (
    key TEXT PRIMARY KEY, token BLOB NOT NULL, expires REAL NOT NULL);
CREATE INDEX IF NOT EXISTS coldagent_marker_expiry ON coldagent_markers (expires);
"""
_LIVE = "(expires IS NULL OR expires > ?)"

_Operation = Callable[Concatenate["SQLiteStore", P], T]


class _Chat(NamedTuple):
    """Positions here count from 0, and in the tables from 1."""

    id: int | None = None
    first: int = 0
    end: int = 0
    note: bytes = b""
    expires: float | None = None


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _transaction(
    *, writes: bool, erases: bool = False
) -> Callable[[_Operation[P, T]], _Operation[P, Flow[T]]]:
    def decorate(operation: _Operation[P, T]) -> _Operation[P, Flow[T]]:
        @wraps(operation)
        def flow(store: "SQLiteStore", /, *args: P.args, **kwargs: P.kwargs) -> Flow[T]:
            work = partial(operation, store, *args, **kwargs)
            return threaded(store.transact, work, writes, erases)

        return flow

    return decorate


class SQLiteStore(Store):
    """One connection per process, which its threads take in turn."""

    def __init__(self, path: Path) -> None:
        self.label = f"sqlite:///{path}"
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        _stores.add(self)

    @_transaction(writes=False)
    def read(self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING) -> Page:
        return self._page(address, self._chat(address), limit, since, before)

    @_transaction(writes=True)
    def write(self, address: Address, write: Write) -> bool:
        chat = self._chat(address)
        page = self._page(address, chat, EVERYTHING, write.since)
        if write.is_in(page) or not write.fits(page):
            return write.is_in(page)
        self._purge()
        at = chat.end if write.at is None else write.at
        end, note = at + len(write.records), chat.note if write.note is None else write.note
        if chat.id is None or (end == chat.first and not note):
            self._remove(address)  # if it was not found, it may be there, expired
        if end == chat.first and not note:
            return True
        expires = chat.expires if write.ttl is None else time.time() + write.ttl
        (id_,) = self._execute(
            "INSERT INTO coldagent_chats (owner, name, recency, expires, summary, first, last) "
            "VALUES (?1, ?2, (SELECT ifnull(max(recency), 0) + 1 FROM coldagent_chats "
            "WHERE owner = ?1), ?3, ?4, 1, ?5) ON CONFLICT (owner, name) DO UPDATE SET "
            "recency = iif(?6, excluded.recency, recency), expires = ?3, summary = ?4, last = ?5 "
            "RETURNING id",
            *(address.directory, address.conversation, None if expires == inf else expires),
            *(note or None, end, bool(write.own)),
        ).fetchone()
        if at < chat.end:
            self._execute("DELETE FROM coldagent_records WHERE chat = ? AND position > ?", id_, at)
        rows = [(id_, position, new) for position, new in enumerate(write.records, at + 1)]
        self._open().executemany("INSERT INTO coldagent_records VALUES (?, ?, ?)", rows)
        self._open().executemany(
            "UPDATE coldagent_records SET record = ? WHERE chat = ? AND position = ?",
            [(record, id_, position + 1) for position, record in write.edits.items()],
        )
        if (first := write.first_kept(chat.first, end, partial(self._record, id_))) > chat.first:
            self._execute(
                "DELETE FROM coldagent_records WHERE chat = ? AND position <= ?", id_, first
            )
            self._execute("UPDATE coldagent_chats SET first = ? WHERE id = ?", first + 1, id_)
        return True

    @_transaction(writes=True)
    def clear(self, address: Address) -> None:
        self._mark(address.cleared)
        self._remove(address)

    @_transaction(writes=False)
    def conversations(self, address: Address, limit: int = EVERYTHING) -> list[str]:
        rows = self._execute(
            f"SELECT name FROM coldagent_chats WHERE owner = ? AND {_LIVE} "
            "ORDER BY recency DESC LIMIT ?",
            *(address.directory, time.time(), limit),
        )
        return [row[0] for row in rows]

    @_transaction(writes=True)
    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> bool:
        if self._profile(address) != seen:
            return False
        self._execute("DELETE FROM coldagent_profiles WHERE key = ?", address.profile)
        if new:
            self._execute("INSERT INTO coldagent_profiles VALUES (?, ?)", address.profile, new)
        return True

    @_transaction(writes=True, erases=True)
    def forget(self, address: Address) -> None:
        self._mark(address.forgotten)
        if not address.member:
            self._execute("DELETE FROM coldagent_chats WHERE owner = ?", address.directory)
        self._execute("DELETE FROM coldagent_profiles WHERE key = ?", address.profile)

    def disconnect(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def transact(self, work: Callable[[], T], writes: bool, erases: bool) -> T:
        if not self.lock.acquire(timeout=2 * TIMEOUT_SECONDS):
            raise self._failure("database is locked")
        try:
            with self._open() as connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                result = work()
            # Until a checkpoint, the files still hold the old pages.
            if erases and connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StoreError(
                    f"The data is deleted from {self.label}, but stays on disk while another "
                    "program is reading it. Call forget again when that has finished."
                )
            return result
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        finally:
            self.lock.release()

    def _failure(self, problem: object) -> StoreError:
        return StoreError(
            f"{self.label} failed: {problem}. Check that its folder exists, is writable and has "
            "space, and that no other program holds it locked."
        )

    def _open(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        if not self.path.exists() or not self.path.stat().st_size:
            self.path.touch(0o600)
            self.path.chmod(0o600)  # SQLite gives its log files the same mode
        connection = sqlite3.connect(
            self.path, timeout=TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self._connection:
            try:
                connection.executescript(_SCHEMA)
                self._connection = connection
            except sqlite3.Error as error:
                # Processes that switch a new file to WAL together fail without waiting.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(0.01)
        return connection

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._open().execute(statement, values)

    def _value(self, query: str, *values: object) -> bytes:
        row = self._execute(query, *values).fetchone()
        return row[0] if row else b""

    def _chat(self, address: Address) -> _Chat:
        row = self._execute(
            "SELECT id, first - 1, last, ifnull(summary, x''), expires FROM coldagent_chats "
            f"WHERE owner = ? AND name = ? AND {_LIVE}",
            *(address.directory, address.conversation, time.time()),
        ).fetchone()
        return _Chat(*row or ())

    def _page(
        self, address: Address, chat: _Chat, limit: int, since: int, before: int = EVERYTHING
    ) -> Page:
        end = max(chat.first, min(chat.end, before))
        start = max(chat.first, min(since, end), end - limit)
        rows = self._execute(
            "SELECT record FROM coldagent_records WHERE chat = ? AND position BETWEEN ? AND ? "
            "ORDER BY position",
            *(chat.id, start, end),
        )
        records = [row[0] for row in rows]
        anchor = mark_of(records.pop(0)) if start > chat.first else b""
        marker = "SELECT token FROM coldagent_markers WHERE key = ?"
        markers = tuple(self._value(marker, _digest(key)) for key in address.markers)
        return Page(chat.first, start, anchor, records, chat.note, self._profile(address), markers)

    def _record(self, chat: int, position: int) -> bytes:
        query = "SELECT record FROM coldagent_records WHERE chat = ? AND position = ?"
        return self._value(query, chat, position + 1)

    def _profile(self, address: Address) -> bytes:
        return self._value("SELECT record FROM coldagent_profiles WHERE key = ?", address.profile)

    def _mark(self, key: str) -> None:
        marker = _digest(key), new_id().encode(), time.time() + MARKER_SECONDS
        self._execute("REPLACE INTO coldagent_markers VALUES (?, ?, ?)", *marker)

    def _purge(self) -> None:
        for table in "coldagent_chats", "coldagent_markers":
            self._execute(
                f"DELETE FROM {table} WHERE rowid IN "
                f"(SELECT rowid FROM {table} WHERE expires <= ? LIMIT {_PURGED_PER_WRITE})",
                time.time(),
            )

    def _remove(self, address: Address) -> None:
        self._execute(
            "DELETE FROM coldagent_chats WHERE owner = ? AND name = ?",
            *(address.directory, address.conversation),
        )


# SQLite forbids carrying an open connection across fork, even if the child never uses it.
_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_held_for_fork: list[SQLiteStore] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _held_for_fork.append(store)
        store.disconnect()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
