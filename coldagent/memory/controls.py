"""`agent.memory`: reading, exporting and erasing what is kept about a user."""

from typing import Any

from langchain_core.messages import BaseMessage, message_to_dict

from coldagent.errors import ConfigError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory.conversation import Conversation
from coldagent.memory.history import History, history_of
from coldagent.memory.policy import Policy
from coldagent.request import OMITTED, Id, UserId
from coldagent.stores.codec import FORMAT
from coldagent.stores.contract import unescape


class Memory:
    """User ids follow the same `per_user` rules as in `chat`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def history(self, user_id: UserId = OMITTED, conversation: Id | None = None) -> History:
        """The conversation as a LangChain `BaseChatMessageHistory`."""
        if not self._policy.remembers:
            raise ConfigError("This agent keeps no history. Give it chat_memory.")
        return history_of(Conversation(self._policy, user_id, conversation))

    def _undo(
        self, user_id: UserId = OMITTED, conversation: Id | None = None
    ) -> Flow[list[BaseMessage]]:
        """Remove the latest turn and return its messages, or [] if there is none."""
        return Conversation(self._policy, user_id, conversation).undo()

    def _clear(self, user_id: UserId = OMITTED, conversation: Id | None = None) -> Flow[None]:
        """Remove one conversation and its summary. Preferences stay."""
        return Conversation(self._policy, user_id, conversation).clear()

    def _conversations(self, user_id: UserId = OMITTED) -> Flow[list[str | None]]:
        """The user's conversations, most recent first. None is the one without a name."""
        address = Conversation(self._policy, user_id).address
        return [unescape(name) for name in (yield from self._policy.store.conversations(address))]

    def _export(self, user_id: UserId = OMITTED) -> Flow[dict[str, Any]]:
        """Everything that is kept about the user, ready for `json.dumps`."""
        conversations = []
        for name in (yield from self._conversations(user_id)):
            conversation = Conversation(self._policy, user_id, name)
            turns, snapshot = yield from conversation.transcript()
            summary = conversation.summary_in(snapshot)
            messages = [message_to_dict(message) for turn in turns for message in turn.messages]
            conversations.append(
                {"name": name, "summary": summary and summary.text, "messages": messages}
            )
        user = Conversation(self._policy, user_id)
        profile = user.profile_in((yield from self._policy.store.load(user.address, 1)))
        return {
            "format": FORMAT,
            "user_id": user.caller.user_id,
            "system_message": profile.persona,
            "preferences": dict(profile.preferences),
            "conversations": conversations,
        }

    def _forget(self, user_id: UserId = OMITTED) -> Flow[None]:
        """Remove the user's conversations, summaries, preferences and persona."""
        user = Conversation(self._policy, user_id)
        yield from self._policy.store.forget(user.address)
        user.drop_caches()

    undo, aundo = sync_form(_undo), async_form(_undo)
    clear, aclear = sync_form(_clear), async_form(_clear)
    conversations, aconversations = sync_form(_conversations), async_form(_conversations)
    export, aexport = sync_form(_export), async_form(_export)
    forget, aforget = sync_form(_forget), async_form(_forget)
