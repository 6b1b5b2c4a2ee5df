"""Which of the messages that were found fit in the prompt, and what of a long one."""

from collections import defaultdict
from collections.abc import Iterable

from coldagent.messages.content import CUT_MARK
from coldagent.prompt import framing
from coldagent.prompt.framing import StoredMessage
from coldagent.prompt.tokens import TokenCounter
from coldagent.text.words import folded, query_in, terms_of, words_in

_FRAME_TOKENS, _HEADING_TOKENS = 15, 8
_CHARACTERS_PER_TOKEN_AT_MOST = 8
PASSAGE_TOKENS = 400


def packed(
    found: Iterable[StoredMessage], question: str, tokens: int, counter: TokenCounter
) -> tuple[list[tuple[StoredMessage, str]], str]:
    """The first that fit in `tokens`, with their quotes, and the note that they make."""
    chosen: list[tuple[StoredMessage, str]] = []
    whole = left = tokens - _FRAME_TOKENS
    days = {""}
    for said in found:
        if left < _HEADING_TOKENS:
            break
        quote, cost = _quoted(said, whole, counter)
        if cost > whole // 2:  # it must not crowd out every other
            size = min(whole // 3, PASSAGE_TOKENS)
            if size > left:
                continue
            cost = counter.text(quote := _passage(said, question, size, counter))
        cost += 0 if said.heading in days else _HEADING_TOKENS
        if cost <= left:
            chosen.append((said, quote))
            days.add(said.heading)
            left -= cost
    while (over := counter.text(note := framing.framed_recall(chosen)) - max(0, tokens)) > 0:
        while chosen and over > 0:
            over -= counter.text(chosen.pop()[1])
    return chosen, note


def _quoted(said: StoredMessage, most: int, counter: TokenCounter) -> tuple[str, int]:
    if len(said.text) > most * _CHARACTERS_PER_TOKEN_AT_MOST:
        return "", most
    if not (known := said.counted) or known[0] != counter.identity:
        quote = framing.as_quote([f"{said.speaker}: {said.text}"])
        known = said.counted = counter.identity, quote, counter.text(quote)
    return known[1:]


def _passage(said: StoredMessage, question: str, tokens: int, counter: TokenCounter) -> str:
    """How the message begins, and the part of it that best matches the question."""
    line = f"{said.speaker}: {said.text}"
    quote = counter.cut(line[: tokens * _CHARACTERS_PER_TOKEN_AT_MOST] + CUT_MARK, tokens)
    quarter = max(1, (len(quote) - len(CUT_MARK)) // 4)
    start = _best_start(line, quarter, set(terms_of(words_in(query_in(question))))) - quarter // 2
    if start >= quarter + quarter // 2:  # or it is there already
        passage = line[start : start + 8 * quarter]
        quote = counter.cut(f"{line[:quarter]}{CUT_MARK}\n{passage}", tokens)
    return framing.as_quote([quote])


def _best_start(text: str, length: int, terms: set[str]) -> int:
    """A term counts for more, the fewer passages hold it."""
    starts = range(0, len(text), length)
    # They overlap, or a word that lies across two would be in neither.
    passages = [(at, folded(text[at : at + length + length // 4])) for at in starts]
    scores: dict[int, float] = defaultdict(float)
    for term in sorted(terms):
        root = term.removesuffix("i") or term  # the stem of "penalty" is "penalti"
        hits = [at for at, passage in passages if root in passage]
        for at in hits:
            scores[at] += 1 / len(hits)
    return max(starts, key=scores.__getitem__)
