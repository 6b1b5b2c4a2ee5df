"""From a `persistent_store` value to a store. Agents with the same URL share its connections."""

import atexit
import re
import weakref
from math import inf
from pathlib import Path
from typing import Any

from coldagent.config.context import Context
from coldagent.config.keys import fold, suggest
from coldagent.config.sections import MemoryKeys
from coldagent.errors import ConfigError
from coldagent.runtime import require
from coldagent.stores.contract import Store
from coldagent.stores.custom import CustomStore
from coldagent.stores.in_process import InProcessStore

_PATH = "chat_memory.persistent_store"
_REDIS_SCHEMES = [s + t for s in ("redis", "rediss") for t in ("", "+cluster", "+sentinel")]
_SCHEMES = [*_REDIS_SCHEMES, "postgresql", "postgres", "sqlite", "memcached", "memory"]
_EXAMPLES = {
    "ehcache": "sqlite:///chats.db",
    "memcached": "memcached://localhost:11211",
    "postgres": "postgresql://localhost/chats",
    "postgresql": "postgresql://localhost/chats",
    "redis": "redis://localhost:6379/0",
}

_by_url: dict[str, Store] = {}
_holders: weakref.WeakKeyDictionary[Store, weakref.WeakSet[object]] = weakref.WeakKeyDictionary()


def open_store(keys: MemoryKeys, context: Context, holder: object) -> Store:
    """The store that `keys` describe. It connects on first use."""
    store = _resolve(keys, context)
    _holders.setdefault(store, weakref.WeakSet()).add(holder)
    return store


def release_store(store: Store, holder: object) -> None:
    """Disconnect, unless another open agent is using the store."""
    holders = _holders[store]
    holders.discard(holder)
    if not holders:
        store.disconnect()


@atexit.register
def _disconnect_all() -> None:
    for store in _by_url.values():
        store.disconnect()


def _resolve(keys: MemoryKeys, context: Context) -> Store:
    given = keys.persistent_store
    if isinstance(given, str) and "://" not in given:
        given = _named(given, context)
    if isinstance(given, str):
        return _from_url(given.strip(), context)
    if isinstance(given, Store):
        return given
    if hasattr(given, "execute_command"):
        from coldagent.stores.redis.clients import AppClient
        from coldagent.stores.redis.store import RedisStore

        return RedisStore(AppClient(given))
    if not callable(given):
        raise ConfigError(
            f"{_PATH}: expected a name, a URL, a Redis client or a function from a session id to "
            f"a chat message history, not {type(given).__name__}."
        )
    if keys.ttl not in (None, inf):
        raise ConfigError("chat_memory.ttl: a custom store cannot expire messages. Leave it out.")
    return CustomStore(given, summarizes=keys.summarize is not None)


def _named(name: str, context: Context) -> Any:
    if (store := context.settings.stores.get(fold(name))) is not None:
        return store
    if not re.fullmatch(r"[\w -]+", name):  # it may be a mistyped URL with a password
        raise ConfigError(f"{_PATH}: expected a name, or a URL such as sqlite:///chats.db")
    example = _EXAMPLES.get(fold(name), _EXAMPLES["redis"])
    raise ConfigError(
        f"{_PATH}: no store is named '{name}'. Set COLDAGENT_STORES__{fold(name).upper()}={example}"
        f" in the environment or .env, or add it under [stores] in coldagent.toml. "
        f"{suggest(name, context.settings.stores)}".rstrip()
    )


def _from_url(url: str, context: Context) -> Store:
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "sqlite":
        return _sqlite(rest, context)
    if scheme == "memory" and not rest:
        return InProcessStore()
    if url not in _by_url:
        if scheme == "memory":
            _by_url.setdefault(url, InProcessStore())
        elif scheme == "memcached":
            from coldagent.stores.memcached.store import MemcachedStore

            _by_url.setdefault(url, MemcachedStore(url))
        elif scheme.partition("+")[0] in ("postgresql", "postgres"):  # SQLAlchemy adds a driver
            require("psycopg", "postgres")
            require("psycopg_pool", "postgres")
            from coldagent.stores.sql.postgres import PostgresStore

            _by_url.setdefault(url, PostgresStore(url))
        elif scheme in _REDIS_SCHEMES:
            from coldagent.stores.redis.clients import UrlClients
            from coldagent.stores.redis.store import RedisStore

            _by_url.setdefault(url, RedisStore(UrlClients(url)))
        else:
            schemes = ", ".join(f"{each}://" for each in _SCHEMES)
            raise ConfigError(f"{_PATH}: the URL must start with one of {schemes}")
    return _by_url[url]


def _sqlite(rest: str, context: Context) -> Store:
    from coldagent.stores.sql.sqlite import SQLiteStore

    if not rest.startswith("/") or rest[1:] in ("", ":memory:"):
        raise ConfigError(
            f"{_PATH}: name a file, as sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    path = (context.folder / Path(rest[1:]).expanduser()).resolve()
    store = _by_url.get(str(path)) or _by_url.setdefault(str(path), SQLiteStore(path))
    if not path.exists():
        store.disconnect()  # if the file was deleted, its connection would write to nowhere
    return store
