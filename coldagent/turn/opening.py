"""Where a turn begins: on a new question, in place of an old turn, or where one left off."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.keeper import Addition, StaleError
from coldagent.memory.log import Tail
from coldagent.memory.redaction import Redactor
from coldagent.memory.transcript import unknown_turn
from coldagent.memory.turns import Turn, as_sent, index_of, new_turn_id, position_in
from coldagent.request import Request
from coldagent.stores.codec import new_id
from coldagent.turn import approval, graph
from coldagent.turn.resent import not_yet_stored
from coldagent.turn.schema import named_schema, schema_name


@dataclass
class Opening:
    request: Request
    turn: Turn
    """The turn so far: its question, and any steps from before."""
    addition: Addition
    past: Tail
    """The conversation that the turn follows."""


def for_question(
    history: History, request: Request, redactor: Redactor, config: RunnableConfig, writes: bool
) -> Flow[Opening]:
    tail = yield from history.load(request.replace)
    _split(history, tail, request.replace)  # a wrong id must decline nothing
    while writes and (waiting := history.latest(tail)) and waiting.request:
        with suppress(StaleError):
            yield from approval.decline_all(history, tail, waiting)
        tail = yield from history.load(request.replace)
    past, replaced = _split(history, tail, request.replace)
    *earlier, turn = history.turns_from(request.messages, tail.cursor.end)
    if earlier := not_yet_stored(earlier, past.turns, redactor):
        old = None
    elif old := _interrupted(history, tail, turn.messages[0], redactor, config):
        steps = old.messages[1:]
        turn = replace(old, messages=turn.messages + steps, request=None)
    elif replaced:
        turn.id = new_turn_id(replaced[0].start)
    turn.version, turn.metadata = new_id(), turn.metadata | redactor.value(request.metadata or {})
    turns = [each for each in past.turns if each is not old] if old else past.turns
    addition = Addition(tail, earlier, old, replaced)
    return Opening(
        request, turn, addition, past._replace(turns=turns + earlier if earlier else turns)
    )


def for_running(history: History, request: Request, turn_id: str, carried: int) -> Flow[Opening]:
    """A turn that `for_question` opened with `carried` steps, and that may since be stored."""
    tail = yield from history.load()
    if index_of(turn_id, tail.turns) < 0 and (position_in(turn_id) or 0) < tail.start:
        tail = yield from history.load(turn_id)
    *earlier, turn = history.turns_from(request.messages, tail.cursor.end)
    old = next((each for each in tail.turns if each.id == turn_id), None)
    past = [each for each in tail.turns if each is not old]
    earlier = [] if old else not_yet_stored(earlier, past, history.redactor)
    messages = turn.messages + (old.messages[1 : 1 + carried] if old else [])
    turn = replace(old or turn, id=turn_id, messages=messages, version=new_id())
    return Opening(request, turn, Addition(tail, earlier, old), tail._replace(turns=past + earlier))


def without_history(history: History, request: Request) -> Flow[Opening]:
    """A stateless agent sends a request's messages as they are, and stores nothing."""
    if request.replace:
        raise unknown_turn()
    tail = yield from history.load()
    turn = Turn(new_turn_id(0), as_sent(request.messages), created_at=datetime.now(UTC))
    return Opening(request, turn, Addition(tail, []), tail._replace(turns=[]))


def for_answers(history: History, request: Request) -> Flow[Opening]:
    tail = yield from history.load()
    turn = approval.with_answers(history.latest(tail), request.answers or {})
    saved = turn.request or {}
    saved = {**saved, "schema": named_schema(saved["schema"])}
    return (yield from _around(history, turn, replace(request, **saved), tail))


def claimed(history: History, start: Opening) -> Flow[Opening]:
    """Store the answers, of which another caller may have stored some meanwhile."""
    while True:
        try:
            stored = yield from approval.claim(history, start.addition.basis, start.turn)
            break
        except StaleError:
            start = yield from for_answers(history, start.request)
    tail = yield from history.load()
    if not stored or tail.cursor.was_erased_since(start.past.cursor):
        raise approval.nothing_waits()
    turn = replace(start.turn, version=stored.version, request=stored.request)
    after = yield from _around(history, turn, start.request, tail)
    return replace(after, turn=replace(turn, version=new_id()))


def _around(history: History, turn: Turn, request: Request, tail: Tail) -> Flow[Opening]:
    past, replaced = tail, list[Turn]()
    if request.replace not in (None, turn.id):
        with suppress(RequestError):  # it has gone already
            tail = yield from history.load(request.replace)
            past, replaced = _split(history, tail, request.replace)
    past = past._replace(turns=[each for each in past.turns if each.id != turn.id])
    return Opening(request, turn, Addition(tail, [], turn, replaced), past)


def saved_request(request: Request, redactor: Redactor) -> dict[str, Any]:
    """What `for_answers` needs of it."""
    persona = request.persona and redactor.text(request.persona)
    texts = {"instructions": redactor.text(request.instructions), "persona": persona}
    return {**texts, "schema": schema_name(request.schema), "replace": request.replace}


def _split(history: History, tail: Tail, turn_id: str | None) -> tuple[Tail, list[Turn]]:
    """What comes before that turn, and the caller's turns from it on."""
    if turn_id is None:
        return tail, []
    if not history.log.store.can_trim:
        raise RequestError("replace: a custom store cannot remove a turn.")
    if (at := index_of(turn_id, tail.turns)) < 0 or tail.turns[at].member != history.member:
        raise unknown_turn()
    return tail.before(at), [turn for turn in tail.turns[at:] if turn.member == history.member]


def _interrupted(
    history: History, tail: Tail, question: BaseMessage, redactor: Redactor, config: RunnableConfig
) -> Turn | None:
    """The turn that this question continues: the user's latest, or one that a graph paused."""
    turn = history.latest(tail)
    if task := graph.task_in(config):
        turn = next((t for t in reversed(tail.turns) if graph.was_paused(t.messages, task)), turn)
    if turn and turn.status == "interrupted":
        return turn if redactor.message(question).content == turn.messages[0].content else None
    return None
