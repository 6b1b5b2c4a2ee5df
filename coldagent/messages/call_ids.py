"""Tool call ids that are unique in a prompt, as providers require."""

import hashlib
from collections import Counter
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from coldagent.messages.content import Block, calls_of

CALL_BLOCKS = {"function_call", "invalid_tool_call", "tool_call", "tool_call_chunk", "tool_use"}


def with_unique_call_ids(messages: list[BaseMessage]) -> list[BaseMessage]:
    """An id depends only on the messages before it, so a prompt that grows keeps its start."""
    sent = list(messages)
    uses: Counter[str] = Counter()
    waiting: dict[str, list[str]] = {}  # from each stored id to those that its results are to have
    for at, message in enumerate(messages):
        if message.type == "ai" and (calls := calls_of(message)):
            waiting = {}
            for call in calls:
                waiting.setdefault(call["id"], []).append(_unused(call["id"], uses))
            if any(ids != [stored] for stored, ids in waiting.items()):
                sent[at] = _renamed(message, waiting)
        elif waiting and isinstance(message, ToolMessage):
            ids = waiting.get(message.tool_call_id)
            if ids and (id_ := ids.pop(0)) != message.tool_call_id:
                sent[at] = message.model_copy(update={"tool_call_id": id_})
    return sent


def copy_keyed(extras: dict[str, Any], old: str, new: str) -> None:
    """Give the new id what a message's `additional_kwargs` has for the old, such as a signature."""
    for key, by_id in extras.items():
        if isinstance(by_id, dict) and old in by_id:
            extras[key] = {**by_id, new: by_id[old]}


def _unused(stored: str, uses: Counter[str]) -> str:
    id_ = stored
    while id_ in uses:
        uses[stored] += 1
        # Mistral takes nine letters or digits, and nothing else.
        id_ = hashlib.sha256(f"{stored!r} {uses[stored]}".encode()).hexdigest()[:9]
    uses[id_] = 1
    return id_


def _renamed(message: Any, new_ids: dict[str, list[str]]) -> AIMessage:
    extras = {key: value for key, value in message.additional_kwargs.items() if key != "tool_calls"}
    for stored, ids in new_ids.items():
        for id_ in ids:
            copy_keyed(extras, stored, id_)
    for_calls = {stored: iter(ids) for stored, ids in new_ids.items()}
    for_blocks = {stored: iter(ids) for stored, ids in new_ids.items()}

    def renamed_block(block: Block) -> Block:
        if isinstance(block, str) or block.get("type") not in CALL_BLOCKS:
            return block
        key = "call_id" if "call_id" in block else "id"
        if block.get(key) not in for_blocks:
            return block
        return {**block, key: next(for_blocks[block[key]], block[key])}

    update: dict[str, Any] = {"additional_kwargs": extras}
    for field in "tool_calls", "invalid_tool_calls":
        update[field] = [{**c, "id": next(for_calls[c["id"]])} for c in getattr(message, field)]
    if isinstance(message.content, list):
        update["content"] = list(map(renamed_block, message.content))
    return message.model_copy(update=update)  # type: ignore[no-any-return]
