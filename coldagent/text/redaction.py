"""Removing secrets from text before it is stored."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage

from coldagent.config import dotted
from coldagent.config.keys import fold, suggest
from coldagent.errors import ConfigError
from coldagent.messages.content import MEDIA_BLOCKS
from coldagent.text.cards import without_cards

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
_MARKS = re.compile(r"\[(?:api[ _]key|card[ _]number|email|redacted)\]")

# The places where providers, and we, put ids and signatures. They must go back unchanged.
_MESSAGE_KEYS = {"id", "status", "tool_call_id", "type", "usage_metadata"}
_CALL_FIELDS = {"invalid_tool_calls", "tool_call_chunks", "tool_calls"}
_BLOCK_KEYS = {"tool_use_id", "type"}
_NESTED_REPLY_BLOCK_KEYS = _BLOCK_KEYS | {
    *("encrypted_content", "encrypted_index", "file_id", "item_id"),
    *("signature", "thought_signature"),
}
_REPLY_BLOCK_KEYS = _NESTED_REPLY_BLOCK_KEYS | {"call_id", "id", "name", "tool_call_id"}
_BLOCKS_IN_A_BLOCK = {"annotations", "citations", "content", "extras", "summary", "thinking"}
_WRAPPED_BLOCKS = {"function", "value"}
_ENCRYPTED_BLOCKS = {"reasoning.encrypted", "redacted_thinking"}
_BLOCKS_IN_REPLY_KWARGS = {
    *("function_call", "reasoning", "reasoning_details", "tool_calls", "tool_outputs")
}
_REPLY_KWARGS = {
    *("__gemini_function_call_thought_signatures__", "__openai_function_call_ids__"),
    "extra_content",
}
_REPLY_METADATA = {"id", "model_provider", "output_version"}
_RESULT_METADATA = {"call", "progress", "task"}  # version 0.2.0 used the last two


def _api_keys(text: str) -> str:
    return re.sub(_LABELLED_KEY, r"\1[api key]", re.sub(_API_KEY, "[api key]", text))


def _emails(text: str) -> str:
    return re.sub(_EMAIL, "[email]", text) if "@" in text else text


_KINDS: dict[str, Rule] = {"api_keys": _api_keys, "emails": _emails, "cards": without_cards}


def _without_matches(pattern: re.Pattern[str], text: str) -> str:
    """A match within an earlier mark stays, so that redacting twice changes nothing more."""
    marks = {at: mark.end() for mark in _MARKS.finditer(text) for at in range(*mark.span())}

    def replacement(match: re.Match[str]) -> str:
        if match.end() <= marks.get(match.start(), match.start()):
            return match[0]
        return "[redacted]"

    return pattern.sub(replacement, text)


class Redactor:
    """A redactor applies an agent's `redact` rules to text, to an app's data and to messages."""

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
            return dict(zip(self._keys(value), map(self.value, value.values()), strict=True))
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return self._scalar(value)

    def message(self, message: BaseMessage) -> BaseMessage:
        if not self._rules:
            return message
        return message.model_copy(update=self._fields(dict(message)))

    def _scalar(self, value: Any) -> Any:
        if value is None or isinstance(value, bool) or not self._rules:
            return value
        return value if (redacted := self.text(str(value))) == str(value) else redacted

    def _keys(self, keys: Collection[Any]) -> Iterator[Any]:
        """Keys that redact alike are numbered, so that each keeps its value."""
        taken, numbers = set(keys), Counter[str]()
        for key in keys:
            redacted = unique = self._scalar(key)
            while redacted is not key and unique in taken:
                numbers[redacted] += 1
                unique = f"{redacted} ({numbers[redacted] + 1})"
            taken.add(unique)
            yield unique

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        is_reply = fields.get("type") in ("ai", "AIMessageChunk")
        is_result = fields.get("type") in ("tool", "ToolMessageChunk")
        redacted = {}
        for key, item in fields.items():
            if key in _MESSAGE_KEYS or (key == "name" and is_result):
                redacted[key] = item
            elif key == "name" and item and (name := self.text(item)) != item:
                redacted[key] = name.replace(" ", "_")  # OpenAI refuses a name with a space
            elif key == "content" or key in _CALL_FIELDS:
                redacted[key] = self._blocks(item, _REPLY_BLOCK_KEYS if is_reply else _BLOCK_KEYS)
            elif key == "additional_kwargs" and is_reply:
                redacted[key] = self._reply_kwargs(item)
            elif key == "response_metadata" and is_reply:
                redacted[key] = self._all_but(item, _REPLY_METADATA)
            elif key == "response_metadata" and is_result:
                redacted[key] = self._all_but(item, _RESULT_METADATA)
            else:
                redacted[key] = self.value(item)
        return redacted

    def _all_but(self, data: dict[str, Any], kept: set[str]) -> dict[str, Any]:
        redacted: dict[str, Any] = self.value({k: v for k, v in data.items() if k not in kept})
        return redacted | {key: item for key, item in data.items() if key in kept}

    def _reply_kwargs(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        redacted = self._all_but(kwargs, _REPLY_KWARGS | _BLOCKS_IN_REPLY_KWARGS)
        for key in kwargs.keys() & _BLOCKS_IN_REPLY_KWARGS:
            redacted[key] = self._blocks(kwargs[key], _REPLY_BLOCK_KEYS)
        return redacted

    def _blocks(self, block: Any, kept: set[str]) -> Any:
        """Redact content or tool calls, but not their structure, media or `kept` keys."""
        if isinstance(block, list):
            return [self._blocks(each, kept) for each in block]
        if not isinstance(block, dict):
            return self.value(block)
        kind = str(block.get("type"))
        if kind in MEDIA_BLOCKS or kind in _ENCRYPTED_BLOCKS:
            return block
        redacted = {}
        for key, item in block.items():
            if (key in kept and isinstance(item, str)) or isinstance(item, int | float):
                redacted[key] = item
            elif key in _WRAPPED_BLOCKS:
                redacted[key] = self._blocks(item, kept)
            elif key in _BLOCKS_IN_A_BLOCK:
                redacted[key] = self._blocks(item, kept & _NESTED_REPLY_BLOCK_KEYS)
            else:
                redacted[key] = self.value(item)
        return redacted


def _rules(item: Any) -> list[Rule]:
    if isinstance(item, bool) or item in ("true", "false"):
        return list(_KINDS.values()) if item in (True, "true") else []
    if item is None:
        raise ConfigError(f"{_PATH}: an item is empty. Give it a value, or leave it out.")
    if isinstance(item, re.Pattern):
        return [partial(_without_matches, item)]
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
