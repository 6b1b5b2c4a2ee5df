"""The lists that `agent.memory` returns, as tables and data frames."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib import import_module
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage

from coldagent import notebook
from coldagent.response import Turn

T = TypeVar("T")


class Listing(list[T]):
    """A listing is a list that a notebook draws as a table."""

    def __init__(self, kind: type[T], entries: Iterable[T]) -> None:
        super().__init__(entries)
        self._kind = kind

    def to_frame(self) -> Any:
        """A `pandas.DataFrame` with a row for each entry, and one plain value in each cell."""
        pandas = import_module("pandas")
        frame = pandas.DataFrame(self._rows(), columns=self._columns(), dtype=object)
        for column in frame:
            if column.endswith("_at"):  # one column cannot hold times in several zones
                frame[column] = pandas.to_datetime(frame[column], utc=True)
            elif column not in ("name", "conversation"):  # there, None must not become NaN
                frame[column] = frame[column].infer_objects()
        return frame

    def _repr_html_(self) -> str:
        return notebook.table_html(self._columns(), self._rows())

    def _columns(self) -> list[str]:
        kind: Any = self._kind
        return list(_TURN_COLUMNS) if kind is Turn else [each.name for each in fields(kind)]

    def _rows(self) -> list[list[object]]:
        if self._kind is Turn:
            return [[cell(turn) for cell in _TURN_COLUMNS.values()] for turn in self]
        columns = self._columns()
        return [[getattr(entry, name) for name in columns] for entry in self]


def _text_if(kind: str, message: BaseMessage) -> str:
    return str(message.text) if message.type == kind else ""


_TURN_COLUMNS: dict[str, Callable[[Any], object]] = {
    "id": lambda turn: turn.id,
    "created_at": lambda turn: turn.created_at,
    "status": lambda turn: turn.status,
    "question": lambda turn: _text_if("human", turn.messages[0]),
    "answer": lambda turn: _text_if("ai", turn.messages[-1]),
    "calls": lambda turn: len(turn.calls),
    "input_tokens": lambda turn: turn.usage.input_tokens,
    "output_tokens": lambda turn: turn.usage.output_tokens,
}
