"""The options that several commands share."""

import click

config = click.option("--config", metavar="FILE", help="An agent file: YAML, TOML or JSON.")
store = click.option("--store", metavar="NAME|URL", help="Such as sqlite:///chats.db.")
user = click.option("--user", metavar="ID", help="Whose memory; by default, the anonymous one.")
conversation = click.option("--conversation", metavar="NAME", help="One of the user's.")
