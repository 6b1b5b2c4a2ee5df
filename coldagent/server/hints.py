"""Where this process last placed each transcript, which saves reading a user's other chats."""

from collections import OrderedDict

from coldagent.request import UserId

MAX_HINTS = 10_000


class Hints:
    """Hints say which conversation to read first. One may be stale, so the store decides."""

    def __init__(self) -> None:
        # By hash, so that no user id is kept. A collision only makes a wrong hint.
        self._names = OrderedDict[int, str]()

    def add(self, user: UserId, digest: str, conversation: str) -> None:
        self._names[hash((user, digest))] = conversation
        if len(self._names) > MAX_HINTS:
            self._names.popitem(last=False)

    def get(self, user: UserId, digest: str) -> str | None:
        return self._names.get(hash((user, digest)))
