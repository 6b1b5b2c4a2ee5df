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
    """A splitter separates reasoning from answer in a stream, wherever its pieces are cut."""

    def __init__(self) -> None:
        self.is_answering = False
        self._pending = ""
        """Text that may be the start of a tag."""
        self._is_thinking = False
        self._has_thought = False

    def feed(self, piece: str) -> tuple[str, str]:
        """Take the next piece, and give the reasoning and the answer that are now certain."""
        if self.is_answering:
            return "", piece
        text, reasoning = self._pending + piece, ""
        if not self._is_thinking and not self._has_thought:
            start = text.lstrip()
            if _OPEN.startswith(start) and start != _OPEN:
                self._pending = text
                return "", ""
            if start.startswith(_OPEN):
                text, self._is_thinking = start.removeprefix(_OPEN), True
        if self._is_thinking:
            reasoning, closed, text = text.partition(_CLOSE)
            if not closed:  # hold back an ending that may be the start of the closing tag
                partial = next(
                    n for n in range(len(_CLOSE), -1, -1) if reasoning.endswith(_CLOSE[:n])
                )
                self._pending = reasoning[len(reasoning) - partial :]
                return reasoning[: len(reasoning) - partial], ""
            self._is_thinking, self._has_thought = False, True
        if self._has_thought:
            text = text.lstrip()
        self._pending = ""
        self.is_answering = bool(text)
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        return (self._pending, "") if self._is_thinking else ("", self._pending)


def answer_in(text: str) -> str:
    splitter = ThinkSplitter()
    return splitter.feed(text)[1] + splitter.finish()[1]


def saved_answer_in(text: str) -> str:
    """An answer that another program saved, without the closed reasoning blocks in front of it.

    Open WebUI writes them as `<details>`, between similar blocks for tool steps, which stay.
    """
    steps, start = "", 0
    while block := _SAVED_BLOCK.match(text, start):
        if block["step"]:
            steps += block[0]
        start = block.end()
    return steps + text[start:]
