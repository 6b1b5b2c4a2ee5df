"""Reading the lists that LangChain's `RedisChatMessageHistory` writes."""

import json

from langchain_core.messages import BaseMessage, messages_from_dict

from coldagent import flow
from coldagent.errors import RequestError
from coldagent.stores.redis.clients import UrlClients
from coldagent.stores.redis.message_list import KEY_PREFIX


class StockLists:
    """This class reads another app's lists, with blocking calls, and never changes them."""

    def __init__(self, url: str) -> None:
        self._clients = UrlClients(url)

    def keys(self, prefix: str) -> list[bytes]:
        """The keys with that prefix, except coldagent's own."""
        found = set[bytes]()
        for node in flow.run(self._clients.layout()).nodes:
            cursor = None
            while cursor != 0:
                cursor, keys = flow.run(self._clients.scan(node, cursor or 0, prefix))
                found.update(keys)
        return sorted(key for key in found if not key.startswith(f"{KEY_PREFIX}{{".encode()))

    def read(self, key: bytes) -> tuple[list[BaseMessage], float | None]:
        """The messages, oldest first, and the seconds until they expire."""
        if flow.run(self._clients.command("TYPE", key)) not in (b"list", b"none"):
            raise RequestError("It is not a list.")
        milliseconds = flow.run(self._clients.command("PTTL", key))
        items = flow.run(self._clients.command("LRANGE", key, 0, -1))
        try:
            messages = messages_from_dict([json.loads(item) for item in reversed(items)])
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise RequestError("It has an item that is not a LangChain message.") from None
        return messages, max(milliseconds, 1) / 1000 if milliseconds >= 0 else None

    def close(self) -> None:
        self._clients.disconnect()
