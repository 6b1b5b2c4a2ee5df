"""Text from outside the app, framed so that it cannot pass for anything else.

Passages, summaries and recalled messages are sent in the user's role.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from coldagent.conversation.turn import StoredTurn
from coldagent.messages.content import MEDIA_BLOCKS, blocks_of, text_of, well_formed
from coldagent.response import Fact, SearchHit

_SPEAKERS = {"human": "User", "ai": "Assistant"}
_OUR_TAG = re.compile(
    r"(?i)<(?=\s*+/?\s*+(?:passage|earlier_in_conversation|conversation_summary|about_the_user)\b)"
)
_SPEAKER_LINE = re.compile(
    r"(?<=[\n-\r\x1c-\x1e\x85\u2028\u2029])"
    r"(?=(?:(?i:user|assistant|tool)|[^\S\n-\r]++(?:User|Assistant|Tool)|@[\w .'-]{1,40})[ \t]*+:"
    r"|\[\d{4}-\d\d-\d\d\][ \t]*+(?:[\n\r]|$))"
)
_NOT_IN_A_NAME = re.compile(r"[^\w .'-]+")


class StoredMessage(NamedTuple):
    """A stored message is the text of one message, with its place in a conversation."""

    conversation: str | None
    turn_id: str
    created_at: datetime | None
    role: str
    """LangChain's message type: "human", "ai" or "tool"."""
    name: str
    text: str
    position: int

    @property
    def heading(self) -> str:
        return f"[{self.created_at.date()}]\n" if self.created_at else ""

    @property
    def order(self) -> tuple[float, str, int]:
        at = self.created_at
        return at.timestamp() if at else 0, self.conversation or "", self.position

    @property
    def speaker(self) -> str:
        name = _NOT_IN_A_NAME.sub(" ", self.name)[:40].strip()
        return f"@{name}" if name else _SPEAKERS.get(self.role, "Tool")

    def as_hit(self) -> SearchHit:
        return SearchHit(
            self.conversation, self.turn_id, self.created_at, self.role, self.name, self.text
        )

    def __repr__(self) -> str:
        return f"<StoredMessage of turn {self.turn_id}>"  # without the text, which could be logged


def messages_in(turn: StoredTurn, conversation: str | None) -> list[StoredMessage]:
    return [
        StoredMessage(
            conversation=conversation,
            turn_id=turn.id,
            created_at=turn.created_at,
            role=m.type,
            name=_name_of(m),
            text=text,
            position=position,
        )
        for position, m in enumerate(turn.messages, turn.start)
        if m.type != "system" and (text := text_of(m)).strip()
    ]


def _name_of(message: BaseMessage) -> str:
    return (message.name or "") if message.type in _SPEAKERS else ""


def _framed(tag: str, text: str) -> str:
    return f"<{tag}>\n{_OUR_TAG.sub('&lt;', text)}</{tag}>\n"


def framed_summary(text: str) -> str:
    return _framed("conversation_summary", f"{text}\n") + "\n" if text else ""


def framed_facts(facts: Iterable[Fact]) -> str:
    lines = "".join(f"{each.topic} [{each.created_at.date()}]: {each.text}\n" for each in facts)
    return _framed("about_the_user", lines) + "\n" if lines else ""


def framed_passages(texts: Iterable[str]) -> str:
    passages = "".join(_framed("passage", f"{text}\n") for text in texts)
    return well_formed(f"These passages may help you answer.\n{passages}\n") if passages else ""


def framed_recall(quotes: Iterable[tuple[StoredMessage, str]], today: date) -> str:
    """Today's date, and the quotes in the order in which they were said, under their dates."""
    parts, heading = [], ""
    for message, quote in sorted(quotes, key=lambda each: each[0].order):
        if message.heading != heading:
            heading = message.heading
            parts.append(heading)
        parts.append(quote)
    return f"Today is {today}.\n{framed_history(''.join(parts))}" if parts else ""


def framed_work(messages: Sequence[BaseMessage]) -> str:
    """What a graph's other agents have done since the user's question."""
    if not (lines := lines_of(messages)):
        return ""
    return f"Other assistants have worked on the message below.\n{framed_history(as_quote(lines))}"


def framed_history(text: str) -> str:
    return _framed("earlier_in_conversation", text) + "\n" if text else ""


def lines_of(messages: Sequence[BaseMessage]) -> list[str]:
    """A line for each message, with its speaker. `as_quote` makes the lines safe to send."""
    texts = ((_SPEAKERS.get(m.type, "Tool"), _attachments(m) + text_of(m)) for m in messages)
    return [f"{speaker}: {text}" for speaker, text in texts if text]


def _attachments(message: BaseMessage) -> str:
    """A mark for each picture or file. It has no URL, since that may hold a key."""
    marks = []
    for block in blocks_of(message):
        if isinstance(block, dict) and block.get("type") in MEDIA_BLOCKS:
            holders = [block, *(each for each in block.values() if isinstance(each, dict))]
            name = next(filter(None, (h.get("filename") or h.get("title") for h in holders)), "")
            form = f"{block['type']} {block.get('mime_type')}"
            kind = next((each for each in ("image", "audio", "video") if each in form), "file")
            marks.append(f"[attached {kind}: {name!s:.100}] " if name else f"[attached {kind}] ")
    return "".join(marks)


def as_quote(lines: Iterable[str]) -> str:
    return "".join(f"{_SPEAKER_LINE.sub('> ', line)}\n" for line in lines)


def quote(turn: StoredTurn) -> str:
    return as_quote(lines_of(turn.messages))
