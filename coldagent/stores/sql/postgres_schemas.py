"""Checking that PostgreSQL's `search_path` leads to the tables of its first schema.

PostgreSQL uses the first table of a name that it finds, and passes over a schema that is missing.
Tenants with the paths `north,public` and `south,public` could so share the tables in `public`.
"""

import re
from typing import Any

import psycopg

from coldagent.errors import StoreError

_SYSTEM_SCHEMAS = ("pg_catalog", "pg_temp")
# From the catalog, because a lookup by name may be cached from before another process made them.
_TABLES_ON_PATH = """
SELECT DISTINCT ON (relname) nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname = ANY(%s) AND nspname = ANY(current_schemas(false))
ORDER BY relname, array_position(current_schemas(false), nspname)
"""


def has_tables(connection: psycopg.Connection[Any], tables: list[str], label: str) -> bool:
    """Whether the first schema has them all. It is an error if another schema would be used."""
    ((setting, role, usable),) = connection.execute(
        "SELECT current_setting('search_path'), current_user, current_schemas(false)"
    )
    # The default path starts with "$user", a schema that most roles do not have.
    names = [role if n == "$user" else n for n in _names(setting) if n != "$user" or role in usable]
    if not names or not usable:
        return False
    ((first,),) = connection.execute("SELECT %s::name", names[:1])  # this shortens a long name
    if first not in usable:
        raise StoreError(
            f'{label}: search_path starts with the schema "{first}", which does not exist or which '
            f'this role may not use, so the data would be in "{usable[0]}". Create "{first}" and '
            "grant USAGE on it, or take it off search_path."
        )
    found = [schema for (schema,) in connection.execute(_TABLES_ON_PATH, [tables])]
    if other := next((schema for schema in found if schema != first), None):
        raise StoreError(
            f'{label}: search_path starts with the schema "{first}", but leads to coldagent\'s '
            f'tables in "{other}", which others may share. Set search_path to "{other}" alone to '
            f'use the data that is there, or to "{first}" alone to keep separate data. In the '
            "URL, that is ?options=-csearch_path%3DNAME"
        )
    return len(found) == len(tables)


def _names(search_path: str) -> list[str]:
    parts = re.findall(r'"((?:[^"]|"")*)"|([^,\s]+)', search_path)
    names = [quoted.replace('""', '"') or bare.lower() for quoted, bare in parts]
    return [name for name in names if name and name not in _SYSTEM_SCHEMAS]
