"""Tool calls without a result yet. A stand-in holds each one's place, and says how far it got."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict

from coldagent.memory.turns import Turn
from coldagent.messages import calls_of
from coldagent.response import PendingCall

Call = Mapping[str, Any]
Progress = Literal["not run", "waiting", "started"]

_STAND_INS: dict[Progress, str] = {
    "not run": "This call was not run, because the turn was interrupted.",
    "waiting": "This call has not run, because it needs the user's approval.",
    "started": "The turn was interrupted while this call ran, so its outcome is unknown. It may "
    "have taken effect, and will not be run again.",
}


def stand_in(call: Call, progress: Progress, **notes: object) -> BaseMessage:
    return ToolMessage(
        f"Error: {_STAND_INS[progress]}",
        status="error",
        tool_call_id=call["id"],
        name=call["name"],
        response_metadata={"progress": progress, **notes},
    )


def with_notes(message: BaseMessage, **notes: object) -> BaseMessage:
    return message.model_copy(update={"response_metadata": message.response_metadata | notes})


def has_not_run(result: BaseMessage) -> bool:
    return result.response_metadata.get("progress") in ("not run", "waiting")


def calls_in(steps: Sequence[BaseMessage]) -> Iterator[tuple[int, Call]]:
    """Each call, with the index of its result."""
    for at, step in enumerate(steps):
        yield from enumerate(calls_of(step), at + 1)


def unstarted(steps: Sequence[BaseMessage]) -> dict[int, Call]:
    """The latest round's calls that have not run, by the index of their result."""
    latest = max((at for at, step in enumerate(steps) if calls_of(step)), default=0)
    later = ((at, call) for at, call in calls_in(steps) if latest < at < len(steps))
    return {at: call for at, call in later if has_not_run(steps[at])}


def delegate_steps(result: BaseMessage) -> list[BaseMessage]:
    """Where a call to another agent waits on that agent's calls: its steps so far."""
    return messages_from_dict(result.response_metadata.get("delegate", ()))


def paused_delegate(call: Call, steps: Sequence[BaseMessage]) -> BaseMessage:
    return stand_in(call, "waiting", delegate=[message_to_dict(step) for step in steps])


def waiting(steps: Sequence[BaseMessage], prefix: str = "") -> list[PendingCall]:
    """The calls that no one has approved or declined."""
    found = []
    for at, call in unstarted(steps).items():
        notes, id_ = steps[at].response_metadata, prefix + call["id"]
        if "delegate" in notes:
            found += waiting(delegate_steps(steps[at]), f"{id_}/")
        elif notes["progress"] == "waiting" and "answer" not in notes:
            found.append(PendingCall(id_, call["name"], call["args"]))
    return found


def pending_in(turn: Turn | None) -> list[PendingCall]:
    return waiting(turn.messages) if turn and turn.request else []
