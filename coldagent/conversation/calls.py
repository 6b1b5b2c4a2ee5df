"""A turn's tool calls, and the state of each.

A call's state is stored in its result message, under `response_metadata["call"]`. Until the call
has a real result, that message holds a text which tells the model how far the call got.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict

from coldagent.messages.content import calls_of, text_of
from coldagent.response import CallState, PendingCall, TurnCall
from coldagent.text.fingerprints import is_same

_NOT_RUN = "This call was not run, because the turn was interrupted."
_DECLINED = "The user declined this call."
_TOLD_TO_THE_MODEL: dict[CallState, str] = {
    "waiting": "This call has not run, because it needs the user's approval.",
    "approved": "This call has its answer, and waits for the other calls' answers.",
    "started": "This call has started, and its outcome is unknown: it is still running, or its "
    "turn was interrupted. It may have taken effect, and will not be run again.",
}
_OPTIONAL_FIELDS = "user_approved", "was_skipped", "fingerprint", "task", "pauses"


@dataclass(frozen=True)
class Call:
    """A tool call that the model made, and what has become of it."""

    id: str
    """Our own id, since some providers give every call the same one."""
    provider_id: str
    name: str
    arguments: Any
    """The real arguments while the call can still run. Afterwards they may be redacted."""
    at: int
    """The index of its result among the turn's steps."""
    state: CallState
    result: BaseMessage | None = None
    """None while it has no outcome."""
    user_approved: bool = False
    was_skipped: bool = False
    """Whether it counts as failed only because the turn ended before it could run."""
    fingerprint: str = ""
    """A fingerprint of the real arguments, if redaction changes them."""
    delegate_steps: Sequence[BaseMessage] = ()
    """For a call to another agent: that agent's steps, if one of them needed approval."""
    task: str | None = None
    """The LangGraph task that it waits for, after its tool called `interrupt()`."""
    pauses: int = 0
    """How often its tool has called `interrupt()`."""

    @property
    def as_asked(self) -> dict[str, Any]:
        """The call in LangChain's form."""
        return {"id": self.provider_id, "name": self.name, "args": self.arguments}

    @property
    def is_open(self) -> bool:
        """Whether it has not run, and still may."""
        return self.state in ("waiting", "approved")

    @property
    def has_run(self) -> bool:
        return not (self.is_open or self.was_skipped or self.state == "declined")

    def is_repeated_by(self, later: "Call") -> bool:
        return self.name == later.name and is_same(
            later.arguments, self.arguments, self.fingerprint
        )

    def moved_to(self, state: CallState) -> Self:
        """A copy in that state, without a result."""
        return replace(self, state=state, result=None, was_skipped=False, task=None)

    def finished(self, result: BaseMessage) -> Self:
        state: CallState = "failed" if getattr(result, "status", None) == "error" else "done"
        return replace(self.moved_to(state), result=result)

    def declined(self, reason: str) -> Self:
        result = self._error(f"{_DECLINED} {reason}".rstrip())
        return replace(self.moved_to("declined"), result=result)

    def skipped(self) -> Self:
        return replace(self.finished(self._error(_NOT_RUN)), was_skipped=True)

    def message(self) -> BaseMessage:
        """The result message, with this record in it."""
        record: dict[str, Any] = {"id": self.id, "state": self.state}
        record |= {name: getattr(self, name) for name in _OPTIONAL_FIELDS if getattr(self, name)}
        if self.is_open and self.fingerprint:
            record["arguments"] = self.arguments
        if self.delegate_steps:
            record["delegate"] = [message_to_dict(step) for step in self.delegate_steps]
        result = self.result or self._error(_TOLD_TO_THE_MODEL[self.state])
        metadata = {**result.response_metadata, "call": record}
        return result.model_copy(
            update={"tool_call_id": self.provider_id, "response_metadata": metadata}
        )

    def _error(self, text: str) -> BaseMessage:
        return ToolMessage(
            f"Error: {text}", status="error", tool_call_id=self.provider_id, name=self.name
        )


def calls_in(steps: Sequence[BaseMessage], id_prefix: str = "") -> list[Call]:
    """The calls that these steps make. Imported ones have no id of ours, and get their index."""
    calls = []
    for at, step in enumerate(steps):
        if not (made := calls_of(step)):
            continue
        results = _results_after(steps, at)
        for number, asked in enumerate(made):
            indices = results.get(asked["id"])
            index = indices.pop(0) if indices else -1
            call = Call(
                id=f"{id_prefix}{at}.{number}",
                provider_id=asked["id"],
                name=asked["name"],
                arguments=asked["args"],
                at=index,
                state="started",
            )
            calls.append(_with_record(call, steps[index]) if index >= 0 else call)
    return calls


