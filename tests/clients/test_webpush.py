"""Web Push to a mock, decrypted by http_ece and verified by PyJWT."""

import base64
import json
import os
import re
import urllib.error

import http_ece
import jwt
import pytest
from conftest import eventually
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

CONFIG = """
notify.notifiers.push = { type = 'webpush', from = 'Ops <ops@example.org>' }
notify.rules.r = { on = 'a', to = ['user:admin'], title = 'Grüße', body = '{{ payload }}', active = ['push'] }
"""
ADDRESS = "notify/notifiers/push/address"


def encode(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Browser:
    def __init__(self, endpoint):
        self.key, self.secret = ec.generate_private_key(ec.SECP256R1()), os.urandom(16)
        public = self.key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        keys = {"p256dh": encode(public), "auth": encode(self.secret)}
        self.subscription = {"endpoint": endpoint, "expirationTime": None, "keys": keys}

    def read(self, body):
        return json.loads(http_ece.decrypt(body, private_key=self.key, auth_secret=self.secret))


def subscribe(daemon, *browsers):
    daemon.call("PUT", ADDRESS, {"address": json.dumps([browser.subscription for browser in browsers])})


def notifier(daemon):
    return next(it for it in daemon.call("GET", "notify/notifiers")["items"] if it["name"] == "push")


@pytest.mark.parametrize("text", ["short", 'é"\x01' * 5000], ids=["short", "long"])
def test_each_browser_can_read_its_message_and_one_that_is_gone_is_forgotten(start, mock, text):
    daemon = start(f"notify.allowed_networks = ['127.0.0.1']\n{CONFIG}")
    browsers = {path: Browser(mock.url + path) for path in ["/phone/201", "/laptop/201", "/lost/410"]}
    subscribe(daemon, *browsers.values())
    key = notifier(daemon)["public_key"]
    daemon.cli("pub", "a", text)
    eventually(lambda: daemon.call("GET", "notify/deliveries?state=sent")["items"])
    assert sorted(path for path, _, _ in mock.posts) == sorted(browsers)
    for path, headers, body in mock.posts:
        message = browsers[path].read(body)
        assert len(body) <= 4096 and headers["Content-Encoding"] == "aes128gcm" and int(headers["TTL"]) > 0
        assert message["title"] == "Grüße" and message["body"].startswith(text[:500])
        token, sent_key = re.fullmatch(r"vapid t=(.*), k=(.*)", headers["Authorization"]).groups()
        public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), base64.urlsafe_b64decode(key + "="))
        claims = jwt.decode(token, public, ["ES256"], audience=mock.url)
        assert sent_key == key and claims["sub"] == "mailto:ops@example.org"
    daemon.crash()
    assert notifier(daemon)["public_key"] == key and len(json.loads(notifier(daemon)["address"])) == 2


def test_an_endpoint_on_this_machine_is_refused_unless_it_is_allowed(start, mock):
    daemon = start(CONFIG)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        subscribe(daemon, Browser(f"{mock.url}/201"))
    subscribe(daemon, Browser(f"http://localhost:{mock.server_port}/201"))
    daemon.cli("pub", "a", "x")
    (failed,) = eventually(lambda: daemon.call("GET", "notify/deliveries?state=failed")["items"])
    assert "not a public address" in failed["reason"] and not mock.posts


def test_revoking_a_session_or_changing_the_password_ends_push_to_that_browser(start):
    daemon = start(CONFIG)
    ids = [daemon.call("POST", "users/admin/tokens", {})["id"] for _ in range(2)]
    browsers = [Browser(f"https://push.example.org/{number}") for number in range(3)]
    for browser, session in zip(browsers, ids, strict=False):
        browser.subscription["session"] = session
    subscribe(daemon, *browsers)

    def left():
        return [device["endpoint"][-1] for device in json.loads(notifier(daemon)["address"])]

    daemon.call("DELETE", f"tokens/{ids[0]}")
    assert left() == ["1", "2"]
    daemon.call("PUT", "users/admin", {"password": "another"})
    assert left() == ["2"]
