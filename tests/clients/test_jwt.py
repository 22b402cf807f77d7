"""An application signs in its own users, with PyJWT."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request

import jwt
import pytest
from conftest import BINARY, PATIENCE
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

SECRET = "0123456789abcdef" * 4
CONFIG = f"""
http.allowed_origins = ['https://app.example']
queue.line.listen = '127.0.0.1:0'
auth.jwt = {{ secret = '{SECRET}', roles = ['member', 'worker'] }}
"""


def sign(key=SECRET, algorithm="HS256", **claims):
    claims = {"sub": "ann", "exp": int(time.time()) + 600, **claims}
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm)


def request(daemon, token, path, method="GET", body=None, **headers):
    url = f"http://127.0.0.1:{daemon.ports['http']}/api/v1/{path}"
    data = None if body is None else json.dumps(body).encode()
    headers["Authorization"] = f"Bearer {token}"
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        return error


def call(*arguments, **options):
    with request(*arguments, **options) as answer:
        return json.loads(answer.read() or "null")


def test_a_jwt_creates_its_user_and_works_in_every_protocol(start):
    daemon = start(CONFIG)
    token = sign(name="Ann Lee", email="ann@example.org")
    me = call(daemon, token, "me")
    assert (me["name"], me["roles"], me["email"]) == ("ann", ["member"], "ann@example.org")
    call(daemon, token, "chat/rooms/r", "PUT")
    publish = ["mosquitto_pub", "-h", "127.0.0.1", "-p", str(daemon.ports["mqtt"]), "-q", "1", "-t", "$chat/r"]
    subprocess.run([*publish, "-u", "ann", "-P", token, "-m", "hi"], check=True, timeout=PATIENCE)
    assert subprocess.run([*publish, "-u", "admin", "-P", token, "-m", "hi"], timeout=PATIENCE, check=False).returncode
    [message] = call(daemon, token, "chat/rooms/r/messages")["items"]
    assert (message["user"], message["name"]) == ("ann", "Ann Lee")
    with socket.create_connection(("127.0.0.1", daemon.ports["queue.line"]), PATIENCE) as line:
        line.sendall(f"AUTH\nann\n{token}\nPOP\nann\nQUIT\n".encode())
        assert line.makefile().read() == "OK\nEMPTY\n"
    with request(daemon, token, "me", Origin="https://app.example") as answer:
        assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert call(daemon, token, "me", Origin="https://other.example")["code"] == "origin_not_allowed"
    assert call(daemon, token, "users/ann/tokens", "POST")["status"] == 403


def test_each_request_has_the_roles_of_its_own_jwt_and_a_poll_ends_with_it(start):
    daemon = start(CONFIG)
    daemon.cli("chat", "create", "r")
    low, high = sign(roles=[]), sign(roles=["member"])
    statuses = [call(daemon, token, "chat/rooms/r").get("status") for token in [low, high, low, high]]
    assert statuses == [403, None, 403, None]
    problem = call(daemon, sign(exp=int(time.time()) + 2), "chat/rooms/r/poll?wait=300")
    assert problem["status"] == 401 and "expired" in problem["detail"]


def test_a_bad_jwt_is_refused_with_its_cause_and_changes_nothing(start):
    daemon = start(CONFIG)
    daemon.cli("user", "add", "bob", "--role", "member", "--password-stdin", stdin="a password")
    users = call(daemon, daemon.token, "users")
    for token, cause in [
        (sign(exp=int(time.time()) - 1), "expired"),
        (sign(exp=None), "exp"),
        (sign(nbf=int(time.time()) + 500), "not valid yet"),
        (sign("x" * 64), "not signed"),
        (sign(None, "none"), "JWT"),
        (sign(roles=["admin"]), "auth.jwt.roles"),
        (sign(roles=["member", "device"]), "auth.jwt.roles"),
        (sign(sub="admin"), "password or the role"),
        (sign(sub="bob", roles=["worker"]), "password or the role"),
        (sign(sub="a/#"), "sub"),
        (sign(sub=""), "sub"),
    ]:
        problem = call(daemon, token, "me")
        assert problem["status"] == 401 and cause in problem["detail"], (cause, problem)
    assert call(daemon, daemon.token, "users") == users


def test_a_backend_prepares_and_erases_users_and_streams_end_with_their_login(start):
    daemon = start(CONFIG)
    made = call(daemon, daemon.token, "users/ann", "PUT", {"roles": ["device", "member"], "display_name": "Ann"})
    me = call(daemon, sign(roles=["worker"]), "me")
    assert (me["id"], me["roles"], me["display_name"]) == (made["id"], ["device", "worker"], "Ann")
    for user, lifetime, method, body in [
        ("brief", 3, "GET", None),
        ("promoted", 600, "PUT", {"roles": ["admin"]}),
        ("erased", 600, "DELETE", None),
    ]:
        call(daemon, daemon.token, f"users/{user}", "PUT", {"roles": ["device"]})
        with request(daemon, sign(sub=user, exp=int(time.time()) + lifetime), "subscribe?filter=a") as stream:
            call(daemon, daemon.token, f"users/{user}", method, body)
            assert b"the login was revoked" in stream.read()


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        ("RS256", rsa.generate_private_key(65537, 2048)),
        ("ES256", ec.generate_private_key(ec.SECP256R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    ],
)
def test_a_public_key_as_people_save_it(start, tmp_path, algorithm, key):
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    (tmp_path / "key.pem").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    daemon = start("auth.jwt = { public_key_file = '../key.pem', audience = 'chat' }")
    assert call(daemon, sign(key, algorithm, aud="chat"), "me")["name"] == "ann"
    for token in [sign(key, algorithm), sign(key, algorithm, aud="other"), sign(aud="chat")]:
        assert call(daemon, token, "me")["status"] == 401


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("secret = 'short'", "32 bytes"),
        ("secret_file = 'missing'", "cannot read"),
        (f"secret = '{SECRET}'\nroles = ['admin']", "must not claim"),
        (f"secret = '{SECRET}'\nroles = ['membr']", "no role"),
        (f"public_key = '{SECRET}'", "PEM"),
        ("", "give one of"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, table, cause):
    (tmp_path / "m.toml").write_text(f"[auth.jwt]\n{table}")
    checked = subprocess.run(
        [BINARY, "check", "--config", tmp_path / "m.toml"], capture_output=True, text=True, check=False
    )
    assert checked.returncode == 1 and cause in checked.stderr and SECRET not in checked.stderr
