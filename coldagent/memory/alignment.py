"""Aligning a caller's own copy of a conversation with the stored one.

An OpenAI-style client, a graph's state and a checkpointed thread each send their earlier turns.
These are matched with stored turns in order: by id where there is one, else by their whole text.

If the list holds an answer that was generated here, or is a thread, the store follows it from the
point where the two differ. Any other list, such as a prompt's examples, is only added.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from difflib import SequenceMatcher

from langchain_core.messages import BaseMessage

from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import StoredTurn, exchange_key, new_turn_id, question_key
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.messages.content import calls_of, text_of
from coldagent.stores.codec import new_id
from coldagent.text.redaction import Redactor


@dataclass(eq=False)
class SentTurn:
    """One turn of the caller's list."""

    messages: list[BaseMessage] = field(default_factory=list)
    question: BaseMessage | None = None
    turn_id: str | None = None
    """The id that its reply carries, if that reply is from this conversation."""
    is_anothers: bool = False
    """Whether its reply was given to another user."""

    @property
    def own_messages(self) -> list[BaseMessage]:
        """Without system messages, and without user messages that the app has added."""
        return [m for m in self.messages if m is self.question or m.type in ("ai", "tool")]


@dataclass
class Alignment:
    """What must change in the store for it to agree with the caller's list."""

    matches: dict[SentTurn, StoredTurn]
    added: list[SentTurn] = field(default_factory=list)
    """The turns to write, in order. One that is in `matches` only moves."""
    replaced: list[StoredTurn] = field(default_factory=list)
    changed: set[SentTurn] = field(default_factory=set)
    """Matched by id, but with another text."""
    restores: bool = False
    """Whether the added turns were answered here, and have since been trimmed."""
    reaches_start: bool = False
    """Whether reading older turns could not change the result."""


def is_added_by_the_app(message: BaseMessage) -> bool:
    """LangChain's middleware marks the user messages that it writes, and so do some front ends."""
    return any(map(message.additional_kwargs.get, ("lc_source", "hide_from_ui")))


def reply_marks(history: History, turn_id: str) -> dict[str, str]:
    """The metadata by which `sent_turns` recognises a reply that a caller sends back."""
    return {"turn_id": turn_id, "turn_scope": history.scope_id}


def sent_turns(messages: Sequence[BaseMessage], scope_id: str) -> list[SentTurn]:
    """Group a list at the user's messages."""
    turns: list[SentTurn] = []
    for message in messages:
        is_question = message.type == "human" and not is_added_by_the_app(message)
        if is_question or not turns:
            turns.append(SentTurn(question=message if is_question else None))
        turns[-1].messages.append(message)
        ours = message.response_metadata
        if message.type != "ai" or "turn_id" not in ours:
            continue
        scope = str(ours.get("turn_scope", scope_id))
        if scope == scope_id:
            if "question_id" in ours:
                _join_from(turns, ours["question_id"])
            turns[-1].turn_id = ours["turn_id"]
        else:
            turns[-1].is_anothers = scope.partition(".")[0] != scope_id.partition(".")[0]
    return turns


def _join_from(turns: list[SentTurn], question_id: str | None) -> None:
    """Join the turns from that question on: their other user messages were added by the app."""
    for at in reversed(range(len(turns))):
        first = turns[at]
        if first.question and first.question.id == question_id:
            for later in turns[at + 1 :]:
                first.messages += later.messages
            del turns[at + 1 :]
            return
        if first.turn_id:
            return


