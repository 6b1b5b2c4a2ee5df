"""How objects look in a notebook. Text from users and models is escaped and loads nothing."""

from __future__ import annotations

import json
import time
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

    from langchain_core.messages import BaseMessage
    from markdown_it import MarkdownIt

MAX_SHOWN_CHARACTERS = 20_000
MAX_SHOWN_MESSAGES = 200
_REDRAW_SECONDS = 0.1
# Translucent colours over the notebook's own work in light and dark themes alike.
_ROLES = {
    "system": ("System", "150,150,150"),
    "human": ("User", "66,133,244"),
    "ai": ("Assistant", "52,168,83"),
    "tool": ("Tool", "240,160,0"),
}
_SMALL = "font-size:.85em;opacity:.75"
_VERBATIM = "white-space:pre-wrap;overflow-wrap:anywhere"


def response_html(
    text: str, *, is_data: bool, calls: Sequence[str], sources: Sequence[str], facts: Sequence[str]
) -> str:
    """`calls` come from `call_html`; the rest is text."""
    cards = "".join(_card("system", _plain(source)) for source in sources)
    return _frame(
        *calls,
        _plain(text) if is_data else _markdown(text),
        _details(f"{len(sources)} retrieved", cards) if cards else "",
        _caption(" · ".join(facts)),
    )


def call_html(name: str, arguments: object, result: str, failed: bool) -> str:
    suffix = " failed" if failed else ""
    return _details(f"{name}({_json(arguments)}){suffix}", _plain(result))


def waiting_html(id_: str, name: str, arguments: object) -> str:
    hint = f"Waits for approval. Answer with agent.resume({{{id_!r}: True}}, ...)"
    return _frame(_card("tool", _plain(f"{name}({_json(arguments)})") + _caption(hint)))


def history_html(
    older: Sequence[BaseMessage], window: Sequence[BaseMessage], summary: str | None
) -> str:
    return _frame(
        _details("Summary of earlier turns", _plain(summary)) if summary else "",
        _details(f"{len(older)} kept outside the window", _transcript(older)) if older else "",
        _caption(f"In the window: {len(window)} messages"),
        _transcript(window),
    )


def preview_html(messages: Sequence[BaseMessage], tokens: int, limit: int | None) -> str:
    if not limit:
        return _frame(_caption(f"{tokens:,} tokens"), _transcript(messages))
    share = min(100.0, 100 * tokens / limit)
    bar = (
        '<div style="height:8px;margin:4px 0 8px;background:rgba(150,150,150,.3)">'
        f'<div style="height:8px;width:{share:.0f}%;background:rgb(66,133,244)"></div></div>'
    )
    caption = _caption(f"{tokens:,} of {limit:,} tokens")
    return _frame(caption, bar, _transcript(messages))


def settings_html(title: str, settings: Mapping[str, object]) -> str:
    cell = '<td style="text-align:left">{}</td>'.format
    rows = (f"<tr>{cell(key)}{cell(escape(str(value)))}</tr>" for key, value in settings.items())
    return _frame(f'<b>{title}</b><table style="margin-left:0">', *rows, "</table>")


def show_live(text: str, pieces: Iterable[str], response: Callable[[], object]) -> None:
    """Redraw the cell's output as text arrives, and end with the whole response."""
    from IPython.display import HTML, display

    output, drawn = display(HTML(_frame("…")), display_id=True), 0.0
    ending = "Stopped. This reply was not stored."
    try:
        for piece in pieces:
            text += piece
            if output and time.monotonic() - drawn > _REDRAW_SECONDS:
                output.update(HTML(_frame(_markdown(text))))
                drawn = time.monotonic()
    finally:
        final = response() or HTML(_frame(_markdown(text), _caption(ending)))
        if output:
            output.update(final)
        else:  # a terminal, whose output cannot be redrawn
            print(text)


def _frame(*parts: str) -> str:
    # The classes keep MathJax from running commands in the text, or eating prices.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em">{"".join(parts)}</div>'
    )


def _transcript(messages: Sequence[BaseMessage]) -> str:
    left_out = len(messages) - MAX_SHOWN_MESSAGES
    cards = (_card(m.type, _body(m), titled=True) for m in messages[-MAX_SHOWN_MESSAGES:])
    notice = _caption(f"{left_out:,} earlier messages not shown") if left_out > 0 else ""
    return notice + "".join(cards)


def _body(message: BaseMessage) -> str:
    text = str(message.text)
    blocks = [block for block in message.content if isinstance(block, dict)]
    others = [f"[{block.get('type')}]" for block in blocks if block.get("type") != "text"]
    calls = [f"{c['name']}({_json(c['args'])})" for c in getattr(message, "tool_calls", ())]
    shown = _markdown(text) if message.type == "ai" else _plain(text)
    return shown + "".join(map(_caption, calls or others))


def _card(role: str, body: str, titled: bool = False) -> str:
    title, colour = _ROLES.get(role, _ROLES["system"])
    heading = _caption(title) if titled else ""
    style = f"border-left:3px solid rgb({colour});background:rgba({colour},.09)"
    return f'<div style="{style};padding:4px 10px;margin:4px 0">{heading}{body}</div>'


def _details(summary: str, body: str) -> str:
    return (
        f'<details style="margin:4px 0"><summary style="{_SMALL};cursor:pointer">'
        f"{escape(summary[:200])}</summary>{body}</details>"
    )


def _caption(text: str) -> str:
    return f'<div style="{_SMALL}">{escape(_shortened(text))}</div>'


def _plain(text: str) -> str:
    return f'<div style="{_VERBATIM}">{escape(_shortened(text))}</div>'


def _markdown(text: str) -> str:
    html: str = _renderer().render(_shortened(text))
    return html.replace("<p>", '<p style="margin:.2em 0 .4em">')


@cache
def _renderer() -> MarkdownIt:
    from markdown_it import MarkdownIt

    # An image's URL would be fetched on sight, and could carry the conversation to its host.
    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


def _shortened(text: str) -> str:
    more = len(text) - MAX_SHOWN_CHARACTERS
    return f"{text[:MAX_SHOWN_CHARACTERS]}… ({more:,} more characters)" if more > 0 else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
