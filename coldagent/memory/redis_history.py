"""A Redis conversation, as both our history and LangChain's Redis one."""

from typing import TYPE_CHECKING, Any, cast

from coldagent.memory.history import History
from coldagent.stores.redis.message_list import RedisList

if TYPE_CHECKING:
    from coldagent.stores.redis.store import RedisStore


class RedisHistory(History, RedisList):
    """This history is also an instance of LangChain's Redis message history."""

    def __init__(self, *parts: Any) -> None:
        History.__init__(self, *parts)
        RedisList.__init__(self, cast("RedisStore", self.log.store).clients, self.log.address)
