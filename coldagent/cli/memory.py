"""`coldagent memory`: what is stored about one user."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from coldagent.cli import options
from coldagent.cli.agents import open_agent, user_id
from coldagent.cli.terminal import print_notice, print_transcript, printable
from coldagent.errors import StoreError

if TYPE_CHECKING:
    from coldagent.agent import Agent

DEFAULT_CONVERSATION = "(default)"
_NOT_OWN_DATA = {"format", "user_id", "delegates"}  # keys of an export


@click.group()
def memory() -> None:
    """Show, export or forget what is stored about a user; list, copy, restore or rekey users."""


def command(
    name: str, *, with_delegates: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Register a `memory` subcommand, which is passed the agent that its options describe."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @memory.command(name)
        @options.config
        @options.store
        @wraps(function)
        def run(config: str | None, store: str | None, **others: Any) -> None:
            if not config and not store:
                raise click.UsageError("Say where the memory is, with --config or --store.")
            with open_agent(
                config,
                store,
                memory_only=True,
                with_delegates=with_delegates,
                creates=name == "restore",
            ) as agent:
                function(agent, **others)

        return run

    return decorate


@command("list")
@options.user
def list_conversations(agent: Agent, user: str | None) -> None:
    """The user's conversations, most recent first."""
    names = agent.memory.conversations(user_id(user))
    for name in names:
        click.echo(DEFAULT_CONVERSATION if name is None else printable(name))
    if not names:
        print_notice(_nothing_stored(agent, user))


@command("show")
@options.user
@options.conversation
def show(agent: Agent, user: str | None, conversation: str | None) -> None:
    """One conversation's transcript."""
    name = None if conversation == DEFAULT_CONVERSATION else conversation
    messages = agent.memory.history(user_id(user), name).messages
    print_transcript(messages)
    if not messages:
        print_notice(_nothing_stored(agent, user, " in this conversation"))


@command("export", with_delegates=True)
@options.user
def export(agent: Agent, user: str | None) -> None:
    """Everything kept about the user, as JSON."""
    exported = agent.memory.export(user_id(user))
    click.echo(json.dumps(exported, indent=2, ensure_ascii=False))
    if _is_empty(exported):
        print_notice(_nothing_stored(agent, user))


@command("forget", with_delegates=True)
@options.user
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def forget(agent: Agent, user: str | None, yes: bool) -> None:
    """Erase the user's conversations, facts, preferences and persona."""
    found = True
    with suppress(StoreError):  # data that cannot be read can still be erased
        found = not _is_empty(agent.memory.export(user_id(user)))
    if found and not yes and sys.stdin.isatty():
        click.confirm(f"Erase everything about {_who(user)}?", abort=True)
    agent.memory.forget(user_id(user))
    if not found:  # a mistyped user or the wrong agent must not pass for an erasure
        raise click.ClickException(_nothing_stored(agent, user))
    click.echo(f"Forgot {_who(user)}.")


def _is_empty(exported: dict[str, Any]) -> bool:
    if any(value for key, value in exported.items() if key not in _NOT_OWN_DATA):
        return False
    return all(map(_is_empty, exported.get("delegates", {}).values()))


def _who(user: str | None) -> str:
    return "the anonymous user" if user is None else user


def _nothing_stored(agent: Agent, user: str | None, where: str = "") -> str:
    hint = "" if agent.name else " A named agent's memory needs its file: pass --config."
    return f"Nothing is stored for {_who(user)}{where}.{hint}"
