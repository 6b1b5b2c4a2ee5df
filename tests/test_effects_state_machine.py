"""Random approvals, edits, retries, restores and crashes never repeat a call or lose its record.

A call is known by its arguments: a job, and an address that redaction makes the same as any other.
"""

import asyncio
import itertools
import json
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from coldagent import RequestError, StoreError
from coldagent.flow import arun, either
from coldagent.stores.in_process import InProcessStore
from coldagent.stores.memcached.store import MemcachedStore
from coldagent.stores.redis.store import RedisStore
from coldagent.stores.sql.store import SqlStore
from coldagent.testing import tool_call
from tests.support.helpers import scripted, texts

USERS, DOMAIN, WINDOW = ["ada", "bob"], "@example.com", 6
STORE_TROUBLES = ["killed before", "killed after", "write lost", "reply lost"]
LOSE_OUTCOMES = [*STORE_TROUBLES, "cancelled", "closed"]
TROUBLES = [*LOSE_OUTCOMES, "stopped", "model down", "overtaken"]
ACTIONS = ["retry", "answer", "talk", "regenerate", "edit", "restore", "other user"]


class InjectedError(Exception):
    """The model is down, or the request's process has died."""


@dataclass(frozen=True)
class Question:
    """What a user asks, and the rounds of tools that the model calls for it."""

    number: int
    user: str
    topic: int
    rounds: list[list[str]]

    @property
    def address(self):
        return f"person{self.number}{DOMAIN}"

    @property
    def text(self):
        return f"<{self.user}> Topic {self.topic}, for {self.address}"

    def calls(self, round_):
        for number, tool in enumerate(self.rounds[round_]):
            job = f"{self.topic}.{round_}.{number}"
            if tool == "clerk":
                call = tool_call(tool, message=f"{job} {self.address}")
            else:
                call = tool_call(tool, job=job, to=self.address)
            yield {**call, "id": f"call_{number}"}


@dataclass(frozen=True)
class Way:
    """How a request goes. Its trouble comes at the write, await, event or model call `at`."""

    trouble: str | None = None
    at: int = 0
    is_async: bool = False
    repeats: bool = False
    """The model begins with the first round, even if the prompt shows that it has made it."""
    rival: str = "retry"
    """What the user does meanwhile, if the request is overtaken."""


@dataclass
class Attempt:
    """One request while it runs."""

    question: Question
    way: Way
    overtake: object
    next_round: int | None = None
    has_struck: bool = False
    chances: object = field(default_factory=itertools.count)

    def strikes(self, *troubles):
        is_now = self.way.trouble in troubles and next(self.chances) == self.way.at
        self.has_struck |= is_now
        return is_now

    def check_alive(self):
        if self.has_struck and self.way.trouble.startswith("killed"):
            raise InjectedError


running = ContextVar("running", default=None)


def troubled(write):
    """A store's `write` that brings about the trouble of the request that calls it."""

    def pause():
        return either(lambda: None, partial(asyncio.sleep, 0))

    def troubled_write(*args):
        if not (attempt := running.get()):
            return (yield from write(*args))
        attempt.check_alive()
        trouble = attempt.strikes(*STORE_TROUBLES, "overtaken") and attempt.way.trouble
        if trouble == "overtaken":
            with ThreadPoolExecutor(1) as thread:
                thread.submit(attempt.overtake).result()
        yield from pause()
        applied = trouble not in ("killed before", "write lost") and (yield from write(*args))
        yield from pause()
        attempt.check_alive()
        if trouble in STORE_TROUBLES:
            raise StoreError("The store did not answer.")
        return applied

    return troubled_write


@types.coroutine
def cancelled_at_an_await(work, attempt):
    resume = partial(work.send, None)
    while True:
        try:
            awaited = resume()
        except StopIteration as end:
            return end.value
        if attempt.strikes("cancelled"):
            asyncio.current_task().cancel()
        try:
            resume = partial(work.send, (yield awaited))
        except asyncio.CancelledError as error:
            resume = partial(work.throw, error)


