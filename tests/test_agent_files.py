"""Agent files."""

import json
import sys
from pathlib import Path

import pytest

from coldagent import Agent, ConfigError
from tests.support.helpers import stored
from tests.support.provider import Reply

FILES = {
    "bot.yaml": """
Name: café
CHATMODEL: main
system-message: "Olá, ${GREETING}. It costs $5 or $${PRICE}."
chatMemory: {maxMessages: "${WINDOW}", persistentStore: Chats}
tools: [shop_tools.stock]
models:
  main: {modelName: m, baseUrl: "${URL}"}
stores:
  chats: sqlite:///chats.db
""",
    "bot.toml": """
Name = "café"
CHATMODEL = "main"
system-message = "Olá, ${GREETING}. It costs $5 or $${PRICE}."
chatMemory = {maxMessages = "${WINDOW}", persistentStore = "Chats"}
tools = ["shop_tools.stock"]
[models.main]
modelName = "m"
baseUrl = "${URL}"
[stores]
chats = "sqlite:///chats.db"
""",
    "bot.JSON": """{
"Name": "café", "CHATMODEL": "main",
"system-message": "Olá, ${GREETING}. It costs $5 or $${PRICE}.",
"chatMemory": {"maxMessages": "${WINDOW}", "persistentStore": "Chats"},
"tools": ["shop_tools.stock"],
"models": {"main": {"modelName": "m", "baseUrl": "${URL}"}},
"stores": {"chats": "sqlite:///chats.db"}
}""",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_format_reads_alike_however_it_was_saved(
    provider, monkeypatch, name, encoding, newline
):
    (folder := Path("app")).mkdir()
    (folder / name).write_text(FILES[name], encoding, newline=newline)
    (folder / "shop_tools.py").write_text("def stock(): return 7")
    Path(".env").write_text("GREETING='señor \"x\": {y}'\nWINDOW=4\n", encoding, newline=newline)
    monkeypatch.setenv("URL", provider.url + "/v1")
    monkeypatch.delitem(sys.modules, "shop_tools", raising=False)
    provider.script(Reply(calls=[("stock", {})]), "Seven.")
    with Agent.from_file(folder / name) as agent:
        agent.chat("Any left?", "ada")
        assert stored(agent, "ada") == ["Any left?", "", "7", "Seven."]
    assert (
        provider.body["messages"][0]["content"] == 'Olá, señor "x": {y}. It costs $5 or ${PRICE}.'
    )
    assert (agent.name, (folder / "chats.db").exists()) == ("café", True)
    assert str(folder.resolve()) not in sys.path


def test_an_azure_version_is_not_read_as_a_date(provider):
    config = json.dumps(provider.config("azureOpenAI")).replace('"2024-10-21"', "2024-10-21")
    Path("bot.yml").write_text(f"chat_model: {config}")
    Agent.from_file("bot.yml").chat("hi")
    assert provider.requests[0].path.endswith("api-version=2024-10-21")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "chat_memory:\n  max_mesages: 4", "chat_memory.max_mesages: .*'max_messages'"),
        ("a.yaml", "chat_model: {modelNam: x}", "chat_model.modelNam: .*'model_name'"),
        ("a.yaml", "models: {main: {apikye: hush}}", "models.main.apikye: .*'api_key'"),
        (
            "a.yaml",
            "chat_model: {api_key: '${UNSET_KEY}'}",
            "chat_model.api_key: .*UNSET_KEY is not set",
        ),
        ("a.yaml", "name: a\nname: b", "'name' is given twice"),
        ("a.json", '{"name": "a", "name": "b"}', "'name' is given twice"),
        ("a.yaml", "name: a\napi_key: 'hush", "line 2"),
        ("a.toml", "name = 'a'\nkey = hush", "line 2"),
        ("a.json", '{"name": "hush",\n}', "line"),
        ("a.yaml", "name: !!python/object/apply:os.getcwd []", "constructor"),
        ("a.yaml", "chat_memory:\n  persistent_store:", "persistent_store: it is blank"),
        ("a.yaml", "chat_memory:\nname: a", "chat_memory: it is blank"),
        ("a.yaml", "maxMessages: 4", "belongs inside chat_memory"),
        ("a.yaml", "- a list", "keys and values"),
        ("a.yaml", "", "No chat model"),
        pytest.param("a.yaml", LAUGHS, "50,000 values", id="aliases"),
        ("a.yaml", "tools: &self [*self]", "50 levels"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="nesting"),
        pytest.param("a.yaml", "#" * 1_000_001, "1,000,000 bytes", id="size"),
        ("a.yaml", "name: café".encode("cp1252"), "Save it as UTF-8"),
        ("a.yaml", "name: a".encode("utf-16"), "Save it as UTF-8"),
        ("a.ini", "", "must end in"),
        ("a.yaml", None, "No such file"),
    ],
)
def test_errors_name_the_file_and_the_cause(name, content, message):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}") as raised:
        Agent.from_file(name)
    assert "hush" not in str(raised.value)


def test_variables_come_from_beside_the_file_or_from_a_default(provider):
    (folder := Path("app")).mkdir()
    (folder / ".env").write_text(f"URL={provider.url}/v1")
    (folder / "bot.yaml").write_text("chat_model: {base_url: '${URL}', model_name: '${M:-usual}'}")
    Agent.from_file("app/bot.yaml").chat("hi")
    assert provider.body["model"] == "usual"
