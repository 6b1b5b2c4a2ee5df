"""A reply as Markdown on a terminal, drawn as it arrives."""

from collections.abc import Iterable

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

# Rich's own parser would drop `List<String>` as HTML.
_PARSER = MarkdownIt("js-default", {"html": False})


def print_markdown(pieces: Iterable[str]) -> None:
    console = Console()
    read: list[str] = []

    def last_screenful() -> SegmentLines:
        lines = console.render_lines(_markdown("".join(read)), pad=False)
        return SegmentLines(lines[1 - console.height :], new_lines=True)

    try:
        with Live(
            console=console, get_renderable=last_screenful, refresh_per_second=10, transient=True
        ):
            for piece in pieces:
                read.append(piece)
    finally:
        console.print(_markdown("".join(read)))


def _markdown(text: str) -> Markdown:
    shown = Markdown("", hyperlinks=False)
    shown.parsed = _PARSER.parse(text)
    for token in (child for block in shown.parsed for child in block.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"
    return shown
