"""Recorded conversations, for the benchmarks that take a data folder.

The folder holds one JSON file per conversation: `messages`, which are the user's and the
assistant's texts in turn, and `questions` that each have a `question` and the indices of their
`evidence`.
"""

import json

from langchain_core.messages import AIMessage, HumanMessage


def load(folder):
    """The conversations by name."""
    files = sorted(folder.glob("*.json"))
    if not files:
        raise SystemExit(f"{folder} holds no .json files.")
    return {file.stem: json.loads(file.read_bytes()) for file in files}


def as_messages(texts):
    return [(AIMessage if at % 2 else HumanMessage)(text) for at, text in enumerate(texts)]
