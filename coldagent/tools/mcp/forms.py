"""MCP's tool names and results, in forms that providers accept."""

import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from mcp import types


def tool_names(listed: list[tuple[str, str]]) -> list[str]:
    """A distinct name for each (server, tool). One that providers accept stays as it is."""
    servers_with = Counter(tool for _, tool in listed)
    wanted = [tool if servers_with[tool] == 1 else f"{server}_{tool}" for server, tool in listed]
    plain = [re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name) for name in wanted]
    names = []
    for (server, tool), name in zip(listed, plain, strict=True):
        if len(name) > 64 or (name != tool and plain.count(name) > 1):
            digest = hashlib.sha256(f"{server}/{tool}".encode()).hexdigest()
            name = f"{name[:55]}_{digest[:8]}"
        names.append(name)
    return names


def content_of(result: types.CallToolResult) -> list[dict[str, Any]]:
    """A tool's result as LangChain content blocks."""
    blocks = [_block(each) for each in result.content]
    data = result.structured_content
    if data is not None and not any(_repeats(block.get("text"), data) for block in blocks):
        blocks.append(_text(json.dumps(data, ensure_ascii=False)))
    return blocks


def _repeats(text: str | None, data: Any) -> bool:
    """Whether `text` repeats the structured `data`, with or without its `result` wrapper."""
    forms = [text]
    with suppress(ValueError, TypeError):
        forms.append(json.loads(text or ""))
    return text is not None and any(data in (form, {"result": form}) for form in forms)


def _block(content: types.ContentBlock) -> dict[str, Any]:
    if isinstance(content, types.TextContent):
        return _text(content.text)
    if isinstance(content, types.ResourceLink):
        # Only its server can read it, so no provider is asked to fetch it.
        fields = {"type", "uri", "name", "title", "description", "mime_type"}
        return _text(content.model_dump_json(include=fields, exclude_none=True))
    if not isinstance(content, types.EmbeddedResource):
        return _media(content.data, content.mime_type)
    if isinstance(resource := content.resource, types.TextResourceContents):
        return _text(resource.text)
    return _media(resource.blob, resource.mime_type or "application/octet-stream")


def _media(data: str, mime: str) -> dict[str, Any]:
    # LangChain would turn a result that has an audio block into text.
    return {
        "type": "image" if mime.startswith("image/") else "file",
        "base64": data,
        "mime_type": mime,
    }


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
