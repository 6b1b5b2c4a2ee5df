"""Fit recall's ranker and gate, and measure them on files that took no part in the fit.

python -m benchmarks.fit_recall FOLDER [--save]

FOLDER is as benchmarks/conversations.py describes. The files and the unrelated requests are split
into four parts, and each part is measured with weights that were fitted on the other three.
`--save` then writes the weights that all of them give.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from benchmarks.conversations import (
    is_covered,
    load,
    replay,
    set_of,
    texts_of,
    unrelated_requests,
    unrelated_to,
)
from benchmarks.recall import TOKENS, count, waste_cell
from benchmarks.report import table
from coldagent import Agent
from coldagent.flow import run
from coldagent.recall import gate, ranking
from coldagent.recall.signals import Question
from coldagent.testing import ScriptedChatModel

SHRINKAGE, PARTS = 0.002, 4
WASTED_SHARE = 0.19
"""The share of recall's room that the gate gives an unrelated request, on average."""


class Example(NamedTuple):
    """An example is what the ranker and the gate see of one text that one user sends."""

    user: str
    text: str
    evidence: dict
    values: dict | None
    """The candidates' signals, or None for an unrelated request."""
    labels: np.ndarray | None


def remembering(users, kind):
    recall = {"scope": "user", "semantic": kind == "semantic"}
    model = ScriptedChatModel([], model_name="gpt-4o")
    agent = Agent(chat_model=model, chat_memory={"max_tokens": TOKENS, "recall": recall})
    for name, user in users.items():
        agent.memory.forget(name)
        replay(user, agent.memory, name)
    return agent


def examples(agent, name, user, requests):
    history, texts, found = agent.memory.history(name), texts_of(user), []

    def record(index, signals):
        if len(signals.ids):
            wanted = {texts[at] for at in asked["evidence"]}
            labels = np.array([m.text in wanted for m in index.messages.get(signals.ids)], float)
            ranked = (signals.values, labels) if wanted else (None, None)
            evidence = gate.evidence_of(index, question, signals)
            found.append(Example(name, asked["question"], evidence, *ranked))
        return signals.ids[:0]

    unrelated = [{"question": text, "evidence": []} for text in unrelated_to(user, requests)]
    for asked in user["questions"] + unrelated:
        question = Question.of(asked["question"])
        run(history.policy.recall_search.find(history.log, question, record, everywhere=True))
    return found


def shares_of(found):
    """Each example's weight, so that every set's questions, and its requests, count the same."""
    groups = [(set_of(each.user), each.values is None) for each in found]
    sizes = Counter(groups)
    return np.array([1 / sizes[group] for group in groups])


def fit_ranker(found):
    """A softmax over each question's candidates."""
    found = [each for each in found if each.values and each.labels.any()]
    # The root lets a small set of files count for more, without its few questions deciding.
    names, shares = list(found[0].values), np.sqrt(shares_of(found))
    shares *= 2 / shares.sum()
    values = np.concatenate([np.array([each.values[n] for n in names], float).T for each in found])
    lengths = [len(each.labels) for each in found]
    target = np.concatenate([each.labels / each.labels.sum() for each in found])
    target *= np.repeat(shares, lengths)
    starts = np.cumsum([0, *lengths[:-1]])

    def loss(weights):
        odds = np.exp(scores := values @ weights)
        totals = np.add.reduceat(odds, starts)
        error = shares @ np.log(totals) - target @ scores + SHRINKAGE * weights @ weights
        expected = odds * np.repeat(shares / totals, lengths)
        return error, (expected - target) @ values + 2 * SHRINKAGE * weights

    weights = minimize(loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def fit_gate(found):
    """A logistic regression, with its constant then moved to allow `WASTED_SHARE`."""
    names, shares = list(found[0].evidence), shares_of(found)
    values = np.array([list(each.evidence.values()) for each in found])
    is_question = np.array([each.values is not None for each in found])

    def loss(weights):
        scores = values @ weights
        errors = np.logaddexp(0, scores) - is_question * scores
        slope = (shares * (expit(scores) - is_question)) @ values
        return shares @ errors + SHRINKAGE * weights @ weights, slope + 2 * SHRINKAGE * weights

    fitted = minimize(loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    weights = dict(zip(names, fitted.round(2).tolist(), strict=True))
    unrelated = [each.evidence for each in found if each.values is None]

    def excess(constant):
        moved = {**weights, "constant": constant}
        return mean(gate.opening(evidence, moved) for evidence in unrelated) - WASTED_SHARE

    return {**weights, "constant": round(brentq(excess, -50, 50, xtol=0.005), 2)}


def fit(kind, found):
    ranking.WEIGHTS.update({kind: fit_ranker(found), f"{kind}_gate": fit_gate(found)})


def cross_validate(kind, users, requests):
    """Coverage and waste by set of files. It leaves the weights fitted on everything."""
    agent = remembering(users, kind)
    found = [each for name in users for each in examples(agent, name, users[name], requests)]
    covered, added = defaultdict(list), defaultdict(list)

    def prompt(text, name):
        return agent.preview(text, name).messages[-1].text

    for part in range(PARTS):
        names = list(users)[part::PARTS]
        # Requests that follow each other are often on one subject, so they stay in one part.
        texts = requests[part * len(requests) // PARTS : (part + 1) * len(requests) // PARTS]
        fit(kind, [each for each in found if each.user not in names and each.text not in texts])
        for name in names:
            user = users[name]
            for asked in user["questions"]:
                covered[set_of(name)].append(
                    is_covered(user, asked, prompt(asked["question"], name))
                )
            for text in texts if unrelated_to(user, requests) else ():
                added[set_of(name)].append(count(prompt(text, name)) - count(text))
    fit(kind, found)
    return covered, added


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    users, requests = load(options.folder), unrelated_requests(options.folder)
    for kind in "words", "semantic":
        covered, added = cross_validate(kind, users, requests)
        shares = (f"{mean(each):.1%} of {len(each)}" for each in covered.values())
        print(table(["held-out coverage", *covered], [[kind, *shares]]))
        wastes = map(waste_cell, added.values())
        print(table(["held-out waste: median, mean", *added], [[kind, *wastes]]), flush=True)
    if options.save:
        path = Path(ranking.__file__).with_name("weights.json")
        path.write_text(json.dumps(ranking.WEIGHTS, indent=2) + "\n")


if __name__ == "__main__":
    main()
