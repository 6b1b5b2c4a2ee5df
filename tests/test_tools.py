"""Python tools."""

import asyncio
import json
import threading
from functools import partial
from typing import Annotated

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, tool
from pydantic import AfterValidator, TypeAdapter

from coldagent import Agent, Caller, ConfigError, EmptyReplyError, ToolError
from coldagent.testing import tool_call
from tests.support.helpers import scripted, stored, texts
from tests.support.provider import Reply
from tests.support.tools import Orders, add, offered, results, shout


def test_a_tool_round_is_run_reported_and_stored_as_separate_messages(respond, provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[add, shout])
    provider.script(
        Reply("Let me see. ", [("add", {"a": 2, "b": 3}), ("shout", {"text": "hi"})]), "Five."
    )
    response = respond(agent, "2 + 3?", "ada")
    assert (response.message, response.usage.input_tokens, response.usage.cached_tokens) == (
        "Five.",
        20,
        8,
    )
    first = response.tool_execution_requests[0]
    assert (first.name, first.arguments, first.result) == ("add", {"a": 2, "b": 3}, "5")
    assert stored(agent, "ada") == ["2 + 3?", "Let me see. ", "5", '{"loud": "HI"}', "Five."]


def test_schemas_come_from_signatures_and_docstrings():
    agent, model = scripted(tools=[add, partial(Orders().refund, order="fixed")])
    agent.chat("hi")
    schema = offered(model)["add"]
    assert schema["description"] == "Add two numbers."
    assert schema["parameters"]["properties"]["a"] == {
        "description": "The first.",
        "type": "integer",
    }
    assert schema["parameters"]["required"] == ["a"]
    assert offered(model)["refund"]["parameters"]["properties"] == {}


def test_a_rounds_calls_run_in_parallel(respond):
    both = threading.Barrier(2)

    def meet() -> str:
        both.wait(10)
        return "met"

    agent, _ = scripted([[tool_call("meet"), tool_call("meet")], "done"], tools=[meet])
    assert results(respond(agent, "go")) == ["met", "met"]


def test_async_tools_work_from_sync_code_inside_a_loop_and_inside_one_another():
    inner, _ = scripted(
        [[tool_call("shout", text="deep") for _ in "ab"], "inner done"], tools=[shout]
    )

    async def delegate() -> str:
        return results(inner.chat("go"))[0]

    async def notebook_cell():
        return scripted([tool_call("delegate"), "done"], tools=[delegate])[0].chat("go")

    assert results(asyncio.run(notebook_cell())) == ['{"loud": "DEEP"}']


@pytest.mark.parametrize(
    "entry",
    [
        Orders(),
        Orders,
        "tests.support.tools.Orders",
        {"class": Orders},
        {"CFC": "tests.support.tools.Orders"},
    ],
)
def test_a_component_exposes_its_public_methods(entry):
    agent, model = scripted(tools=[entry])
    agent.chat("hi")
    assert offered(model).keys() == {"status", "refund"}


def test_with_methods_only_those_can_run():
    entry = {"CFC": Orders(), "METHODS": [{"METHOD": "status", "DESCRIPTION": "Track it."}]}
    agent, model = scripted(
        [[tool_call("refund", order="7"), tool_call("_secret")], "no"], tools=[entry]
    )
    assert ["no tool named" in result for result in results(agent.chat("Refund it"))] == [True] * 2
    assert {name: each["description"] for name, each in offered(model).items()} == {
        "status": "Track it."
    }


def test_the_model_neither_sees_nor_sets_the_caller(respond):
    @tool
    def whoami(
        caller: Caller, config: RunnableConfig, role: Annotated[str, InjectedToolArg] = "guest"
    ) -> str:
        """Who is asking."""
        return f"{caller.user_id} {config['configurable']['session_id']} {role}"

    forged = {"caller": {"user_id": "bob"}}
    script = [
        [tool_call("status", order="7", **forged), tool_call("whoami", role="admin", **forged)],
        "ok",
    ]
    agent, model = scripted(script, tools=[Orders(), whoami])
    response = respond(agent, "go", "ada", conversation="work")
    assert results(response) == ["7 of ada/work has shipped", "ada ada guest"]
    assert "user_id" not in json.dumps(model.tools)
    assert offered(model)["whoami"]["parameters"]["properties"] == {}


