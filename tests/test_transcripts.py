"""Turn ids, pages, metadata, titles and replacing, on every store."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from coldagent import RequestError
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import KEY, exchanges, list_facts, scripted, sent, stored, texts


@pytest.fixture(params=[{}, {"encryption_key": KEY}], ids=["plain", "encrypted"])
def build(request, store_url, name):
    def build(replies=None, tools=(), **memory):
        memory = {"persistent_store": store_url, "keep_messages": "all", **request.param, **memory}
        return scripted(replies, memory=memory, name=name, tools=list(tools))[0]

    return build


def questions(turns):
    return [turn.messages[0].text for turn in turns]


def test_a_turn_has_an_id_a_time_usage_and_metadata_that_is_never_sent(build):
    agent, started = build(), datetime.now(UTC)
    response = agent.chat("Hi", "ada", metadata={"page": "secret"})
    (turn,) = asyncio.run(build().memory.aturns("ada"))
    assert (turn.id, turn.status, turn.usage) == (response.turn_id, "complete", response.usage)
    assert (texts(turn.messages), turn.metadata) == (["Hi", "You said: Hi"], {"page": "secret"})
    assert started <= turn.created_at <= datetime.now(UTC)
    assert "secret" not in sent(agent, "next", "ada") + repr(turn)
    assert "secret" in json.dumps(agent.memory.export("ada"))


def test_pages_go_back_through_everything(build):
    agent, asked = build(), [str(number) for number in range(90)]
    agent.memory.history("ada").add_messages(exchanges(*asked))
    seen, before = [], None
    while page := agent.memory.turns("ada", before=before, limit=7):
        seen, before = questions(page) + seen, page[0].id
    assert seen == asked


def test_annotations_merge_and_none_is_lost(build):
    agent = build()
    first = agent.chat("one", "ada", metadata={"kept": 1, "gone": 2}).turn_id
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda key: (agent.memory.annotate(first, {key: 1}, "ada"), agent.chat(key, "ada")),
                "abcd",
            )
        )
    agent.memory.annotate(first, {"gone": None}, "ada")
    turns = agent.memory.turns("ada")
    assert (turns[0].metadata, len(turns)) == (dict.fromkeys(["kept", *"abcd"], 1), 5)


def test_a_default_title_follows_the_first_turn_that_is_kept(build):
    agent = build(keep_messages=2, max_messages=2)
    first = agent.chat("  A first\nquestion" + "!" * 99, "ada", conversation="a").turn_id
    assert agent.memory.recent("ada")[0].title == "A first question" + "!" * 44
    for text, replace in ("Edited", first), ("Later", None):
        agent.chat(text, "ada", conversation="a", replace=replace)
    agent.chat("Other", "ada")
    agent.memory.set_title("Mine", "ada")
    newest, oldest = agent.memory.recent("ada")
    assert [(c.name, c.title) for c in (newest, oldest)] == [(None, "Mine"), ("a", "Later")]
    assert "Edited" not in str(agent.memory.export("ada"))
    assert newest.updated_at > oldest.updated_at
    assert agent.memory.recent("ada", limit=1) == [newest]
    agent.memory.set_title("", "ada")
    assert agent.memory.recent("ada")[0].title == "Other"
    agent.memory.forget("ada")
    assert agent.memory.recent("ada") == []


def test_replace_takes_the_place_of_later_turns_only_if_it_succeeds(build):
    agent = build(max_messages=4)
    ids = [agent.chat(f"q{number}", "ada").turn_id for number in range(30)]
    with pytest.raises(OSError, match="down"):
        build([OSError("down")]).chat("edit", "ada", replace=ids[2])
    assert len(stored(agent, "ada")) == 60
    editor = build(lambda prompt: " ".join(texts(prompt[::2])))
    assert editor.chat("edit", "ada", replace=ids[2]).message == "q0 q1 edit"
    assert questions(agent.memory.turns("ada")) == ["q0", "q1", "edit"]
    assert texts(agent.preview("next", "ada").messages)[::2] == ["q1", "edit", "next"]


def test_replace_keeps_a_turn_that_came_meanwhile_and_loses_to_a_rival(build):
    agent = build()
    first = agent.chat("one", "ada").turn_id

    def overlapped(prompt):
        agent.memory.annotate(agent.chat("meanwhile", "ada").turn_id, {"a": 1}, "ada")
        return "ok"

    edited = build(overlapped).chat("edit", "ada", replace=first).turn_id
    assert [(t.messages[0].text, t.metadata) for t in agent.memory.turns("ada")] == [
        ("edit", {}),
        ("meanwhile", {"a": 1}),
    ]
    with pytest.raises(RequestError, match="meanwhile"):
        build(lambda prompt: agent.chat("rival", "ada", replace=edited).message).chat(
            "late", "ada", replace=edited
        )
    assert questions(agent.memory.turns("ada")) == ["rival"]


def test_a_replacement_that_fails_after_a_tool_is_continued(build):
    runs = []

    def refund() -> str:
        runs.append(1)
        return "ok"

    agent = build(["old", tool_call("refund"), OSError("down"), "new"], tools=[refund])
    first = agent.chat("one", "ada").turn_id
    with pytest.raises(OSError, match="down"):
        agent.chat("edit", "ada", replace=first)
    assert [turn.status for turn in agent.memory.turns("ada")] == ["complete", "interrupted"]
    agent.chat("edit", "ada", replace=first)
    assert (stored(agent, "ada"), runs) == (["edit", "", "ok", "new"], [1])


def test_a_replaced_turn_leaves_the_summary(build):
    agent = build(max_messages=2, summarize={"chat_model": ScriptedChatModel(list_facts)})
    ids = [agent.chat(f"fact{number}", "ada").turn_id for number in range(5)]
    agent.chat("fact9", "ada", replace=ids[2])
    prompt = sent(agent, "next", "ada")
    assert [f"fact{number}" in prompt for number in (0, 1, 2, 3, 4, 9)] == [1, 1, 0, 0, 0, 1]


def test_bad_input_changes_nothing(build):
    agent = build()
    mine, theirs = agent.chat("one", "ada").turn_id, agent.chat("two", "bob").turn_id
    before = agent.memory.export("ada")
    for cause, call in [
        ("no turn", lambda: agent.chat("x", "ada", replace=theirs)),
        ("no turn", lambda: agent.memory.annotate("nonsense", {}, "ada")),
        ("no turn", lambda: agent.memory.turns("ada", before=theirs)),
        ("JSON", lambda: agent.chat("x", "ada", metadata={"a": object()})),
        ("16,000", lambda: agent.memory.annotate(mine, {"a": "x" * 16_000}, "ada")),
        ("limit", lambda: agent.memory.turns("ada", limit=0)),
        ("200", lambda: agent.memory.set_title("x" * 201, "ada")),
        ("context", lambda: agent.chat("x", "ada", context="tenant")),
    ]:
        with pytest.raises(RequestError, match=cause):
            call()
    assert agent.memory.export("ada") == before


def test_metadata_and_titles_are_redacted():
    agent, _ = scripted(memory={"redact": True})
    turn = agent.chat("I am a@b.example", metadata={"to": "a@b.example"}).turn_id
    agent.memory.annotate(turn, {"cc": "a@b.example"})
    assert agent.memory.recent()[0].title == "I am [email]"
    agent.memory.set_title("a@b.example")
    assert "b.example" not in json.dumps(agent.memory.export())


def test_the_runnable_takes_the_same_options():
    agent, _ = scripted()
    config = {"configurable": {"session_id": "ada"}}
    first = agent.invoke("one", config, metadata={"a": 1}).response_metadata["turn_id"]
    assert agent.memory.turns("ada")[0].metadata == {"a": 1}
    *_, last = agent.stream({"user_message": "two", "replace": first}, config)
    assert [turn.id for turn in agent.memory.turns("ada")] == [last.response_metadata["turn_id"]]


def test_a_page_deep_in_a_long_transcript_reads_little(redis_server, redis_url):
    agent, _ = scripted(memory={"persistent_store": redis_url, "keep_messages": "all"})
    agent.memory.history("ada").add_messages(exchanges(*map(str, range(5000))))
    middle = agent.memory.turns("ada", limit=2500)[0].id
    before = redis_server.do("INFO", "stats")["total_net_output_bytes"]
    assert questions(agent.memory.turns("ada", before=middle, limit=2)) == ["2498", "2499"]
    agent.memory.annotate(middle, {"a": 1}, "ada"), agent.memory.recent("ada")
    assert redis_server.do("INFO", "stats")["total_net_output_bytes"] - before < 30_000
