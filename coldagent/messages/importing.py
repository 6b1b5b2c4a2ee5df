"""Reading messages as other programs write them, into the four classes that providers take."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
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
from coldagent.messages.call_ids import with_unique_call_ids
from coldagent.messages.content import (
    Block,
    blocks_of,
    calls_of,
    is_text,
    with_content,
    with_preface,
)
from coldagent.messages.thinking import saved_answer_in

Item = dict[str, Any]

_ROLES = {"user", "human", "assistant", "ai", "system", "developer", "tool", "function"}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
# A message with no content and only these keys is empty, rather than in a form that is unknown.
_KEYS_OF_A_BLANK = {
    *("role", "type", "id", "name", "status", "tool_call_id", "artifact", "audio"),
    *("reasoning", "reasoning_content", "reasoning_details"),
}
_NOT_HISTORY = {
    *("reasoning", "reasoning_deadline", "current_time_reminder", "configuration_update"),
    *("additional_tools", "tool_search_call", "tool_search_output", "compaction_trigger"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
}
_RESULT_KEYS = "error", "output", "outputs", "results", "result"
_ENVELOPE_KEYS = {"type", "id", "call_id", "status", "caller", *_RESULT_KEYS}
_DISPLAY_PARTS = "reasoning", "step-start", "source", "data-"
_DECLINED = "The user declined this call."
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
    return _with_distinct_calls(messages)


def _with_distinct_calls(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Rename calls of one message that share an id, unless their results may be added later."""
    starts = [at for at, message in enumerate(messages) if message.type != "tool"]
    for start, end in pairwise([*starts, len(messages)]):
        if end < len(messages) or end - start > len(calls_of(messages[start])):
            messages[start:end] = with_unique_call_ids(messages[start:end])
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
    if isinstance(message, AIMessage):
        message = _without_written_reasoning(message)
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


def _without_written_reasoning(message: AIMessage) -> AIMessage:
    if isinstance(message.content, str):
        return with_content(message, saved_answer_in(message.content))
    blocks = list(message.content)
    for index, block in enumerate(blocks):
        if is_text(block):
            text = block if isinstance(block, str) else block["text"]
            if (answer := saved_answer_in(text)) != text:
                blocks[index : index + 1] = [{"type": "text", "text": answer}] if answer else []
            break
    return with_content(message, blocks)


def _read(item: Any) -> Iterator[BaseMessage]:
    if isinstance(item, BaseModel) and not isinstance(item, BaseMessage):
        item = item.model_dump(exclude_none=True)  # an SDK's object
    if not isinstance(item, Mapping) or "lc" in item:
        yield from _from_langchain(convert_to_messages([cast("Any", item)])[0])
    elif "data" in item:
        yield from _from_langchain(messages_from_dict([dict(item)])[0])
    elif "type" in item and "additional_kwargs" in item:  # LangChain's model_dump
        yield from _from_langchain(
            messages_from_dict([{"type": item["type"], "data": dict(item)}])[0]
        )
    else:
        for each in _chat_messages(dict(item)):
            yield from _from_wire(each)


def _from_langchain(message: BaseMessage) -> Iterator[BaseMessage]:
    message = message_chunk_to_message(message)
    extras = message.additional_kwargs
    if isinstance(message, ChatMessage):
        if (role := message.role.lower().replace("model", "ai")) in _ROLES:
            named = {"name": message.name, "id": message.id, "content": message.content}
            yield from _read({**named, **extras, "role": role})
        else:  # another speaker, for whom no provider has a role
            yield with_preface(HumanMessage(message.content, id=message.id), f"{message.role}: ")
    elif isinstance(message, AIMessage) and extras.get("function_call") and not calls_of(message):
        fields = {"role": "ai", "content": message.content, "id": message.id}
        yield from _from_wire({**fields, "function_call": extras["function_call"]})
    else:
        yield message


def _from_wire(item: dict[str, Any]) -> Iterator[BaseMessage]:
    """Convert a message in OpenAI's, Anthropic's or Vercel's format."""
    role = item["role"]
    content = item.get("content") or item.get("refusal") or item.get("audio", {}).get("transcript")
    calls = list(item.get("tool_calls", ()))
    if item.get("function_call"):
        calls.append(item["function_call"])
    results: list[BaseMessage] = []  # these follow the message, which may hold their calls
    if isinstance(content, list):
        blocks, content = content, []
        listed = {_call(call)["id"] for call in calls}  # LangChain has a call in both places
        for block in blocks:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result":
                result = {"role": "tool", "tool_call_id": block["tool_use_id"]}
                yield from _from_wire({**result, "content": block.get("content")})
            elif kind == "tool_use":
                if block.get("id") not in listed:
                    calls.append({**block, "args": block["input"]})
            elif kind == "tool-call":
                arguments = block.get("input", block.get("args"))
                calls.append(
                    {"id": block["toolCallId"], "name": block["toolName"], "args": arguments}
                )
            elif kind == "tool-result":
                results += _from_wire(_from_tool_result(block))
            else:
                content.append(_standard_block(block))
        if blocks and not content and not calls:
            yield from results
            return
    fields: dict[str, Any] = {
        key: item[key] for key in ("name", "id", "tool_call_id", "artifact") if key in item
    }
    if role == "tool" and item.get("status") == "error":
        fields["status"] = "error"
    if calls:
        if role not in ("assistant", "ai"):
            raise ValueError("only the assistant calls tools")
        read = [_call(call) for call in calls]
        fields["tool_calls"] = [call for call in read if isinstance(call["args"], dict)]
        fields["invalid_tool_calls"] = [call for call in read if isinstance(call["args"], str)]
    elif content is None and "content" not in item:
        has_unread = any(value for key, value in item.items() if key not in _KEYS_OF_A_BLANK)
        if has_unread or role in ("user", "human"):
            raise ValueError("no content")
    yield from convert_to_messages([{"role": role, "content": content or "", **fields}])
    yield from results


