"""Recorded conversations, for the benchmarks that take a data folder.

The folder holds a JSON file for each user, named `<set>-<anything>.json`:

    {"conversations": [{"date": "2023-05-08", "messages": [{"name": "Ada", "text": "..."}]}],
     "questions": [{"question": "...", "evidence": [2]}]}

Messages are the user's and the assistant's in turn, and `name` is optional. `evidence` counts
messages from the start of the file. `unrelated.jsonl` holds a JSON string on each line: a request
that needs nothing of the past.
"""

import json
from datetime import datetime

from langchain_core.messages import AIMessage, HumanMessage


def load(folder):
    """The users by name."""
    files = sorted(folder.glob("*.json"))
    if not files:
        raise SystemExit(f"{folder} holds no .json files.")
    return {file.stem: json.loads(file.read_bytes()) for file in files}


def unrelated_requests(folder):
    return [json.loads(line) for line in (folder / "unrelated.jsonl").read_bytes().splitlines()]


def unrelated_to(user, requests):
    """The requests, or none for a user whose own conversations they were drawn from."""
    return requests if set(requests).isdisjoint(texts_of(user)) else []


def set_of(name):
    return name.partition("-")[0]


def texts_of(user):
    return [message["text"] for each in user["conversations"] for message in each["messages"]]


def as_messages(texts):
    return [(AIMessage if at % 2 else HumanMessage)(text) for at, text in enumerate(texts)]


def replay(user, memory, user_id, as_one=False):
    for number, conversation in enumerate(user["conversations"]):
        messages = [
            (AIMessage if at % 2 else HumanMessage)(each["text"], name=each.get("name"))
            for at, each in enumerate(conversation["messages"])
        ]
        date = conversation.get("date")
        memory.history(user_id, None if as_one else number).add_messages(
            messages, date and datetime.fromisoformat(date)
        )


def is_covered(user, asked, prompt):
    """Whether all of the question's evidence is in the prompt, whole and word for word."""
    texts = texts_of(user)
    return all(texts[at] in prompt for at in asked["evidence"])
