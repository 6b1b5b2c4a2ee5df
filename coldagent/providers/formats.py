"""Which reply formats a provider can enforce, and the instruction that stands in for the rest."""

import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, convert_to_messages
from langchain_core.runnables import RunnableBinding, RunnableConfig

from coldagent.messages import with_preface

_OPENAIS_OWN = re.compile(r"(ft:|openai/)?(gpt-\d|o\d|chatgpt|codex)")
_GEMINI_3_ON = re.compile(r"gemini-([3-9]|\d\d)")


def instruction(schema: Mapping[str, Any] | None) -> str:
    matching = f", matching this JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
    return f"Reply with JSON alone{matching if schema else '.'}\n\n"


def schema_in(response_format: Mapping[str, Any]) -> Any:
    return response_format.get("json_schema", {}).get("schema")


def combines_with_tools(family: str | None, model: Any) -> bool:
    """Elsewhere a format is refused beside tools, or its grammar leaves no way to call one."""
    if family == "openai":
        host = getattr(getattr(model.root_client, "base_url", None), "host", "api.openai.com")
        is_openai = host.endswith("api.openai.com") or hasattr(model, "azure_endpoint")
        return is_openai or bool(_OPENAIS_OWN.match(model.model_name))
    return family == "anthropic" or (family == "gemini" and bool(_GEMINI_3_ON.search(model.model)))


def can_express(family: str | None, schema: Mapping[str, Any]) -> bool:
    if family == "anthropic":
        return _is_closed(schema, schema.get("$defs", {}), {})
    return schema.get("type") == "object" if family == "openai" else family is not None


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


class Instructed(RunnableBinding[Any, Any]):
    """A model that is told its reply format in the system message."""

    instruction: str = ""

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().invoke(self._told(input), config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await super().ainvoke(self._told(input), config, **kwargs)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return super().stream(self._told(input), config, **kwargs)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        return super().astream(self._told(input), config, **kwargs)

    def _told(self, given: Any) -> list[BaseMessage]:
        messages = convert_to_messages([HumanMessage(given)] if isinstance(given, str) else given)
        if messages and isinstance(messages[0], SystemMessage):
            return [with_preface(messages[0], self.instruction), *messages[1:]]
        return [SystemMessage(self.instruction.strip()), *messages]