def _standard_block(block: Block) -> Block:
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


def _chat_messages(item: Item) -> Iterator[Item]:
    """Responses API items and messages made of `parts`, as Chat Completions messages."""
    item = {key: value for key, value in item.items() if value is not None}
    kind = item.get("type")
    if kind in _NOT_HISTORY:
        return
    if "role" not in item and kind is not None:
        yield from _from_typed(item)
    elif item.get("content") and not any(map(_is_tool_part, item.get("parts", ()))):
        yield item
    elif item.get("parts"):
        yield from _from_parts(item)
    elif item["role"] == "assistant" and isinstance(output := item.get("output"), str):
        yield {**item, "content": output}
    elif item["role"] == "assistant" and item.get("output"):  # Open WebUI
        for each in item["output"]:
            yield from _chat_messages(
                {"role": "assistant", **each} if each["type"] == "message" else each
            )
    else:
        yield item


def _from_typed(item: Item) -> Iterator[Item]:
    kind = item["type"].removeprefix("open_webui:")
    if kind.endswith("_call_output") or kind == "program_output":
        yield _result(item.get("call_id") or item["id"], _output(item))
    elif kind.endswith("_call") or kind in ("program", "code_interpreter"):
        id_ = item.get("call_id") or _new_id()
        rest = {key: item[key] for key in item if key not in _ENVELOPE_KEYS | {"name"}}
        name = item["name"] if kind == "function_call" else item.get("name")
        call = {"id": id_, "name": name or kind.removesuffix("_call")}
        yield {"role": "ai", "tool_calls": [{**call, "args": item.get("arguments", rest)}]}
        if "call_id" not in item and kind != "function_call":  # the provider ran it
            yield _result(id_, _output(item))
    else:
        yield {**item, "role": kind}


def _output(item: Item) -> Any:
    output = next(
        (item[key] for key in _RESULT_KEYS if key in item), item.get("status", "completed")
    )
    if item["type"] == "image_generation_call" and "result" in item:
        mime = f"image/{item.get('output_format', 'png')}"
        return [{"type": "image", "base64": item["result"], "mime_type": mime}]
    if item["type"] == "computer_call_output" and output.get("image_url"):
        return [{**output, "type": "input_image"}]
    if item["type"] in ("function_call_output", "custom_tool_call_output"):
        return item["output"]  # text or content blocks
    return _as_text(output)


def _from_parts(item: Item) -> Iterator[Item]:
    """Convert a message of Vercel's AI SDK, or one of Gemini's that holds only text."""
    role = "assistant" if item["role"] == "model" else item["role"]
    fields: Item = {key: item[key] for key in ("name", "id") if key in item}
    blocks: list[Item] = []
    parts = list(item["parts"])
    if item.get("content") and not any(part.get("type", "text") == "text" for part in parts):
        parts.append({"text": item["content"]})
    for part in parts:
        kind = part.get("type", "text")
        if kind.startswith(_DISPLAY_PARTS) or part.get("thought"):
            continue
        if kind == "text":
            blocks.append({"type": "text", "text": part["text"]})
        elif kind == "file":
            blocks.append(_file(part))
        elif _is_tool_part(part):
            step = part.get("toolInvocation", part)  # as version 4 has it
            id_, name = step["toolCallId"], step.get("toolName") or kind.removeprefix("tool-")
            call = {"id": id_, "name": name, "args": step.get("input", step.get("args"))}
            yield {"role": role, "content": blocks, "tool_calls": [call]}
            blocks = []
            if step.get("state") == "output-denied":
                yield _result(id_, _DECLINED) | {"status": "error"}
            elif step.get("state") == "output-error":
                yield _result(id_, step["errorText"]) | {"status": "error"}
            elif "output" in step or "result" in step:
                yield _result(id_, _as_text(step.get("output", step.get("result"))))
        else:
            raise ValueError("an unknown part")
    if blocks:
        yield {**fields, "role": role, "content": blocks}


def _is_tool_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type", "").startswith(("tool-", "dynamic-tool"))


def _from_tool_result(part: Item) -> Item:
    """Convert a `tool-result` of Vercel's AI SDK. Version 4 has `result` in place of `output`."""
    output = part["output"] if "output" in part else {"type": "json", "value": part["result"]}
    kind = output["type"]
    if kind == "execution-denied":
        return _result(part["toolCallId"], _DECLINED) | {"status": "error"}
    value = output["value"]
    content = [_output_block(each) for each in value] if kind == "content" else _as_text(value)
    status = "error" if kind.startswith("error-") or part.get("isError") else "success"
    return _result(part["toolCallId"], content) | {"status": status}


def _output_block(part: Item) -> Item:
    if part["type"] == "text":
        return part
    return _file({**part, "url": part.get("url") or f"data:;base64,{part['data']}"})


def _file(part: Item) -> Item:
    mime, url = part["mediaType"], part["url"]
    block = {"type": "image" if mime.startswith("image/") else "file", "mime_type": mime}
    head, _, data = url.partition(",")
    is_inline = head.startswith("data:") and head.endswith(";base64")
    block |= {"base64": data} if is_inline else {"url": url}
    return block | {"extras": {"filename": part["filename"]}} if part.get("filename") else block


def _result(call_id: str, content: Any) -> Item:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
