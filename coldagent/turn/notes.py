"""What goes in front of one question and is never stored: retrieved passages and recalled turns.

All of it came from outside the app, so it is sent in the user's role.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from langchain_core.documents import Document

    from coldagent.memory.tokens import TokenCounter
    from coldagent.memory.turns import Turn

from coldagent.memory.excerpts import excerpt
from coldagent.memory.words import terms_of
from coldagent.messages import CUT_MARK, well_formed

_MAX_MISFITS = 20


def passages_note(documents: Sequence[Document]) -> str:
    passages = "".join(f"<passage>\n{each.page_content}\n</passage>\n" for each in documents)
    return well_formed(f"These passages may help you answer.\n{passages}\n") if passages else ""


def fit_passages(
    documents: Sequence[Document], tokens: int, counter: TokenCounter
) -> list[Document]:
    """The passages that fit, in the retriever's order; failing any, the start of the first."""
    kept: list[Document] = []
    left = tokens
    for document in documents:
        if (cost := counter.text(passages_note([document]))) <= left:
            kept.append(document)
            left -= cost
    if kept or not documents:
        return kept
    frame = counter.text(passages_note([documents[0].model_copy(update={"page_content": ""})]))
    start = counter.cut(well_formed(documents[0].page_content), tokens - frame - 2)
    return [] if start == CUT_MARK else [documents[0].model_copy(update={"page_content": start})]


def recalled_note(quotes: Mapping[int, str]) -> str:
    text = "\n".join(quotes[position] for position in sorted(quotes))
    return f"<earlier_in_conversation>\n{text}</earlier_in_conversation>\n\n" if text else ""


def fit_recalled(
    turns: Sequence[Turn], ranking: Iterable[int], query: str, tokens: int, counter: TokenCounter
) -> dict[int, str]:
    """The quotes of the best-ranked turns whose note fits in `tokens`, by position."""
    quotes: dict[int, str] = {}
    room = tokens - counter.text(recalled_note({0: "\n"}))
    left, misfits = room, 0
    for position in ranking:
        turn = turns[position]
        # A turn that could never fit gets half, so that it does not crowd out every other.
        whole, part = turn.tokens(counter) <= room, partial(excerpt, turn, counter, room // 2)
        if (cost := counter.text(turn.quoted if whole else part())) <= left:
            quotes[position] = turn.quoted if whole else part(terms_of(query))
            left -= cost
        elif (misfits := misfits + 1) == _MAX_MISFITS:
            break
    while quotes and counter.text(recalled_note(quotes)) > tokens:
        quotes.popitem()
    return quotes
