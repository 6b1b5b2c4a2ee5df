"""What every store must do, as pytest tests that use only the public API."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from coldagent.agent import Agent
from coldagent.errors import ConfigError, StoreError
from coldagent.messages.content import text_of
from coldagent.testing.scripted import ScriptedChatModel, tool_call

Build = Callable[..., Agent]
Call = Callable[..., Any]


class StoreContract:
    """This suite checks that a store behaves as coldagent needs.

    Subclass it as `Test...`, with a `store` fixture that gives a `persistent_store` value.
    """

    history_only = False
    """True for a function that returns LangChain histories: what those cannot do must raise."""
    encryption_key: str | None = None
    """Set it to run the suite on encrypted records."""

    @pytest.fixture
    def build(self, store: object) -> Iterator[Build]:
        """Makes agents that share this test's data, and no other test's."""
        agents: list[Agent] = []
        shared_name = uuid.uuid4().hex

        def build(model: object = None, name: str = "", tools: Any = (), **memory: Any) -> Agent:
            if self.encryption_key:
                memory["encryption_key"] = self.encryption_key
            agent = Agent(
                chat_model=model or ScriptedChatModel(),
                chat_memory={"persistent_store": store, **memory},
                name=shared_name + name,
                tools=tools,
            )
            agents.append(agent)
            return agent

        yield build
        for agent in agents:
            agent.close()

    @pytest.fixture(params=["sync", "async"])
    def call(self, request: pytest.FixtureRequest) -> Call:
        """Calls a method, or its `a`-prefixed form."""

        def call(owner: object, method: str, *args: Any, **kwargs: Any) -> Any:
            if request.param == "sync":
                return getattr(owner, method)(*args, **kwargs)
            return asyncio.run(getattr(owner, f"a{method}")(*args, **kwargs))

        return call

    def test_another_agent_continues_the_conversation(self, build: Build, call: Call) -> None:
        call(build(), "chat", "one", "ada")
        assert _sent(build(), "ada") == ["one", "You said: one"]

    def test_agents_users_and_conversations_stay_apart(self, build: Build, call: Call) -> None:
        odd = ["a", "A", "a:b", "b", "a%3Ab", "{a}", "!anonymous", "a b\n", "é", "*", "../a"]
        triples: list[tuple[str, str, str | None]] = [("", user, None) for user in odd]
        triples += [("", "a", name) for name in odd] + [(":a", "b", None)]
        for number, (name, user, conversation) in enumerate(triples):
            call(build(name=name), "chat", f"#{number}", user, conversation=conversation)
        for number, (name, user, conversation) in enumerate(triples):
            assert _stored(build(name=name), user, conversation)[::2] == [f"#{number}"]
        assert _sent(build()) == []

    def test_any_text_is_stored(self, build: Build, call: Call) -> None:
        text = 'nul\0 "quote" \\ {brace} \r\n\u2028 你好 🧠 {"v":1,"turn":"x","sealed":"y"}'
        call(build(), "chat", text, "ada")
        assert _stored(build(), "ada")[0] == text

    def test_tool_steps_are_replayed(self, build: Build, call: Call) -> None:
        def double(number: int) -> int:
            return 2 * number

        model = ScriptedChatModel([tool_call("double", number=21), "42"])
        call(build(model, tools=[double]), "chat", "Twice 21?", "ada")
        _, asked, result, _, _ = build().preview("next", "ada").messages
        assert isinstance(asked, AIMessage)
        assert asked.tool_calls[0]["args"] == {"number": 21}
        assert (result.type, result.content) == ("tool", "42")

    @pytest.mark.parametrize("limit", [{"max_messages": 5}, {"max_tokens": 40}])
    def test_only_the_window_is_sent_and_kept(self, build: Build, call: Call, limit: Any) -> None:
        agent = build(**limit)
        for number in range(9):
            call(agent, "chat", f"q{number}", "ada")
        assert _sent(agent, "ada")[-2:] == ["q8", "You said: q8"]
        assert len(_sent(agent, "ada")) <= 4
        assert len(_stored(agent, "ada")) == (18 if self.history_only else 4)

    def test_keep_messages_keeps_more_than_is_sent(self, build: Build, call: Call) -> None:
        agent = build(max_messages=2, keep_messages=7)
        for number in range(5):
            call(agent, "chat", f"q{number}", "ada")
        assert _sent(agent, "ada")[::2] == ["q4"]
        assert _stored(agent, "ada")[::2][-3:] == ["q2", "q3", "q4"]
        assert len(_stored(agent, "ada")) == (10 if self.history_only else 6)

    def test_evict_to_cuts_alike_on_every_node(self, build: Build, call: Call) -> None:
        sizes = []
        for number in range(8):
            node = build(max_messages=6, evict_to=2, keep_messages=100)
            call(node, "chat", f"q{number}", "ada")
            sizes.append(len(_sent(node, "ada")))
        assert sizes == [2, 4, 6, 2, 4, 6, 2, 4]

    def test_a_summary_is_kept_and_cleared(self, build: Build, call: Call) -> None:
        memory = {"max_messages": 4, "summarize": {"chat_model": ScriptedChatModel(["the gist"])}}
        for number in range(3):
            call(build(**memory), "chat", f"q{number}", "ada")
        assert "the gist" in _sent(build(**memory), "ada")[0]
        call(build().memory, "clear", "ada")
        assert text_of(build(**memory).preview("next", "ada").messages[0]) == "next"

    def test_recall_finds_an_old_turn(self, build: Build, call: Call) -> None:
        agent = build(max_messages=2, recall=True)
        for text in "My cat is Miso", "filler", "padding":
            call(agent, "chat", text, "ada")
        assert "My cat is Miso" in text_of(call(agent, "preview", "Which cat?", "ada").messages[-1])

    @pytest.mark.parametrize("limit", [{"max_messages": 100}, {"max_tokens": 4000}])
    def test_overlapping_turns_are_all_stored_unmixed(self, build: Build, limit: Any) -> None:
        agent, questions = build(**limit), [f"q{number}" for number in range(24)]
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda text: agent.chat(text, "ada"), questions[:12]))

        async def together() -> None:
            await asyncio.gather(*(agent.achat(text, "ada") for text in questions[12:]))

        asyncio.run(together())
        stored = _stored(agent, "ada")
        assert sorted(stored[::2]) == sorted(questions)
        assert stored[1::2] == [f"You said: {question}" for question in stored[::2]]

    def test_history_takes_messages_in_order(self, build: Build, call: Call) -> None:
        history = build().memory.history("ada")
        call(history, "add_messages", [HumanMessage("a"), AIMessage("b"), HumanMessage("c")])
        history.add_ai_message("d")
        assert list(map(text_of, asyncio.run(history.aget_messages()))) == list("abcd")
        assert _sent(build(max_messages=3), "ada") == ["c", "d"]

    def test_clear_removes_one_conversation(self, build: Build, call: Call) -> None:
        agent = build()
        agent.chat("one", "ada")
        agent.chat("two", "ada", conversation="work")
        call(agent.memory, "clear", "ada")
        assert (_stored(agent, "ada"), len(_stored(agent, "ada", "work"))) == ([], 2)

    def test_undo_removes_the_latest_turn(self, build: Build, call: Call) -> None:
        agent = build()
        agent.chat("one", "ada")
        agent.chat("two", "ada")
        if self._is_unsupported(lambda: call(agent.memory, "undo", "ada")):
            return
        assert text_of(call(agent.memory, "undo", "ada")[0]) == "two"
        assert _sent(agent, "ada") == ["one", "You said: one"]
        assert [len(call(agent.memory, "undo", "ada")) for _ in range(2)] == [2, 0]
        assert agent.memory.conversations("ada") == []

    def test_undo_keeps_the_summary_of_older_turns(self, build: Build, call: Call) -> None:
        agent = build(max_messages=2, summarize={"chat_model": ScriptedChatModel(["the gist"])})
        agent.chat("one", "ada")
        agent.chat("two", "ada")
        if self._is_unsupported(lambda: call(agent.memory, "undo", "ada")):
            return
        call(agent.memory, "undo", "ada")
        (kept,) = agent.memory.export("ada")["conversations"]
        assert (kept["summary"], kept["messages"]) == ("the gist", [])
        agent.chat("three", "ada")
        assert "the gist" in _sent(agent, "ada")[0]

    def test_conversations_come_most_recent_first(self, build: Build, call: Call) -> None:
        agent = build()
        for name in "a", None, "b:é", "a":
            agent.chat("hello", "ada", conversation=name)
        if not self._is_unsupported(lambda: call(agent.memory, "conversations", "ada")):
            assert call(agent.memory, "conversations", "ada") == ["a", "b:é", None]

    def test_preferences_and_persona_outlast_history(self, build: Build, call: Call) -> None:
        agent = build()
        if self._is_unsupported(
            lambda: call(agent.preferences, "update", "ada", {"units": "metric"})
        ):
            return
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda key: agent.preferences.update("ada", {key: 1}), "abcd"))
        call(agent.preferences, "update", "ada", {"a": None, "units": "metric"})
        call(agent, "system_message", "Be brief.", "ada")
        agent.memory.clear("ada")
        assert call(build().preferences, "get", "ada") == {
            "units": "metric",
            "b": 1,
            "c": 1,
            "d": 1,
        }
        call(agent.preferences, "clear", "ada")
        assert (_sent(build(), "ada"), _sent(build(), "bob")) == (["Be brief."], [])

    def test_export_then_forget(self, build: Build, call: Call) -> None:
        agent = build()
        for user, name in ("ada", None), ("ada", "work"), ("adam", None):
            agent.chat(f"I am {user}", user, conversation=name)
        if self._is_unsupported(lambda: call(agent.memory, "export", "ada")):
            assert self._is_unsupported(lambda: call(agent.memory, "forget", "ada"))
            return
        agent.preferences.update("ada", {"units": "metric"})
        exported = json.loads(json.dumps(call(agent.memory, "export", "ada")))
        assert [each["name"] for each in exported["conversations"]] == ["work", None]
        assert exported["preferences"] == {"units": "metric"}
        call(agent.memory, "forget", "ada")
        assert agent.memory.export("ada") == {**exported, "preferences": {}, "conversations": []}
        assert (_stored(agent, "ada", "work"), len(_stored(agent, "adam"))) == ([], 2)

    def test_ttl_expires_history_only(self, build: Build) -> None:
        if self.history_only:
            with pytest.raises(ConfigError, match="ttl"):
                build(ttl=1)
            return
        agent = build(ttl=1)
        agent.preferences.update("ada", {"units": "metric"})
        build().chat("lasting", "ada", conversation="kept")
        agent.chat("passing", "ada")
        deadline = time.monotonic() + 10
        while _stored(agent, "ada") and time.monotonic() < deadline:
            time.sleep(0.1)
        assert agent.memory.conversations("ada") == ["kept"]
        assert agent.preferences.get("ada") == {"units": "metric"}

    def _is_unsupported(self, operation: Callable[[], object]) -> bool:
        """On a history-only store, check that the operation raises, and return True."""
        if self.history_only:
            with pytest.raises(StoreError, match="cannot"):
                operation()
        return self.history_only


def _stored(agent: Agent, user: str, conversation: str | None = None) -> list[str]:
    return [text_of(message) for message in agent.memory.history(user, conversation).messages]


def _sent(agent: Agent, *user: str) -> list[str]:
    """The texts that the model would be sent before the next question."""
    return [text_of(message) for message in agent.preview("next", *user).messages[:-1]]
