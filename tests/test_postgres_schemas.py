"""Tenants that differ in their `search_path` never share tables."""

from urllib.parse import quote

import psycopg
import pytest

from coldagent import StoreError
from tests.support.helpers import scripted, stored


@pytest.fixture
def database(postgres_server, name):
    """Its URL. It has the schemas north, south and "We, st"; and public has a conversation."""
    postgres_server.do(f"CREATE DATABASE d{name}")
    url = f"{postgres_server.url.removesuffix('postgres')}d{name}"
    execute(url, 'CREATE SCHEMA north; CREATE SCHEMA south; CREATE SCHEMA "We, st"')
    with on(url) as agent:
        agent.chat("in public", "ada")
    return url


def execute(url, statement):
    with psycopg.connect(url) as connection:
        connection.execute(statement)


def on(url, path=None):
    if path:
        url += "?options=" + quote("-csearch_path=" + path.replace(" ", "\\ "), safe="")
    return scripted(memory={"persistent_store": url})[0]


@pytest.mark.parametrize(
    ("path", "first"),
    [
        ("north,public", "north"),
        ("NORTH, south, public", "north"),
        ('"We, st",public', "We, st"),
        ('"$user",pg_catalog,north,public', "north"),
        ("missing,public", "missing"),
    ],
)
def test_tables_in_a_later_schema_are_an_error_that_names_both(database, path, first, respond):
    with on(database, path) as agent, pytest.raises(StoreError, match=f'"{first}".*"public"'):
        respond(agent, "secret", "ada")
    with on(database, "public") as agent:
        assert stored(agent, "ada")[::2] == ["in public"]


def test_tenants_with_tables_of_their_own_stay_apart(database):
    for tenant in "north", "south":
        with on(database, tenant) as agent:
            agent.chat(f"in {tenant}", "ada")
    for path in "north,public", "south,public", "public,north", '"$user",public':
        with on(database, path) as agent:
            first = path.removeprefix('"$user",').partition(",")[0]
            assert stored(agent, "ada")[::2] == [f"in {first}"]


def test_one_table_is_not_borrowed_from_another_schema(database):
    with on(database, "north") as agent:
        agent.check()
    execute(database, "DROP TABLE north.coldagent_profiles")
    with on(database, "north,public") as agent, pytest.raises(StoreError, match='"public"'):
        agent.preferences.get("ada")


def test_a_schema_named_after_the_role_does_not_hide_the_stored_data(database):
    execute(database, "CREATE SCHEMA postgres")
    with on(database) as agent, pytest.raises(StoreError, match=r'"postgres".*"public"'):
        agent.chat("hello", "ada")