@dataclass
class Transcript:
    """A caller's copy of the conversation: its earlier turns, and the one that is being asked."""

    history: History
    redactor: Redactor
    earlier: list[SentTurn]
    current: SentTurn
    thread: str = ""
    is_thread_state: bool = False
    """Whether the list is known to be a thread's messages. A node could also pass examples."""

    def __post_init__(self) -> None:
        self.earlier = [turn for turn in self.earlier if turn.own_messages]
        self._texts: dict[SentTurn, tuple[str, str]] = {}

    def read(self, before: str | None = None) -> Flow[Snapshot]:
        """Read as far back as the list needs."""

        def reaches(snapshot: Snapshot) -> bool:
            return self.aligned(snapshot).reaches_start

        return self.history.policy.read(self.history.log, before, reaches)

    def aligned(self, snapshot: Snapshot) -> Alignment:
        stored = self.history.own_turns(snapshot)
        by_id = self._matches_by_id(stored)
        if not self.thread:  # the current turn then says nothing about the turns around it
            stored = [turn for turn in stored if turn is not by_id.get(self.current)]
        sent_keys, stored_keys, changed = self._keys(stored, by_id)
        pairs = _pairs(sent_keys, stored_keys, is_trimmed=snapshot.start > 0)
        matches = {self.earlier[i]: stored[j] for i, j in pairs}
        follows = any(self.is_thread_state or turn.is_generated for turn in matches.values())
        alignment = Alignment(matches, changed=changed)
        alignment.reaches_start = not self.earlier or (bool(pairs) and 0 in pairs[0])
        if old := by_id.get(self.current):
            matches[self.current] = old
        elif self.current.turn_id:
            alignment.reaches_start = False

        if not (pairs or old) and self._ends_in_trimmed_turns(snapshot):
            alignment.restores = True
            alignment.added = [sent for sent in self.earlier if not sent.is_anothers]
            alignment.replaced = [turn for turn in stored if self._may_remove(turn)]
            return alignment

        # Turns before the first match may have been trimmed, and are not stored again.
        first = pairs[0][0] if pairs and snapshot.start else 0
        gone = self._erased(matches, snapshot) | set(self.earlier[:first])
        follows = follows or bool(self.is_thread_state and old)
        if self.thread and old and (not pairs or stored[pairs[-1][1]].start < old.start):
            pairs.append((len(self.earlier), [turn.id for turn in stored].index(old.id)))
        if not (follows and self.history.log.store.can_trim):
            alignment.added = [t for t in self.earlier if t not in matches and t not in gone]
            return alignment
        i, j = self._first_difference(pairs, stored, gone, changed)
        alignment.replaced = [t for t in stored[j:] if self._may_remove(t) and t is not old]
        for sent in self.earlier[i:]:
            if sent not in gone and (sent not in matches or self._may_remove(matches[sent])):
                alignment.added.append(sent)
        return alignment

    def to_store(self, alignment: Alignment, snapshot: Snapshot) -> list[StoredTurn]:
        """The added turns, not yet redacted."""
        turns, now = [], datetime.now(UTC)
        position = alignment.replaced[0].start if alignment.replaced else snapshot.cursor.end
        for sent in alignment.added:
            turn = alignment.matches.get(sent) or StoredTurn(
                id=sent.turn_id or new_turn_id(position),
                messages=sent.own_messages,
                created_at=now,
                member=self.history.member,
                is_generated=bool(sent.turn_id) or alignment.restores,
                thread=self.thread,
            )
            if sent in alignment.changed:
                turn = replace(turn, messages=sent.own_messages, status="complete", request=None)
            turns.append(replace(turn, version=new_id()))
            position += len(turn.messages)
        return turns

    def _matches_by_id(self, stored: list[StoredTurn]) -> dict[SentTurn, StoredTurn]:
        by_turn = {turn.id: turn for turn in stored}
        # Outside a thread, an app may give different messages the same id.
        by_question = {
            t.messages[0].id: t for t in stored if self.thread and t.thread == self.thread
        }
        matches = {}
        for sent in *self.earlier, self.current:
            turn = by_turn.get(sent.turn_id or "")
            if not turn and sent.question and sent.question.id:
                turn = by_question.get(sent.question.id)
            if turn:
                matches[sent] = turn
        return matches

    def _keys(
        self, stored: list[StoredTurn], by_id: dict[SentTurn, StoredTurn]
    ) -> tuple[list[Hashable], list[Hashable], set[SentTurn]]:
        """A key for each sent and each stored turn, equal where they match; and what changed."""
        ids = {turn.id for turn in by_id.values()}
        stored_keys: list[Hashable] = [t.id if t.id in ids else _texts(t.messages) for t in stored]
        # A client that reads a stream also has what the model said between its tool calls.
        streamed = {
            _as_streamed(t.messages): _texts(t.messages) for t in stored if len(t.messages) > 2
        }
        sent_keys, changed = list[Hashable](), set()
        for sent in self.earlier:
            turn = by_id.get(sent)
            if sent.turn_id and not turn:
                sent_keys.append(sent)
                continue
            texts = self._redacted_texts(sent)
            if streamed:
                texts = streamed.get((texts[0], "".join(texts[1].split())), texts)
            sent_keys.append(turn.id if turn else texts)
            if turn and _differs(sent, texts, turn):
                changed.add(sent)
        return sent_keys, stored_keys, changed

    def _redacted_texts(self, sent: SentTurn) -> tuple[str, str]:
        if sent not in self._texts:
            question, answer = _texts(sent.own_messages)
            self._texts[sent] = self.redactor.text(question), self.redactor.text(answer)
        return self._texts[sent]

    def _erased(self, matches: dict[SentTurn, StoredTurn], snapshot: Snapshot) -> set[SentTurn]:
        """Every turn up to our last reply was stored once. Those that are missing were erased."""
        abandoned, erased, was_stored = set(snapshot.header.abandoned), set(), False
        for sent in reversed([*self.earlier, self.current]):
            # A thread that two users share must not copy one's words into the other's memory.
            was_stored = was_stored or bool(sent.turn_id or (self.thread and sent.is_anothers))
            may_return = sent.question and question_key(sent.question) in abandoned
            if was_stored and sent not in matches and not may_return:
                erased.add(sent)
        return erased

    def _ends_in_trimmed_turns(self, snapshot: Snapshot) -> bool:
        """Whether a list that matches no stored turn is older than them all."""
        header = snapshot.header
        if not (snapshot.first and snapshot.start == snapshot.first):
            return False
        for sent in self.earlier:
            if sent.turn_id == header.origin:
                return True
            if (
                not sent.turn_id
                and exchange_key(*self._redacted_texts(sent)) == header.first_exchange
            ):
                return True
        return False

    def _may_remove(self, turn: StoredTurn) -> bool:
        """A thread speaks only for its own turns, as several may share a conversation."""
        return not self.thread or turn.thread == self.thread

    def _first_difference(
        self,
        pairs: list[tuple[int, int]],
        stored: list[StoredTurn],
        gone: set[SentTurn],
        changed: set[SentTurn],
    ) -> tuple[int, int]:
        """The indexes of the first sent turn and the first stored turn that do not agree."""
        next_i, next_j = 0, pairs[0][1]
        for i, j in pairs:
            has_more = any(sent not in gone for sent in self.earlier[next_i:i])
            # Clients leave out turns that failed, which is no request to remove them.
            lacks = any(self._may_remove(t) and t.status == "complete" for t in stored[next_j:j])
            if has_more or lacks or changed.intersection(self.earlier[i : i + 1]):
                break
            next_i, next_j = i + 1, j + 1
        return next_i, next_j


