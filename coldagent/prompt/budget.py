"""From what a prompt could hold to what it does hold. Nothing here does I/O or changes a store.

system | summary, history | passages, recalled turns, question | tool steps
'------ the same from call to call -----'
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.messages import BaseMessage, SystemMessage, trim_messages

from coldagent.config.sections import DEFAULT_MAX_TOKENS
from coldagent.conversation.turn import StoredTurn, index_of, without_tool_steps
from coldagent.errors import ConfigError, MessageTooLargeError
from coldagent.messages.content import (
    CUT_MARK,
    calls_of,
    capped,
    text_of,
    well_formed,
    with_preface,
    without_media,
    without_signed_reasoning,
)
from coldagent.prompt import framing
from coldagent.prompt.measures import Measure, Messages, Tokens, blanked, shortened
from coldagent.prompt.packing import packed

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from langchain_core.documents import Document

    from coldagent.config.sections import MemoryKeys
    from coldagent.prompt.tokens import TokenCounter

DEFAULT_SUMMARY_TOKENS = 500
_MARK_TOKENS = 16
_LEAST_WORTH_SENDING = 32


class PromptParts(NamedTuple):
    """Everything that a prompt could hold."""

    question: Sequence[BaseMessage] = ()
    turns: Sequence[StoredTurn] = ()
    persona: str = ""
    personal: str = ""
    """The user's own persona and preferences."""
    summary: str = ""
    schemas: Sequence[Any] = ()
    instruction: str = ""
    passages: Sequence[Document] = ()
    found: Sequence[framing.StoredMessage] = ()
    """Earlier messages that bear on the question, best first."""
    conversation: str | None = None
    steps: Sequence[BaseMessage] = ()

    def without_media(self) -> PromptParts:
        """With no picture or file but the question's own."""
        turns = [replace(t, messages=list(map(without_media, t.sent))) for t in self.turns]
        steps = [without_media(without_signed_reasoning(step)) for step in self.steps]
        return self._replace(turns=turns, steps=steps)


class Prompt(NamedTuple):
    messages: list[BaseMessage]
    stable: int
    """How many of `messages` the next turn's prompt will start with."""
    sources: list[Document]
    window: Window
    edge: WindowEdge


class WindowEdge(NamedTuple):
    """What a turn's write needs to know of its prompt, to settle where the next window begins."""

    oldest_turn: str | None
    """The id of the window's oldest turn, if it has any."""
    next_room: int
    """What the next prompt is likely to leave for history."""


class Window(NamedTuple):
    start: int
    """The index of its oldest turn."""
    messages: list[BaseMessage]
    size: int
    abridged: frozenset[int]

    def lacking(
        self, turns: Sequence[StoredTurn], name: str | None
    ) -> Callable[[framing.StoredMessage], bool]:
        """Whether a message is worth recalling. Those after `turns` are being replaced."""
        start = turns[self.start - 1].end if self.start else turns[0].start if turns else 0
        abridged = {turns[at].id for at in self.abridged}
        return lambda m: m.conversation != name or m.position < start or m.turn_id in abridged


class _WholeTurns(NamedTuple):
    """Counts part of a turn as all of it, so that `trim_messages` cuts only between turns."""

    lengths: list[int]
    sizes: list[int]

    def get_num_tokens_from_messages(self, newest: list[BaseMessage]) -> int:
        return self.sizes[bisect_left(self.lengths, len(newest))]


