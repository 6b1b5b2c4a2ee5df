"""Removing secrets from text before it is stored."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage

from coldagent.config import dotted
from coldagent.config.keys import fold, suggest
from coldagent.errors import ConfigError
from coldagent.memory.cards import without_cards
from coldagent.messages import MEDIA_BLOCKS

Rule = Callable[[str], str]

_PATH = "chat_memory.redact"
# Each pattern starts at a boundary and bounds what it may retry, so the time taken is linear.
# In JSON, as tool results often are, the letter of an escape such as \n is a boundary too.
_LETTERS = "A-Za-z0-9_\u00c0-\u052f"  # up to Cyrillic: other scripts run on without spaces
_EMAIL = (
    rf"(?:(?<=\\[nrt])|(?<![{_LETTERS}.%+-])(?!(?<=\\)[nrt]))[{_LETTERS}.%+'-]{{1,256}}"
    rf"@[{_LETTERS}-]{{1,63}}(?:\.[{_LETTERS}-]{{1,63}}){{1,8}}"
)
_API_KEY = r"""(?sx)
    -----BEGIN[ A-Z]{1,20}PRIVATE\ KEY----- .*? (?:-----END[ A-Z]{1,20}PRIVATE\ KEY-----|\Z)
  | (?: (?<![A-Za-z0-9_-]) | (?<=\\[nrt]) ) (?:
        (?:sk-|[sr]k_(?:live|test)_|gh[opsur]_|github_pat_|glpat-|xox[abprs]-|xapp-|hf_|gsk_|xai-
           |npm_|pypi-|lsv2_|whsec_|AIza|ya29\.) [A-Za-z0-9_-]{16,}+
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | eyJ[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]*+
      | (?i:bearer)\ [A-Za-z0-9._~+/=-]{20,}+ )
"""
_LABELLED_KEY = (
    r"""(?i)((?:api[_ -]?key|access[_-]?key|secret|token)[\\"']{0,4}\s{0,3}[:=][\s\\"']{0,7})"""
    r"[A-Za-z0-9._~+/=-]{16,}+"
)
# Providers check these against their own records, and they hold no text of the user's.
_PROVIDER_KEYS = {
    *("call_id", "encrypted_content", "id", "name", "signature", "tool_call_id", "type"),
    *("__gemini_function_call_thought_signatures__", "extra_content"),
    *("progress", "task"),  # our own notes on a call
}
_APP_KEYS = {"args", "artifact", "input"}


def _api_keys(text: str) -> str:
    return re.sub(_LABELLED_KEY, r"\1[api key]", re.sub(_API_KEY, "[api key]", text))


def _emails(text: str) -> str:
    return re.sub(_EMAIL, "[email]", text) if "@" in text else text


_KINDS: dict[str, Rule] = {"api_keys": _api_keys, "emails": _emails, "cards": without_cards}


class Redactor:
    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules

    @classmethod
    def of(cls, given: object) -> "Redactor":
        items = given if isinstance(given, list | tuple) else [given]
        return cls([rule for item in items for rule in _rules(item)])

    def __add__(self, other: "Redactor") -> "Redactor":
        return Redactor(self._rules + other._rules)

    def text(self, text: str) -> str:
        for rule in self._rules:
            if not isinstance(text := rule(text), str):
                raise ConfigError(f"{_PATH}: a function must return the text to store.")
        return text

    def value(self, value: Any) -> Any:
        """Redact all of an app's data: keys, texts and long numbers."""
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if value is None or isinstance(value, bool) or not self._rules:
            return value
        return value if (redacted := self.text(str(value))) == str(value) else redacted

    def message(self, message: BaseMessage) -> BaseMessage:
        return message.model_copy(update=self._within(dict(message))) if self._rules else message

    def _within(self, value: Any) -> Any:
        """Redact the texts in a message's fields, leaving its structure and media alone."""
        if isinstance(value, list):
            return [self._within(item) for item in value]
        if not isinstance(value, dict):
            return self.text(value) if isinstance(value, str) else value
        if value.get("type") in MEDIA_BLOCKS:
            return value
        return {
            key: item
            if key in _PROVIDER_KEYS
            else (self.value if key in _APP_KEYS else self._within)(item)
            for key, item in value.items()
        }


def _rules(item: Any) -> list[Rule]:
    if isinstance(item, bool) or item in ("true", "false"):
        return list(_KINDS.values()) if item in (True, "true") else []
    if item is None:
        raise ConfigError(f"{_PATH}: an item is empty. Give it a value, or leave it out.")
    if isinstance(item, re.Pattern):
        return [partial(item.sub, "[redacted]")]
    if not isinstance(item, str) or re.fullmatch(r"\w+([.:]\w+)+", item):
        return [dotted.function(item, _PATH)]
    if re.fullmatch(r"[\w -]*", item):
        # A misspelt kind must not pass as a pattern that matches nothing.
        for kind, rule in _KINDS.items():
            if fold(kind) in (fold(item), fold(item) + "s"):
                return [rule]
        raise ConfigError(
            f"{_PATH}: unknown kind. {suggest(item, _KINDS)} For a literal word, write (word)."
        )
    try:
        return _rules(re.compile(item))
    except re.error as error:
        raise ConfigError(f"{_PATH}: invalid pattern: {error.msg}.") from None
