"""A finished turn: the unit that windows keep or drop."""

from collections.abc import Iterable

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from coldagent.memory.tokens import TokenCounter
from coldagent.messages import calls_of, text_of, without_reasoning

_SPEAKERS = {"human": "User", "ai": "Assistant", "tool": "Tool"}


class Turn:
    """Never changed once made: turns are cached, and shared between threads and agents."""

    def __init__(self, id_: str, messages: list[BaseMessage], window_from: str | None = None):
        self.id = id_
        self.messages = messages
        self.window_from = window_from
        """With `evict_to`: the id of the oldest turn in the window once this one was stored."""
        self.sent = _replayable(messages)
        self._tokens: dict[object, int] = {}
        self._quoted: str | None = None
        self._beginnings: dict[object, list[str]] = {}

    def brief(self) -> "Turn":
        """Only the question and the answer, for when the whole turn does not fit."""
        if len(self.sent) <= 2:
            return self
        talk = _without_tool_steps(self.sent)
        question = next(m for m in reversed(talk) if isinstance(m, HumanMessage))
        return Turn(self.id, [question] if talk[-1] is question else [question, talk[-1]])

    @property
    def quoted(self) -> str:
        if self._quoted is None:
            self._quoted = "".join(f"{line}\n" for line in self.lines())
        return self._quoted

    def lines(self) -> list[str]:
        texts = ((_SPEAKERS.get(m.type, "Note"), text_of(m)) for m in self.messages)
        return [f"{speaker}: {text}" for speaker, text in texts if text]

    def beginnings(self, counter: TokenCounter, tokens: int) -> list[str]:
        """The lines of `brief`, cut to fit in `tokens`."""
        if (lines := self._beginnings.get(key := (counter.identity, tokens))) is None:
            lines = counter.cut_evenly(self.brief().lines(), tokens)
            self._beginnings = {key: lines}
        return lines

    def tokens(self, counter: TokenCounter) -> int:
        if (tokens := self._tokens.get(counter.identity)) is None:
            tokens = counter.messages(self.sent)
            self._tokens = {counter.identity: tokens}
        return tokens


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


def _replayable(messages: list[BaseMessage]) -> list[BaseMessage]:
    """The messages as every provider accepts them, even if an app loaded an irregular turn."""
    messages = [without_reasoning(message) for message in messages if message.type != "system"]
    if messages and not _calls_are_answered(messages):
        messages = _without_tool_steps(messages)
    messages = [m for m in messages if m.content or calls_of(m) or m.type == "tool"]
    return messages if messages and messages[0].type == "human" else []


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
    return not waiting and not isinstance(messages[-1], ToolMessage)


def _without_tool_steps(messages: list[BaseMessage]) -> list[BaseMessage]:
    return [m for m in messages if isinstance(m, HumanMessage | AIMessage) and not calls_of(m)]
