"""Random sequences of turns, faults and erasures on every store, against a simple model.

Each text carries a tag such as <7>, which tells what turn it came from wherever it shows up.
"""

import asyncio
import itertools
import math
import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from coldagent.testing import tool_call
from tests.support.helpers import KEY, scripted, texts

SETTINGS = [
    {},
    {"max_messages": 4},
    {"max_messages": 8, "evict_to": 2},
    {"max_messages": 4, "keep_messages": 12},
    {"max_messages": 2, "keep_messages": "all"},
    {"max_messages": 4, "recall": True},
    {"max_tokens": 1000},
    {"max_tokens": 1600},
    {"max_tokens": 1000, "keep_messages": 8},
]
USERS, NAMES = ["ada", "bob"], [None, "work"]
PLACES = list(itertools.product(USERS, NAMES))
METER, _ = scripted(memory=None, model_name="gpt-4o")


def tokens(messages):
    return METER.preview([*messages, HumanMessage("x")]).tokens - METER.preview("x").tokens


def tags(messages):
    return set(re.findall(r"<\d+>", " ".join(texts(messages))))


def contents(messages):
    return [
        (m.type, str(m.text), [call["args"] for call in getattr(m, "tool_calls", [])])
        for m in messages
    ]


def result_of(job, words):
    return job + " row" * words


@dataclass
class Turn:
    """What the model means to do for a question, and how far it has got."""

    question: str
    tag: str
    rounds: list[int]
    result_words: int
    answer_words: int
    rounds_run: int = 0
    is_answered: bool = False
    counts_at_most: float = math.inf
    """Half the window of the agent that stored it."""

    @property
    def answer(self):
        return f"{self.tag} Well{' word' * self.answer_words}."

    def calls(self, round_):
        return [
            tool_call("work", job=f"{self.tag} {round_}.{number}", words=self.result_words)
            for number in range(self.rounds[round_])
        ]

    def messages(self):
        messages = [HumanMessage(self.question)]
        for calls in map(self.calls, range(self.rounds_run)):
            messages += [AIMessage("", tool_calls=calls)]
            messages += [
                ToolMessage(result_of(**c["args"]), tool_call_id=c["id"], name="work")
                for c in calls
            ]
        return messages + [AIMessage(self.answer)] * self.is_answered

    def sent(self):
        mark = AIMessage("[This turn was interrupted before its answer.]")
        return self.messages() + [mark] * (not self.is_answered)


