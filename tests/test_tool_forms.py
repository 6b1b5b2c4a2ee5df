"""What Python tools may take and return."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, tool
from langgraph.errors import GraphInterrupt
from pydantic import BaseModel

from coldagent import Agent, ConfigError
from coldagent.testing import tool_call
from tests.support.helpers import scripted
from tests.support.provider import PROVIDERS, Reply
from tests.support.tools import add, results

DAY = date(2026, 1, 2)


class Order(BaseModel):
    due: date = DAY


@dataclass
class Parcel:
    orders: list


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (DAY, "2026-01-02"),
        (Order(), {"due": "2026-01-02"}),
        ([Parcel([Order()])], [{"orders": [{"due": "2026-01-02"}]}]),
        ({DAY: {"é"}}, {"2026-01-02": ["é"]}),
    ],
)
def test_results_are_json(respond, value, data):
    class Counted(BaseTool):
        name: str = "counted"
        description: str = "Counts its calls."
        calls: int = 0

        def _run(self):
            self.calls += 1
            return value

    async def plain():
        return value

    @tool(response_format="content_and_artifact")
    def paired(call_id: Annotated[str, InjectedToolCallId]):
        """With an artifact."""
        return value, call_id

    script = [[tool_call(name) for name in ("counted", "plain", "paired")], "ok"]
    agent, _ = scripted(script, tools=[counted := Counted(), plain, paired])
    assert [json.loads(each) for each in results(respond(agent, "go"))] == [data] * 3
    assert counted.calls == 1


@pytest.mark.parametrize("kind", PROVIDERS)
@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": "UElD", "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,UElD"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UElD"}},
    ],
)
def test_a_picture_in_any_notation_reaches_any_provider(provider, kind, block):
    def draw():
        return block

    provider.script(Reply(calls=[("draw", {})]), "Nice.")
    Agent(chat_model=provider.config(kind), tools=[draw]).chat("Draw")
    assert json.dumps(provider.body).count("UElD") == 1
    assert '\\"type\\"' not in json.dumps(provider.body)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "audio", "base64": "U09V", "mime_type": "audio/wav"},
        {"type": "input_audio", "input_audio": {"data": "U09V", "format": "wav"}},
    ],
)
def test_a_sound_is_sent_only_to_a_model_that_hears(provider, block):
    def record():
        return ["A bird.", block]

    for name, hears in ("gpt-audio", True), ("gpt-4o", False):
        provider.script(Reply(calls=[("record", {})]), "Nice.")
        Agent(chat_model=provider.config(model_name=name), tools=[record]).chat("Record")
        assert ('"data": "U09V"' in json.dumps(provider.body)) is hears
        assert ("cannot take" in provider.body["messages"][2]["content"]) is not hears


def keywords(query: str, **kwargs): ...
def options(**options: str): ...
def many(*names: str): ...
def injected(db: Annotated[str, InjectedToolArg]): ...
def in_graph(query: str, runtime: ToolRuntime): ...


@pytest.mark.parametrize("wrap", [lambda function: function, tool(description="A tool.")])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (keywords, r"takes \*\*kwargs"),
        (options, r"takes \*\*options"),
        (many, r"takes \*names"),
        (injected, "injects 'db'"),
        (in_graph, "injects 'runtime'"),
    ],
)
def test_parameters_that_nothing_can_fill_are_refused(wrap, function, message):
    with pytest.raises(ConfigError, match=message):
        scripted(tools=[wrap(function)])


def test_return_direct_is_refused():
    with pytest.raises(ConfigError, match="return_direct"):
        scripted(tools=[tool(add, return_direct=True)])


def test_a_graphs_interrupt_is_not_swallowed(respond):
    def pause():
        raise GraphInterrupt

    with pytest.raises(GraphInterrupt):
        respond(scripted([tool_call("pause"), "ok"], tools=[pause])[0], "go")


def test_a_tool_with_a_field_named_agent_is_no_delegate():
    class Browse(BaseTool):
        name: str = "browse"
        description: str = "Browse."
        agent: str = "Firefox"

        def _run(self) -> str:
            return self.agent

    agent, _ = scripted([tool_call("browse"), "Done."], tools=[Browse()], needs_approval="browse")
    (call,) = agent.chat("Go").pending
    assert results(agent.resume({call.id: True})) == ["Firefox"]


def test_only_the_class_caller_stands_for_the_caller():
    class CallerText(str):
        pass

    def check(text: CallerText):
        return {"result": "success" if text == "hi" else "fatal"}

    def check_named(caller: str):
        return check(caller)

    assert scripted(input_guardrails=[check, check_named])[0].chat("hi").message == "You said: hi"
