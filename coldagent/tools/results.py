"""What the model is told about a tool call."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from pydantic import ValidationError

from coldagent.config.keys import describe
from coldagent.errors import ToolError
from coldagent.messages import CUT_MARK, MEDIA_BLOCKS, sendable, text_of, with_text
from coldagent.request import MAX_REQUEST_CHARACTERS

_TEXT_BLOCK_KEYS = {"type", "text", "id", "annotations", "extras"}
_URL_BLOCK_KEYS = {"type", "url", "mime_type", "id", "extras"}
_MEDIA_SOURCES = {"base64", "file_id", "image_url", "source", "source_type"}
logger = logging.getLogger("coldagent")


def failure(asked: Mapping[str, Any], text: str) -> ToolMessage:
    ids = {"tool_call_id": asked["id"], "name": asked["name"]}
    return presentable(ToolMessage(f"Error: {text}", status="error", **ids))


def explain(tool: BaseTool, error: Exception) -> str:
    if isinstance(error, ToolError | ToolException):
        return str(error)
    if isinstance(error, ValidationError) and error.title in _schema_names(tool):
        return f"Invalid arguments. {describe(error)}"
    # Any other message may hold a password, a query or someone else's data.
    logger.warning("Tool %s raised %s.", tool.name, type(error).__name__)
    return f"The tool failed with {type(error).__name__}."


def _schema_names(tool: BaseTool) -> tuple[str, str | None]:
    return tool.name, getattr(tool.args_schema, "__name__", None)


def presentable(result: ToolMessage) -> ToolMessage:
    """The result as every provider and store can take it. The artifact is the app's alone."""
    content = result.content
    if isinstance(content, list):
        if not content or not all(map(_is_block, content)):
            # LangChain takes a list of names, or of rows with a "type", for content blocks.
            content = json.dumps(content, ensure_ascii=False, default=str)
        elif all(isinstance(block, dict) and block["type"] == "text" for block in content):
            content = "\n".join(block["text"] for block in content if isinstance(block, dict))
    result = result.model_copy(update={"artifact": None, "content": content or "(no output)"})
    if len(text := text_of(result)) > MAX_REQUEST_CHARACTERS:
        result = with_text(result, text[:MAX_REQUEST_CHARACTERS] + CUT_MARK)
    return sendable(result)


def _is_block(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") == "text":
        return isinstance(item.get("text"), str) and item.keys() <= _TEXT_BLOCK_KEYS
    by_url = "url" in item and item.keys() <= _URL_BLOCK_KEYS
    return item.get("type") in MEDIA_BLOCKS and (by_url or not _MEDIA_SOURCES.isdisjoint(item))
