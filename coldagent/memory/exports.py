"""A user's data as JSON, and back."""

import hashlib
from collections import Counter
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self

from langchain_core.messages import BaseMessage, message_to_dict, messages_from_dict
from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    model_validator,
)

from coldagent.config.keys import describe
from coldagent.config.sections import TEN_YEARS
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.log import Tail
from coldagent.memory.note import Note, Summary
from coldagent.memory.retention import Retention
from coldagent.memory.turns import Status, Turn, index_of, placed, split_turns
from coldagent.messages import sendable
from coldagent.request import check_size
from coldagent.response import Usage
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, Write, mark_of

Id = Annotated[str, Field(pattern=r"\S", max_length=256)]


def exported_form(turns: list[Turn], note: Note, retention: Retention) -> dict[str, Any]:
    """`messages` is the whole transcript, and `turns` says how many of them each turn has."""
    summaries = [
        {"text": s.text, "through": s.through, "by": list(s.members)} for s in note.summaries
    ]
    return {
        "title": note.title or None,
        "opening": note.opening or None,
        "summary": note.summary.text if note.summary else None,
        "summaries": summaries,
        "retention": {key: getattr(retention, key) for key in ("messages", "tokens", "ttl")},
        "messages": [message_to_dict(message) for turn in turns for message in turn.messages],
        "turns": [_turn_form(turn) for turn in turns],
    }


def _turn_form(turn: Turn) -> dict[str, Any]:
    rare = {"by": turn.member, "window_from": turn.window_from, "request": turn.request}
    return {
        "id": turn.id,
        "created_at": turn.created_at and turn.created_at.isoformat(),
        "status": turn.status,
        "metadata": turn.metadata,
        "usage": asdict(turn.usage),
        "length": len(turn.messages),
        **{key: value for key, value in rare.items() if value},
    }


def _message(given: object) -> BaseMessage:
    try:
        check_size(given)
        return sendable(messages_from_dict([given])[0])  # type: ignore[list-item]
    except (AttributeError, KeyError, RequestError, TypeError, ValueError):
        raise ValueError("not a LangChain message") from None


