"""A tool that ran is never forgotten or run again, and no interruption wedges a conversation."""

import asyncio
import itertools
import sys
from contextlib import suppress

import anyio
import pytest
from langchain_core.exceptions import ModelError
from langchain_core.messages import HumanMessage

from coldagent import Agent
from coldagent.runtime import on_thread
from coldagent.testing import tool_call
from tests.support.helpers import exchanges, run_python, scripted, sent, stored, texts
from tests.support.provider import PROVIDERS, Reply

ADA = {"configurable": {"session_id": "ada"}}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: str) -> str:
        """Refund an order."""
        paid.append(order)
        return f"Refunded {order}."

    return refund


@pytest.mark.parametrize("request_", ["Refund it", [*exchanges("hi"), HumanMessage("Refund it")]])
def test_retries_and_a_fallback_refund_once(provider, store_url, name, refund, paid, request_):
    call, failure = Reply(calls=[("refund", {"order": "A1"})]), Reply(status=500)
    provider.script(call, failure, call, failure, failure, "Done.")
    memory = {"persistent_store": store_url}
    agent, backup = (
        Agent(chat_model=provider.config(), chat_memory=memory, tools=[refund], name=name)
        for _ in range(2)
    )
    sturdy = agent.with_retry(
        retry_if_exception_type=(ModelError,), wait_exponential_jitter=False
    ).with_fallbacks([backup], exceptions_to_handle=(ModelError,))
    assert sturdy.invoke(request_, ADA).text == "Done."
    assert paid == ["A1"]
    before = [] if isinstance(request_, str) else ["hi", "re: hi"]
    assert stored(agent, "ada") == [*before, "Refund it", "", "Refunded A1.", "Done."]


def test_a_repeated_call_gets_its_own_result_when_the_server_reuses_ids(refund, paid):
    first, second = ({**tool_call("refund", order=order), "id": "call_0"} for order in "AB")
    agent, model = scripted([first, second, OSError(), second, "Done."], tools=[refund])
    with pytest.raises(OSError):  # noqa: PT011
        agent.chat("Refund both")
    agent.chat("Refund both")
    assert (paid, model.prompts[-1][-1].text) == (["A", "B"], "Refunded B.")


def test_another_question_sees_it_and_may_then_ask_for_the_same_call(ask, refund, paid):
    call = tool_call("refund", order="A1")
    agent, model = scripted([call, OSError(), "Yes.", call, "Again."], tools=[refund])
    with pytest.raises(OSError):  # noqa: PT011
        ask(agent, "Refund it", "ada")
    ask(agent, "Did it work?", "ada")
    assert "Refunded A1." in texts(model.prompts[-1])
    ask(agent, "Refund it", "ada")
    assert paid == ["A1", "A1"]


def test_one_member_does_not_continue_anothers_turn(refund, paid):
    call = tool_call("refund", order="mine")
    replies = [call, OSError(), call, "Done."]
    agent, _ = scripted(replies, tools=[refund], memory={"per_user": False})
    with pytest.raises(OSError):  # noqa: PT011
        agent.chat("Refund it", "ada")
    agent.chat("Refund it", "bob")
    assert paid == ["mine", "mine"]


@pytest.mark.parametrize("where", ["reading", "sending"])
def test_a_disconnect_under_a_cancel_scope_is_stored_when_it_ends(store_url, name, refund, where):
    replies = [tool_call("refund", order="A1"), "It is on its way."]
    agent, _ = scripted(replies, tools=[refund], memory={"persistent_store": store_url}, name=name)

    async def serve():
        with anyio.CancelScope() as scope:
            async with agent.achat_stream("Refund it", "ada") as stream:
                async for _ in stream:
                    scope.cancel()
                    if where == "sending":
                        await anyio.sleep_forever()
        assert scope.cancelled_caught
        return texts((await agent.apreview("Did it work?", "ada")).messages)

    assert "Refunded A1." in asyncio.run(serve())


def test_a_stream_that_is_dropped_after_a_tool(refund):
    agent, _ = scripted([tool_call("refund", order="A1"), "It is on its way."], tools=[refund])
    next(agent.chat_stream("Refund it"))
    assert "Refunded A1." in sent(agent, "Did it work?")


