"""What is kept about a user apart from history: their preferences, persona and facts."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

from coldagent.messages.content import as_json
from coldagent.response import Fact


class UserProfile(NamedTuple):
    """A profile holds one user's persona, preferences and facts, for all their conversations."""

    persona: str | None = None
    preferences: Mapping[str, Any] = {}
    facts: tuple[Fact, ...] = ()
    """Oldest first."""
    sources: tuple[tuple[str, str | None, str], ...] = ()
    """The topic, conversation and turn id of each statement of a topic, also of replaced facts."""

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "facts": [fact_to_json(fact) for fact in self.facts]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        facts = tuple(
            Fact(**each | {"created_at": datetime.fromisoformat(each["created_at"])})
            for each in fields.get("facts", ())
        )
        return cls(
            fields["persona"],
            fields["preferences"],
            facts,
            tuple(map(tuple, fields.get("sources", ()))),
        )

    def without_facts(self, is_gone: Callable[[Fact], bool]) -> Self:
        return self.with_only([fact for fact in self.facts if not is_gone(fact)])

    def with_only(self, facts: list[Fact]) -> Self:
        topics = {fact.topic for fact in facts}
        sources = tuple(each for each in self.sources if each[0] in topics)
        return self._replace(facts=tuple(facts), sources=sources)

    @property
    def system_text(self) -> str:
        preferences = ""
        if self.preferences:
            # As JSON, a value cannot pose as a further instruction by starting a new line.
            preferences = f"The user's preferences: {as_json(self.preferences)}"
        return "\n\n".join(part for part in (self.persona, preferences) if part)


def fact_to_json(fact: Fact) -> dict[str, Any]:
    return {**vars(fact), "created_at": fact.created_at.isoformat()}
