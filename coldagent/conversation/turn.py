"""A finished turn: the unit that is stored, and that windows keep or drop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import tool_call

from coldagent.conversation import calls
from coldagent.messages.content import calls_of, capped, without_reasoning
from coldagent.response import PendingCall, Status, TurnCall, Usage
from coldagent.stores.codec import new_id

T = TypeVar("T")

# Providers want the user to speak first, and the assistant to speak after a tool.
_CONVERSATION_BEGINS = HumanMessage("[The conversation begins.]")
NO_ANSWER = AIMessage("[This turn was interrupted before its answer.]")
_NO_RESULT = "[No result was recorded.]"


def _internal(default: Any) -> Any:
    return field(default=default, repr=False, compare=False)


class StoredVector(NamedTuple):
    """A stored vector is the embedding of one message, kept in that message's record."""

    text_key: str
    """The `text_key` of what was embedded, so that a rewritten message does not inherit it."""
    model: str
    values: str


def text_key(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass
class StoredTurn:
    """A question, any tool steps and the answer. Cached turns are shared, and never changed."""

    id: str
    messages: list[BaseMessage] = field(repr=False)
    status: Status = "complete"
    """"complete", "stopped" or "interrupted"."""
    created_at: datetime | None = None
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    usage: Usage = field(default=Usage())
    member: str = _internal("")
    """Who asked, when users share the conversation."""
    window_from: str | None = _internal(None)
    """With `evict_to`: the id of the oldest turn in the window once this one was stored."""
    request: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """While calls wait for approval: what else is needed to go on."""
    fingerprint: str = _internal("")
    """The real question's fingerprint, if it was redacted and asking it again may continue it."""
    duration: float = _internal(0.0)
    """For an unfinished turn: the seconds from `created_at` to its latest step."""
    handed_to: str | None = _internal(None)
    """The name of the agent that answered, after a hand-off."""
    is_private: bool = _internal(False)
    """It is never recalled or searched from another conversation, and never learned from."""
    is_generated: bool = _internal(False)
    """Whether it was answered in this conversation, rather than imported."""
    thread: str = _internal("")
    """The LangGraph thread that it belongs to, if any."""
    version: str = _internal("")
    """The id of its last record, which is new whenever the turn is rewritten."""
    start: int = _internal(0)
    """The position of its first record in the log."""
    stored_bytes: int = _internal(0)
    vectors: Mapping[str, StoredVector] = field(default_factory=dict, repr=False, compare=False)
    """Its messages' vectors, by `text_key`."""
    derived: dict[str, tuple[object, Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def calls(self) -> list[TurnCall]:
        """Its tool calls, in order, each with its state."""
        return calls.listed(self.messages, self.id)

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that `resume` can answer."""
        return calls.pending(self.messages) if self.request else []

    @property
    def end(self) -> int:
        return self.start + len(self.messages)

    @cached_property
    def sent(self) -> list[BaseMessage]:
        """The messages as every provider accepts them, even if an app loaded an irregular turn."""
        messages = [capped(_portable(m)) for m in self.messages if m.type != "system"]
        messages = _paired([m for m in messages if m.content or calls_of(m) or m.type == "tool"])
        if messages and messages[0].type != "human":
            messages.insert(0, _CONVERSATION_BEGINS)
        return [*messages, NO_ANSWER] if messages and messages[-1].type == "tool" else messages

    def memo(self, kind: str, key: object, compute: Callable[[], T]) -> T:
        """A value derived from this turn. Only the latest of each kind is kept."""
        if (known := self.derived.get(kind)) is None or known[0] != key:
            known = self.derived[kind] = key, compute()
        value: T = known[1]
        return value


class ThreadTurn(StoredTurn):
    """A turn with the messages that a graph has for it, which are sent with nothing added."""

    @cached_property
    def sent(self) -> list[BaseMessage]:
        return _paired([capped(_portable(message)) for message in self.messages])


def exchange_key(question: str, answer: str) -> str:
    """A digest by which a turn is recognised in a caller's list after it was trimmed."""
    return text_key(f"{question.strip()}\0{answer.strip()}")


def question_key(question: BaseMessage) -> str:
    """A short form of the id that a graph gave the question."""
    return f"{crc32(str(question.id).encode()):08x}"


def new_turn_id(position: int) -> str:
    """A random id that ends with the turn's position, so the turn is found without a search."""
    return f"{new_id()}{position:x}"


def position_in(turn_id: str) -> int | None:
    try:
        return abs(int(turn_id[16:23], 16))
    except ValueError:
        return None


def extended(turns: list[StoredTurn], new: Sequence[StoredTurn]) -> list[StoredTurn]:
    """The turns after `new` are appended. What does not open with a question joins the last."""
    if not turns or not new or isinstance(new[0].messages[0], HumanMessage):
        return [*turns, *new]
    last, rest = turns[-1], new[0]
    whole = replace(
        last,
        messages=last.messages + rest.messages,
        status=rest.status,
        window_from=rest.window_from,
        usage=rest.usage,
        duration=rest.duration,
        handed_to=rest.handed_to,
        request=rest.request,
        version=rest.version,
        stored_bytes=last.stored_bytes + rest.stored_bytes,
        vectors={**last.vectors, **rest.vectors},
    )
    return [*turns[:-1], whole, *new[1:]]


def approved_part(turn: StoredTurn) -> StoredTurn | None:
    """What stays of a replaced turn: its question, and the rounds in which an approved call ran."""
    steps = calls.without_open_calls(turn.messages)
    ran = [call.at for call in calls.calls_in(steps) if calls.has_approved_effect(call)]
    starts = [at for at, step in enumerate(steps) if step.type != "tool"]
    rounds = [
        steps[a:b] for a, b in pairwise([*starts, len(steps)]) if any(a < at < b for at in ran)
    ]
    if not rounds:
        return None
    return replace(
        turn,
        id=new_turn_id(turn.start),
        messages=[steps[0], *chain(*rounds)],
        status="interrupted",
        request=None,
        version=new_id(),
    )


def placed(turns: Iterable[StoredTurn], position: int) -> list[StoredTurn]:
    """The turns as they would lie in a log from `position` on."""
    moved = []
    for turn in turns:
        moved.append(replace(turn, start=position))
        position += len(turn.messages)
    return moved


def index_of(id_: str, turns: Sequence[StoredTurn]) -> int:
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


def as_sent(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """A request's messages, with those before the question made regular as stored turns are."""
    *earlier, question = messages
    return [*(m for group in split_turns(earlier) for m in StoredTurn("", group).sent), question]


def _portable(message: BaseMessage) -> BaseMessage:
    """The message with its calls only in `tool_calls`, which every provider's client reads."""
    message = without_reasoning(message)
    if not isinstance(message, AIMessage) or not calls_of(message):
        return message
    content = message.content
    if isinstance(content, list):
        content = [b for b in content if isinstance(b, str) or b["type"] != "function_call"] or ""
    broken = [
        tool_call(name=call["name"] or "tool", args={"unparsed": call["args"]}, id=call["id"])
        for call in message.invalid_tool_calls
    ]
    made = {"tool_calls": [*message.tool_calls, *broken], "invalid_tool_calls": []}
    return message.model_copy(update={"content": content, **made})


def _paired(messages: list[BaseMessage]) -> list[BaseMessage]:
    """The messages with a stand-in for each missing tool result, and for each missing call."""
    paired: list[BaseMessage] = []
    waiting: list[str] = []
    for message in messages:
        if isinstance(message, ToolMessage) and message.tool_call_id in waiting:
            waiting.remove(message.tool_call_id)
        else:
            paired += [ToolMessage(_NO_RESULT, tool_call_id=id_) for id_ in waiting]
            waiting = [call["id"] for call in calls_of(message)]
            if isinstance(message, ToolMessage):
                id_ = f"call_{crc32(f'{len(paired)} {message.tool_call_id}'.encode()):x}"
                call = {"name": message.name or "tool", "args": {}, "id": id_}
                paired.append(AIMessage("", tool_calls=[call]))
                message = message.model_copy(update={"tool_call_id": id_})
        paired.append(message)
    return paired + [ToolMessage(_NO_RESULT, tool_call_id=id_) for id_ in waiting]
