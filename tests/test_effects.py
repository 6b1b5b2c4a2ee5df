"""A tool runs once, with the right arguments, whatever happens to its turn."""

import asyncio
import gc
import itertools
import json
import os
import time

import pytest
from langchain_core.messages import AIMessage
from langgraph.types import interrupt

from coldagent import RequestError, StoreError
from coldagent.stores.in_process import InProcessStore
from coldagent.testing import ScriptedChatModel, tool_call
from harness import faults, servers
from tests.support.helpers import exchanges, list_facts, scripted, sent, stored
from tests.test_graph_interrupts import graph_of


class Shop:
    def __init__(self):
        self.paid, self.is_down = [], False

    def refund(self, what: str) -> str:
        self.paid.append(what)
        return "Refunded."

    def _reply(self, prompt):
        """Calls `refund` for "Refund ...", and numbers every call 0, as some servers do."""
        asked = max(at for at, message in enumerate(prompt) if message.type == "human")
        question, steps = prompt[asked].text.splitlines()[-1], prompt[asked + 1 :]
        if question.startswith("Refund ") and not steps:
            return {**tool_call("refund", what=question.removeprefix("Refund ")), "id": "call_0"}
        return OSError("down") if self.is_down else "Done."


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def build(store_url, name, shop):
    def build(asks=True, replies=shop._reply, **memory):
        keys = {"needs_approval": "refund"} if asks else {}
        memory = {"persistent_store": store_url, **memory}
        return scripted(replies, memory=memory, name=name, tools=[shop], **keys)[0]

    return build


def calls(agent, user="ada"):
    turns = agent.memory.turns(user)
    return [(call.arguments["what"], call.state) for turn in turns for call in turn.calls]


def questions(agent):
    return [turn.messages[0].text for turn in agent.memory.turns("ada")]


def approve(agent, response, answer=True):
    return agent.resume({call.id: answer for call in response.pending}, "ada")


def test_calls_show_each_state_under_the_id_that_events_give(build):
    agent = build(replies=[[tool_call("refund", what=w) for w in "abc"] + [tool_call("x")], "Ok."])
    one, two, three = agent.chat("Go", "ada").pending
    agent.resume({one.id: True, two.id: "Too much."}, "ada")
    shown = agent.memory.turns("ada")[0].calls
    assert [call.state for call in shown] == ["approved", "declined", "waiting", "failed"]
    assert [call.result for call in shown[:3]] == [None, "Too much.", None]
    events = list(agent.resume_stream({three.id: True}, "ada").events())
    shown = agent.memory.turns("ada")[0].calls
    assert (shown[0].state, shown[0].result) == ("done", "Refunded.")
    assert [e.id for e in events if e.type == "tool_call"] == [one.id, two.id, three.id]


def test_arguments_that_redact_alike_are_different_calls(build, shop):
    alice, bob = (tool_call("refund", what=f"{name}@example.com") for name in ("alice", "bob"))
    agent = build(False, [alice, OSError(), [alice, bob], "Done."], redact=True)
    with pytest.raises(OSError):  # noqa: PT011
        agent.chat("Refund them, says carol@example.com", "ada")
    agent.chat("Refund them, says carol@example.com", "ada")
    assert shop.paid == ["alice@example.com", "bob@example.com"]
    assert calls(agent) == [("[email]", "done")] * 2
    assert "fingerprint" not in json.dumps(agent.memory.export("ada"))


def test_questions_that_redact_alike_are_different_turns(build, shop):
    agent, shop.is_down = build(False, redact=True), True
    for name in "alice", "bob", "bob":
        with pytest.raises(OSError, match="down"):
            agent.chat(f"Refund {name}@example.com", "ada")
    assert shop.paid == ["alice@example.com", "bob@example.com"]


