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


def composer(page):
    return page.get_by_label("Message", exact=True)


def set_hidden(page, is_hidden):
    script = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(script, is_hidden)


def hold(page, pattern):
    """Holds back the next such request, and returns a function that waits for it."""
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)
    return lambda: eventually(lambda: page.wait_for_timeout(10) or held)[0]


def test_a_dialog_shows_the_present_and_saves_only_what_was_changed_in_it(daemon, enter):
    daemon.call("PUT", "users/Doe%2C%20J", {})
    daemon.call("PUT", "users/bo", {})
    daemon.call("PUT", "chat/rooms/r", {"members": ["Doe, J"]})
    page = enter(daemon, "admin", "chat/r")
    expect(composer(page)).to_be_focused()
    daemon.call("PUT", "chat/rooms/r", {"title": "New"})
    press(page, "Settings")
    expect(page.get_by_label("Title")).to_have_value("New")
    daemon.call("PUT", "chat/rooms/r", {"private": True, "title": "Newer"})
    members = page.get_by_label("Members, one")
    members.fill(f"{members.input_value()}\nbo")
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_role("heading", name="Newer")).to_be_visible()
    room = daemon.call("GET", "chat/rooms/r")
    assert (room["private"], room["members"]) == (True, ["Doe, J", "admin", "bo"])

    go(page, "users")
    row = page.get_by_role("row").filter(has=page.get_by_text("bo", exact=True))
    expect(row).to_be_visible()
    daemon.call("PUT", "users/bo", {"email": "one@example.org"})
    press(row, "Edit")
    expect(page.get_by_label("Email address")).to_have_value("one@example.org")
    daemon.call("PUT", "users/bo", {"email": "two@example.org"})
    page.get_by_label("Display name").fill("Bo")
    page.get_by_label("member", exact=True).check()
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    user = daemon.call("GET", "users/bo")
    assert (user["email"], user["display_name"], user["roles"]) == ("two@example.org", "Bo", ["member"])


@pytest.mark.parametrize("removed", ["chat/rooms/r", "chat/rooms/r/members/ana"])
def test_a_room_that_is_gone_says_so_and_is_left_alone(daemon, enter, removed):
    daemon.call("PUT", "users/ana", {})
    settings = {"private": True, "members": ["ana"]}
    daemon.call("PUT", "chat/rooms/r", settings)
    page = enter(daemon, "ana", "chat/r")
    expect(page.locator(".present")).to_contain_text("ana")
    daemon.call("DELETE", removed)
    expect(page.get_by_role("alert")).to_contain_text("deleted")
    expect(composer(page)).to_have_count(0)
    requests = []
    page.on("request", lambda it: "/rooms/r" in it.url and requests.append(it.url))
    page.wait_for_timeout(4000)
    assert requests == []
    daemon.call("PUT", "chat/rooms/r", settings)
    expect(composer(page)).to_be_visible()


def test_a_tab_follows_a_sign_in_in_another_and_drops_its_drafts(daemon, enter):
    daemon.cli("chat", "create", "r")
    page = enter(daemon, "ana", "chat/r")
    composer(page).fill("Private")
    with page.expect_popup() as popup:
        page.evaluate("url => { open(url) }", link := daemon.cli("console").strip())
    expect(popup.value.get_by_role("heading", name="Overview")).to_be_visible()
    # Sooner than the tab would ask by itself.
    expect(page.locator("nav footer")).to_contain_text("admin", timeout=10000)
    expect(composer(page)).to_have_value("")
    page.goto(link)
    expect(page.get_by_role("status")).to_contain_text("has been used")


def test_typed_text_is_not_lost(daemon, enter):
    for room in "ab":
        daemon.cli("chat", "create", room)
    daemon.cli("pub", "door", "open", "--retain")
    page = enter(daemon, "admin", "chat/a")
    request = hold(page, "**/rooms/a/messages")
    say(page, "Failed")
    composer(page).fill("Draft")
    go(page, "chat/b")
    expect(composer(page)).to_have_value("")
    request().abort()
    expect(page.get_by_role("status")).to_contain_text("Not sent to a")
    go(page, "chat/a")
    expect(composer(page)).to_have_value("Draft\nFailed")

    go(page, "mailbox")
    request = hold(page, "**/mailboxes/admin/messages")
    page.get_by_label("To", exact=True).fill("admin")
    page.get_by_label("Text").fill("First")
    press(page, "Send")
    page.get_by_label("Text").fill("Second")
    request().continue_()
    expect(page.get_by_label("To", exact=True)).to_have_value("")
    expect(page.get_by_label("Text")).to_have_value("Second")

    go(page, "topics")
    page.get_by_label("Topic", exact=True).fill("typed")
    page.get_by_role("treeitem").click()
    expect(page.locator(".payload")).to_have_text("open")
    expect(page.get_by_label("Topic", exact=True)).to_have_value("typed")


