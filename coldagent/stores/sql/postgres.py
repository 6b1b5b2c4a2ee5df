"""PostgreSQL, with a pool for each process and event loop.

Nothing outlives a transaction, not even a prepared statement, so PgBouncer can stand in between.
"""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from coldagent.config.keys import without_secrets
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, arun, either, run, threaded
from coldagent.private_names import needed_for
from coldagent.runtime import PerLoop, PerProcess
from coldagent.stores.contract import RETRY_SECONDS, TIMEOUT_SECONDS, Address
from coldagent.stores.sql.postgres_schemas import has_tables
from coldagent.stores.sql.store import INDEXED_CHARACTERS, Operation, SqlStore, Statement

T = TypeVar("T")

MAX_CONNECTIONS = 10
RETRIES = 2
_STATEMENTS_PER_TRIP = 200  # so that a huge write is not taken for a silent server
# An index entry holds about 2,700 bytes, and an escaped name can be longer.
_INDEXED = (
    rf"(CASE WHEN length(\1::text) <= {INDEXED_CHARACTERS} THEN \1 ELSE "
    rf"left(\1, {INDEXED_CHARACTERS}) || encode(sha256(\1::text::bytea), 'hex') END)"
)
_TABLES = [f"coldagent_{name}" for name in ("chats", "records", "profiles", "markers")]
_SCHEMA = """
CREATE TABLE IF NOT EXISTS coldagent_chats (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, owner text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL, recency bigint NOT NULL, expires float8, summary bytea,
    first bigint NOT NULL, last bigint NOT NULL);
CREATE UNIQUE INDEX IF NOT EXISTS coldagent_names ON coldagent_chats (
    indexed(owner),
    indexed(name));
CREATE INDEX IF NOT EXISTS coldagent_recency ON coldagent_chats (
    indexed(owner), recency);
CREATE INDEX IF NOT EXISTS coldagent_expiry ON coldagent_chats (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS coldagent_records (
    chat bigint REFERENCES coldagent_chats ON DELETE CASCADE, position bigint,
    record bytea NOT NULL, PRIMARY KEY (chat, position));
CREATE TABLE IF NOT EXISTS coldagent_profiles (
    key text COLLATE "C" NOT NULL, record bytea NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
CREATE UNIQUE INDEX IF NOT EXISTS coldagent_profile_keys ON coldagent_profiles (
    indexed(key));
CREATE TABLE IF NOT EXISTS coldagent_markers (
    key text COLLATE "C" PRIMARY KEY, token bytea NOT NULL, expires float8 NOT NULL);
CREATE INDEX IF NOT EXISTS coldagent_marker_expiry ON coldagent_markers (expires);
"""
_BEGIN, _COMMIT = Statement("BEGIN ISOLATION LEVEL READ COMMITTED", {}), Statement("COMMIT", {})
# A stalled client loses the lock before those who wait for it give up.
_LOCK = f"""
SELECT set_config('idle_in_transaction_session_timeout', '{TIMEOUT_SECONDS - 2}s', true),
    set_config('lock_timeout', '{TIMEOUT_SECONDS - 1}s', true), pg_advisory_xact_lock(:lock)
"""
# Locks the conversation's row. If it expires during this write, another write could purge it.
_HOLD = """
SELECT FROM coldagent_chats
WHERE indexed(owner) = indexed(:owner) AND indexed(name) = indexed(:name) FOR UPDATE
"""


_WaitTimeout = needed_for("PostgreSQL")


class _SilenceError(psycopg.OperationalError):
    """The server did not reply in time. This is not retried, so that the wait has a limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no reply in {seconds} seconds")


class _Timed:
    """This mixin gives the time limit for a reply, so a frozen server cannot block forever."""

    info: Any

    @cached_property
    def reply_seconds(self) -> int:
        # A pooler accepts the connection at once, and wakes the server for the first statement.
        return max(TIMEOUT_SECONDS, timeout_from_conninfo(self.info.get_parameters()))


class _Connection(psycopg.Connection[Any], _Timed):
    """A sync connection that gives up on a silent server."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.reply_seconds)
        except _WaitTimeout:
            self.pgconn.finish()
            raise _SilenceError(self.reply_seconds) from None