def test_an_edited_calls_id_approves_nothing(build, shop):
    agent = build()
    first = agent.chat("Refund 10", "ada")
    second = agent.chat("Refund 9000", "ada", replace=first.turn_id)
    with pytest.raises(RequestError):
        approve(agent, first)
    assert (shop.paid, calls(agent)) == ([], [("10", "failed"), ("9000", "waiting")])
    approve(agent, second)
    assert calls(agent) == [("9000", "done")]


@pytest.mark.parametrize("memory", [{}, {"redact": True}])
def test_regenerating_a_paid_turn_keeps_the_payment(build, shop, memory):
    agent, question = build(**memory), "Refund a@example.com"
    (call,) = agent.chat(question, "ada").pending
    stream = agent.resume_stream({call.id: True}, "ada")
    next(event for event in stream.events() if event.type == "tool_result")
    stream.stop()
    turn_id = stream.response.turn_id
    insistent = build(replies=[tool_call("refund", what="a@example.com"), "Done."] * 2, **memory)
    for _ in range(2):  # the stopped turn, and then the complete one
        response = insistent.chat(question, "ada", replace=turn_id)
        assert (response.message, response.pending) == ("Done.", [])
        turn_id = response.turn_id
    (turn,) = agent.memory.turns("ada")
    assert ([c.id for c in turn.calls], shop.paid) == ([call.id], ["a@example.com"])


def test_a_payment_stays_when_the_call_of_its_regenerated_turn_is_declined(build):
    agent = build()
    paid = approve(agent, agent.chat("Refund 10", "ada"))
    again = build(replies=[tool_call("refund", what="11")])
    waiting = again.chat("Refund 10", "ada", replace=paid.turn_id)
    assert calls(agent) == [("10", "done"), ("11", "waiting")]
    approve(agent, waiting, False)
    assert (calls(agent), len(questions(agent))) == ([("10", "done"), ("11", "declined")], 1)


def test_an_edit_leaves_a_payment_in_the_transcript_and_the_prompt(build):
    agent = build()
    first = agent.chat("Hello", "ada")
    approve(agent, agent.chat("Refund 10", "ada"))
    assert "Refunded." in str(agent.preview("Hi", "ada", replace=first.turn_id).messages)
    approve(agent, agent.chat("Refund 20", "ada", replace=first.turn_id), False)
    assert calls(agent) == [("10", "done"), ("20", "declined")]
    assert "Refunded." in sent(agent, "Well?", "ada")
    agent.memory.undo("ada"), agent.memory.undo("ada")
    assert stored(agent, "ada") == []


def test_a_killed_process_leaves_a_record_that_its_retry_continues(shared_url, name, shop):
    def build(replies):
        return scripted(replies, memory={"persistent_store": shared_url}, name=name, tools=[shop])[
            0
        ]

    call = tool_call("refund", what="10")
    faults.join([faults.fork(build([call, lambda _: os._exit(0)]).chat, "Refund", "ada")], 30)
    agent = build([call, "Done."])
    agent.chat("Refund", "ada")
    assert (shop.paid, calls(agent), questions(agent)) == ([], [("10", "done")], ["Refund"])


def test_a_round_does_not_start_while_the_store_is_down(shop):
    with servers.Redis() as server:

        def reply(prompt):
            server.do("CONFIG", "SET", "maxmemory", "1")
            return tool_call("refund", what="10")

        agent, _ = scripted(reply, memory={"persistent_store": server.url}, tools=[shop])
        with agent, pytest.raises(StoreError):
            agent.chat("Refund")
    assert shop.paid == []


@pytest.mark.parametrize("question", ["Refund 10", "Hello"])
def test_a_turn_cancelled_once_it_is_stored_is_continued(store_url, name, shop, question):
    async def main():
        async def cancel(response):
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

        handler = {"on_complete_response": cancel}
        keys = {"memory": {"persistent_store": store_url}, "name": name, "tools": [shop]}
        first, _ = scripted(shop._reply, streaming_handler=handler, **keys)
        await asyncio.wait([asyncio.create_task(first.achat(question, "ada"))])
        assert [turn.status for turn in await first.memory.aturns("ada")] == ["interrupted"]
        await scripted(shop._reply, **keys)[0].achat(question, "ada")
        return await first.memory.aturns("ada")

    assert [turn.status for turn in asyncio.run(main())] == ["complete"]
    assert shop.paid == ["10"] * (question != "Hello")


