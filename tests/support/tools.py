"""Tools for the tests' agents."""

import asyncio
import sys
from pathlib import Path

from coldagent import Caller

STDIO = {
    "type": "stdio",
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("mcp_server.py"))],
    "env": {"GREETING": "Hi"},
}


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


async def shout(text: str) -> dict:
    await asyncio.sleep(0)
    return {"loud": text.upper()}


class Orders:
    def status(self, order: str, caller: Caller) -> str:
        """Where an order is."""
        return f"{order} of {caller.user_id}/{caller.conversation} has shipped"

    def refund(self, order: str) -> str:
        return "refunded"

    @property
    def connection(self):
        raise AssertionError("a property must not run")

    def _secret(self):
        return "secret"


def offered(model):
    return {each["function"]["name"]: each["function"] for each in model.tools}


def results(response):
    return [execution.result for execution in response.tool_execution_requests]
