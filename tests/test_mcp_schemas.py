"""Whatever a server's schema allows, the schema that the model gets allows too."""

import json
import random
import sys

import pytest
from jsonschema import Draft202012Validator

from coldagent import Agent, MCPClient
from tests.support.helpers import ROOT
from tests.support.provider import PROVIDERS, Reply

CREATE = {"properties": {"action": {"const": "create"}, "subject": {"type": "string"}}}
CLOSE = {"properties": {"action": {"const": "close"}, "number": {"type": "integer"}}}
TICKETS = {
    "inline": {"oneOf": [CREATE, CLOSE]},
    "referred": {
        "oneOf": [{"$ref": "#/$defs/create"}, {"$ref": "#/$defs/close"}],
        "$defs": {"create": CREATE, "close": CLOSE},
    },
    "nested": {"allOf": [True, {"anyOf": [CREATE, False, CLOSE]}]},
}
VALUES = ["x", "y", 1, None, [], [1], {}, {"a": 1}]
LEAVES = [True, False, {"const": "x"}, {"enum": ["y", 1]}, {"const": "y"}, {"type": "integer"}]
LEAVES += [{"type": "array"}, {"type": "string"}, {"$ref": "#"}, {"$ref": "#/$defs/shared"}]
LEAVES += [{"oneOf": [False, {"type": "string"}]}, {"not": {"$ref": "#"}}]


def client_of(schemas, folder):
    (path := folder / "schemas.json").write_text(json.dumps(schemas))
    args = [str(ROOT / "tests/support/schema_mcp_server.py"), str(path)]
    return MCPClient(transport={"command": sys.executable, "args": args}, initialization_timeout=60)


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    with client_of(TICKETS, tmp_path_factory.mktemp("mcp")) as client:
        yield client


@pytest.mark.parametrize("kind", PROVIDERS)
def test_each_form_of_a_call_is_offered_and_runs(provider, tickets, kind):
    provider.script(Reply(calls=[("referred", {"action": "close", "number": 7341})]), "Done.")
    Agent(chat_model=provider.config(kind), tools=[tickets]).chat("Close it")
    offered = json.dumps(provider.body["tools"])
    for part in '["create", "close"]', '"subject"', '"number"':
        assert offered.count(part) >= len(TICKETS)
    assert json.dumps(provider.body).count("7341") == 2


def random_schema(rng, depth):
    schema = {
        "properties": {name: rng.choice(LEAVES) for name in rng.sample("abc", rng.randrange(3))}
    }
    extras = [
        {"required": [rng.choice("abc")]},
        {"additionalProperties": rng.choice([False, {"type": "string"}])},
        {"unevaluatedProperties": False},
        {"patternProperties": {"^c": {"type": "integer"}}},
    ]
    if depth:
        branches = [random_schema(rng, depth - 1) for _ in range(2)]
        branches += rng.sample([True, False, {"$ref": "#/$defs/shared"}], rng.randrange(2))
        extras += [{key: branches} for key in ("oneOf", "anyOf", "allOf")]
        extras += [
            {"$ref": "#/$defs/shared"},
            dict(zip(("if", "then", "else"), branches, strict=False)),
        ]
    for extra in rng.sample(extras, rng.randrange(3)):
        schema |= extra
    return schema


def test_every_valid_call_stays_valid(provider, tmp_path):
    rng = random.Random(1)
    schemas = {
        f"t{n}": {
            "type": "object",
            **random_schema(rng, 2),
            "$defs": {"shared": random_schema(rng, 0)},
        }
        for n in range(120)
    }
    with client_of(schemas, tmp_path) as client:
        Agent(chat_model=provider.config(), tools=[client]).chat("Hi")
    sent = {t["function"]["name"]: t["function"]["parameters"] for t in provider.body["tools"]}
    valid = refused = 0
    for name, schema in schemas.items():
        theirs, ours = Draft202012Validator(schema), Draft202012Validator(sent[name])
        for _ in range(60):
            call = {key: rng.choice(VALUES) for key in rng.sample("abc", rng.randrange(4))}
            if theirs.is_valid(call):
                valid += 1
                assert ours.is_valid(call), (schema, call)
            refused += not ours.is_valid(call)
    assert min(valid, refused) > 1000
