"""Evidence coverage and the time that recall adds. See docs/long-conversations.md.

python -m benchmarks.recall FOLDER [--embeddings MODEL]

FOLDER is as benchmarks/conversations.py describes.
"""

import argparse
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.conversations import as_messages, load
from benchmarks.report import table
from coldagent import Agent
from coldagent.testing import ScriptedChatModel
from harness import servers
from harness.faults import Forgetful


def coverage(conversations, model_name, **memory):
    covered = []
    for conversation in conversations:
        model = ScriptedChatModel([], model_name=model_name)
        agent = Agent(chat_model=model, chat_memory={"max_tokens": 4000, **memory})
        agent.memory.history().add_messages(as_messages(conversation["messages"]))
        for asked in conversation["questions"]:
            preview = agent.preview(asked["question"])
            assert preview.tokens <= 4000
            prompt = "\n".join(message.text for message in preview.messages)
            covered.append(all(conversation["messages"][at] in prompt for at in asked["evidence"]))
    return f"{statistics.mean(covered):.1%}"


def transcript(conversations, joined):
    """1,000 messages, in which each answer is `joined` recorded ones."""
    texts = cycle(text for each in conversations for text in each["messages"])
    return as_messages(" ".join(islice(texts, joined if at % 2 else 1)) for at in range(1000))


def turn_times(conversations, joined, store, **memory):
    """The first turn's and the median turn's milliseconds, with 1,000 messages kept."""
    questions = [asked["question"] for each in conversations for asked in each["questions"]]
    keys = {"max_tokens": 4000, "keep_messages": 1000, "persistent_store": store, **memory}
    with Agent(chat_model=Forgetful(lambda prompt: "I see."), chat_memory=keys) as agent:
        agent.memory.forget()
        agent.memory.history().add_messages(transcript(conversations, joined))
        times = []
        for question in questions[:100]:
            started = time.perf_counter()
            agent.chat(question)
            times.append(1000 * (time.perf_counter() - started))
    return f"{times[0]:.1f}", f"{statistics.median(times):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--embeddings", metavar="MODEL", help="needs sentence-transformers")
    options = parser.parse_args()
    conversations = list(load(options.folder).values())
    modes = {"window": {}, "`recall: true`": {"recall": True}}
    if options.embeddings:
        from langchain_huggingface import HuggingFaceEmbeddings

        embeddings = HuggingFaceEmbeddings(model_name=options.embeddings)
        modes["with embeddings"] = {"recall": {"embeddings": embeddings}}
    print(sum(len(each["questions"]) for each in conversations), "questions\n")
    lines = [
        [name, *(coverage(conversations, model, **memory) for model in ("gpt-4o", "unknown"))]
        for name, memory in modes.items()
    ]
    print(table(["coverage", "exact counts", "estimated counts"], lines))
    with servers.Redis() as redis:
        lines = [
            [f"{name}, {place}, {size}", *turn_times(conversations, joined, store, **memory)]
            for size, joined in (("as recorded", 1), ("long answers", 15))
            for name, memory in modes.items()
            for place, store in (("in process", "memory://"), ("Redis", redis.url))
        ]
    print(table(["ms per turn", "first", "median"], lines))


if __name__ == "__main__":
    main()
