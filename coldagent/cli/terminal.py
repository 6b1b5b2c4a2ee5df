"""Printing: Markdown on a terminal, plain text in a pipe."""

from __future__ import annotations

import json
import re
import sys
from typing import TYPE_CHECKING

import click

from coldagent.errors import ColdAgentError, GuardrailError

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from langchain_core.messages import BaseMessage

_SPEAKERS = {"human": "you", "ai": "assistant"}
_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove control codes, with which a model's text could drive the terminal."""
    return _CONTROL_CODES.sub("", text)


def print_reply(pieces: Iterable[str]) -> None:
    if sys.stdout.isatty():
        from coldagent.cli.markdown import print_markdown

        print_markdown(map(printable, pieces))
    else:
        for piece in pieces:
            click.echo(printable(piece), nl=False)
        click.echo()


def print_notice(text: str) -> None:
    click.secho(text, dim=True, err=True)


def print_transcript(messages: Sequence[BaseMessage]) -> None:
    for message in messages:
        calls = [
            f"{c['name']}({json.dumps(c['args'])})" for c in getattr(message, "tool_calls", ())
        ]
        speaker = click.style(f"{_SPEAKERS.get(message.type, message.type)}:", bold=True)
        click.echo(f"{speaker} {printable(' '.join(filter(None, [message.text, *calls])))}")


def error_line(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        text = error.format_message()
    elif isinstance(error, GuardrailError) and error.reason:
        text = f"Blocked: {error.reason}"
    elif isinstance(error, ColdAgentError):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    text = text.replace("needs a user id.", "needs a user id: pass --user.")
    if "Connection" in type(error).__name__:
        text += " Check that the model's server is running, and its base_url."
    return f"Error: {printable(' '.join(text.split()))}"
