"""The profile of Anthropic."""

import os
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from coldagent.providers.http.wiring import is_stock, sdk_client
from coldagent.providers.profiles.base import (
    PICTURES,
    STANDARD,
    Arguments,
    Fields,
    ProviderProfile,
    marked,
    same,
)

_CHUNK_TIMEOUT_VARIABLE = "LANGCHAIN_ANTHROPIC_STREAM_CHUNK_TIMEOUT_S"


class Anthropic(ProviderProfile):
    """This profile is for Anthropic's Messages API."""

    name = extra = "anthropic"
    module = "langchain_anthropic"
    class_name = base_class = "ChatAnthropic"
    arguments = STANDARD | same("top_k")
    key_variables = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"
    token_options: Mapping[str, str] = {"ANTHROPIC_AUTH_TOKEN": "auth_token"}
    server_variables = "ANTHROPIC_API_URL", "ANTHROPIC_BASE_URL"
    takes_formats = True
    media_types = f"{PICTURES}|application/pdf"
    takes_media_in_results = True

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        """`timeout` already ends a silent stream. LangChain's timer would add a task per chunk."""
        return {} if os.getenv(_CHUNK_TIMEOUT_VARIABLE) else {"stream_chunk_timeout": None}

    def rewired(self, model: Any, connect: float | None) -> Any:
        copy = model.model_copy()
        for name, sdk in ("http_client", "client"), ("http_async_client", "async_client"):
            cached = vars(model).get(f"_{sdk}")  # once the model has been called
            is_given = getattr(model, name) or getattr(model, sdk)
            if not is_given and (not cached or is_stock(cached)):
                server, proxy = model.anthropic_api_url, model.anthropic_proxy or None
                setattr(copy, name, sdk_client("anthropic", name, server, connect, proxy=proxy))
                copy.anthropic_proxy = None  # the class refuses it beside a client
                vars(copy).pop(f"_{sdk}", None)
        return copy

    def can_express(self, schema: Fields) -> bool:
        return _is_closed(schema, schema.get("$defs", {}), {})

    def combines_format_with_tools(self, model: Any) -> bool:
        return True

    def set_default_format(self, model: Any, schema: Fields | None, arguments: Arguments) -> bool:
        """Anthropic can enforce JSON only with a schema."""
        return bool(schema) and super().set_default_format(model, schema, arguments)

    def needs_cache_marks(self, model: Any) -> bool:
        return True

    def with_cache_marks(
        self, messages: list[BaseMessage], stable: int
    ) -> tuple[list[BaseMessage], Arguments]:
        mark = {"cache_control": {"type": "ephemeral"}}
        if stable == len(messages):
            return messages, mark
        return marked(messages, [stable - 1], mark), {}


def _is_closed(part: Any, definitions: Mapping[str, Any], known: dict[str, bool]) -> bool:
    """Anthropic has no form for free keys, untyped values, tuples or recursion."""
    if not isinstance(part, Mapping):
        return False
    if "$ref" in part:
        if (name := part["$ref"].rpartition("/")[2]) not in known:
            known[name] = False  # what a reference back to it finds
            known[name] = _is_closed(definitions.get(name), definitions, known)
        return known[name]
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in part.get(key, ())]
    kinds = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
    if "object" in kinds:
        if part.get("additionalProperties") or not part.get("properties"):
            return False
        inner += part["properties"].values()
    if "array" in kinds:
        inner.append(part.get("items"))
    is_typed = inner or part.keys() & {"type", "enum", "const"}
    return bool(is_typed) and all(_is_closed(each, definitions, known) for each in inner)
