"""examples/web-chat, in the system's Chromium, against real workers."""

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
# The refund tool formats the currency, so this makes it slow for as long as a file exists.
SLOW_APP = """
import pathlib, time
from app import CONTEXT, app

class Currency:
    def __str__(self):
        while pathlib.Path("slow-refund").exists():
            time.sleep(0.02)
        return "EUR"

CONTEXT["currency"] = Currency()
"""
WIDTHS = pytest.mark.parametrize("width", [1280, 360])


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

    def start(self, workers=1):
        Path("slow_app.py").write_text(SLOW_APP)
        command = [sys.executable, "-m", "uvicorn", "--app-dir", str(ROOT / "examples/web-chat")]
        command += ["slow_app:app", "--workers", str(workers), "--port", str(self.port)]
        command += ["--header", "connection:close"]  # or the browser would stay with one worker
        command += ["--timeout-worker-healthcheck", "60"]  # a busy machine imports slowly
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=self.variables, stdout=log, stderr=log)
        servers.wait_until(lambda: self.log.read_text().count("startup complete") == workers, 90)

    def stop(self):
        Path("slow-refund").unlink(missing_ok=True)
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
        page, errors = browser.new_context().new_page(), []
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


def sidebar(page):
    if button(page, "Show chats").is_visible():
        button(page, "Show chats").click()
    return page.locator("aside")


class SlowLink:
    """Holds the page's requests to a URL pattern until they are released."""

    def __init__(self, page, pattern):
        self.held, self.is_holding = [], True
        page.route(pattern, self.receive)

    def receive(self, route):
        if self.is_holding:
            self.held.append(route)
        else:
            route.fallback()

    def release(self):
        self.is_holding = False
        for route in self.held:
            route.fallback()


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
    expect(page.locator(".waiting")).to_contain_text("order 7, amount 12.5")
    app.stop()
    app.start(workers=2)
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
    expect(page.locator(".declined p")).to_have_text("Declined, so this was not done.")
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
    expect(alert).to_have_text("The assistant is not available just now. Please try again.")
    shows(page)
    expect(page.get_by_label("Message")).to_have_value("hello")
    button(page, "Send").click()
    shows(page, "hello", "You said: hello")
    expect(alert).to_be_hidden()

    provider.script(Reply("This one breaks off midway.", breaks_off=True))
    button(page, "Regenerate").click()
    expect(alert).to_contain_text("not available")
    shows(page, "hello", "You said: hello")
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator("#editing")).to_be_hidden()

    tab = page.context.new_page()
    tab.goto(page.url)
    send(tab, "newer")
    shows(tab, "hello", "You said: hello", "newer", "You said: newer")
    button(page, "Regenerate").click()
    expect(alert).to_contain_text("changed in another window")
    shows(page, "hello", "You said: hello", "newer", "You said: newer")

    chat = f"{app.url}/api/chats/{page.url.partition('#')[2]}"
    refused = [
        httpx.post(f"{chat}/turns", json={"text": " "}),
        httpx.post(f"{chat}/turns", json={"text": "hi", "replace": "unknown"}),
        httpx.post(f"{chat}/answers", json={"unknown": True}),
        httpx.put(f"{chat}/turns/unknown/rating", json={"rating": "up"}),
        httpx.get(chat, headers={"host": "shop.example"}),
    ]
    assert [response.status_code for response in refused] == [400, 409, 409, 400, 400]
    assert len(provider.requests) == 4


def test_an_edit_that_fails_midway_is_still_an_edit(page, provider):
    class Failing(provider.RequestHandlerClass):
        def _send(self, status, content_type, text):
            if "FAIL" in text:
                start = text[: text.rindex("data:", 0, text.index("FAIL"))]
                text = start + 'data: {"error": {"message": "Overloaded"}}\n\n'
            return super()._send(status, content_type, text)

    provider.RequestHandlerClass = Failing
    provider.script("First.", "It will FAIL here.", "Edited.")
    box = page.get_by_label("Message")
    send(page, "one")
    shows(page, "one", "First.")
    box.fill("draft")
    button(page, "Edit").click()
    send(page, "uno")
    expect(page.get_by_role("alert")).to_contain_text("not available")
    expect(box).to_have_value("uno")
    button(page, "Send").click()
    shows(page, "uno", "Edited.")
    expect(box).to_have_value("draft")


