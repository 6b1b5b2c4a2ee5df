"""Every Python example in the README and docs/ runs, and so does every notebook."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import coldagent
from coldagent import testing
from coldagent.config.sections import AgentKeys, MemoryKeys, ModelKeys
from scripts import api_reference
from tests.support.helpers import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
assert PAGES[3:], "the pages have moved, so none would be run"
assert NOTEBOOKS, "the notebooks have moved, so none would be run"


@pytest.fixture(autouse=True)
def settings(isolated, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1")
    monkeypatch.setenv("COLDAGENT_MODEL__MODEL_NAME", "gpt-5-nano")


def examples(page, redis_url):
    """The page's program. A block that starts with a file's name is saved as that file."""
    program = []
    text = page.read_text("utf-8").replace("redis://localhost:6379", redis_url)
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\w+\.\w+)\n", code):
            Path(named[1]).write_text(code, "utf-8")
        elif language == "python":
            program.append(code)
    return "\n".join(program)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name
)
def test_the_examples_run(page, redis_url, provider):
    Path("examples.py").write_text(examples(page, redis_url), "utf-8")
    done = subprocess.run(
        [sys.executable, "examples.py"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert provider.requests


def test_links_lead_somewhere():
    links = [
        (page, *link)
        for page in [*PAGES, *NOTEBOOKS, ROOT / "examples/web-chat/README.md"]
        for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert any(anchor for _, _, anchor in links)
    for page, target, anchor in links:
        linked = page.parent / target if target else page
        assert linked.exists(), f"{page.name} links to {target}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_has_every_key():
    reference = (ROOT / "docs/config.md").read_text("utf-8")
    keys = [key for section in (AgentKeys, MemoryKeys, ModelKeys) for key in section.model_fields]
    assert [key for key in keys if f"`{key.rstrip('_')}`" not in reference] == []


def test_the_api_reference_is_what_the_docstrings_say():
    page = api_reference.PAGE.read_text("utf-8")
    assert page == api_reference.render(), "run python -m scripts.api_reference"
    names = [*coldagent.__all__, *(f"coldagent.testing.{name}" for name in testing.__all__)]
    assert [name for name in names if f"### `{name}`" not in page] == []


def test_a_public_name_without_a_docstring_has_no_reference(monkeypatch):
    def shout(self) -> None: ...

    monkeypatch.setattr(coldagent.Agent, "shout", shout, raising=False)
    with pytest.raises(ValueError, match="Agent.shout is public, and has no docstring"):
        api_reference.render()


def execute(notebook):
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebooks_run(path):
    outputs = execute(nbformat.read(path, 4))
    assert any("You said" in json.dumps(output) for output in outputs)
    assert [output for output in outputs if output.get("name") == "stderr"] == []


def test_a_live_stream_that_is_interrupted_leaves_the_conversation_usable():
    cells = [
        "import signal; from coldagent import Agent\n"
        "def interrupt(text):\n    if 'stop' in text: signal.raise_signal(signal.SIGINT)\n"
        "agent = Agent(chat_memory=True, streaming_handler={'on_partial_response': interrupt})",
        "agent.chat_stream('please stop here')",
        "agent.chat_stream('**go on**')",
        "print(len(agent.memory.history().messages))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells])
    notebook.cells[1].metadata.tags = ["raises-exception"]
    stopped, *_, finished, count = execute(notebook)
    assert "not stored" in stopped.data["text/html"]
    assert "<strong>go on</strong>" in finished.data["text/html"]
    assert count.text == "2\n"
