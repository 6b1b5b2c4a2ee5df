"""`system_template`: a persona with the date, the user and the request's context filled in."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from langchain_core.utils import mustache

from coldagent.config.sections import PLACEHOLDER
from coldagent.errors import ConfigError, RequestError
from coldagent.request import Caller, persona_text

_CHOICES = "Use {{date}}, {{user_id}} or {{context.NAME}}."


class Template:
    """A template is Mustache text whose only tags are the names of values."""

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            self._tokens = list(mustache.tokenize(text))
        except (mustache.ChevronError, IndexError):
            raise ConfigError(
                f"system_template: a tag is empty or is not closed. {_CHOICES}"
            ) from None
        for kind, name in self._tokens:
            is_value = kind in ("variable", "no escape") and PLACEHOLDER.fullmatch(name)
            if not is_value and kind not in ("literal", "set delimiter"):
                raise ConfigError(f"system_template: unknown tag '{name[:40]}'. {_CHOICES}")

    def __len__(self) -> int:
        return len(self._text)

    def filled(self, caller: Caller, today: date) -> str:
        # LangChain's renderer would escape values as HTML, and leave a missing one blank.
        values = {"date": today, "user_id": caller.user_id, "context": caller.context}
        pieces = [
            text if kind == "literal" else _value(text, values)
            for kind, text in self._tokens
            if kind != "set delimiter"
        ]
        return persona_text("".join(pieces))


def _value(name: str, values: Mapping[str, Any]) -> str:
    value: Any = values
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None:
        raise RequestError(f"system_template needs {name}, which this request does not give.")
    return str(value)
