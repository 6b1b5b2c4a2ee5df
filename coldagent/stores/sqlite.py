"""SQLite: durable on one server, with nothing to run."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.stores.contract import TIMEOUT_SECONDS, Address
from coldagent.stores.sql import Operation, SqlStore

T = TypeVar("T")

_SPELLINGS = {"indexed(": "(", "greatest(": "max(", "least(": "min(", " FOR UPDATE SKIP LOCKED": ""}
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


class SQLiteStore(SqlStore):
    """One connection per process, which its threads take in turn."""

    def __init__(self, path: Path) -> None:
        self.label = f"sqlite:///{path}"
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        _stores.add(self)

    def run(self, start: Callable[[], Operation[T]], changes: Address | None = None) -> Flow[T]:
        return threaded(self._transact, start(), bool(changes))

    def forget(self, address: Address) -> Flow[None]:
        yield from super().forget(address)
        yield from threaded(self._checkpoint)

    def disconnect(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _transact(self, operation: Operation[T], writes: bool) -> T:
        with self._connected() as connection, connection:
            if writes:
                connection.execute("BEGIN IMMEDIATE")
            rows, now = None, time.time()
            while True:
                try:
                    text, values, _ = operation.send(rows)
                except StopIteration as end:
                    result: T = end.value
                    return result
                rows = connection.execute(_spelled(text), {"now": now, **values}).fetchall()

    def _checkpoint(self) -> None:
        """Until then, the files still hold the old pages."""
        with self._connected() as connection:
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StoreError(
                    f"The data is deleted from {self.label}, but stays on disk while another "
                    "program is reading it. Call forget again when that has finished."
                )

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        if not self.lock.acquire(timeout=2 * TIMEOUT_SECONDS):
            raise self._failure("database is locked")
        try:
            yield self._open()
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


@lru_cache(256)
def _spelled(text: str) -> str:
    for shared, own in _SPELLINGS.items():
        text = text.replace(shared, own)
    return text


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
