"""`extends`: merging files into one tree that knows which file holds each key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from coldagent.config.documents import read_document
from coldagent.config.keys import fold
from coldagent.errors import ConfigError

MAX_FILES = 100
# The names inside these keys are the app's own, so their spelling matters.
_OWN_NAMES = {"options", "responseformat", "schema"}
# A key replaces its other spelling, or its alternative.
_SAME_KEY = {"persistencestore": "persistentstore", "systemtemplate": "systemmessage"}


@dataclass
class Node:
    """A node is a value and its file, which is None for a value that Python code gave."""

    value: Any
    file: Path | None

    @property
    def children(self) -> dict[Any, "Node"]:
        """The keys of a mapping. Each use wraps one level, as YAML aliases can nest endlessly."""
        if not isinstance(self.value, Mapping):
            return {}
        return {
            key: value if isinstance(value, Node) else Node(value, self.file)
            for key, value in self.value.items()
        }

    def find(self, place: Sequence[object]) -> tuple[tuple[str, ...], "Node"]:
        """As much of `place` as exists, in its folded spelling, and the node there."""
        for key, child in self.children.items():
            if place and key_name(key) == key_name(place[0]):
                rest, found = child.find(place[1:])
                return (key_name(key), *rest), found
        return (), self


def key_name(key: object) -> str:
    return _SAME_KEY.get(fold(key), fold(key))


def is_ignored(key: object) -> bool:
    return key == "$schema" or str(key).lower().startswith("x-")


def check_no_cycle(path: Path, chain: Sequence[Path]) -> None:
    if path.resolve() in [each.resolve() for each in chain]:
        names = " -> ".join(each.name for each in (*chain, path))
        raise ConfigError(f"these files form a cycle: {names}.")


class Layers:
    """Layers read a file and the files that it extends."""

    def __init__(self) -> None:
        self.files: list[Path] = []

    def read(self, path: Path, chain: tuple[Path, ...] = ()) -> Node:
        check_no_cycle(path, chain)
        if len(self.files) == MAX_FILES:
            raise ConfigError(f"over the limit of {MAX_FILES} files.")
        self.files.append(path)
        document = read_document(path)
        if chain and not document:  # or the keys that it was meant to share would be lost silently
            raise ConfigError(f"{path}: the file is empty.")
        return self.extended(document, path, (*chain, path))

    def extended(
        self, document: Mapping[str, Any], file: Path | None, chain: tuple[Path, ...] = ()
    ) -> Node:
        own = {key: value for key, value in document.items() if not is_ignored(key)}
        given = [own.pop(key) for key in list(own) if fold(key) == "extends"]
        tree = Node({}, file)
        try:
            if len(given) > 1:
                raise ConfigError("it is given twice. Keep one.")
            for names in given:
                for name in names if isinstance(names, list | tuple) else [names]:
                    if not isinstance(name, str | PathLike):
                        raise ConfigError("expected a file's path, or a list of them.")
                    folder = file.resolve().parent if file else Path()
                    tree = _merged(tree, self.read(folder / Path(name).expanduser(), chain))
            return _merged(tree, Node(own, file))
        except ConfigError as error:
            raise ConfigError(
                f"{file}: extends: {error}" if file else f"extends: {error}"
            ) from None
        except RecursionError:
            raise ConfigError(f"{file}: the file is nested too deeply.") from None


def _merged(base: Node, top: Node, own_names: bool = False) -> Node:
    if not (base.children and isinstance(top.value, Mapping)):
        return top
    name = str if own_names else key_name
    inherited = {name(key): node for key, node in base.children.items()}
    replaced = set(map(name, top.value))
    children = {key: node for key, node in base.children.items() if name(key) not in replaced}
    for key, node in top.children.items():
        if name(key) in inherited:
            node = _merged(inherited[name(key)], node, own_names or fold(key) in _OWN_NAMES)
        children[key] = node
    return Node(children, top.file)


def overridden(tree: Node, overrides: Mapping[str, Any]) -> Node:
    """Overrides replace whole keys, but those of `chat_memory` one by one."""
    replaced = set(map(key_name, overrides))
    children = {key: node for key, node in tree.children.items() if key_name(key) not in replaced}
    for key, value in overrides.items():
        place, inherited = tree.find([key])
        if place == ("chatmemory",) and isinstance(value, Mapping):
            children[key] = overridden(inherited, value)
        else:
            children[key] = Node(value, None)
    return Node(children, tree.file)