def test_markup_stays_text_and_a_long_chat_pages_on_a_phone(page, app, provider):
    page.set_viewport_size({"width": 360, "height": 700})
    provider.script(Reply(calls=[("order_status", {"order": MARKUP})]), MARKUP + "w" * 300)
    send(page, MARKUP)
    shows(page, MARKUP, MARKUP + "w" * 300)
    expect(page.locator(".tool")).to_contain_text(MARKUP)
    expect(page.locator("img, b:text('bold')")).to_have_count(0)
    assert page.locator("#scroll").evaluate("node => node.scrollWidth") == 360

    with httpx.Client(base_url=f"{app.url}/api/chats", timeout=60) as client:
        for number in range(100):
            client.post(f"/other{number}/turns", json={"text": "hi"}).raise_for_status()
        for number in range(21):
            client.post("/long/turns", json={"text": f"q{number}"}).raise_for_status()
    page.reload()
    expect(page.get_by_role("link")).to_have_count(0)
    button(page, "Show chats").click()
    page.get_by_role("link", name="q0").click()
    questions = page.locator(".question")
    expect(questions).to_have_text([f"q{number}" for number in range(1, 21)])
    expect(questions.last).to_be_in_viewport()
    link = SlowLink(page, "**/*before=*")
    button(page, "Show earlier messages").dblclick()
    button(page, "Show earlier messages").press("Enter")
    link.release()
    expect(questions).to_have_text([f"q{number}" for number in range(21)])
    expect(button(page, "Show earlier messages")).to_have_count(0)
    expect(page.locator("#scroll")).to_be_focused()

    link = SlowLink(page, "**/turns")
    send(page, "q21")
    questions.first.scroll_into_view_if_needed()
    link.release()
    expect(page.locator(".actions")).to_have_count(22)
    expect(questions).to_have_text([f"q{number}" for number in range(22)])
    expect(questions.first).to_be_in_viewport()

    button(page, "Good answer").first.press("Enter")
    expect(page.get_by_role("button", pressed=True)).to_be_focused()

    delete = button(page, "Delete").bounding_box()
    sidebar(page)
    expect(button(page, "New chat")).to_be_focused()
    page.mouse.click(delete["x"] + delete["width"] - 5, delete["y"] + 5)
    expect(button(page, "Show chats")).to_be_focused()
    sidebar(page)
    for count in (50, 100):
        expect(page.get_by_role("link")).to_have_count(count)
        button(page, "Show older chats").click()
    expect(page.get_by_role("link")).to_have_count(102)
    page.get_by_role("link").last.click()
    expect(questions).to_have_text([MARKUP])


@WIDTHS
def test_a_slow_link_loses_no_text_and_mixes_no_chats(page, provider, width):
    page.set_viewport_size({"width": width, "height": 700})
    box, alert = page.get_by_label("Message"), page.get_by_role("alert")
    provider.script(Reply(calls=[REFUND]), Reply(status=401))
    box.fill("first")
    button(page, "Send").dblclick()
    expect(button(page, "Approve")).to_be_enabled()
    first = page.url.partition("#")[2]

    # The model fails while a call waits, after more typing and a switch of chat.
    link = SlowLink(page, "**/turns")
    send(page, "question")
    box.fill("x")
    button(sidebar(page), "New chat").click()
    box.fill("second")
    link.release()
    sidebar(page).get_by_role("link", name="first").click()
    expect(alert).to_contain_text("not available")
    expect(box).to_have_value("question\nx")
    page.reload()
    button(page, "Edit").click()
    button(page, "Cancel").click()
    expect(box).to_have_value("question\nx")
    sidebar(page).get_by_role("link", name="Draft: second").click()
    button(page, "Send").click()
    shows(page, "second", "You said: second")

    # An answer goes on while another chat is open, and that chat's turns are slow to come.
    page.reload()
    provider.script("Better.")
    answer, turns = SlowLink(page, "**/turns"), SlowLink(page, f"**/chats/{first}")
    button(page, "Regenerate").click()
    sidebar(page).get_by_role("link", name="first").click()
    shows(page)
    with page.expect_response("**/turns"):
        answer.release()
    shows(page)
    sidebar(page).get_by_role("link", name="second").click()
    with page.expect_response(f"**/chats/{first}"):
        turns.release()
    shows(page, "second", "Better.")

    page.context.set_offline(True)
    send(page, "anyone?")
    expect(alert).to_have_text("We cannot reach the shop. Check your connection.")
    expect(box).to_have_value("anyone?")
    page.context.set_offline(False)
    button(page, "Send").click()
    shows(page, "second", "Better.", "anyone?", "You said: anyone?")
    expect(alert).to_be_hidden()


def test_calls_show_their_true_state_in_every_tab(page, provider):
    another = ("refund", {"order": 8, "amount": 3})
    provider.script(
        Reply(calls=[REFUND, another]), Reply(calls=[("refund", {"order": 9, "amount": 1})])
    )
    send(page, "Refund both")
    button(page, "Approve").first.click()
    expect(page.locator(".approved")).to_contain_text("once you have answered the others")
    expect(button(page, "Approve")).to_be_enabled()

    # This tab loads the chat once, and then hears nothing new until the link is released.
    tab = page.context.new_page()
    link = SlowLink(tab, "**/api/chats/*")
    tab.route("**/api/chats/*", lambda route: route.continue_(), times=1)
    tab.goto(page.url)
    expect(button(tab, "Approve")).to_be_enabled()
    Path("slow-refund").touch()
    button(page, "Approve").click()
    chat = page.url.replace("#", "api/chats/")
    servers.wait_until(lambda: '"started"' in httpx.get(chat, timeout=60).text, 30)
    with tab.expect_response("**/answers") as answered:
        button(tab, "Approve").click()
    assert answered.value.status == 409
    link.release()
    shows(tab, "Refund both")
    for each in (page, tab):
        expect(each.locator(".started").first).to_contain_text("no result yet")
        expect(each.locator(".failed")).to_have_count(0)
        expect(each.get_by_role("alert")).to_be_hidden()
    Path("slow-refund").unlink()
    for each in (page, tab):
        expect(each.locator(".done")).to_have_count(2)
        expect(button(each, "Approve")).to_be_enabled()

    # The second click of a double click lands on the next refund.
    button(page, "Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator(".waiting")).to_contain_text("order 9")
    assert len(provider.requests) == 2
