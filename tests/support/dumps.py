"""A store's whole contents as JSON or SQL, and back."""

import sqlite3
from contextlib import closing
from urllib.parse import unquote

import psycopg
import pymemcache


def dump_redis(server):
    with server.client(decode_responses=True) as client:
        readers = {
            "string": client.get,
            "list": lambda key: client.lrange(key, 0, -1),
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        return {key: readers[client.type(key)](key) for key in sorted(client.keys())}


def load_redis(server, dump):
    with server.client() as client:
        writers = {str: client.set, list: lambda key, v: client.rpush(key, *v), dict: client.zadd}
        for key, value in dump.items():
            writers[type(value)](key, value)


def dump_memcached(server):
    keys = [unquote(line.split()[0][4:]) for line in server.do("lru_crawler metadump hash")]
    with closing(pymemcache.Client(("127.0.0.1", server.port))) as client:
        return {key: value.decode() for key, value in sorted(client.get_many(keys).items())}


def load_memcached(server, dump):
    with closing(pymemcache.Client(("127.0.0.1", server.port), encoding="utf-8")) as client:
        for key, item in dump.items():
            value, flags = (item, 0) if isinstance(item, str) else item
            client.set(key, value, noreply=False, flags=flags)


def dump_postgres(server):
    tables = server.do("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return {table: server.do(f"SELECT * FROM {table}") for (table,) in tables}


def load_postgres(url, dump):
    with psycopg.connect(url) as connection:
        connection.execute("\n".join(dump))


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def load_sqlite(path, dump):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("\n".join(dump))
