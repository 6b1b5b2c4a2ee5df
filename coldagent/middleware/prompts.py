"""From a graph's model request to the parts of a prompt, and back."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from coldagent.conversation.log import Snapshot
from coldagent.conversation.turn import NO_ANSWER, StoredTurn, ThreadTurn
from coldagent.errors import RequestError
from coldagent.memory.alignment import SentTurn
from coldagent.memory.traces import without_quotes
from coldagent.messages.content import blocks_of, calls_of, sendable, text_of, with_content
from coldagent.middleware.run import Run, Stand
from coldagent.prompt.parts import PromptParts


def parts_of(
    request: ModelRequest[Any], run: Run, stand: Stand, is_strict: bool
) -> tuple[PromptParts, Snapshot]:
    """The request as outer middleware left it, and the history that goes before its last turn.

    A strict provider may refuse a user's message straight after a tool's result.
    """
    system, grouped = _grouped(request.messages, run)
    current = grouped.get(run.transcript.current, [])
    asked = [at for at, message in enumerate(current) if message.type == "human"]
    if not asked:
        raise RequestError(
            "Other middleware removed the user's message. Let memory do the trimming."
        )
    # If other middleware has reworded the question, the first user message stands for it.
    end = next((at for at in asked if current[at].id == run.ids["question"]), asked[0]) + 1
    reply_format: Any = request.response_format
    specs = getattr(reply_format, "schema_specs", ())  # a ToolStrategy's, which are sent as tools
    tools = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    personas = [text_of(message) for message in (request.system_message, *system) if message]
    parts = PromptParts(
        question=current[:end],
        persona="\n\n".join(filter(None, personas)),
        schemas=[each for each in (tools, *(spec.json_schema for spec in specs)) if each],
        steps=[*run.carried_steps(stand), *current[end:]],
    )
    for sent, messages in grouped.items():
        is_unanswered = messages[-1].type == "tool" or calls_of(messages[-1])
        if is_strict and is_unanswered and sent is not run.transcript.current:
            messages.append(NO_ANSWER)
    past = _past(run, stand)
    return parts._replace(turns=_as_the_graph_has_them(past, run, stand, grouped)), past


def with_messages(request: ModelRequest[Any], messages: list[Any]) -> ModelRequest[Any]:
    """The app's system message keeps its blocks, which may hold cache markers."""
    own, system = request.system_message, None
    if messages[0].type == "system":
        system, *messages = messages
    if own and system and not isinstance(own.content, str):
        blocks = list(blocks_of(own))
        if rest := text_of(system).removeprefix(text_of(own)):
            blocks.append({"type": "text", "text": rest})
        system = with_content(own, blocks)
    return request.override(system_message=system, messages=messages)


def _grouped(
    messages: Sequence[BaseMessage], run: Run
) -> tuple[list[BaseMessage], dict[SentTurn, list[BaseMessage]]]:
    """The leading system messages, and each turn's others.

    A message that is not in the graph's state goes with the next one that is.
    """
    transcript = run.transcript
    turn_of = {
        m.id: turn for turn in (*transcript.earlier, transcript.current) for m in turn.messages
    }
    system = list(takewhile(lambda message: message.type == "system", messages))
    grouped: dict[SentTurn, list[BaseMessage]] = {}
    turn = transcript.current
    for message in reversed(messages[len(system) :]):
        turn = turn_of.get(message.id, turn)
        grouped.setdefault(turn, []).append(message)
    for group in grouped.values():
        group.reverse()
    grouped[transcript.current] = list(map(sendable, grouped.get(transcript.current, ())))
    return system, grouped


def _past(run: Run, stand: Stand) -> Snapshot:
    """The stored turns that stay, apart from the run's own."""
    snapshot = stand.snapshot
    gone = [turn for turn in (*stand.alignment.replaced, stand.stored) if turn]
    if not gone:
        return snapshot
    ids = {turn.id for turn in gone}
    return snapshot._replace(
        turns=[turn for turn in snapshot.turns if turn.id not in ids],
        header=snapshot.header.before(min(turn.start for turn in gone)),
    )


def _as_the_graph_has_them(
    past: Snapshot, run: Run, stand: Stand, grouped: dict[SentTurn, list[BaseMessage]]
) -> list[StoredTurn]:
    """The history with the turns that are to be added, in the graph's version where it has one."""
    alignment, redactor = stand.alignment, run.history.redactor
    copies = {turn.id: sent for sent, turn in alignment.matches.items()}
    pairs = [(turn, copies.get(turn.id)) for turn in past.turns]
    pairs += zip(run.transcript.to_store(alignment, stand.snapshot), alignment.added, strict=True)
    turns = []
    for turn, sent in pairs:
        if sent is None:
            turns.append(turn)
        elif sent in grouped:  # otherwise other middleware has left it out
            given = {each.name: getattr(turn, each.name) for each in fields(turn) if each.init}
            given["messages"] = [redactor.message(sendable(each)) for each in grouped[sent]]
            if run.history.policy.keys.has_tools:
                given["messages"] = without_quotes(given["messages"])
            turns.append(ThreadTurn(**given))
    return turns