@dataclass(frozen=True)
class Budget:
    measure: Measure
    limit: int
    counter: TokenCounter
    evict_to: int | None = None
    recall_tokens: int = 0
    summary_tokens: int = 0

    @classmethod
    def of(cls, keys: MemoryKeys, counter: TokenCounter) -> Budget:
        measure = Tokens(counter) if keys.by_tokens else Messages()
        budget = cls(measure, keys.limit, counter, keys.evict_to)
        tokens, recall, summary = budget.max_tokens or DEFAULT_MAX_TOKENS, 0, 0
        if keys.recall:
            recall = max(1, int(keys.recall.share * tokens))
            if keys.evict_to:  # the history needs room to grow between cuts
                gap = max(keys.limit // 8, (keys.limit - keys.evict_to) // 2)
                recall = min(recall, measure.tokens_in(gap))
        if keys.summarize:
            summary = keys.summarize.max_tokens or max(16, min(DEFAULT_SUMMARY_TOKENS, tokens // 8))
            if summary > max(16, measure.tokens_in(keys.limit // 2)):
                raise ConfigError("chat_memory.summarize.max_tokens: at most half of max_tokens.")
        return replace(budget, recall_tokens=recall, summary_tokens=summary)

    @property
    def max_tokens(self) -> int | None:
        return self.measure.of_tokens(self.limit) or None

    def prompt(self, parts: PromptParts) -> Prompt:
        measure, summary = self.measure, framing.framed_summary(parts.summary)
        asked = measure.cost(parts.question) + measure.of_text(parts.instruction)
        system, room = self._system(parts, self.limit - asked)
        reserved = measure.of_text(summary) + measure.of_tokens(self.recall_tokens)
        next_room = room + asked - reserved - min(asked, self.limit // 16)
        sources = self._passages(parts.passages, room // 2)
        notes = framing.framed_passages(source.page_content for source in sources)
        room -= measure.of_text(notes)
        steps = self._steps(parts.steps, room)
        # The steps come first, then the summary, recalled turns and the history.
        spare = room - measure.cost(steps)
        summary = summary if measure.of_text(summary) <= spare else ""
        room, spare = room - measure.of_text(summary), spare - measure.of_text(summary)
        recalled = self._recalled(parts, room, next_room)
        if (quoted := measure.of_text(recalled)) > spare:
            quoted = measure.of_text(recalled := self._recalled(parts, spare, next_room))
        held = measure.of_tokens(self.recall_tokens if self.evict_to else 0)
        held = max(quoted, min(held, spare - self._latest(parts, spare)))
        window = self._window(parts.turns, spare - held, next_room)
        notes = parts.instruction + notes + recalled
        talk = [*window.messages, *parts.question]
        if talk:
            talk[-1] = with_preface(talk[-1], notes)
            talk[0] = with_preface(talk[0], summary)
        messages = system + talk + steps
        stable = len(messages) - (len(steps) + 1 if notes else 0)
        oldest = parts.turns[window.start].id if window.start < len(parts.turns) else None
        return Prompt(messages, stable, sources, window, WindowEdge(oldest, next_room))

    def smaller(self, parts: PromptParts, refused: Prompt) -> Iterator[Prompt]:
        """Ever less of a prompt that the provider refused, each with half of what could go."""
        steps = [without_signed_reasoning(step) for step in parts.steps]
        turns = parts.turns[refused.window.start :]
        parts = parts._replace(turns=turns, steps=steps, found=())
        this_turn = parts._replace(turns=(), summary="")
        least = this_turn._replace(passages=()).without_media()
        results = _cuttable(steps)
        blank = this_turn._replace(passages=(), steps=blanked(parts.steps, results))
        floor = self._size(blank) + _MARK_TOKENS * (2 + len(results))
        whole_turn, spare = self._size(this_turn), self.tokens(parts, refused) - floor
        while (spare := spare // 2) >= _LEAST_WORTH_SENDING and floor + spare > whole_turn:
            yield self._within(floor + spare, parts)
        yield self.prompt(this_turn)
        spare = whole_turn - floor
        while (spare := spare // 2) >= _LEAST_WORTH_SENDING:
            yield self._within(floor + spare, this_turn)
        if results or parts.passages:
            yield self._within(floor, least)

    def _size(self, parts: PromptParts) -> int:
        return self.tokens(parts, self.prompt(parts))

    def _within(self, tokens: int, parts: PromptParts) -> Prompt:
        return Budget(Tokens(self.counter), tokens, self.counter).prompt(parts)

    def tokens(self, parts: PromptParts, prompt: Prompt) -> int:
        tokens = Tokens(self.counter)
        return tokens.of_schemas(parts.schemas) + tokens.cost(prompt.messages)

    def is_filled_by(self, turns: Sequence[StoredTurn]) -> bool:
        """Whether no older turn could get into a window."""
        return self._newest(turns, self.limit, 0)[1].sizes[-1] >= self.limit

    def next_start(self, turns: Sequence[StoredTurn], edge: WindowEdge) -> int:
        """With `evict_to`: where the next window begins, now that `turns` end with a new one."""
        if self.summary_tokens:
            start = self.resumed_at(turns[:-1])
        else:
            start = max(0, index_of(edge.oldest_turn, turns)) if edge.oldest_turn else 0
        window = self._select(turns, edge.next_room, start, self._cut_size(edge.next_room))
        return min(window.start, len(turns) - 1)

    def summary_batches(self, turns: Sequence[StoredTurn]) -> Iterator[list[str]]:
        """Quotes of the turns, in groups that one call to the summary's model can read."""
        room = max(1000, (self.max_tokens or DEFAULT_MAX_TOKENS) * 3 // 4)
        batch, size = list[str](), 0
        for turn in turns:
            if (tokens := self.counter.text(quote := framing.quote(turn))) > room:
                lines = framing.lines_of(without_tool_steps(turn.messages))
                quote = framing.as_quote(self.counter.cut_evenly(lines, room))
                tokens = self.counter.text(quote)
            if batch and size + tokens > room:
                yield batch
                batch, size = [], 0
            batch.append(quote)
            size += tokens
        if batch:
            yield batch

    def _system(self, parts: PromptParts, room: int) -> tuple[list[BaseMessage], int]:
        """The system message, if any, and the room left. Only the user's part is ever cut."""
        measure, persona, personal = self.measure, parts.persona, parts.personal
        room -= measure.of_schemas(parts.schemas)
        if personal and self.max_tokens:
            spare = room - measure.cost([SystemMessage(persona)]) - 2
            personal = self.counter.cut(personal, max(spare // 2, spare - self.limit // 4))
            personal = "" if personal == CUT_MARK else personal
        text = "\n\n".join(filter(None, (persona, personal)))
        system: list[BaseMessage] = [SystemMessage(text)] if text else []
        return system, self._checked(room - measure.cost(system))

    def _steps(self, steps: Sequence[BaseMessage], room: int) -> list[BaseMessage]:
        fitted = [capped(step) for step in steps]
        if self.measure.cost(fitted) > room:
            fitted = shortened(fitted, _cuttable(fitted), room, self.counter)
            self._checked(room - self.measure.cost(fitted))
        return fitted

    def _checked(self, room: int) -> int:
        if room < 0:
            raise MessageTooLargeError(
                f"With the system message and any tools, this turn needs {self.limit - room:,} "
                f"tokens, and max_tokens is {self.limit:,}. Shorten it or raise "
                "chat_memory.max_tokens."
            )
        return room

    def _passages(self, documents: Sequence[Document], room: int) -> list[Document]:
        """The passages that fit, in the retriever's order; failing any, the start of the first."""
        kept, left = [], room
        for document in documents:
            if (
                cost := self.measure.of_text(framing.framed_passages([document.page_content]))
            ) <= left:
                kept.append(document)
                left -= cost
        if kept or not documents:
            return kept
        text, left = well_formed(documents[0].page_content), room
        while (text := self.counter.cut(text, left := left - _MARK_TOKENS)) != CUT_MARK:
            if (over := self.measure.of_text(framing.framed_passages([text])) - room) <= 0:
                return [documents[0].model_copy(update={"page_content": text})]
            left -= over
        return []

    def _recalled(self, parts: PromptParts, room: int, next_room: int) -> str:
        """The best of what was found that the window lacks. The latest turn comes before any."""
        if not parts.found:
            return ""
        measure, turns = self.measure, parts.turns
        tokens = min(self.recall_tokens, measure.tokens_in(room - self._latest(parts, room)))
        window = self._window(turns, room - measure.of_tokens(tokens), next_room)
        if self.max_tokens and not window.start:  # it may have what a short conversation leaves
            tokens = max(tokens, room - window.size)
        lacks = window.lacking(turns, parts.conversation)
        found, question = filter(lacks, parts.found), text_of(parts.question[-1])
        chosen, note = packed(found, question, tokens - 1, self.counter)
        if self.evict_to or not (self.max_tokens and window.start):
            return note
        window = self._window(turns, room - measure.of_text(note), next_room)  # it takes the rest
        lacks = window.lacking(turns, parts.conversation)
        return framing.framed_recall(each for each in chosen if lacks(each[0]))

    def _latest(self, parts: PromptParts, room: int) -> int:
        return self._select(parts.turns[-1:], room).size if self.recall_tokens else 0

    def _window(self, turns: Sequence[StoredTurn], room: int, next_room: int) -> Window:
        # With a summary, the deep cut waits for the write, which folds in what it evicts.
        cut_to = None if self.summary_tokens else self._cut_size(next_room)
        return self._select(turns, room, self.resumed_at(turns), cut_to)

    def resumed_at(self, turns: Sequence[StoredTurn]) -> int:
        """Where the window began when the last turn was stored, on whichever node."""
        if self.evict_to and turns and (oldest := turns[-1].window_from):
            return max(0, index_of(oldest, turns))
        return 0

    def _cut_size(self, room: int) -> int | None:
        """`evict_to`, or less if the rest of the prompt leaves history little `room` above it."""
        if not self.evict_to:
            return None
        half_gap_below = room - (self.limit - self.evict_to) // 2
        return min(self.evict_to, max(half_gap_below, room * self.evict_to // self.limit))

    def _select(
        self, turns: Sequence[StoredTurn], room: int, start: int = 0, cut_to: int | None = None
    ) -> Window:
        """The newest of `turns[start:]` that fit in `room`; if not all do, in `cut_to`."""
        newest, totals = self._newest(turns, room, start)
        if cut_to is not None and totals.sizes[-1] > room and newest:
            room = min(room, max(cut_to, totals.sizes[1]))
        candidates = [message for turn in reversed(newest) for message in turn.sent]
        messages = trim_messages(candidates, max_tokens=room, token_counter=totals)  # type: ignore[call-overload]
        kept = len(newest) if messages == candidates else bisect_left(totals.lengths, len(messages))
        indices = range(len(turns) - 1, len(turns) - 1 - kept, -1)
        abridged = (at for at, turn in zip(indices, newest, strict=False) if turn is not turns[at])
        return Window(len(turns) - kept, messages, totals.sizes[kept], frozenset(abridged))

    def _newest(
        self, turns: Sequence[StoredTurn], room: int, start: int
    ) -> tuple[list[StoredTurn], _WholeTurns]:
        """Newest first, as they would be sent, up to the first that does not fit."""
        size_of, half = self.measure.size, max(2, self.limit // 2)
        newest, lengths, sizes, most = [], [0], [0], room
        for at in range(len(turns) - 1, start - 1, -1):
            if (size := size_of(turn := turns[at])) > most:
                smaller = self.measure.abridged(turn, min(half, most))
                size, turn = min((size, turn), (size_of(smaller), smaller), key=lambda t: t[0])
            newest.append(turn)
            lengths.append(lengths[-1] + len(turn.sent))
            sizes.append(sizes[-1] + size)
            if sizes[-1] > room:
                break
            most = half
        return newest, _WholeTurns(lengths, sizes)


def _cuttable(steps: Sequence[BaseMessage]) -> list[int]:
    """Tool results and rejected replies."""
    return [at for at, step in enumerate(steps) if step.type != "human" and not calls_of(step)]
