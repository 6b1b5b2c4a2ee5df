"""A running turn's prompt, kept within the limits as the turn grows.

system | summary, history | passages, recalled turns, question | tool steps
'------ the same from call to call -----'
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage, SystemMessage

from coldagent.errors import ConfigError, MessageTooLargeError
from coldagent.memory.tokens import as_json
from coldagent.memory.words import query_in
from coldagent.messages import text_of, with_preface, with_text, without_reasoning
from coldagent.turn.notes import fit_passages, fit_recalled, passages_note, recalled_note

if TYPE_CHECKING:
    from collections.abc import Sequence

    from langchain_core.documents import Document

    from coldagent.flow import Flow
    from coldagent.memory.conversation import Conversation, View
    from coldagent.memory.recall import Recall
    from coldagent.memory.window import Selection


class Prompt:
    def __init__(
        self,
        conversation: Conversation,
        view: View,
        system_text: str,
        request: list[BaseMessage],
        schemas: list[Any],
    ) -> None:
        """`schemas` are those of the tools and the reply, which count as prompt too."""
        self.view = view
        self.sources: list[Document] = []
        self._conversation = conversation
        self._window, self._counter = conversation.policy.window, conversation.policy.counter
        self._system: list[BaseMessage] = [SystemMessage(system_text)] if system_text else []
        self._request = request
        self._schemas = schemas
        self._summary = view.summary.preface if view.summary else ""
        self._notes = ""
        self._steps: list[BaseMessage] = []
        self._cuttable: dict[int, str] = {}
        """The full text of each step that may be cut, by its position."""
        self._unstored: set[int] = set()
        self._room = self._window.limit
        """What is left for history, the summary and the steps."""
        self._overhead = self._question_tokens = 0
        if self._window.by_tokens:
            self._overhead = self._overhead_tokens() + self._counter.messages(self._system)
            self._question_tokens = self._counter.messages(request)
            self._spend(self._overhead + self._question_tokens)
        self.start = self._window.resume_at(view.turns)

    def add_note(self, note: str) -> None:
        self._notes += note
        if self._window.by_tokens and note:
            # One spare token, since text can be split differently where two pieces meet.
            self._spend(self._counter.text(note) + 1)

    def add_passages(self, documents: Sequence[Document]) -> None:
        if not isinstance(documents, list) or not all(
            hasattr(d, "page_content") for d in documents
        ):
            raise ConfigError("retriever: it must return a list of LangChain Documents.")
        if self._window.by_tokens:
            documents = fit_passages(documents, self._room // 2 - 1, self._counter)
        self.sources = list(documents)
        self.add_note(passages_note(documents))

    def choose_history(self) -> Flow[None]:
        """Settle the window, and recall from what lies outside it."""
        policy, room = self._conversation.policy, self._history_room(self._room)
        if policy.recall:
            yield from self._share_with_recall(policy.recall, room)
        else:
            self._history = self._select(room)
            if policy.summarizer and self._window.by_tokens:
                # The latest turn is summarised only once another follows it, so that undo works.
                self.add_note(recalled_note(self._quotes(self._left_out(), room)))
        if not policy.summarizer:
            self.start = self._history.start

    def _share_with_recall(self, recall: Recall, room: int) -> Flow[None]:
        window, turns, share = self._window, self.view.turns, recall.max_tokens
        slides = window.by_tokens and not window.evict_to
        if slides and sum(window.sizes(turns)) <= room:
            share = 0
        elif window.by_tokens:  # the latest turn comes before any recalled one
            share = min(share, room - window.select(turns[-1:], room).size)
        self._history = self._select(room - share if window.by_tokens else room)
        if not self._history.start:
            return
        ranking = yield from recall.rank(self._conversation.address, turns, self._query())
        ranking = list(dict.fromkeys(self._left_out() + ranking))
        older = [position for position in ranking if position < self._history.start]
        recalled = self._quotes(older, share)
        if slides:  # the window takes what recall did not need
            used = self._counter.text(recalled_note(recalled)) + 1
            self._history = self._select(room - used)
            recalled = {at: recalled[at] for at in recalled if at < self._history.start}
        self.add_note(recalled_note(recalled))

    def _query(self) -> str:
        return query_in(text_of(self._request[-1]))

    def _quotes(self, ranking: list[int], tokens: int) -> dict[int, str]:
        return fit_recalled(self.view.turns, ranking, self._query(), tokens - 1, self._counter)

    def _left_out(self) -> list[int]:
        """The position of the latest turn, if even that one is not in the window."""
        return [self._history.start - 1] if self._history.start and not self._history.turns else []

    def add_tool_round(self, reply: BaseMessage, results: Sequence[BaseMessage]) -> None:
        self._steps.append(reply)
        for result in results:
            self._cuttable[len(self._steps)] = text_of(result)
            self._steps.append(result)
        self._refit()

    def add_retry(self, rejected: BaseMessage, reprompt: BaseMessage) -> None:
        at = len(self._steps)
        self._steps += [rejected, reprompt]
        self._cuttable[at] = text_of(rejected)
        self._unstored |= {at, at + 1}
        self._refit()

    def messages(self) -> list[BaseMessage]:
        talk = [message for turn in self._history.turns for message in turn.sent]
        talk += self._request
        talk[-1] = with_preface(talk[-1], self._notes)
        talk[0] = with_preface(talk[0], self._summary)
        return self._system + talk + self._steps

    def stable_length(self, messages: list[BaseMessage]) -> int:
        """How many of `messages` the next turn's prompt will start with."""
        return len(messages) - (len(self._steps) + 1 if self._notes else 0)

    def tokens(self) -> int:
        return self._overhead_tokens() + self._counter.messages(self.messages())

    def turn_so_far(self) -> list[BaseMessage]:
        steps = [step for at, step in enumerate(self._steps) if at not in self._unstored]
        return self._request + steps

    def next_room(self) -> int:
        """What the next prompt is likely to leave for history."""
        limit = self._window.limit
        if not self._window.by_tokens:
            return limit
        reserved = self._conversation.reserved_tokens(self.view)
        return limit - self._overhead - reserved - min(self._question_tokens, limit // 16)

    def _overhead_tokens(self) -> int:
        schemas = as_json(self._schemas) if self._schemas else ""
        return self._counter.per_prompt + self._counter.text(schemas)

    def _spend(self, tokens: int) -> None:
        self._room -= tokens
        if self._room < 0:
            limit = self._window.limit
            raise MessageTooLargeError(
                f"With the system message and any tools, this turn needs {limit - self._room:,} "
                f"tokens, and max_tokens is {limit:,}. Shorten it or raise chat_memory.max_tokens."
            )

    def _history_room(self, room: int) -> int:
        """`room` less the summary, which is left out if even that does not fit."""
        if self._window.by_tokens and self._summary:
            if (left := room - self._counter.text(self._summary) - 1) >= 0:
                return left
            self._summary = ""
        return room

    def _select(self, room: int) -> Selection:
        # With a summary, the deep cut waits for the write, which folds in what it evicts.
        cuts = self._window.evict_to and not self._conversation.policy.summarizer
        cut_to = self._window.cut_size(self.next_room()) if cuts else None
        return self._window.select(self.view.turns, room, self.start, cut_to)

    def _refit(self) -> None:
        """Make room for the steps: history gives way first, then the longest results."""
        if not self._window.by_tokens:
            return
        before = self._summary, self._history.turns, self._steps[:]
        if (steps := self._counter.messages(self._steps)) > self._room:
            steps = self._cut_steps()
        if self._history.size > (room := self._history_room(self._room - steps)):
            self._history = self._select(room)
        if before != (self._summary, self._history.turns, self._steps):
            self._steps = [without_reasoning(step) for step in self._steps]

    def _cut_steps(self) -> int:
        counter, steps, cuttable = self._counter, self._steps, self._cuttable
        bare = [with_text(step, "") if at in cuttable else step for at, step in enumerate(steps)]
        texts = counter.cut_evenly(list(cuttable.values()), self._room - counter.messages(bare))
        for at, text in zip(cuttable, texts, strict=True):
            steps[at] = with_text(steps[at], text)
        if (tokens := counter.messages(steps)) > self._room:
            self._spend(tokens)
        return tokens
