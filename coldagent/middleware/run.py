"""One run of a graph's agent, and the stored turn that follows its messages."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple, NotRequired, Self, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import ensure_config

from coldagent.conversation.calls import Call, calls_in, with_calls
from coldagent.conversation.log import Snapshot
from coldagent.conversation.pending_write import PendingWrite, StaleError
from coldagent.conversation.turn import StoredTurn, index_of, new_turn_id, question_key
from coldagent.errors import RequestError
from coldagent.flow import Flow, shielded
from coldagent.memory.alignment import Alignment, SentTurn, Transcript, reply_marks, sent_turns
from coldagent.memory.history import History
from coldagent.messages.content import M, calls_of, for_storage, sendable, text_of
from coldagent.prompt.parts import PromptParts, WindowEdge
from coldagent.request import parse_request
from coldagent.response import Usage
from coldagent.stores.codec import new_id
from coldagent.text.fingerprints import fingerprint
from coldagent.turn.recorder import SUMMARY_CALLS
from coldagent.turn.resent import redacted
from coldagent.turn.start import retried, steps_that_ran
from coldagent.turn.tracing import unstreamed


class RunIds(TypedDict):
    """What the graph's state keeps of a run, so that any process can resume it. It has no text."""

    owner: str
    markers: list[str]
    """The store's erasure markers when it began."""
    began: float
    question: str | None
    previous: str | None
    """The id of the last message before this turn, when it began."""
    turn: str
    carried: int
    """How many steps it has taken over from a failed run that the graph does not have."""
    retries: str | None
    """The unfinished turn with the same question, whose calls do not run again."""
    was_stored: bool
    is_private: bool
    sent: NotRequired[tuple[int, str, int]]
    """The last prompt's length and digest, and how many steps have lost their reasoning."""


class Stand(NamedTuple):
    """How the graph's messages compare with the store at one moment."""

    snapshot: Snapshot
    alignment: Alignment
    stored: StoredTurn | None
    """The run's own turn."""


