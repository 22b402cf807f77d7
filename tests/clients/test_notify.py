"""One MQTT publish, and real receivers for what it yields."""

import email
import email.policy
import json
import queue
import re
import ssl
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from conftest import BINARY, PATIENCE, ROOT, eventually, free_port, make_certificate
from standardwebhooks import Webhook

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
NASTY = "\"a\" & 'b' <c> ü\r\nBcc: eve@example.org"
RULES = """
[notify.notifiers.email]
type = "email"
from = "Alerts <alerts@example.org>"
{smtp}
[notify.notifiers.ops]
type = "webhook"
url = "http://127.0.0.1:{hook}/hook"
secret = "{secret}"
[notify.notifiers.room]
type = "publish"
topic = "$chat/house"
[notify.rules.leak]
on = "home/{{device}}"
when = "payload.water_leak"
to = ["user:ana"]
title = "Leak at {{{{ device }}}} {{{{ payload.note }}}}"
body = "\\"&<>\\n{{{{ payload.note }}}}"
active = ["inbox", "email", "ops", "room"]
templates.email.html = "<p>&amp; {{{{ payload.note }}}}</p>"
"""


class Receivers:
    def __init__(self):
        self.smtp_port, self.hook_port = free_port(), free_port()
        self.mails, self.hooks, self.stops = queue.Queue(), queue.Queue(), []

    def config(self, scheme="smtp", extra=""):
        smtp = f'url = "{scheme}://localhost:{self.smtp_port}"\n{extra}'
        return RULES.format(smtp=smtp, hook=self.hook_port, secret=SECRET)

    async def handle_DATA(self, _server, _session, envelope):
        self.mails.put((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"

    def start(self, **smtp_options):
        hooks = self.hooks

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                hooks.put((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
                self.send_response(204)
                self.end_headers()

        smtp = Controller(self, hostname="127.0.0.1", port=self.smtp_port, **smtp_options)
        smtp.start()
        web = HTTPServer(("127.0.0.1", self.hook_port), Handler)
        threading.Thread(target=web.serve_forever).start()
        self.stops = [smtp.stop, web.shutdown, web.server_close]


@pytest.fixture
def receivers():
    receivers = Receivers()
    yield receivers
    for stop in receivers.stops:
        stop()


def prepare(daemon):
    daemon.cli("user", "add", "ana", "--role", "member", "--email", "ana@example.org")
    daemon.cli("chat", "create", "house")
    return daemon


def leak(daemon, note):
    login = ["-h", "127.0.0.1", "-p", str(daemon.ports["mqtt"]), "-u", "admin", "-P", daemon.token]
    payload = json.dumps({"water_leak": True, "note": note})
    subprocess.run(["mosquitto_pub", *login, "-q", "1", "-t", "home/sink", "-m", payload], check=True)


def log(daemon, state):
    return json.loads(daemon.cli("notify", "log", "--json", "--state", state))


def test_one_publish_reaches_every_channel_although_the_receivers_are_down_and_the_daemon_is_killed(start, receivers):
    daemon = prepare(start(receivers.config()))
    for note in ["first", "second"]:
        leak(daemon, note)
        daemon.crash()
    receivers.start()
    eventually(lambda: len(log(daemon, "sent")) == 6)
    expected = ["Leak at sink first", "Leak at sink second"]
    assert sorted(receivers.mails.get_nowait()[1]["subject"] for _ in expected) == expected
    assert sorted(Webhook(SECRET).verify(*receivers.hooks.get_nowait())["title"] for _ in expected) == expected
    assert [it["title"] for it in json.loads(daemon.cli("notify", "inbox", "ana", "--json"))] == expected[::-1]
    posts = json.loads(daemon.cli("chat", "history", "house", "--json"))
    assert [post["text"].splitlines()[0] for post in posts] == expected


def test_text_stays_text_in_a_mail_and_its_unsubscribe_link_works(start, receivers):
    receivers.start()
    daemon = prepare(start(receivers.config()))
    leak(daemon, NASTY)
    recipients, mail = receivers.mails.get(timeout=PATIENCE)
    assert (recipients, mail["bcc"]) == (["ana@example.org"], None)
    assert mail["subject"] == "Leak at sink " + NASTY.replace("\r\n", " ")
    plain, html = (mail.get_body([kind]).get_content() for kind in ["plain", "html"])
    assert plain.startswith(f'"&<>\r\n{NASTY}')
    assert html.startswith("<p>&amp; &quot;a&quot; &amp; &#x27;b&#x27; &lt;c&gt; ü")
    assert Webhook(SECRET).verify(*receivers.hooks.get(timeout=PATIENCE))["body"] == f'"&<>\n{NASTY}'

    link = mail["list-unsubscribe"].strip("<>")
    assert link in plain and link in html

    def is_on():
        return json.loads(subprocess.check_output(daemon.curl("notify/settings/leak?user=ana")))["email"]

    assert b"<form" in urllib.request.urlopen(link).read() and is_on()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(link[:-4], b"")
    urllib.request.urlopen(link, mail["list-unsubscribe-post"].encode())
    assert not is_on()
    leak(daemon, "again")
    assert "email: not sent (the user has switched it off)" in daemon.cli("notify", "explain", "ana", "--limit", "1")


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_mail_goes_over_tls_with_a_login_and_only_to_a_trusted_server(start, receivers, tmp_path, scheme):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*make_certificate(tmp_path / "server"))
    make_certificate(tmp_path / "other")

    def authenticator(_server, _session, _envelope, _mechanism, login):
        return AuthResult(success=login == (b"me", b"secret"))

    starttls = {"tls_context": context, "require_starttls": True, "auth_required": True}
    receivers.start(
        authenticator=authenticator,
        **(starttls if scheme == "smtp" else {"ssl_context": context, "auth_require_tls": False}),
    )
    login = 'user = "me"\npassword = "secret"\nmax_attempts = 1\n'
    for name, state in [("other", "failed"), ("server", "sent")]:
        daemon = prepare(start(receivers.config(scheme, f'{login}ca_file = "{tmp_path}/{name}.pem"')))
        leak(daemon, name)
        eventually(lambda daemon=daemon, state=state: "email" in [it["notifier"] for it in log(daemon, state)])
    assert receivers.mails.get_nowait()[1]["subject"] == "Leak at sink server"


def test_the_recipes_in_the_docs_work(start, receivers):
    page = (ROOT / "docs" / "notify-recipes.md").read_text()
    config, script = ("".join(re.findall(f"```{kind}\n(.*?)```", page, re.S)) for kind in ["toml", "sh"])
    for written, used in [(":2586", ":0"), (':25"', f':{receivers.smtp_port}"'), ('"30m"', '"1s"'), ('"1h"', '"1s"')]:
        config = config.replace(written, used)
    receivers.start()
    daemon = start(config)
    shell = 'messagingd() { "$binary" --config "$config" "$@"; }; binary=$1 config=$2\n' + script
    subprocess.run(["sh", "-ec", shell, "sh", BINARY, daemon.config], check=True)
    subprocess.run(daemon.curl("queues/resize/take", "-X", "POST"), check=True)
    assert {receivers.mails.get(timeout=PATIENCE)[1]["subject"] for _ in range(4)} == {
        "Leak at sink",
        "The freezer's sensor is silent",
        "1 dead in resize",
        "admin mentioned you in house",
    }
    assert "Leak at sink" in daemon.cli("chat", "history", "house")
