"""A conversation as a LangChain chat message history. The one importer of that base class."""

from collections.abc import Sequence

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from coldagent import display
from coldagent.flow import Flow, arun, run
from coldagent.memory.conversation import Conversation
from coldagent.messages import sendable
from coldagent.request import as_messages, check_size


class History(BaseChatMessageHistory):
    """A live view: every read and write goes to the store, through the agent's window."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

    @property
    def messages(self) -> list[BaseMessage]:
        return run(self._messages())

    @messages.setter
    def messages(self, messages: list[BaseMessage]) -> None:
        raise AttributeError("messages cannot be assigned. Use clear() and add_messages().")

    async def aget_messages(self) -> list[BaseMessage]:
        return await arun(self._messages())

    def add_message(self, message: BaseMessage) -> None:
        self.add_messages([message])

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        run(self._add(messages))

    async def aadd_messages(self, messages: Sequence[BaseMessage]) -> None:
        await arun(self._add(messages))

    def clear(self) -> None:
        run(self.conversation.clear())

    async def aclear(self) -> None:
        await arun(self.conversation.clear())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.conversation.policy.store.label}>"

    def _repr_html_(self) -> str:
        turns, snapshot = run(self.conversation.transcript())
        window, summary = self.conversation.policy.window, self.conversation.summary_in(snapshot)
        room = window.limit
        start = window.select(turns, room, window.resume_at(turns), window.cut_size(room)).start
        older, recent = (
            [m for t in part for m in t.messages] for part in (turns[:start], turns[start:])
        )
        return display.history_html(older, recent, summary.text if summary else None)

    def _messages(self) -> Flow[list[BaseMessage]]:
        turns, _ = yield from self.conversation.transcript()
        return [message for turn in turns for message in turn.messages]

    def _add(self, given: Sequence[BaseMessage]) -> Flow[None]:
        messages = as_messages(given)
        for message in messages:
            check_size(message.content)
        return self.conversation.add_messages([sendable(message) for message in messages])


def history_of(conversation: Conversation) -> History:
    if conversation.policy.store.is_redis:
        from coldagent.memory.redis_history import RedisHistory

        return RedisHistory(conversation)
    return History(conversation)
