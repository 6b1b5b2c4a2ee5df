"""The interactive chat."""

import json
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from textwrap import shorten

import click

from coldagent.agent import Agent
from coldagent.cli.terminal import (
    error_line,
    print_notice,
    print_reply,
    print_transcript,
    printable,
)
from coldagent.errors import RequestError
from coldagent.messages.content import ran_out_of_tokens
from coldagent.request import RequestLike, UserId
from coldagent.response import PendingCall

_BAR_WIDTH = 30
_HELP = (
    "/new starts a conversation, /undo removes the last turn, /history shows it, "
    "/why explains the last prompt, /exit leaves."
)


@dataclass
class Session:
    """A session sends one user's messages to an agent and prints the replies."""

    agent: Agent
    user: UserId
    conversation: str | None

    def say(self, request: RequestLike | None) -> None:
        while request is not None:
            with self.agent.chat_stream(
                request, self.user, conversation=self.conversation
            ) as reply:
                print_reply(reply)
            if ran_out_of_tokens(reply.response.raw):
                print_notice("The reply was cut off at the model's max_tokens.")
            request = _answers_to(reply.response.pending)

    def converse(self) -> None:
        """Take a turn or a command per line. On a terminal, errors and Ctrl-C end only the turn."""
        if not sys.stdin.isatty():
            for line in iter(sys.stdin.readline, ""):
                if not self._handle(line):
                    return
            return
        with suppress(ImportError):
            import readline  # gives `input` line editing

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        print_notice(_HELP)
        self.say(_answers_to(self.agent.memory.pending(self.user, self.conversation)))
        while True:
            line = ""
            try:
                line = input("> ")
                if not self._handle(line):
                    return
            except KeyboardInterrupt:
                print_notice("Stopped. That reply was not stored." if line else "")
            except EOFError:
                click.echo()
                return
            except Exception as error:
                click.echo(error_line(error), err=True)

    def _handle(self, line: str) -> bool:
        """Run a command or send a message. Return False when the user is leaving."""
        memory = self.agent.memory
        match line.strip():
            case "":
                pass
            case "/exit" | "/quit":
                return False
            case "/help":
                print_notice(_HELP)
            case "/new":
                self.conversation = uuid.uuid4().hex[:8]
                print_notice(f"New conversation: {self.conversation}")
            case "/undo":
                undone = memory.undo(self.user, conversation=self.conversation)
                print_notice("Removed the last turn." if undone else "Nothing to undo.")
            case "/history":
                print_transcript(memory.history(self.user, conversation=self.conversation).messages)
            case "/why":
                self._explain_last_prompt()
            case command if command.startswith("/") and command[1:].isalpha():
                raise RequestError(f"Unknown command. {_HELP}")
            case message:
                self.say(message)
        return True

    def _explain_last_prompt(self) -> None:
        """Prompts are not stored, so this builds the last question's prompt again."""
        turns = self.agent.memory.turns(self.user, self.conversation, limit=1)
        if not turns:
            print_notice("Nothing to explain yet.")
            return
        preview = self.agent.preview(
            turns[0].messages[0], self.user, conversation=self.conversation, replace=turns[0].id
        )
        limit = f" of {preview.max_tokens:,}" if preview.max_tokens else ""
        click.echo(
            f"Asked again now, the last question would send {preview.tokens:,}{limit} tokens."
        )
        for part, tokens in preview.parts.items():
            bar = "#" * round(_BAR_WIDTH * tokens / preview.tokens)
            click.echo(f"  {part:<9}{tokens:>8,} {bar}")
        for hit in preview.recalled:
            click.echo(f"Recalled: {printable(shorten(hit.text, 200))}")
        for sentence in preview.left_out:
            click.echo(sentence)


def _answers_to(pending: list[PendingCall]) -> RequestLike | None:
    """Ask to approve each call, but only on a terminal: a piped line is not an answer."""
    shown = {c.id: printable(f"{c.name}({json.dumps(c.arguments)})") for c in pending}
    if pending and sys.stdin.isatty():
        return {"resume": {id_: click.confirm(f"Run {call}?") for id_, call in shown.items()}}
    for call in shown.values():
        print_notice(f"Waiting for approval: {call}. Open this chat on a terminal to answer.")
    return None
