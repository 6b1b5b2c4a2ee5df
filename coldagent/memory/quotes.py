"""Text from outside the app, framed so that it cannot pass for anything else.

Passages, summaries and recalled turns are sent in the user's role.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from langchain_core.messages import BaseMessage

from coldagent.memory.turns import Turn
from coldagent.memory.words import folded
from coldagent.messages import text_of, well_formed

_SPEAKERS = {"human": "User", "ai": "Assistant"}
_OUR_TAG = re.compile(
    r"(?i)<(?=\s*+/?\s*+(?:passage|earlier_in_conversation|conversation_summary)\b)"
)
_SPEAKER_LINE = re.compile(
    r"(?<=[\n-\r\x1c-\x1e\x85\u2028\u2029])"
    r"(?=(?:(?i:user|assistant|tool)|[^\S\n-\r]++(?:User|Assistant|Tool))[ \t]*+:)"
)


def _framed(tag: str, text: str) -> str:
    return f"<{tag}>\n{_OUR_TAG.sub('&lt;', text)}</{tag}>\n"


def summary_note(text: str) -> str:
    return _framed("conversation_summary", f"{text}\n") + "\n" if text else ""


def passages_note(texts: Iterable[str]) -> str:
    passages = "".join(_framed("passage", f"{text}\n") for text in texts)
    return well_formed(f"These passages may help you answer.\n{passages}\n") if passages else ""


def recalled_note(quotes: Iterable[str]) -> str:
    text = "\n".join(quotes)
    return _framed("earlier_in_conversation", text) + "\n" if text else ""


def lines_of(messages: Sequence[BaseMessage]) -> list[str]:
    """What each speaker said, not yet safe to send."""
    texts = ((_SPEAKERS.get(m.type, "Tool"), text_of(m)) for m in messages)
    return [f"{speaker}: {text}" for speaker, text in texts if text]


def as_quote(lines: Iterable[str]) -> str:
    return "".join(f"{_SPEAKER_LINE.sub('> ', line)}\n" for line in lines)


def quote(turn: Turn) -> str:
    return turn.memo("quote", None, lambda: as_quote(lines_of(turn.messages)))


def best_passage(text: str, length: int, terms: Sequence[str]) -> int:
    """Where it starts. A term counts for more, the fewer passages hold it."""
    starts = range(0, len(text), length)
    # They overlap, or a word that lies across two would be in neither.
    passages = [(at, folded(text[at : at + length + length // 4])) for at in starts]
    scores: dict[int, float] = defaultdict(float)
    for term in terms:
        hits = [at for at, passage in passages if term in passage]
        for at in hits:
            scores[at] += 1 / len(hits)
    return max(starts, key=scores.__getitem__)
