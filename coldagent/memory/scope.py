"""An agent's part of a store, and whose conversation in it a call uses."""

import threading
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from coldagent.config import dotted
from coldagent.config.context import Context
from coldagent.config.sections import MemoryKeys, RecallKeys
from coldagent.conversation.log import Log, bound_caches
from coldagent.errors import ConfigError, RequestError
from coldagent.memory.history import History
from coldagent.memory.policy import MemoryPolicy
from coldagent.memory.summary import Summarizer
from coldagent.prompt.budget import Budget
from coldagent.prompt.tokens import TokenCounter
from coldagent.request import OMITTED, Caller, UserId, id_text
from coldagent.stores.codec import Codec
from coldagent.stores.contract import ANONYMOUS, SHARED, Address, escape
from coldagent.stores.registry import open_store, release_store
from coldagent.text.redaction import Redactor

if TYPE_CHECKING:
    from coldagent.recall.search import RecallSearch

_UNLIMITED = {"ttl": "never", "keep_messages": "all"}
_SWITCHES = ("summarize", "recall", "learn", "redact", "encryption_key")
_has_read_settings = threading.Event()


class MemoryScope:
    """A scope is one agent's part of a store, and gives out each user's histories in it."""

    def __init__(
        self,
        keys: MemoryKeys | None,
        agent_name: str | None,
        model_name: str,
        summary_model: Runnable[Any, AIMessage] | None,
        context: Context,
    ) -> None:
        self.remembers = keys is not None
        """Without memory there is no history, but users' personas and preferences still work."""
        self.keys = keys = keys or MemoryKeys()
        self.agent = escape(agent_name)
        self._counter = dotted.function(keys.token_counter, "chat_memory.token_counter")
        self._budgets: dict[str, Budget] = {}
        # Reading the settings for every agent would slow those that are built per request.
        if context.given_settings or not _has_read_settings.is_set():
            bound_caches(context.settings.turn_cache_mb, context.settings.index_cache_mb)
            _has_read_settings.set()
        self._codec = Codec(keys.encryption_key)
        self.redactor = Redactor.of(keys.redact)
        self._policy = self.policy_for(model_name, summary_model)
        self.store = open_store(keys, context, holder=self)
        if keys.learn and not self.store.can_trim:
            raise ConfigError("chat_memory.learn: a custom store cannot keep facts.")
        self._history_class: type[History] = History
        if self.store.is_redis:
            from coldagent.memory.redis_history import RedisHistory

            self._history_class = RedisHistory

    @cached_property
    def recall_search(self) -> "RecallSearch":
        from coldagent.recall.search import RecallSearch  # which needs numpy

        return RecallSearch(self.keys.recall or RecallKeys())

    def policy_for(
        self, model_name: str, summary_model: Runnable[Any, AIMessage] | None
    ) -> MemoryPolicy:
        """A policy that counts tokens as that model does."""
        keys = self.keys
        if not (budget := self._budgets.get(model_name)):
            counter = TokenCounter(model_name, self._counter)
            budget = self._budgets[model_name] = Budget.of(keys, counter)
        summarizer = Summarizer(summary_model, budget, self.redactor) if keys.summarize else None
        return MemoryPolicy(keys, budget, summarizer, self.recall_search if keys.recall else None)

    def history(
        self, user_id: UserId, conversation: object = None, policy: MemoryPolicy | None = None
    ) -> History:
        per_user = self.keys.per_user
        if user_id is OMITTED and per_user:
            raise RequestError("per_user is true, so this call needs a user id.")
        has_no_user = user_id is OMITTED or (
            user_id is None and (per_user is False or not self.remembers)
        )
        caller = Caller(
            None if has_no_user else id_text(user_id, "user id"),
            None if conversation is None else id_text(conversation, "conversation"),
        )
        user, name = escape(caller.user_id), escape(caller.conversation)
        if per_user is False:
            address = Address(self.agent, SHARED, name, member=user)
        else:
            address = Address(self.agent, user or ANONYMOUS, name)
        log = Log(self.store, self._codec, address)
        return self._history_class(
            log, policy or self._policy, self.redactor, caller, user_id is OMITTED
        )

    def close(self) -> None:
        release_store(self.store, holder=self)

    def description(self) -> dict[str, object]:
        """What is safe to show: no key or password."""
        if not self.remembers:
            return {"chat_memory": None}
        keys = self.keys
        facts = {
            "max_tokens" if keys.by_tokens else "max_messages": keys.limit,
            "store": self.store.label,
            **{key: getattr(keys, key) for key in ("per_user", "ttl", "evict_to", "keep_messages")},
            **{key: "on" for key in _SWITCHES if getattr(keys, key)},
        }
        facts |= {key: word for key, word in _UNLIMITED.items() if facts[key] == inf}
        return {key: value for key, value in facts.items() if value is not None}