class _AsyncConnection(psycopg.AsyncConnection[Any], _Timed):
    """An async connection that gives up on a silent server."""

    async def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return await super().wait(gen, interval, timeout or self.reply_seconds)
        except _WaitTimeout:
            self.pgconn.finish()
            raise _SilenceError(self.reply_seconds) from None


class PostgresStore(SqlStore):
    """This store uses four tables in one PostgreSQL schema."""

    def __init__(self, url: str) -> None:
        self.label = without_secrets(url)
        self._options: dict[str, Any] = {
            "fallback_application_name": "coldagent",
            **self._parsed(url.partition("://")[2]),
            "client_encoding": "utf8",
            "autocommit": True,
            "prepare_threshold": None,
        }
        # Each host gets the whole timeout before the next is tried.
        hosts = 1 + self._options.get("host", os.environ.get("PGHOST", "")).count(",")
        self._connect_seconds = max(TIMEOUT_SECONDS, hosts * self._options["connect_timeout"])
        pooling: dict[str, Any] = {
            "kwargs": self._options,
            "min_size": 0,
            "max_size": MAX_CONNECTIONS,
            "timeout": self._connect_seconds,
            "reconnect_timeout": 1,  # or the pool would back off for minutes after an outage
        }
        self._pool = PerProcess(
            lambda: ConnectionPool(connection_class=_Connection, open=True, **pooling)
        )
        self._async_pool = PerLoop(
            lambda: AsyncConnectionPool(connection_class=_AsyncConnection, open=False, **pooling),
            lambda pool: pool.close(),
        )
        self._preparing = PerProcess(threading.Lock)
        self._is_ready, self._completed = False, 0

    def _parsed(self, rest: str) -> dict[str, Any]:
        try:
            options = conninfo_to_dict(f"postgresql://{rest}")
            if "PGCONNECT_TIMEOUT" not in os.environ:
                options.setdefault("connect_timeout", TIMEOUT_SECONDS)
            options["connect_timeout"] = timeout_from_conninfo(options)
        except (psycopg.Error, ValueError):  # its message may quote the password
            options = None
        if options is None or any("@" in str(options.get(k)) for k in ("host", "port", "dbname")):
            raise ConfigError(
                f"{self.label} is not a URL that libpq accepts. Check its options, and "
                "percent-encode any @, / or % in its password."
            )
        return options

    def run(self, start: Callable[[], Operation[T]], changes: Address | None = None) -> Flow[T]:
        retries, deadline = RETRIES, time.monotonic() + self._connect_seconds + RETRY_SECONDS
        while True:
            completed, work = self._completed, partial(_transaction, start(), changes)
            try:
                if not self._is_ready:
                    yield from threaded(self._prepare)
                result: T = yield from either(self._pooled, self._apooled, work)
            except psycopg.Error as error:
                if isinstance(error, PoolTimeout) and self._completed > completed:
                    if time.monotonic() < deadline:
                        continue  # a long queue, but it moves
                    raise StoreError(f"{self.label} has too many calls waiting.") from None
                is_lost = _is_lost(error)
                if is_lost or isinstance(error, PoolTimeout | errors.UndefinedTable):
                    self._is_ready = False
                if not (is_lost and retries):
                    raise self._failure(error) from None  # its details can quote a row
                retries -= 1
            else:
                self._completed += 1
                return result

    def disconnect(self) -> None:
        self._is_ready = False
        if pool := self._pool.pop():
            pool.close()

    def _pooled(self, work: Callable[[Any], Flow[T]]) -> T:
        pool = self._pool.get()
        try:
            with pool.connection() as connection:
                return run(work(connection))
        except psycopg.Error as error:
            if _is_lost(error):  # the idle connections are probably lost too
                pool.drain()
            raise

    async def _apooled(self, work: Callable[[Any], Flow[T]]) -> T:
        pool = await self._async_pool.get()
        try:
            if pool.closed:
                await pool.open()
            async with pool.connection() as connection:
                return await arun(work(connection))
        except psycopg.Error as error:
            if _is_lost(error):
                await pool.drain()
            raise

    def _prepare(self) -> None:
        """Create missing tables. Not through the pool, which hides why it cannot connect."""
        lock = self._preparing.get()
        if not lock.acquire(timeout=self._connect_seconds):
            raise self._failure(_SilenceError(self._connect_seconds))
        try:
            if not self._is_ready:
                with _Connection.connect(**self._options) as connection:
                    self._create_tables(connection)
                self._is_ready = True
        except psycopg.Error as error:
            raise self._failure(error) from None
        finally:
            lock.release()

    def _create_tables(self, connection: _Connection) -> None:
        connection.execute(_BEGIN.text)
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_lock_number("tables")])
        if has_tables(connection, _TABLES, self.label):
            return
        try:
            connection.execute(_in_dialect(_SCHEMA))
        except (errors.InsufficientPrivilege, errors.InvalidSchemaName):
            role = connection.info.user.replace('"', '""')
            raise StoreError(
                f"{self.label} lacks coldagent's tables, and this role may not create them. Run "
                f"this as one that may, in this role's first schema:{_in_dialect(_SCHEMA)}"
                f'GRANT SELECT, INSERT, UPDATE, DELETE ON {", ".join(_TABLES)} TO "{role}";'
            ) from None

    def _failure(self, error: psycopg.Error) -> StoreError:
        problem = error.diag.message_primary or str(error).partition("\n")[0]
        return StoreError(
            f"{self.label} failed: {problem.rstrip('.')}. "
            "Check that it is running, writable and reachable with these credentials."
        )


