"""Where a turn begins: on a new question, in place of an old turn, or where one left off."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation.calls import (
    calls_in,
    has_approved_effect,
    latest_round,
    without_open_calls,
)
from coldagent.conversation.holds import retry_deadline
from coldagent.conversation.log import Snapshot
from coldagent.conversation.pending_write import PendingWrite, StaleError, approved_parts
from coldagent.conversation.turn import StoredTurn, as_sent, index_of, new_turn_id
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.transcript import unknown_turn
from coldagent.request import Request
from coldagent.stores.codec import new_id
from coldagent.text.fingerprints import is_same
from coldagent.text.redaction import Redactor
from coldagent.turn import approval, graph
from coldagent.turn.resent import follow_transcript
from coldagent.turn.schema import named_schema, schema_name
from coldagent.turn.state import TurnState, tool_steps


@dataclass
class TurnStart:
    """A turn start holds the request, history and earlier steps that a turn begins with."""

    request: Request
    turn: StoredTurn
    """The turn's id, time and metadata. Its messages are in `state`."""
    state: TurnState
    pending_write: PendingWrite
    past: Snapshot
    """The conversation that the turn follows."""
    borrowed: int = 0
    """How many of its first steps are those of the turn that it regenerates."""
    task: str | None = None
    """The LangGraph task that asked the question. A resumed graph asks it again."""


def for_question(
    history: History,
    request: Request,
    redactor: Redactor,
    config: RunnableConfig,
    writes: bool,
    delegated_steps: Sequence[BaseMessage] = (),
) -> Flow[TurnStart]:
    """Start a turn on a question. A delegate that paused gets its `delegated_steps` back."""
    given, task, thread = request, graph.task_in(config), graph.thread_in(config)
    for _ in history.log.attempts():
        snapshot, earlier, replaces = yield from follow_transcript(
            history, given, redactor, thread, writes
        )
        request = given if replaces == given.replace else replace(given, replace=replaces)
        past, replaced = _split(history, snapshot, request.replace)
        position = snapshot.cursor.end + sum(len(each.messages) for each in earlier)
        (turn,) = history.turns_from(
            request.messages[-1:], position, datetime.now(request.timezone)
        )
        turn.thread = thread
        own = history.own_turns(snapshot)
        paused = _paused(own, task, delegated_steps)
        old = paused
        if not old and not earlier:
            old = retried(own, turn.messages[0])
        unanswered = [each for each in own if each.request and each is not old]
        if not (writes and unanswered):
            break
        with suppress(StaleError):
            yield from _end_waiting(history, snapshot, unanswered[0], unanswered[0] in replaced)

    question, metadata = turn.messages, redactor.value(request.metadata or {})
    replaced = [each for each in replaced if each is not old]
    borrowed = []
    if replaced and replaced[0].id == request.replace and _has_question(replaced[0], question[0]):
        borrowed = _approved_steps(replaced[0])
    if old:
        turn = old
    elif replaced:
        turn.id = new_turn_id(replaced[0].start)
        turn.fingerprint = replaced[0].fingerprint if borrowed else ""
    if delegated_steps:
        state = delegated(question, delegated_steps)
    elif paused:
        state = TurnState(question, borrowed + paused.messages[1:], len(borrowed))
    else:
        steps = borrowed + (steps_that_ran(old) if old else [])
        state = TurnState(question, steps, len(steps))
    # A regenerated or edited turn stays private.
    is_private = request.is_private or any(each.is_private for each in (turn, *replaced[:1]))
    is_private |= bool(config.get("configurable", {}).get("private"))
    turn = replace(turn, metadata=turn.metadata | metadata, is_private=is_private)
    pending_write = PendingWrite(snapshot, earlier, old, replaced)
    return TurnStart(
        request,
        turn,
        state,
        pending_write,
        _past(past, pending_write, state),
        borrowed=len(borrowed),
        task=task,
    )


def without_history(
    history: History, request: Request, delegated_steps: Sequence[BaseMessage]
) -> Flow[TurnStart]:
    """A stateless agent sends a request's messages as they are, and stores nothing."""
    if request.replace:
        raise unknown_turn()
    snapshot = yield from history.load()
    state = delegated(as_sent(request.messages), delegated_steps)
    turn = StoredTurn(new_turn_id(0), state.question, created_at=datetime.now(UTC))
    return TurnStart(request, turn, state, PendingWrite(snapshot, []), snapshot._replace(turns=[]))


def for_answers(history: History, request: Request) -> Flow[TurnStart]:
    """Continue the turn whose waiting calls the request approves or declines."""
    answers = request.answers or {}
    snapshot = yield from history.load()
    waiting = approval.turn_waiting_for(answers, history.own_turns(snapshot))
    saved = dict(waiting.request or {})
    if waiting.created_at:
        saved["timezone"] = waiting.created_at.tzinfo
    inherited = saved.pop("inherited", 0)
    is_regenerated = saved.pop("regenerates", False)
    saved.pop("task", None)
    saved["schema"] = named_schema(saved["schema"])
    request = replace(request, **saved)
    past, replaced = snapshot, list[StoredTurn]()
    if request.replace:
        with suppress(RequestError):  # the turn to replace is already gone
            snapshot = yield from history.load(request.replace)
            past, replaced = _split(history, snapshot, request.replace)
    turn = approval.turn_waiting_for(answers, history.own_turns(snapshot))
    replaced = [each for each in replaced if each.start < turn.start]
    borrowed = _approved_steps(replaced[0]) if replaced and is_regenerated else []
    steps = borrowed + approval.answered(turn.messages[1:], answers)
    state = TurnState(turn.messages[:1], steps, len(borrowed) + inherited)
    pending_write = PendingWrite(snapshot, [], turn, replaced)
    return TurnStart(
        request,
        turn,
        state,
        pending_write,
        _past(past, pending_write, state),
        borrowed=len(borrowed),
    )


