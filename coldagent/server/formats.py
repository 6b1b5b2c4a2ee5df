"""A request's `response_format`, as a schema that an agent takes."""

import json
from functools import lru_cache
from hashlib import sha256
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from pydantic import RootModel, model_validator
from referencing import Registry

from coldagent.server.failures import ApiError


def schema_of(response_format: object) -> type | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _model_for('{"type": "object"}')
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return _model_for(json.dumps(schema))
    raise ApiError(
        "response_format must be text, json_object, or json_schema with a schema.",
        param="response_format",
    )


@lru_cache(maxsize=128)
def _model_for(text: str) -> type:
    schema: dict[str, Any] = json.loads(text)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError:
        raise ApiError(
            "response_format has no valid JSON Schema.", param="response_format"
        ) from None
    # Without a registry of its own, the validator would download any URL in a $ref.
    validator = Draft202012Validator(schema, registry=Registry())

    class Reply(RootModel[Any]):
        """A reply is any JSON that matches the client's schema."""

        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return schema

        @model_validator(mode="after")
        def matches(self) -> "Reply":
            if problem := next(validator.iter_errors(self.root), None):
                raise ValueError(f"{problem.json_path}: {problem.message}")
            return self

    # A turn that waits for approval finds its schema again by this name.
    Reply.__qualname__ = f"response_format_{sha256(text.encode()).hexdigest()[:16]}"
    return Reply
