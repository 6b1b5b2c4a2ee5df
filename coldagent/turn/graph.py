"""LangGraph's `interrupt()` inside a tool.

A resumed graph runs its node again from the start, and answers each `interrupt()` by its position.
So the paused turn must go on with the very calls that asked, and step over the answers that its
finished calls have used.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation.calls import calls_in


def task_in(config: RunnableConfig) -> str | None:
    """The id of this run of a graph node, which is the same before and after a pause."""
    given = config.get("configurable", {})
    return given.get("checkpoint_ns") if "thread_id" in given else None


def thread_in(config: RunnableConfig) -> str:
    thread = config.get("configurable", {}).get("thread_id")
    return "" if thread is None else str(thread)


def is_pause(error: BaseException) -> bool:
    errors = sys.modules.get("langgraph.errors")
    return errors is not None and isinstance(error, errors.GraphInterrupt)


def skip_answers(count: int) -> None:
    from langgraph.errors import GraphInterrupt
    from langgraph.types import interrupt

    for _ in range(count):
        with suppress(GraphInterrupt):  # the waiting call then asks again
            interrupt(None)


def was_paused(steps: Sequence[BaseMessage], task: str | None) -> bool:
    """Whether a call in these steps waits for this task to be resumed."""
    return task is not None and any(call.task == task for call in calls_in(steps))
