"""Encodes turns as a store's records, and decodes them again."""

import hashlib
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from typing import Any, Literal

from langchain_core.messages import BaseMessage, HumanMessage, messages_from_dict

from coldagent.conversation.turn import StoredTurn, StoredVector, text_key
from coldagent.messages.content import sendable, text_of
from coldagent.response import Usage
from coldagent.stores.codec import Codec, new_id, unreadable
from coldagent.stores.contract import Page, opens_turn

_EMPTY: tuple[object, ...] = (None, {}, [])
VectorOf = Callable[[str], StoredVector | None]


def encode_turn(turn: StoredTurn, codec: Codec, place: str, skip: int = 0) -> list[bytes]:
    """A record for each message, without the first `skip` of them."""
    bodies = [_body(message) for message in turn.messages[skip:]]
    if turn.vectors:
        for body, message in zip(bodies, turn.messages[skip:], strict=True):
            body |= _non_empty(vector=turn.vectors.get(text_key(text_of(message))))
    usage = turn.usage
    offset = turn.created_at.utcoffset() if turn.created_at else None
    ids = [turn.id, *(new_id() for _ in turn.messages[2:]), turn.version or new_id()][skip:]
    if not skip:
        bodies[0] |= _non_empty(
            by=turn.member,
            metadata=turn.metadata,
            fingerprint=turn.fingerprint,
            generated=turn.is_generated,
            thread=turn.thread,
            private=turn.is_private,
        )
    # These fields go on the last record, so that steps which continue the turn replace them.
    bodies[-1] |= _non_empty(
        at=turn.created_at.timestamp() if turn.created_at else None,
        offset=offset.total_seconds() if offset else None,
        usage=(usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        if usage.total_tokens
        else None,
        status=None if turn.status == "complete" else turn.status,
        request=turn.request,
        duration=turn.duration,
        handed_to=turn.handed_to,
        **{"from": turn.window_from},
    )
    opens = not skip and isinstance(turn.messages[0], HumanMessage)
    return [
        codec.encode("turn" if opens and not at else "step", id_, body, place)
        for at, (id_, body) in enumerate(zip(ids, bodies, strict=False))
    ]


def with_vector(
    record: bytes, position: int, vector_of: VectorOf, codec: Codec, place: str
) -> bytes | None:
    """The record with its message's vector, or None if it is to stay as it is."""
    body = codec.decode(record, place)
    if "v" not in body:  # LangChain's own class wrote it, and it would be read differently
        return None
    vector = vector_of(text_of(messages_from_dict([body])[0]))
    if not vector or list(vector) == body.get("vector"):
        return None
    body.pop("old_key", None)
    kind: Literal["turn", "step"] = "turn" if opens_turn(record) else "step"
    return codec.encode(kind, id_of(record, position), {**body, "vector": vector}, place)


def _non_empty(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def id_of(record: bytes, position: int) -> str:
    """The id of the turn that this record opens. It is readable without the key."""
    if record.startswith(b'{"v":'):
        return record[15:80].partition(b'"')[0].decode(errors="replace")
    return hashlib.sha256(b"%d %b" % (position, record)).hexdigest()[:16]  # LangChain wrote it


def _body(message: BaseMessage) -> dict[str, Any]:
    # Empty fields are most of LangChain's JSON, and its reader fills them in.
    fields = {**vars(message), **(message.model_extra or {})}
    data = {field: value for field, value in fields.items() if value not in _EMPTY}
    return {"type": data.pop("type"), "data": {"content": message.content, **data}}


def decode_turns(page: Page, codec: Codec, place: str) -> list[StoredTurn]:
    """The page's turns. The first is only the end of one, if the page starts within it."""
    records = page.records
    edges = [at for at, record in enumerate(records) if not at or opens_turn(record)]
    return [
        _decode(records[start:end], page.start + start, codec, place)
        for start, end in pairwise([*edges, len(records)])
    ]


def _decode(records: list[bytes], start: int, codec: Codec, place: str) -> StoredTurn:
    bodies = [codec.decode(record, place) for record in records]
    first, last = bodies[0], bodies[-1]
    try:
        messages = messages_from_dict(bodies)
        at = next((body["at"] for body in bodies if "at" in body), None)
        offset = next((body["offset"] for body in bodies if "offset" in body), 0)
        zone = timezone(timedelta(seconds=offset))
        vectors = [StoredVector(*body["vector"]) for body in bodies if "vector" in body]
        return StoredTurn(
            id=id_of(records[0], start),
            messages=messages if "v" in first else [sendable(message) for message in messages],
            status=last.get("status", "complete"),
            created_at=None if at is None else datetime.fromtimestamp(at, zone),
            metadata=first.get("metadata", {}),
            usage=Usage(*last.get("usage", ())),
            member=first.get("by", ""),
            window_from=last.get("from"),
            request=last.get("request"),
            fingerprint=first.get("fingerprint", ""),
            duration=last.get("duration", 0.0),
            # Version 0.2.0 did not mark generated turns, but recorded usage for no others.
            is_generated=first.get("generated", "usage" in last),
            handed_to=last.get("handed_to"),
            is_private=first.get("private", False),
            thread=first.get("thread", ""),
            version=id_of(records[-1], start + len(records) - 1),
            start=start,
            stored_bytes=sum(map(len, records)),
            vectors={vector.text_key: vector for vector in vectors},
        )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise unreadable() from None
