"""Tool calls, from the fragments and odd forms in which servers send them."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from coldagent.errors import RequestError
from coldagent.request import check_size


def new_call_id() -> str:
    return os.urandom(5).hex()[:9]  # Mistral takes nine letters or digits, and nothing else


def parse_arguments(given: object) -> dict[str, Any] | None:
    """None unless they are a whole JSON object. LangChain would complete one that broke off."""
    try:
        for _ in range(2):  # some models encode them twice
            if isinstance(given, str):
                given = json.loads(given, strict=False) if given.strip() else None
        check_size(given)
    except (RecursionError, RequestError, ValueError):
        return None
    if given is None:
        return {}
    return given if isinstance(given, dict) else None


@dataclass
class PartialCall:
    """A partial call holds the fragments of one tool call that have arrived so far."""

    index: int
    id: str | None = None
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith(("}", '}"')):
            return False
        return parse_arguments(self.arguments) is not None

    def is_continued_by(self, id_: str | None, name: str | None, piece: str) -> bool:
        if not name or not self.name:
            return True
        if id_ and self.id and id_ != self.id:  # a few servers give each fragment an id
            return name == self.name and bool(self.pieces) and not self.is_whole
        starts_anew = name != self.name or (piece.startswith("{") and piece != self.arguments)
        return not (starts_anew and self.is_whole)


class CallAssembler:
    """The assembler joins streamed fragments into tool calls.

    Fragments may repeat the name, lack an index, or share one index or id between calls.
    """

    def __init__(self) -> None:
        self.calls: list[PartialCall] = []
        self._latest: dict[object, PartialCall] = {}

    def add(
        self, index: int | None, id_: str | None, name: str | None, piece: object
    ) -> tuple[PartialCall, str, str]:
        """The fragment's call, and what it adds to the name and to the arguments."""
        if piece is None:
            piece = ""
        elif not isinstance(piece, str):
            piece = json.dumps(piece)
        call = self._latest.get(index if index is not None else id_)
        if call is None and index is None and self.calls:
            call = self.calls[-1]
        if call is None or not call.is_continued_by(id_, name, piece):
            call = PartialCall(index=len(self.calls))
            self.calls.append(call)
        self._latest |= {key: call for key in (index, id_) if key is not None}
        more_name = ""
        if name and name != call.name and not (call.name and call.pieces):
            more_name = name
        if piece.startswith("{") and call.is_whole and piece == call.arguments:
            piece = ""  # some servers repeat the whole call in their last chunk
        call.id = call.id or id_
        call.name += more_name
        if piece:
            call.pieces.append(piece)
        return call, more_name, piece