def test_a_chat_stays_at_its_end_when_a_keyboard_opens(daemon, enter):
    daemon.cli("chat", "create", "r")
    for number in range(40):
        daemon.call("POST", "chat/rooms/r/messages", {"text": f"m{number}"})
    page = enter(daemon, "ana", "chat/r")
    for height in [800, 400, 800, 400]:
        page.set_viewport_size({"width": 390, "height": height})
        # Sooner than a redraw would put it right.
        expect(page.get_by_text("m39")).to_be_in_viewport(timeout=2000 if height == 400 else None)
    composer(page).fill("Last")
    press(page, "Send")
    expect(page.get_by_role("log").get_by_text("Last")).to_be_in_viewport()
    expect(composer(page)).to_be_focused()
    page.set_viewport_size({"width": 390, "height": 800})
    go(page, "account")
    expect(page.get_by_label("Display name")).to_be_visible()


def test_the_tree_shows_payloads_as_they_are_and_drops_cleared_topics(daemon, enter):
    payload = '{"b": 1.0, "2": 12345678901234567890, "b": 1e400}'
    for topic in "abc":
        daemon.cli("pub", topic, payload, "--retain")
    page = enter(daemon, "admin", "topics")
    page.get_by_role("treeitem").first.click()
    assert page.locator(".payload").text_content() == payload
    expect(page.get_by_label("Topic", exact=True)).to_have_value("a")
    press(page, "Clear")
    expect(page.get_by_role("treeitem").locator("bdi")).to_have_text(["b", "c"])
    set_hidden(page, True)
    daemon.call("DELETE", "retained?filter=b")
    set_hidden(page, False)
    expect(page.get_by_role("treeitem").locator("bdi")).to_have_text(["c"])
    expect(page.get_by_text("1 topic,")).to_be_visible()


def test_all_notifications_are_marked_as_read_from_a_later_page(start, enter):
    daemon = start(RULE)
    for number in range(55):
        daemon.call("POST", "publish/door", {"title": number})
    eventually(lambda: daemon.call("GET", "notify/inbox")["unread"] == 55)
    page = enter(daemon, "admin", "inbox")
    press(page, "Next")
    expect(page.locator(".entry")).to_have_count(5)
    press(page, "Mark all as read")
    expect(page.get_by_role("navigation").locator(".badge")).to_have_count(0)
    assert daemon.call("GET", "notify/inbox")["unread"] == 0


def test_a_page_opened_in_an_outage_recovers(daemon, enter):
    page = enter(daemon, "admin", "account")
    page.route("**/api/v1/users?*", lambda route: route.abort(), times=1)
    go(page, "users")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_role("button", name="Edit")).to_be_visible()


def test_only_what_can_work_is_offered(start, enter, visit):
    role = "roles.reader = { subscribe = ['$chat/+'], publish = ['$chat/other'] }"
    daemon = start(f"mqtt.enabled = false\npublic_url = 'https://m.example.org'\n{role}")
    daemon.cli("chat", "create", "r")
    daemon.cli("queue", "create", "q")
    daemon.call("PUT", "users/bo", {"roles": ["reader"]})
    admin, bo = (
        visit(f"{daemon.url}/#link={daemon.call('POST', 'session/links', {'user': user})['link']}")
        for user in ["admin", "bo"]
    )
    expect(bo.get_by_role("navigation")).to_be_visible()
    go(bo, "chat/r")
    expect(bo.get_by_text("may only read")).to_be_visible()
    admin.get_by_role("link", name="Users").click()
    expect(admin.get_by_role("link", name="Clients")).to_have_count(0)
    admin.get_by_role("button", name="Edit").first.click()
    press(admin, "Make a sign-in link")
    expect(admin.locator(".secret")).to_contain_text("https://m.example.org/#link=")
    go(admin, "queues")
    press(admin, "New queue")
    for name, problem in [("q", "There is a queue of this name"), ("..", "must not be . or ..")]:
        admin.get_by_label("Name").fill(name)
        press(admin, "Create")
        expect(admin.get_by_role("alert")).to_contain_text(problem)
