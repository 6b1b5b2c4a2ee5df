"""Answering the calls that a stored turn waits on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage

from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.calls import (
    Call,
    delegate_steps,
    paused_delegate,
    pending_in,
    stand_in,
    unstarted,
    waiting,
    with_notes,
)
from coldagent.memory.history import History
from coldagent.memory.keeper import Addition
from coldagent.memory.log import Tail
from coldagent.memory.turns import Turn
from coldagent.messages import with_content
from coldagent.stores.codec import new_id
from coldagent.tools.results import failure

Answers = Mapping[str, bool | str]
_ANSWERED = "This call has its answer, and waits for the other calls' answers."
UNANSWERED = "They sent another message instead."


def nothing_waits() -> RequestError:
    return RequestError(
        "No call with that id waits for this user in this conversation. It may have been answered "
        "already; memory.turns shows its outcome, or that the outcome is unknown."
    )


def with_answers(turn: Turn | None, answers: Answers) -> Turn:
    known = {call.id for call in pending_in(turn)}
    if turn is None or not known.issuperset(answers):
        raise nothing_waits()
    return replace(turn, messages=_answered(turn.messages, answers))


def claim(history: History, tail: Tail, answered: Turn) -> Flow[Turn | None]:
    """Store the answers. Of callers that race, all but one get a `StaleError`.

    Once every call is answered, the approved ones are stored as started before they start. If this
    process dies, their outcome is then unknown, and no one can run them again.
    """
    new = replace(answered, version=new_id())
    if not waiting(steps := list(new.messages)):
        for at, call in unstarted(steps).items():
            steps[at] = declined(call, steps[at]) or stand_in(call, "started")
        new = replace(new, messages=steps, request=None)
    return new if (yield from history.save(Addition(tail, [new], replaces=[answered]))) else None


def decline_all(history: History, tail: Tail, turn: Turn) -> Flow[None]:
    steps = list(turn.messages)
    for at, call in unstarted(steps).items():
        steps[at] = _declined(call, UNANSWERED)
    new = replace(turn, messages=steps, request=None, version=new_id())
    yield from history.save(Addition(tail, [new], replaces=[turn]))


def declined(call: Call, result: BaseMessage) -> BaseMessage | None:
    answer = result.response_metadata.get("answer", True)
    return None if answer is True else _declined(call, answer or "")


def _declined(call: Call, reason: str) -> BaseMessage:
    message = failure(call, f"The user declined this call. {reason}".rstrip())
    return with_notes(message, progress="not run")


def _answered(
    steps: Sequence[BaseMessage], answers: Answers, prefix: str = ""
) -> list[BaseMessage]:
    changed = list(steps)
    for at, call in unstarted(steps).items():
        if inner := delegate_steps(steps[at]):
            changed[at] = paused_delegate(call, _answered(inner, answers, f"{prefix}{call['id']}/"))
        elif (id_ := prefix + call["id"]) in answers:
            changed[at] = with_content(with_notes(steps[at], answer=answers[id_]), _ANSWERED)
    return changed
