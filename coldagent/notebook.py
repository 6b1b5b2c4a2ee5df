"""How objects look in a notebook. Text from users and models is escaped and loads nothing."""

from __future__ import annotations

import json
import time
from datetime import datetime
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

    from langchain_core.messages import BaseMessage
    from markdown_it import MarkdownIt

MAX_SHOWN_CHARACTERS = 20_000
MAX_SHOWN_MESSAGES = 200
_MAX_CELL_CHARACTERS = 500
_REDRAW_SECONDS = 0.1
# Translucent colours over the notebook's own work in light and dark themes alike.
_ROLES = {
    "system": ("System", "150,150,150"),
    "human": ("User", "66,133,244"),
    "ai": ("Assistant", "52,168,83"),
    "tool": ("Tool", "240,160,0"),
}
_PARTS = {
    "persona": "150,150,150",
    "facts": "214,92,170",
    "summary": "150,110,230",
    "window": "66,133,244",
    "passages": "0,172,193",
    "recalled": "52,168,83",
    "tools": "240,160,0",
    "question": "229,83,61",
}
_CELL = "text-align:left;vertical-align:top;padding:2px 6px"
_SMALL = "font-size:.85em;opacity:.75"
_VERBATIM = "white-space:pre-wrap;overflow-wrap:anywhere"


def response_html(
    text: str, *, is_data: bool, calls: Sequence[str], sources: Sequence[str], caption: str
) -> str:
    """`calls` come from `call_html`; the rest is text."""
    cards = "".join(_card("system", _plain(source)) for source in sources)
    return _frame(
        *calls,
        _plain(text) if is_data else _markdown(text),
        _details(f"{len(sources)} retrieved", cards) if cards else "",
        _caption(caption),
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


def preview_html(
    sections: Sequence[tuple[str, BaseMessage]],
    parts: Mapping[str, int],
    left_out: Sequence[str],
    tokens: int,
    limit: int | None,
) -> str:
    """`sections` are the prompt's pieces in order, each with the name of its part."""
    whole = max(limit or 0, tokens, 1)
    bar = legend = ""
    for part, count in parts.items():
        colour = f"rgb({_PARTS[part]})"
        bar += f'<div style="width:{100 * count / whole:.1f}%;background:{colour}"></div>'
        legend += (
            '<span style="margin-right:1em;display:inline-block">'
            f'<span style="color:{colour}">■</span> {part} {count:,}</span> '
        )
    track = "display:flex;height:12px;margin:4px 0;background:rgba(150,150,150,.2)"
    cards = []
    for part, message in sections:
        speaker, _ = _ROLES.get(message.type, _ROLES["system"])
        cards.append(_box(_PARTS[part], _caption(f"{part} · {speaker}") + _body(message)))
    if (hidden := len(cards) - MAX_SHOWN_MESSAGES) > 0:  # the first and last parts stay visible
        half = MAX_SHOWN_MESSAGES // 2
        cards[half : half + hidden] = [_caption(f"{hidden:,} messages not shown")]
    return _frame(
        _caption(f"{tokens:,} of {limit:,} tokens" if limit else f"{tokens:,} tokens"),
        f'<div style="{track}">{bar}</div><div style="font-size:.85em">{legend}</div>',
        *map(_caption, left_out),
        *cards,
    )


def table_html(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    heads = "".join(f'<th style="{_CELL}">{escape(name)}</th>' for name in columns)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows[:MAX_SHOWN_MESSAGES])
    hidden = len(rows) - MAX_SHOWN_MESSAGES
    return _frame(
        f'<table style="margin-left:0;font-size:.85em"><thead><tr>{heads}</tr></thead>',
        f"<tbody>{body}</tbody></table>",
        _caption(f"{hidden:,} more rows not shown") if hidden > 0 else "",
    )


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        value = f"{value:%Y-%m-%d %H:%M %Z}"
    text = "" if value is None else _shortened(str(value), _MAX_CELL_CHARACTERS)
    # Short values stay on one line, which leaves the wrapping to the columns of text.
    wrap = f"{_VERBATIM};min-width:12em" if len(text) > 32 else "white-space:nowrap"
    return f'<td style="{_CELL};{wrap}">{escape(text)}</td>'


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
    return _box(colour, _caption(title) + body if titled else body)


def _box(colour: str, body: str) -> str:
    style = f"border-left:3px solid rgb({colour});background:rgba({colour},.09)"
    return f'<div style="{style};padding:4px 10px;margin:4px 0">{body}</div>'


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


def _shortened(text: str, most: int = MAX_SHOWN_CHARACTERS) -> str:
    more = len(text) - most
    return f"{text[:most]}… ({more:,} more characters)" if more > 0 else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
