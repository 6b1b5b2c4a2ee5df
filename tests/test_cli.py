"""The `coldagent` command, in its own process."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from coldagent import Agent
from tests.support.helpers import COMMAND, coldagent, environment, run_python
from tests.support.provider import Reply
from tests.support.tools import STDIO


@pytest.fixture
def bot(provider):
    config = {
        "name": "bot",
        "chat_model": provider.config(api_key="${KEY}"),
        "chat_memory": {"persistent_store": "sqlite:///chats.db"},
    }
    Path("bot.yaml").write_text(yaml.safe_dump(config))
    Path(".env").write_text("KEY=k")
    return config


def test_each_message_is_a_turn_with_the_settings_model(provider):
    settings = {
        "COLDAGENT_MODEL__MODEL_NAME": "m",
        "COLDAGENT_MODEL__BASE_URL": provider.url + "/v1",
    }
    provider.script("**Hi** \x1b]0;title\x07Ada")
    assert coldagent("chat", "I am Ada", "Who?", **settings) == (
        0,
        "**Hi** ]0;titleAda\nYou said: Who?\n",
        "",
    )
    assert len(provider.body["messages"]) == 3


def test_commands_in_a_piped_chat_then_the_memory_commands(bot):
    ada = "--config", "bot.yaml", "--user", "ada"
    code, out, _ = coldagent(
        "chat", *ada, "--conversation", "work", stdin="one\ntwo\n/undo\n/history\n/new\nthree\n"
    )
    assert (code, out.splitlines()[2:]) == (
        0,
        ["you: one", "assistant: You said: one", "You said: three"],
    )
    Path(".env").unlink()  # these need no provider's key
    assert coldagent("memory", "list", *ada)[1].split()[1:] == ["work"]
    assert coldagent("memory", "show", *ada, "--conversation", "work")[1].startswith("you: one")
    assert len(json.loads(coldagent("memory", "export", *ada)[1])["conversations"]) == 2
    assert coldagent("memory", "forget", *ada) == (0, "Forgot ada.\n", "")
    assert coldagent("memory", "forget", *ada) == (1, "", "Error: Nothing is stored for ada.\n")


def test_a_user_who_has_only_facts_is_exported_and_forgotten(bot):
    bot["chat_memory"]["learn"] = True
    Path("bot.yaml").write_text(yaml.safe_dump(bot))
    with Agent.from_file("bot.yaml") as agent:
        agent.memory.set_fact("diet", "I am vegan", "ada")
    ada = "--config", "bot.yaml", "--user", "ada"
    code, out, error = coldagent("memory", "export", *ada)
    assert (code, "I am vegan" in out, error) == (0, True, "")
    assert coldagent("memory", "forget", *ada) == (0, "Forgot ada.\n", "")
    assert coldagent("memory", "forget", *ada) == (1, "", "Error: Nothing is stored for ada.\n")


def test_why_explains_the_last_prompt(bot, provider):
    code, out, error = coldagent("chat", "--config", "bot.yaml", stdin="/why\none\ntwo\n/why\n")
    assert (code, error, len(provider.requests)) == (0, "Nothing to explain yet.\n", 2)
    assert re.search(r"tokens\.\n  window +\d+ #+\n  question +\d+ #+\n$", out)


def test_store_replaces_only_the_files_store(bot):
    assert coldagent("chat", "--config", "bot.yaml", "--store", "sqlite:///other.db", "hi")[0] == 0
    assert [file.name for file in Path().glob("*.db")] == ["other.db"]


def test_a_terminal_gets_markdown_and_survives_an_error(bot, provider):
    provider.script(Reply(status=500), "Some **bold** List<String>")
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(
        [*COMMAND, "chat", "--config", "bot.yaml"], env=environment(TERM="xterm"), **streams
    ) as process:
        shown = b""
        for prompts, line in enumerate([b"first\n", b"second\n", b"/exit\n"], 1):
            while shown.count(b"> ") < prompts:
                shown += os.read(ours, 4096)
            os.write(ours, line)
    os.close(ours), os.close(theirs)
    assert process.returncode == 0
    assert b"Error: " in shown
    assert b"\x1b[1mbold" in shown
    assert b"List<String>" in shown


def test_check_reaches_the_store_and_mcp_servers_but_no_model(bot, provider):
    bot["tools"] = [{"mcp_client": [{"transport": STDIO, "initialization_timeout": 60}]}]
    Path("bot.yaml").write_text(yaml.safe_dump(bot))
    code, out, _ = coldagent("check", "bot.yaml")
    assert (code, provider.requests) == (0, [])
    assert re.search("tools: add, count.*bot.yaml is OK", out, re.DOTALL)
    Path("bot.yaml").write_text(yaml.safe_dump(bot).replace("chats.db", "no/folder/chats.db"))
    code, _, error = coldagent("check", "bot.yaml")
    assert (code, error.startswith("Error: "), "no/folder" in error) == (1, True, True)


def test_the_schema_accepts_a_good_file_and_refuses_a_typo(bot):
    schema = json.loads(coldagent("schema")[1])
    bot["tools"] = [
        "a.b",
        {"class": "a.C", "methods": ["m"]},
        {"mcp_client": [{"transport": STDIO}]},
    ]
    bot["chat_memory"] |= {"recall": True, "summarize": {"chat_model": "small"}, "ttl": "${TTL}"}
    jsonschema.validate(bot, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"chat_memory": {"max_mesages": 4}}, schema)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["chat", "hi"], "--local"),
        (["check", "gone.yaml"], "gone.yaml"),
        (["chat", "--confg"], "--config"),
        (["memory", "list"], "--store"),
        (["memory", "list", "--store", "sqlite:///typo.db"], "no file"),
        (["chat", "--config", "bot.yaml", "--user", "", "hi"], "user id"),
    ],
)
def test_an_error_is_one_line_and_a_failing_exit(bot, args, cause):
    code, out, error = coldagent(*args)
    assert (bool(code), out, error.count("\n")) == (True, "", 1)
    assert cause in error


def test_help_imports_no_langchain_provider_or_store():
    program = "import sys; from coldagent.cli import main; main(); print(*sys.modules)"
    shown = run_python(program, "--help")
    assert "memory" in shown
    assert not re.search(r"langchain|pydantic|coldagent\.(providers|stores)", shown)


def test_a_waiting_call_is_left_by_a_pipe_and_asked_about_on_a_terminal(bot, provider):
    bot |= {"tools": ["tests.support.tools.add"], "needs_approval": ["add"]}
    Path("bot.yaml").write_text(yaml.safe_dump(bot))
    provider.script(Reply(calls=[("add", {"a": 41})]), "It is 42.")
    assert (
        'Waiting for approval: add({"a": 41})' in coldagent("chat", "--config", "bot.yaml", "go")[2]
    )
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*COMMAND, "chat", "--config", "bot.yaml"], env=environment(), **streams):
        shown = b""
        for prompt, line in (b"[y/N]", b"y\n"), (b"> ", b"/exit\n"):
            while prompt not in shown:
                shown += os.read(ours, 4096)
            os.write(ours, line)
    os.close(ours), os.close(theirs)
    assert provider.body["messages"][-1]["content"] == "42"


def test_every_user_is_copied_sealed_and_restored(bot):
    for user in ["--user", "ada"], ["--user", "bob"], []:
        coldagent("chat", "--config", "bot.yaml", *user, "tulip")
    ada = coldagent("memory", "export", "--config", "bot.yaml", "--user", "ada")[1]
    for _ in range(2):
        copied = coldagent("memory", "copy", "--config", "bot.yaml", "--to-store", "sqlite:///b.db")
        assert copied == (0, "Copied 2 user(s).\n", "")
    bot["chat_memory"] = {"persistent_store": "sqlite:///b.db", "encryption_key": "A" * 43}
    Path("sealed.yaml").write_text(yaml.safe_dump(bot))
    sealed = "--config", "sealed.yaml"
    assert coldagent("memory", "rekey", *sealed)[0] == 1
    assert coldagent("memory", "rekey", *sealed, "--from-plain")[0] == 0
    assert b"tulip" not in Path("b.db").read_bytes()
    assert "tulip" in coldagent("memory", "show", *sealed)[1]
    coldagent("memory", "forget", *sealed, "--user", "ada")
    assert coldagent("memory", "users", *sealed)[1] == "bob\n"
    Path("ada.json").write_text(ada)
    assert coldagent("memory", "restore", *sealed, "ada.json")[0] == 0
    assert coldagent("memory", "export", *sealed, "--user", "ada")[1] == ada


def test_copy_covers_a_delegates_users_and_exact_carries_a_forget(bot):
    Path("team.py").write_text(
        "from tests.support.helpers import scripted\n"
        "old, new = (scripted(name='clerk', memory={'persistent_store': f'sqlite:///{n}.db'})[0]"
        " for n in 'ab')"
    )
    for name in "old", "new":
        memory = {"persistent_store": f"sqlite:///{name}.db"}
        config = bot | {"tools": [f"team.{name}"], "chat_memory": memory}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    run_python("import team; team.old.chat('tulip', 'ada')")
    copy = "memory", "copy", "--config", "old.yaml", "--to-config", "new.yaml"
    assert coldagent(*copy) == (0, "Copied 1 user(s).\n", "")
    assert coldagent("memory", "users", "--config", "new.yaml")[1] == "ada\n"
    coldagent("memory", "forget", "--config", "old.yaml", "--user", "ada")
    assert coldagent(*copy, "--exact")[0] == 0
    assert coldagent("memory", "users", "--config", "new.yaml") == (0, "", "")
