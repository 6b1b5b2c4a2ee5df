"""What a prompt is made from, and the record of what was chosen for it."""

from __future__ import annotations

from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.messages import BaseMessage

from coldagent.conversation.turn import StoredTurn
from coldagent.messages.content import (
    without_media,
    without_signed_reasoning,
)
from coldagent.prompt import framing

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from langchain_core.documents import Document

    from coldagent.response import Fact


class PromptParts(NamedTuple):
    """The parts are everything that a prompt could hold, before any is cut to fit."""

    question: Sequence[BaseMessage] = ()
    turns: Sequence[StoredTurn] = ()
    persona: str = ""
    personal: str = ""
    """The user's own persona and preferences."""
    facts: Sequence[Fact] = ()
    summary: str = ""
    schemas: Sequence[Any] = ()
    instruction: str = ""
    passages: Sequence[Document] = ()
    found: Sequence[framing.StoredMessage] = ()
    """Earlier messages that bear on the question, best first."""
    conversation: str | None = None
    steps: Sequence[BaseMessage] = ()
    today: date | None = None
    """The user's date, if their zone is known."""

    def without_media(self) -> PromptParts:
        """The same parts, with no picture or file but the question's own."""
        turns = [replace(t, messages=list(map(without_media, t.sent))) for t in self.turns]
        steps = [without_media(without_signed_reasoning(step)) for step in self.steps]
        return self._replace(turns=turns, steps=steps)


class Prefaces(NamedTuple):
    """The prefaces are the framed texts that a prompt puts in front of the user's messages."""

    facts: str
    summary: str
    passages: str
    recalled: str


class Prompt(NamedTuple):
    """A prompt holds the messages for one model call, and records what was chosen for them."""

    messages: list[BaseMessage]
    stable: int
    """How many of `messages` the next turn's prompt will start with."""
    sources: list[Document]
    recalled: list[framing.StoredMessage]
    window: Window
    edge: WindowEdge
    prefaces: Prefaces
    facts_sent: int


class WindowEdge(NamedTuple):
    """The edge tells the write that stores a turn where its prompt's window began."""

    oldest_turn: str | None
    """The id of the window's oldest turn, if it has any."""
    next_room: int
    """What the next prompt is likely to leave for history."""


class Window(NamedTuple):
    """A window is the run of newest turns that a prompt sends as its history."""

    start: int
    """The index of its oldest turn."""
    messages: list[BaseMessage]
    size: int
    abridged: frozenset[int]
    """The indices of the turns that were shortened to fit."""

    def lacking(
        self, turns: Sequence[StoredTurn], name: str | None
    ) -> Callable[[framing.StoredMessage], bool]:
        """A test for messages that this window of the conversation `name` does not send in full.

        Messages after `turns` fail it, because they are being replaced.
        """
        if self.start:
            start = turns[self.start - 1].end
        elif turns:
            start = turns[0].start
        else:
            start = 0
        abridged = {turns[at].id for at in self.abridged}
        return lambda m: m.conversation != name or m.position < start or m.turn_id in abridged
