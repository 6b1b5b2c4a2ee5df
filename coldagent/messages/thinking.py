"""Reasoning that a model writes as `<think>...</think>` in front of its answer."""

import re

_OPEN, _CLOSE = "<think>", "</think>"
_SAVED_BLOCK = re.compile(
    r"""\s*+(?:<(think|thinking)>.*?</\1>"""
    r"""|<details\s[^>]*?\btype=["'](?:reasoning|(?P<step>tool_calls|code_interpreter))["']"""
    r""".*?</details>)\s*""",
    re.DOTALL,
)


class ThinkSplitter:
    """Parts reasoning from answer in the same way, wherever the text is cut into pieces."""

    def __init__(self) -> None:
        self.is_answering = False
        self._held, self._is_thinking, self._has_thought = "", False, False

    def feed(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer that are certain now."""
        if self.is_answering:
            return "", piece
        text, reasoning = self._held + piece, ""
        if not self._is_thinking and not self._has_thought:
            if _OPEN.startswith(start := text.lstrip()) and start != _OPEN:
                self._held = text
                return "", ""
            if start.startswith(_OPEN):
                text, self._is_thinking = start.removeprefix(_OPEN), True
        if self._is_thinking:
            reasoning, closed, text = text.partition(_CLOSE)
            if not closed:
                held = next(n for n in range(len(_CLOSE), -1, -1) if reasoning.endswith(_CLOSE[:n]))
                self._held = reasoning[len(reasoning) - held :]
                return reasoning[: len(reasoning) - held], ""
            self._is_thinking, self._has_thought = False, True
        text, self._held = text.lstrip() if self._has_thought else text, ""
        self.is_answering = bool(text)
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        return (self._held, "") if self._is_thinking else ("", self._held)


def answer_in(text: str) -> str:
    splitter = ThinkSplitter()
    return splitter.feed(text)[1] + splitter.finish()[1]


def saved_answer_in(text: str) -> str:
    """An answer that another program saved, without the closed reasoning blocks in front of it.

    Open WebUI writes them as `<details>`, between similar blocks for tool steps, which stay.
    """
    steps, start = "", 0
    while block := _SAVED_BLOCK.match(text, start):
        steps, start = steps + (block[0] if block["step"] else ""), block.end()
    return steps + text[start:]
