"""The parts of `agent.memory` for operators: listing users, loading data and changing keys."""

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from langchain_core.chat_history import BaseChatMessageHistory

from coldagent import flow
from coldagent.conversation.profile import UserProfile
from coldagent.errors import ConfigError, RequestError
from coldagent.flow import Emitting, Flow, async_form, sync_form
from coldagent.memory.exports import Export, ExportedConversation
from coldagent.memory.facts import checked_text, checked_topic, with_facts
from coldagent.memory.moving_in import Owner, move_history, move_lists
from coldagent.memory.preferences import checked_preferences
from coldagent.memory.scope import MemoryScope
from coldagent.request import OMITTED, UserId, persona_text
from coldagent.stores.contract import ANONYMOUS, SHARED, Address, unescape


class Administration:
    """The operators' methods of `Memory`: listing users, loading data and changing keys."""

    def __init__(self, scope: MemoryScope, delegates: Mapping[str, Self]) -> None:
        self._scope = scope
        self._delegates = delegates

    @property
    def has_anonymous_data(self) -> bool:
        """Whether a call without a user id can have stored anything."""
        return not self._scope.keys.per_user

    def users(self) -> Iterator[str]:
        """The id of each user who has data, here or in a delegate, as they are found."""
        return flow.stream(self._users())

    def ausers(self) -> AsyncIterator[str]:
        """The async form of `users`."""
        return flow.astream(self._users())

    def _users(self) -> Emitting[str, None]:
        seen = {ANONYMOUS, SHARED, ""}
        for scope in self._archives():
            yield from _users_of(scope, seen)

    def _archives(self) -> Iterator[MemoryScope]:
        """This agent's, and those of its delegates at any depth."""
        yield self._scope
        for delegate in self._delegates.values():
            yield from delegate._archives()

    def _restore(
        self, export: Mapping[str, Any] | PathLike[str], *, exact: bool = False
    ) -> Flow[None]:
        """Load an `export`, or a JSON file of one. What is stored already stays.

        With `exact`, the user's data that the export lacks is removed.
        """
        if isinstance(export, str | PathLike):
            try:
                export = Path(export).read_text("utf-8-sig")  # type: ignore[assignment]
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or "It is not UTF-8"
                raise RequestError(f"The export's file cannot be read: {cause}.") from None
        for write in self._restorations(Export.read(export), exact):
            yield from write

    def _restorations(self, export: Export, exact: bool) -> list[Flow[None]]:
        """Everything is checked before any of these runs."""
        scope, user = self._scope, OMITTED if export.user_id is None else export.user_id
        if unknown := min(export.delegates.keys() - self._delegates.keys(), default=None):
            raise RequestError(f"The export has a delegate '{unknown}', and this agent has not.")
        if not scope.store.can_trim:
            raise ConfigError("restore: a custom store cannot hold all of an export.")
        # Oldest first, so that they are listed in the same order.
        writes = [
            c.restore(scope.history(user, c.name), exact) for c in reversed(export.conversations)
        ]
        if exact:
            writes.append(self._remove_others(user, {c.name for c in export.conversations}))
        persona = scope.redactor.text(persona_text(export.system_message or "")) or None
        preferences = scope.redactor.value(checked_preferences(export.preferences))

        facts = [
            replace(f, topic=checked_topic(f.topic), text=scope.redactor.text(checked_text(f.text)))
            for f in export.facts
        ]

        def filled(now: UserProfile) -> UserProfile:
            if exact:
                return UserProfile(persona, preferences, tuple(facts))
            times = {fact.topic: fact.created_at.timestamp() for fact in now.facts}
            newer = [f for f in facts if f.created_at.timestamp() > times.get(f.topic, 0)]
            merged = now._replace(
                persona=now.persona or persona, preferences={**preferences, **now.preferences}
            )
            return with_facts(merged, newer)

        if persona or preferences or facts or exact:
            writes.append(scope.history(user).log.change_profile(filled))
        for name, theirs in export.delegates.items():
            writes += self._delegates[name]._restorations(theirs, exact)
        return writes

    def _remove_others(self, user_id: UserId, kept: set[str | None]) -> Flow[None]:
        log = self._scope.history(user_id).log
        for name in map(unescape, (yield from log.store.conversations(log.address))):
            if name not in kept:
                empty = ExportedConversation(name=name, summary=None, messages=[])
                yield from empty.restore(self._scope.history(user_id, name), exact=True)

    def _move_in(
        self,
        source: str | BaseChatMessageHistory,
        user_id: UserId = OMITTED,
        *,
        conversation: object = None,
        key_prefix: str = "message_store:",
        owner: Owner | None = None,
    ) -> Flow[int]:
        """Copy a LangChain history, or every stock list at a Redis URL. It is safe to repeat.

        `owner` maps a list's session id to `(user id, conversation)`; by default it is the user id.
        Returns the number of messages that were new.
        """
        scope = self._scope
        if not scope.remembers:
            raise ConfigError("move_in: this agent has no chat_memory to move into.")
        if not scope.store.can_trim:
            raise ConfigError("move_in needs a built-in store. A custom one is read where it is.")
        if isinstance(source, BaseChatMessageHistory):
            if owner or user_id is OMITTED:
                raise RequestError("move_in: with a history, pass its user id, and no owner.")
            return (yield from move_history(scope.history(user_id, conversation), source))
        if not (isinstance(source, str) and source.startswith("redis") and "://" in source):
            raise RequestError("move_in takes a Redis URL or a BaseChatMessageHistory.")
        if user_id is not OMITTED or conversation is not None:
            raise RequestError("move_in: with a URL, pass owner to say whose each list is.")
        return (yield from move_lists(scope, source, key_prefix, owner))

    def _rekey(self, user_id: UserId = OMITTED, *, from_plain: bool = False) -> Flow[None]:
        """Seal all of the user's data with the first key, while their turns go on.

        `from_plain` also seals what is not encrypted yet, and so trusts it.
        """
        if not any(scope.keys.encryption_key for scope in self._archives()):
            raise ConfigError("rekey: set encryption_key to the new key, followed by the old ones.")
        yield from self._reseal(user_id, from_plain)

    def _reseal(self, user_id: UserId, from_plain: bool) -> Flow[None]:
        """An agent without a key has nothing to seal, but its delegates may."""
        scope = self._scope
        if scope.keys.encryption_key:
            log = scope.history(user_id).log.trusting(from_plain)
            for name in (yield from log.store.conversations(log.address)):
                yield from log.at(name).reseal()
            yield from log.change_profile(lambda profile: profile)
        for delegate in self._delegates.values():
            if user_id not in (OMITTED, None):
                yield from delegate._reseal(user_id, from_plain)
            elif delegate.has_anonymous_data:
                yield from delegate._reseal(OMITTED, from_plain)

    def _delegates_of(self, user_id: UserId) -> dict[str, Self]:
        """Those that could have answered this caller."""
        return {
            name: delegate
            for name, delegate in self._delegates.items()
            if user_id not in (OMITTED, None)
            or (user_id is OMITTED and delegate._scope.keys.per_user is None)
        }

    restore, arestore = sync_form(_restore), async_form(_restore)
    move_in, amove_in = sync_form(_move_in), async_form(_move_in)
    rekey, arekey = sync_form(_rekey), async_form(_rekey)


def _users_of(scope: MemoryScope, seen: set[str]) -> Emitting[str, None]:
    is_shared = scope.keys.per_user is False

    def first_time(user: str) -> str | None:
        is_new = user not in seen
        seen.add(user)
        return unescape(user) if is_new else None

    def owner(address: Address) -> str | None:
        return first_time(address.member if is_shared else address.user)

    yield from flow.mapped(scope.store.users(scope.agent), owner)
    if is_shared:
        # Only the turns say who took part. They may not be sealed yet, before `from_plain`.
        log = scope.history(OMITTED).log.trusting(True)
        for name in (yield from log.store.conversations(log.address)):
            for turn in (yield from log.at(name).whole()).turns:
                if user := first_time(turn.member):
                    yield user
