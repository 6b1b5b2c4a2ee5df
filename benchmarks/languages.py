"""Recall in seven languages, mixed in one user's history: `python -m benchmarks.languages`.

The sentences are model-written. The history holds the small talk too, so that its words match.
"""

from pathlib import Path

import yaml
from langchain_core.messages import HumanMessage

from coldagent import Agent
from coldagent.testing import ScriptedChatModel

SENTENCES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))


def failures() -> tuple[list[str], list[str]]:
    """The questions whose fact is not among the best three, and the small talk that recalls."""
    agent = Agent(chat_model=ScriptedChatModel(), chat_memory={"recall": {"scope": "user"}})
    facts = [pair for each in SENTENCES.values() for pair in each["facts"]]
    small_talk = [line for each in SENTENCES.values() for line in each["small_talk"]]
    for number, text in enumerate([fact for fact, _ in facts] + small_talk):
        agent.memory.history("ada", number).add_messages([HumanMessage(text)])

    def quoted(question: str) -> list[str]:
        return [hit.text for hit in agent.preview(question, "ada").recalled]

    def best(question: str) -> list[str]:
        return [hit.text for hit in agent.memory.search(question, "ada", limit=3)]

    missed = [asked for fact, asked in facts if fact not in {*quoted(asked)} & {*best(asked)}]
    return missed, list(filter(quoted, small_talk))


if __name__ == "__main__":
    for title, key, failed in zip(
        ("Facts found", "Small talk that recalls nothing"),
        ("facts", "small_talk"),
        failures(),
        strict=True,
    ):
        total = sum(len(each[key]) for each in SENTENCES.values())
        print(f"{title}: {total - len(failed)} of {total}. Not:", *failed, sep="\n  ")
