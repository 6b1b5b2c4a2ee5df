"""Structured replies: a Pydantic model, or ColdFusion's short form."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from coldagent.config.keys import describe, fold, suggest
from coldagent.errors import RequestError
from coldagent.providers.formats import instruction
from coldagent.request import check_size

MAX_FIELDS = 1000
_TYPES: dict[str, Any] = {"String": str, "Number": int | float, "Boolean": bool}
_OPENER = re.compile(r"[{\[]")
_LOOKS_LIKE_JSON = re.compile(r"""[\[\s]*\{\s*(["'/]|\w+\s*:)""")
_MAX_OPENERS = 200
_classes = WeakValueDictionary[str, type]()


class MismatchError(Exception):
    """This error says how a reply differs from the schema, in words meant for the model."""


@dataclass(frozen=True)
class Schema:
    """A schema describes the JSON that a reply must hold, and reads it from the reply."""

    model: type[BaseModel]
    json_schema: dict[str, Any]
    is_short_form: bool

    @property
    def response_format(self) -> dict[str, Any]:
        # Strict mode takes only a subset of JSON Schema, which an app's model may step outside.
        named = {"name": "reply", "schema": self.json_schema, "strict": self.is_short_form}
        return {"type": "json_schema", "json_schema": named}

    @property
    def instruction(self) -> str:
        return instruction(self.json_schema)

    def read(self, text: str) -> tuple[str, Any]:
        """Give the JSON text and its value. Tries the whole reply, code fences, then its prose."""
        text = text.strip()
        fenced = [part.strip() for part in text.split("```")[1::2]]
        fenced = [re.sub(r"(?i)^json[c5]?", "", part).strip() for part in fenced]
        problems: list[tuple[int, str]] = []
        for candidates in [text], fenced, _values_in(text):
            found: list[tuple[str, Any]] = []
            for candidate in candidates:
                try:
                    found.append((candidate, self._value(candidate)))
                except ValidationError as invalid:
                    is_json = invalid.errors()[0]["type"] != "json_invalid"
                    problems.append((len(candidate) if is_json else 0, describe(invalid)))
                except Exception as error:  # the app's validator met a value it did not expect
                    problem = f"A value could not be checked ({type(error).__name__})."
                    problems.append((len(candidate), problem))
            if any(value != found[0][1] for _, value in found[1:]):
                raise MismatchError("It holds several different answers. Give only one.")
            if found:
                return found[0]
        raise MismatchError(max(problems, key=lambda problem: problem[0])[1])

    def _value(self, text: str) -> Any:
        value = self.model.model_validate_json(text)
        return value.model_dump(by_alias=True) if self.is_short_form else value


def _values_in(text: str) -> Iterator[str]:
    """The outermost JSON objects and lists. Part of a broken one must not pass for the answer."""
    decoder, end = json.JSONDecoder(), 0
    for _ in range(_MAX_OPENERS):
        if not (opener := _OPENER.search(text, end)):
            return
        try:
            end = decoder.raw_decode(text, opener.start())[1]
        except (RecursionError, ValueError) as error:
            if _LOOKS_LIKE_JSON.match(text, opener.start()):
                return
            end = max(opener.end(), getattr(error, "pos", len(text)))
        else:
            yield text[opener.start() : end]


def schema_name(given: Any) -> object:
    """What to store of a schema. A class is found again by its name, and never imported."""
    if isinstance(given, type):
        name = f"{given.__module__}:{given.__qualname__}"
        _classes[name] = given
        return name
    return dict(given) if given else given


def named_schema(name: object) -> object:
    if not isinstance(name, str):
        return name
    module, _, path = name.partition(":")
    try:
        return _classes.get(name) or attrgetter(path)(sys.modules[module])
    except (AttributeError, KeyError):
        raise RequestError(f"The turn's schema is {name}. Import it before you resume.") from None


def parse_schema(given: object) -> Schema | None:
    if given is None:
        return None
    if isinstance(given, type) and issubclass(given, BaseModel):
        return _from_model(given)
    if not isinstance(given, Mapping):
        raise RequestError(
            'schema: expected a Pydantic model class, or a dict such as {"city": "String"}.'
        )
    check_size(dict(given))
    try:
        text = json.dumps(dict(given))
    except (TypeError, ValueError):
        raise RequestError("schema: a type is named by text, such as 'String'.") from None
    if text.count('": ') > MAX_FIELDS:
        raise RequestError(f"schema: it has over {MAX_FIELDS:,} fields.")
    return _from_short_form(text)


@lru_cache(maxsize=256)
def _from_model(model: type[BaseModel]) -> Schema:
    try:
        return Schema(model, model.model_json_schema(), is_short_form=False)
    except PydanticUserError as error:
        raise RequestError(f"schema: {model.__name__} has no JSON Schema.") from error


@lru_cache(maxsize=256)
def _from_short_form(text: str) -> Schema:
    return Schema(*_compile(json.loads(text), "schema"), is_short_form=True)


def _compile(shape: object, path: str) -> tuple[Any, dict[str, Any]]:
    """The Python type and the JSON Schema of one part of a short form."""
    if isinstance(shape, str):
        name = shape.strip().removesuffix("?")
        for known, python_type in _TYPES.items():
            if fold(name) == fold(known):
                if _is_optional(shape):
                    return python_type | None, {"anyOf": [{"type": fold(known)}, {"type": "null"}]}
                return python_type, {"type": fold(known)}
        raise RequestError(f"{path}: unknown type. {suggest(name, _TYPES)}")
    if isinstance(shape, list) and len(shape) == 1:
        item_type, items = _compile(shape[0], f"{path}.0")
        return list[item_type], {"type": "array", "items": items}  # type: ignore[valid-type]
    if not isinstance(shape, dict) or not shape:
        raise RequestError(
            f"{path}: expected a type's name, a list of exactly one type, or a dict with fields."
        )
    fields: dict[str, Any] = {}
    properties = {}
    for index, (name, part) in enumerate(shape.items()):
        python_type, properties[name] = _compile(part, f"{path}.{name}")
        # Aliases let a field have any name, even one that pydantic reserves.
        fields[f"f{index}"] = python_type, Field(None if _is_optional(part) else ..., alias=name)
    model = create_model("Reply", __config__=ConfigDict(strict=True, allow_inf_nan=False), **fields)
    closed = {"required": list(properties), "additionalProperties": False}
    return model, {"type": "object", "properties": properties, **closed}


def _is_optional(shape: object) -> bool:
    return isinstance(shape, str) and shape.strip().endswith("?")