def runs_a_flow(task):
    """A connection pool has tasks too, and those never end."""
    return getattr(task.get_coro(), "cr_code", None) is arun.__code__


def send(agent, method, attempt, *args, **kwargs):
    async def asend():
        await cancelled_at_an_await(getattr(agent, f"a{method}")(*args, **kwargs), attempt)

    async def read():
        async with getattr(agent, f"a{method}_stream")(*args, **kwargs) as stream:
            async for _ in stream.events():
                if attempt.strikes("closed"):
                    break
                if attempt.strikes("stopped"):
                    await stream.stop()

    async def with_its_tasks(work):
        try:
            await work
        finally:
            while flows := list(filter(runs_a_flow, asyncio.all_tasks())):
                await asyncio.wait(flows)

    # A closed sync stream would leave its tools' threads running into the next step.
    trouble = attempt.way.trouble
    if attempt.way.is_async or trouble in ("cancelled", "closed"):
        asyncio.run(with_its_tasks(read() if trouble in ("stopped", "closed") else asend()))
    elif trouble == "stopped":
        with getattr(agent, f"{method}_stream")(*args, **kwargs) as stream:
            for _ in stream.events():
                if attempt.strikes("stopped"):
                    stream.stop()
    else:
        getattr(agent, method)(*args, **kwargs)


def steps_in(prompt):
    return list(itertools.takewhile(lambda m: m.type != "human", reversed(prompt)))[::-1]


def clerk_reply(prompt):
    running.get().check_alive()
    steps = steps_in(prompt)
    if steps and "was not run" not in steps[-1].text:
        return "Seen to."
    job, to = prompt[-len(steps) - 1].text.split()[-2:]
    return {**tool_call("pay", job=job, to=to), "id": "call_0"}


def any_way(random):
    trouble = random.choice([None] * 7 + TROUBLES + ["overtaken"] * 4)
    at = random.randrange(25) if trouble == "cancelled" else random.choice([0, 0, 1, 1, 2, 3])
    return Way(trouble, at, random.random() < 0.5, random.random() < 0.7, random.choice(ACTIONS))


def any_rounds(random):
    sizes = random.choices([1, 1, 2, 3], k=random.randint(1, 2))
    return [random.choices(["pay", "pay", "look", "clerk"], k=size) for size in sizes]


def any_verdicts(random):
    return [random.random() < 0.85 for _ in range(random.randint(1, 4))]


def any_sequel(random):
    return [(action, any_way(random)) for action in random.sample(ACTIONS, 3)]


# Hypothesis's own choices favour the first values, and would leave some troubles out.
ways, rounds, verdicts, sequels = map(
    st.randoms(use_true_random=True).map, [any_way, any_rounds, any_verdicts, any_sequel]
)
users = st.sampled_from(["ada", "ada", "bob"])
back = st.sampled_from([1, 1, 1, 2, 3])


