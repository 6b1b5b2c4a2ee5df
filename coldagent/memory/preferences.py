"""`agent.preferences`, and the persona that is stored beside them."""

import json
from collections.abc import Mapping
from typing import Any

from coldagent.errors import RequestError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory.archive import Archive
from coldagent.memory.profile import Profile
from coldagent.request import OMITTED, UserId, check_size

MAX_PREFERENCES_CHARACTERS = 64_000


class Preferences:
    """Facts about a user that go into every system message, and never expire."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def _get(self, user_id: UserId = OMITTED) -> Flow[dict[str, Any]]:
        """The user's preferences."""
        return dict((yield from self._archive.history(user_id).log.profile()).preferences)

    def _update(self, user_id: UserId, mapping: Mapping[str, Any]) -> Flow[None]:
        """Set these preferences and keep the others. A value of None removes one."""
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
            raise RequestError("Preferences must be a dict with text keys.")
        check_size(dict(mapping))
        changes = self._archive.redactor.value(json.loads(_checked_json(mapping)))

        def updated(profile: Profile) -> Profile:
            merged = {**profile.preferences, **changes}
            preferences = {key: value for key, value in merged.items() if value is not None}
            _checked_json(preferences)
            return profile._replace(preferences=preferences)

        return self._archive.history(user_id).log.change_profile(updated)

    def _clear(self, user_id: UserId = OMITTED) -> Flow[None]:
        """Remove all of the user's preferences."""
        log = self._archive.history(user_id).log
        return log.change_profile(lambda old: old._replace(preferences={}))

    get, aget = sync_form(_get), async_form(_get)
    update, aupdate = sync_form(_update), async_form(_update)
    clear, aclear = sync_form(_clear), async_form(_clear)


def set_persona(archive: Archive, user_id: UserId, text: str) -> Flow[None]:
    if user_id is None:
        raise RequestError("The user id is None. Leave it out to set every user's persona.")
    persona = archive.redactor.text(text) or None
    return archive.history(user_id).log.change_profile(lambda old: old._replace(persona=persona))


def _checked_json(preferences: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(dict(preferences), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RequestError(
            "Preferences must be JSON values: text, numbers, booleans, lists or dicts."
        ) from None
    if len(text) > MAX_PREFERENCES_CHARACTERS:
        raise RequestError(
            f"A user's preferences are limited to {MAX_PREFERENCES_CHARACTERS:,} characters of "
            "JSON, since every prompt carries them."
        )
    return text
