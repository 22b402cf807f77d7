"""TLS, with OpenSSL on the other side."""

import json
import signal
import socket
import ssl
import subprocess

import pytest
from conftest import PATIENCE, eventually, make_certificate, mqtt

LISTENERS = ["http", "mqtt", "queue.line", "queue.sqs", "notify.ntfy", "relay.source", "relay.clients"]
EC = "ec -pkeyopt ec_paramgen_curve:P-256"


def config(pair, extra=""):
    lines = [f"{name}.listen = 'tls://127.0.0.1:0'" for name in LISTENERS]
    return "\n".join([*lines, f"tls.certificate = '{pair[0]}'", f"tls.key = '{pair[1]}'", extra])


def connect(daemon, listener, certificate, version=ssl.TLSVersion.TLSv1_3, ciphers="DEFAULT"):
    context = ssl.create_default_context(cafile=certificate)
    context.minimum_version = context.maximum_version = version
    context.set_ciphers(ciphers)
    plain = socket.create_connection(("127.0.0.1", daemon.ports[listener]), PATIENCE)
    return context.wrap_socket(plain, server_hostname="localhost")


def serves(daemon, certificate):
    try:
        for listener in LISTENERS:
            connect(daemon, listener, certificate).close()
    except ssl.SSLCertVerificationError:
        return False
    return True


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_every_listener_speaks_its_protocol(start, tmp_path, version):
    pair = make_certificate(tmp_path / "server")
    daemon = start(config(pair))

    def ask(listener, request):
        connection = connect(daemon, listener, pair[0], version)
        connection.sendall(request.encode())
        return connection.makefile()

    assert "200" in ask("http", "GET /healthz HTTP/1.0\r\n\r\n").readline()
    assert "200" in ask("notify.ntfy", "GET /v1/health HTTP/1.0\r\n\r\n").readline()
    assert "__type" in ask("queue.sqs", "POST / HTTP/1.0\r\n\r\n").read()
    assert ask("queue.line", f"AUTH\nadmin\n{daemon.token}\n").readline() == "OK\n"
    client = ask("relay.clients", "1\n")
    eventually(lambda: json.loads(daemon.cli("relay", "status", "--json"))["clients"] == 1)
    with ask("relay.source", "1|B\n"):
        assert client.readline() == "1|B\n"
    large = "x" * 3_000_000
    daemon.cli("pub", "a", "--retain", stdin=large)
    login = ["-u", "admin", "-P", daemon.token, "--cafile", pair[0]]
    assert mqtt("sub", daemon.ports["mqtt"], *login, "-t", "a", "-C", 1).stdout == f"{large}\n"


def test_an_rsa_only_client_gets_in_with_an_rsa_key_and_an_ec_key_is_named_as_the_cause(start, tmp_path):
    old = [ssl.TLSVersion.TLSv1_2, "ECDHE-RSA-AES128-GCM-SHA256"]
    rsa, ec = make_certificate(tmp_path / "rsa"), make_certificate(tmp_path / "ec", EC)
    assert connect(start(config(rsa)), "mqtt", rsa[0], *old).cipher()[0] == old[1]
    daemon = start(config(ec))
    with pytest.raises(ssl.SSLError):
        connect(daemon, "mqtt", ec[0], *old)
    daemon.logs("key type, which is EC")


def test_a_renewed_pair_is_served_nobody_is_dropped_and_a_bad_pair_is_not_used(start, tmp_path):
    first, second, third = (make_certificate(tmp_path / name, EC) for name in ["first", "second", "third"])
    links = tmp_path / "fullchain.pem", tmp_path / "privkey.pem"

    def point_at(*pair):
        for link, target in zip(links, pair, strict=True):
            link.unlink(missing_ok=True)
            link.symlink_to(target)

    point_at(*first)
    daemon = start(config(links))
    connected = connect(daemon, "queue.line", first[0])
    point_at(*second)
    daemon.process.send_signal(signal.SIGHUP)
    daemon.logs("were reloaded")
    assert serves(daemon, second[0])

    point_at(third[0], first[1])
    daemon.process.send_signal(signal.SIGHUP)
    daemon.logs("not reloaded", "does not match")
    eventually(lambda: "the last good TLS certificate stays" in daemon.cli("status"))
    assert serves(daemon, second[0])

    point_at(*third)
    eventually(lambda: serves(daemon, third[0]))
    connected.sendall(f"AUTH\nadmin\n{daemon.token}\n".encode())
    assert connected.recv(3) == b"OK\n"


def test_a_client_certificate_is_a_login_but_never_an_admins(start, tmp_path):
    server, stranger = make_certificate(tmp_path / "server", EC), make_certificate(tmp_path / "sensor", EC)
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", *EC.split()]
    subprocess.run([*new, "-subj", "/CN=ca", "-out", "ca.pem", "-keyout", "ca.key"], cwd=tmp_path, check=True)
    daemon = start(config(server, f"tls.client_ca = '{tmp_path}/ca.pem'\nroles.r.publish = ['{{user}}/#']"))
    daemon.cli("user", "add", "sensor", "--role", "r")

    def signed(name):
        files = tmp_path / f"{name}.signed", tmp_path / f"{name}.private"
        options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE", "-subj", f"/CN={name}"]
        subprocess.run([*new, *options, "-out", files[0], "-keyout", files[1]], cwd=tmp_path, check=True)
        return files

    def publish(pair, topic):
        identity = ["--cafile", server[0], "--cert", pair[0], "--key", pair[1]]
        return mqtt("pub", daemon.ports["mqtt"], *identity, "-t", topic, "-m", "x", "-r").stderr

    assert publish(signed("sensor"), "sensor/a") == ""
    assert daemon.cli("sub", "#", "--count", "1") == "sensor/a x\n"
    assert "Not authorized" in publish(signed("sensor"), "other/a")
    assert all("Connection error" in publish(signed(name), f"{name}/a") for name in ["admin", "unknown"])
    assert publish(stranger, "sensor/b")
    daemon.logs("certificate is not accepted")