@pytest.mark.parametrize("client", PROVIDERS)
@pytest.mark.parametrize("memory", [{}, {"max_tokens": 50_000}])
def test_a_history_that_is_too_long_for_the_provider(provider, client, memory):
    agent = Agent(chat_model=provider.config(client), chat_memory=memory, system_message="Rules.")
    agent.memory.history().add_messages(exchanges(*(f"{n} {'word ' * 100}" for n in range(6))))
    provider.context_characters = 3000
    assert agent.chat("one").message.endswith("one")
    assert "".join(agent.chat_stream("two")).endswith("two")
    assert "Rules." in str(provider.body)
    assert "You said: one" in str(provider.body)
    assert len(stored(agent)) == 16


@pytest.mark.parametrize("client", [name for name in PROVIDERS if name != "ollama"])  # takes no URL
def test_an_old_picture_that_has_expired(provider, client):
    agent, url = Agent(chat_model=provider.config(client), chat_memory=True), provider.picture_url()
    agent.chat(HumanMessage([{"type": "text", "text": "My cat"}, {"type": "image", "url": url}]))
    provider.expired_urls.add(url)
    agent.chat("one")
    list(agent.chat_stream("two"))
    assert "My cat" in str(provider.body)
    assert url in str(agent.memory.history().messages[0].content)


def test_a_result_too_long_for_the_provider_is_cut_and_a_question_is_an_error(provider):
    def read() -> str:
        """Read the file."""
        return "word " * 5000

    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[read])
    provider.context_characters = 3000
    provider.script(Reply(calls=[("read", {})]), "Words.")
    assert agent.chat("Read it").message == "Words."
    with pytest.raises(ModelError):
        agent.chat("word " * 1000)
    agent.chat("Thanks")
    assert stored(agent)[:5] == ["Read it", "", read(), "Words.", "Thanks"]


def interrupted_at(line, work):
    """Whether `work` reached that many lines in stores, caches and locks, and got Ctrl-C there."""
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("in_process.py", "cache.py", "runtime.py")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    with suppress(KeyboardInterrupt):
        work()
    sys.settrace(previous)
    return next(lines) > line


@pytest.mark.parametrize(
    ("work", "after"),
    [
        (lambda agent: agent.chat("c"), ["b", "re: b", "c", "You said: c"]),
        (lambda agent: agent.memory.undo(), ["a", "re: a"]),
        (lambda agent: agent.memory.forget(), []),
    ],
)
def test_ctrl_c_at_any_line_leaves_process_memory_whole_and_unlocked(work, after):
    for line in itertools.count():
        agent, _ = scripted(memory={"max_messages": 4})
        agent.memory.history().add_messages(exchanges("a", "b"))
        was_interrupted = interrupted_at(line, lambda: work(agent))  # noqa: B023
        assert stored(agent) in (["a", "re: a", "b", "re: b"], after)
        on_thread(agent.chat, "d").result(30)
        assert stored(agent)[-2:] == ["d", "You said: d"]
        agent.memory.forget()
        assert stored(agent) == []
        if not was_interrupted:
            break
    assert line > 30


def test_a_sync_tool_that_never_returns_does_not_keep_the_process():
    program = """
        import asyncio, threading
        from coldagent import Agent
        from coldagent.testing import ScriptedChatModel, tool_call

        started = threading.Event()

        def hang() -> str:
            "Never returns."
            started.set()
            threading.Event().wait()

        async def main(calls):
            started.clear()
            agent = Agent(chat_model=ScriptedChatModel([calls]), tools=[hang], chat_memory=True)
            turn = asyncio.create_task(agent.achat("go"))
            await asyncio.to_thread(started.wait)
            turn.cancel()
            await asyncio.wait([turn])
            print("outcome is unknown" in agent.memory.history().messages[-1].text)

        for count in 1, 2:
            asyncio.run(main([tool_call("hang") for _ in range(count)]))
    """
    assert run_python(program).split() == ["True", "True"]


def test_a_retry_in_a_shared_conversation_continues_after_another_users_turn():
    refunds = []

    def refund() -> str:
        refunds.append(1)
        return "refunded"

    script = [tool_call("refund"), OSError("down"), "Hi Bob.", tool_call("refund"), "Done."]
    agent, _ = scripted(script, memory={"per_user": False}, tools=[refund])
    with pytest.raises(OSError, match="down"):
        agent.chat("Refund me", "ada")
    agent.chat("Hello", "bob")
    assert (agent.chat("Refund me", "ada").message, refunds) == ("Done.", [1])
