"""The `coldagent` command. Each subcommand imports what it needs, so that `--help` is instant."""

import json
import sys

import click

from coldagent.cli import admin, options  # noqa: F401 (admin adds its commands to `memory`)
from coldagent.cli.agents import open_agent, user_id
from coldagent.cli.memory import memory
from coldagent.cli.serve import serve
from coldagent.cli.terminal import error_line


@click.group(commands=[memory, serve], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="coldagent")
def cli() -> None:
    """Chat with an agent, check its file, and manage what it remembers."""


@cli.command()
@click.option("--local", is_flag=True, help="Use a small model on this machine; no key needed.")
@options.config
@options.store
@options.user
@options.conversation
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
        session = Session(agent, user_id(user), conversation)
        for message in messages:
            session.say(message)
        if not messages:
            session.converse()


@cli.command()
@click.option("--offline", is_flag=True, help="List every error; need no secret, reach nothing.")
@click.argument("files", nargs=-1, required=True)
def check(offline: bool, files: tuple[str, ...]) -> None:
    """Validate agent files and reach their stores and MCP servers. Calls no model."""
    from coldagent.agent import Agent
    from coldagent.errors import ColdAgentError, ConfigError

    has_failed = False
    for file in files:
        try:
            if offline:
                Agent.check_file(file)
            else:
                with Agent.from_file(file) as agent:
                    for key, value in agent.check().items():
                        click.echo(f"{key}: {value}")
        except ColdAgentError as error:
            has_failed = True
            if isinstance(error, ConfigError):
                for line in str(error).splitlines():
                    click.echo(error_line(ConfigError(line)), err=True)
            else:
                click.echo(error_line(error), err=True)
        else:
            click.echo(f"{file} is OK")
    if has_failed:
        sys.exit(1)


@cli.command()
def schema() -> None:
    """Print the JSON Schema of agent files."""
    from coldagent.config.file_schema import agent_file_schema

    click.echo(json.dumps(agent_file_schema(), indent=2))


def main() -> None:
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
