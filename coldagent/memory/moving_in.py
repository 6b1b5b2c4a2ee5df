"""Copying conversations from LangChain's own history classes, in a way that can be repeated."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from coldagent import flow
from coldagent.conversation.holds import holds_for_waiting
from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import StoredTurn, placed, split_turns
from coldagent.conversation.writing import change
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.merging import Copy, merged_summaries, merged_turns
from coldagent.memory.scope import MemoryScope
from coldagent.messages.content import sendable
from coldagent.request import UserId, as_messages, check_size
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, Write, mark_of

Owner = Callable[[str], tuple[UserId, object]]


def move_lists(scope: MemoryScope, url: str, prefix: str, owner: Owner | None) -> Flow[int]:
    """Copy every list that can be copied, and then raise an error that names the others."""
    from coldagent.stores.redis.stock_lists import StockLists  # redis is slow to import

    lists, added, failures = StockLists(url), 0, []
    try:
        for key in (yield from flow.threaded(lists.keys, prefix)):
            name = key.decode(errors="backslashreplace")
            try:
                history = scope.history(*_owner_of(name.removeprefix(prefix), owner))
                messages, ttl = yield from flow.threaded(lists.read, key)
                added += yield from _move(history, name, messages, ttl)
            except RequestError as error:
                failures.append(f"{name!r}: {error}")
    finally:
        lists.close()
    if failures:
        heading = f"move_in left out {len(failures)} list(s), and copied all the others."
        raise RequestError("\n".join([heading, *failures]))
    return added


def move_history(history: History, source: BaseChatMessageHistory) -> Flow[int]:
    # A Redis history is named by its key, so that it is the same source as its list.
    name = str(getattr(source, "key", None) or getattr(source, "session_id", ""))
    try:
        messages = yield from _messages_of(source)
    except Exception as error:
        # The cause is left out, since it can quote a message.
        raise RequestError(
            f"move_in cannot read the {type(source).__name__} {name!r}: it raised "
            f"{type(error).__name__}. Read its messages yourself to see the details."
        ) from None
    return (yield from _move(history, name, messages, ttl=None))


def _messages_of(source: BaseChatMessageHistory) -> Flow[list[BaseMessage]]:
    try:
        return (yield from flow.threaded(lambda: source.messages))
    except ValueError:  # how LangChain's SQL history rejects a sync call on an async connection
        return list((yield from flow.resolved(source.aget_messages())))


def _owner_of(session_id: str, owner: Owner | None) -> tuple[UserId, object]:
    if owner is None:
        return session_id, None
    try:
        pair = owner(session_id)
    except Exception as error:
        raise RequestError(f"owner raised {type(error).__name__}.") from error
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise RequestError("owner must return (user id, conversation).")
    return pair


def _move(
    history: History, source: str, messages: Sequence[BaseMessage], ttl: float | None
) -> Flow[int]:
    """Merge the source's turns into the conversation, and count the messages that were new."""
    log, keys = history.log, history.policy.keys
    theirs = {turn.id: turn for turn in _turns(history, source, messages)}
    added = 0

    def plan(now: Snapshot) -> Write | None:
        nonlocal added
        if now.cursor.was_erased_since(basis.cursor):
            return None
        stored = [_caught_up(history, turn, theirs.get(turn.id)) for turn in now.turns]
        turns = merged_turns(stored, list(theirs.values()), was_trimmed=False)
        retention = now.retention.stated_by(keys, now.length)
        if keys.keep_messages:
            turns = placed(turns, 0)
            cut = min(turns[-1].start, turns[-1].end - retention.messages)
            turns = [turn for turn in turns if turn.start >= cut or turn.id not in theirs]
        else:
            retention = retention._replace(messages=EVERYTHING)
        lengths = {turn.id: len(turn.messages) for turn in now.turns}
        turns = placed(turns, now.first)
        new = [turn for turn in turns if len(turn.messages) > lengths.get(turn.id, 0)]
        if not new:
            return None
        added = sum(len(turn.messages) - lengths.get(turn.id, 0) for turn in new)
        summaries = merged_summaries(
            Copy(stored, now.header.summaries, now.header.origin),
            Copy([turn for turn in turns if turn.id in theirs], (), ""),
            turns,
        )
        header = now.header._replace(
            retention=retention.counting(turns, None, now.first),
            summaries=tuple(summaries),
            revision=now.header.revision + 1,
            holds=holds_for_waiting(turns),
            origin=now.header.origin or turns[0].id,
        )
        if ttl and not (keys.ttl or retention.ttl):
            # No turn would renew the expiry, so a conversation in use would vanish.
            raise RequestError("It expires. Set chat_memory.ttl to the old app's ttl, or 'never'.")
        # What was said here must not expire with the old list.
        is_all_imported = all(turn.id in theirs for turn in turns)
        remaining = ttl if is_all_imported and retention.ttl else None
        records = log.encoded(turns)
        return Write(
            now.cursor,
            records,
            log.encoded_header(header),
            at=now.first,
            ttl=remaining or keys.ttl or retention.ttl,
            own=mark_of(records[new[-1].end - now.first - 1]),
            erases=bool(now.length),  # old records may hold a waiting call's real arguments
        )

    if not theirs:
        return 0
    basis = yield from log.whole()
    return added if (yield from change(log, basis, plan, log.whole)) else 0


def _turns(history: History, source: str, messages: Sequence[BaseMessage]) -> list[StoredTurn]:
    """The source's turns. Each id comes from the source's name and the turn's position in it."""
    turns, position = [], 0
    for group in split_turns(as_messages(messages)):
        for message in group:
            check_size(message.content)
        digest = hashlib.sha256(ascii((source, history.member, position)).encode()).hexdigest()
        redacted = [history.redactor.message(sendable(message)) for message in group]
        turns.append(
            StoredTurn(
                f"{digest[:16]}{position:x}", redacted, member=history.member, version=new_id()
            )
        )
        position += len(group)
    return turns


def _caught_up(history: History, stored: StoredTurn, theirs: StoredTurn | None) -> StoredTurn:
    """The stored turn with what the old app has added to it, such as its answer."""
    if theirs is None:
        return stored
    redacted = history.redactor.message  # redaction may have been turned on since
    for ours, other in zip(stored.messages, theirs.messages, strict=False):
        if other.text not in (ours.text, redacted(ours).text):
            raise RequestError(
                "The history no longer starts with what was moved in: it was cleared or trimmed "
                "since, or is another one. Move it into another conversation."
            )
    if rest := theirs.messages[len(stored.messages) :]:
        return replace(stored, messages=stored.messages + rest, version=new_id())
    return stored
