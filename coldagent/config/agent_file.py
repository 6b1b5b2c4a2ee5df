"""Agent files: an agent's keys, with named models and stores, and errors that name their file."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from coldagent.config.context import Context
from coldagent.config.expansion import Expander, Place
from coldagent.config.layers import Layers, check_no_cycle, key_name, overridden
from coldagent.config.sections import AgentKeys, ModelKeys
from coldagent.config.settings import Settings
from coldagent.errors import ConfigError

Assemble = Callable[[AgentKeys, Context], None]


class AgentFileKeys(AgentKeys):
    """An agent file holds an agent's keys, and may name models and stores."""

    models: dict[str, ModelKeys] = Field(default={}, repr=False)
    stores: dict[str, str] = Field(default={}, repr=False)


class AgentFile:
    """An agent file is read with all that it extends. Without a path, `keys` has `extends`."""

    def __init__(self, path: Path | None, keys: Mapping[str, Any], context: Context) -> None:
        layers = Layers()
        if path:
            check_no_cycle(path, context.files)
            self._tree = overridden(layers.read(path), keys)
            context = replace(context, folder=path.resolve().parent, files=(*context.files, path))
        else:
            self._tree = layers.extended(keys, None)
        # A list is never merged, so all of the tools come from one file.
        tools_file = self._tree.find(["tools"])[1].file
        self._context = replace(context, tools_folder=tools_file and tools_file.resolve().parent)
        self._path = path
        self._folders = [str(file.resolve().parent) for file in layers.files]

    def build(self, assemble: Assemble) -> None:
        """Call `assemble` with the keys, while modules beside the files can be imported.

        Offline, a wrong key is left out and the rest tried again, so that every error is found.
        """
        errors: list[str] = []
        left_out: set[Place] = set()
        while True:
            expander = Expander(self._context.folder, self._context.offline, left_out)
            try:
                with _importing_from(self._folders):
                    assemble(*self._parsed(expander))
                break
            except ConfigError as error:
                lines = str(error).splitlines()
                if not self._context.offline:
                    raise ConfigError("\n".join(map(self._with_file, lines))) from error.__cause__
            excused = left_out | expander.unknown
            errors += [
                self._with_file(line) for line in lines if not _is_side_effect(line, excused)
            ]
            wrong = {self._tree.find(_place(line))[0] for line in lines} - {()}
            if wrong <= left_out:
                break
            left_out |= wrong
        if errors:
            raise ConfigError("\n".join(dict.fromkeys(errors)))

    def _parsed(self, expander: Expander) -> tuple[AgentKeys, Context]:
        keys = AgentFileKeys.parse(expander.expand(self._tree))
        models = {name: model.model_dump(exclude_unset=True) for name, model in keys.models.items()}
        settings = Settings(models=models, stores=keys.stores)
        if given := self._context.given_settings:
            settings = Settings(
                model=given.model,
                models=settings.models | given.models,
                stores=settings.stores | given.stores,
                turn_cache_mb=given.turn_cache_mb,
                index_cache_mb=given.index_cache_mb,
            )
        return keys, replace(self._context, given_settings=settings)

    def _with_file(self, line: str) -> str:
        file = self._tree.find(_place(line))[1].file or self._path
        return f"{file}: {line}" if file else line


def _place(line: str) -> Place:
    """The path of keys that an error starts with."""
    return tuple(map(key_name, line.partition(": ")[0].split(".")))


def _is_side_effect(line: str, excused: set[Place]) -> bool:
    """Whether an error may only be the result of a key that was left out, or is not known."""
    place = _place(line)
    if place == ("needsapproval",) and {("tools",), ("chatmemory",)} & excused:
        return True
    if line.startswith("No chat model is set"):
        return ("chatmodel",) in excused
    # A misspelt key leaves the right one missing, and a name may stand for a key that is left out.
    if "model_name: name the model" in line:
        return any(each[:-1] == place[:-1] for each in excused)
    if re.search("no (model|store) (is )?named", line) and {("models",), ("stores",)} & excused:
        return True
    name = re.search("no model named '(.*?)'", line)
    if name and ("models", key_name(name[1])) in excused:
        return True
    return any(each[: len(place)] == place for each in excused)


@contextmanager
def _importing_from(folders: list[str]) -> Iterator[None]:
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)