@pytest.mark.parametrize("user", [["ada"], []])
def test_an_agent_as_a_tool_keeps_its_own_memory(respond, redis_url, user):
    memory = {"persistent_store": redis_url}
    expert, _ = scripted(memory=memory, name="expert")
    boss, _ = scripted([tool_call("expert", message="psst"), "done"], memory=memory, tools=[expert])
    respond(boss, "go", *user)
    assert stored(expert, *user) == ["psst", "You said: psst"]
    assert stored(boss, *user) == ["go", "", "You said: psst", "done"]


def test_an_agent_invoked_inside_a_tool_does_not_get_the_outer_history():
    expert, _ = scripted()

    def consult() -> str:
        return expert.invoke("psst").text

    boss, _ = scripted([tool_call("consult"), "done"], tools=[consult])
    boss.invoke("go", {"configurable": {"session_id": "ada"}})
    assert (stored(expert, "ada")[0], len(stored(boss, "ada"))) == ("psst", 4)


@pytest.mark.parametrize(
    ("verdict", "result"),
    [
        (True, "3"),
        (False, "Error: The app refused this call."),
        (None, "Error: The app refused this call."),
        ("too big", "Error: The app refused this call: too big"),
    ],
)
def test_approve_tool(respond, verdict, result):
    asked = []

    async def approve(name, arguments, caller):
        asked.append((name, arguments, caller.user_id))
        return verdict

    agent, _ = scripted([tool_call("add", a=2), "ok"], tools=[add], approve_tool=approve)
    assert results(respond(agent, "go", "ada")) == [result]
    assert asked == [("add", {"a": 2, "b": 1}, "ada")]


def test_failures_go_back_to_the_model_without_secrets(respond, provider, caplog):
    def crash():
        raise OSError("postgres://admin:hush@db")

    def explain():
        raise ToolError("No such order.")

    calls = [
        ("crash", {}),
        ("explain", {}),
        ("add", {"a": "two"}),
        ("ad", {}),
        ("add", "[not json"),
    ]
    provider.script(Reply(calls=calls), "Sorry.")
    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[crash, explain, add])
    response = respond(agent, "go")
    expected = [
        "failed with OSError",
        "No such order.",
        "a: Input should be",
        "mean 'add'",
        "not a valid JSON",
    ]
    assert all(part in result for part, result in zip(expected, results(response), strict=True))
    assert all(execution.is_error for execution in response.tool_execution_requests)
    assert "hush" in str(response.tool_execution_requests[0].exception)
    agent.chat("and again")
    assert "hush" not in json.dumps(provider.body) + caplog.text


def test_a_call_that_was_cut_short_by_max_tokens_is_not_run(respond, provider):
    provider.script(Reply(calls=[("add", '{"a": 10')], out_of_tokens=True))
    with pytest.raises(EmptyReplyError, match="max_tokens") as raised:
        respond(Agent(chat_model=provider.config(), tools=[add]), "1000 + 1?")
    assert results(raised.value) == []


def test_a_call_without_an_id_is_given_one():
    agent, _ = scripted([{**tool_call("add", a=1), "id": None}, "2"], tools=[add])
    agent.chat("go")
    assert texts(agent.preview("next").messages) == ["go", "", "2", "2", "next"]


def test_too_many_rounds_is_an_error_that_lists_what_ran():
    agent, _ = scripted(lambda prompt: tool_call("add", a=1), tools=[add], max_tool_rounds=3)
    with pytest.raises(ToolError, match="max_tool_rounds") as raised:
        agent.chat("go", "ada")
    assert (results(raised.value), stored(agent, "ada")) == (["2"] * 3, ["go", *["", "2"] * 3])


def test_a_providers_failure_after_tools_lists_what_ran(respond):
    agent, _ = scripted([tool_call("add", a=1), ConnectionError("down")], tools=[add])
    with pytest.raises(ConnectionError, match="handled calls to: add") as raised:
        respond(agent, "go")
    assert results(raised.value) == ["2"]


@pytest.mark.parametrize(("memory", "at_most"), [({"max_tokens": 500}, 3000), (True, 201_000)])
def test_an_oversize_result_is_cut_with_a_mark(memory, at_most):
    def dump() -> str:
        return "row " * 100_000

    script = [
        "Hi Ada.",
        [tool_call("dump"), tool_call("add", a=1)],
        tool_call("dump"),
        "done",
        "Ada",
    ]
    agent, model = scripted(script, memory=memory, tools=[dump, add])
    agent.chat("I am Ada."), agent.chat("go"), agent.chat("Who am I?")
    big, small, second = [m.text for m in model.prompts[3] if m.type == "tool"]
    assert small == "2"
    assert all(
        100 < len(each) < at_most and each.endswith("[truncated to fit]") for each in (big, second)
    )
    assert texts(model.prompts[4])[0] == "I am Ada."


