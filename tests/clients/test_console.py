"""The console, in headless Chromium."""

import json
import os
import pty
import re
import shutil
import subprocess
from urllib.parse import quote

import pytest
from conftest import BINARY, PATIENCE, eventually, free_port, mqtt
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)> &amp; <b>\"'"
RULE = """
[notify.rules.door]
on = 'door'
to = ['role:member', 'user:admin']
title = '{{ payload.title }}'
body = '{{ payload.title }}'
url = '{{ payload.url }}'
active = ['inbox']
"""

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        assert program, "these tests need chromium on PATH"
        yield playwright.chromium.launch(executable_path=program, args=[*FLAGS, "--disable-component-update"])


@pytest.fixture
def visit(browser):
    """Opens a page in a browser of its own. A script's error, an alert or a blocked resource fails the test."""
    problems = []

    def visit_one(url):
        page = browser.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("dialog", lambda it: (it.type == "alert" and problems.append(it.message), it.accept()))
        page.goto(url)
        return page

    yield visit_one
    for context in browser.contexts:
        context.close()
    assert problems == []


@pytest.fixture
def enter(visit):
    def enter_as(daemon, user, place):
        if user != "admin":
            daemon.call("PUT", f"users/{quote(user)}", {"roles": ["member"]})
        page = visit(daemon.cli("console", user).strip())
        expect(page.get_by_role("navigation")).to_be_visible()
        go(page, place)
        return page

    return enter_as


def go(page, place):
    page.evaluate("place => location.hash = `#/${place}`", place)


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def test_a_member_signs_in_by_password_sees_only_their_pages_and_signs_out(daemon, visit):
    daemon.cli("user", "add", "ana", "--role", "member", "--password-stdin", stdin="secret")
    page = visit(daemon.url)
    for password in ["wrong", "secret"]:
        page.get_by_label("User").fill("ana")
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_count(int(password == "wrong"))
    pages = ["Chat", "Inbox", "Feed", "Mailbox", "Notifications", "Account"]
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(pages)
    assert page.evaluate("document.cookie") == ""
    go(page, "account")
    press(page, "Create a token")
    assert daemon.call("GET", "me", token=page.locator(".secret").inner_text())["name"] == "ana"
    press(page, "Sign out")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


def test_a_first_start_in_a_terminal_prints_a_link_that_works_once(tmp_path, visit):
    (tmp_path / "m.toml").write_text("data_dir = 'data'\nhttp.listen = '127.0.0.1:0'\nmqtt.listen = []")
    screen, terminal = pty.openpty()
    with subprocess.Popen([BINARY, "--config", tmp_path / "m.toml"], stdout=terminal) as process:
        try:
            link = next(line.strip() for line in os.fdopen(screen) if "#link=" in line)
            expect(visit(link).get_by_role("heading", name="Overview")).to_be_visible()
            expect(visit(link).get_by_role("alert")).to_contain_text("has been used")
        finally:
            process.terminate()


def test_two_users_chat_edit_remove_and_go_on_after_a_crash(start, enter):
    daemon = start(f"http.listen = '127.0.0.1:{free_port()}'")
    for room in ["lobby", "other"]:
        daemon.cli("chat", "create", room)
    ana, bo = (enter(daemon, user, "chat/lobby") for user in ["ana", "bo"])
    expect(ana.locator(".present")).to_contain_text("bo")
    ana.get_by_label("Message", exact=True).fill("H")
    expect(bo.get_by_text("ana is typing")).to_be_visible()
    say(ana, "Hello")
    say(ana, "Oops")
    expect(bo.locator(".message .text")).to_have_text(["Hello", "Oops"])
    for index, action in [(1, "Remove"), (0, "Edit")]:
        ana.locator(".message").nth(index).hover()
        press(ana.locator(".message").nth(index), action)
    ana.get_by_label("Text").fill("Hello there")
    press(ana, "Save")
    expect(bo.locator(".message .text")).to_have_text(["Hello there"])
    expect(bo.locator(".message button")).to_have_count(0)

    daemon.crash()
    daemon.cli("chat", "post", "lobby", "Back")
    daemon.cli("chat", "post", "other", "Elsewhere")
    expect(bo.locator(".message .text")).to_have_text(["Hello there", "Back"])
    expect(bo.get_by_role("link", name="other").locator(".badge")).to_have_text("1")


def test_history_comes_on_scrolling_up_and_a_reader_there_is_not_moved(daemon, enter):
    daemon.cli("chat", "create", "r")
    for number in range(400):
        daemon.call("POST", "chat/rooms/r/messages", {"text": f"m{number}"})
    page = enter(daemon, "ana", "chat/r")
    log, text = page.get_by_role("log"), lambda it: page.get_by_text(it, exact=True)
    expect(text("m399")).to_be_in_viewport()
    daemon.cli("chat", "post", "r", "followed")
    expect(text("followed")).to_be_in_viewport()

    eventually(lambda: log.evaluate("log => log.scrollTop = 0") or text("m0").count())
    text("m0").scroll_into_view_if_needed()
    daemon.cli("chat", "post", "r", "latest")
    expect(text("m0")).to_be_in_viewport()
    assert page.locator(".message").count() <= 250
    eventually(lambda: log.evaluate("log => { log.scrollTop = log.scrollHeight }") or text("latest").count())
    shown = page.locator(".message .text").all_inner_texts()
    assert shown == [*(f"m{number}" for number in range(400)), "followed", "latest"][-len(shown) :]


