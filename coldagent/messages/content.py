"""Reading and rewriting LangChain messages."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage

M = TypeVar("M", bound=BaseMessage)
Block = str | dict[str, Any]

MAX_RESULT_CHARACTERS = 200_000
CUT_MARK = "\n[truncated to fit]"
_REASONING_BLOCKS = {"reasoning", "redacted_thinking", "thinking"}
_REASONING_KEYS = {"extra_content", "reasoning", "reasoning_content", "reasoning_details"}
# Reasoning that DeepSeek wants back in later turns. No other client sends a key of this name.
KEPT_REASONING = "kept_reasoning"
_DERIVED_KEYS = {"function_call", "parsed", "tool_calls"}
_REPLAY_METADATA = ("model_provider", "output_version")
FINISH_KEYS = "finish_reason", "stop_reason", "done_reason", "status", "normalized_finish_reason"
_OUT_OF_TOKENS = {
    "incomplete",
    "length",
    "max_tokens",
    "model_context_window_exceeded",
    "model_length",
}
_WITHHELD_REASONS = {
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


def as_json(value: object) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False, default=str))


def sendable(message: M) -> M:
    """The message with well-formed text in its content and tool calls."""
    calls = vars(message).get("tool_calls")
    if not calls and isinstance(message.content, str) and message.content.isascii():
        return message
    fields = {"content": message.content}
    if calls:
        fields["tool_calls"] = calls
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
    return next((str(metadata[key]) for key in FINISH_KEYS if metadata.get(key)), None)


def ran_out_of_tokens(reply: AIMessage) -> bool:
    return (finish_reason(reply) or "").lower() in _OUT_OF_TOKENS


def withheld_reason(reply: AIMessage) -> str | None:
    """The provider's reason, if the model declined or a filter withheld the reply."""
    metadata = reply.response_metadata
    if blocked := (metadata.get("prompt_feedback") or {}).get("block_reason"):
        return str(blocked)
    reasons = finish_reason(reply), metadata.get("normalized_finish_reason")
    named = next((reason for reason in reasons if str(reason).lower() in _WITHHELD_REASONS), None)
    return named or ("refusal" if reply.additional_kwargs.get("refusal") else None)


def reasoning_of(message: BaseMessage) -> str:
    blocks = message.content if isinstance(message.content, list) else []
    texts = [message.additional_kwargs.get("reasoning_content")]
    for block in blocks:
        if not isinstance(block, dict) or block.get("type") not in _REASONING_BLOCKS:
            continue
        parts = block.get("summary") or block.get("thinking") or block.get("reasoning")
        texts += [part.get("text") for part in parts] if isinstance(parts, list) else [parts]
    return "".join(text for text in texts if isinstance(text, str))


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
    mark = {"type": "text", "text": "\n[A picture or file was left out here.]\n"}
    return with_content(message, [mark if _is_media(block) else block for block in blocks])


def _is_media(block: Block) -> bool:
    return isinstance(block, dict) and block.get("type") in MEDIA_BLOCKS


def without_reasoning(message: M) -> M:
    """The message without any reasoning, as it is sent once its turn is over."""
    if not _REASONING_KEYS.isdisjoint(extras := message.additional_kwargs):
        kept = {key: extras[key] for key in extras if key not in _REASONING_KEYS}
        message = message.model_copy(update={"additional_kwargs": kept})
    return without_signed_reasoning(message)


def without_kept_reasoning(message: M) -> M:
    """The message without the reasoning that DeepSeek would be sent back."""
    if KEPT_REASONING not in (extras := message.additional_kwargs):
        return message
    rest = {key: extras[key] for key in extras if key not in (KEPT_REASONING, "reasoning_content")}
    return message.model_copy(update={"additional_kwargs": rest})


def without_signed_reasoning(message: M) -> M:
    """Drop the blocks that providers accept only after the exact prompt that produced them."""
    if message.type != "ai" or isinstance(message.content, str):
        return message
    kept = [
        b for b in message.content if isinstance(b, str) or b.get("type") not in _REASONING_BLOCKS
    ]
    if len(kept) == len(message.content):
        return message
    return with_content(message, [_unlinked(block) for block in kept] or "")


def _unlinked(block: Block) -> Block:
    # OpenAI's Responses API refuses an item's id unless its reasoning item comes with it.
    if isinstance(block, str):
        return block
    if block.get("type") in ("text", "function_call"):
        return {key: value for key, value in block.items() if key != "id"}
    if "item_id" in (extras := block.get("extras", {})):
        return {**block, "extras": {key: extras[key] for key in extras if key != "item_id"}}
    return block


def for_storage(message: BaseMessage, is_finished: bool = True) -> BaseMessage:
    """A turn's message, with only what a provider needs to be sent it again."""
    if not isinstance(message, AIMessage):
        return message
    message = without_reasoning(message) if is_finished else without_signed_reasoning(message)
    extras, metadata = message.additional_kwargs, message.response_metadata
    update: dict[str, Any] = {
        "additional_kwargs": {k: extras[k] for k in extras if extras[k] and k not in _DERIVED_KEYS},
        "response_metadata": {k: metadata[k] for k in _REPLAY_METADATA if k in metadata},
        "usage_metadata": None,
        "id": None,
    }
    return message.model_copy(update=update)