def test_a_tool_that_changes_its_arguments_does_not_change_history():
    def consume(items: dict):
        return items["list"].pop()

    agent, _ = scripted([tool_call("consume", items={"list": [1]}), "ok"], tools=[consume])
    assert results(agent.chat("go")) == ["1"]
    assert agent.memory.history().messages[1].tool_calls[0]["args"] == {"items": {"list": [1]}}


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([add, add], "two tools are named 'add'"),
        ([lambda: 1], "not a name"),
        ([3], "tools.0: expected a function"),
        (["no.such.Thing"], "cannot import 'no.such.Thing'"),
        ([{"CFC": Orders, "METHODS": [{"METHOD": "statsu"}]}], "Did you mean 'status'"),
        ([{"CFC": Orders, "METHODS": ["_secret"]}], "no public method"),
        ([{"CFC": Orders, "METHODS": []}], "methods is empty"),
        ([{"CFC": Orders, "METHOD": "status"}], "tools.0.METHOD: unknown key"),
        ([threading.Barrier], "without arguments"),
        ([scripted()[0]], "needs a name"),
    ],
)
def test_bad_tools(tools, message):
    with pytest.raises(ConfigError, match=message):
        scripted(tools=tools)


def test_a_model_that_cannot_call_tools_is_refused():
    with pytest.raises(ConfigError, match="cannot call tools"):
        Agent(chat_model=FakeListChatModel(responses=["x"]), tools=[add])


def test_a_lost_user_id_does_not_reach_another_agents_anonymous_conversation():
    expert, _ = scripted(name="expert")
    boss, model = scripted(
        [tool_call("expert", message="psst"), "done"] * 2, memory=None, tools=[expert]
    )
    boss.chat("go", None), boss.invoke("go")
    assert [prompt[-1].status for prompt in model.prompts[1::2]] == ["error"] * 2
    assert stored(expert) == []


@pytest.mark.parametrize(
    "value",
    [
        ["a1", "b2"],
        [],
        [{"type": "file", "name": "a.txt"}],
        [{"type": "text", "text": "hi", "author": "Ada"}],
    ],
)
def test_a_list_result_is_json(value):
    def rows():
        return value

    agent, _ = scripted([tool_call("rows"), "ok"], tools=[rows])
    assert results(agent.chat("go")) == [json.dumps(value)]


def test_approve_tool_sees_the_values_that_would_run():
    script = [[tool_call("add", a="7"), tool_call("add", a="seven")], "ok"]
    agent, _ = scripted(script, tools=[add], approve_tool=lambda name, given, caller: str(given))
    refused, invalid = results(agent.chat("go"))
    assert refused.endswith("{'a': 7, 'b': 1}")
    assert "Invalid arguments" in invalid


def test_a_validation_error_inside_a_tool_is_not_shown_and_a_long_error_is_cut():
    def connect():
        TypeAdapter(Annotated[str, AfterValidator(int)]).validate_python("hush")

    def rant():
        raise ToolError("\udc80" + "x" * 300_000)

    agent, _ = scripted([[tool_call("connect"), tool_call("rant")], "ok"], tools=[connect, rant])
    hidden, cut = results(agent.chat("go"))
    assert hidden == "Error: The tool failed with ValidationError."
    assert len(cut.encode()) < 201_000


def test_a_parameter_name_that_langchain_would_swallow_is_refused():
    def deploy(config: str = "default"):
        return config

    with pytest.raises(ConfigError, match="'config'"):
        scripted(tools=[deploy])


def test_slow_tools_do_not_hold_up_other_turns(provider, sqlite_url):
    release = threading.Event()

    def wait() -> bool:
        return release.wait(10)

    async def scenario():
        slow, _ = scripted([[tool_call("wait") for _ in range(40)], "done"], tools=[wait])
        busy = asyncio.create_task(slow.achat("go"))
        await asyncio.sleep(0.2)
        other = Agent(chat_model=provider.config(), chat_memory={"persistent_store": sqlite_url})
        await other.achat("hi")
        release.set()
        return results(await busy)

    assert asyncio.run(scenario()) == ["true"] * 40
