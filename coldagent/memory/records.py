"""Turns to records and back."""

import hashlib
from itertools import pairwise
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, messages_from_dict

from coldagent.memory.turns import Turn
from coldagent.messages import sendable
from coldagent.stores.codec import Codec, new_id, unreadable
from coldagent.stores.contract import Page, opens_turn

_EMPTY: tuple[object, ...] = (None, {}, [])


def encode_turn(turn: Turn, codec: Codec, place: str) -> list[bytes]:
    bodies = [_body(message) for message in turn.messages]
    if turn.member:
        bodies[0]["by"] = turn.member
    # On the last record, so that steps which continue the turn replace them.
    if turn.window_from:
        bodies[-1]["from"] = turn.window_from
    if turn.status != "complete":
        bodies[-1]["status"] = turn.status
    opens = isinstance(turn.messages[0], HumanMessage)
    return [
        codec.encode("turn" if opens else "step", turn.id, bodies[0], place),
        *(codec.encode("step", new_id(), body, place) for body in bodies[1:]),
    ]


def _body(message: BaseMessage) -> dict[str, Any]:
    # Empty fields are most of LangChain's JSON, and its reader fills them in.
    fields = {**vars(message), **(message.model_extra or {})}
    data = {field: value for field, value in fields.items() if value not in _EMPTY}
    return {"type": data.pop("type"), "data": {"content": message.content, **data}}


def decode_turns(page: Page, codec: Codec, place: str) -> list[Turn]:
    """The page's turns. The first is only the end of one, if the page starts within it."""
    records = page.records
    edges = [at for at, record in enumerate(records) if not at or opens_turn(record)]
    return [
        _decode(records[start:end], page.start + start, codec, place)
        for start, end in pairwise([*edges, len(records)])
    ]


def _decode(records: list[bytes], start: int, codec: Codec, place: str) -> Turn:
    bodies = [codec.decode(record, place) for record in records]
    try:
        messages = messages_from_dict(bodies)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise unreadable() from None
    first, last = bodies[0], bodies[-1]
    if not (id_ := first.get("turn") or first.get("step")):  # LangChain's own class wrote it
        id_ = hashlib.sha256(b"%d %b" % (start, records[0])).hexdigest()[:16]
        messages = [sendable(message) for message in messages]
    status, size = last.get("status", "complete"), sum(map(len, records))
    return Turn(id_, messages, status, first.get("by", ""), last.get("from"), start, size)
