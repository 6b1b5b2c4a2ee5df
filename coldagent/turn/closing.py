"""Where a turn ends: in the store, redacted, with the next window settled."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.flow import Flow
from coldagent.memory.budget import Prompt
from coldagent.memory.history import History
from coldagent.memory.keeper import Addition
from coldagent.memory.redaction import Redactor
from coldagent.memory.turns import Status, Turn
from coldagent.messages import for_storage
from coldagent.response import Usage

SUMMARY_CALLS = 4
"""Bounds how long one user waits while a backlog of turns is summarised."""


def store(
    history: History,
    addition: Addition,
    turn: Turn,
    redactor: Redactor,
    first_prompt: Prompt,
    replies: list[AIMessage],
    config: RunnableConfig,
) -> Flow[Turn | None]:
    """The stored turn, or None after an erasure. The summary's calls join `replies`."""
    turn = replace(
        turn,
        messages=storable(turn.messages, turn.status, redactor),
        usage=_usage(replies, turn.usage),
    )
    earlier = [
        replace(t, messages=storable(t.messages, "complete", redactor)) for t in addition.turns
    ]
    addition, summaries = yield from history.keeper.with_cut(
        replace(addition, turns=[*earlier, turn]),
        first_prompt,
        config,
        SUMMARY_CALLS if turn.status == "complete" else 0,
    )
    if summaries:
        replies += summaries
        addition.turns[-1].usage = _usage(summaries, turn.usage)
    if id_ := (yield from history.save(addition)):
        turn.id = id_
    return turn if id_ else None


def storable(
    messages: Sequence[BaseMessage], status: Status, redactor: Redactor
) -> list[BaseMessage]:
    return [redactor.message(for_storage(m, status != "interrupted")) for m in messages]


def _usage(replies: list[AIMessage], before: Usage) -> Usage:
    return sum(map(Usage.of, replies), before)
