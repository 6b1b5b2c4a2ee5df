"""One conversation: reading it for a turn, and adding to it in one write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig

from coldagent.flow import Flow
from coldagent.memory.policy import Policy
from coldagent.memory.profile import Profile
from coldagent.memory.reading import first_read, needed_last_time, suffices
from coldagent.memory.records import cached_turns, decode_turns, decoded_turns, encode_turn
from coldagent.memory.summary import BATCHES_PER_TURN, Summarizer, Summary
from coldagent.memory.turns import Turn, split_turns
from coldagent.memory.window import index_of
from coldagent.request import OMITTED, UserId
from coldagent.stores.codec import new_id, unreadable
from coldagent.stores.contract import Append, Snapshot, mark_of, opens_turn

Note = TypeVar("Note", Profile, Summary)

EVERYTHING = 2**31 - 1


class View(NamedTuple):
    """A conversation as it was at one moment."""

    turns: list[Turn]
    summary: Summary | None
    profile: Profile
    snapshot: Snapshot


@dataclass
class Saving:
    """What a turn knows that its write needs."""

    view: View
    start: int
    """Where the turn's window began."""
    room: int
    """What the next prompt is likely to leave for history."""
    replies: list[AIMessage]
    """Gains the summariser's replies, whose tokens are part of the turn's."""
    batches: int | None = BATCHES_PER_TURN


