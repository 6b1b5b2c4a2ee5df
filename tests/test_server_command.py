"""`coldagent serve`, as a process."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from coldagent import Agent
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import ROOT
from tests.support.provider import Reply
from tests.test_server import ask, chats, eventually

COMMAND = [sys.executable, "-m", "coldagent", "serve", "helper.yaml", "--port", "0"]
TOOLS = '''
import pathlib, time

def wait() -> str:
    """Wait for the test."""
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "done"
'''


@pytest.fixture
def write_file(provider, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(Path.cwd())]))
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1")
    Path("slow.py").write_text(TOOLS)

    def write(memory):
        Path("helper.yaml").write_text(
            "name: helper\nchat_model: {model_name: gpt-5-nano}\ntools: [slow.wait]\n"
            f"chat_memory: {memory}\n"
        )

    return write


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--host", "0.0.0.0"], "COLDAGENT_API_KEY"), (["--workers", "2"], "persistent_store")],
)
def test_an_unsafe_server_does_not_start(write_file, options, cause):
    write_file("true")
    done = subprocess.run([*COMMAND, *options], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert cause in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_turn_finish(write_file, provider, workers):
    write_file("{persistent_store: 'sqlite:///chats.db'}")
    provider.script(Reply(calls=[("wait", {})]), "Finished.")
    log = Path("log")
    with log.open("w") as output:
        options = ["--workers", str(workers), "--api-key", "k"]
        server = subprocess.Popen([*COMMAND, *options], stderr=output)
    try:
        eventually(lambda: log.read_text().count("startup complete") == workers)
        eventually(lambda: "running on" in log.read_text())
        url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0] + "/v1"
        with (
            openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client,
            ThreadPoolExecutor() as pool,
        ):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
            reply = pool.submit(ask, client, "Wait.", stream=True)
            try:
                eventually(Path("began").exists)
                server.send_signal(signal.SIGTERM)
                eventually(lambda: "Waiting for connections" in log.read_text())
            finally:
                Path("go").touch()
            assert reply.result(30) == "Finished."
        server.wait(30)
    finally:
        server.terminate()
        server.wait(30)
    with Agent.from_file("helper.yaml", chat_model=ScriptedChatModel()) as agent:
        assert chats(agent) == [["Wait."]]
