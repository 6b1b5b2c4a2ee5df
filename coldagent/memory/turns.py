"""A finished turn: the unit that is stored, and that windows keep or drop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from coldagent.messages import calls_of, capped, without_reasoning

T = TypeVar("T")
Status = Literal["complete", "interrupted"]

# Providers want the user to speak first, and the assistant to speak after a tool.
_OPENING = HumanMessage("[The conversation begins.]")
NO_ANSWER = AIMessage("[This turn was interrupted before its answer.]")


@dataclass(eq=False, repr=False)
class Turn:
    """Never changed once made: turns are cached, and shared between threads and agents."""

    id: str
    messages: list[BaseMessage]
    status: Status = "complete"
    member: str = ""
    """Who asked, when users share the conversation."""
    window_from: str | None = None
    """With `evict_to`: the id of the oldest turn in the window once this one was stored."""
    start: int = 0
    """The position of its first record in the log."""
    stored_bytes: int = 0
    derived: dict[str, tuple[object, Any]] = field(default_factory=dict, init=False)

    @property
    def end(self) -> int:
        return self.start + len(self.messages)

    @cached_property
    def sent(self) -> list[BaseMessage]:
        """The messages as every provider accepts them, even if an app loaded an irregular turn."""
        messages = [capped(without_reasoning(m)) for m in self.messages if m.type != "system"]
        if not _calls_are_answered(messages):
            messages = without_tool_steps(messages)
        messages = [m for m in messages if m.content or calls_of(m) or m.type == "tool"]
        if messages and messages[0].type != "human":
            messages.insert(0, _OPENING)
        return [*messages, NO_ANSWER] if messages and messages[-1].type == "tool" else messages

    def memo(self, kind: str, key: object, compute: Callable[[], T]) -> T:
        """A value derived from this turn. Only the latest of each kind is kept."""
        if (known := self.derived.get(kind)) is None or known[0] != key:
            known = self.derived[kind] = key, compute()
        value: T = known[1]
        return value


def extended(turns: list[Turn], new: Sequence[Turn]) -> list[Turn]:
    """The turns after `new` are appended. What does not open with a question joins the last."""
    if not turns or not new or isinstance(new[0].messages[0], HumanMessage):
        return [*turns, *new]
    last, rest = turns[-1], new[0]
    whole = replace(
        last,
        messages=last.messages + rest.messages,
        status=rest.status,
        window_from=rest.window_from,
        stored_bytes=last.stored_bytes + rest.stored_bytes,
    )
    return [*turns[:-1], whole, *new[1:]]


def placed(turns: Iterable[Turn], position: int) -> list[Turn]:
    """The turns as they would lie in a log from `position` on."""
    moved = []
    for turn in turns:
        moved.append(replace(turn, start=position))
        position += len(turn.messages)
    return moved


def index_of(id_: str, turns: Sequence[Turn]) -> int:
    """The index of a turn, or -1."""
    return next((at for at in reversed(range(len(turns))) if turns[at].id == id_), -1)


def split_turns(messages: Iterable[BaseMessage]) -> list[list[BaseMessage]]:
    """Group a transcript at its user messages. System messages are never history."""
    groups: list[list[BaseMessage]] = []
    for message in messages:
        if isinstance(message, SystemMessage):
            continue
        if not groups or isinstance(message, HumanMessage):
            groups.append([])
        groups[-1].append(message)
    return groups


def without_tool_steps(messages: list[BaseMessage]) -> list[BaseMessage]:
    return [m for m in messages if isinstance(m, HumanMessage | AIMessage) and not calls_of(m)]


def _calls_are_answered(messages: list[BaseMessage]) -> bool:
    waiting: list[str | None] = []
    for message in messages:
        if isinstance(message, ToolMessage):
            if message.tool_call_id not in waiting:
                return False
            waiting.remove(message.tool_call_id)
        elif waiting:
            return False
        else:
            waiting = [call["id"] for call in calls_of(message)]
    return not waiting
