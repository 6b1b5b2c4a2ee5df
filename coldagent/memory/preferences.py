"""`agent.preferences`, and the persona that is stored beside them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from coldagent.errors import RequestError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory.conversation import Conversation
from coldagent.memory.policy import Policy
from coldagent.memory.profile import Profile
from coldagent.request import OMITTED, UserId, check_size

MAX_PREFERENCES_CHARACTERS = 64_000


class Preferences:
    """Facts about a user that go into every system message, and never expire."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def _get(self, user_id: UserId = OMITTED) -> Flow[dict[str, Any]]:
        """The user's preferences."""
        user = Conversation(self._policy, user_id)
        snapshot = yield from self._policy.store.load(user.address, 1)
        return dict(user.profile_in(snapshot).preferences)

    def _update(self, user_id: UserId, mapping: Mapping[str, Any]) -> Flow[None]:
        """Set these preferences and keep the others. A value of None removes one."""
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
            raise RequestError("Preferences must be a dict with text keys.")
        check_size(dict(mapping))
        changes = self._policy.redactor.value(json.loads(_checked_json(mapping)))

        def updated(profile: Profile) -> Profile:
            merged = {**profile.preferences, **changes}
            preferences = {key: value for key, value in merged.items() if value is not None}
            _checked_json(preferences)
            return profile._replace(preferences=preferences)

        return _change_profile(self._policy, user_id, updated)

    def _clear(self, user_id: UserId = OMITTED) -> Flow[None]:
        """Remove all of the user's preferences."""
        return _change_profile(self._policy, user_id, lambda old: old._replace(preferences={}))

    get, aget = sync_form(_get), async_form(_get)
    update, aupdate = sync_form(_update), async_form(_update)
    clear, aclear = sync_form(_clear), async_form(_clear)


def set_persona(policy: Policy, user_id: UserId, text: str) -> Flow[None]:
    if user_id is None:
        raise RequestError("The user id is None. Leave it out to set every user's persona.")
    persona = policy.redactor.text(text) or None
    return _change_profile(policy, user_id, lambda old: old._replace(persona=persona))


def _change_profile(
    policy: Policy, user_id: UserId, change: Callable[[Profile], Profile]
) -> Flow[None]:
    user = Conversation(policy, user_id)
    while True:  # a failed swap means that another writer's succeeded
        snapshot = yield from policy.store.load(user.address, 1)
        profile = change(user.profile_in(snapshot))
        record = user.encode_note(profile) if any(profile) else None
        if (yield from policy.store.swap_profile(user.address, snapshot.profile, record)):
            return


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
