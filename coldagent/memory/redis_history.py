"""A Redis conversation as LangChain's Redis history. The one importer of langchain-community."""

from typing import Any, cast

from coldagent.memory.conversation import Conversation
from coldagent.memory.history import History
from coldagent.runtime import without_community_warning
from coldagent.stores.redis import KEY_PREFIX, RedisStore

with without_community_warning():
    from langchain_community.chat_message_histories.redis import RedisChatMessageHistory


class RedisHistory(History, RedisChatMessageHistory):
    """The stock class, given this `session_id` and `key_prefix`, reads the same list."""

    def __init__(self, conversation: Conversation) -> None:
        # Not the stock constructor, which opens a connection each time.
        History.__init__(self, conversation)
        self.session_id = conversation.address.chat
        self.key_prefix = KEY_PREFIX
        self.ttl = cast("int | None", conversation.policy.keys.ttl)

    @property
    def redis_client(self) -> Any:  # type: ignore[override]
        return cast("RedisStore", self.conversation.policy.store).clients.sync()
