"""Agent files: an agent's keys, with named models and stores and `${VAR}` for secrets."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from coldagent.config.context import Context
from coldagent.config.documents import read_document
from coldagent.config.keys import fold
from coldagent.config.sections import AgentKeys, ModelKeys
from coldagent.config.settings import Settings, dotenv_variables
from coldagent.errors import ConfigError

MAX_VALUES = 50_000
MAX_DEPTH = 50
# A key with no value, such as `redact:`, would silently turn these features off.
_NEVER_BLANK = {"chatmemory", "persistentstore", "persistencestore", "redact", "ttl"}
_NEVER_BLANK |= {"approvetool", "needsapproval", "inputguardrails", "outputguardrails"}
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^{}]*))?\}")


class AgentFileKeys(AgentKeys):
    """An agent file holds an agent's keys, and may name models and stores."""

    models: dict[str, ModelKeys] = Field(default={}, repr=False)
    stores: dict[str, str] = Field(default={}, repr=False)


@contextmanager
def open_agent_file(
    path: Path, overrides: Mapping[str, Any]
) -> Iterator[tuple[AgentKeys, Context]]:
    """Read a file's keys. Inside the block, modules beside it can be imported.

    A `ConfigError` raised in the block gets the file's path as a prefix.
    """
    document = read_document(path)
    document.pop("$schema", None)
    folder = path.resolve().parent
    sys.path.insert(0, str(folder))
    try:
        keys = AgentFileKeys.parse(_overridden(document, overrides, _Expander(folder), ()))
        models = {name: model.model_dump(exclude_unset=True) for name, model in keys.models.items()}
        yield keys, Context(Settings(models=models, stores=keys.stores), folder)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__
    finally:
        sys.path.remove(str(folder))


def _overridden(
    section: Mapping[str, Any],
    overrides: Mapping[str, Any],
    expander: "_Expander",
    place: tuple[object, ...],
) -> dict[str, Any]:
    """The section with its variables filled in. A replaced key's variables need not be set."""
    spellings = {fold(key): key for key in overrides}
    values = dict(overrides)
    for key, value in section.items():
        if (ours := spellings.get(fold(key))) is None:
            values[key] = expander.expand(value, (*place, key))
        elif (
            fold(key) == "chatmemory" and isinstance(value, dict) and isinstance(values[ours], dict)
        ):
            values[ours] = _overridden(value, values[ours], expander, (key,))
    return values


class _Expander:
    """An expander fills in `${VAR}` after parsing, so a value cannot alter the structure."""

    def __init__(self, folder: Path) -> None:
        self._variables = {**dotenv_variables(), **dotenv_variables(folder), **os.environ}
        self._values = 0

    def expand(self, value: Any, place: tuple[object, ...]) -> Any:
        self._values += 1
        # YAML aliases let a small file describe a huge or endless tree.
        if self._values > MAX_VALUES or len(place) > MAX_DEPTH:
            raise ConfigError(f"over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if value is None and fold(place[-1]) in _NEVER_BLANK:
            raise ConfigError(
                f"{'.'.join(map(str, place))}: it is blank. Fill it in, or remove it."
            )
        if isinstance(value, dict):
            return {key: self.expand(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._look_up(match, place), value)
        return value

    def _look_up(self, match: re.Match[str], place: tuple[object, ...]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if default is not None:
            return self._variables.get(name) or default
        if name not in self._variables:
            raise ConfigError(
                f"{'.'.join(map(str, place))}: the variable {name} is not set. "
                f"Set it in the environment or .env, or write $${{{name}}} for the text itself."
            )
        return self._variables[name]
