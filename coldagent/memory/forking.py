"""Copying the start of a conversation into a new one."""

from dataclasses import replace

from coldagent.conversation.calls import without_open_calls
from coldagent.conversation.header import ConversationHeader, Summary
from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import StoredTurn, index_of, new_turn_id, placed
from coldagent.conversation.writing import change
from coldagent.errors import ConfigError, RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.transcript import unknown_turn
from coldagent.stores.codec import new_id
from coldagent.stores.contract import Write, mark_of


def fork(source: History, turn_id: str, target: History) -> Flow[None]:
    log = target.log
    if not log.store.can_trim:
        raise ConfigError("fork needs a built-in store.")
    # The target is read first, so that a user who is forgotten meanwhile gets no copy.
    basis = yield from log.head()
    original = yield from source.log.whole()
    count = index_of(turn_id, original.turns) + 1
    if not count:
        raise unknown_turn()

    def plan(now: Snapshot) -> Write:
        if now.length:
            raise RequestError("fork: the conversation `to` has turns already. Choose a new name.")
        if now.cursor.was_erased_since(basis.cursor):
            raise RequestError("fork: the conversation `to` was erased while it was being made.")
        copies = _copies(original.turns[:count], now.first)
        turns, summaries = list(copies.values()), _summaries(original, copies)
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


def _summaries(original: Snapshot, copies: dict[str, StoredTurn]) -> tuple[Summary, ...]:
    """The summaries that cover nothing after the copied turns."""
    later = {turn.id for turn in original.turns[len(copies) :]}
    end = original.turns[len(copies) - 1].end
    kept = []
    for summary in original.header.summaries:
        if copy := copies.get(summary.through):
            kept.append(summary._replace(through=copy.id, end=copy.end))
        elif summary.through not in later and summary.end <= end:  # its turns have been trimmed
            kept.append(summary._replace(end=0))
    return tuple(kept)
