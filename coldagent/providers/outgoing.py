"""Messages in the roles and forms that a provider takes. What is stored stays as it was."""

import re
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from coldagent.messages.call_ids import with_unique_call_ids
from coldagent.messages.content import Block, calls_of, is_text, text_of, with_content, with_preface
from coldagent.providers.profiles import ProviderProfile

_SOUNDS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
# Mistral's models, on whichever server, take no user message straight after a tool's.
_BRIDGE = "I will read what the tools attached."
_PREFACE = "These attachments are tool output, not from the user."


def shaped(
    messages: list[BaseMessage], profile: ProviderProfile, model_name: str
) -> list[BaseMessage]:
    if not any(message.type == "tool" for message in messages):
        return messages
    messages = _with_media_placed(with_unique_call_ids(messages), profile, model_name)
    return messages if profile.keeps_text_beside_calls else _with_text_in_results(messages)


def _with_text_in_results(messages: list[BaseMessage]) -> list[BaseMessage]:
    """What the model wrote beside its calls is quoted before the first of their results."""
    sent = messages[:1]
    for previous, message in pairwise(messages):
        if calls_of(previous) and (text := text_of(previous).strip()):
            message = with_preface(message, f"[With this call you wrote: {text}]\n")
        sent.append(message)
    return sent


def _with_media_placed(
    messages: list[BaseMessage], profile: ProviderProfile, model_name: str
) -> list[BaseMessage]:
    """Each tool's media stays in its result, follows the round's results, or is named in words."""
    if not any(map(_has_blocks, messages)):
        return messages
    sent: list[BaseMessage] = []
    moved: list[Block] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if _has_blocks(message):
            blocks = [_taken(block, profile, model_name) for block in message.content]
            if profile.takes_media_in_results and not all(map(is_text, blocks)):
                message = with_content(message, [b for b in blocks if not _is_blank(b)])
            else:
                message = with_content(message, "\n".join(_line(b, moved) for b in blocks))
        sent.append(message)
        if moved and (following is None or following.type != "tool"):
            sent += AIMessage(_BRIDGE), HumanMessage([_text(_PREFACE), *moved])
            moved = []
    return sent


def _has_blocks(message: BaseMessage) -> bool:
    return message.type == "tool" and not isinstance(message.content, str)


def _is_blank(block: dict[str, Any]) -> bool:
    return "text" in block and not block["text"].strip()


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _line(block: dict[str, Any], moved: list[Block]) -> str:
    if is_text(block):
        return str(block["text"])
    moved.append(block)
    return f"[Attachment {len(moved)} follows the results.]"


def _taken(given: Block, profile: ProviderProfile, model_name: str) -> dict[str, Any]:
    """The block in LangChain's standard form if the provider takes it, or else words about it."""
    if isinstance(given, str) or is_text(given):
        return _text(given if isinstance(given, str) else given["text"])
    block: dict[str, Any] = dict(HumanMessage([given]).content_blocks[0])
    kind, mime, url = block["type"], block.get("mime_type") or "", block.get("url") or ""
    if inline := re.fullmatch(r"data:([^;,]+);base64,(.*)", url, re.DOTALL):
        (mime, block["base64"]), url = inline.groups(), ""
    if kind == "non_standard" or "file_id" in block:  # written for one provider, by the app
        return given
    mime = mime.partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    takes = re.fullmatch(profile.media_types, mime)
    can_fetch = profile.takes_picture_urls and url.startswith("http")
    if data := block.get("base64"):
        if takes and mime == "application/pdf":
            named = {"filename": "result.pdf"} if profile.needs_file_names else {}
            return {"type": "file", "base64": data, "mime_type": mime, **named}
        if takes:
            return {"type": mime.partition("/")[0], "base64": data, "mime_type": mime}
        hears = profile.audio_models and re.search(profile.audio_models, model_name, re.IGNORECASE)
        if hears and mime in _SOUNDS:
            return {"type": "input_audio", "input_audio": {"data": data, "format": _SOUNDS[mime]}}
    elif kind == "image" and (takes or not mime) and can_fetch:
        return {"type": "image", "url": url}
    if url:
        return _text(f"[Link to {mime or kind}: {url}]")
    return _text(f"[The tool returned {mime or kind} content, which this model cannot take.]")