def _pairs(sent: list[Hashable], stored: list[Hashable], is_trimmed: bool) -> list[tuple[int, int]]:
    """The indexes of matching turns. Where turns repeat, the match that removes least is chosen."""
    if not (sent and stored):
        return []
    common = min(len(sent), len(stored))
    if sent[-common:] == stored[-common:] and (is_trimmed or len(sent) <= len(stored)):
        return [(len(sent) - n, len(stored) - n) for n in range(common, 0, -1)]
    if sent[: len(stored)] == stored:
        return [(n, n) for n in range(common)]
    blocks = SequenceMatcher(None, sent[::-1], stored[::-1], autojunk=False).get_matching_blocks()
    backwards = [(i + n, j + n) for i, j, size in blocks for n in range(size)]
    return [(len(sent) - 1 - i, len(stored) - 1 - j) for i, j in reversed(backwards)]


def _texts(messages: Sequence[BaseMessage]) -> tuple[str, str]:
    """A turn's question and its answer. Either may be empty."""
    first, last = messages[0], messages[-1]
    question = text_of(first).strip() if first.type == "human" else ""
    return question, text_of(last).strip() if last.type == "ai" and not calls_of(last) else ""


def _as_streamed(messages: Sequence[BaseMessage]) -> tuple[str, str]:
    said = "".join(text_of(message) for message in messages if message.type == "ai")
    return _texts(messages)[0], "".join(said.split())


def _differs(sent: SentTurn, texts: tuple[str, str], turn: StoredTurn) -> bool:
    question, answer = _texts(turn.messages)
    # A failed turn may end in an error's text, and a tool's result may have been the answer.
    if turn.status == "interrupted" or sent.own_messages[-1].type == "tool":
        return texts[0] != question
    return texts != (question, answer)