def _is_lost(error: psycopg.Error) -> bool:
    """Whether a new connection may do better: this one was cut, or leads to a former primary."""
    if isinstance(error, PoolTimeout | _SilenceError):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P", "25P03", "25006"))


def _lock_number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"coldagent:{name}".encode()).digest()[:8], signed=True)


def _transaction(operation: Operation[T], changes: Address | None, connection: Any) -> Flow[T]:
    """Run an operation, with a round trip for each query and one to commit."""
    waiting, rows = [], None
    if changes:
        names = {"owner": changes.directory, "name": changes.conversation}
        lock = Statement(_LOCK, {"lock": _lock_number(changes.directory)})
        waiting = [_BEGIN, lock, Statement(_HOLD, names)]
    while True:
        try:
            waiting.append(operation.send(rows))
        except StopIteration as end:
            result: T = end.value
            break
        if waiting[-1].is_query or len(waiting) == _STATEMENTS_PER_TRIP:
            rows, waiting = (yield from either(_send, _asend, connection, waiting)), []
    if changes:
        yield from either(_send, _asend, connection, [*waiting, _COMMIT])
    return result


def _send(connection: _Connection, statements: list[Statement]) -> list[Any]:
    with connection.pipeline() if len(statements) > 1 else nullcontext():
        for text, values, _ in statements:
            cursor = connection.execute(_in_dialect(text), values, binary=True)
    return cursor.fetchall() if statements[-1].is_query else []


async def _asend(connection: _AsyncConnection, statements: list[Statement]) -> list[Any]:
    async with connection.pipeline() if len(statements) > 1 else nullcontext():
        for text, values, _ in statements:
            cursor = await connection.execute(_in_dialect(text), values, binary=True)
    return await cursor.fetchall() if statements[-1].is_query else []


@lru_cache(256)
def _in_dialect(text: str) -> str:
    """Translate the shared SQL into PostgreSQL's dialect."""
    text = text.replace(":now", "date_part('epoch', statement_timestamp())")
    return re.sub(r"(?<!:):(\w+)", r"%(\1)s", re.sub(r"indexed\((:?\w+)\)", _INDEXED, text))
