"""Waiting calls as text, so that the user of any chat front end can see and answer them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from coldagent.response import PendingCall

Message = dict[str, Any]

_HEADING = "Waiting for approval. Reply /approve, or /decline and a reason."
_CALL_ID = re.compile(r"^ {4}(\S+): ", re.MULTILINE)
_COMMAND = re.compile(r"/approve|/decline(?:\s+(.*))?", re.DOTALL)


def text_in(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def notice(calls: Sequence[PendingCall]) -> str:
    """The calls are indented as code, so that a front end shows their arguments as they are."""
    lines = [f"    {c.id}: {c.name} {json.dumps(c.arguments, ensure_ascii=False)}" for c in calls]
    return "\n".join([_HEADING, "", *lines])


def without_notices(messages: list[Message]) -> tuple[list[Message], dict[str, bool | str]]:
    """The transcript as the agent has it, and the answers that its last message gives."""
    kept, ids, answers = list[Message](), list[str](), dict[str, bool | str]()
    for message in messages:
        text, answers = text_in(message), {}
        if message["role"] == "assistant" and _HEADING in text:
            ids = _CALL_ID.findall(text.rpartition(_HEADING)[2])
            continue
        if ids and message["role"] == "user" and (command := _COMMAND.fullmatch(text.strip())):
            answers = dict.fromkeys(ids, command[0] == "/approve" or command[1] or False)
        else:
            kept.append(message)
        ids = []
    return kept, answers
