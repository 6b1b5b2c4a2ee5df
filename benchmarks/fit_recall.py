"""Fit recall's weights, and measure them on files that took no part in the fit.

python -m benchmarks.fit_recall FOLDER [--save]

FOLDER is as benchmarks/conversations.py describes. Each file is measured with weights that were
fitted on the others. `--save` then writes the weights that all the files give.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
from scipy.optimize import minimize

from benchmarks.conversations import is_covered, load, replay, set_of, texts_of
from benchmarks.report import table
from coldagent import Agent
from coldagent.flow import run
from coldagent.recall import ranking
from coldagent.recall.signals import Question
from coldagent.testing import ScriptedChatModel

SHRINKAGE = 0.002


def remembering(user, semantic):
    recall = {"scope": "user", "semantic": semantic}
    model = ScriptedChatModel([], model_name="gpt-4o")
    agent = Agent(chat_model=model, chat_memory={"max_tokens": 4000, "recall": recall})
    agent.memory.forget("user")
    replay(user, agent.memory, "user")
    return agent


def examples(user, agent):
    """For each question, the candidates' signals by name, and which of them are evidence."""
    history, texts, found = agent.memory.history("user"), texts_of(user), []

    def record(index, signals):
        evidence = {texts[at] for at in asked["evidence"]}
        labels = np.array([index.messages[id_].text in evidence for id_ in signals.ids], float)
        if labels.any():
            found.append((signals.values, labels))
        return signals.ids[:0]

    for asked in user["questions"]:
        question = Question.of(asked["question"])
        run(history.policy.recall_search.find(history.log, question, record, everywhere=True))
    return found


def fit(by_file):
    """A softmax over each question's candidates. Every set of files counts the same."""
    sizes = Counter(set_of(name) for name, found in by_file.items() for _ in found)
    found = [(*each, sizes[set_of(name)] ** -1) for name in by_file for each in by_file[name]]
    names = list(found[0][0])
    values = np.concatenate([np.array([v[name] for name in names], float).T for v, *_ in found])
    target = np.concatenate([labels * share / labels.sum() for _, labels, share in found])
    shares = np.array([share for *_, share in found])
    lengths = [len(labels) for _, labels, _ in found]
    starts = np.cumsum([0, *lengths[:-1]])

    def loss(weights):
        odds = np.exp(scores := values @ weights)
        totals = np.add.reduceat(odds, starts)
        error = shares @ np.log(totals) - target @ scores + SHRINKAGE * weights @ weights
        expected = odds * np.repeat(shares / totals, lengths)
        return error, (expected - target) @ values + 2 * SHRINKAGE * weights

    weights = minimize(loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def covered(user, agent):
    previews = (agent.preview(asked["question"], "user") for asked in user["questions"])
    prompts = (preview.messages[-1].text for preview in previews)
    return [is_covered(user, *each) for each in zip(user["questions"], prompts, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    users, lines = load(options.folder), []
    for kind in "words", "semantic":
        by_file, results = {}, defaultdict(list)
        for name, user in users.items():
            by_file[name] = examples(user, remembering(user, kind == "semantic"))
        for name, user in users.items():
            ranking.WEIGHTS[kind] = fit({n: found for n, found in by_file.items() if n != name})
            results[set_of(name)] += covered(user, remembering(user, kind == "semantic"))
        ranking.WEIGHTS[kind] = fit(by_file)
        lines.append([kind, *(f"{mean(each):.1%} of {len(each)}" for each in results.values())])
    print(table(["held-out coverage", *results], lines))
    if options.save:
        path = Path(ranking.__file__).with_name("weights.json")
        path.write_text(json.dumps(ranking.WEIGHTS, indent=2) + "\n")


if __name__ == "__main__":
    main()