class _Form(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid", hide_input_in_errors=True)


class _Request(_Form):
    instructions: str
    persona: str | None
    reply_schema: Any = Field(alias="schema")
    replace: str | None = None
    arguments: dict[str, Any] = {}
    replaces: list[str] = []


class _Turn(_Form):
    id: str = Field(pattern="^[0-9a-f]{16,32}$")
    length: int = Field(ge=1)
    created_at: AwareDatetime | None = None
    status: Status = "complete"
    metadata: dict[str, Any] = {}
    usage: Usage = Usage()
    by: str = ""
    window_from: str | None = None
    request: _Request | None = None


class _Summary(_Form):
    text: str
    through: str = ""
    by: tuple[str, ...] = ()


class _Retention(_Form):
    messages: int = Field(ge=0, le=EVERYTHING)
    tokens: int = Field(ge=0)
    ttl: float | None = Field(gt=0, le=TEN_YEARS)


class ExportedConversation(_Form):
    name: Id | None
    summary: str | None
    messages: list[Annotated[InstanceOf[BaseMessage], BeforeValidator(_message)]]
    # The first release's exports have none of these.
    turns: list[_Turn] | None = None
    title: str | None = None
    opening: str | None = None
    summaries: list[_Summary] = []
    retention: _Retention | None = None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if (turns := self.turns) is not None:
            starts = list(accumulate((turn.length for turn in turns), initial=0))
            if starts[-1] != len(self.messages) or len({turn.id for turn in turns}) < len(turns):
                raise ValueError("its turns do not add up to its messages")
            if any(self.messages[start].type != "human" for start in starts[1:-1]):
                raise ValueError("a turn does not begin with the user's message")
        return self

    def restore(self, history: History) -> Flow[None]:
        """Add what the conversation lacks. What it has is newer, and stays as it is."""
        log, redactor = history.log, history.redactor
        turns = [
            replace(
                t,
                messages=list(map(redactor.message, t.messages)),
                metadata=redactor.value(t.metadata),
            )
            for t in self._turns(history.member)
        ]

        def plan(now: Tail) -> Write | None:
            missing = self._missing(turns, now.turns)
            if not missing and (now.length or any(now.note)):
                return None
            merged = missing + now.turns
            if all(turn.created_at for turn in merged) and now.turns:
                merged.sort(key=lambda turn: turn.created_at)  # type: ignore[arg-type, return-value]
            merged = placed(merged, now.first)
            note, records = self._note(history, now, merged), log.encoded(merged)
            own = (
                records[merged[index_of(missing[-1].id, merged)].end - now.first - 1]
                if missing
                else b""
            )
            ttl = history.keeper.keys.ttl or (note.retention and note.retention.ttl)
            return Write(
                now.cursor, records, log.encoded_note(note), 0, now.first, ttl, mark_of(own)
            )

        if turns or self.summary or self.title:
            yield from log.change((yield from log.whole()), plan, log.whole)

    def _turns(self, member: str) -> list[Turn]:
        if self.turns is None:
            turns = list[Turn]()
            for at, group in enumerate(split_turns(self.messages)):
                turns.append(
                    Turn(hashlib.sha256(f"{at} {_content(group)}".encode()).hexdigest()[:16], group)
                )
            return turns
        edges = pairwise(accumulate((turn.length for turn in self.turns), initial=0))
        return [
            Turn(
                *(turn.id, self.messages[start:end], turn.status, turn.created_at, turn.metadata),
                *(turn.usage, turn.by or member, turn.window_from),
                turn.request.model_dump(by_alias=True, exclude_unset=True)
                if turn.request
                else None,
                new_id(),
            )
            for turn, (start, end) in zip(self.turns, edges, strict=True)
        ]

    def _missing(self, turns: list[Turn], stored: list[Turn]) -> list[Turn]:
        def key(turn: Turn) -> str:
            return _content(turn.messages) if self.turns is None else turn.id

        have, missing = Counter(map(key, stored)), []
        for turn in turns:
            if have[key(turn)]:
                have[key(turn)] -= 1
            else:
                missing.append(turn)
        return missing

    def _note(self, history: History, now: Tail, turns: list[Turn]) -> Note:
        text, ends = history.redactor.text, {turn.id: turn.end for turn in turns}
        given = self.summaries or [_Summary(text=each) for each in filter(None, [self.summary])]
        summaries = [Summary(text(s.text), s.through, 0, s.by) for s in given] or now.note.summaries
        length = sum(len(turn.messages) for turn in turns)
        retention = Retention(**dict(self.retention)) if self.retention else Retention(length)
        if now.length:  # together they may be longer than either allows
            kept = max(length, retention.messages, now.retention.messages)
            retention = Retention(
                kept, max(retention.tokens, now.retention.tokens), now.retention.ttl
            )
        return Note(
            retention.counting(turns, None, now.first) if turns else retention,
            tuple(each._replace(end=ends.get(each.through, 0)) for each in summaries),
            now.note.revision + 1,
            now.note.title or text(self.title or ""),
            text(self.opening or "") or now.note.opening,
        )


class Export(_Form):
    format: Literal[1]
    user_id: Id | None
    system_message: str | None
    preferences: dict[str, Any]
    conversations: list[ExportedConversation]
    delegates: dict[str, "Export"] = {}

    @classmethod
    def read(cls, given: object) -> Self:
        try:
            if isinstance(given, str | bytes):
                return cls.model_validate_json(given)
            return cls.model_validate(given)
        except ValidationError as invalid:
            raise RequestError(f"{describe(invalid, 'export')} Nothing was restored.") from None


def _content(messages: list[BaseMessage]) -> str:
    return ascii([(message.type, message.content) for message in messages])
