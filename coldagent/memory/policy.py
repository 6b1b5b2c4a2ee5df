"""An agent's memory settings, turned into the parts that carry them out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from coldagent.config import dotted
from coldagent.config.sections import DEFAULT_MAX_TOKENS, MemoryKeys, RecallKeys
from coldagent.errors import ConfigError, RequestError
from coldagent.memory.redaction import Redactor
from coldagent.memory.summary import DEFAULT_SUMMARY_TOKENS, Summarizer
from coldagent.memory.tokens import TokenCounter
from coldagent.memory.window import Window
from coldagent.request import OMITTED, Caller, UserId, id_text
from coldagent.stores.codec import Codec
from coldagent.stores.contract import ANONYMOUS, SHARED, Address, escape
from coldagent.stores.registry import open_store, release_store

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage
    from langchain_core.runnables import Runnable

    from coldagent.config.context import Context
    from coldagent.memory.recall import Recall

_SWITCHES = ("summarize", "recall", "redact", "encryption_key")


class Policy:
    def __init__(
        self,
        keys: MemoryKeys | None,
        agent_name: str | None,
        model_name: str,
        summary_model: Runnable[Any, AIMessage],
        context: Context,
    ) -> None:
        self.remembers = keys is not None
        """Without memory there is no history, but users' personas and preferences still work."""
        self.keys = keys = keys or MemoryKeys()
        self._agent = escape(agent_name)
        custom = dotted.function(keys.token_counter, "chat_memory.token_counter")
        self.counter = TokenCounter(model_name, custom)
        self.window = Window(keys.limit, keys.by_tokens, keys.evict_to, self.counter)
        self.codec = Codec(keys.encryption_key)
        self.redactor = Redactor(keys.redact)
        self._budget = keys.limit if keys.by_tokens else DEFAULT_MAX_TOKENS
        self.recall = self._recall(keys.recall) if keys.recall else None
        self.summarizer = self._summarizer(summary_model)
        self.store = open_store(keys, context, holder=self)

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
            **keys.model_dump(include={"per_user", "ttl", "evict_to", "keep_messages"}),
            **{key: "on" for key in _SWITCHES if getattr(keys, key)},
        }
        return {key: value for key, value in facts.items() if value is not None}

    def locate(self, user_id: UserId, conversation: object) -> tuple[Address, Caller]:
        """Whose memory a call uses."""
        per_user = self.keys.per_user
        if user_id is OMITTED and per_user:
            raise RequestError("per_user is true, so this call needs a user id.")
        optional = user_id is OMITTED or (
            user_id is None and (per_user is False or not self.remembers)
        )
        caller = Caller(
            None if optional else id_text(user_id, "user id"),
            None if conversation is None else id_text(conversation, "conversation"),
        )
        user, name = escape(caller.user_id), escape(caller.conversation)
        if per_user is False:
            return Address(self._agent, SHARED, name, member=user), caller
        return Address(self._agent, user or ANONYMOUS, name), caller

    def _recall(self, keys: RecallKeys) -> Recall:
        from coldagent.memory.recall import Recall

        embeddings = dotted.instance(keys.embeddings, "chat_memory.recall.embeddings")
        if embeddings is not None and not hasattr(embeddings, "aembed_query"):
            raise ConfigError("chat_memory.recall.embeddings: expected LangChain Embeddings.")
        tokens = int(keys.share * self._budget)
        if self.window.by_tokens and self.window.evict_to:
            # The history needs room to grow between cuts.
            tokens = min(tokens, max(self._budget // 8, (self._budget - self.window.evict_to) // 2))
        return Recall(embeddings, tokens)

    def _summarizer(self, model: Runnable[Any, AIMessage]) -> Summarizer | None:
        if not (keys := self.keys.summarize):
            return None
        tokens = keys.max_tokens or max(16, min(DEFAULT_SUMMARY_TOKENS, self._budget // 8))
        if self.window.by_tokens and tokens > max(16, self._budget // 2):
            raise ConfigError("chat_memory.summarize.max_tokens: at most half of max_tokens.")
        return Summarizer(model, self.counter, tokens, max(1000, self._budget * 3 // 4))
