"""Choosing what fits in a prompt. Nothing here does I/O or changes a store.

A prompt is laid out as below. `room` is always in the unit of the limit: tokens or messages.

system | summary, history | passages, recalled turns, question | tool steps
'------ the same from call to call -----'
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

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
    without_kept_reasoning,
    without_signed_reasoning,
)
from coldagent.prompt import framing
from coldagent.prompt.measures import Measure, Messages, Tokens, blanked, shortened
from coldagent.prompt.packing import packed
from coldagent.prompt.parts import Prefaces, Prompt, PromptParts, Window, WindowEdge

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from langchain_core.documents import Document

    from coldagent.config.sections import MemoryKeys
    from coldagent.prompt.tokens import TokenCounter
    from coldagent.response import Fact

DEFAULT_SUMMARY_TOKENS = 500
_MARK_TOKENS = 16
_LEAST_WORTH_SENDING = 32


class _WholeTurns(NamedTuple):
    """This counter takes part of a turn for all of it, so `trim_messages` cuts between turns."""

    lengths: list[int]
    """At index n, the number of messages in the newest n turns."""
    sizes: list[int]
    """At index n, the size of the newest n turns."""

    def get_num_tokens_from_messages(self, newest: list[BaseMessage]) -> int:
        return self.sizes[bisect_left(self.lengths, len(newest))]


@dataclass(frozen=True)
class Budget:
    """A budget divides the size limit of a prompt among its parts."""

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
        tokens = budget.max_tokens or DEFAULT_MAX_TOKENS
        recall = summary = 0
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
        """Fit the parts, most important first. Each takes from the room that is still left."""
        measure = self.measure
        question_size = measure.cost(parts.question) + measure.of_text(parts.instruction)
        system, room = self._system(parts, self.limit - question_size)

        facts, facts_sent = self._facts(parts.facts, room // 3) if parts.facts else ("", 0)
        room -= measure.of_text(facts)

        summary = framing.framed_summary(parts.summary)
        summary_size = measure.of_text(summary)
        next_room = self._next_room(room, question_size, summary_size)

        sources = self._passages(parts.passages, room // 2)
        passages = framing.framed_passages(source.page_content for source in sources)
        room -= measure.of_text(passages)

        steps, steps_size = self._steps(parts.steps, room)
        room -= steps_size

        if summary_size <= room:
            room -= summary_size
        else:
            summary = ""

        quoted, recalled, recall_size = self._recall_share(parts, room, steps_size, next_room)
        room -= recall_size

        window = self._window(parts.turns, room, next_room)

        preface = parts.instruction + passages + recalled
        messages = system + _with_prefaces(
            [*window.messages, *parts.question], facts + summary, preface
        )
        # A preface is not stored, so the next turn's prompt differs from the question onwards.
        stable = len(messages) - 1 if preface else len(messages) + len(steps)
        oldest = parts.turns[window.start].id if window.start < len(parts.turns) else None
        return Prompt(
            messages=messages + steps,
            stable=stable,
            sources=sources,
            recalled=[message for message, _ in quoted],
            window=window,
            edge=WindowEdge(oldest, next_room),
            prefaces=Prefaces(facts, summary, passages, recalled),
            facts_sent=facts_sent,
        )

    def smaller(self, parts: PromptParts, refused: Prompt) -> Iterator[Prompt]:
        """Ever smaller prompts to try after the provider refused one.

        The history is halved until none is left, and then this turn's passages and tool results.
        """
        steps = [without_signed_reasoning(step) for step in parts.steps]
        turns = parts.turns[refused.window.start :]
        parts = parts._replace(turns=turns, steps=steps, found=())
        this_turn = parts._replace(turns=(), summary="", facts=())
        results = _cuttable(steps)
        blank = this_turn._replace(passages=(), steps=blanked(parts.steps, results))
        floor = self._size(blank) + _MARK_TOKENS * (2 + len(results))
        turn_size = self._size(this_turn)
        size, kept = max(floor, self.tokens(parts, refused)), len(turns)
        for spare in _halves(size - floor):
            if floor + spare <= turn_size:
                break
            size = floor + spare
            yield (prompt := self._within(size, parts))
            kept = len(turns) - prompt.window.start
        while kept := kept // 2:  # short turns are left when too few tokens remain to halve
            yield self._within(size, parts._replace(turns=turns[-kept:]))
        yield self.prompt(this_turn)
        for spare in _halves(turn_size - floor):
            yield self._within(floor + spare, this_turn)
        if results or parts.passages:
            yield self._within(floor, this_turn._replace(passages=()).without_media())

    def _size(self, parts: PromptParts) -> int:
        return self.tokens(parts, self.prompt(parts))

    def _within(self, tokens: int, parts: PromptParts) -> Prompt:
        return Budget(Tokens(self.counter), tokens, self.counter).prompt(parts)

    def tokens(self, parts: PromptParts, prompt: Prompt) -> int:
        tokens = Tokens(self.counter)
        return tokens.of_schemas(parts.schemas) + tokens.cost(prompt.messages)

    def is_filled_by(self, turns: Sequence[StoredTurn]) -> bool:
        """Whether no older turn could get into a window."""
        _, totals = self._newest(turns, self.limit, start=0)
        return totals.sizes[-1] >= self.limit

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

    def _facts(self, facts: Sequence[Fact], room: int) -> tuple[str, int]:
        """The newest facts that fit, framed, and how many they are."""
        while self.measure.of_text(text := framing.framed_facts(facts)) > room:
            facts = facts[1:]
        return text, len(facts)

    def _next_room(self, room: int, question_size: int, summary_size: int) -> int:
        """Estimate the next prompt's room for history, given the `room` beside this question."""
        next_question_size = min(question_size, self.limit // 16)
        recall_size = self.measure.of_tokens(self.recall_tokens)
        return room + question_size - next_question_size - summary_size - recall_size

    def _steps(self, steps: Sequence[BaseMessage], room: int) -> tuple[list[BaseMessage], int]:
        """The steps as they are sent, and their size."""
        fitted = [capped(step) for step in steps]
        size = self.measure.cost(fitted)
        if size > room:
            fitted = [without_kept_reasoning(step) for step in fitted]
            size = self.measure.cost(fitted)
        if size > room:
            fitted = shortened(fitted, _cuttable(fitted), room, self.counter)
            size = self.measure.cost(fitted)
            self._checked(room - size)
        return fitted, size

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
            size = self._passage_size(document.page_content)
            if size <= left:
                kept.append(document)
                left -= size
        if kept or not documents:
            return kept
        text, tokens = well_formed(documents[0].page_content), room
        while True:
            tokens -= _MARK_TOKENS
            text = self.counter.cut(text, tokens)
            if text == CUT_MARK:
                return []
            excess = self._passage_size(text) - room
            if excess <= 0:
                return [documents[0].model_copy(update={"page_content": text})]
            tokens -= excess

    def _passage_size(self, text: str) -> int:
        return self.measure.of_text(framing.framed_passages([text]))

    def _recall_share(
        self, parts: PromptParts, room: int, steps_size: int, next_room: int
    ) -> tuple[list[tuple[framing.StoredMessage, str]], str, int]:
        """The quotes, their framed text, and how much of `room` is set aside for it."""
        # Choose as if there were no tool steps, so that each call of a turn recalls the same.
        quoted, recalled = self._recalled(parts, room + steps_size, next_room)
        size = self.measure.of_text(recalled)
        if size > room:
            quoted, recalled = self._recalled(parts, room, next_room)
            size = self.measure.of_text(recalled)
        # With `evict_to` an unused share stays empty, so that recall does not move the window.
        reserved = self.measure.of_tokens(self.recall_tokens) if self.evict_to else 0
        return quoted, recalled, max(size, min(reserved, self._room_for_recall(parts, room)))

    def _recalled(
        self, parts: PromptParts, room: int, next_room: int
    ) -> tuple[list[tuple[framing.StoredMessage, str]], str]:
        """Quotes of the best found messages that the window does not already send."""
        if not parts.found:
            return [], ""
        measure, turns = self.measure, parts.turns
        tokens = min(self.recall_tokens, measure.tokens_in(self._room_for_recall(parts, room)))
        window = self._window(turns, room - measure.of_tokens(tokens), next_room)
        if self.max_tokens and not window.start:  # recall may use what a short history leaves
            tokens = max(tokens, room - window.size)
        found = filter(window.lacking(turns, parts.conversation), parts.found)
        today = parts.today or datetime.now(UTC).date()
        chosen, recalled = packed(
            found, text_of(parts.question[-1]), tokens - 1, self.counter, today
        )
        if self.evict_to or not self.max_tokens or not window.start:
            return chosen, recalled
        # The window grows into what recall left unused, and may now hold some of the quotes.
        window = self._window(turns, room - measure.of_text(recalled), next_room)
        lacks = window.lacking(turns, parts.conversation)
        chosen = [(found, quote) for found, quote in chosen if lacks(found)]
        return chosen, framing.framed_recall(chosen, today)

    def _room_for_recall(self, parts: PromptParts, room: int) -> int:
        """What is left of `room` after the latest turn, which matters more than recall."""
        if not self.recall_tokens:
            return room
        return room - self._select(parts.turns[-1:], room).size

    def _window(self, turns: Sequence[StoredTurn], room: int, next_room: int) -> Window:
        # With a summary, only the write cuts to `evict_to`, as it summarizes what it evicts.
        cut_to = None if self.summary_tokens else self._cut_size(next_room)
        return self._select(turns, room, self.resumed_at(turns), cut_to)

    def resumed_at(self, turns: Sequence[StoredTurn]) -> int:
        """Where the window began when the last turn was stored, by this process or another."""
        if self.evict_to and turns and (oldest := turns[-1].window_from):
            return max(0, index_of(oldest, turns))
        return 0

    def _cut_size(self, room: int) -> int | None:
        """The size to cut history to: `evict_to`, or less if it would have little room to grow."""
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
        """The turns as they would be sent, newest first, up to the first that does not fit.

        The latest is abridged if it exceeds `room`, and any other if it exceeds half the limit.
        """
        size_of, half = self.measure.size, max(2, self.limit // 2)
        newest, lengths, sizes = [], [0], [0]
        allowed = room
        for at in range(len(turns) - 1, start - 1, -1):
            turn = turns[at]
            size = size_of(turn)
            if size > allowed:
                abridged = self.measure.abridged(turn, min(half, allowed))
                if (abridged_size := size_of(abridged)) < size:
                    turn, size = abridged, abridged_size
            newest.append(turn)
            lengths.append(lengths[-1] + len(turn.sent))
            sizes.append(sizes[-1] + size)
            if sizes[-1] > room:
                break
            allowed = half
        return newest, _WholeTurns(lengths, sizes)


def _with_prefaces(messages: list[BaseMessage], first: str, last: str) -> list[BaseMessage]:
    """Put text in front of the first message and of the last, in place."""
    if messages:
        messages[-1] = with_preface(messages[-1], last)
        messages[0] = with_preface(messages[0], first)
    return messages


def _halves(tokens: int) -> Iterator[int]:
    """A half of `tokens`, a quarter, and so on while that is worth sending."""
    while (tokens := tokens // 2) >= _LEAST_WORTH_SENDING:
        yield tokens


def _cuttable(steps: Sequence[BaseMessage]) -> list[int]:
    """The indices of the steps whose text may be cut: tool results and rejected replies."""
    return [at for at, step in enumerate(steps) if step.type != "human" and not calls_of(step)]
