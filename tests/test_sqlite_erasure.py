"""What is erased on purpose leaves SQLite's files, while the store is still open."""

import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from coldagent import StoreError
from coldagent.flow import run
from coldagent.stores.contract import Address, Write
from coldagent.stores.sql import sqlite
from harness import faults
from tests.support.helpers import KEY, scripted, stored

ADA = Address("", "ada")


def is_on_disk(word):
    # Read by a child: closing any file handle in this process would drop SQLite's locks.
    return word.encode() in subprocess.check_output(["cat", *Path().glob("chats.db*")])


@pytest.fixture
def agent(sqlite_url):
    with scripted(memory={"persistent_store": sqlite_url})[0] as agent:
        yield agent


@pytest.fixture
def store(tmp_path):
    store = sqlite.SQLiteStore(tmp_path / "chats.db")
    yield store
    store.disconnect()


def write(store, *records, address=ADA, **fields):
    assert run(store.write(address, Write(run(store.read(address, 0)).cursor, records, **fields)))


@contextmanager
def another_reader():
    with closing(sqlite3.connect("chats.db")) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM coldagent_records")
        yield


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("erase", ["clear", "forget"])
def test_a_conversation(agent, erase, size):
    agent.chat("tulip" * size, "ada"), agent.chat("daisy", "bob")
    assert is_on_disk("tulip")
    getattr(agent.memory, erase)("ada")
    assert (is_on_disk("tulip"), is_on_disk("daisy")) == (False, True)


def test_a_preference_and_a_persona(agent):
    agent.preferences.update("ada", {"flower": "tulip"}), agent.system_message("daisy", "ada")
    agent.preferences.update("ada", {"flower": None})
    assert (is_on_disk("tulip"), is_on_disk("daisy")) == (False, True)
    agent.system_message("", "ada")
    assert not is_on_disk("daisy")


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize(
    "change", [{"at": 1, "note": b"new"}, {"edits": {1: b"rose"}, "note": b"new"}]
)
def test_a_write_that_erases(store, change, size):
    write(store, b"daisy", b"tulip" * size, note=b"tulip note")
    assert is_on_disk("tulip")
    write(store, erases=True, **change)
    assert (is_on_disk("tulip"), is_on_disk("daisy")) == (False, True)


def test_other_writes_pay_for_no_checkpoint(store):
    sizes = []
    for at in None, None, 1, 1:
        write(store, b"step %d" % len(sizes), at=at)
        sizes.append(Path("chats.db-wal").stat().st_size)
    assert sizes == sorted({0, *sizes})[1:]


def test_clear_says_so_when_a_reader_keeps_the_old_pages(agent, monkeypatch):
    agent.chat("tulip", "ada")
    monkeypatch.setattr(sqlite, "TIMEOUT_SECONDS", 0.1)
    with another_reader(), pytest.raises(StoreError, match="Call clear again"):
        agent.memory.clear("ada")
    assert stored(agent, "ada") == []
    assert not is_on_disk("tulip")


def test_a_write_that_a_reader_holds_up_is_finished_by_the_next_call(store, monkeypatch, caplog):
    write(store, b"daisy", b"tulip")
    monkeypatch.setattr(sqlite, "TIMEOUT_SECONDS", 0.1)
    with another_reader():
        write(store, at=1, erases=True)
        assert is_on_disk("tulip")
    assert "erased text stays on disk" in caplog.text
    assert run(store.read(ADA, 10)).records == [b"daisy"]
    assert not is_on_disk("tulip")


def test_processes_that_erase_at_once_all_succeed(agent):
    def work(user):
        for _ in range(15):
            agent.chat(f"tulip{user}", user)
            agent.memory.clear(user)
            assert not is_on_disk(f"tulip{user}")

    faults.join([faults.fork(work, user) for user in range(4)], 60)
    assert not is_on_disk("tulip")


def test_undo_and_replace(agent):
    agent.chat("daisy", "ada"), agent.chat("tulip", "ada")
    agent.memory.undo("ada")
    assert not is_on_disk("tulip")
    agent.chat("rose", "ada", replace=agent.chat("lupin", "ada").turn_id)
    assert (is_on_disk("lupin"), is_on_disk("daisy")) == (False, True)


def test_a_title_and_metadata(agent):
    turn = agent.chat("hello", "ada", metadata={"flower": "tulip"}).turn_id
    agent.memory.set_title("lupin", "ada")
    agent.memory.annotate(turn, {"flower": None}, "ada")
    assert not is_on_disk("tulip")
    agent.memory.set_title("rose", "ada")
    assert not is_on_disk("lupin")


def test_rekey(agent, sqlite_url):
    agent.chat("tulip", "ada")
    with scripted(memory={"persistent_store": sqlite_url, "encryption_key": KEY})[0] as sealed:
        sealed.memory.rekey("ada", from_plain=True)
        assert not is_on_disk("tulip")
