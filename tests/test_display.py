"""Notebook displays."""

import copy
import inspect
import pydoc
import re
from html.parser import HTMLParser

import numpy as np
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda

import coldagent
from coldagent import Agent
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import exchanges, scripted

HOSTILE = "<script>alert(1)</script> ![x](http://127.0.0.1/a.png) <img src=x>"
HOSTILE += " [y](javascript:alert(1)) **bold**"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.values, self.text = [], [], ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.values += [value for _, value in attributes]

    def handle_data(self, data):
        self.text += data


def test_text_is_rendered_but_runs_and_loads_nothing():
    def echo(text: str) -> str:
        return text

    agent, _ = scripted(
        [tool_call("echo", text=HOSTILE), HOSTILE],
        tools=[echo],
        name=HOSTILE,
        model_name=HOSTILE,
        retriever=RunnableLambda(lambda query: [Document(HOSTILE)]),
    )
    picture = {"type": "image", "url": "http://127.0.0.1/b.png"}
    response = agent.chat(HumanMessage([{"type": "text", "text": HOSTILE}, picture]))
    for page in map(Page, [response, agent.memory.history(), agent.preview(HOSTILE), agent]):
        assert not {"script", "img"} & set(page.tags)
        assert not any(value.startswith("javascript") for value in page.values)
        assert "<script>alert(1)</script>" in page.text
    assert {"strong", "details"} <= set(Page(response).tags)
    assert "tokens in" in Page(response).text


def test_a_history_marks_its_window_and_a_preview_its_budget():
    agent, _ = scripted(memory={"max_tokens": 40, "keep_messages": 100}, model_name="gpt-4o")
    agent.memory.history().add_messages(exchanges(*"abcde"))
    older, window = Page(agent.memory.history()).text.split("In the window: 6 messages")
    assert ("re: b" in older, "re: c" in window) == (True, True)
    preview = Page(agent.preview("hi"))
    assert "32 of 40 tokens" in preview.text
    widths = re.findall(r"width:([\d.]+)%", " ".join(preview.values))
    assert sum(map(float, widths)) == 80


def test_a_preview_accounts_for_every_token_and_says_what_it_lacks():
    def echo(text: str) -> str:
        return text

    passages = RunnableLambda(lambda query: [Document("Cats purr."), Document("long " * 900)])
    summarize = {"chat_model": ScriptedChatModel(["They chatted."] * 50)}
    memory = {"max_tokens": 800, "recall": True, "summarize": summarize}
    agent, _ = scripted(memory=memory, tools=[echo], retriever=passages, model_name="gpt-4o")
    agent.system_message("Be brief.")
    agent.memory.set_fact("home", "Lives in Porto", "ada")
    said = ["My cat is called Miso.", *(f"Tell me about the number {n}." for n in range(40))]
    agent.memory.history("ada").add_messages(exchanges(*said))
    preview = agent.preview("What is my cat called?", "ada")
    names = ["persona", "facts", "summary", "window", "passages", "recalled", "tools", "question"]
    assert (list(preview.parts), sum(preview.parts.values())) == (names, preview.tokens)
    assert 10 <= preview.parts["question"] <= 16
    older, passage = preview.left_out
    assert "outside the window" in older
    assert passage == "Passages that did not fit: 1 of 2."
    text = Page(preview).text
    assert all(each in text for each in (older, "facts · User", "recalled · User", "Miso"))


def test_a_preview_tells_of_trimmed_and_abridged_turns_but_not_cleared_ones():
    agent, _ = scripted(memory={"max_tokens": 200})
    for number in range(30):
        agent.chat(f"Question {number}")
    assert "Recall is off, so none of them is quoted." in agent.preview("hi").left_out
    agent.memory.clear()
    first = agent.chat("Hello").turn_id
    assert agent.preview("hi").left_out == agent.preview("hi", replace=first).left_out == []
    agent.memory.history().add_messages(exchanges("word " * 400))
    assert "Turns in the window that were abridged: 1." in agent.preview("hi").left_out


def test_lists_from_memory_are_tables_and_frames():
    agent, _ = scripted(memory={"recall": True})
    memory, said = agent.memory, "<script>alert(1)</script> secret"
    assert list(memory.facts("ada").to_frame().columns[:2]) == ["topic", "text"]
    agent.chat(said, "ada")
    memory.set_fact("note", said, "ada")
    for listing, column in [
        (memory.search("secret", "ada"), "text"),
        (memory.recent("ada"), "title"),
        (memory.turns("ada"), "question"),
        (memory.facts("ada"), "text"),
    ]:
        page = Page(listing)
        assert (said in page.text, "script" in page.tags) == (True, False)
        assert listing == list(listing) == copy.deepcopy(listing)
        assert "secret" not in repr(listing)
        assert said in listing.to_frame()[column].tolist()


def test_a_frames_values_go_back_into_memory():
    agent, _ = scripted(memory={"recall": True})
    for conversation, zone in (None, "Asia/Tokyo"), (None, "Europe/Oslo"), ("trip", "UTC"):
        agent.chat("bees", "ada", conversation=conversation, timezone=zone)
    names = agent.memory.recent("ada", limit=np.int64(2)).to_frame()["name"]
    assert [len(agent.memory.turns("ada", name)) for name in names] == [1, 2]
    turns = agent.memory.turns("ada").to_frame()
    assert (str(turns["created_at"].dt.tz), turns["calls"].dtype) == ("UTC", int)


def test_help_shows_a_methods_real_name_and_result():
    agent = Agent(chat_model=ScriptedChatModel(), chat_memory=True)
    for holder in agent, agent.memory, agent.preferences, coldagent.MCPClient:
        assert "Generator[" not in (text := pydoc.render_doc(holder, renderer=pydoc.plaintext))
        assert "Flow[" not in text
    assert (agent.memory.export.__name__, agent.memory.aexport.__name__) == ("export", "aexport")
    assert inspect.signature(agent.memory.turns).return_annotation == list[coldagent.Turn]
