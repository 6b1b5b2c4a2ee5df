"""What is kept about a user apart from history: their preferences and their own persona."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from coldagent.messages.content import as_json


class UserProfile(NamedTuple):
    """A profile holds one user's persona and preferences, for all their conversations."""

    persona: str | None = None
    preferences: Mapping[str, Any] = {}

    @property
    def system_text(self) -> str:
        preferences = ""
        if self.preferences:
            # As JSON, a value cannot pose as a further instruction by starting a new line.
            preferences = f"The user's preferences: {as_json(self.preferences)}"
        return "\n\n".join(part for part in (self.persona, preferences) if part)
