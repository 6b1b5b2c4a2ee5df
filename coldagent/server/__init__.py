"""OpenAI's Chat Completions API over named agents. It needs the `serve` extra."""

from coldagent.errors import ConfigError

try:
    from coldagent.server.app import create_app
except ModuleNotFoundError as error:
    raise ConfigError(f"Serving needs {error.name}. Install coldagent's `serve` extra.") from error

__all__ = ["create_app"]
