"""Fitting recalled messages into their share of the prompt, with excerpts of long ones."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date

from coldagent.messages.content import CUT_MARK
from coldagent.prompt import framing
from coldagent.prompt.framing import StoredMessage
from coldagent.prompt.tokens import TokenCounter
from coldagent.text.words import folded, query_in, terms_of, words_in

_FRAME_TOKENS, _HEADING_TOKENS = 25, 8
_CHARACTERS_PER_TOKEN_AT_MOST = 8
PASSAGE_TOKENS = 400


def packed(
    found: Iterable[StoredMessage], question: str, tokens: int, counter: TokenCounter, today: date
) -> tuple[list[tuple[StoredMessage, str]], str]:
    """The first messages that fit in `tokens`, each with its quote, and their framed text."""
    chosen: list[tuple[StoredMessage, str]] = []
    total = left = tokens - _FRAME_TOKENS
    headings = {""}
    for message in found:
        if left < _HEADING_TOKENS:
            break
        quote, cost = _quoted(message, total, counter)
        if cost > total // 2:  # send an excerpt, to leave room for other messages
            size = min(total // 3, PASSAGE_TOKENS)
            if size > left:
                continue
            quote = _excerpt(message, question, size, counter)
            cost = counter.text(quote)
        if message.heading not in headings:
            cost += _HEADING_TOKENS
        if cost <= left:
            chosen.append((message, quote))
            headings.add(message.heading)
            left -= cost
    # The costs above are estimates, so count the real text and drop quotes until it fits.
    while True:
        text = framing.framed_recall(chosen, today)
        excess = counter.text(text) - max(0, tokens)
        if excess <= 0:
            return chosen, text
        while chosen and excess > 0:
            _, quote = chosen.pop()
            excess -= counter.text(quote)


def _quoted(message: StoredMessage, most: int, counter: TokenCounter) -> tuple[str, int]:
    """The quote and its tokens. A message far longer than `most` is not quoted or counted."""
    if len(message.text) > most * _CHARACTERS_PER_TOKEN_AT_MOST:
        return "", most
    if not (known := message.counted) or known[0] != counter.identity:
        quote = framing.as_quote([f"{message.speaker}: {message.text}"])
        known = message.counted = counter.identity, quote, counter.text(quote)
    return known[1:]


def _excerpt(message: StoredMessage, question: str, tokens: int, counter: TokenCounter) -> str:
    """How the message begins, and the part of it that best matches the question."""
    line = f"{message.speaker}: {message.text}"
    quote = counter.cut(line[: tokens * _CHARACTERS_PER_TOKEN_AT_MOST] + CUT_MARK, tokens)
    quarter = max(1, (len(quote) - len(CUT_MARK)) // 4)
    start = _best_start(line, quarter, set(terms_of(words_in(query_in(question))))) - quarter // 2
    if start >= quarter + quarter // 2:  # an earlier match is in the quote already
        piece = line[start : start + 8 * quarter]
        quote = counter.cut(f"{line[:quarter]}{CUT_MARK}\n{piece}", tokens)
    return framing.as_quote([quote])


def _best_start(text: str, length: int, terms: set[str]) -> int:
    """Where the piece of `text` that best matches `terms` starts. Rare terms count for more."""
    starts = range(0, len(text), length)
    # The pieces overlap, or a word that lies across two would be in neither.
    pieces = [(at, folded(text[at : at + length + length // 4])) for at in starts]
    scores: dict[int, float] = defaultdict(float)
    for term in sorted(terms):
        root = term.removesuffix("i") or term  # the stem of "penalty" is "penalti"
        hits = [at for at, piece in pieces if root in piece]
        for at in hits:
            scores[at] += 1 / len(hits)
    return max(starts, key=scores.__getitem__)
