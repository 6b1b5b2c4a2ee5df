"""examples/web-chat, in the system's Chromium, against two workers."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from harness import servers
from tests.support.helpers import ROOT, environment
from tests.support.provider import Reply

expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
REFUND = ("refund", {"order": 7, "amount": 12.5})


class App:
    def __init__(self, provider):
        self.port = servers.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = Path("uvicorn.log")
        self.variables = environment(
            OPENAI_API_KEY="test-key",
            OPENAI_BASE_URL=provider.url + "/v1",
            COLDAGENT_MODEL__MODEL_NAME="gpt-5-nano",
        )

    def start(self):
        command = [sys.executable, "-m", "uvicorn", "--app-dir", str(ROOT / "examples/web-chat")]
        command += ["app:app", "--workers", "2", "--port", str(self.port)]
        command += ["--header", "connection:close"]  # or the browser would stay with one worker
        command += ["--timeout-worker-healthcheck", "60"]  # a busy machine imports slowly
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=self.variables, stdout=log, stderr=log)
        servers.wait_until(lambda: self.log.read_text().count("startup complete") == 2, 90)

    def stop(self):
        self.process.terminate()
        self.process.wait()
        assert "Traceback" not in self.log.read_text()


@pytest.fixture
def app(provider):
    app = App(provider)
    try:
        app.start()
        yield app
    finally:
        app.stop()


@pytest.fixture
def page(app):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is missing: run scripts/test"
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[loopback_only])
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept("Renamed"))
        page.goto(app.url)
        yield page
        browser.close()
    assert errors == []


@pytest.fixture
def hung_up(provider):
    """Makes a reply stall at the word STALL. The event is set when the app drops that request."""
    event = threading.Event()

    class Stalling(provider.RequestHandlerClass):
        def _send(self, status, content_type, text):
            if "STALL" not in text:
                return super()._send(status, content_type, text)
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.end_headers()
            self.wfile.write(text[: text.rindex("data:", 0, text.index("STALL"))].encode())
            self.rfile.read()
            return event.set()

    provider.RequestHandlerClass = Stalling
    return event


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def shows(page, *texts):
    """The questions and answers on the page, once no turn is running."""
    expect(button(page, "Send")).to_be_visible()
    expect(page.locator(".question, .text")).to_have_text(list(texts))


def last_prompt(provider):
    return [message["content"] for message in provider.body["messages"][1:]]


def test_chat_regenerate_edit_rate_rename_and_delete(page, provider):
    provider.script("First.", "Second.", "Again.", "Edited.", "Elsewhere.")
    send(page, "one")
    shows(page, "one", "First.")
    page.get_by_label("Message").fill("two")
    page.keyboard.press("Enter")
    shows(page, "one", "First.", "two", "Second.")

    button(page, "Regenerate").click()
    shows(page, "one", "First.", "two", "Again.")
    assert last_prompt(provider) == ["one", "First.", "two"]

    button(page, "Edit").first.click()
    expect(page.get_by_label("Message")).to_have_value("one")
    send(page, "uno")
    shows(page, "uno", "Edited.")
    assert last_prompt(provider) == ["uno"]

    chosen = page.get_by_role("button", pressed=True)
    for thumb, count in [("Good answer", 1), ("Bad answer", 1), ("Bad answer", 0)]:
        with page.expect_response("**/rating"):
            button(page, thumb).click()
        page.reload()
        shows(page, "uno", "Edited.")
        expect(chosen).to_have_count(count)
        expect(chosen.and_(button(page, thumb))).to_have_count(count)

    chats = page.get_by_role("link")
    button(page, "Rename").click()
    expect(chats).to_have_text(["Renamed"])
    button(page, "New chat").click()
    shows(page)
    send(page, "other")
    shows(page, "other", "Elsewhere.")
    assert last_prompt(provider) == ["other"]
    expect(chats).to_have_text(["other", "Renamed"])

    chats.last.click()
    shows(page, "uno", "Edited.")
    button(page, "Delete").click()
    expect(chats).to_have_text(["other"])
    button(page, "Delete my data").click()
    expect(chats).to_have_count(0)
    assert b"Elsewhere" not in b"".join(file.read_bytes() for file in Path().glob("web-chat.db*"))


def test_stop_keeps_what_was_shown(page, provider, hung_up):
    provider.script(Reply(calls=[("order_status", {"order": 7})]), "It came on STALL Monday.")
    send(page, "Where is it?")
    expect(page.locator(".tool")).to_contain_text("Order 7 was delivered")
    expect(page.locator(".text")).to_have_text("It came on")
    button(page, "Stop").click()
    expect(page.locator(".actions")).to_contain_text("stopped")
    assert hung_up.wait(30)
    page.reload()
    shows(page, "Where is it?", "It came on")

    provider.script("STALL")  # before the first word, and so before the headers
    hung_up.clear()
    send(page, "Go on")
    servers.wait_until(lambda: len(provider.requests) == 3)
    assert last_prompt(provider)[-2].strip() == "It came on"
    button(page, "Stop").click()
    assert hung_up.wait(30)
    expect(button(page, "Send")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_approval_survives_a_restart(page, app, provider):
    provider.script(Reply(calls=[REFUND]), "Done.")
    send(page, "Refund it")
    expect(page.locator(".waiting")).to_contain_text('refund {"order":7,"amount":12.5}')
    app.stop()
    app.start()
    page.reload()
    button(page, "Approve").click()
    shows(page, "Refund it", "Done.")
    expect(page.locator(".tool.done")).to_contain_text("Refunded 12.50 EUR to demo.")
    assert last_prompt(provider)[-1] == "Refunded 12.50 EUR to demo."

    provider.script(Reply(calls=[REFUND, ("refund", {"order": 8, "amount": 3})]), "One of two.")
    send(page, "And these")
    expect(button(page, "Decline")).to_have_count(2)
    button(page, "Decline").first.click()
    expect(button(page, "Approve")).to_have_count(1)
    button(page, "Approve").click()
    shows(page, "Refund it", "Done.", "And these", "One of two.")
    declined, approved = last_prompt(provider)[-2:]
    assert "Refunded" not in declined
    assert approved == "Refunded 3.00 EUR to demo."

    provider.script(Reply(calls=[REFUND]), "Very well.")
    send(page, "Once more")
    expect(button(page, "Approve")).to_be_enabled()
    send(page, "Never mind")
    expect(page.locator(".text").last).to_have_text("Very well.")
    expect(button(page, "Approve")).to_have_count(0)


def test_errors_reach_the_page_and_lose_nothing(page, app, provider):
    alert = page.get_by_role("alert")
    provider.script(Reply(status=401))
    with page.expect_response("**/turns") as answered:
        send(page, "hello")
    assert answered.value.status == 502
    expect(alert).to_contain_text("Authentication")
    shows(page)
    expect(page.get_by_label("Message")).to_have_value("hello")
    button(page, "Send").click()
    shows(page, "hello", "You said: hello")
    expect(alert).to_be_hidden()

    provider.script(Reply("This one breaks off midway.", breaks_off=True))
    button(page, "Regenerate").click()
    expect(alert).to_contain_text("not available")
    shows(page, "hello", "You said: hello")

    chat = f"{app.url}/api/chats/{page.url.partition('#')[2]}"
    refused = [
        httpx.post(f"{chat}/turns", json={"text": " "}),
        httpx.post(f"{chat}/turns", json={"text": "hi", "replace": "unknown"}),
        httpx.post(f"{chat}/answers", json={"unknown": True}),
        httpx.put(f"{chat}/turns/unknown/rating", json={"rating": "up"}),
        httpx.get(chat, headers={"host": "shop.example"}),
    ]
    assert [response.status_code for response in refused] == [400] * 5
    assert len(provider.requests) == 3


def test_markup_stays_text_and_a_long_chat_pages_on_a_phone(page, app, provider):
    page.set_viewport_size({"width": 360, "height": 700})
    provider.script(Reply(calls=[("order_status", {"order": MARKUP})]), MARKUP + "w" * 300)
    send(page, MARKUP)
    shows(page, MARKUP, MARKUP + "w" * 300)
    expect(page.locator(".tool")).to_contain_text(MARKUP)
    expect(page.locator("img, b:text('bold')")).to_have_count(0)
    assert page.locator("#scroll").evaluate("node => node.scrollWidth") == 360

    for number in range(21):
        httpx.post(f"{app.url}/api/chats/long/turns", json={"text": f"q{number}"}, timeout=60)
    page.reload()
    expect(page.get_by_role("link")).to_have_count(0)
    button(page, "Show chats").click()
    page.get_by_role("link", name="q0").click()
    questions = page.locator(".question")
    expect(questions).to_have_text([f"q{number}" for number in range(1, 21)])
    expect(questions.last).to_be_in_viewport()
    button(page, "Show earlier messages").click()
    expect(questions).to_have_text([f"q{number}" for number in range(21)])
    expect(button(page, "Show earlier messages")).to_have_count(0)
