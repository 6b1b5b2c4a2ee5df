"""`coldagent memory`: the commands that cover every user."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coldagent.cli.agents import open_agent, user_id
from coldagent.cli.memory import command
from coldagent.cli.terminal import print_notice, printable
from coldagent.errors import RequestError, StoreError

if TYPE_CHECKING:
    from coldagent.agent import Agent
    from coldagent.request import UserId

_MAX_FAILURES = 20
_some_users = click.option("--user", "users", metavar="ID", multiple=True, help="Only these.")


@command("users", with_delegates=True)
def list_users(agent: Agent) -> None:
    """The id of each user who has data, here or in a delegate."""
    for user in agent.memory.users():
        click.echo(printable(user))


@command("restore", with_delegates=True)
@click.argument("files", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
def restore(agent: Agent, files: tuple[Path, ...]) -> None:
    """Load files that `export` wrote. It is safe to repeat."""
    _for_each("Restored", list(files), agent.memory.restore, "file")


@command("rekey", with_delegates=True)
@_some_users
@click.option("--from-plain", is_flag=True, help="Also seal what is not encrypted yet.")
def rekey(agent: Agent, users: tuple[str, ...], from_plain: bool) -> None:
    """Seal every user's data with the first encryption_key. It is safe to repeat."""
    _for_each(
        "Resealed", _everyone(agent, users), lambda u: agent.memory.rekey(u, from_plain=from_plain)
    )


@command("copy", with_delegates=True)
@_some_users
@click.option("--to-config", metavar="FILE", help="The agent to copy to; by default, the same.")
@click.option("--to-store", metavar="NAME|URL", help="The store to copy to.")
@click.option("--exact", is_flag=True, help="Also remove there whatever is not here.")
def copy(
    agent: Agent, users: tuple[str, ...], to_config: str | None, to_store: str | None, exact: bool
) -> None:
    """Copy every user to another store or agent. It is safe to repeat."""
    if not to_config and not to_store:
        raise click.UsageError("Say where to, with --to-config or --to-store.")
    config = to_config or click.get_current_context().params["config"]
    with open_agent(config, to_store, memory_only=True, with_delegates=True, creates=True) as to:
        everyone = _everyone(agent, users)
        if exact and not users:  # also remove users who were forgotten since an earlier copy
            everyone = list(dict.fromkeys([*everyone, *to.memory.users()]))
        _for_each(
            "Copied", everyone, lambda u: to.memory.restore(agent.memory.export(u), exact=exact)
        )


def _everyone(agent: Agent, chosen: tuple[str, ...]) -> list[UserId]:
    if chosen:
        return list(chosen)
    if agent.memory.has_anonymous_data:
        return [user_id(None), *agent.memory.users()]
    return list(agent.memory.users())


def _for_each(
    done: str, items: list[Any], work: Callable[[Any], object], noun: str = "user"
) -> None:
    """Call `work` on each item, going on past failures, and print how it went."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    failures = 0
    for item in track(items, f"{noun.title()}s", console=console, disable=not console.is_terminal):
        try:
            work(item)
        except (RequestError, StoreError) as error:
            print_notice(printable(f"{item}: {error}"))
            failures += 1
            if failures == _MAX_FAILURES:
                break
    if failures:
        raise click.ClickException(f"Some {noun}s failed, as listed. Mend that, and run it again.")
    anonymous = user_id(None)  # the anonymous user is not counted
    click.echo(f"{done} {sum(item is not anonymous for item in items):,} {noun}(s).")