class Conversation:
    def __init__(self, policy: Policy, user_id: UserId, name: object = None) -> None:
        self.policy = policy
        self.address, self.caller = policy.locate(user_id, name)
        self.is_anonymous = user_id is OMITTED

    def view(self) -> Flow[View]:
        """Read as much as a turn needs, which is one read unless a turn was unusually long."""
        policy, limit = self.policy, first_read(self.policy, self.address)
        while True:
            snapshot = yield from policy.store.load(self.address, limit)
            records = snapshot.records
            if partial := len(records) < snapshot.length:
                opener = next((at for at, r in enumerate(records) if opens_turn(r)), len(records))
                records = records[opener:]
            turns = cached_turns(records, policy.codec, self.address)
            summary = self.summary_in(snapshot) if policy.summarizer else None
            if not partial or suffices(policy, self.address, turns, summary):
                return View(turns, summary, self.profile_in(snapshot), snapshot)
            limit = min(4 * limit, EVERYTHING)

    def transcript(self) -> Flow[tuple[list[Turn], Snapshot]]:
        """Everything that is kept, decoded afresh so that the caller may change it."""
        snapshot = yield from self.policy.store.load(self.address, EVERYTHING)
        return decode_turns(snapshot.records, self.policy.codec, self.address), snapshot

    def add_turn(
        self, messages: list[BaseMessage], saving: Saving, config: RunnableConfig
    ) -> Flow[None]:
        turn = self._new_turn(messages)
        if len(messages) > 2 and not self.policy.keys.keep_messages:
            turn = self.policy.window.shrunk(turn, saving.room)
        return self._add([turn], saving, config)

    def add_messages(self, messages: Sequence[BaseMessage]) -> Flow[None]:
        if new := [self._new_turn(group) for group in split_turns(messages)]:
            view, window = (yield from self.view()), self.policy.window
            room = window.limit - self.reserved_tokens(view) if window.by_tokens else window.limit
            yield from self._add(
                new, Saving(view, window.resume_at(view.turns), room, [], None), {}
            )

    def undo(self) -> Flow[list[BaseMessage]]:
        store, target = self.policy.store, None
        while True:
            turns, snapshot = yield from self.transcript()
            if target and index_of(target.id, turns) < 0:
                break  # an attempt whose reply was lost, or another caller, removed it
            if not turns:
                return []
            target, summary = turns[-1], self.summary_in(snapshot)
            covered = summary is not None and summary.through == target.id
            newest = mark_of(snapshot.records[-1])
            if (yield from store.pop(self.address, newest, len(target.messages), covered)):
                break
        self.drop_caches()
        return target.messages

    def clear(self) -> Flow[None]:
        yield from self.policy.store.clear(self.address)
        self.drop_caches()

    def drop_caches(self) -> None:
        decoded_turns.get().drop_user(self.address)
        needed_last_time.get().drop_user(self.address)
        if self.policy.recall:
            self.policy.recall.drop_user(self.address)

    def reserved_tokens(self, view: View) -> int:
        """What the summary and recall take from a token window."""
        policy = self.policy
        summary = policy.counter.text(view.summary.preface) if view.summary else 0
        return summary + (policy.recall.max_tokens if policy.recall else 0)

    def summary_in(self, snapshot: Snapshot) -> Summary | None:
        return self._note(Summary, snapshot.summary, self.address.summary)

    def profile_in(self, snapshot: Snapshot) -> Profile:
        return self._note(Profile, snapshot.profile, self.address.profile) or Profile()

    def encode_note(self, note: Profile | Summary) -> bytes:
        place = self.address.profile if isinstance(note, Profile) else self.address.summary
        return self.policy.codec.encode("note", new_id(), note._asdict(), place)

    def _note(self, kind: type[Note], record: bytes | None, place: str) -> Note | None:
        if not record:
            return None
        fields: dict[str, Any] = self.policy.codec.decode(record, place)
        if not fields.keys() >= set(kind._fields):
            raise unreadable()
        return kind(*(fields[name] for name in kind._fields))

    def _new_turn(self, messages: list[BaseMessage]) -> Turn:
        return Turn(new_id(), [self.policy.redactor.message(message) for message in messages])

    def _add(self, new: list[Turn], saving: Saving, config: RunnableConfig) -> Flow[None]:
        policy, window, snapshot = self.policy, self.policy.window, saving.view.snapshot
        turns = _joined(saving.view.turns, new)
        keep, protect, summary = policy.keys.keep_messages or 0, 0, None
        if not (keep or window.by_tokens or window.evict_to):
            keep = max(window.limit, len(turns[-1].messages))  # the store can count for itself
        else:
            start = self._window_start(turns, saving)
            if window.evict_to:
                new = [*new[:-1], Turn(new[-1].id, new[-1].messages, turns[start].id)]
            if policy.summarizer:
                start, summary = yield from self._fold(
                    policy.summarizer, turns, start, saving, config
                )
            protect = sum(len(turn.messages) for turn in turns[start:])
        records = [r for turn in new for r in encode_turn(turn, policy.codec, self.address)]
        seen = mark_of(snapshot.records[-1]) if snapshot.records else b""
        summary_seen = snapshot.summary if summary else None
        write = Append(records, seen, keep, protect, policy.keys.ttl, summary, summary_seen)
        yield from policy.store.append(self.address, write)

    def _window_start(self, turns: list[Turn], saving: Saving) -> int:
        window = self.policy.window
        # A sliding window keeps all that any prompt could hold, whatever this one did.
        room, start = (saving.room, saving.start) if window.evict_to else (window.limit, 0)
        return min(window.select(turns, room, start, window.cut_size(room)).start, len(turns) - 1)

    def _fold(
        self,
        summarizer: Summarizer,
        turns: list[Turn],
        start: int,
        saving: Saving,
        config: RunnableConfig,
    ) -> Flow[tuple[int, bytes | None]]:
        """Summarise the turns before `start`. Gives the oldest one to keep, and any summary."""
        old = saving.view.summary
        pending = index_of(old.through, turns) + 1 if old else 0
        folded = yield from summarizer.fold(old, turns[pending:start], config, saving.batches)
        saving.replies += folded.replies
        if not (folded.turns and (new := folded.summary)):
            return min(start, pending), None
        redacted = new._replace(text=self.policy.redactor.text(new.text))
        return pending + folded.turns, self.encode_note(redacted)


def _joined(turns: list[Turn], new: list[Turn]) -> list[Turn]:
    """A reply that an app adds on its own belongs to the turn before it."""
    if not turns or isinstance(new[0].messages[0], HumanMessage):
        return turns + new
    return [*turns[:-1], Turn(turns[-1].id, turns[-1].messages + new[0].messages), *new[1:]]
