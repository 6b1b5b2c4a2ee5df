"""A user's data as JSON, and back."""

import hashlib
from collections import defaultdict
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
from coldagent.conversation.calls import Call, with_calls
from coldagent.conversation.header import ConversationHeader, Summary
from coldagent.conversation.holds import holds_for_waiting
from coldagent.conversation.log import Snapshot
from coldagent.conversation.retention import Retention
from coldagent.conversation.turn import StoredTurn, placed, split_turns
from coldagent.conversation.writing import change
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.memory.merging import Copy, is_further_on, merged_summaries, merged_turns
from coldagent.messages.content import sendable
from coldagent.request import check_size
from coldagent.response import Fact, Status, Usage
from coldagent.stores.codec import new_id
from coldagent.stores.contract import EVERYTHING, Write, mark_of
from coldagent.text.fingerprints import fingerprint
from coldagent.text.redaction import Redactor

Id = Annotated[str, Field(pattern=r"\S", max_length=256)]


def exported_form(
    turns: list[StoredTurn], header: ConversationHeader, retention: Retention
) -> dict[str, Any]:
    """`messages` is the whole transcript, and `turns` says how many of them each turn has."""
    summaries = [
        {"text": s.text, "through": s.through, "by": list(s.members)} for s in header.summaries
    ]
    return {
        "title": header.title or None,
        "opening": header.default_title or None,
        "origin": header.origin or None,
        "summary": header.summary.text if header.summary else None,
        "summaries": summaries,
        "retention": {key: getattr(retention, key) for key in ("messages", "tokens", "ttl")},
        "messages": [message_to_dict(message) for turn in turns for message in turn.messages],
        "turns": [_turn_form(turn) for turn in turns],
    }


def _turn_form(turn: StoredTurn) -> dict[str, Any]:
    optional: dict[str, Any] = {
        "by": turn.member,
        "window_from": turn.window_from,
        "request": turn.request,
        "fingerprint": turn.fingerprint,
        "duration": turn.duration,
        "generated": turn.is_generated,
        "thread": turn.thread,
        "private": turn.is_private,
        "handed_to": turn.handed_to,
    }
    return {
        "id": turn.id,
        "created_at": turn.created_at.isoformat() if turn.created_at else None,
        "status": turn.status,
        "metadata": turn.metadata,
        "usage": asdict(turn.usage),
        "length": len(turn.messages),
        **{key: value for key, value in optional.items() if value},
    }


def _message(given: object) -> BaseMessage:
    try:
        check_size(given)
        return sendable(messages_from_dict([given])[0])  # type: ignore[list-item]
    except (AttributeError, KeyError, RequestError, TypeError, ValueError):
        raise ValueError("not a LangChain message") from None


class _Form(BaseModel):
    """The base of an export's parts rejects unknown fields and keeps input out of errors."""

    model_config = ConfigDict(defer_build=True, extra="forbid", hide_input_in_errors=True)


class _Request(_Form):
    """An exported request holds what a turn that awaits approval needs in order to go on."""

    instructions: str
    persona: str | None
    reply_schema: Any = Field(alias="schema")
    replace: str | None = None
    inherited: int = Field(default=0, ge=0)
    regenerates: bool = False
    task: str | None = None


class _Turn(_Form):
    """An exported turn has a stored turn's fields, with a count in place of its messages."""

    id: str = Field(pattern="^[0-9a-f]{16,32}$")
    length: int = Field(ge=1)
    created_at: AwareDatetime | None = None
    status: Status = "complete"
    metadata: dict[str, Any] = {}
    usage: Usage = Usage()
    by: str = ""
    window_from: str | None = None
    request: _Request | None = None
    fingerprint: str = ""
    duration: float = 0
    generated: bool = False
    thread: str = ""
    private: bool = False
    handed_to: str | None = None

    def with_messages(self, messages: list[BaseMessage], member: str) -> StoredTurn:
        return StoredTurn(
            id=self.id,
            messages=messages,
            status=self.status,
            created_at=self.created_at,
            metadata=self.metadata,
            usage=self.usage,
            member=self.by or member,
            window_from=self.window_from,
            request=self.request.model_dump(by_alias=True, exclude_unset=True)
            if self.request
            else None,
            fingerprint=self.fingerprint,
            duration=self.duration,
            is_generated=self.generated,
            thread=self.thread,
            is_private=self.private,
            handed_to=self.handed_to,
            version=new_id(),
        )


class _Summary(_Form):
    """An exported summary names the last turn that it covers, and whose turns those are."""

    text: str
    through: str = ""
    by: tuple[str, ...] = ()


class _Retention(_Form):
    """An exported retention gives a conversation's limits and expiry."""

    messages: int = Field(ge=0, le=EVERYTHING)
    tokens: int = Field(ge=0)
    ttl: float | None = Field(gt=0, le=TEN_YEARS)


