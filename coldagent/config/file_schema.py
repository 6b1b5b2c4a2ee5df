"""The JSON Schema of agent files, for editors. It describes the snake_case spelling."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from coldagent.config.agent_file import AgentFileKeys
from coldagent.config.sections import MCPKeys, ToolKeys

_TEXT = {"type": "string"}
_VARIABLE = {"type": "string", "pattern": r"\$\{\w+"}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*choices: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": list(choices)}


def _list_of(*choices: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": _any_of(*choices)}


# Keys that take any object in Python, as they can be written in a file.
_IN_FILES = {
    "chat_model": _any_of(_TEXT, _ref("ModelKeys")),
    "fallbacks": _list_of(_TEXT, _ref("ModelKeys")),
    "schema_": _any_of(_TEXT, {"type": "object"}, {"type": "array"}),
    "callbacks": _list_of(_TEXT),
    "chat_memory": _any_of({"type": "boolean"}, _ref("MemoryKeys")),
    "summarize": _any_of({"type": "boolean"}, _ref("SummaryKeys")),
    "recall": _any_of({"type": "boolean"}, _ref("RecallKeys")),
    "tools": _list_of(_TEXT, _ref("ToolKeys")),
    "methods": _list_of(_TEXT, _ref("MethodKeys")),
    "mcp_client": _list_of(_TEXT, _ref("MCPKeys")),
    "redact": _any_of({"type": "boolean"}, _list_of(_TEXT)),
    "ttl": _any_of({"type": "number", "exclusiveMinimum": 0}, {"const": "never"}),
    "keep_messages": _any_of({"type": "integer", "minimum": 2}, {"const": "all"}),
    "response_format": _any_of({"enum": ["text", "json"]}, {"type": "object"}),
    "streaming_handler": _any_of(_TEXT, {"type": "object"}),
    **dict.fromkeys(("input_guardrails", "output_guardrails"), _list_of(_TEXT)),
    **dict.fromkeys(("encryption_key", "needs_approval", "stop"), _any_of(_TEXT, _list_of(_TEXT))),
    **dict.fromkeys(("agent", "approve_tool", "cfc", "config_file", "embeddings"), _TEXT),
    **dict.fromkeys(("persistent_store", "retriever", "token_counter"), _TEXT),
}


def agent_file_schema() -> dict[str, Any]:
    _, generated = models_json_schema(
        [(m, "validation") for m in (AgentFileKeys, ToolKeys, MCPKeys)]
    )
    sections = generated["$defs"]
    for section in sections.values():
        for key, described in section["properties"].items():
            section["properties"][key] = _any_of(_IN_FILES.get(key, described), _VARIABLE)
    sections["ToolKeys"]["properties"]["class"] = _TEXT
    top = sections.pop("AgentFileKeys")
    top["properties"]["$schema"] = _TEXT
    top["properties"]["schema"] = top["properties"].pop("schema_")
    top["properties"]["extends"] = _any_of(_TEXT, _list_of(_TEXT))
    top["patternProperties"] = {"^x-": {}}
    header = {"$schema": GenerateJsonSchema.schema_dialect, "title": "coldagent agent file"}
    return {**top, **header, "$defs": sections}
