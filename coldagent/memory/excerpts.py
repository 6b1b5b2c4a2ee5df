"""Quoting parts of a turn that is too large to quote whole."""

from collections import defaultdict
from collections.abc import Sequence

from coldagent.memory.tokens import TokenCounter
from coldagent.memory.turns import Turn
from coldagent.memory.words import folded
from coldagent.messages import CUT_MARK


def excerpt(turn: Turn, counter: TokenCounter, tokens: int, terms: Sequence[str] = ()) -> str:
    """How its question and answer begin, and in each the passage that best matches `terms`."""
    parts = turn.beginnings(counter, tokens)
    if terms:
        pairs = zip(turn.brief().lines(), parts, strict=True)
        parts = [_with_best_passage(line, part, terms, counter) for line, part in pairs]
    return "".join(f"{part}\n" for part in parts)


def _with_best_passage(
    text: str, beginning: str, terms: Sequence[str], counter: TokenCounter
) -> str:
    """As many tokens as `beginning`: its first quarter, then the passage with some lead-in."""
    if beginning == text:
        return text
    quarter = len(beginning) // 4
    if (best := _best_passage(text, quarter, terms)) < 2 * quarter:  # it is there already
        return beginning
    start = best - quarter // 2
    passage = text[start : start + 2 * len(beginning)]
    return counter.cut(f"{text[:quarter]}{CUT_MARK}\n{passage}", counter.text(beginning))


def _best_passage(text: str, length: int, terms: Sequence[str]) -> int:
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
