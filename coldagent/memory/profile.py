"""What is kept about a user apart from history: their preferences and their own persona."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from coldagent.memory.tokens import as_json


class Profile(NamedTuple):
    persona: str | None = None
    preferences: Mapping[str, Any] = {}

    def system_text(self, request_persona: str | None, agent_persona: str | None) -> str:
        persona = (self.persona or agent_persona) if request_persona is None else request_persona
        # As JSON, a value cannot pose as a further instruction by starting a new line.
        preferences = self.preferences and f"The user's preferences: {as_json(self.preferences)}"
        return "\n\n".join(part for part in (persona, preferences) if part)
