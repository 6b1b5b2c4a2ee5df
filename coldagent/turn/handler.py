"""`streaming_handler`: ColdFusion's three callbacks."""

from collections.abc import Mapping
from typing import Any

from coldagent.config import dotted
from coldagent.config.keys import Keys, fold
from coldagent.errors import ConfigError
from coldagent.flow import Flow, resolved

_PATH = "streaming_handler"


class Handler(Keys):
    """A handler holds the app's callbacks for partial text, the response and errors."""

    on_partial_response: Any = None
    on_complete_response: Any = None
    on_error: Any = None


def parse_handler(given: object) -> Handler | None:
    """From an object with any of the three methods, or a dict of functions."""
    if (given := dotted.instance(given, _PATH)) is None:
        return None
    if not isinstance(given, Mapping):
        events = set(map(fold, Handler.model_fields))
        given = {
            name: getattr(given, name)
            for name in dir(given)
            if fold(name) in events and not name.startswith("_")
        }
    if not given:
        raise ConfigError(f"{_PATH}: needs one of {', '.join(Handler.model_fields)}.")
    functions = {name: dotted.function(each, f"{_PATH}.{name}") for name, each in given.items()}
    return Handler.parse(functions, path=_PATH)


def notify(function: Any, value: object) -> Flow[None]:
    if function:
        yield from resolved(function(value))
