"""Reading messages as other programs write them, into the four classes that providers take."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
    messages_from_dict,
)
from pydantic import BaseModel

from coldagent.errors import RequestError
from coldagent.messages import Block, blocks_of, calls_of, is_text, with_preface

_ROLES = {"user", "human", "assistant", "ai", "system", "developer", "tool", "function"}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_REMOVE_ALL = "__remove_all__"  # LangGraph's id for every earlier message


def read_transcript(items: Iterable[Any]) -> list[BaseMessage]:
    messages: list[BaseMessage] = []
    for index, item in enumerate(items):
        try:
            for message in _read(item):
                _append(messages, message, index)
        except RequestError:
            raise
        except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError):
            raise RequestError(
                f"Item {index} of the list is not a LangChain message, an OpenAI message or a "
                "message from an export."
            ) from None
    return messages


def _append(messages: list[BaseMessage], message: BaseMessage, index: int) -> None:
    if isinstance(message, RemoveMessage):
        kept = [each for each in messages if message.id not in (each.id, _REMOVE_ALL)]
        if len(kept) == len(messages) and message.id != _REMOVE_ALL:
            raise RequestError(
                f"Item {index} is a RemoveMessage for no earlier message of the list. "
                "To remove what is stored, use memory.undo or memory.clear."
            )
        messages[:] = kept
        return
    for block in blocks_of(message):
        if isinstance(block, dict) and not isinstance(
            block.get("text" if is_text(block) else "type"), str
        ):
            raise RequestError("A content block needs a type, and a text block its text.")
    last = messages[-1] if messages else None
    if isinstance(message, FunctionMessage):
        calls = calls_of(last) if last else []
        id_ = next((call["id"] for call in calls if call["name"] == message.name), _new_id())
        message = ToolMessage(message.content, name=message.name, tool_call_id=id_, id=message.id)
    if isinstance(last, AIMessage) and calls_of(last) and calls_of(message) and not message.content:
        # The Responses API lists calls that were made together as separate items.
        fields = "tool_calls", "invalid_tool_calls"
        update = {name: getattr(last, name) + getattr(message, name) for name in fields}
        messages[-1] = last.model_copy(update=update)
    else:
        messages.append(message)


def _read(item: Any) -> Iterator[BaseMessage]:
    if isinstance(item, BaseModel) and not isinstance(item, BaseMessage):
        item = item.model_dump(exclude_none=True)  # an SDK's object
    if not isinstance(item, Mapping) or "lc" in item:
        yield from _plain(convert_to_messages([cast("Any", item)])[0])
    elif "data" in item:
        yield from _plain(messages_from_dict([dict(item)])[0])
    elif "type" in item and "additional_kwargs" in item:  # LangChain's model_dump
        yield from _plain(messages_from_dict([{"type": item["type"], "data": dict(item)}])[0])
    else:
        yield from _from_wire({key: value for key, value in item.items() if value is not None})


def _plain(message: BaseMessage) -> Iterator[BaseMessage]:
    message = message_chunk_to_message(message)
    extras = message.additional_kwargs
    if isinstance(message, ChatMessage):
        if (role := message.role.lower().replace("model", "ai")) in _ROLES:
            named = {"name": message.name, "id": message.id, "content": message.content}
            yield from _read({**named, **extras, "role": role})
        else:  # another speaker, for whom no provider has a role
            yield with_preface(HumanMessage(message.content, id=message.id), f"{message.role}: ")
    elif isinstance(message, AIMessage) and extras.get("function_call") and not calls_of(message):
        said = {"role": "ai", "content": message.content, "id": message.id}
        yield from _from_wire({**said, "function_call": extras["function_call"]})
    else:
        yield message


def _from_wire(item: dict[str, Any]) -> Iterator[BaseMessage]:
    """From a message of OpenAI's two APIs, or of Anthropic's."""
    role = item.get("role") or item["type"]
    if role == "reasoning":  # never part of a history
        return
    if role == "function_call":
        role, item = "ai", {"tool_calls": [{**item, "id": item["call_id"]}]}
    elif role == "function_call_output":
        role, item = "tool", {"content": item["output"], "tool_call_id": item["call_id"]}
    content = item.get("content") or item.get("refusal") or item.get("audio", {}).get("transcript")
    calls = [*item.get("tool_calls", ()), *filter(None, [item.get("function_call")])]
    if isinstance(content, list):
        blocks, content = content, []
        for block in blocks:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result":
                result = {"role": "tool", "tool_call_id": block["tool_use_id"]}
                yield from _from_wire({**result, "content": block.get("content")})
            elif kind == "tool_use":
                calls.append({**block, "args": block["input"]})
            else:
                content.append(_standard(block))
        if blocks and not content and not calls:
            return
    fields: dict[str, Any] = {
        key: item[key] for key in ("name", "id", "tool_call_id", "artifact") if key in item
    }
    if role == "tool" and item.get("status") == "error":
        fields["status"] = "error"
    if calls:
        if role not in ("assistant", "ai"):
            raise ValueError("only the assistant calls tools")
        read = {call["id"]: call for call in map(_call, calls)}.values()
        fields["tool_calls"] = [call for call in read if isinstance(call["args"], dict)]
        fields["invalid_tool_calls"] = [call for call in read if isinstance(call["args"], str)]
    elif content is None and "content" not in item and role in ("user", "human"):
        raise ValueError("no content")
    yield from convert_to_messages([{"role": role, "content": content or "", **fields}])


def _standard(block: Block) -> Block:
    if isinstance(block, dict) and block.get("type") in _TEXT_KEYS:
        return {"type": "text", "text": block[_TEXT_KEYS[block["type"]]]}
    if isinstance(block, dict) and block.get("type") == "input_image" and block.get("image_url"):
        return {"type": "image_url", "image_url": {"url": block["image_url"]}}
    return block


def _call(given: Any) -> dict[str, Any]:
    """A call whose `args` are a dict, or the text that was written in place of one."""
    call = given.model_dump() if isinstance(given, BaseModel) else given
    named = call.get("function") or call.get("custom") or call
    arguments = named.get("args", named.get("arguments")) or {}
    if call.get("custom"):
        arguments = {"input": named["input"]}
    try:
        value = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        value = None
    arguments = value if isinstance(value, dict) else str(arguments)
    return {"name": named["name"], "args": arguments, "id": call.get("id") or _new_id()}


def _new_id() -> str:
    return f"call_{os.urandom(8).hex()}"
