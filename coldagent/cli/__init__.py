"""The `coldagent` command. Each subcommand imports what it needs, so that `--help` is instant."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from coldagent.cli.agents import open_agent

if TYPE_CHECKING:
    from coldagent.agent import Agent
    from coldagent.request import UserId

_Command = Callable[..., Any]
_config = click.option("--config", metavar="FILE", help="An agent file: YAML, TOML or JSON.")
_store = click.option("--store", metavar="NAME|URL", help="Such as sqlite:///chats.db.")
_user = click.option("--user", metavar="ID", help="Whose memory; by default, the anonymous one.")
_conversation = click.option("--conversation", metavar="NAME", help="One of the user's.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="coldagent")
def cli() -> None:
    """Chat with an agent, check its file, and manage what it remembers."""


@cli.command()
@click.option("--local", is_flag=True, help="Use a small model on this machine; no key needed.")
@_config
@_store
@_user
@_conversation
@click.argument("messages", nargs=-1)
def chat(
    local: bool,
    config: str | None,
    store: str | None,
    user: str | None,
    conversation: str | None,
    messages: tuple[str, ...],
) -> None:
    """Send each message as one turn. With none, chat interactively."""
    if local and config:
        raise click.UsageError("Give either --local or --config.")
    from coldagent.cli.session import Session

    with open_agent(config, store, local=local) as agent:
        session = Session(agent, _id(user), conversation)
        for message in messages:
            session.say(message)
        if not messages:
            session.converse()


@cli.command()
@click.argument("file")
def check(file: str) -> None:
    """Validate an agent file and reach its store and MCP servers. Calls no model."""
    from coldagent.agent import Agent

    with Agent.from_file(file) as agent:
        for key, value in agent.check().items():
            click.echo(f"{key}: {value}")
    click.echo(f"{file} is OK")


@cli.command()
def schema() -> None:
    """Print the JSON Schema of agent files."""
    from coldagent.config.file_schema import agent_file_schema

    click.echo(json.dumps(agent_file_schema(), indent=2))


@cli.group()
def memory() -> None:
    """List, show, export or forget what is stored about a user."""


def _memory_command(name: str) -> Callable[[_Command], click.Command]:
    return lambda function: memory.command(name)(_config(_store(_user(function))))


def _open_memory(config: str | None, store: str | None) -> Agent:
    if not config and not store:
        raise click.UsageError("Say where the memory is, with --config or --store.")
    return open_agent(config, store, memory_only=True)


@_memory_command("list")
def list_conversations(config: str | None, store: str | None, user: str | None) -> None:
    """The user's conversations, most recent first."""
    from coldagent.cli.terminal import printable

    with _open_memory(config, store) as agent:
        for name in agent.memory.conversations(_id(user)):
            click.echo("(default)" if name is None else printable(name))


@_memory_command("show")
@_conversation
def show(config: str | None, store: str | None, user: str | None, conversation: str | None) -> None:
    """One conversation's transcript."""
    from coldagent.cli.terminal import print_transcript

    with _open_memory(config, store) as agent:
        print_transcript(agent.memory.history(_id(user), conversation=conversation).messages)


@_memory_command("export")
def export(config: str | None, store: str | None, user: str | None) -> None:
    """Everything kept about the user, as JSON."""
    with _open_memory(config, store) as agent:
        click.echo(json.dumps(agent.memory.export(_id(user)), indent=2, ensure_ascii=False))


@_memory_command("forget")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def forget(config: str | None, store: str | None, user: str | None, yes: bool) -> None:
    """Erase the user's conversations, preferences and persona."""
    with _open_memory(config, store) as agent:
        who = "the anonymous user" if user is None else user
        if not yes and sys.stdin.isatty():
            click.confirm(f"Erase everything about {who}?", abort=True)
        agent.memory.forget(_id(user))
    click.echo(f"Forgot {who}.")


def _id(user: str | None) -> UserId:
    from coldagent.request import OMITTED

    return OMITTED if user is None else user


def main() -> None:
    from coldagent.cli.terminal import error_line

    try:
        cli(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        click.echo(error_line(error), err=True)
        sys.exit(getattr(error, "exit_code", 1))