def saved_request(start: TurnStart, redactor: Redactor) -> dict[str, Any]:
    """What `for_answers` needs in order to go on."""
    request = start.request
    saved = {
        "instructions": redactor.text(request.instructions),
        "persona": redactor.text(request.persona) if request.persona else request.persona,
        "schema": schema_name(request.schema),
        "replace": request.replace,
    }
    if inherited := start.state.inherited - start.borrowed:
        saved["inherited"] = inherited
    if start.borrowed:
        saved["regenerates"] = True
    if start.task:
        saved["task"] = start.task
    return saved


def delegated(question: list[BaseMessage], steps: Sequence[BaseMessage]) -> TurnState:
    """Build a delegate's state. A skipped last round means that the parent is being retried."""
    is_retry = any(call.was_skipped for call in latest_round(steps))
    return TurnState(question, list(steps), len(steps) if is_retry else 0)


def _split(
    history: History, snapshot: Snapshot, turn_id: str | None
) -> tuple[Snapshot, list[StoredTurn]]:
    """What comes before that turn, and the caller's turns from it on."""
    if turn_id is None:
        return snapshot, []
    if not history.log.store.can_trim:
        raise RequestError("replace: a custom store cannot remove a turn.")
    if (at := index_of(turn_id, snapshot.turns)) < 0 or snapshot.turns[at].member != history.member:
        raise unknown_turn()
    later = [turn for turn in snapshot.turns[at:] if turn.member == history.member]
    thread = later[0].thread  # other threads that share the conversation keep their turns
    return snapshot.before(at), [turn for turn in later if not thread or turn.thread == thread]


def _past(before: Snapshot, pending_write: PendingWrite, state: TurnState) -> Snapshot:
    """The history as it will be once the turn is stored."""
    old = pending_write.continues
    if not (old or pending_write.replaces or pending_write.turns):
        return before
    turns = [turn for turn in before.turns if turn is not old]
    window_from = turns[-1].window_from if turns else None
    for part in approved_parts(pending_write.replaces, state.steps):
        turns.append(replace(part, window_from=window_from))
    gone = {turn.id for turn in pending_write.replaces}
    profile = before.profile.without_facts(lambda fact: fact.turn_id in gone)
    return before._replace(turns=[*turns, *pending_write.turns], profile=profile)


def _paused(
    turns: list[StoredTurn], task: str | None, delegated_steps: Sequence[BaseMessage]
) -> StoredTurn | None:
    """The turn that waits for this graph task, or whose steps a parent agent has handed back."""
    if not (task or delegated_steps):
        return None
    ids = {call.id for call in calls_in(delegated_steps)}
    for turn in reversed(turns):
        if task and turn.request and turn.request.get("task") == task:
            return turn
        if turn.status == "interrupted":
            calls = calls_in(turn.messages, turn.id)
            if any(call.id in ids or (task and call.task == task) for call in calls):
                return turn
    return None


def retried(turns: list[StoredTurn], question: BaseMessage) -> StoredTurn | None:
    """The turn that was asked last, if it is unfinished and this question repeats it in time."""
    unfinished = [turn for turn in turns if turn.status != "complete" and turn.created_at]
    if not unfinished:
        return None
    turn = max(reversed(unfinished), key=_asked_at)
    # A turn can be stored after this one and yet have been asked before it.
    later = turns[index_of(turn.id, turns) + 1 :]
    if any(_asked_at(each) > _asked_at(turn) for each in later):
        return None
    if turn.status == "stopped" and not tool_steps(turn.messages):
        return None
    return turn if time.time() < retry_deadline(turn) and _has_question(turn, question) else None


def _asked_at(turn: StoredTurn) -> float:
    return turn.created_at.timestamp() if turn.created_at else 0


def _has_question(turn: StoredTurn, question: BaseMessage) -> bool:
    return is_same(question.content, turn.messages[0].content, turn.fingerprint)


def _approved_steps(turn: StoredTurn) -> list[BaseMessage]:
    """A turn's steps if an approved call ran in it, since that must not happen again."""
    return steps_that_ran(turn) if any(map(has_approved_effect, calls_in(turn.messages))) else []


def steps_that_ran(turn: StoredTurn) -> list[BaseMessage]:
    """The turn's tool steps. A last round in which nothing ran is left out, to be asked again."""
    steps = without_open_calls(tool_steps(turn.messages))
    last = latest_round(steps)
    if last and all(call.was_skipped and not call.delegate_steps for call in last):
        return steps[: last[0].at - 1]
    return steps


def _end_waiting(
    history: History, snapshot: Snapshot, turn: StoredTurn, is_replaced: bool
) -> Flow[None]:
    end = without_open_calls if is_replaced else approval.declined_by_a_new_message
    ended = replace(turn, messages=end(turn.messages), request=None, version=new_id())
    yield from history.save(PendingWrite(snapshot, [ended], continues=turn, trims=False))
