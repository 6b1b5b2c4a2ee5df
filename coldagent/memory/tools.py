"""The tools that memory gives the model: `remember`, `forget` and `search_memory`."""

import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING

from langchain_core.messages import BaseMessage

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.log import Snapshot
from coldagent.errors import RequestError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory.facts import checked_text, checked_topic, with_facts
from coldagent.memory.history import History
from coldagent.memory.transcript import make_private
from coldagent.messages.content import text_of
from coldagent.prompt.framing import as_quote, framed_recall
from coldagent.response import Fact
from coldagent.stores.contract import escape
from coldagent.text.redaction import Redactor

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

_HITS, _HIT_CHARACTERS = 8, 1000


@dataclass
class RunningTurn:
    """What memory's tools need to know of the turn that calls them."""

    history: History
    redactor: Redactor
    past: Snapshot
    id: str
    question: BaseMessage | None
    """None if nothing may be learned: the turn is private, or another agent wrote its question."""
    today: date = field(default_factory=lambda: datetime.now(UTC).date())


running_turn: ContextVar[RunningTurn | None] = ContextVar("coldagent_running_turn", default=None)
"""Set while one of the turn's tools runs."""


def tools_for(keys: MemoryKeys | None) -> list["BaseTool"]:
    flows: list[Callable[..., Flow[str]]] = []
    if keys and keys.learn:
        flows += [_remember, _forget]
    if keys and keys.recall and keys.recall.tool:
        flows.append(_search_memory)
    if not flows:
        return []
    from langchain_core.tools import StructuredTool

    return [
        StructuredTool.from_function(
            sync_form(flow), async_form(flow), parse_docstring=True, handle_tool_error=True
        )
        for flow in flows
    ]


def _remember(topic: str, quote: str) -> Flow[str]:
    """Keep a lasting fact that the user has told you about themselves, such as an allergy.

    You will see it in all later conversations. It replaces that topic's earlier fact.

    Args:
        topic: One to three words, such as "home" or "allergies". Reuse a known topic to update it.
        quote: The user's exact words that state the fact, copied from their message.
    """
    turn = _turn()
    log, redact = turn.history.log, turn.redactor.text
    if not turn.question:
        raise _tool_error("Nothing may be remembered from this message.")
    try:
        fact = _find_quote(turn, redact(checked_topic(topic)), redact(checked_text(quote)))
        if not (yield from log.was_erased_since(turn.past.cursor)):
            yield from log.change_profile(lambda profile: with_facts(profile, [fact]))
    except RequestError as error:
        raise _tool_error(str(error)) from None
    if (yield from log.was_erased_since(turn.past.cursor)):  # also during the write
        yield from log.remove_facts(lambda each: each == fact)
        raise _tool_error("The user's data was erased meanwhile, so this was not kept.")
    return "Remembered."


def _forget(topic: str) -> Flow[str]:
    """Forget a fact about the user, when they ask you to or it is no longer true.

    Args:
        topic: The fact's topic.
    """
    history = _turn().history
    profile = yield from history.log.profile()
    facts = {fact.topic: fact for fact in profile.facts}
    fact = None
    with suppress(RequestError):
        fact = facts.get(checked_topic(topic))
    if not fact:
        raise _tool_error(f"No fact has that topic. The topics are: {', '.join(facts) or 'none'}.")
    sources = {(name, id_) for topic, name, id_ in profile.sources if topic == fact.topic}
    if fact.turn_id:
        sources.add((fact.conversation, fact.turn_id))
    for name, turn_id in sources:  # or recall would bring it back
        with suppress(RequestError):  # the turn may have been trimmed
            yield from make_private(history.log.at(escape(name)), turn_id)
    yield from history.log.remove_facts(lambda each: each == fact)
    return "Forgotten."


def _search_memory(query: str) -> Flow[str]:
    """Search what the user and you have said before, for something that you need and cannot see.

    Args:
        query: Words that the earlier message is likely to hold.
    """
    history = _turn().history
    if not (search := history.policy.recall_search):
        raise _tool_error("This conversation cannot be searched.")
    found = yield from search.search_from(history.log, query, _HITS + 2)
    hits = [each for each in found if each.turn_id != _turn().id][:_HITS]
    quotes = ((hit, as_quote([f"{hit.speaker}: {hit.text[:_HIT_CHARACTERS]}"])) for hit in hits)
    return framed_recall(quotes, _turn().today) or "Nothing was found."


def _turn() -> RunningTurn:
    if not (turn := running_turn.get()):
        raise _tool_error("Memory cannot be used here.")
    return turn


def _find_quote(turn: RunningTurn, topic: str, quote: str) -> Fact:
    """Only the user's own words count, so that a web page or a tool cannot plant a fact."""
    # An end of the quote must not fall inside a word, in scripts that put spaces between words.
    words = r"\s+".join(map(re.escape, quote.split()))
    pattern = re.compile(rf"(?<![a-z0-9]){words}(?![a-z0-9])", re.IGNORECASE)
    now = datetime.now(UTC)
    said = [(turn.id, now, turn.redactor.text(text_of(turn.question)))] if turn.question else []
    for earlier in reversed(turn.history.own_turns(turn.past)):
        if not earlier.is_private and earlier.messages[0].type == "human":
            said.append((earlier.id, earlier.created_at or now, text_of(earlier.messages[0])))
    for turn_id, at, text in said:
        if match := pattern.search(text):
            return Fact(
                topic, " ".join(match[0].split()), turn.history.caller.conversation, turn_id, at
            )
    raise RequestError("The quote is not in the user's messages. Copy their words exactly.")


def _tool_error(text: str) -> Exception:
    from langchain_core.tools import ToolException

    return ToolException(f"Error: {text}")