@dataclass
class Run:
    """A run as one hook sees it. It is rebuilt in each hook from the graph's state."""

    history: History
    ids: RunIds
    transcript: Transcript

    @classmethod
    def begin(cls, history: History, messages: Sequence[BaseMessage], thread: str) -> Flow[RunIds]:
        *earlier, current = sent_turns(messages, history.scope_id) or [SentTurn()]
        if not current.question:
            current.question = next((m for m in reversed(messages) if m.type == "human"), None)
        if not current.question:
            raise RequestError("A request must end with a user message.")
        parse_request([current.question])  # a bad request must not reach other middleware's models
        transcript = _transcript(history, earlier, current, thread)
        snapshot = yield from transcript.read()
        matches = transcript.aligned(snapshot).matches
        stored, failed, carried = matches.get(current), None, 0
        if current.turn_id:  # another agent of the graph has begun this turn
            carried = max(m.response_metadata.get("carried", 0) for m in current.messages)
        elif not stored:
            failed = retried(history.own_turns(snapshot), current.question)
        if failed and not any(turn is failed for turn in matches.values()):
            stored, carried = failed, len(steps_that_ran(failed))
        is_abandoned = question_key(current.question) in snapshot.header.abandoned
        return RunIds(
            owner=digest(history.log.address),
            markers=[marker.hex() for marker in snapshot.cursor.markers],
            began=time.time(),
            question=current.question.id,
            previous=earlier[-1].messages[-1].id if earlier else None,
            turn=stored.id if stored else current.turn_id or new_turn_id(snapshot.cursor.end),
            carried=carried,
            is_private=bool(ensure_config()["configurable"].get("private")),
            retries=failed.id if failed else None,
            was_stored=bool(current.turn_id) and history.log.store.can_trim and not is_abandoned,
        )

    @classmethod
    def of(
        cls, history: History, ids: RunIds, messages: Sequence[BaseMessage], thread: str
    ) -> Self:
        if ids["owner"] != digest(history.log.address):
            raise RequestError("Resume a run with the user and conversation that it began with.")
        message_ids = [message.id for message in messages]
        start = message_ids.index(ids["previous"]) + 1 if ids["previous"] in message_ids else 0
        question = next((m for m in messages[start:] if m.id == ids["question"]), None)
        if question and not start and ids["previous"]:  # other middleware has removed that message
            start = message_ids.index(question.id)
        if question:  # what was added to the last turn meanwhile is still that turn's
            before = messages[start : message_ids.index(question.id)]
            start += max(
                (at + 1 for at, m in enumerate(before) if m.type in ("ai", "tool")), default=0
            )
        current = SentTurn(list(messages[start:]), question)
        earlier = sent_turns(messages[:start], history.scope_id)
        if ids["was_stored"] or ids["carried"]:
            current.turn_id = ids["turn"]
        return cls(history, ids, _transcript(history, earlier, current, thread))

    def stand(self) -> Flow[Stand]:
        snapshot = yield from self.transcript.read()
        alignment = self.transcript.aligned(snapshot)
        at = index_of(self.ids["turn"], snapshot.turns)
        stored = snapshot.turns[at] if at >= 0 else None
        alignment.replaced = [turn for turn in alignment.replaced if self._may_replace(turn)]
        return Stand(snapshot, alignment, stored)

    def carried_steps(self, stand: Stand) -> list[BaseMessage]:
        carried = self.ids["carried"]
        return steps_that_ran(stand.stored)[:carried] if stand.stored and carried else []

    def marked(self, reply: AIMessage) -> AIMessage:
        """A new reply with its turn's id, by which later runs know that the turn was stored."""
        ours = reply_marks(self.history, self.ids["turn"])
        more = {"question_id": self.ids["question"], "carried": self.ids["carried"]}
        return reply.model_copy(update={"response_metadata": reply.response_metadata | ours | more})

    def call_for(self, provider_id: str) -> Call | None:
        """The latest call that has this id from the provider, without its outcome."""
        for message in reversed(self.transcript.current.messages):
            for call in _calls_of(message):
                if call.provider_id == provider_id:
                    return call
        return None

    def earlier_outcome(self, call: Call, stand: Stand) -> Call | None:
        """The stored record of this very call, or of the same call in the run that is retried."""
        own = calls_in(stand.stored.messages) if stand.stored else []
        earlier = [each for each in own if each.id == call.id or each.at <= self.ids["carried"]]
        if not self.ids["carried"]:
            for turn in stand.snapshot.turns:
                if turn.id == self.ids["retries"] != self.ids["turn"]:
                    earlier += calls_in(turn.messages, turn.id)
        ran = (each for each in earlier if each.state in ("started", "done"))
        return next((each for each in ran if each.is_repeated_by(call)), None)

    def store(
        self,
        steps: Sequence[BaseMessage],
        *,
        is_answered: bool = False,
        has_ended: bool = False,
        call: Call | None = None,
        edge: WindowEdge | None = None,
        stand: Stand | None = None,
    ) -> Flow[bool]:
        """Make the store agree with the graph, with these steps and this news of one call.

        False if the turn was erased.
        """
        history = self.history
        for _ in history.log.attempts():
            stand = stand or (yield from self.stand())
            if self._was_erased(stand) or not (turn := self._turn(steps, is_answered, call, stand)):
                return False
            added = self.transcript.to_store(stand.alignment, stand.snapshot)
            old, replaced = stand.stored, stand.alignment.replaced
            if old and not (added or replaced) and is_answered and _said(old) == _said(turn):
                return True
            write = PendingWrite(
                basis=stand.snapshot,
                turns=[
                    *(redacted(_without_graph_ids(each), history.redactor) for each in added),
                    turn,
                ],
                continues=old,
                replaces=replaced,
                trims=is_answered or has_ended,
            )
            try:
                if is_answered or has_ended:
                    write = yield from self._with_summaries(write, edge, is_answered)
                return bool((yield from shielded(history.save(write))))
            except StaleError:  # a tool of the same round has written first
                stand = None
        return False

    def _with_summaries(
        self, write: PendingWrite, edge: WindowEdge | None, is_answered: bool
    ) -> Flow[PendingWrite]:
        policy = self.history.policy
        if not policy.budget.evict_to:
            return write
        edge = edge or policy.budget.prompt(PromptParts(turns=write.basis.turns)).edge
        batches = SUMMARY_CALLS if is_answered else 0
        evict = partial(policy.evict_and_summarize, self.history.log, write, edge, batches=batches)
        write, replies = yield from unstreamed(ensure_config(), evict)
        write.turns[-1].usage = sum(map(Usage.of, replies), write.turns[-1].usage)
        return write

    def _may_replace(self, turn: StoredTurn) -> bool:
        """Without a thread, a turn that another request has added since this one began stays."""
        if turn.id == self.ids["turn"]:
            return False
        asked = turn.created_at.timestamp() if turn.created_at else 0
        return bool(self.transcript.thread) or asked <= self.ids["began"]

    def _was_erased(self, stand: Stand) -> bool:
        now = stand.snapshot.cursor
        then = now._replace(markers=tuple(map(bytes.fromhex, self.ids["markers"])))
        if now.was_erased_since(then):
            return True
        question = self.transcript.current.question
        if question and question_key(question) in stand.snapshot.header.abandoned:
            return False
        return self.ids["was_stored"] and not stand.stored

    def _turn(
        self, steps: Sequence[BaseMessage], is_answered: bool, call: Call | None, stand: Stand
    ) -> StoredTurn | None:
        old, question, redactor = (
            stand.stored,
            self.transcript.current.question,
            self.history.redactor,
        )
        known = {each.id: each for each in calls_in(old.messages)} if old else {}
        if call:
            known[call.id] = call
        new = [redactor.message(for_storage(m, is_answered)) for m in self._steps(steps, known)]
        question_print = old.fingerprint if old else ""
        if question:
            before = [redactor.message(sendable(question)), *self.carried_steps(stand)]
            if not (is_answered or question_print):
                question_print = fingerprint(question.content, before[0].content)
        elif old:  # other middleware has compacted the turn's start out of the graph
            ids = {each.id for each in calls_in(new)}
            kept = [at for at, m in enumerate(old.messages) if _first_call(old.messages, at) in ids]
            before = old.messages[: min(kept, default=len(old.messages))]
            before = before[:-1] if before[-1].type == "ai" else before
        else:
            return None
        messages = [*before, *new]
        if is_answered:
            messages = with_calls(messages, lambda each: replace(each, fingerprint=""))
        turn = old or StoredTurn(
            id=self.ids["turn"],
            messages=[],
            created_at=datetime.fromtimestamp(self.ids["began"], UTC),
            member=self.history.member,
            is_generated=True,
            thread=self.transcript.thread,
        )
        asked = turn.created_at.timestamp() if turn.created_at else time.time()
        return replace(
            turn,
            messages=messages,
            status="complete" if is_answered else "interrupted",
            request=None,
            is_private=turn.is_private or self.ids["is_private"],
            usage=sum((Usage.of(m) for m in steps if isinstance(m, AIMessage)), Usage()),
            fingerprint="" if is_answered else question_print,
            duration=0 if is_answered else round(time.time() - asked, 3),
            version=new_id(),
        )

    def _steps(self, messages: Sequence[BaseMessage], known: dict[str, Call]) -> list[BaseMessage]:
        """The replies, each call followed by its result from the graph, or else from `known`."""
        steps: list[BaseMessage] = []
        for at, message in enumerate(messages):
            calls = _calls_of(message)
            if message.type == "ai" and (calls or text_of(message).strip()):
                steps.append(sendable(message))
            results = _results_after(messages, at) if calls else {}
            for call in calls:
                stored = known.get(call.id)
                known_print = stored.fingerprint if stored else ""
                hidden = self.history.redactor.value(call.arguments)
                call = replace(call, fingerprint=known_print or fingerprint(call.arguments, hidden))
                if result := results.get(call.provider_id):
                    steps.append(_result(call, result))
                elif stored:
                    steps.append(replace(stored, fingerprint=call.fingerprint).message())
                else:
                    steps.append(call.message())
        return steps


