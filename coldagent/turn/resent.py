"""Clients that send their whole history with each request."""

from collections.abc import Sequence

from coldagent.conversation.turn import StoredTurn
from coldagent.messages.content import text_of
from coldagent.text.redaction import Redactor


def not_yet_stored(
    sent: list[StoredTurn], stored: Sequence[StoredTurn], redactor: Redactor
) -> list[StoredTurn]:
    """Those after the last that the store has. Earlier ones may since have left it."""
    answers: dict[str, list[str]] = {}
    for turn in stored if sent else ():
        answers.setdefault(_said(turn, 0), []).append(_said(turn, -1))
    for at in reversed(range(len(sent))):
        question, answer = (redactor.text(_said(sent[at], index)) for index in (0, -1))
        # A client's copy lacks the tool steps, and may hold what was said between them.
        if any(known in answer for known in answers.get(question, ())):
            return sent[at + 1 :]
    return sent


def _said(turn: StoredTurn, index: int) -> str:
    """Its first or last words. A turn without an answer has no last ones."""
    message = turn.messages[index]
    return text_of(message).strip() if index == 0 or message.type == "ai" else ""
