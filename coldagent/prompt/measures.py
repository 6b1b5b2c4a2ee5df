"""The two ways to measure a prompt, and how each makes a turn smaller."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.conversation.turn import NO_ANSWER, StoredTurn, without_tool_steps
from coldagent.messages.content import (
    CUT_MARK,
    as_json,
    calls_of,
    text_of,
    with_preface,
    with_text,
    without_kept_reasoning,
    without_media,
)
from coldagent.prompt.tokens import TokenCounter
from coldagent.stores.contract import EVERYTHING

_LEAST_RESULT_TOKENS = 24
_BRIEF_RESULT_CHARACTERS = 300


class Measure(ABC):
    """A measure sizes the parts of a prompt in one unit; what it does not count has size 0."""

    @abstractmethod
    def size(self, turn: StoredTurn) -> int: ...

    @abstractmethod
    def abridged(self, turn: StoredTurn, room: int) -> StoredTurn:
        """The turn, shortened to `room` as far as it can be, with a mark that shows the cut."""

    def cost(self, messages: Sequence[BaseMessage]) -> int:
        return 0

    def of_text(self, text: str) -> int:
        return 0

    def of_schemas(self, schemas: Sequence[Any]) -> int:
        return 0

    def of_tokens(self, tokens: int) -> int:
        return 0

    def tokens_in(self, room: int) -> int:
        return EVERYTHING


class Messages(Measure):
    """This measure counts the messages of the history, and nothing else."""

    def size(self, turn: StoredTurn) -> int:
        return len(turn.sent)

    def abridged(self, turn: StoredTurn, room: int) -> StoredTurn:
        return brief(turn)


class Tokens(Measure):
    """This measure counts the tokens of the whole prompt."""

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter

    def size(self, turn: StoredTurn) -> int:
        # This runs for every turn of every prompt, so a cached size skips the call to `memo`.
        known = turn.derived.get("tokens")
        if known and known[0] == self._counter.identity:
            return known[1]  # type: ignore[no-any-return]
        return turn.memo("tokens", self._counter.identity, lambda: self.cost(turn.sent))

    def abridged(self, turn: StoredTurn, room: int) -> StoredTurn:
        key = self._counter.identity, room
        return turn.memo("abridged", key, lambda: StoredTurn(turn.id, self._within(turn, room)))

    def cost(self, messages: Sequence[BaseMessage]) -> int:
        return self._counter.messages(messages)

    def of_text(self, text: str) -> int:
        # One spare token, since text can be split differently where two pieces meet.
        return self._counter.text(text) + 1 if text else 0

    def of_schemas(self, schemas: Sequence[Any]) -> int:
        return self._counter.per_prompt + self._counter.text(as_json(schemas) if schemas else "")

    def of_tokens(self, tokens: int) -> int:
        return tokens

    def tokens_in(self, room: int) -> int:
        return room

    def _within(self, turn: StoredTurn, room: int) -> list[BaseMessage]:
        """Leave out reasoning, then tool results, tool steps, pictures and the middle of texts."""
        turn = StoredTurn(turn.id, [without_kept_reasoning(message) for message in turn.sent])
        if self.size(turn) <= room:
            return turn.sent
        results = [at for at, message in enumerate(turn.sent) if message.type == "tool"]
        spare = room - _LEAST_RESULT_TOKENS * len(results)
        if results and self.cost(blanked(turn.sent, results)) <= spare:
            return shortened(turn.sent, results, room, self._counter)
        messages = brief(turn).sent
        everything = range(len(messages))
        if self.cost(blanked(messages, everything)) > room - _LEAST_RESULT_TOKENS * len(messages):
            messages = [without_media(message) for message in messages]
        return shortened(messages, everything, room, self._counter, keep_end=True)


def blanked(messages: Sequence[BaseMessage], indices: Sequence[int]) -> list[BaseMessage]:
    chosen = set(indices)
    return [with_text(m, "") if at in chosen else m for at, m in enumerate(messages)]


def shortened(
    messages: Sequence[BaseMessage],
    indices: Sequence[int],
    tokens: int,
    counter: TokenCounter,
    keep_end: bool = False,
) -> list[BaseMessage]:
    """The messages, with the longest texts of those at `indices` cut so that all fit."""
    texts = [text_of(messages[at]) for at in indices]
    cut = counter.cut_evenly(texts, tokens - counter.messages(blanked(messages, indices)), keep_end)
    changed = {at: new for at, old, new in zip(indices, texts, cut, strict=True) if new != old}
    return [with_text(m, changed[at]) if at in changed else m for at, m in enumerate(messages)]


def brief(turn: StoredTurn) -> StoredTurn:
    """Only the question and the answer."""
    if len(turn.sent) <= 2:
        return turn
    return turn.memo("brief", None, lambda: StoredTurn(turn.id, _question_and_answer(turn.sent)))


def _question_and_answer(sent: list[BaseMessage]) -> list[BaseMessage]:
    messages = without_tool_steps(sent)
    question = next(m for m in reversed(messages) if isinstance(m, HumanMessage))
    answer = messages[-1] if messages[-1] is not question else AIMessage("")
    names = {call["id"]: call["name"] or "" for message in sent for call in calls_of(message)}
    left_out = f" Tools called: {', '.join(dict.fromkeys(names.values()))}." if names else ""
    if answer is NO_ANSWER:  # the results are then the only sign of what was done
        results = (text_of(m)[:_BRIEF_RESULT_CHARACTERS] for m in sent if m.type == "tool")
        left_out += f" Their results began: {as_json(list(results))}"
    return [question, with_preface(answer, f"{CUT_MARK.strip()}{left_out}\n")]
