"""Which unfinished turns retention must spare."""

import time
from collections.abc import Iterable

from coldagent.conversation.header import Hold
from coldagent.conversation.log import Snapshot
from coldagent.conversation.pending_write import Layout
from coldagent.conversation.turn import StoredTurn

CONTINUE_SECONDS = 15 * 60
"""For how long after its latest step the same question continues an unfinished turn."""


def retry_deadline(turn: StoredTurn) -> float:
    """The Unix time until which asking the same question continues this turn."""
    if not turn.created_at:
        return 0
    return turn.created_at.timestamp() + turn.duration + CONTINUE_SECONDS


def live(holds: Iterable[Hold]) -> list[Hold]:
    return [hold for hold in holds if hold.until is None or hold.until > time.time()]


def holds_for_waiting(turns: Iterable[StoredTurn]) -> tuple[Hold, ...]:
    """A hold for each turn that awaits approval. A waiting edit holds the whole log."""
    return tuple(
        Hold(turn.id, turn.member, 0 if turn.request.get("replace") else turn.start, None)
        for turn in turns
        if turn.request
    )


def holds_after(
    now: Snapshot, layout: Layout, will_replace: bool, is_shared: bool
) -> tuple[Hold, ...]:
    """The conversation's holds once this write is applied."""
    turn, start = layout.turn, layout.written[0].start
    ended = {each.id for each in (*layout.removed, turn)}
    holds = {}
    for hold in live(now.header.holds):
        if hold.turn_id not in ended:  # a later turn may have moved as far back as `start`
            holds[hold.turn_id] = hold._replace(keep_from=min(hold.keep_from, start))
    # An unshared conversation needs no hold for a retry: it is trimmed only by the user's next
    # question, after which the turn cannot be retried anyway.
    if turn.status != "complete" and (will_replace or is_shared):
        keep_from = 0 if will_replace else turn.start
        holds[turn.id] = Hold(turn.id, turn.member, keep_from, retry_deadline(turn))
    for hold in holds_for_waiting([*layout.unchanged, *layout.written]):
        holds[hold.turn_id] = hold
    return tuple(holds.values())
