"""Reading and rewriting LangChain messages."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage

M = TypeVar("M", bound=BaseMessage)
Block = str | dict[str, Any]

MAX_RESULT_CHARACTERS = 200_000
CUT_MARK = "\n[truncated to fit]"
_REASONING_BLOCKS = {"reasoning", "redacted_thinking", "thinking"}
_REASONING_KEYS = {"reasoning", "reasoning_content"}
_DERIVED_KEYS = {"function_call", "parsed", "tool_calls"}
_REPLAY_METADATA = ("model_provider", "output_version")
_REFUSALS = {
    *("content_filter", "refusal"),
    *("blocklist", "prohibited_content", "recitation", "safety", "spii"),  # Gemini
}
MEDIA_BLOCKS = {
    *("audio", "document", "file", "image", "image_url", "media", "video"),
    *("input_audio", "input_file", "input_image"),
}


def well_formed(text: str) -> str:
    """Replace lone surrogates, which no provider's client can encode, by U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repaired(value: Any) -> Any:
    """A copy in which every text is well formed."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {repaired(key): repaired(item) for key, item in value.items()}
    return [repaired(item) for item in value] if isinstance(value, list | tuple) else value


def sendable(message: M) -> M:
    calls = vars(message).get("tool_calls")
    if not calls and isinstance(message.content, str) and message.content.isascii():
        return message
    fields = {"content": message.content, **({"tool_calls": calls} if calls else {})}
    return message.model_copy(update=repaired(fields))


def text_of(message: BaseMessage) -> str:
    return message.content if isinstance(message.content, str) else str(message.text)


def is_text(block: Block) -> bool:
    return isinstance(block, str) or block.get("type") == "text"


def blocks_of(message: BaseMessage) -> list[Block]:
    content = message.content
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def calls_of(message: BaseMessage) -> list[Any]:
    """The tool calls that a message makes, parsable or not."""
    if not isinstance(message, AIMessage):
        return []
    return [*message.tool_calls, *message.invalid_tool_calls]


def finish_reason(reply: AIMessage) -> str | None:
    metadata = reply.response_metadata
    keys = "finish_reason", "stop_reason", "done_reason", "status"
    return next((str(metadata[key]) for key in keys if metadata.get(key)), None)


def ran_out_of_tokens(reply: AIMessage) -> bool:
    return (finish_reason(reply) or "").lower() in ("length", "max_tokens", "incomplete")


def was_refused(reply: AIMessage) -> bool:
    """Whether the model declined, or the provider's filter stopped it."""
    return (finish_reason(reply) or "").lower() in _REFUSALS


def with_call_ids(reply: AIMessage) -> AIMessage:
    """Some compatible servers give a tool call no id, and its result must name one."""
    for call in calls_of(reply):
        call["id"] = call["id"] or f"call_{os.urandom(8).hex()}"
    return reply


def with_content(message: M, content: str | Sequence[Block]) -> M:
    return message.model_copy(update={"content": content})


def with_text(message: M, text: str) -> M:
    """The message with all its text replaced, and its other blocks kept."""
    if not (others := [block for block in blocks_of(message) if not is_text(block)]):
        return with_content(message, text)
    return with_content(message, [{"type": "text", "text": text}, *others] if text else others)


def with_preface(message: M, preface: str) -> M:
    if not preface:
        return message
    if isinstance(message.content, str):
        return with_content(message, preface + message.content)
    return with_content(message, [{"type": "text", "text": preface}, *message.content])


def capped(message: M) -> M:
    """A tool's result, no longer than is ever sent."""
    if message.type == "tool" and len(text := text_of(message)) > MAX_RESULT_CHARACTERS:
        return with_text(message, text[:MAX_RESULT_CHARACTERS] + CUT_MARK)
    return message


def without_media(message: M) -> M:
    if not any(map(_is_media, blocks := blocks_of(message))):
        return message
    mark = {"type": "text", "text": f"{CUT_MARK} A picture or file was here.\n"}
    return with_content(message, [mark if _is_media(block) else block for block in blocks])


def _is_media(block: Block) -> bool:
    return isinstance(block, dict) and block.get("type") in MEDIA_BLOCKS


def without_reasoning(message: M) -> M:
    """Drop reasoning, which providers accept only after the exact prompt that produced it."""
    if not isinstance(message, AIMessage):
        return message
    update: dict[str, Any] = {}
    if not _REASONING_KEYS.isdisjoint(extras := message.additional_kwargs):
        update["additional_kwargs"] = {k: extras[k] for k in extras if k not in _REASONING_KEYS}
    if isinstance(message.content, list):
        kept = [
            block
            for block in message.content
            if isinstance(block, str) or block.get("type") not in _REASONING_BLOCKS
        ]
        if len(kept) < len(message.content):
            update["content"] = [_unlinked(block) for block in kept] or ""
    return message.model_copy(update=update) if update else message


def _unlinked(block: Block) -> Block:
    # OpenAI's Responses API refuses an item's id unless its reasoning item comes with it.
    if isinstance(block, str):
        return block
    if block.get("type") in ("text", "function_call"):
        return {key: value for key, value in block.items() if key != "id"}
    if "item_id" in (extras := block.get("extras", {})):
        return {**block, "extras": {key: extras[key] for key in extras if key != "item_id"}}
    return block


def for_storage(message: BaseMessage) -> BaseMessage:
    """A finished turn's message, with only what a provider needs to be sent it again."""
    if not isinstance(message, AIMessage):
        return message
    message = without_reasoning(message)
    extras, metadata = message.additional_kwargs, message.response_metadata
    update: dict[str, Any] = {
        "additional_kwargs": {k: extras[k] for k in extras if extras[k] and k not in _DERIVED_KEYS},
        "response_metadata": {k: metadata[k] for k in _REPLAY_METADATA if k in metadata},
        "usage_metadata": None,
        "id": None,
    }
    return message.model_copy(update=update)
