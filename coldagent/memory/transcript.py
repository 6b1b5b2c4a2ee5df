"""A conversation as an app shows it: pages of turns, their metadata, and a title."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.turn import StoredTurn
from coldagent.conversation.writing import change
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.write_planner import default_title_of
from coldagent.messages.content import well_formed
from coldagent.request import checked_metadata, id_text
from coldagent.response import Conversation, Turn
from coldagent.stores.contract import EVERYTHING, Write

MAX_TITLE_CHARACTERS = 200
_SHORT_TURN = 4


def as_shown(turn: StoredTurn) -> Turn:
    return Turn(
        id=turn.id,
        messages=turn.messages,
        status=turn.status,
        created_at=turn.created_at,
        metadata=turn.metadata,
        usage=turn.usage,
        calls=turn.calls,
        pending=turn.pending,
        handed_to=turn.handed_to,
    )


def page_of(log: Log, before: str | None, limit: int) -> Flow[list[Turn]]:
    """The newest `limit` turns before the one with that id."""
    # The turn `before` is read too, to make sure that it has not moved since it was found.
    wanted, attempts = limit if before is None else limit + 1, log.attempts()
    records = min(2 * wanted + _SHORT_TURN, EVERYTHING)
    while True:
        next(attempts)
        end = EVERYTHING if before is None else (yield from _found(log, before)) + 1
        turns = (yield from log.fresh(records, lambda read: len(read.turns) >= wanted, end)).turns
        if before is None or (turns and turns.pop().id == before):
            return [as_shown(turn) for turn in turns[-limit:]]


def annotate(history: History, turn_id: str, mapping: object) -> Flow[None]:
    changes = history.redactor.value(checked_metadata(mapping))

    def annotated(turn: StoredTurn) -> StoredTurn:
        merged: dict[str, Any] = {**turn.metadata, **changes}
        metadata = checked_metadata({k: v for k, v in merged.items() if v is not None})
        return replace(turn, metadata=metadata)

    return _edit_first_record(history.log, turn_id, annotated, affects_prompts=False)


def swap_last_metadata(log: Log, seen: Snapshot, metadata: dict[str, Any]) -> Flow[bool]:
    """Replace the metadata of the snapshot's last turn. False if another edit came first."""
    last = replace(seen.turns[-1], metadata=metadata)
    header = log.encoded_header(seen.header._replace(retention=seen.retention))
    edits = {last.start: log.encoded([last])[0]}
    return log.store.write(log.address, Write(seen.cursor, [], header, edits=edits))


def with_last_turn(log: Log) -> Flow[Snapshot]:
    return log.fresh(2, lambda snapshot: bool(snapshot.turns))


def make_private(log: Log, turn_id: str) -> Flow[None]:
    def private(turn: StoredTurn) -> StoredTurn:
        return replace(turn, is_private=True)

    return _edit_first_record(log, turn_id, private, affects_prompts=True)


def _edit_first_record(
    log: Log, turn_id: str, edit: Callable[[StoredTurn], StoredTurn], affects_prompts: bool
) -> Flow[None]:
    """An edit that affects prompts raises the revision, so that every process reads it."""
    for _ in log.attempts():
        # The header is read first. Any later edit changes it, so the store rejects this write.
        now, start = (yield from log.head()), (yield from _found(log, turn_id))
        turns = (yield from log.fresh(1, lambda snapshot: True, start + 1)).turns
        if turns and turns[0].id == turn_id:
            (record,) = log.encoded([edit(turns[0])])
            revision = now.header.revision + 1 if affects_prompts else now.header.revision
            header = log.encoded_header(
                now.header._replace(retention=now.retention, revision=revision)
            )
            write = Write(now.cursor, [], header, edits={start: record}, erases=True)
            if (yield from log.store.write(log.address, write)):
                return


def set_title(history: History, title: object) -> Flow[None]:
    if not isinstance(title, str) or len(title) > MAX_TITLE_CHARACTERS:
        raise RequestError(f"A title must be text of at most {MAX_TITLE_CHARACTERS} characters.")
    log, text = history.log, history.redactor.text(well_formed(title).strip())

    def plan(now: Snapshot) -> Write:
        header = now.header._replace(title=text, default_title="", retention=now.retention)
        is_empty = not (text or now.length or header.summaries or header.threads)
        ttl = None if now.length else history.policy.keys.ttl
        return Write(
            now.cursor, [], b"" if is_empty else log.encoded_header(header), ttl=ttl, erases=True
        )

    yield from change(log, (yield from log.head()), plan, log.head)


def describe(history: History) -> Flow[Conversation]:
    log = history.log
    snapshot = yield from with_last_turn(log)
    if not (title := snapshot.header.title or snapshot.header.default_title):
        oldest = yield from log.fresh(_SHORT_TURN, lambda _: True, snapshot.first + _SHORT_TURN)
        title = default_title_of(oldest.turns)
    updated_at = snapshot.turns[-1].created_at if snapshot.turns else None
    return Conversation(history.caller.conversation, title, updated_at)


def unknown_turn() -> RequestError:
    return RequestError(
        "This conversation has no turn with that id. It may have been replaced, undone or trimmed."
    )


def _found(log: Log, turn_id: str) -> Flow[int]:
    if (position := (yield from log.find(id_text(turn_id, "turn id")))) is None:
        raise unknown_turn()
    return position
