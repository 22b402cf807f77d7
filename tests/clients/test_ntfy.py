"""ntfy's clients, and the same requests to the daemon and to a real ntfy server."""

import base64
import http.client
import json
import os
import re
import subprocess
import time

import apprise
import pytest
from conftest import PATIENCE, eventually, free_port, is_listening

CONFIG = """
notify.ntfy.listen = '127.0.0.1:0'
roles.home = { publish = ['$ntfy/home_*', '$ntfy/up*'], subscribe = ['$ntfy/home_*', '$ntfy/up*'] }
"""
BASIC = "Basic " + base64.b64encode(b"ana:secret").decode()
ALERT = {"labels": {"alertname": "A", "instance": "i", "severity": "s"}, "startsAt": "t0", "generatorURL": "g"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(30)
# Method, path, headers, body. `{first}` is the id of the first message.
REQUESTS = [
    ("POST", "/home_a", {}, " plain text\n"),
    ("PUT", "/home_a", {}, ""),
    ("GET", "/home_a/publish?message=a%5Cnb&t=Title&p=max&ta=x,+y", {}, None),
    ("GET", "/home_a/send?m=x&click=https://example.org&icon=https://example.org/i.png", {}, None),
    ("GET", "/home_b/trigger", {}, None),
    ("POST", "/home_a?title=query&priority=1", {"Title": "Grüße".encode(), "X-Tags": "a,b", "prio": "High"}, "x"),
    ("POST", "/home_a", {"X-Title": "=?UTF-8?B?8J+HqfCfh6o=?=", "Tags": "=?UTF-8?Q?=C3=84pfel?=, b"}, "x"),
    ("POST", "/home_b?priority=5", {"Priority": "u=3, i", "Markdown": "yes"}, "*x*"),
    ("POST", "/home_b", {"Priority": "u=3, i", "Content-Type": "text/markdown"}, "x"),
    ("POST", "/home_b", {"Cache": "no"}, "not cached"),
    ("POST", "/home_b", {"Attach": "https://example.org/a/flower.jpg?x=1"}, ""),
    (
        "POST",
        "/home_b",
        {"Actions": "view, Open, https://e.org, clear=true; http, 'A, b', http://e.org, method=put"},
        "x",
    ),
    ("POST", "/home_b", {"Actions": 'broadcast, "Say \\"hi\\"", extras.cmd=a, intent=i; copy, C, 123'}, "x"),
    ("POST", "/home_b", {"Actions": '[{"action":"http","label":"L","url":"u","headers":{"A":"b"},"body":null}]'}, "x"),
    (
        "POST",
        "/",
        {"X-Title": "header", "Tags": "h"},
        {"topic": "home_a", "title": "json", "tags": None, "priority": 4},
    ),
    ("POST", "/?click=c", {}, {"topic": "home_a", "message": "m", "tags": ["a"], "markdown": True, "delay": None}),
    ("POST", "/home_a/s1", {}, "first of a sequence"),
    ("POST", "/home_a", {"X-Sequence-ID": "s1"}, "second"),
    ("PUT", "/home_a/s1/clear", {}, None),
    ("DELETE", "/home_a/s1", {}, None),
    ("POST", "/home_a", {"X-Poll-ID": "abc"}, ""),
    ("POST", "/home_c", {"In": "2h"}, "later"),
    ("POST", "/home_c", {"At": "{hour}"}, "sooner"),
    ("POST", "/home_f", {"Filename": "notes.txt"}, "text"),
    ("PUT", "/home_f?m=look", {}, PNG),
    ("PUT", "/home_f", {}, b"\xff\x00"),
    ("PUT", "/home_f", {}, "a" * 4096),
    ("POST", "/upAbc?up=1", {}, b"\xff\x00 "),
    ("POST", "/upAbc", {"Content-Encoding": "aes128gcm"}, " text "),
    ("GET", "/upAbc?up=1", {}, None),
    ("POST", "/home_t?template=grafana", {}, {"status": "firing", "title": "T", "message": "M"}),
    ("POST", "/home_t?template=grafana", {}, {"status": "resolved", "title": "T", "message": "M"}),
    ("POST", "/home_t?template=alertmanager", {}, {"status": "firing", "receiver": "r", "alerts": [ALERT]}),
    *[
        ("GET", f"/{topics}/{kind}?poll=1&{query}", {}, None)
        for kind in ["json", "sse", "raw"]
        for topics, query in [("home_a", ""), ("home_c", ""), ("home_c", "scheduled=1"), ("home_b", "since=latest")]
    ],
    *[
        ("GET", f"/home_a/json?poll=1&{query}", {}, None)
        for query in [
            *(f"since={it}" for it in ["all", "none", "10m", "100", "{hour}", "{first}", "AAAAAAAAAAAA", "x"]),
            *["id={first}", "message=x", "title=json", "priority=4,max", "p=3", "tags=a,b", "priority=9"],
        ]
    ],
    ("GET", "/home_none,home_b/json?poll=1&since={first}", {"Priority": "u=3, i"}, None),
    *[
        ("POST", "/home_a", {name: value}, "x")
        for name, value in [
            *[("Priority", "6"), ("Delay", "nonsense"), ("Delay", "1s"), ("Delay", "9 days"), ("Icon", "x")],
            *[("Attach", "ftp://x"), ("Actions", "view, L"), ("Actions", "fly, L"), ("sid", "a b")],
            *[("Email", "a@example.org"), ("Call", "+1"), ("Template", "nope"), ("Template", "grafana")],
        ]
    ],
    ("POST", "/home_a?delay=1h&cache=no", {}, "x"),
    ("POST", "/", {}, "not JSON"),
    ("POST", "/", {}, {"topic": "a b"}),
    ("POST", "/a.b", {}, "x"),
    ("POST", "/other", {}, "x"),
    ("GET", "/home_a,other/json?poll=1", {}, None),
    ("GET", "/home_a/ws", {}, None),
    ("GET", "/home_a/auth", {}, None),
    ("GET", "/other/auth", {}, None),
    ("GET", "/home_a/auth", {"Authorization": None}, None),
    ("POST", "/home_a", {"Authorization": None}, "x"),
    ("GET", "/home_a/auth", {"Authorization": "Basic " + base64.b64encode(b"ana:wrong").decode()}, None),
    ("GET", "/home_a/auth", {"Authorization": "Bearer tk_wrong"}, None),
    (
        "GET",
        "/home_a/auth?auth=" + base64.urlsafe_b64encode(BASIC.encode()).decode().rstrip("="),
        {"Authorization": None},
        None,
    ),
    ("POST", "/v1/account/token", {"Authorization": None}, None),
    ("GET", "/v1/health", {"Authorization": None}, None),
]


def ntfy(*arguments, **options):
    return subprocess.check_output(["ntfy", *arguments], text=True, timeout=PATIENCE, **options)


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    """Keeps the ntfy command from the user's settings."""
    for name in ["HOME", "XDG_CONFIG_HOME"]:
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def ours(start):
    daemon = start(CONFIG)
    daemon.cli("user", "add", "ana", "--role", "home", "--password-stdin", stdin="secret")
    return daemon.ports["notify.ntfy"]


@pytest.fixture
def theirs(tmp_path):
    port, config = free_port(), tmp_path / "server.yml"
    settings = {
        "listen-http": f"127.0.0.1:{port}",
        "base-url": f"http://127.0.0.1:{port}",
        "cache-file": str(tmp_path / "cache.db"),
        "auth-file": str(tmp_path / "user.db"),
        "auth-default-access": "deny-all",
        "attachment-cache-dir": str(tmp_path / "files"),
        "visitor-request-limit-exempt-hosts": "127.0.0.1",
    }
    config.write_text(json.dumps(settings))
    with subprocess.Popen(["ntfy", "serve", "-c", config]) as server:
        try:
            eventually(lambda: is_listening(port))
            ntfy("user", "-c", config, "add", "ana", env={**os.environ, "NTFY_PASSWORD": "secret"})
            for pattern in ["home_*", "up*"]:
                ntfy("access", "-c", config, "ana", pattern, "rw")
            yield port
        finally:
            server.terminate()


def send(port, method, path, headers, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    headers = {name: value for name, value in {"Authorization": BASIC, **headers}.items() if value}
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    response = connection.getresponse()
    return response.status, response.getheader("content-type"), response.read()


def comparable(value):
    """Without what is random, the time, or the wording of an error."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {name: comparable(field) for name, field in value.items() if name != "link"}
    if "id" in value:
        value["id"] = len(value["id"])
    for name in {"time", "expires"} & set(value):
        value[name] = round((value[name] - time.time()) / 1800)
    if "error" in value:
        value["error"] = bool(value["error"])
    if "size" in value:
        value["url"] = re.sub(r":\d+/file/\w+", "", value["url"])
    return value


def answers(port):
    names = {"hour": int(time.time()) + 3600, "first": ""}
    for method, path, headers, body in REQUESTS:
        headers = {name: value.format(**names) if name == "At" else value for name, value in headers.items()}
        status, media_type, content = send(port, method, path.format(**names), headers, body)
        names["first"] = names["first"] or json.loads(content)["id"]
        lines = [re.split(r"(?=\{)", line, maxsplit=1) for line in content.decode().splitlines()]
        yield status, media_type, [[start, *(comparable(json.loads(it)) for it in rest)] for start, *rest in lines]


def test_the_same_requests_get_the_same_answers(ours, theirs):
    rows = zip(REQUESTS, answers(ours), answers(theirs), strict=True)
    assert "\n\n".join(f"{request}\n{mine}\n{real}" for request, mine, real in rows if mine != real) == ""


def test_accounts_tokens_and_attachments_work_as_on_a_real_server(ours, theirs):
    def walk(port):
        token = json.loads(send(port, "POST", "/v1/account/token", {}, {"label": "home"})[2])["token"]
        logins = [f"Bearer {token}", "Basic " + base64.b64encode(f":{token}".encode()).decode(), None]
        accounts = [json.loads(send(port, "GET", "/v1/account", {"Authorization": it})[2]) for it in logins]
        url = json.loads(send(port, "PUT", "/home_a", {}, PNG)[2])["attachment"]["url"]
        file = send(port, "GET", url.split(str(port), 1)[1], {"Authorization": None})
        return [(it["username"], it["role"], sorted(it["stats"]), sorted(it["limits"])) for it in accounts], file

    assert walk(ours) == walk(theirs)


def test_the_ntfy_command_publishes_polls_and_subscribes(ours, tmp_path):
    topic, login = f"http://127.0.0.1:{ours}/home_a", ["-u", "ana:secret"]
    (tmp_path / "a.png").write_bytes(PNG)
    first = json.loads(ntfy("publish", *login, "--title", "Grüße", "--tags", "a,b", "-p", "high", topic, "hello"))
    assert (first["title"], first["tags"], first["priority"], first["message"]) == ("Grüße", ["a", "b"], 4, "hello")
    assert json.loads(ntfy("subscribe", *login, "--poll", topic)) == first
    with subprocess.Popen(
        ["ntfy", "subscribe", *login, "--since", first["id"], topic], stdout=subprocess.PIPE
    ) as reader:
        try:
            ntfy("publish", *login, "--file", tmp_path / "a.png", topic)
            assert json.loads(reader.stdout.readline())["attachment"]["name"] == "a.png"
        finally:
            reader.terminate()


def test_apprise_sends_text_and_a_file(ours, tmp_path):
    client, file = apprise.Apprise(), tmp_path / "a.png"
    file.write_bytes(PNG)
    client.add(f"ntfy://ana:secret@127.0.0.1:{ours}/home_a?priority=high&xtags=drop")
    assert client.notify(title="Grüße", body="hello") and client.notify(body="look", attach=str(file))
    text, attached = map(json.loads, send(ours, "GET", "/home_a/json?poll=1", {})[2].splitlines())
    assert (text["title"], text["message"], text["priority"], text["tags"]) == ("Grüße", "hello", 4, ["drop"])
    assert (attached["message"], attached["attachment"]["size"]) == ("look", len(PNG))
