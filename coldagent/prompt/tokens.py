"""Counting tokens, without the network."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from math import ceil

from langchain_core.messages import BaseMessage, HumanMessage

from coldagent.errors import ConfigError
from coldagent.messages.content import (
    CUT_MARK,
    KEPT_REASONING,
    MEDIA_BLOCKS,
    as_json,
    blocks_of,
    calls_of,
)

MEDIA_TOKENS = 1600
_PER_MESSAGE = 4  # OpenAI's framing: three tokens, and one for the role
_PER_TOOL_CALL = 8
_REPLY_PRIMER = 3
_EXACT_ENCODINGS = {"cl100k_base", "o200k_base", "o200k_harmony"}
_NEWER_THAN_TIKTOKEN = re.compile(r"gpt-[6-9]|codex-|o[3-9](-|$)")
_COUNTED_AS_TOOL_CALLS = {"function_call", "tool_call", "tool_use"}
_OPAQUE_KEYS = {"encrypted_content", "extras", "signature"}


def _count(texts: list[str], encoding: str) -> int:
    import toktok  # tiktoken would download its vocabulary; this one bundles it

    # `truncate` also counts the whole text, without the fixed cost that `batch_count` has per call.
    return sum(toktok.truncate(text, 0, encoding)[1] for text in texts)


def _estimate(texts: list[str]) -> int:
    """Estimate high: other vocabularies are smaller, split digits and know fewer scripts."""
    text = "".join(texts)
    utf8 = text.encode()
    digits = len(utf8) - len(utf8.translate(None, b"0123456789"))
    return ceil(1.25 * _count(texts, "cl100k_base") + 0.6 * digits + 0.4 * (len(utf8) - len(text)))


class TokenCounter:
    """A token counter is exact for the text of OpenAI's models, and estimates high for others."""

    def __init__(
        self, model_name: str, custom: Callable[[list[BaseMessage]], int] | None = None
    ) -> None:
        self.identity: object = custom or model_name
        """Equal for counters that give equal counts."""
        self.per_prompt = 0 if custom else _REPLY_PRIMER
        self._model_name = model_name
        self._custom = custom
        if custom:
            _check(custom)

    def messages(self, messages: Sequence[BaseMessage]) -> int:
        texts = [text for m in messages if (text := m.additional_kwargs.get(KEPT_REASONING))]
        if self._custom:
            return ceil(self._custom([*messages, *map(HumanMessage, texts)])) if messages else 0
        fixed = sum(_collect(message, texts) for message in messages)
        return fixed + self._texts(texts) if messages else 0

    def text(self, text: str) -> int:
        if not text:
            return 0
        return self.messages([HumanMessage(text)]) if self._custom else self._texts([text])

    def cut(self, text: str, tokens: int, keep_end: bool = False) -> str:
        """The text, or as much of its start (and end) as fits in `tokens` along with a mark."""
        shortened, length = text, len(text)
        while length and (count := self.text(shortened)) > tokens:
            length = max(0, int(length * 0.98 * tokens / max(count, 1)))
            end = length // 2 if keep_end else 0
            shortened = text[: length - end] + CUT_MARK + (f"\n{text[-end:]}" if end else "")
        return shortened

    def cut_evenly(self, texts: Sequence[str], tokens: int, keep_end: bool = False) -> list[str]:
        """The texts, with the longest ones cut alike so that together they fit in `tokens`."""
        cut = list(texts)
        for done, at in enumerate(sorted(range(len(cut)), key=lambda at: self.text(texts[at]))):
            cut[at] = self.cut(texts[at], tokens // (len(cut) - done) - 1, keep_end)
            tokens -= self.text(cut[at]) + 1
        return cut

    def _texts(self, texts: list[str]) -> int:
        return _count(texts, self._encoding) if self._encoding else _estimate(texts)

    @cached_property
    def _encoding(self) -> str | None:
        from tiktoken.model import encoding_name_for_model

        name = self._model_name.rpartition("/")[2]
        try:
            encoding = encoding_name_for_model(name)
        except KeyError:
            return "o200k_base" if _NEWER_THAN_TIKTOKEN.match(name) else None
        return encoding if encoding in _EXACT_ENCODINGS else None


def _collect(message: BaseMessage, texts: list[str]) -> int:
    """Add the message's texts to `texts`, and return what the rest of it costs."""
    tokens = _PER_MESSAGE
    for block in blocks_of(message):
        if isinstance(block, str):
            texts.append(block)
        elif (kind := block.get("type")) == "text":
            texts.append(block.get("text") or "")
        elif kind in MEDIA_BLOCKS:
            tokens += MEDIA_TOKENS
        elif kind not in _COUNTED_AS_TOOL_CALLS:
            texts.append(as_json({key: block[key] for key in block if key not in _OPAQUE_KEYS}))
    if message.name:
        texts.append(message.name)
        tokens += 1
    if calls := calls_of(message):
        texts += [as_json([call["name"], call["args"]]) for call in calls]
        tokens += _PER_TOOL_CALL * len(calls)
    return tokens


def _check(custom: Callable[[list[BaseMessage]], int]) -> None:
    try:
        ceil(custom([HumanMessage("Hello")]))
    except (AttributeError, TypeError) as error:
        raise ConfigError(
            "chat_memory.token_counter: must take a list of LangChain messages and return a "
            "number, like the token_counter of trim_messages."
        ) from error
