"""`agent.preferences`, and the persona that is stored beside them."""

from collections.abc import Mapping
from typing import Any

from coldagent.conversation.profile import UserProfile
from coldagent.errors import RequestError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory.scope import MemoryScope
from coldagent.request import OMITTED, UserId, json_object

MAX_PREFERENCES_CHARACTERS = 64_000


class Preferences:
    """`agent.preferences`: a user's settings, sent in every system message. They never expire."""

    def __init__(self, scope: MemoryScope) -> None:
        self._scope = scope

    def _get(self, user_id: UserId = OMITTED) -> Flow[dict[str, Any]]:
        """The user's preferences."""
        return dict((yield from self._scope.history(user_id).log.profile()).preferences)

    def _update(self, user_id: UserId, mapping: Mapping[str, Any]) -> Flow[None]:
        """Set these preferences and keep the others. A value of None removes one."""
        changes = self._scope.redactor.value(checked_preferences(mapping))

        def updated(profile: UserProfile) -> UserProfile:
            merged = {**profile.preferences, **changes}
            preferences = {key: value for key, value in merged.items() if value is not None}
            checked_preferences(preferences)
            return profile._replace(preferences=preferences)

        return self._scope.history(user_id).log.change_profile(updated)

    def _clear(self, user_id: UserId = OMITTED) -> Flow[None]:
        """Remove all of the user's preferences."""
        log = self._scope.history(user_id).log
        return log.change_profile(lambda old: old._replace(preferences={}))

    get, aget = sync_form(_get), async_form(_get)
    update, aupdate = sync_form(_update), async_form(_update)
    clear, aclear = sync_form(_clear), async_form(_clear)


def set_persona(scope: MemoryScope, user_id: UserId, text: str) -> Flow[None]:
    if user_id is None:
        raise RequestError("The user id is None. Leave it out to set every user's persona.")
    persona = scope.redactor.text(text) or None
    return scope.history(user_id).log.change_profile(lambda old: old._replace(persona=persona))


def checked_preferences(preferences: object) -> dict[str, Any]:
    return json_object(preferences, "Preferences", MAX_PREFERENCES_CHARACTERS)