def _transcript(
    history: History, earlier: list[SentTurn], current: SentTurn, thread: str
) -> Transcript:
    return Transcript(
        history, history.redactor, earlier, current, thread, is_thread_state=bool(thread)
    )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def bare(message: M) -> M:
    """Without the graph's id, or a tool's artifact, which may be any object."""
    artifact = {"artifact": None} if message.type == "tool" else {}
    return sendable(message.model_copy(update={"id": None, **artifact}))


def _calls_of(reply: BaseMessage) -> list[Call]:
    """A call's id comes from its reply's, so that every hook and process gives it the same one."""
    return [
        Call(
            id=f"call_{digest((reply.id, number))}",
            provider_id=asked["id"],
            name=asked["name"],
            arguments=asked["args"],
            at=-1,
            state="failed",
        ).skipped()
        for number, asked in enumerate(calls_of(reply))
    ]


def _results_after(messages: Sequence[BaseMessage], at: int) -> dict[str, BaseMessage]:
    results: dict[str, BaseMessage] = {}
    for index in range(at + 1, len(messages)):
        if isinstance(message := messages[index], ToolMessage):
            results[message.tool_call_id] = message
        elif message.type == "ai":
            break
    return results


def _result(call: Call, result: BaseMessage) -> BaseMessage:
    """A result that was taken from the store has its record already."""
    is_recorded = "call" in result.response_metadata
    return bare(result) if is_recorded else call.finished(bare(result)).message()


def _first_call(messages: Sequence[BaseMessage], at: int) -> str | None:
    """The id of the first call that the message at this index makes."""
    calls = calls_in(messages[at : at + 2]) if calls_of(messages[at]) else []
    return calls[0].id if calls else None


def _without_graph_ids(turn: StoredTurn) -> StoredTurn:
    """The question keeps its id, by which the turn is matched."""
    return replace(
        turn, messages=[sendable(m) if m.type == "human" else bare(m) for m in turn.messages]
    )


def _said(turn: StoredTurn) -> list[object]:
    return [turn.status, *(message.content for message in turn.messages)]
