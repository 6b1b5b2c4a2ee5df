"""Reading YAML, TOML and JSON files strictly."""

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from coldagent.errors import ConfigError

MAX_FILE_BYTES = 1_000_000


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: the file is over the limit of {MAX_FILE_BYTES:,} bytes.")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None


def is_document(path: Path) -> bool:
    return path.suffix.lower() in _PARSERS


def read_document(path: Path) -> dict[str, Any]:
    """The keys in a file. Errors give a position, never the line, which may hold a secret."""
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise ConfigError(f"{path}: the file's name must end in {', '.join(_PARSERS)}.")
    try:
        document = parse(read_text(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}: line {line}: {error.problem}.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: {error}. JSON takes no comments or trailing commas.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: the file is nested too deeply.") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path}: expected keys and values, not a {type(document).__name__}.")
    return document or {}


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"'{key}' is given twice. Keep one")
        values[key] = value
    return values


class _StrictLoader(yaml.SafeLoader):
    """This YAML loader rejects a key that is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _without_repeats((key.value, None) for key, _ in node.value if key.id == "scalar")
        return node


# Azure's `version: 2024-10-21` is text, not a date.
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)

_PARSERS: dict[str, Any] = {
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _StrictLoader)),
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_without_repeats),
}
