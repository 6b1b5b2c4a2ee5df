"""Teams of agents from files: shared keys, included text, templates, delegates and fallbacks."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner
from langchain_core.callbacks import BaseCallbackHandler

from coldagent import Agent, ChatModel, ConfigError, RequestError
from coldagent.cli import cli
from coldagent.config.file_schema import agent_file_schema
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import ROOT
from tests.support.provider import Reply


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, "utf-8")


def check_offline(*files):
    return CliRunner().invoke(cli, ["check", "--offline", *map(str, files)])


def test_mappings_merge_and_paths_are_relative_to_the_file_that_holds_them():
    write(
        {
            "base/a.yaml": "x-n: &n 6\nSystemMessage: ${file:p.md}\ntools: [no.such]\n"
            "CHATMEMORY: {MAXMESSAGES: *n, ttl: 5, persistenceStore: 'sqlite:///a.db'}",
            "base/p.md": "Costs $${X}. ${file:q.md}\n",
            "base/q.md": "Olá\n",
            "b.json": '{"chatMemory": {"ttl": 70}}',
            "top.yaml": "extends: [base/a.yaml, b.json]\ntools: []\nchat_memory: {per_user: true}",
        }
    )
    model = ScriptedChatModel()
    for agent in (
        Agent.from_file("top.yaml", chat_model=model),
        Agent(extends="top.yaml", chat_model=model),
    ):
        with agent:
            agent.chat("hi", "ada")
            assert model.prompts[-1][0].text == "Costs ${X}. Olá"
            assert agent.check().items() >= {"max_messages": 6, "ttl": 70, "per_user": True}.items()
    assert Path("base/a.db").exists()


@pytest.mark.parametrize(
    ("base", "error"),
    [
        ("chat_memory: {ttl: soon}", r"base.yaml: chat_memory.ttl"),
        ("", "base.yaml: the file is empty"),
        ("name:", "base.yaml: name: it is blank"),
        ("extends: top.yaml", "cycle: top.yaml -> base.yaml -> top.yaml"),
        ("tools: [{agent: top.yaml}]", "base.yaml: tools.0.agent: .*cycle"),
        ("system_message: ${file:loop.md}", "base.yaml: system_message: .*cycle"),
        ("system_message: ${file:none.md}", "base.yaml: system_message: .*none.md"),
        ("system_message: ${file:empty.md}", "empty.md: the file is empty"),
        ("system_message: ${file:secret.md}", "secret.md: line 1"),
        ("system_message: ${FILE:p.md}", "base.yaml: system_message: expected"),
        ("system_message: It is {{date}}", "Use system_template"),
        ("system_template: It is {{dat}}", "base.yaml: system_template: unknown tag 'dat'"),
        ("system_template: It is {{date", "not closed"),
        ("schema: {a: Strng}", "base.yaml: schema"),
        ("callbacks: [os.getcwd]", "base.yaml: callbacks.0"),
        ("retrievalAugmentor: {}", "as retriever"),
    ],
)
def test_an_error_names_the_file_that_holds_the_key(base, error):
    write({"base.yaml": base, "top.yaml": "extends: base.yaml\nchat_memory: {per_user: true}"})
    write({"loop.md": "${file:loop.md}", "empty.md": "\n", "secret.md": "${HOME}"})
    with pytest.raises(ConfigError, match=error):
        Agent.from_file("top.yaml", chat_model=ScriptedChatModel())


def test_offline_lists_every_error_once_and_needs_no_secret():
    write(
        {
            "base.yaml": "chat_model: {model_name: m, temperature: 9, base_url: '${NO_URL}'}",
            "a.yaml": "extends: base.yaml\nnme: a\ntools: [no.one, no.two]\nneeds_approval: [one]\n"
            "chat_memory: {ttl: soon, persistent_store: '${NO_STORE}'}",
            "b.yaml": "chat_model: {model_nam: m}",
        }
    )
    result = check_offline("a.yaml", "b.yaml")
    lines = result.output.splitlines()
    expected = ["a.yaml: nme", "base.yaml: chat_model.temperature", "a.yaml: chat_memory.ttl"]
    expected += ["a.yaml: tools.0", "a.yaml: tools.1", "b.yaml: chat_model.model_nam"]
    assert [each for each in expected if each not in result.output] == []
    assert (result.exit_code, len(lines)) == (1, len(expected)), lines


def test_template_values_stay_text_and_reach_delegates():
    theirs = ScriptedChatModel()
    helper = Agent(name="helper", chat_model=theirs, system_template="{{context.plan}}")
    model = ScriptedChatModel([tool_call("helper", message="hi"), "done"])
    template = "{{date}} {{ user_id }} {{context.plan}} {{context.n}}"
    agent = Agent(chat_model=model, system_template=template, tools=[{"agent": helper}])
    with pytest.raises(RequestError, match="context.plan"):
        agent.chat("hi", "ada")
    agent.chat("hi", "ada", context={"plan": "<a> & {{date}}", "n": 0})
    assert model.prompts[0][0].text == f"{datetime.now(UTC).date()} ada <a> & {{{{date}}}} 0"
    assert theirs.prompts[0][0].text == "<a> & {{date}}"


def test_the_default_schema_gives_way_to_the_requests():
    agent = Agent(chat_model=ScriptedChatModel(['{"a": 1}', '{"b": "x"}']), schema={"a": "Number"})
    assert agent.chat("hi").data == {"a": 1}
    assert agent.chat({"user_message": "hi", "schema": {"b": "String"}}).data == {"b": "x"}


def test_callbacks_see_each_model_call_once(respond):
    class Counter(BaseCallbackHandler):
        calls = 0

        def on_llm_end(self, *args, **kwargs):
            self.calls += 1

    counter = Counter()
    helper = Agent(name="helper", chat_model=ScriptedChatModel(), callbacks=[counter])
    model = ScriptedChatModel([tool_call("helper", message="hi"), "done"])
    respond(Agent(chat_model=model, tools=[helper], callbacks=[counter]), "hi")
    assert counter.calls == 3


def price(item: str) -> int:
    return 7


@pytest.mark.parametrize("first", ["openai", "anthropic", "gemini", "mistral", "ollama"])
def test_a_fallback_keeps_tools_and_schema_and_is_only_for_outages(provider, respond, first):
    retries = {} if first == "ollama" else {"max_retries": 0}
    keys = provider.config(first, fallbacks=[provider.config(model_name="spare")], **retries)
    agent = Agent(chat_model=keys, tools=[price], schema={"cost": "Number"})
    call = Reply(calls=[("price", {"item": "tea"})])
    provider.script(Reply(status=503), call, Reply(status=429), '{"cost": 7}')
    assert respond(agent, "hi").data == {"cost": 7}
    assert provider.body["model"] == "spare"
    assert provider.body["tools"][0]["function"]["name"] == "price"
    provider.script(Reply(status=401))
    with pytest.raises(Exception, match="scripted failure"):
        respond(agent, "hi")
    assert len(provider.requests) == 5


def test_named_fallbacks_cannot_form_a_cycle():
    write({"a.yaml": "chat_model: a\nmodels: {a: {model_name: m, fallbacks: [a]}}"})
    assert "cycle: a -> a" in check_offline("a.yaml").output


def test_coldfusions_logging_keys_can_only_be_off(provider):
    assert ChatModel(provider.config(LOGREQUESTS=False, LOGRESPONSES=False)).chat("hi").message
    with pytest.raises(ConfigError, match="callbacks"):
        ChatModel(provider.config(LOGRESPONSES=True))


def test_the_editors_schema_has_the_keys():
    keys = {"extends", "schema", "callbacks", "system_template", "description"}
    assert agent_file_schema()["properties"].keys() >= keys


def test_the_example_team(provider, monkeypatch):
    team = Path(shutil.copytree(ROOT / "examples/support-team", "team"))
    result = check_offline(*team.glob("*.yaml"))
    assert (result.exit_code, result.output.count("is OK")) == (0, 6), result.output
    assert not (team / "team.db").exists()
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1")
    with Agent.from_file(team / "dev.yaml") as agent:
        ask = Reply(calls=[("support", {"message": "Lamp?"})])
        provider.script(ask, "Hold the switch.", "Support says to hold the switch.")
        assert agent.chat("My lamp is stuck", "ada").message == "Support says to hold the switch."
        assert "Takes over questions about invoices" in str(provider.body["tools"])
        provider.script(
            Reply(calls=[("billing", {})]), Reply(calls=[("refund", {"invoice": "A-1"})]), "Done."
        )
        [call] = agent.chat("Refund A-1", "ada").pending
    with Agent.from_file(team / "dev.yaml") as agent:
        assert agent.resume({call.id: True}, "ada").message == "Done."
    assert "Invoice A-1 is refunded." in str(provider.body["messages"])
    assert "You handle the invoices" in str(provider.body["messages"][0])
