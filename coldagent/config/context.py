"""What a config's names and relative paths are resolved against."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from coldagent.config.settings import Settings


@dataclass
class Context:
    """A context holds the settings and folder in which names and relative paths are found."""

    given_settings: Settings | None = None
    folder: Path = field(default_factory=Path)
    tools_folder: Path | None = None
    """The folder of the file that holds `tools`, which may be one that is extended."""
    files: tuple[Path, ...] = ()
    """The file of this agent, after those of the agents that delegate to it."""
    offline: bool = False
    """Whether the config is only being checked, with no secrets."""
    open_agent: Callable[[Path], object] | None = None
    """Builds a delegate from its file."""

    @property
    def settings(self) -> Settings:
        # Read on first use: a config that names nothing needs no file and no pydantic-settings.
        if self.given_settings is None:
            from coldagent.config.settings import Settings

            self.given_settings = Settings()
        return self.given_settings
