"""Joining two copies of a conversation: the stored one, and one from an export."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from coldagent.conversation.calls import Call, all_calls, calls_in, with_calls
from coldagent.conversation.header import Summary
from coldagent.conversation.turn import StoredTurn, index_of, position_in

# Both are in order of progress: a call or a turn never goes back to an earlier entry.
_CALL_STATES = ("waiting", "approved", "not run", "declined", "started", "failed", "done")
_STATUSES = ("interrupted", "stopped", "complete")


class Copy(NamedTuple):
    """A copy is the stored or the exported version of a conversation."""

    turns: list[StoredTurn]
    summaries: Sequence[Summary]
    origin: str


def merged_turns(
    stored: list[StoredTurn], exported: list[StoredTurn], was_trimmed: bool
) -> list[StoredTurn]:
    """The turns of both, each in its latest state. A stored turn that stays is the same object."""
    ours, theirs = ({turn.id: turn for turn in side} for side in (stored, exported))
    latest = theirs | ours
    replaced: set[str] = set()
    for id_ in ours.keys() & theirs.keys():
        old, new = theirs[id_], ours[id_]
        if is_further_on(old, new):
            old, new = new, old
            latest[id_] = replace(new, metadata=new.metadata | old.metadata)
        if old.request and new.status == "complete":  # an edit that waited has taken effect
            replaced.add(old.request.get("replace") or "")
    only_ours = [turn for turn in stored if turn.id not in theirs]
    only_theirs = [turn for turn in exported if turn.id not in ours]
    for own, others in (only_ours, only_theirs), (only_theirs, only_ours):
        for turn in own:
            if turn.id in replaced or (turn.request and _was_answered_in(others, turn)):
                del latest[turn.id]
            elif turn.request and _is_overtaken(turn, others):
                latest[turn.id] = _no_longer_waiting(turn)
    for turn in only_theirs:
        if turn.request and was_trimmed and stored and _time(turn) < _time(stored[0]):
            latest[turn.id] = _no_longer_waiting(turn)
    return [latest[turn.id] for turn in _in_order(stored, exported) if turn.id in latest]


def is_further_on(turn: StoredTurn, other: StoredTurn) -> bool:
    """Whether `turn` is a later state of `other`, which has the same id."""
    if other.status == "complete":
        return False
    calls, others = _progress(turn.messages), _progress(other.messages)
    if len(calls) < len(others) or any(a < b for a, b in zip(calls, others, strict=False)):
        return False
    if calls != others:
        return True
    if turn.status != other.status:
        return _STATUSES.index(turn.status) > _STATUSES.index(other.status)
    return turn.duration > other.duration


def merged_summaries(stored: Copy, exported: Copy, turns: list[StoredTurn]) -> list[Summary]:
    """Summaries for the merged turns, such that every fact is in the last one or after it."""
    ours, theirs = _summaries_in(stored, turns), _summaries_in(exported, turns)
    if not (stored.turns and exported.turns):
        return ours or theirs
    older, newer = sorted((stored, exported), key=lambda copy: _start_of(copy, turns))
    if _share_a_past(older, newer):
        is_newer = theirs and (not ours or theirs[-1].end > ours[-1].end)
        return theirs if is_newer else ours
    # Neither summary knows of the other copy's turns, so those that are kept are summarised again.
    start = _start_of(newer, turns)
    before = [each for each in _summaries_in(older, turns) if each.end <= start]
    trimmed = [each for each in newer.summaries if index_of(each.through, newer.turns) < 0]
    if not trimmed:
        return before
    last = before[-1] if before else Summary("", "")
    added = trimmed[-1]
    members = tuple(sorted({*last.members, *added.members}))
    return [last._replace(text=f"{last.text}\n{added.text}".strip(), members=members)]


def _progress(steps: Sequence[BaseMessage]) -> list[tuple[int, list[Any]]]:
    """How far each call has got, paired with the progress of its delegate's calls."""
    return [(_stage(call), _progress(call.delegate_steps)) for call in calls_in(steps)]


def _stage(call: Call) -> int:
    return _CALL_STATES.index("not run" if call.was_skipped else call.state)


def _was_answered_in(others: list[StoredTurn], turn: StoredTurn) -> bool:
    """Whether a call that it waits for is in another turn, as after an edit or a regeneration."""
    ids = {call.id for each in others for call in all_calls(each.messages, f"{each.id}.")}
    return any(call.is_open and call.id in ids for call in all_calls(turn.messages))


def _is_overtaken(turn: StoredTurn, others: list[StoredTurn]) -> bool:
    """Whether its user went on in the other copy, where the call was then answered or dropped."""
    return any(each.member == turn.member and _time(each) > _time(turn) for each in others)


def _no_longer_waiting(turn: StoredTurn) -> StoredTurn:
    """The turn with its open calls marked as started, since they may have run elsewhere."""
    steps = with_calls(turn.messages, lambda c: c.moved_to("started") if c.is_open else c)
    return replace(turn, messages=steps, request=None, version="")


def _in_order(stored: list[StoredTurn], exported: list[StoredTurn]) -> list[StoredTurn]:
    """Each copy keeps its order. Between two turns that both have, the others go by time."""
    places = {turn.id: at for at, turn in enumerate(stored)}
    turns: list[StoredTurn] = []
    missing: list[StoredTurn] = []
    done = 0
    for turn in exported:
        if (at := places.get(turn.id)) is None:
            missing.append(turn)
        elif at >= done:
            turns += [*heapq.merge(missing, stored[done:at], key=_time), stored[at]]
            missing, done = [], at + 1
    return [*turns, *heapq.merge(missing, stored[done:], key=_time)]


def _time(turn: StoredTurn) -> float:
    return turn.created_at.timestamp() if turn.created_at else 0


def _start_of(copy: Copy, turns: list[StoredTurn]) -> int:
    ids = {turn.id for turn in copy.turns}
    return next((turn.start for turn in turns if turn.id in ids), 0)


def _summaries_in(copy: Copy, turns: list[StoredTurn]) -> list[Summary]:
    """The copy's summaries, with their ends as positions among the merged turns.

    A summary of turns that have been trimmed ends where its copy starts.
    """
    ends, start = {turn.id: turn.end for turn in turns}, _start_of(copy, turns)
    before = next((turn for turn in turns if turn.end == start), None)
    summaries = []
    for summary in copy.summaries:
        if before and summary.through not in ends:
            summaries.append(summary._replace(through=before.id, end=before.end))
        else:
            summaries.append(summary._replace(end=ends.get(summary.through, 0)))
    return summaries


def _share_a_past(older: Copy, newer: Copy) -> bool:
    """Whether `newer` grew out of `older`, rather than beginning on its own."""
    known = {turn.id for turn in newer.turns} | {each.through for each in newer.summaries}
    if any(turn.id in known for turn in older.turns):
        return True
    if older.origin and newer.origin:
        return older.origin == newer.origin
    # Older versions recorded no origin. A turn's id tells about where it was written.
    return (position_in(newer.turns[0].id) or 0) > (position_in(older.turns[-1].id) or 0)
