"""Erasing a checkpointer's threads together with the conversations that they belong to."""

from collections.abc import Iterable
from typing import Any

from coldagent.conversation.log import Snapshot
from coldagent.conversation.writing import change
from coldagent.errors import ConfigError, StoreError
from coldagent.flow import Flow, either
from coldagent.memory.api import Memory
from coldagent.memory.history import History
from coldagent.memory.scope import MemoryScope
from coldagent.request import Id, UserId
from coldagent.stores.contract import Write


class MemoryWithThreads(Memory):
    """The `memory` of a middleware that was given a checkpointer.

    Threads go first, so that an erasure which fails can be repeated.
    """

    def __init__(self, scope: MemoryScope, checkpointer: Any) -> None:
        if not hasattr(checkpointer, "delete_thread"):
            raise ConfigError("checkpointer: expected a LangGraph checkpoint saver.")
        if not scope.store.can_trim:
            raise ConfigError("checkpointer: a custom store cannot list a user's threads.")
        super().__init__(scope, {})
        self._checkpointer = checkpointer

    def _clear_for(self, user_id: UserId, conversation: Id | None, everyone: bool) -> Flow[None]:
        header = (yield from self._scope.history(user_id, conversation).log.head()).header
        yield from self._delete_threads(thread for _, thread in header.threads)
        yield from super()._clear_for(user_id, conversation, everyone)

    def _forget_here(self, user_id: UserId, user: History) -> Flow[None]:
        for name in (yield from self._conversations(user_id)):
            threads = (yield from self._scope.history(user_id, name).log.head()).header.threads
            yield from self._delete_threads(
                id_ for member, id_ in threads if user.member in ("", member)
            )
        yield from super()._forget_here(user_id, user)

    def _delete_threads(self, threads: Iterable[str]) -> Flow[None]:
        saver = self._checkpointer
        try:
            for thread in threads:
                yield from either(saver.delete_thread, saver.adelete_thread, thread)
        except Exception as error:
            raise StoreError(
                f"The checkpointer could not delete a thread ({type(error).__name__}), so the "
                "conversation is still stored. A sync saver needs clear and forget, and an async "
                "one aclear and aforget."
            ) from error


def record_thread(history: History, thread: str) -> Flow[None]:
    """Write the thread's id in the conversation's header, where an erasure finds it."""
    log, entry = history.log, (history.member, thread)

    def plan(now: Snapshot) -> Write | None:
        if entry in now.header.threads:
            return None
        header = now.header._replace(threads=(*now.header.threads, entry), retention=now.retention)
        ttl = None if now.length else history.policy.keys.ttl
        return Write(now.cursor, [], log.encoded_header(header), ttl=ttl)

    yield from change(log, (yield from log.head()), plan, log.head)
