"""Filling in `${VAR}` and `${file:path}`. It follows parsing, so text cannot alter structure."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from coldagent.config.documents import MAX_FILE_BYTES, read_text
from coldagent.config.keys import fold
from coldagent.config.layers import Node, check_no_cycle, key_name
from coldagent.config.sections import PLACEHOLDER
from coldagent.config.settings import dotenv_variables
from coldagent.errors import ConfigError

MAX_VALUES = 50_000
MAX_DEPTH = 50
# A key with no value, such as `redact:`, would silently turn these features off.
_NEVER_BLANK = {"chatmemory", "persistentstore", "persistencestore", "redact", "ttl"}
_NEVER_BLANK |= {"approvetool", "needsapproval", "inputguardrails", "outputguardrails"}
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:file:([^{}\n]+)\}|(\w+)(?::-([^{}]*))?\})?")
_TAG = re.compile(rf"\{{\{{\s*({PLACEHOLDER.pattern})\s*\}}\}}")

Place = tuple[str, ...]


class Expander:
    """An expander turns a tree of nodes into plain values, without the keys in `left_out`."""

    def __init__(self, folder: Path, offline: bool, left_out: Collection[Place]) -> None:
        self._folder, self._offline, self._left_out = folder, offline, left_out
        self._variables: dict[Path, dict[str, str]] = {}
        self._values = 0
        self.unknown: set[Place] = set()
        """Offline, the keys whose value needs a secret that is not here."""

    def expand(self, node: Node, place: tuple[object, ...] = ()) -> Any:
        value, file = node.value, node.file
        self._values += 1
        # YAML aliases let a small file describe a huge or endless tree.
        if self._values > MAX_VALUES or len(place) > MAX_DEPTH:
            raise ConfigError(f"over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(value, Mapping):
            return {
                key: self.expand(child, (*place, key))
                for key, child in node.children.items()
                if not (self._left_out and _folded((*place, key)) in self._left_out)
            }
        if file is None:
            return value
        if isinstance(value, list):
            return [self.expand(Node(item, file), (*place, at)) for at, item in enumerate(value)]
        try:
            # Without its name, an agent would share stored data with every unnamed one.
            if value is None and (fold(place[-1]) in _NEVER_BLANK or _folded(place) == ("name",)):
                raise ConfigError("it is blank. Fill it in, or remove it.")
            return self._text(value, place, file) if isinstance(value, str) else value
        except ConfigError as error:
            raise ConfigError(f"{'.'.join(map(str, place))}: {error}") from None

    def _text(self, text: str, place: tuple[object, ...], file: Path) -> str:
        keys = _folded(place)
        text = self._filled(text, keys, (file,))
        if fold(place[0]) == "systemmessage" and (tag := _TAG.search(text)):
            raise ConfigError(f"{tag[0]} would be sent as it is. Use system_template.")
        if keys[0] == "stores" or keys == ("chatmemory", "persistentstore"):
            return "memory://" if keys in self.unknown else _anchored(text, file)
        return text

    def _filled(self, text: str, place: Place, files: tuple[Path, ...]) -> str:
        size = 0

        def replacement(match: re.Match[str]) -> str:
            nonlocal size
            path, name, default = match.groups()
            if match[0] == "$${":
                return "${"
            if path:
                included = self._included(path.strip(), place, files)
                if (size := size + len(included)) > MAX_FILE_BYTES:
                    raise ConfigError(f"over the limit of {MAX_FILE_BYTES:,} characters.")
                return included
            if len(files) > 1:  # a prompt that mentions a variable must not send its secret
                line = text.count("\n", 0, match.start()) + 1
                raise ConfigError(
                    f"{files[-1]}: line {line}: only ${{file:path}} is filled in here. "
                    "Write $${ for the text ${."
                )
            if not name:
                raise ConfigError(
                    "expected ${VAR}, ${VAR:-default} or ${file:path}. Write $${ for the text ${."
                )
            return self._variable(name, default, place, files[0])

        return _REFERENCE.sub(replacement, text)

    def _included(self, name: str, place: Place, files: tuple[Path, ...]) -> str:
        path = files[-1].resolve().parent / Path(name).expanduser()
        check_no_cycle(path, files)
        if self._offline and {"apikey", "encryptionkey"} & set(place) and not path.exists():
            return self._stand_in(place)
        text = read_text(path).rstrip("\n")
        if "\0" in text:
            raise ConfigError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.")
        if not text.strip():
            raise ConfigError(f"{path}: the file is empty.")
        return self._filled(text, place, (*files, path))

    def _variable(self, name: str, default: str | None, place: Place, file: Path) -> str:
        if file not in self._variables:
            from_files = dotenv_variables(file.resolve().parent, self._folder)
            self._variables[file] = {**from_files, **os.environ}
        variables = self._variables[file]
        if default is not None:
            return variables.get(name) or default
        if name in variables:
            return variables[name]
        if self._offline:
            return self._stand_in(place)
        raise ConfigError(
            f"the variable {name} is not set. "
            f"Set it in the environment or .env, or write $${{{name}}} for the text itself."
        )

    def _stand_in(self, place: Place) -> str:
        self.unknown.add(place)
        return "unset"


def _folded(place: tuple[object, ...]) -> Place:
    return tuple(map(key_name, place))


def _anchored(store: str, file: Path) -> str:
    """A store's URL, with a relative SQLite path taken from the file that holds it."""
    match = re.fullmatch(r"sqlite:///(?!:memory:$)(.+)", store.strip(), re.IGNORECASE)
    return f"sqlite:///{file.resolve().parent / Path(match[1]).expanduser()}" if match else store
