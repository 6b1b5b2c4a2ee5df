"""Applying the user's approvals and declines to the calls that a stored turn waits on.

`Toolbox.verdict` decides which calls need approval, and `ToolRounds` runs the approved ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage

from coldagent.conversation.calls import (
    Call,
    are_plainly_finished,
    needs_answer,
    pending,
    with_calls,
    without_open_calls,
)
from coldagent.conversation.turn import StoredTurn
from coldagent.errors import RequestError

Answers = Mapping[str, bool | str]
"""For each call's id: True to approve it, and False or a reason to decline it."""


def nothing_waits() -> RequestError:
    return RequestError(
        "No call with that id waits for this user in this conversation. It may have been answered "
        "already; memory.turns shows its outcome, or that the outcome is unknown."
    )


def turn_waiting_for(answers: Answers, turns: Sequence[StoredTurn]) -> StoredTurn:
    for turn in turns:
        if {call.id for call in turn.pending}.issuperset(answers):
            return turn
    raise nothing_waits()


def answered(steps: Sequence[BaseMessage], answers: Answers) -> list[BaseMessage]:
    """The steps with each answered call marked as approved or declined. Nothing runs yet."""

    def answer(call: Call) -> Call:
        if not (needs_answer(call) and call.id in answers):
            return call
        if (given := answers[call.id]) is True:
            return replace(call.moved_to("approved"), user_approved=True)
        return call.declined(given or "")

    return with_calls(steps, answer)


def declined_by_a_new_message(steps: Sequence[BaseMessage]) -> list[BaseMessage]:
    reasons = {call.id: "They sent another message instead." for call in pending(steps)}
    return without_open_calls(answered(steps, reasons))


def reopened(steps: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Make approved calls wait again, for a turn that ended before they could start."""

    def wait_again(call: Call) -> Call:
        if call.state != "approved":
            return call
        return call.skipped() if call.delegate_steps else call.moved_to("waiting")

    if are_plainly_finished(steps) or pending(steps):
        return list(steps)
    return with_calls(steps, wait_again)
