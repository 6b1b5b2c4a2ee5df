"""Data that version 0.2.0 stored, which every later version must open.

The samples were written by that release's own code, and are never regenerated.
"""

import json
from datetime import datetime
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from coldagent import RequestError
from coldagent.testing import ScriptedChatModel
from harness import servers
from tests.support import dumps, stock
from tests.support.helpers import KEY, scripted, sent, stored, texts

SAMPLES = Path(__file__).parent / "fixtures" / "release-dcdf0db"
USER, PAYEE = "ada@example.com/é", "bob@example.com"
KEYS = {"plain": {}, "sealed": {"encryption_key": KEY}}
BUILT_IN = [(kind, name) for kind in ("redis", "memcached", "sqlite", "postgres") for name in KEYS]
BUILT_IN.append(("export", "plain"))
on_built_in_stores = pytest.mark.parametrize("app", BUILT_IN, indirect=True, ids="-".join)
on_every_store = pytest.mark.parametrize(
    "app", [*BUILT_IN, ("custom", "plain"), ("custom", "sealed")], indirect=True, ids="-".join
)


def sample(name):
    return json.loads((SAMPLES / f"{name}.json").read_text("utf-8"))


def report_results(prompt):
    return " | ".join(m.text for m in prompt if m.type == "tool") or "Hello."


class App:
    """The agents that wrote the samples, and the calls that their tools get from now on."""

    def __init__(self, kind, name, store):
        self.kind, self.name, self.store, self.ran = kind, name, store, []

        def refund(amount: int, to: str) -> str:
            self.ran.append((amount, to))
            return f"Refunded {amount}."

        def wire(amount: int) -> str:
            self.ran.append("wire")
            return "Wired."

        def notify(text: str) -> str:
            self.ran.append("notify")
            return "Notified."

        self.tools = [refund, wire, notify]
        self.billing = self.agent("-billing")
        self.front = self.agent(more_tools=[self.billing.as_tool(name="billing")])
        self.room = self.agent("-room", per_user=False)

    def agent(self, suffix="", more_tools=(), **memory):
        memory |= {"persistent_store": self.store, **KEYS[self.name]}
        gate = {} if self.kind == "custom" else {"needs_approval": "refund"}
        tools = [*self.tools, *more_tools]
        name = self.name + suffix
        return scripted(report_results, memory=memory, name=name, tools=tools, **gate)[0]


@pytest.fixture
def store(request):
    kind, _ = request.node.callspec.params["app"]
    if kind == "export":
        yield request.getfixturevalue("sqlite_url")
    elif kind == "redis":
        url = request.getfixturevalue("redis_url")
        dumps.load_redis(request.getfixturevalue("redis_server"), sample(kind))
        yield url
    elif kind == "postgres":
        url = request.getfixturevalue("postgres_url")
        dumps.load_postgres(url, sample(kind))
        yield url
    elif kind == "memcached":
        with servers.Memcached() as server:
            dumps.load_memcached(server, sample(kind))
            yield server.url
    elif kind == "sqlite":
        dumps.load_sqlite("chats.db", sample(kind))
        yield request.getfixturevalue("sqlite_url")
    else:
        dumps.load_sqlite("sample.db", sample(kind))
        engine = create_engine("sqlite:///sample.db")
        yield lambda session: stock.SQLChatMessageHistory(session, connection=engine)
        engine.dispose()


@pytest.fixture
def app(request, store):
    app = App(*request.param, store)
    with app.billing, app.front, app.room:
        if app.kind == "export":
            own, *members = sample("export")
            app.front.memory.restore(own)
            for member in members:
                app.room.memory.restore(member)
        yield app


def pending(agent, conversation=None, user=USER):
    calls = agent.memory.pending(user, conversation)
    return [(call.id, call.name, call.arguments) for call in calls]


def refund_of(amount, call_id):
    return call_id, "refund", {"amount": amount, "to": PAYEE}


def approve_once(agent, call_id, conversation=None):
    """Gives the answer to the first approval, after a second has been refused."""
    answer = agent.resume({call_id: True}, USER, conversation=conversation).message
    with pytest.raises(RequestError):
        agent.resume({call_id: True}, USER, conversation=conversation)
    assert pending(agent, conversation) == []
    return answer


@on_every_store
def test_turns_keep_their_ids_times_metadata_and_status(app):
    turns = app.front.memory.turns(USER)
    assert [(turn.id, turn.created_at) for turn in turns] == [
        (id_, datetime.fromisoformat(time)) for id_, time in sample("turns")[app.kind][app.name]
    ]
    rating = {} if app.kind == "custom" else {"rating": 1}
    assert [(texts(turn.messages), turn.status, turn.metadata) for turn in turns] == [
        (["你好", "re: 你好"], "complete", {}),
        (["Hello", "Hi Ada."], "complete", {"page": "home", **rating}),
        (["Count", "One "], "stopped", {}),
    ]
    assert turns[1].usage.output_tokens == 2
    app.front.chat("Again", USER)
    assert app.front.memory.turns(USER)[:-1] == turns


