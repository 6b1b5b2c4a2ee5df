"""SQLite: durable on one server, with nothing to run."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.stores.contract import TIMEOUT_SECONDS, Address, Append, Snapshot, Store, mark_of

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
"""
_LIVE = "(expires IS NULL OR expires > ?)"

_Operation = Callable[Concatenate["SQLiteStore", P], T]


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
    def load(self, address: Address, limit: int) -> Snapshot:
        chat, first, last, summary = self._chat(address)
        rows = self._execute(
            "SELECT record FROM coldagent_records WHERE chat = ? AND position > ? "
            "ORDER BY position",
            *(chat, last - limit),
        )
        return Snapshot([row[0] for row in rows], last - first + 1, summary, self._profile(address))

    @_transaction(writes=True)
    def append(self, address: Address, write: Append) -> None:
        now = time.time()
        self._execute(
            "DELETE FROM coldagent_chats WHERE id IN "
            f"(SELECT id FROM coldagent_chats WHERE expires <= ? LIMIT {_PURGED_PER_WRITE})",
            now,
        )
        chat, first, last, summary = self._chat(address)
        plan = write.plan(last - first + 1, lambda age: self._head(chat, last - age), summary)
        if not plan:
            return
        if chat is None:
            self._remove(address)  # it may be there, expired
        end = last + len(write.records)
        start = end - plan.length + 1
        (chat,) = self._execute(
            "INSERT INTO coldagent_chats (owner, name, recency, expires, summary, first, last) "
            "VALUES (?1, ?2, (SELECT ifnull(max(recency), 0) + 1 FROM coldagent_chats "
            "WHERE owner = ?1), ?3, ?4, ?5, ?6) ON CONFLICT (owner, name) DO UPDATE SET "
            "recency = excluded.recency, expires = ?3, summary = ?4, first = ?5, last = ?6 "
            "RETURNING id",
            *(address.directory, address.conversation, write.ttl and now + write.ttl),
            *(plan.summary, start, end),
        ).fetchone()
        self._execute("DELETE FROM coldagent_records WHERE chat = ? AND position < ?", chat, start)
        rows = [(chat, at, new) for at, new in enumerate(write.records, last + 1) if at >= start]
        self._open().executemany("INSERT INTO coldagent_records VALUES (?, ?, ?)", rows)

    @_transaction(writes=True)
    def pop(self, address: Address, newest: bytes, count: int, drop_summary: bool) -> bool:
        chat, first, last, summary = self._chat(address)
        if chat is None or mark_of(self._head(chat, last)) != newest:
            return False
        last, summary = last - count, None if drop_summary else summary
        self._execute("DELETE FROM coldagent_records WHERE chat = ? AND position > ?", chat, last)
        self._execute(
            "UPDATE coldagent_chats SET last = ?, summary = ? WHERE id = ?", last, summary, chat
        )
        if last < first and not summary:
            self._remove(address)
        return True

    @_transaction(writes=True)
    def clear(self, address: Address) -> None:
        self._remove(address)

    @_transaction(writes=False)
    def conversations(self, address: Address) -> list[str]:
        rows = self._execute(
            f"SELECT name FROM coldagent_chats WHERE owner = ? AND {_LIVE} ORDER BY recency DESC",
            *(address.directory, time.time()),
        )
        return [row[0] for row in rows]

    @_transaction(writes=True)
    def swap_profile(self, address: Address, seen: bytes | None, new: bytes | None) -> bool:
        if self._profile(address) != seen:
            return False
        self._execute("DELETE FROM coldagent_profiles WHERE key = ?", address.profile)
        if new:
            self._execute("INSERT INTO coldagent_profiles VALUES (?, ?)", address.profile, new)
        return True

    @_transaction(writes=True, erases=True)
    def forget(self, address: Address) -> None:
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

    def _chat(self, address: Address) -> tuple[int | None, int, int, bytes | None]:
        return self._execute(
            "SELECT id, first, last, summary FROM coldagent_chats "
            f"WHERE owner = ? AND name = ? AND {_LIVE}",
            *(address.directory, address.conversation, time.time()),
        ).fetchone() or (None, 1, 0, None)

    def _head(self, chat: int | None, position: int) -> bytes:
        row = self._execute(
            "SELECT record FROM coldagent_records WHERE chat = ? AND position = ?", chat, position
        ).fetchone()
        return row[0] if row else b""

    def _profile(self, address: Address) -> bytes | None:
        row = self._execute(
            "SELECT record FROM coldagent_profiles WHERE key = ?", address.profile
        ).fetchone()
        return row[0] if row else None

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