def all_calls(steps: Sequence[BaseMessage], id_prefix: str = "") -> Iterator[Call]:
    """The steps' calls, each followed by the calls of the delegate that it asked."""
    for call in calls_in(steps, id_prefix):
        yield call
        yield from all_calls(call.delegate_steps, f"{call.id}/")


def latest_round(steps: Sequence[BaseMessage]) -> list[Call]:
    start = max((at for at, step in enumerate(steps) if calls_of(step)), default=0)
    return [call for call in calls_in(steps) if call.at > start]


def with_calls(steps: Sequence[BaseMessage], change: Callable[[Call], Call]) -> list[BaseMessage]:
    """The steps with each call changed. A delegate's calls are changed before the call to it."""
    changed = list(steps)
    for call in calls_in(steps):
        new = call
        if call.delegate_steps:
            new = replace(call, delegate_steps=tuple(with_calls(call.delegate_steps, change)))
            if new.is_open:  # it waits for as long as one of the delegate's calls does
                new = new.moved_to("waiting" if pending(new.delegate_steps) else "approved")
        if (new := change(new)) != call and call.at >= 0:
            changed[call.at] = new.message()
    return changed


def without_open_calls(steps: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The steps with their open calls skipped, for when no one can approve them any more."""
    return with_calls(steps, lambda call: call.skipped() if call.is_open else call)


def are_plainly_finished(steps: Sequence[BaseMessage]) -> bool:
    """Whether every call has started or ended, with nothing else on record. It is cheap to ask."""
    for step in steps:
        if step.type == "tool":
            record = step.response_metadata.get("call")
            if not (type(record) is dict and len(record) == 2):
                return False
            if record.get("state") not in ("started", "done", "failed"):
                return False
    return True


def needs_answer(call: Call) -> bool:
    return call.state == "waiting" and not (call.delegate_steps or call.task)


def pending(steps: Sequence[BaseMessage]) -> list[PendingCall]:
    """The calls that no one has approved or declined."""
    if are_plainly_finished(steps):
        return []
    waiting = filter(needs_answer, all_calls(steps))
    return [PendingCall(call.id, call.name, call.arguments) for call in waiting]


def has_approved_effect(call: Call) -> bool:
    """Whether it, or a call of its delegate, ran with the user's approval."""
    calls = call, *all_calls(call.delegate_steps)
    return any(each.user_approved and each.has_run for each in calls)


def listed(steps: Sequence[BaseMessage], turn_id: str) -> list[TurnCall]:
    """The calls as an app sees them. A repeat that reused an earlier result is listed once."""
    found: dict[str, TurnCall] = {}
    for call in all_calls(steps, f"{turn_id}."):
        result = text_of(call.result) if call.result else None
        if result and call.state != "done":
            result = result.removeprefix("Error: ").removeprefix(_DECLINED).strip() or None
        found[call.id] = TurnCall(call.id, call.name, call.arguments, result, call.state)
    return list(found.values())


def _results_after(steps: Sequence[BaseMessage], at: int) -> dict[str, list[int]]:
    """The indices of the results for each call id, in order, since calls may share an id."""
    results: dict[str, list[int]] = {}
    for index in range(at + 1, len(steps)):
        if not isinstance(step := steps[index], ToolMessage):
            break
        results.setdefault(step.tool_call_id, []).append(index)
    return results


def _with_record(call: Call, result: BaseMessage) -> Call:
    record = result.response_metadata.get("call")
    if not (isinstance(record, Mapping) and "state" in record):
        return _without_record(call, result)
    return replace(
        call,
        id=record["id"],
        state=record["state"],
        result=None if record["state"] in _TOLD_TO_THE_MODEL else result,
        arguments=record.get("arguments", call.arguments),
        delegate_steps=tuple(messages_from_dict(record.get("delegate", ()))),
        **{name: record[name] for name in _OPTIONAL_FIELDS if name in record},
    )


def _without_record(call: Call, result: BaseMessage) -> Call:
    """An imported call, or one from version 0.2.0.

    That version kept a call's state in several keys, and named a waiting call by the provider's id.
    """
    old = result.response_metadata
    call = replace(call, pauses=old.get("pauses", 0))
    if "progress" not in old:
        return call.finished(result)
    if old["progress"] == "started":
        return call
    if "task" in old:
        return replace(call, state="waiting", task=old["task"])
    if old["progress"] == "not run":
        is_declined = _DECLINED in text_of(result)
        return replace(call, state="declined", result=result) if is_declined else call.skipped()
    call = replace(call, id=call.provider_id, state="waiting")
    if "delegate" in old:
        steps = with_calls(
            messages_from_dict(old["delegate"]),
            lambda inner: replace(inner, id=f"{call.id}/{inner.id}"),
        )
        return replace(
            call, state="waiting" if pending(steps) else "approved", delegate_steps=tuple(steps)
        )
    if old.get("answer") is True:
        return replace(call, state="approved", user_approved=True)
    return call.declined(old["answer"] or "") if "answer" in old else call
