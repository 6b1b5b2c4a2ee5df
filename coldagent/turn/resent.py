"""Requests that bring the caller's own copy of the conversation."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from coldagent.conversation.log import Snapshot
from coldagent.conversation.pending_write import PendingWrite, StaleError
from coldagent.conversation.turn import StoredTurn
from coldagent.flow import Flow
from coldagent.memory.alignment import SentTurn, Transcript, sent_turns
from coldagent.memory.history import History
from coldagent.messages.content import for_storage
from coldagent.request import Request
from coldagent.text.redaction import Redactor


class Followed(NamedTuple):
    """What a turn's own write must still do, for the store to agree with the request's list."""

    snapshot: Snapshot
    earlier: list[StoredTurn]
    """Turns to store before it."""
    replaces: str | None
    """The id of the first turn that it replaces."""


def follow_transcript(
    history: History, request: Request, redactor: Redactor, thread: str, writes: bool
) -> Flow[Followed]:
    *earlier, question = request.messages
    if not (earlier or thread):
        return Followed((yield from history.load(request.replace)), [], request.replace)
    current = SentTurn([question], question)
    transcript = Transcript(
        history, redactor, sent_turns(earlier, history.scope_id), current, thread
    )
    attempts = history.log.attempts()
    while True:
        next(attempts)
        snapshot = yield from transcript.read(request.replace)
        alignment = transcript.aligned(snapshot)
        if request.replace:  # the caller has said what goes
            alignment.added = [sent for sent in alignment.added if sent not in alignment.matches]
            return Followed(snapshot, transcript.to_store(alignment, snapshot), request.replace)
        added, replaced = transcript.to_store(alignment, snapshot), alignment.replaced
        replayed = alignment.matches.get(current)  # a graph may run a node again
        if replayed and history.log.store.can_trim and (replaced or replayed is snapshot.turns[-1]):
            replaced = sorted([replayed, *replaced], key=lambda turn: turn.start)
        if not replaced:
            return Followed(snapshot, added, None)
        if not (added and writes):
            snapshot = yield from history.load(replaced[0].id)  # with the window before it
            return Followed(snapshot, added, replaced[0].id)
        # An earlier turn was edited. That is stored now, whatever becomes of the new question.
        with suppress(StaleError):
            turns = [redacted(turn, redactor) for turn in added]
            yield from history.save(PendingWrite(snapshot, turns, replaces=replaced, trims=False))
            return Followed((yield from history.load()), [], None)


def redacted(turn: StoredTurn, redactor: Redactor) -> StoredTurn:
    """A turn that came with a request, as it is stored."""
    return replace(turn, messages=[redactor.message(for_storage(m)) for m in turn.messages])
