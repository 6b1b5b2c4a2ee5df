"""A conversation as a LangChain chat message history."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from coldagent import notebook
from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.pending_write import PendingWrite
from coldagent.conversation.turn import StoredTurn, new_turn_id, split_turns
from coldagent.errors import RequestError
from coldagent.flow import Flow, arun, run
from coldagent.memory.policy import MemoryPolicy
from coldagent.memory.traces import after_memory_tools
from coldagent.memory.write_planner import Stored
from coldagent.messages.content import sendable
from coldagent.prompt.parts import PromptParts
from coldagent.request import Caller, as_messages, check_size
from coldagent.text.redaction import Redactor

logger = logging.getLogger("coldagent")


class History(BaseChatMessageHistory):
    """A conversation as a live `BaseChatMessageHistory`: every read and write goes to the store."""

    def __init__(
        self, log: Log, policy: MemoryPolicy, redactor: Redactor, caller: Caller, is_anonymous: bool
    ) -> None:
        self.log, self.policy, self.redactor, self.caller = log, policy, redactor, caller
        self.is_anonymous, self.member = is_anonymous, log.address.member

    def load(self, before: str | None = None) -> Flow[Snapshot]:
        """Read enough history for the next turn, or for one that replaces the turn `before`."""
        return self.policy.read(self.log, before)

    @property
    def scope_id(self) -> str:
        """Digests of the user and of the conversation, which replies carry beside `turn_id`."""
        names = self.log.address.user, self.log.address.chat
        return ".".join(hashlib.sha256(name.encode()).hexdigest()[:10] for name in names)

    def save(self, pending_write: PendingWrite) -> Flow[Stored | None]:
        """Store the turns. Return None if the conversation was erased meanwhile."""
        if self.policy.keys.has_tools:
            *earlier, last = pending_write.turns
            pending_write = replace(pending_write, turns=[*earlier, after_memory_tools(last)])
        return self.policy.add(self.log, pending_write)

    def turns_from(
        self, messages: Sequence[BaseMessage], position: int, at: datetime | None = None
    ) -> list[StoredTurn]:
        turns, at = [], at or datetime.now(UTC)
        # A store keeps the offset from UTC, which is enough to give the turn its own date.
        at = at.replace(tzinfo=timezone(at.utcoffset() or timedelta()))
        for group in split_turns(messages):
            turns.append(
                StoredTurn(new_turn_id(position), group, created_at=at, member=self.member)
            )
            position += len(group)
        return turns

    def own_turns(self, snapshot: Snapshot) -> list[StoredTurn]:
        """The caller's turns. A shared conversation also has other users' turns."""
        return [turn for turn in snapshot.turns if turn.member == self.member]

    @property
    def messages(self) -> list[BaseMessage]:
        """All that is kept, oldest first."""
        return run(self._messages())

    @messages.setter
    def messages(self, messages: list[BaseMessage]) -> None:
        raise AttributeError("messages cannot be assigned. Use clear() and add_messages().")

    async def aget_messages(self) -> list[BaseMessage]:
        """The async form of `messages`."""
        return await arun(self._messages())

    def add_message(self, message: BaseMessage) -> None:
        """Append one message."""
        self.add_messages([message])

    def add_messages(self, messages: Sequence[BaseMessage], at: datetime | None = None) -> None:
        """Append a transcript, said `at` that time (UTC unless it has a zone), or now."""
        run(self._add(messages, at))

    async def aadd_messages(
        self, messages: Sequence[BaseMessage], at: datetime | None = None
    ) -> None:
        """The async form of `add_messages`."""
        await arun(self._add(messages, at))

    def clear(self) -> None:
        """Remove the conversation and its summary."""
        run(self.log.clear())

    async def aclear(self) -> None:
        """The async form of `clear`."""
        await arun(self.log.clear())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.log.store.label}>"

    def _repr_html_(self) -> str:
        snapshot = run(self.log.whole())
        start = self.policy.budget.prompt(PromptParts(turns=snapshot.turns)).window.start
        older, recent = _flat(snapshot.turns[:start]), _flat(snapshot.turns[start:])
        return notebook.history_html(
            older, recent, snapshot.header.summary.text if snapshot.header.summary else None
        )

    def _messages(self) -> Flow[list[BaseMessage]]:
        return _flat((yield from self.log.whole()).turns)

    def _add(self, given: Sequence[BaseMessage], at: datetime | None) -> Flow[None]:
        if not (at is None or (isinstance(at, datetime) and 1970 < at.year < 9999)):
            raise RequestError("at must be a datetime after 1970.")
        is_dated = at is not None
        messages = as_messages(given)
        if left_out := sum(message.type == "system" for message in messages):
            logger.warning(
                "add_messages left out %d system message(s), which are not history. "
                "To keep their text, pass it to agent.system_message(text, user_id).",
                left_out,
            )
        for message in messages:
            check_size(message.content)
        messages = [self.redactor.message(sendable(message)) for message in messages]
        snapshot = yield from self.load()
        if turns := self.turns_from(messages, snapshot.cursor.end, at):
            summary = snapshot.header.summary.text if snapshot.header.summary else ""
            prompt = self.policy.budget.prompt(PromptParts(turns=snapshot.turns, summary=summary))
            # LangChain's own runnable adds each new turn through this method, one at a time.
            pending_write = PendingWrite(snapshot, turns, is_import=is_dated or len(turns) > 1)
            pending_write, _ = yield from self.policy.evict_and_summarize(
                self.log, pending_write, prompt.edge, config={}, batches=None
            )
            yield from self.save(pending_write)


def _flat(turns: list[StoredTurn]) -> list[BaseMessage]:
    return [message for turn in turns for message in turn.messages]
