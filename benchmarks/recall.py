"""Evidence coverage, waste, and silence on small talk. See docs/long-conversations.md.

python -m benchmarks.recall FOLDER [--peers POSTGRES_URL]

FOLDER is as benchmarks/conversations.py describes. This uses the weights that ship, so for the
files that they were fitted on, benchmarks/fit_recall.py has the fair figure. The lines of
small_talk.txt are model-written, without sight of recall's word lists.
"""

import argparse
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median

import toktok

from benchmarks.conversations import (
    is_covered,
    load,
    replay,
    set_of,
    unrelated_requests,
    unrelated_to,
)
from benchmarks.recall_peers import langgraph, mem0
from benchmarks.report import table
from coldagent import Agent
from coldagent.testing import ScriptedChatModel

TOKENS = 4000
SMALL_TALK = Path(__file__).with_name("small_talk.txt").read_text("utf-8").splitlines()
MODES = {
    "words": {"scope": "user"},
    "semantic": {"scope": "user", "semantic": True},
    "words, one conversation": {},
    "semantic, one conversation": {"semantic": True},
}


@contextmanager
def ours(recall, user):
    """A function from a message to its prompt, and the seconds that took."""
    model = ScriptedChatModel([], model_name="gpt-4o")
    keys = {"max_tokens": TOKENS, "keep_messages": "all", "recall": recall or True}
    with Agent(chat_model=model, chat_memory=keys) as agent:
        agent.memory.forget("user")
        replay(user, agent.memory, "user", as_one="scope" not in recall)

        def ask(text):
            preview, seconds = timed(agent.preview, text, "user")
            assert preview.tokens <= TOKENS
            return "\n".join(message.text for message in preview.messages), seconds

        yield ask


@contextmanager
def theirs(peer, user):
    """As `ours`. The best results that fit are packed, with nothing spent on dates or frames."""
    lines = [
        f"{each.get('name') or ('Assistant' if at % 2 else 'User')}: {each['text']}\n"
        for conversation in user["conversations"]
        for at, each in enumerate(conversation["messages"])
    ]
    sizes = [count(line) for line in lines]
    with peer(lines) as search:

        def ask(text):
            found, seconds = timed(search, text)
            prompt, left = text, TOKENS - count(text)
            for at in found:
                if sizes[at] <= left:
                    prompt, left = lines[at] + prompt, left - sizes[at]
            return prompt, seconds

        yield ask


def count(text):
    return toktok.truncate(text, 0, "o200k_base")[1]


def timed(function, *args):
    started = time.perf_counter()
    return function(*args), time.perf_counter() - started


def measure(contender, users):
    """Table cells for coverage and time."""
    covered, times = defaultdict(list), []
    for name, user in users.items():
        with contender(user) as ask:
            for asked in user["questions"]:
                prompt, seconds = ask(asked["question"])
                covered[set_of(name)].append(is_covered(user, asked, prompt))
                times.append(1000 * seconds)
    shares = (f"{mean(each):.1%} of {len(each)}" for each in covered.values())
    return [*shares, f"{median(times):.1f}"]


def recalling_small_talk(recall, users):
    """For how many users each line recalls something."""
    lines = Counter()
    for user in users.values():
        with ours(recall, user) as ask:
            lines.update(line for line in SMALL_TALK if "<earlier_in_conversation>" in ask(line)[0])
    return lines


def waste_cell(tokens):
    return f"{median(tokens):,.0f}, {mean(tokens):,.0f}"


def waste(recall, users, requests):
    """For each set of files, the tokens that recall adds to each unrelated request."""
    added = defaultdict(list)
    for name, user in users.items():
        with ours(recall, user) as ask:
            for text in unrelated_to(user, requests):
                added[set_of(name)].append(count(ask(text)[0]) - count(text))
    return added


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", metavar="POSTGRES_URL", help="with pgvector, for Mem0")
    options = parser.parse_args()
    users = load(options.folder)
    for name in "words", "semantic":
        lines = recalling_small_talk(MODES[name], users)
        silent = 1 - lines.total() / (len(SMALL_TALK) * len(users))
        print(f"{name}: {silent:.1%} of small talk recalls nothing. The rest: {dict(lines)}\n")
        added = waste(MODES[name], users, unrelated_requests(options.folder))
        print(table(["waste: median, mean", *added], [[name, *map(waste_cell, added.values())]]))
    contenders = {name: partial(ours, recall) for name, recall in MODES.items()}
    if options.peers:
        contenders["Mem0"] = partial(theirs, partial(mem0, options.peers))
        contenders["LangGraph"] = partial(theirs, langgraph)
    rows = [[name, *measure(contender, users)] for name, contender in contenders.items()]
    print(table(["coverage", *dict.fromkeys(map(set_of, users)), "median ms per query"], rows))


if __name__ == "__main__":
    main()
