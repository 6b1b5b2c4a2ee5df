"""What the model is told about a tool call."""

import json
import logging
from collections.abc import Mapping
from functools import wraps
from typing import Any

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, ToolException
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from coldagent.config.keys import describe
from coldagent.errors import ToolError
from coldagent.messages.content import CUT_MARK, MEDIA_BLOCKS, sendable, text_of, with_text
from coldagent.request import MAX_REQUEST_CHARACTERS

_TEXT_BLOCK_KEYS = {"type", "text", "id", "annotations", "extras"}
_URL_BLOCK_KEYS = {"type", "url", "mime_type", "id", "extras"}
_MEDIA_SOURCES = {"base64", "file", "file_id", "image_url", "input_audio", "source", "source_type"}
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


def returning_json(tool: BaseTool) -> BaseTool:
    """Copy a tool so that it returns JSON, where LangChain would use the result's repr."""

    def converted(result: Any) -> Any:
        if tool.response_format == "content_and_artifact" and isinstance(result, tuple) and result:
            return _content(result[0]), *result[1:]
        return _content(result)

    @wraps(tool._run)
    def run(*args: Any, **arguments: Any) -> Any:
        return converted(tool._run(*args, **arguments))

    @wraps(tool._arun)
    async def arun(*args: Any, **arguments: Any) -> Any:
        return converted(await tool._arun(*args, **arguments))

    twin = tool.model_copy()
    vars(twin).update(_run=run, _arun=arun)
    return twin


def _content(result: Any) -> Any:
    if isinstance(result, str | ToolMessage):
        return result
    if isinstance(result, ToolOutputMixin):
        raise ToolError(f"The tool ran, but returned a {type(result).__name__} for a graph.")
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_block, items)) and all(isinstance(i, str) or _is_block(i) for i in items):
        return list(map(_kept_block, items))
    try:
        data = to_jsonable_python(result, fallback=_plain)
    except ValueError:  # it holds itself, or bytes that are not text
        return str(result)
    return json.dumps(data, ensure_ascii=False)


def _kept_block(item: Any) -> Any:
    """LangChain turns a result that has an audio or video block into text, but keeps a file."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    standard = HumanMessage([item]).content_blocks[0]
    return {**standard, "type": "file"} if standard["type"] in ("audio", "video") else item


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def presentable(result: ToolMessage) -> ToolMessage:
    """Put a result in a form that every provider and store accepts, without its artifact."""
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
    if not isinstance(item.get("type"), str):
        return False
    if item["type"] == "text":
        return isinstance(item.get("text"), str) and item.keys() <= _TEXT_BLOCK_KEYS
    by_url = "url" in item and item.keys() <= _URL_BLOCK_KEYS
    return item.get("type") in MEDIA_BLOCKS and (by_url or not _MEDIA_SOURCES.isdisjoint(item))
