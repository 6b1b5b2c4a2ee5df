"""Facts: what a user has said about themselves, kept by topic and sent with each prompt."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from coldagent.conversation.profile import UserProfile
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.messages.content import well_formed
from coldagent.response import Fact

MAX_FACTS = 50
MAX_FACT_CHARACTERS = 300
MAX_CHARACTERS = 5000
_MAX_SOURCES = 200
# A model writes the topic, so it is kept too short and plain to carry an instruction.
_TOPIC = re.compile(r"[^\W_][^\n\r<>:\[\]{}]{0,39}")


def checked_topic(topic: object) -> str:
    """Topics differ only in their words, and not in case or spacing."""
    text = " ".join(topic.replace("_", " ").split()).casefold() if isinstance(topic, str) else ""
    if not _TOPIC.fullmatch(text):
        raise RequestError("A topic is a few plain words, of at most 40 characters.")
    return well_formed(text)


def checked_text(text: object) -> str:
    if not (isinstance(text, str) and text.strip() and len(text) <= MAX_FACT_CHARACTERS):
        raise RequestError(f"A fact is text of 1 to {MAX_FACT_CHARACTERS} characters.")
    return well_formed(" ".join(text.split()))


def with_facts(profile: UserProfile, new: Iterable[Fact]) -> UserProfile:
    """A topic's new fact replaces its old one. No other fact ever gives way."""
    facts = {fact.topic: fact for fact in profile.facts}
    sources = list(profile.sources)
    for fact in new:
        if fact.turn_id and (fact.topic, fact.conversation, fact.turn_id) not in sources:
            sources.append((fact.topic, fact.conversation, fact.turn_id))
        old = facts.get(fact.topic)
        if old and old.text == fact.text:  # so that erasing the repeat does not lose the fact
            continue
        facts.pop(fact.topic, None)
        facts[fact.topic] = fact
    size = sum(len(fact.topic) + len(fact.text) for fact in facts.values())
    if len(facts) > MAX_FACTS or size > MAX_CHARACTERS:
        raise RequestError(
            f"This user's facts are full ({MAX_FACTS} facts, or {MAX_CHARACTERS:,} characters), so "
            "this one was not kept. Forget one that matters less first."
        )
    return profile._replace(facts=tuple(facts.values()), sources=tuple(sources[-_MAX_SOURCES:]))


def set_fact(history: History, topic: object, text: object) -> Flow[None]:
    name = history.redactor.text(checked_topic(topic))
    if text is None:
        return history.log.remove_facts(lambda fact: fact.topic == name)
    fact = Fact(name, history.redactor.text(checked_text(text)), None, None, datetime.now(UTC))
    return history.log.change_profile(lambda profile: with_facts(profile, [fact]))