def test_the_same_question_runs_the_tool_again_after_15_minutes(shop, monkeypatch):
    agent, _ = scripted(shop._reply, tools=[shop])
    with agent.chat_stream("Refund 10", "ada") as stream:
        next(stream)
    later = time.time() + 15 * 60 + 1
    monkeypatch.setattr(time, "time", lambda: later)
    agent.chat("Refund 10", "ada")
    assert (shop.paid, len(questions(agent))) == (["10", "10"], 2)


def test_a_call_outlasts_other_users_turns(build, shop):
    agent = build(per_user=False, max_messages=4)
    waiting = agent.chat("Refund 10", "ada")
    for number in range(30):
        agent.chat(f"Hello {number}", "bob")
    assert agent.memory.pending("ada") == waiting.pending
    approve(agent, waiting)
    agent.chat("Hello", "bob")
    assert (shop.paid, len(stored(agent))) == (["10"], 4)


def test_a_retry_outlasts_other_users_turns(build, shop):
    agent, shop.is_down = build(False, per_user=False, max_messages=4), True
    with pytest.raises(OSError, match="down"):
        agent.chat("Refund 10", "ada")
    shop.is_down = False
    for number in range(30):
        agent.chat(f"Hello {number}", "bob")
    agent.chat("Refund 10", "ada")
    assert shop.paid == ["10"]


def test_a_call_outlasts_an_earlier_stream(build, shop):
    agent = build(max_messages=2)
    next(stream := agent.chat_stream("Hello", "ada"))
    waiting = agent.chat("Refund 10", "ada")
    list(stream)
    approve(agent, waiting)
    assert shop.paid == ["10"]


def test_an_edit_that_waits_replaces_all_the_later_turns(build):
    agent = build()
    ids = [agent.chat(f"Hello {number}", "ada").turn_id for number in range(10)]
    approve(agent, agent.chat("Refund 10", "ada", replace=ids[1]))
    assert questions(agent) == ["Hello 0", "Refund 10"]


def test_regenerating_while_a_call_waits_asks_again(build, shop):
    agent = build()
    first = agent.chat("Refund 10", "ada")
    second = agent.chat("Refund 10", "ada", replace=first.turn_id)
    assert (calls(agent), first.pending != second.pending) == ([("10", "waiting")], True)
    approve(agent, second)
    assert (calls(agent), shop.paid) == ([("10", "done")], ["10"])


def test_a_stop_just_after_approving_leaves_the_call_waiting(build, shop):
    agent = build()
    waiting = agent.chat("Refund 10", "ada")
    stream = agent.resume_stream({waiting.pending[0].id: True}, "ada")
    stream.stop()
    assert (stream.response.pending, shop.paid) == (waiting.pending, [])
    approve(agent, waiting)
    assert shop.paid == ["10"]


def test_a_retry_that_overtakes_a_running_call_gets_its_outcome(store_url, name):
    def refund(what: str) -> str:
        assert "outcome is unknown" in agent.chat("Refund", "ada").message
        return "Refunded."

    def reply(prompt):
        return prompt[-1].text if prompt[-1].type == "tool" else tool_call("refund", what="10")

    agent, _ = scripted(reply, memory={"persistent_store": store_url}, name=name, tools=[refund])
    assert agent.chat("Refund", "ada").message == "Refunded."
    assert calls(agent) == [("10", "done")]
    assert stored(agent, "ada")[-1] == "Refunded."