class Shop(RuleBasedStateMachine):
    def __init__(self, url, name, seen):
        super().__init__()
        self.url, self.name, self.seen = url, name, seen
        self.agents, self.questions, self.exports = [], [], []
        self.approved = {}
        """The id under which each call was last approved."""
        self.ran, self.paid, self.leaks = [], [], []
        self.owed = set()
        """The ids of the approved calls that ran, and that the transcript must still have."""
        self.before = {user: [] for user in USERS}
        self.may_lack_outcomes, self.requests_running = False, 0

    @initialize(
        is_shared=st.booleans(),
        keys=st.sampled_from([{}, {}, {"keep_messages": "all"}, {"summarize": True}]),
        clerk_remembers=st.booleans(),
    )
    def open_agents(self, is_shared, keys, clerk_remembers):
        async def pay(job: str, to: str) -> str:
            return await self.run("pay", job, to)

        async def look(job: str, to: str) -> str:
            return await self.run("look", job, to)

        self.is_shared, self.keeps_all = is_shared, "keep_messages" in keys
        memory = {"persistent_store": self.url, "per_user": not is_shared, "max_messages": WINDOW}
        for _ in range(2):  # two processes, each with its own cache
            clerk, _ = scripted(
                clerk_reply,
                memory=memory if clerk_remembers else None,
                name=f"{self.name}-clerk",
                tools=[pay],
            )
            agent, _ = scripted(
                self.reply,
                memory=memory | keys | {"redact": "emails"},
                name=self.name,
                tools=[pay, look, clerk.as_tool(name="clerk")],
                needs_approval="pay",
            )
            self.agents += [agent]
        self.memory, self.in_turn = agent.memory, itertools.cycle(self.agents)

    def teardown(self):
        for agent in self.agents:
            agent.close()

    async def run(self, tool, job, to):
        running.get().check_alive()
        self.ran.append((tool, job, to))
        if tool == "pay":
            self.paid.append(self.approved.get((job, to)))
            self.owed.add(self.paid[-1])
        await asyncio.sleep(0)
        return f"Did {job} for {to}."

    def reply(self, prompt):
        attempt, said = running.get(), " ".join(texts(prompt))
        attempt.check_alive()
        if "You keep the notes" in said:
            self.seen["summarised"] += 1
            return " ".join(f"<{user}>" for user in USERS if f"<{user}>" in said) or "Notes."
        question = attempt.question
        self.leaks += [user for user in USERS if user != question.user and f"<{user}>" in said]
        if attempt.strikes("model down"):
            return InjectedError()
        if attempt.next_round is None:
            made = [call["args"] for m in steps_in(prompt) for call in getattr(m, "tool_calls", [])]
            jobs = [args.get("job") or args["message"] for args in made]
            attempt.next_round = max((int(job.split(".")[1]) + 1 for job in jobs), default=0)
            if attempt.way.repeats and attempt.next_round:
                self.seen["repeated"] += 1
                attempt.next_round = 0
        attempt.next_round += 1
        if attempt.next_round > len(question.rounds):
            return "That is all done."
        return list(question.calls(attempt.next_round - 1))

    def question_of(self, turn):
        return self.questions[turn.metadata["question"]]

    def turns_of(self, user):
        return [turn for turn in self.memory.turns(user) if self.question_of(turn).user == user]

    def new_question(self, user, rounds, topic=None):
        number = len(self.questions)
        self.questions.append(Question(number, user, number if topic is None else topic, rounds))
        return self.questions[-1]

    def may_run_again(self, question, *tools):
        self.ran = [run for run in self.ran if run[0] not in tools or run[2] != question.address]

    def allow_for_a_second_turn(self, turn):
        """A question can have two turns, and one does not know the calls that the other made."""
        question = self.question_of(turn)
        for other in self.turns_of(question.user):
            if other.id != turn.id and other.calls and self.question_of(other) == question:
                self.may_run_again(question, "pay", "look")

    def act(self, action, user, way):
        actions = {
            "retry": partial(self.retry, user, way),
            "answer": partial(self.answer, user, [True] * 3, way),
            "talk": partial(self.talk, user, 3),
            "regenerate": partial(self.regenerate, user, 1, way),
            "edit": partial(self.edit, user, 2, way),
            "restore": partial(self.restore, 1),
            "other user": partial(self.talk, USERS[user == USERS[0]], 4),
        }
        actions[action]()

    def request(self, method, question, way, given, **kwargs):
        attempt = Attempt(
            question, way, partial(self.act, way.rival, question.user, Way(repeats=True))
        )
        other = USERS[question.user == USERS[0]]
        waiting = self.memory.pending(other)
        token = running.set(attempt)
        self.requests_running += 1
        try:
            send(next(self.in_turn), method, attempt, given, question.user, **kwargs)
        except (InjectedError, StoreError, asyncio.CancelledError):
            assert attempt.has_struck
        except RequestError:
            if not (attempt.has_struck and way.trouble in ("overtaken", "reply lost")):
                raise
        finally:
            running.reset(token)
            self.requests_running -= 1
        if way.trouble != "overtaken":
            assert self.memory.pending(other) == waiting, "another user's call stopped waiting"
        self.seen[way.trouble] += attempt.has_struck
        self.may_lack_outcomes |= attempt.has_struck and way.trouble in LOSE_OUTCOMES
        self.check()

    def chat(self, question, way, **kwargs):
        metadata = {"question": question.number}
        self.request("chat", question, way, question.text, metadata=metadata, **kwargs)

    @rule(user=users, rounds=rounds, way=ways)
    def ask(self, user, rounds, way):
        self.chat(self.new_question(user, rounds), way)

    @rule(
        user=users,
        rounds=rounds,
        verdicts=verdicts,
        way=ways,
        sequel=sequels,
        is_late=st.booleans(),
    )
    def ask_answer_and_go_on(self, user, rounds, verdicts, way, sequel, is_late):
        """The usual way, which single steps would seldom line up."""
        self.ask(user, rounds, Way())
        self.export(user)
        if is_late:
            self.act("other user", user, way)
        self.answer(user, verdicts * 2, way)
        for action, its_way in sequel:
            self.act(action, user, its_way)

    @rule(user=users, count=st.integers(1, 4))
    def talk(self, user, count):
        for _ in range(count):
            self.ask(user, [], Way())

    @rule(user=users, verdicts=verdicts, way=ways)
    def answer(self, user, verdicts, way):
        for turn in [turn for turn in self.turns_of(user) if turn.pending][:1]:
            answers = {}
            for call, verdict in zip(turn.pending, verdicts, strict=False):
                assert call.arguments["to"] == self.question_of(turn).address
                answers[call.id] = verdict
                if verdict:
                    self.approved[call.arguments["job"], call.arguments["to"]] = call.id
            self.seen["answered in part"] += len(answers) < len(turn.pending)
            self.seen["answered a delegate"] += any(call.name == "clerk" for call in turn.calls)
            way = Way(way.trouble, way.at, way.is_async, rival=way.rival)
            self.request("resume", self.question_of(turn), way, answers)

    @rule(user=users, way=ways)
    def retry(self, user, way):
        turns = self.turns_of(user)
        newest = max(reversed(turns), key=lambda turn: turn.created_at, default=None)
        if newest and newest.status != "complete":
            self.seen["retried"] += 1
            self.allow_for_a_second_turn(newest)
            self.chat(self.question_of(newest), way)

    @rule(user=users, back=back, way=ways)
    def regenerate(self, user, back, way):
        for turn in self.turns_of(user)[-back:][:1]:
            self.seen["regenerated a payment"] += any(c.id in self.owed for c in turn.calls)
            self.may_run_again(self.question_of(turn), "look")
            self.allow_for_a_second_turn(turn)
            self.chat(self.question_of(turn), way, replace=turn.id)
            if self.requests_running:  # the request that it overtook may be regenerating too
                self.may_run_again(self.question_of(turn), "look")

    @rule(user=users, back=back, way=ways)
    def edit(self, user, back, way):
        """Only the address changes, so the question and its calls redact as the old ones do."""
        for turn in self.turns_of(user)[-back:][:1]:
            self.seen["edited a payment"] += any(call.id in self.owed for call in turn.calls)
            old = self.question_of(turn)
            self.chat(self.new_question(user, old.rounds, old.topic), way, replace=turn.id)

    @rule(user=users)
    def undo(self, user):
        for turn in self.memory.turns(user)[-1:]:
            self.owed -= {call.id for call in turn.calls}
            self.may_run_again(self.question_of(turn), "pay", "look")
            self.memory.undo(user)
            self.check()

    @rule(user=users)
    def export(self, user):
        self.exports.append(self.memory.export(user))

    @rule(back=back)
    def restore(self, back):
        for export in self.exports[-back:][:1]:
            self.seen["restored a waiting call"] += '"waiting"' in json.dumps(export)
            self.memory.restore(export)
            self.may_lack_outcomes = True
            self.check()

    def check(self):
        now = {user: self.memory.turns(user) for user in USERS}
        assert [run for run, count in Counter(self.ran).items() if count > 1] == [], "ran twice"
        assert None not in self.paid, "a call ran with arguments that no one approved"
        assert self.is_shared or not self.leaks, "another user's words were sent"
        self.check_payments_are_listed(now)
        self.check_waiting_calls(now)
        if not (self.may_lack_outcomes or self.requests_running):
            self.check_outcomes(now)
        self.before = now

    def check_payments_are_listed(self, now):
        calls = [call for turns in now.values() for turn in turns for call in turn.calls]
        listed = {call.id for call in calls if call.state in ("started", "done", "failed")}
        for user, before in self.before.items():
            kept = {turn.id for turn in now[user]}
            size = sum(len(turn.messages) for turn in now[user])
            for turn in before:
                if turn.id in kept:  # retention takes only the oldest turns
                    break
                lost = self.owed & {call.id for call in turn.calls} - listed
                if lost and not self.keeps_all and size > WINDOW // 2:  # no turn counts as more
                    self.seen["trimmed a payment"] += 1
                    self.owed -= lost
                    self.may_run_again(self.question_of(turn), "pay", "look")
        assert self.owed - listed == set(), "an approved call ran, and the transcript lacks it"

    def check_outcomes(self, now):
        for turn in itertools.chain(*now.values()):
            for call in turn.calls:
                assert call.state != "started", "a call's outcome was lost"
                assert call.state != "approved" or turn.pending, "an approved call will never run"
                if call.name == "pay":
                    assert (call.state == "done") == (call.id in self.paid)

    def check_waiting_calls(self, now):
        pending = {call.id: call for user in USERS for call in self.memory.pending(user)}
        for call in pending.values():
            assert ("pay", *call.arguments.values()) not in self.ran, "a call that ran waits again"
        calls = [call for turns in now.values() for turn in turns for call in turn.calls]
        shown = {call.id for call in calls if call.state == "waiting" and call.name == "pay"}
        assert shown == set(pending), "a call is shown as waiting, and cannot be answered"
        if not pending:
            stored = json.dumps([self.memory.export(user) for user in USERS])
            assert DOMAIN not in stored, "a real address is stored, and nothing waits"


