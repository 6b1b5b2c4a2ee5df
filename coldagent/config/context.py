"""What a config's names and relative paths are resolved against."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coldagent.config.settings import Settings


@dataclass
class Context:
    """A context holds the settings and folder in which names and relative paths are found."""

    given_settings: Settings | None = None
    folder: Path = field(default_factory=Path)

    @property
    def settings(self) -> Settings:
        # Read on first use: a config that names nothing needs no file and no pydantic-settings.
        if self.given_settings is None:
            from coldagent.config.settings import Settings

            self.given_settings = Settings()
        return self.given_settings
