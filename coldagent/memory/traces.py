"""What memory's own tools leave in a turn. It must not be a copy that `delete` would miss."""

from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage

from coldagent.conversation.calls import calls_in
from coldagent.conversation.turn import StoredTurn
from coldagent.messages.content import text_of, with_content


def after_memory_tools(turn: StoredTurn) -> StoredTurn:
    """The turn as it is stored. One that asks to forget something is private."""
    forgot = any(c.name == "forget" and c.state == "done" for c in calls_in(turn.messages))
    messages = without_quotes(turn.messages)
    return replace(turn, messages=messages, is_private=turn.is_private or forgot)


def without_quotes(messages: list[BaseMessage]) -> list[BaseMessage]:
    """A turn's messages without the words that its tools took from other turns."""
    asked = _plain(" ".join(text_of(message) for message in messages if message.type == "human"))
    kept = []
    for message in messages:
        if message.type == "tool" and message.name == "search_memory":
            message = with_content(message, "The results were not kept.")
        elif isinstance(message, AIMessage) and message.tool_calls:
            message = _without_earlier_words(message, asked)
        kept.append(message)
    return kept


def _without_earlier_words(reply: AIMessage, asked: str) -> AIMessage:
    calls = []
    for call in reply.tool_calls:
        if call["name"] == "remember" and _plain(str(call["args"].get("quote"))) not in asked:
            call = {**call, "args": {**call["args"], "quote": "[their earlier words]"}}
        calls.append(call)
    if calls == reply.tool_calls:
        return reply
    # Providers' blocks hold the arguments too. Their clients make them anew from `tool_calls`.
    return reply.model_copy(update={"tool_calls": calls, "content": text_of(reply)})


def _plain(text: str) -> str:
    return " ".join(text.split()).casefold()
