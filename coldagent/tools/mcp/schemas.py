"""An MCP tool's schema in a form that providers accept.

Every step only loosens it, so each valid call stays possible. The server checks its own rules.
"""

from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_REWRITTEN = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas"}
_DROPPED = {"$schema", "$id", "$defs", "definitions"}
# These would rule out more calls once the schemas in or beside them are loosened.
_DROPPED |= {"not", "maxContains", "unevaluatedProperties", "unevaluatedItems"}


class _Shape(NamedTuple):
    """A shape lists the arguments that an object schema takes."""

    properties: dict[str, list[Schema]]
    """For each argument, the schemas of which its value must match at least one."""
    required: set[str]
    takes_others: bool


def parameters(schema: Schema) -> Schema:
    """The schema as a single object with properties, which is what providers require."""
    plain = _plain(schema, schema, ("#",))
    shape = _shape(plain)
    flat = {k: v for k, v in plain.items() if k not in ("allOf", "anyOf", "enum", "required")}
    if required := [name for name in shape.properties if name in shape.required]:
        flat["required"] = required
    properties = {name: _any_of(options) for name, options in shape.properties.items()}
    return flat | {"type": "object", "properties": properties}


def _plain(schema: object, root: Schema, open_refs: tuple[str, ...]) -> Schema:
    """The schema with references filled in, and only `allOf` and `anyOf` to combine schemas.

    `open_refs` are being filled in already. They are not followed again, so recursion ends.
    """
    if not isinstance(schema, dict):  # providers reject `true` as a schema
        return {}

    def inner(each: object) -> Schema:
        return _plain(each, root, open_refs)

    plain = {key: value for key, value in schema.items() if key not in _REWRITTEN | _DROPPED}
    if "items" in schema or "array" in str(schema.get("type")):  # providers demand `items`
        plain["items"] = inner(schema.get("items"))
    for key in plain.keys() & {"additionalProperties", "contains", "propertyNames"}:
        if isinstance(plain[key], dict):
            plain[key] = inner(plain[key])
    for key in plain.keys() & {"properties", "patternProperties"}:
        plain[key] = {name: inner(each) for name, each in (plain[key] or {}).items()}
    if "prefixItems" in plain:
        plain["prefixItems"] = [inner(each) for each in plain["prefixItems"]]

    choices = [schema.get("anyOf"), schema.get("oneOf")]
    if "if" in schema:
        choices.append([schema.get("then"), schema.get("else")])
    choices += [[each, {}] for each in schema.get("dependentSchemas", {}).values()]
    parts = [inner(each) for each in schema.get("allOf") or ()]
    for choice in choices:
        if branches := [inner(each) for each in choice or () if each is not False]:
            if "anyOf" in plain:
                parts.append({"anyOf": branches})
            else:
                plain["anyOf"] = branches
    if isinstance(ref := schema.get("$ref"), str) and ref not in open_refs:
        parts.append(_plain(_target(ref, root), root, (*open_refs, ref)))
    if len(parts) == 1 and plain.keys() <= _ANNOTATIONS:
        return parts[0] | plain
    return plain | {"allOf": parts} if parts else plain


def _target(ref: str, root: Schema) -> object:
    """What a reference points to. One that leads out of the schema allows anything."""
    if not ref.startswith("#/"):
        return True
    found: Any = root
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return True
    return found


def _shape(schema: Schema) -> _Shape:
    properties = {name: [each] for name, each in schema.get("properties", {}).items()}
    names = schema.get("required")
    required = set(names) if isinstance(names, list) else set()
    takes_others = schema.get("additionalProperties") is not False or "patternProperties" in schema
    parts = [_shape(each) for each in schema.get("allOf", ())]
    if "anyOf" in schema:
        parts.append(_either([_shape(each) for each in schema["anyOf"]]))
    for part in parts:
        for name, options in part.properties.items():
            # A valid value matches every part, so the rules of any one part are enough.
            if name not in properties or any(
                each.keys() <= _ANNOTATIONS for each in properties[name]
            ):
                properties[name] = options
        required |= part.required
        takes_others = takes_others and part.takes_others
    return _Shape(properties, required, takes_others)


def _either(branches: list[_Shape]) -> _Shape:
    """A shape that allows whatever any of the branches allows."""
    properties: dict[str, list[Schema]] = {}
    for branch in branches:
        for name, options in branch.properties.items():
            properties.setdefault(name, []).extend(options)
    for name, options in properties.items():
        if any(each.takes_others and name not in each.properties for each in branches):
            options.append({})
    required = set.intersection(*(each.required for each in branches))
    return _Shape(properties, required, any(each.takes_others for each in branches))


def _any_of(options: list[Schema]) -> Schema:
    """A schema that allows any of the options. Choices of strings become one `enum`."""
    options = [each for index, each in enumerate(options) if each not in options[:index]]
    if len(options) == 1:
        return options[0]
    listed = [[each["const"]] if "const" in each else each.get("enum", [None]) for each in options]
    values = [value for each in listed for value in each]
    if all(isinstance(value, str) for value in values):  # every provider understands `enum`
        description = " ".join(
            dict.fromkeys(o["description"] for o in options if o.get("description"))
        )
        merged: Schema = {"type": "string", "enum": list(dict.fromkeys(values))}
        return merged | {"description": description} if description else merged
    return {"anyOf": options}