@dataclass
class Log:
    """The model of one conversation: its turns, and the retention that is recorded with them."""

    turns: list[Turn] = field(default_factory=list)
    keep: float = 0
    tokens: int = 0

    def messages(self):
        return [message for turn in self.turns for message in turn.messages()]

    def write(self, turn, keys):
        """Returns whether any turn left."""
        if not self.turns or self.turns[-1] is not turn:
            self.turns.append(turn)
        max_tokens = keys.get("max_tokens", 0)
        max_messages = 0 if max_tokens else keys.get("max_messages", 20)
        if stated := keys.get("keep_messages"):
            self.keep, self.tokens = math.inf if stated == "all" else stated, max_tokens
        else:
            self.keep = max(self.keep, math.inf if keys.get("recall") else max_messages)
            self.tokens = max(self.tokens, max_tokens)
        turn.counts_at_most = (
            max(2, (max_messages or self.keep) // 2) if 0 < self.keep < math.inf else math.inf
        )
        kept = max(
            1,
            self.fitting(lambda each: min(len(each.messages()), each.counts_at_most), self.keep),
            self.fitting(lambda each: min(tokens(each.sent()), self.tokens // 2), self.tokens),
        )
        gone, self.turns = self.turns[:-kept], self.turns[-kept:]
        return bool(gone)

    def fitting(self, size, room):
        totals = itertools.accumulate(map(size, reversed(self.turns)))
        return sum(total <= room for total in totals) if room else 0


@dataclass(frozen=True)
class Attempt:
    """One try at a turn. Unless it ends in an answer, it ends after `rounds` more tool rounds."""

    ending: str = "answer"
    rounds: int = 0
    erasure: str | None = None
    """What another agent does to the user during the attempt's last model call."""
    is_async: bool = False
    streams: bool = False


writers = st.integers(0, 2)
places = st.sampled_from(PLACES[:1] * 5 + PLACES)  # one conversation has to grow long
attempts = st.builds(
    Attempt,
    ending=st.sampled_from(["answer", "answer", "failure", "abandoned"]),
    rounds=st.integers(0, 2),
    erasure=st.sampled_from([None] * 10 + ["forget", "clear"]),
    is_async=st.booleans(),
    streams=st.booleans(),
)
tool_rounds = st.one_of(
    st.lists(st.integers(1, 5), max_size=3), st.sampled_from([[1], [16], [8, 8]])
)
result_words, answer_words = st.sampled_from([0, 200]), st.sampled_from([0, 150, 400, 2500])


def take_turn(agent, attempt, *args, **kwargs):
    """The answer, or as much as was read of it."""
    pieces = 1 if attempt.ending == "abandoned" else None

    async def read():
        async with agent.achat_stream(*args, **kwargs) as stream:
            return await anext(stream) if pieces else "".join([each async for each in stream])

    if not (attempt.streams or pieces):
        if attempt.is_async:
            return asyncio.run(agent.achat(*args, **kwargs)).message
        return agent.chat(*args, **kwargs).message
    if attempt.is_async:
        return asyncio.run(read())
    with agent.chat_stream(*args, **kwargs) as stream:
        return "".join(itertools.islice(stream, pieces))


class Conversations(RuleBasedStateMachine):
    def __init__(self, store, name, seen):
        super().__init__()
        self.store, self.name, self.seen = store, name, seen
        self.agents, self.logs = [], {place: Log() for place in PLACES}
        self.new_tags = (f"<{number}>" for number in itertools.count())
        self.runs, self.expected_runs = [], []
        self.latest = None

    @initialize(chosen=st.permutations(SETTINGS))
    def open_agents(self, chosen):
        def work(job: str, words: int) -> str:
            self.runs.append(job)
            return result_of(job, words)

        self.keys = chosen[:3]
        for keys in self.keys:
            agent, _ = scripted(
                lambda prompt: self.reply(prompt),
                memory=self.store | keys,
                model_name="gpt-4o",
                name=self.name,
                tools=[work],
            )
            self.agents.append(agent)

    def teardown(self):
        for agent in self.agents:
            agent.close()

    def new_turn(self, rounds=(), result_words=0, answer_words=0, question=None):
        tag = next(self.new_tags)
        return Turn(question or f"{tag} Why?", tag, list(rounds), result_words, answer_words)

    def erase(self, agent, erasure, user, name):
        if erasure == "forget":
            agent.memory.forget(user)
        else:
            agent.memory.clear(user, name)
        for each in NAMES if erasure == "forget" else [name]:
            self.logs[user, each] = Log()

    def attempt(self, writer, place, turn, attempt):
        log, before = self.logs[place], turn.rounds_run
        last = len(turn.rounds)
        if attempt.ending != "answer":
            last = min(last, before + attempt.rounds)
        prompts = []

        def reply(prompt):
            # Like a real model, it knows only from the prompt which calls it has made already.
            prompts.append(prompt)
            steps = itertools.takewhile(lambda m: m.type != "human", reversed(prompt))
            round_ = sum(step.type == "ai" for step in steps)
            calls = turn.calls(round_) if round_ < len(turn.rounds) else []
            if round_ < last:
                return calls
            if attempt.erasure:
                self.erase(self.agents[writer - 1], attempt.erasure, *place)
            if attempt.ending == "failure":
                return ConnectionError("down")
            return AIMessage(turn.answer, tool_calls=calls)

        self.reply, self.latest = reply, (place, turn)
        fails = attempt.ending == "failure"
        with pytest.raises(ConnectionError, match="down") if fails else nullcontext():
            user, name = place
            said = take_turn(self.agents[writer], attempt, turn.question, user, conversation=name)

        for prompt in prompts:
            allowed = tags([*log.messages(), *turn.messages()]) | {turn.tag}
            assert tags(prompt) <= allowed, "erased text, or another conversation's, was sent"
        if log.turns:
            newest = log.turns[-1].question
            assert newest in " ".join(texts(prompts[0])), "the latest turn was not sent"
        assert len(prompts) == 1 + last - before, "the model did not get the stored steps"

        for round_ in range(before, last):
            self.expected_runs += [call["args"]["job"] for call in turn.calls(round_)]
        turn.rounds_run, turn.is_answered = last, attempt.ending == "answer"
        if turn.is_answered:
            assert said == turn.answer
        if attempt.erasure:
            self.seen["erased while running"] += 1
        elif turn.is_answered or last > before:
            self.seen["trimmed"] += log.write(turn, self.keys[writer])
            self.seen["interrupted"] += not turn.is_answered
            self.seen["continued"] += before > 0

    @rule(
        writer=writers,
        place=places,
        shape=st.tuples(tool_rounds, result_words, answer_words),
        attempt=attempts,
    )
    def ask(self, writer, place, shape, attempt):
        self.attempt(writer, place, self.new_turn(*shape), attempt)

    @rule(
        writer=writers,
        place=places,
        shape=st.tuples(tool_rounds.filter(bool), result_words, answer_words),
        ending=st.sampled_from(["failure", "abandoned"]),
        is_async=st.booleans(),
        retry=st.tuples(writers, attempts),
    )
    def ask_in_vain_and_retry(self, writer, place, shape, ending, is_async, retry):
        """A client's usual way, which single steps would seldom line up."""
        self.attempt(writer, place, self.new_turn(*shape), Attempt(ending, 1, is_async=is_async))
        self.stores_hold_what_the_model_does()
        self.ask_again(*retry)

    @precondition(lambda self: self.latest)
    @rule(writer=writers, attempt=attempts)
    def ask_again(self, writer, attempt):
        place, asked = self.latest
        newest = self.logs[place].turns[-1:]
        if newest and newest[0].question == asked.question and not newest[0].is_answered:
            turn = newest[0]
        else:
            turn = self.new_turn(
                asked.rounds, asked.result_words, asked.answer_words, asked.question
            )
        self.attempt(writer, place, turn, attempt)

    @rule(writer=writers, place=places, lengths=st.lists(answer_words, min_size=2, max_size=6))
    def talk(self, writer, place, lengths):
        for words in lengths:
            self.attempt(writer, place, self.new_turn(answer_words=words), Attempt())

    @rule(writer=writers, place=places)
    def undo(self, writer, place):
        turns = self.logs[place].turns
        removed = self.agents[writer].memory.undo(*place)
        assert contents(removed) == contents(turns.pop().messages() if turns else [])
        if not turns:
            self.logs[place] = Log()

    @rule(
        writer=writers, place=st.sampled_from(PLACES), erasure=st.sampled_from(["clear", "forget"])
    )
    def clear_or_forget(self, writer, place, erasure):
        self.erase(self.agents[writer], erasure, *place)

    @invariant()
    def no_tool_runs_twice_or_after_its_turn_has_ended(self):
        assert sorted(self.runs) == sorted(self.expected_runs)

    @invariant()
    def stores_hold_what_the_model_does(self):
        memory = self.agents[len(self.runs) % 3].memory  # any agent reads all that is kept
        for place, log in self.logs.items():
            held, expected = contents(memory.history(*place).messages), contents(log.messages())
            assert len(held) >= len(expected), f"{place} lost what retention keeps"
            assert len(held) <= len(expected), f"{place} holds more than retention allows"
            assert held == expected, f"{place} does not hold the newest turns, whole and uncut"
        for user in USERS:
            in_use = Counter(name for name in NAMES if self.logs[user, name].turns)
            assert Counter(memory.conversations(user)) == in_use


@pytest.mark.parametrize(
    "kind", ["memory", "redis", "cluster", "postgres", "sqlite", "memcached", "encrypted"]
)
def test_a_store_follows_the_model(request, kind, name):
    if kind == "memory":
        store = {"persistent_store": f"memory://{name}"}
    elif kind == "encrypted":
        store = {"persistent_store": request.getfixturevalue("redis_url"), "encryption_key": KEY}
    else:
        store = {"persistent_store": request.getfixturevalue(f"{kind}_url")}
    numbers, seen = itertools.count(), Counter()

    @seed(kind)  # each store gets other sequences
    def machine():
        return Conversations(store, f"{name}-{next(numbers)}", seen)

    quick = settings(
        max_examples=8,
        stateful_step_count=20,
        phases=[Phase.generate],  # shrinking takes minutes: add Phase.shrink to study a failure
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=quick)
    assert set(+seen) == {"trimmed", "interrupted", "continued", "erased while running"}