@on_built_in_stores
def test_titles_preferences_and_persona(app):
    assert app.front.memory.recent(USER)[-1].title == "Greetings"
    assert app.front.memory.conversations(USER) == [
        *("killed", "replace", "declined", "delegate", "two", "interrupted", "summary"),
        None,
    ]
    assert app.front.preferences.get(USER) == {"units": "metric"}
    assert "Be brief." in sent(app.front, "Next", USER)


@on_every_store
def test_a_summary_stands_for_the_turns_before_the_window(app):
    summarize = {"chat_model": ScriptedChatModel([])}
    with app.agent(max_messages=4, summarize=summarize) as agent:
        prompt = agent.preview("Next", USER, conversation="summary").messages
        summary, *window = texts(m for m in prompt if m.type != "system")
    assert "The summary." in summary
    assert summary.endswith("five")
    assert window == ["5", "Next"]
    untrimmed = ["one", "two"] if app.kind == "custom" else []
    assert stored(app.front, USER, "summary")[::2] == [*untrimmed, "three", "four", "five"]


@on_every_store
def test_an_interrupted_turn_tells_how_far_each_call_got(app):
    (turn,) = app.front.memory.turns(USER, "interrupted")
    calls = [call for message in turn.messages for call in getattr(message, "tool_calls", ())]
    assert turn.status == "interrupted"
    assert [(call["id"], call["name"], call["args"]) for call in calls] == [
        ("call_wire", "wire", {"amount": 5}),
        ("call_balance", "balance", {}),
        ("call_notify", "notify", {"text": "Sent"}),
    ]
    assert pending(app.front, "interrupted") == []
    answer = app.front.chat("Did it work?", USER, conversation="interrupted").message
    started, finished, not_run = answer.split(" | ")
    assert "outcome is unknown" in started
    assert "not run" in not_run
    assert (finished, app.ran) == ("42 euros", [])


@on_built_in_stores
@pytest.mark.parametrize(("answer", "amounts"), [(True, [10, 20]), (False, [10])])
def test_the_second_of_two_waiting_calls_is_answered(app, answer, amounts):
    assert pending(app.front, "two") == [refund_of(20, "call_b")]
    with pytest.raises(RequestError):
        app.front.resume({"call_a": False}, USER, conversation="two")
    done = app.front.resume({"call_b": answer}, USER, conversation="two")
    with pytest.raises(RequestError):
        app.front.resume({"call_b": True}, USER, conversation="two")
    assert done.message.startswith("Refunded 10. | ")
    assert sorted(app.ran) == [(amount, PAYEE) for amount in amounts]
    assert [turn.status for turn in app.front.memory.turns(USER, "two")] == ["complete"]


@on_built_in_stores
def test_a_delegates_waiting_call_is_answered(app):
    assert pending(app.front, "delegate") == [refund_of(30, "outer/inner")]
    assert approve_once(app.front, "outer/inner", "delegate") == "Refunded 30."
    assert app.ran == [(30, PAYEE)]
    for agent in app.front, app.billing:
        assert [turn.status for turn in agent.memory.turns(USER, "delegate")] == ["complete"]


@on_built_in_stores
def test_a_waiting_edit_replaces_its_turn_once_it_is_answered(app):
    assert stored(app.front, USER, "replace")[:4] == ["one", "1", "two", "2"]
    assert pending(app.front, "replace") == [refund_of(40, "call_edit")]
    assert approve_once(app.front, "call_edit", "replace") == "Refunded 40."
    turns = app.front.memory.turns(USER, "replace")
    assert [turn.messages[0].text for turn in turns] == ["one", "Refund instead"]
    assert app.ran == [(40, PAYEE)]


@on_built_in_stores
@pytest.mark.parametrize(
    ("conversation", "call_id", "result"),
    [
        ("declined", "call_no", "declined this call. Too much."),
        ("killed", "call_killed", "outcome is unknown"),
    ],
)
def test_a_call_that_was_declined_or_has_started_never_runs(app, conversation, call_id, result):
    assert pending(app.front, conversation) == []
    with pytest.raises(RequestError):
        app.front.resume({call_id: True}, USER, conversation=conversation)
    assert result in app.front.chat("Well?", USER, conversation=conversation).message
    assert app.ran == []


@on_every_store
def test_a_shared_conversation_has_every_members_turns(app):
    waiting = [] if app.kind == "custom" else ["Refund me"]
    questions = [turn.messages[0].text for turn in app.room.memory.turns()]
    assert questions == ["Ada here", *waiting, "Bob here"]


@on_built_in_stores
def test_in_a_shared_conversation_each_member_owns_their_turns_and_calls(app):
    assert pending(app.room, user="bob") == []
    with pytest.raises(RequestError):
        app.room.resume({"call_room": True}, "bob")
    assert pending(app.room) == [refund_of(50, "call_room")]
    assert approve_once(app.room, "call_room") == "Refunded 50."
    assert app.ran == [(50, PAYEE)]
    app.room.memory.forget(USER)
    assert stored(app.room) == ["Bob here", "Hi Bob."]
