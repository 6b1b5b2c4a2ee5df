"""Copying the start of a conversation into a new one."""

from dataclasses import replace

from coldagent.conversation.calls import without_open_calls
from coldagent.conversation.header import ConversationHeader, Summary
from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.turn import StoredTurn, index_of, new_turn_id, placed
from coldagent.conversation.writing import change
from coldagent.errors import ConfigError, RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.transcript import unknown_turn
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, Write, mark_of

_RECORDS_BEYOND = 16


def fork(source: History, turn_id: str, target: History) -> Flow[None]:
    log = target.log
    if not log.store.can_trim:
        raise ConfigError("fork needs a built-in store.")
    # The target is read first, so that a user who is forgotten meanwhile gets no copy.
    basis = yield from log.head()
    original = yield from _up_to(source.log, turn_id)
    later = set[str]()
    for summary in original.header.summaries:
        # Summaries from version 0.1.0 have no position, only the id of their last turn.
        is_unplaced = not summary.end and index_of(summary.through, original.turns) < 0
        if is_unplaced and (yield from source.log.find(summary.through)) is not None:
            later.add(summary.through)

    def plan(now: Snapshot) -> Write:
        if now.length:
            raise RequestError("fork: the conversation `to` has turns already. Choose a new name.")
        if now.cursor.was_erased_since(basis.cursor):
            raise RequestError("fork: the conversation `to` was erased while it was being made.")
        copies = _copies(original.turns, now.first)
        turns, summaries = list(copies.values()), _summaries(original, copies, later)
        retention = original.retention._replace(bulky=()).counting(turns, None, now.first)
        header = ConversationHeader(
            retention=retention,
            summaries=summaries,
            revision=now.header.revision + 1,
            title=now.header.title,
            default_title=original.header.default_title,
            origin=turns[0].id,
            fell_back=original.header.fell_back or len(summaries) < len(original.header.summaries),
            threads=now.header.threads,
        )
        records = log.encoded(turns)
        return Write(
            now.cursor,
            records,
            log.encoded_header(header),
            at=now.first,
            ttl=target.policy.keys.ttl or retention.ttl,
            own=mark_of(records[-1]),
        )

    yield from change(log, basis, plan, log.head)


def _up_to(log: Log, turn_id: str) -> Flow[Snapshot]:
    """The conversation from its start to the end of that turn."""
    beyond = _RECORDS_BEYOND
    for _ in log.attempts():
        if (start := (yield from log.find(turn_id))) is None:
            break
        end = min(start + beyond, EVERYTHING)
        read = yield from log.fresh(EVERYTHING, lambda snapshot: True, end)
        at = index_of(turn_id, read.turns)
        if at >= 0 and read.turns[at].end < end:  # otherwise the turn may go on
            return read._replace(turns=read.turns[: at + 1])
        beyond *= 8
    raise unknown_turn()


def _copies(turns: list[StoredTurn], position: int) -> dict[str, StoredTurn]:
    """Each turn's copy, by the original's id.

    Copies get new ids, or undoing one would remove the facts learned from its original.
    They are private, or recall would quote each turn twice, and bring back a forgotten fact.
    """
    moved = placed(turns, position)
    ids = {turn.id: new_turn_id(turn.start) for turn in moved}
    return {
        turn.id: replace(
            turn,
            id=ids[turn.id],
            messages=without_open_calls(turn.messages),  # only the original can be approved
            request=None,
            is_private=True,
            window_from=ids.get(turn.window_from or ""),
            thread="",
            version=new_id(),
        )
        for turn in moved
    }


def _summaries(
    original: Snapshot, copies: dict[str, StoredTurn], later: set[str]
) -> tuple[Summary, ...]:
    """The summaries that cover nothing after the copied turns."""
    end = original.turns[-1].end
    kept = []
    for summary in original.header.summaries:
        if copy := copies.get(summary.through):
            kept.append(summary._replace(through=copy.id, end=copy.end))
        elif summary.through not in later and summary.end <= end:  # its turns have been trimmed
            kept.append(summary._replace(end=0))
    return tuple(kept)
