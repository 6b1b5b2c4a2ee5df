"""Shorthand for the tests."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage

from coldagent import Agent
from coldagent.testing import ScriptedChatModel

ROOT = Path(__file__).parents[2]
KEY = "A" * 43 + "="
OTHER_KEY = "B" * 42 + "A="
COMMAND = [sys.executable, "-W", "error", "-m", "coldagent"]
FILLER = [f"Some idle chatter, part {number}." for number in range(60)]


def scripted(replies=None, *, memory=True, model_name="scripted", **keys):
    """An agent, and the scripted model behind it."""
    model = ScriptedChatModel(replies, model_name=model_name)
    return Agent(chat_model=model, chat_memory=memory, **keys), model


def texts(messages):
    return [str(message.text) for message in messages]


def stored(agent, *ids):
    return texts(agent.memory.history(*ids).messages)


def exchanges(*questions):
    return [m for text in questions for m in (HumanMessage(text), AIMessage(f"re: {text}"))]


def sent(agent, question, *user):
    return "\n".join(texts(agent.preview(question, *user).messages))


def list_facts(prompt):
    return " ".join(dict.fromkeys(re.findall(r"fact\d+", prompt[-1].text)))


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def run_python(code, *args):
    """Run a program in a new interpreter with warnings as errors, and return what it prints."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment())
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def coldagent(*args, stdin="", **variables):
    done = subprocess.run(
        [*COMMAND, *args],
        input=stdin,
        capture_output=True,
        text=True,
        env=environment(**variables),
        timeout=120,
    )
    return done.returncode, done.stdout, done.stderr
