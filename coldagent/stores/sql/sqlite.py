"""SQLite: durable on one server, with nothing to run."""

import logging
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
from coldagent.flow import Flow, run, threaded
from coldagent.stores.contract import TIMEOUT_SECONDS, Address, Write
from coldagent.stores.sql.store import Operation, SqlStore

T = TypeVar("T")
logger = logging.getLogger("coldagent")

_CHECKPOINT_WAIT_MILLISECONDS = 10
_RETRY_PAUSE_SECONDS = 0.01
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
    """This store uses one SQLite connection per process, which threads take in turn."""

    def __init__(self, path: Path) -> None:
        self.label = f"sqlite:///{path}"
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._holds_erased_text = False
        _stores.add(self)

    def run(self, start: Callable[[], Operation[T]], changes: Address | None = None) -> Flow[T]:
        return threaded(self._transact, start(), bool(changes))

    def write(self, address: Address, write: Write) -> Flow[bool]:
        change = super().write(address, write)
        return threaded(self._overwrite, change) if write.erases else change

    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        change = super().swap_profile(address, seen, new)
        return threaded(self._overwrite, change) if seen else change

    def clear(self, address: Address) -> Flow[None]:
        return threaded(self._erase, super().clear(address), "clear")

    def forget(self, address: Address) -> Flow[None]:
        return threaded(self._erase, super().forget(address), "forget")

    def disconnect(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _erase(self, erasure: Flow[None], name: str) -> None:
        run(erasure)
        if not self._empty_log(TIMEOUT_SECONDS):
            raise StoreError(
                f"The data is deleted from {self.label}, but stays on disk while another "
                f"program is reading it. Call {name} again when that has finished."
            )

    def _overwrite(self, change: Flow[bool]) -> bool:
        """Apply a change, and remove the old text from disk.

        If a reader prevents that, only warn: retrying `undo` would lose another turn.
        """
        is_done = run(change)
        if is_done and not self._empty_log(0 if self._holds_erased_text else TIMEOUT_SECONDS):
            logger.warning(
                "Another program is reading %s, so erased text stays on disk until the first "
                "call after it has finished.",
                self.label,
            )
        return is_done

    def _transact(self, operation: Operation[T], writes: bool) -> T:
        if self._holds_erased_text:
            self._empty_log(0)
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
                rows = connection.execute(_in_dialect(text), {"now": now, **values}).fetchall()

    def _empty_log(self, seconds: float) -> bool:
        """Checkpoint the write-ahead log, which holds erased text until this succeeds."""
        deadline = time.monotonic() + seconds
        while not self._checkpoint():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_PAUSE_SECONDS)
        return True

    def _checkpoint(self) -> bool:
        with self._connected() as connection:
            # SQLite's own wait would keep every other writer out for as long as a reader stays.
            connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT_MILLISECONDS}")
            try:
                is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            finally:
                connection.execute(f"PRAGMA busy_timeout = {1000 * TIMEOUT_SECONDS}")
            self._holds_erased_text = bool(is_blocked)
            return not is_blocked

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
                time.sleep(_RETRY_PAUSE_SECONDS)
        return connection


@lru_cache(256)
def _in_dialect(text: str) -> str:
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