@pytest.fixture(autouse=True)
def troubled_stores(monkeypatch):
    for store in InProcessStore, RedisStore, SqlStore, MemcachedStore:
        monkeypatch.setattr(store, "write", troubled(store.write))


def explore(url, name, first_seed, examples, situations):
    """Run batches of examples until every one of the situations has come up."""
    numbers, seen = itertools.count(), Counter()
    quick = settings(
        max_examples=examples,
        stateful_step_count=20,
        phases=[Phase.generate],  # shrinking takes minutes: add Phase.shrink to study a failure
        suppress_health_check=list(HealthCheck),
    )
    for batch in range(10):

        @seed(f"{first_seed} {batch}")
        def machine():
            return Shop(url, f"{name}-{next(numbers)}", seen)

        run_state_machine_as_test(machine, settings=quick)
        if not (missing := set(situations) - set(+seen)):
            break
    assert not missing


def test_every_effect_is_accounted_for(name):
    situations = [
        *TROUBLES,
        "answered in part",
        "answered a delegate",
        "retried",
        "repeated",
        "regenerated a payment",
        "edited a payment",
        "trimmed a payment",
        "restored a waiting call",
        "summarised",
    ]
    explore(f"memory://{name}", name, "memory", 40, situations)


@pytest.mark.parametrize("kind", ["redis", "postgres", "sqlite", "memcached"])
def test_every_effect_is_accounted_for_on_a_real_store(request, kind, name):
    url = request.getfixturevalue(f"{kind}_url")
    explore(url, name, kind, 3, ["answered a delegate", "retried"])