@pytest.mark.parametrize("memory", [True, None])
def test_forget_drops_a_turn_that_a_graph_has_paused(memory):
    def pay(to: str) -> str:
        return interrupt("Sure?")

    def reply(prompt):
        return "Done." if prompt[-1].type == "tool" else tool_call("pay", to="account 4711")

    def copies():
        gc.collect()
        replies = (each for each in gc.get_objects() if type(each) is AIMessage)
        return sum("account 4711" in str(reply.tool_calls) for reply in replies)

    agent, _ = scripted(reply, memory=memory, tools=[pay])
    graph_of(agent)({"messages": ["Pay"]})
    assert copies()
    agent.memory.forget("ada")
    assert not copies()


def test_an_import_is_kept_whole_and_single_turns_are_not(build):
    agent = build()
    agent.memory.history("ada").add_messages(exchanges(*map(str, range(500))))
    agent.chat("Hello", "ada")
    for number in range(30):
        agent.memory.history("bob").add_messages(exchanges(str(number)))
    assert (len(stored(agent, "ada")), len(stored(agent, "bob"))) == (1002, 20)
    bounded = build(keep_messages=40)
    bounded.memory.history("cy").add_messages(exchanges(*map(str, range(500))))
    assert len(stored(bounded, "cy")) == 40


def test_recall_keeps_everything():
    agent, _ = scripted(memory={"recall": True})
    agent.chat("I am allergic to peanuts.")
    for number in range(520):
        agent.memory.history().add_messages(exchanges(f"Chatter {number}"))
    assert "peanuts" in sent(agent, "What am I allergic to?")


@pytest.mark.parametrize("way", ["edit", "undo"])
def test_going_back_leaves_no_turn_out_of_both_summary_and_window(way):
    summary = {"chat_model": ScriptedChatModel(list_facts)}
    memory = {"max_messages": 8, "summarize": summary, "keep_messages": "all"}
    agent, model = scripted(memory=memory)
    ids = [agent.chat(f"fact{number}").turn_id for number in range(100)]
    for _ in range(50 if way == "undo" else 0):
        agent.memory.undo()
    for options in {"replace": ids[50] if way == "edit" else None}, {}:
        agent.chat("next", **options)
        prompt = " ".join(message.text for message in model.prompts[-1]).split()
        assert {word for word in prompt if word.startswith("fact")} == {
            f"fact{n}" for n in range(50)
        }


@pytest.mark.parametrize("question", ["Refund 10", "Hello"])
def test_a_backup_does_not_bring_back_a_call_that_another_turn_has_taken_over(build, question):
    agent = build()
    waiting = agent.chat("Refund 10", "ada")
    backup = agent.memory.export("ada")
    agent.chat(question, "ada", replace=approve(agent, waiting).turn_id)
    agent.memory.restore(backup)
    assert (calls(agent), agent.memory.pending("ada")) == ([("10", "done")], [])


def test_a_cancelled_parent_keeps_what_its_delegates_approved_call_gave(shop):
    async def main():
        def hang(prompt):
            loop.call_soon_threadsafe(turn.cancel)
            time.sleep(0.2)
            return "Late."

        billing, _ = scripted([tool_call("refund", what="10"), hang], name="billing", tools=[shop])
        front, _ = scripted(
            [tool_call("billing", message="Go")], tools=[billing], needs_approval="refund"
        )
        (call,) = (await front.achat("Go")).pending
        loop, turn = asyncio.get_running_loop(), asyncio.create_task(front.aresume({call.id: True}))
        await asyncio.wait([turn])
        return [(call.name, call.state) for call in front.memory.turns()[0].calls]

    assert asyncio.run(main()) == [("billing", "started"), ("refund", "done")]


def test_a_turn_knows_its_own_write_whose_reply_was_lost(shop, monkeypatch):
    write, count = InProcessStore.write, itertools.count(1)

    def lossy(store, address, change):
        applied = yield from write(store, address, change)
        if next(count) == 2:
            raise StoreError("timed out")
        return applied

    monkeypatch.setattr(InProcessStore, "write", lossy)
    agent, _ = scripted(shop._reply, tools=[shop])
    agent.chat("Refund 10", "ada")
    assert stored(agent, "ada") == ["Refund 10", "", "Refunded.", "Done."]
