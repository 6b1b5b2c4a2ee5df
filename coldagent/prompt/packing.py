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
_PASSAGES = 3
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
    quote = framing.as_quote([f"{message.speaker}: {message.text}"])
    return quote, counter.text(quote)


def _excerpt(message: StoredMessage, question: str, tokens: int, counter: TokenCounter) -> str:
    """How the message begins, and the parts of it that best match the question."""
    line = f"{message.speaker}: {message.text}"
    quote = counter.cut(line[: tokens * _CHARACTERS_PER_TOKEN_AT_MOST] + CUT_MARK, tokens)
    quarter = max(2, (len(quote) - len(CUT_MARK)) // 4)
    matches = _best_starts(line, quarter // 2, set(terms_of(words_in(query_in(question)))))
    if max(matches, default=0) <= 3 * quarter:  # they are all in the quote already
        return framing.as_quote([quote])
    # The start gets a quarter of the room, and the passages share the rest.
    spans, length = [(0, quarter)], 3 * quarter // len(matches)
    for match in sorted(matches):
        start = max(0, match - length // 4)
        if start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], start + length)
        else:
            spans.append((start, start + length))
    pieces = [line[start:end] + (CUT_MARK if end < len(line) else "") for start, end in spans]
    return framing.as_quote(["\n".join(counter.cut_evenly(pieces, tokens))])


def _best_starts(text: str, length: int, terms: set[str]) -> list[int]:
    """Where a few pieces of `text` start, each the best match for the terms that are still left.

    Rare terms count for more.
    """
    # The pieces overlap, or a word that lies across two would be in neither.
    pieces = [(at, folded(text[at : at + length * 3 // 2])) for at in range(0, len(text), length)]
    roots = sorted(term.removesuffix("i") or term for term in terms)  # "penalty" gives "penalti"
    left = [hits for root in roots if (hits := [at for at, piece in pieces if root in piece])]
    starts: list[int] = []
    while left and len(starts) < _PASSAGES:
        scores: dict[int, float] = defaultdict(float)
        for hits in left:
            for at in hits:
                scores[at] += 1 / len(hits)
        starts.append(max(sorted(scores), key=scores.__getitem__))
        left = [hits for hits in left if starts[-1] not in hits]
    return starts