class ExportedConversation(_Form):
    """An exported conversation is validated on reading, and can be restored to a store."""

    name: Id | None
    summary: str | None
    messages: list[Annotated[InstanceOf[BaseMessage], BeforeValidator(_message)]]
    # The first release's exports have none of these.
    turns: list[_Turn] | None = None
    title: str | None = None
    opening: str | None = None
    origin: str | None = None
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

    def restore(self, history: History, exact: bool) -> Flow[None]:
        """Add the turns that the store lacks, and bring unfinished ones up to date.

        With `exact`, also remove what the export lacks.
        """
        log = history.log
        turns = [_redacted(turn, history.redactor) for turn in self._turns(history.member)]

        def plan(now: Snapshot) -> Write | None:
            exported = _with_stored_ids(turns, now.turns) if self.turns is None else turns
            kept = _kept_by_exact_restore(now, exported, history.member) if exact else now
            merged = merged_turns(kept.turns, exported, was_trimmed=kept.first > 0 and not exact)
            unchanged = set(map(id, now.turns))
            changed = [at for at, turn in enumerate(merged) if id(turn) not in unchanged]
            adds_title = self.title and not now.header.title
            if not (changed or exact or adds_title) and (now.length or any(now.header)):
                return None
            merged = placed(merged, now.first)
            header, records = self._header(history, kept, exported, merged), log.encoded(merged)
            return Write(
                now.cursor,
                records,
                log.encoded_header(header) if merged or header.summaries or header.title else b"",
                at=now.first,
                ttl=history.policy.keys.ttl or (header.retention.ttl if header.retention else None),
                own=mark_of(records[merged[changed[-1]].end - now.first - 1]) if changed else b"",
                erases=bool(now.length),  # old records may hold a waiting call's real arguments
            )

        if turns or self.summary or self.title or exact:
            yield from change(log, (yield from log.whole()), plan, log.whole)

    def _turns(self, member: str) -> list[StoredTurn]:
        if self.turns is None:
            turns = list[StoredTurn]()
            for at, group in enumerate(split_turns(self.messages)):
                digest = hashlib.sha256(f"{at} {_content(group)}".encode()).hexdigest()
                turns.append(StoredTurn(digest[:16], group))
            return turns
        edges = pairwise(accumulate((turn.length for turn in self.turns), initial=0))
        return [
            turn.with_messages(self.messages[start:end], member)
            for turn, (start, end) in zip(self.turns, edges, strict=True)
        ]

    def _header(
        self, history: History, now: Snapshot, exported: list[StoredTurn], turns: list[StoredTurn]
    ) -> ConversationHeader:
        text = history.redactor.text
        given = self.summaries
        if not given and self.summary:
            given = [_Summary(text=self.summary)]
        summaries = merged_summaries(
            Copy(now.turns, now.header.summaries, now.header.origin),
            Copy(
                exported,
                [Summary(text(s.text), s.through, members=s.by) for s in given],
                self.origin or "",
            ),
            turns,
        )
        length = sum(len(turn.messages) for turn in turns)
        retention = Retention(**dict(self.retention)) if self.retention else Retention(length)
        if now.turns:  # together they may be longer than either allows
            kept = max(length, retention.messages, now.retention.messages)
            retention = Retention(
                kept, max(retention.tokens, now.retention.tokens), now.retention.ttl
            )
        return ConversationHeader(
            retention=retention.counting(turns, None, now.first) if turns else retention,
            summaries=tuple(summaries),
            revision=now.header.revision + 1,
            title=now.header.title or text(self.title or ""),
            default_title=text(self.opening or "") or now.header.default_title,
            holds=holds_for_waiting(turns),
            threads=now.header.threads,
            origin=now.header.origin or self.origin or "",
        )


class Export(_Form):
    """An export holds one user's persona, preferences and conversations."""

    format: Literal[1]
    user_id: Id | None
    system_message: str | None
    preferences: dict[str, Any]
    facts: list[Fact] = []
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


def _redacted(turn: StoredTurn, redactor: Redactor) -> StoredTurn:
    """The turn redacted, except for a waiting call's arguments, which it needs to run."""
    request = turn.request
    if request:
        request = request | {
            key: redactor.value(request[key]) for key in ("instructions", "persona")
        }

    def redacted(call: Call) -> Call:
        if call.is_open and not call.fingerprint:
            call = replace(
                call, fingerprint=fingerprint(call.arguments, redactor.value(call.arguments))
            )
        return replace(call, delegate_steps=tuple(map(redactor.message, call.delegate_steps)))

    messages = [redactor.message(message) for message in with_calls(turn.messages, redacted)]
    return replace(turn, messages=messages, metadata=redactor.value(turn.metadata), request=request)


def _with_stored_ids(turns: list[StoredTurn], stored: list[StoredTurn]) -> list[StoredTurn]:
    """The first release's exports have no ids, so only their text tells which turns are stored."""
    ids = defaultdict[str, list[str]](list)
    for turn in reversed(stored):
        ids[_content(turn.messages)].append(turn.id)
    matched = []
    for turn in turns:
        same = ids[_content(turn.messages)]
        matched.append(replace(turn, id=same.pop()) if same else turn)
    return matched


def _kept_by_exact_restore(now: Snapshot, exported: list[StoredTurn], member: str) -> Snapshot:
    """What an exact restore keeps: other users' turns, and those that have got further."""
    theirs = {turn.id: turn for turn in exported}
    turns = []
    erases = False
    for turn in now.turns:
        if member and turn.member != member:
            turns.append(turn)
        elif turn.id not in theirs:
            erases = True
        elif is_further_on(turn, theirs[turn.id]):
            turns.append(turn)
    if not member:
        return now._replace(turns=turns, header=ConversationHeader(revision=now.header.revision))
    summaries = tuple(s for s in now.header.summaries if not (erases and member in s.members))
    return now._replace(turns=turns, header=now.header._replace(summaries=summaries))


def _content(messages: list[BaseMessage]) -> str:
    return ascii([(message.type, message.content) for message in messages])
