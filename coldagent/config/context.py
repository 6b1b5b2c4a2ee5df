"""What a config's names and relative paths are resolved against."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from coldagent.config.settings import Settings
from coldagent.errors import ConfigError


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

    def __post_init__(self) -> None:
        if not isinstance(given := self.given_settings, Settings | None):
            raise ConfigError(f"settings: expected Settings(...), not a {type(given).__name__}.")

    @property
    def settings(self) -> Settings:
        if self.given_settings is None:
            self.given_settings = Settings()
        return self.given_settings
