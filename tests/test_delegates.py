"""A parent's controls cover the agents that it uses as tools, however deep."""

import json

import pytest

from coldagent.testing import tool_call
from tests.support.helpers import KEY, OTHER_KEY, scripted, stored

CARD = "4111 1111 1111 1111"


def relay(tool):
    return lambda p: "Done." if p[-1].type == "tool" else tool_call(tool, message=p[-1].text)


def chain(memory=True, inner_memory=True, **keys):
    """Three agents, of which the innermost pays; and what it paid."""
    paid = []

    def pay(message: str) -> str:
        """Pay."""
        paid.append(message)
        return f"Paid with {CARD}."

    inner, _ = scripted(relay("pay"), name="inner", tools=[pay], memory=inner_memory)
    middle, _ = scripted(relay("inner"), name="middle", tools=[inner])
    outer, _ = scripted(relay("middle"), name="outer", tools=[middle], memory=memory, **keys)
    return outer, middle, inner, paid


@pytest.mark.parametrize("memory", [True, False, {"per_user": False}])
@pytest.mark.parametrize("user", [["ada"], []])
def test_export_and_forget(memory, user):
    outer, middle, inner, _ = chain(memory)
    outer.chat("my secret", *user), outer.chat("other words", "bob")
    exported = json.dumps(outer.memory.export(*user)["delegates"]["middle"]["delegates"]["inner"])
    assert ("my secret" in exported, "other words" in exported) == (True, False)
    outer.memory.forget(*user)
    assert stored(middle, *user) == stored(inner, *user) == []
    assert stored(inner, "bob")[0] == "other words"


def test_rekey_reaches_past_a_delegate_that_has_no_key(sqlite_url):
    def sealed_with(*keys):
        memory = {"persistent_store": sqlite_url, "encryption_key": list(keys)}
        return chain(memory, memory)

    sealed_with(KEY)[0].chat("my secret", "ada")
    sealed_with(OTHER_KEY, KEY)[0].memory.rekey("ada")
    outer, _, inner, _ = sealed_with(OTHER_KEY)
    assert stored(outer, "ada")[0] == stored(inner, "ada")[0] == "my secret"


@pytest.mark.parametrize("erase", ["forget", "clear"])
def test_a_delegate_that_users_share_loses_only_that_users_turns(erase):
    outer, _, inner, _ = chain(inner_memory={"per_user": False})
    outer.chat("from ada", "ada"), outer.chat("from bob", "bob")
    getattr(outer.memory, erase)("ada")
    assert [text for text in stored(inner) if text.startswith("from")] == ["from bob"]


def test_redact(ask):
    outer, _, inner, paid = chain({"redact": True})
    ask(outer, f"Use {CARD}", "ada")
    assert paid == [f"Use {CARD}"]
    assert len(stored(inner, "ada")) == 4
    assert CARD not in json.dumps(outer.memory.export("ada"))


def test_approve_tool(ask):
    asked = []

    def approve(name, arguments, caller):
        asked.append((name, caller.user_id))
        return name != "pay"

    outer, _, _, paid = chain(approve_tool=approve)
    ask(outer, "Pay", "ada")
    assert (asked, paid) == ([("middle", "ada"), ("inner", "ada"), ("pay", "ada")], [])


def test_usage(respond):
    outer, *_ = chain()
    assert respond(outer, "Pay", "ada").usage.output_tokens == 3  # one word from each


@pytest.mark.parametrize("per_user", [None, False])
def test_a_user_whose_only_data_is_a_delegates_is_listed_and_resealed(sqlite_url, per_user):
    def sealed_with(*keys):
        memory = {"persistent_store": sqlite_url, "encryption_key": list(keys)}
        return chain(False, memory | {"per_user": per_user})

    sealed_with(KEY)[2].chat("my secret", "ada")
    outer = sealed_with(OTHER_KEY, KEY)[0]
    assert list(outer.memory.users()) == ["ada"]
    outer.memory.rekey("ada")
    assert stored(sealed_with(OTHER_KEY)[2], "ada")[0] == "my secret"


def test_rekey_reaches_anonymous_turns_in_a_shared_delegate(sqlite_url):
    def sealed_with(*keys):
        memory = {"persistent_store": sqlite_url, "encryption_key": list(keys)}
        return chain(memory, memory | {"per_user": False})

    sealed_with(KEY)[0].chat("my secret")
    sealed_with(OTHER_KEY, KEY)[0].memory.rekey()
    assert stored(sealed_with(OTHER_KEY)[2])[0] == "my secret"