def test_a_notification_arrives_and_is_switched_off(start, enter):
    daemon = start(RULE)
    page = enter(daemon, "ana", "inbox")
    badge = page.get_by_role("navigation").locator(".badge")
    daemon.cli("pub", "door", '{"title": "Open"}')
    expect(badge).to_have_text("1")
    expect(page.locator(".entry strong")).to_have_text(["Open"])
    press(page, "Mark as read")
    expect(badge).to_have_count(0)
    go(page, "settings")
    with page.expect_response(re.compile("settings/door")):
        page.get_by_role("switch", name="door by inbox").click()
    daemon.cli("pub", "door", '{"title": "Again"}')
    assert [it["title"] for it in daemon.call("GET", "notify/inbox?user=ana")["items"]] == ["Open"]
    assert len(daemon.call("GET", "notify/inbox")["items"]) == 2
    press(page, "Set")
    expect(page.get_by_text("On from 22:00 to 07:00")).to_be_visible()


def kill_a_job(daemon, queue, body):
    daemon.call("PUT", f"queues/{quote(queue)}", {"max_attempts": 1})
    daemon.cli("queue", "send", queue, body)
    (job,) = daemon.call("POST", f"queues/{quote(queue)}/take", {})["items"]
    daemon.call("POST", f"queues/{quote(queue)}/release", {"receipts": [job["receipt"]], "error": body})


def test_a_dead_letter_is_redriven(daemon, enter):
    kill_a_job(daemon, "resize", "cat.jpg")
    page = enter(daemon, "admin", "queues")
    page.get_by_role("link", name="resize").click()
    press(page, "Redrive")
    expect(page.get_by_role("region", name="Jobs")).to_contain_text("cat.jpg")
    assert daemon.call("GET", "queues/resize")["dead"] == 0


def test_markup_in_each_kind_of_text_shows_as_typed(start, enter):
    daemon, name = start(RULE), quote(MARKUP)
    daemon.call("PUT", f"users/{name}", {"roles": ["member"], "display_name": MARKUP})
    token = daemon.call("POST", f"users/{name}/tokens", {"label": MARKUP})["token"]
    daemon.call("PUT", f"chat/rooms/{name}", {"title": MARKUP, "description": MARKUP})
    daemon.call("POST", f"chat/rooms/{name}/messages", {"text": f"{MARKUP} javascript:alert(1)"}, token)
    hook = daemon.call("POST", f"chat/rooms/{name}/webhooks", {"name": MARKUP})["url"].split("/api/v1/")[1]
    daemon.call("POST", hook, {"attachments": [{"title": "<i>attached"}]})
    daemon.call("POST", "feed/events", {"type": "private", "to": "admin", "text": MARKUP}, token)
    daemon.call("POST", "mailboxes/admin/messages", {"body": MARKUP}, token)
    daemon.cli("pub", "door", json.dumps({"title": MARKUP, "url": "javascript:alert(1)"}))
    daemon.cli("pub", MARKUP, MARKUP, "--retain")
    kill_a_job(daemon, MARKUP, MARKUP)
    mqtt("sub", daemon.ports["mqtt"], "-u", MARKUP, "-P", token, "-c", "-i", MARKUP, "-t", "$chat/+", "-E")
    page = enter(daemon, "admin", "overview")
    places = {f"chat/{name}": 7, "inbox": 2, "feed": 2, "mailbox": 2, "topics": 2, f"queues/{name}": 3}
    for place, count in (places | {"clients": 2, "users": 2, "rules": 0, "relay": 0, "api": 0}).items():
        go(page, place)
        expect(page.locator(f"main.{place.split('/')[0]} h1")).to_be_visible()
        eventually(lambda count=count: page.get_by_role("main").inner_text().count(MARKUP) == count)
        assert page.locator("main :is(img, b, i, [href^='javascript'])").count() == 0


def test_a_page_on_another_origin_can_neither_act_nor_open_a_websocket(start, enter, mock):
    """Even one that is listed, and on the same site, where SameSite does not help."""
    attempts = """async (url) => {
        const post = (options) => fetch(`${url}/api/v1/publish/a?retain=true`, { method: "POST", body: "x", credentials: "include", ...options });
        await Promise.allSettled([post({}), post({ mode: "no-cors" }), post({ headers: { "Messaging-Session": "cookie" } })]);
        const socket = new WebSocket(`${url.replace("http", "ws")}/mqtt`, "mqtt");
        socket.binaryType = "arraybuffer";
        socket.onopen = () => socket.send(new Uint8Array([16, 12, 0, 4, 77, 81, 84, 84, 4, 2, 0, 0, 0, 0]));
        return new Promise((resolve) => {
            socket.onmessage = ({ data }) => resolve(new Uint8Array(data)[3]);
            socket.onerror = () => resolve("refused");
        });
    }"""  # noqa: E501
    for extra, outcome in [("", "refused"), (f"http.allowed_origins = ['{mock.url}']", 5)]:
        daemon = start(extra)
        page = enter(daemon, "admin", "topics")
        page.goto(mock.url)
        assert page.evaluate(attempts, daemon.url) == outcome
        assert daemon.call("GET", "retained?filter=a")["items"] == []
