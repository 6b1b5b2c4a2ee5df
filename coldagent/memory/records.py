"""Turns to records and back."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage, messages_from_dict

from coldagent.memory.cache import ConversationCache
from coldagent.memory.turns import Turn
from coldagent.messages import sendable
from coldagent.runtime import PerProcess
from coldagent.stores.codec import Codec, new_id, unreadable
from coldagent.stores.contract import Address, opens_turn

CACHE_BYTES = 64_000_000
_BYTES_PER_MESSAGE_OBJECT = 1500
_EMPTY: tuple[object, ...] = (None, {}, [])
_NONE: tuple[int, list[Turn], int] = 0, [], 0


class _Decoded(NamedTuple):
    key: bytes
    records: list[bytes]
    turns: list[Turn]


decoded_turns = PerProcess(lambda: ConversationCache[_Decoded](CACHE_BYTES))


def encode_turn(turn: Turn, codec: Codec, address: Address) -> list[bytes]:
    bodies = [_body(message) for message in turn.messages]
    if turn.window_from:
        bodies[-1]["from"] = turn.window_from
    place, opens = address.chat, isinstance(turn.messages[0], HumanMessage)
    return [
        codec.encode("turn" if opens else "step", turn.id, bodies[0], place),
        *(codec.encode("step", new_id(), body, place) for body in bodies[1:]),
    ]


def _body(message: BaseMessage) -> dict[str, Any]:
    # Empty fields are most of LangChain's JSON, and its reader fills them in.
    fields = {**vars(message), **(message.model_extra or {})}
    data = {field: value for field, value in fields.items() if value not in _EMPTY}
    return {"type": data.pop("type"), "data": {"content": message.content, **data}}


def decode_turns(records: list[bytes], codec: Codec, address: Address) -> list[Turn]:
    return [_decode(group, codec, address.chat) for group in _groups(records)]


def cached_turns(records: list[bytes], codec: Codec, address: Address) -> list[Turn]:
    """As `decode_turns`, reusing the turns whose stored bytes are the same as last time."""
    if not records:
        return []
    cache = decoded_turns.get()
    last = cache.get(address)
    begin, reused, end = (
        _overlap(last, records) if last and last.key == codec.fingerprint else _NONE
    )
    before, after = (
        decode_turns(part, codec, address) for part in (records[:begin], records[end:])
    )
    turns = before + reused + after
    size = 3 * sum(map(len, records)) + _BYTES_PER_MESSAGE_OBJECT * len(records)
    cache.put(address, _Decoded(codec.fingerprint, records, turns), size)
    return turns


def _overlap(last: _Decoded, records: list[bytes]) -> tuple[int, list[Turn], int]:
    """The cached turns that are still in `records`, and where they begin and end there."""
    skipped = 0
    for index, turn in enumerate(last.turns):
        first = last.records[skipped]
        if first == records[0] or (not index and first in records):
            begin = records.index(first)
            end = begin + len(last.records) - skipped
            whole = all(opens_turn(records[at]) for at in (begin, end) if 0 < at < len(records))
            if whole and last.records[skipped:] == records[begin:end]:
                return begin, last.turns[index:], end
            break
        skipped += len(turn.messages)
    return _NONE


def _groups(records: list[bytes]) -> Iterator[list[bytes]]:
    start = 0
    for end in range(1, len(records) + 1):
        if end == len(records) or opens_turn(records[end]):
            yield records[start:end]
            start = end


def _decode(records: list[bytes], codec: Codec, place: str) -> Turn:
    bodies = [codec.decode(record, place) for record in records]
    try:
        messages = messages_from_dict(bodies)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise unreadable() from None
    if not (id_ := bodies[0].get("turn")):  # LangChain's own class wrote it
        id_ = hashlib.sha256(b"".join(records)).hexdigest()[:16]
        messages = [sendable(message) for message in messages]
    return Turn(id_, messages, bodies[-1].get("from"))
