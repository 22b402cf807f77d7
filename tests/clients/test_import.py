"""Imports files that the real mosquitto_passwd and ntfy have made, and compares the rights with the real servers'."""

import base64
import http.client
import itertools
import json
import os
import re
import subprocess
import tomllib

import paho.mqtt.publish
import pytest
from conftest import BINARY, PATIENCE, free_port, make_certificate, mosquitto_server, mqtt, serving

ACL = """
topic read public/#
topic write drop/box

user old
topic home/#
topic deny home/secret
topic read $SYS/#
topic $queue/jobs

user new
topic write home/+/set
topic read two words
topic star*

pattern devices/%u/#
pattern read clients/%c
"""
TOPICS = "public/a,drop/box,home/a,home/secret,home/a/set,two words,stars,devices/old/a,devices/new/a,clients/c"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True, **options)


def take_over(daemon, *arguments):
    result = run(BINARY, "--config", daemon.config, "import", *arguments)
    return result.stdout, result.stderr


def switch_to(daemon, configuration):
    daemon.config.write_text(configuration)
    daemon.crash()


def hashed(folder, name, scheme="sha512-pbkdf2"):
    run("mosquitto_passwd", "-H", scheme, "-c", "-b", folder / "one", name, f"{name}'s pässword")
    return (folder / "one").read_text().strip()


def login(name):
    return ["-u", name, "-P", f"{name}'s pässword"] if name else []


def rights(port):
    """Every topic has a retained message."""
    found = set()
    for name in ["", "old", "new"]:
        read = mqtt("sub", port, *login(name), "-i", "c", "-t", "#", "-F", "%t", "-W", 1).stdout.splitlines()
        found |= {(name, "read", topic) for topic in read}
        for topic in [*TOPICS.split(","), "$queue/jobs"]:
            if not mqtt("pub", port, *login(name), "-i", "c", "-t", topic, "-m", "x").stderr:
                found.add((name, "write", topic))
    return found


def test_devices_keep_their_passwords_rights_and_retained_messages(daemon, tmp_path):
    port, conf = free_port(), tmp_path / "mosquitto.conf"
    users = [hashed(tmp_path, "old", "sha512"), hashed(tmp_path, "new"), hashed(tmp_path, "all")]
    (tmp_path / "passwords").write_text("\n".join([*users, "plain:hunter2"]))
    (tmp_path / "acl").write_text(f"{ACL}\nuser all\ntopic #\ntopic read $SYS/#\n")
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d" / "a.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    conf.write_text("user root\npassword_file passwords\nacl_file acl\ninclude_dir conf.d\nmax_queued_messages 0\n")
    with mosquitto_server(conf, port):
        messages = [(topic, "kept", 1, True) for topic in [*TOPICS.split(","), *(f"many/{n}" for n in range(2500))]]
        auth = {"username": "all", "password": "all's pässword"}
        paho.mqtt.publish.multiple(messages, "127.0.0.1", port, auth=auth)
        theirs = rights(port)
        command = [BINARY, "--config", daemon.config, "import", "mosquitto", conf, "--password-stdin"]
        first, second = (
            run(*command, "--retained", f"mqtt://all@127.0.0.1:{port}", input=auth["password"]) for _ in range(2)
        )
    assert "passwords:4: this line was left out: the password is not hashed" in first.stderr
    assert "mosquitto.conf:5: `max_queued_messages` was not carried over" in first.stderr
    assert "users: 3 added" in first.stderr and "retained: 2510 added" in first.stderr
    assert "users: 0 added, 3 already here" in second.stderr and "retained: 0 added, 2510 already" in second.stderr
    assert first.stdout == second.stdout and "hunter2" not in first.stdout + first.stderr

    switch_to(daemon, first.stdout)
    assert rights(port) == theirs - {("old", "write", "$queue/jobs"), ("", "read", "clients/c")}
    assert mqtt("pub", port, "-u", "old", "-P", "wrong", "-t", "drop/box", "-m", "x").returncode != 0


def test_a_messy_password_file_makes_no_extra_user_even_with_the_daemon_stopped(daemon, tmp_path):
    long, tail = "x" * 300, hashed(tmp_path, "a").removeprefix("a")
    lines = [f"\ufeffa{tail}", "", f"{long}{tail}", "# note", "no colon", "b:$7$broken", f"c/d{tail}", f"admin{tail}"]
    (tmp_path / "passwords").write_bytes("\r\n".join([*lines, hashed(tmp_path, "last")]).encode())
    (tmp_path / "m.conf").write_bytes(f"Listener {free_port()} 127.0.0.1\r\npassword_file passwords".encode())
    daemon.process.kill()
    daemon.process.wait()
    (daemon.folder / "data" / "listeners").write_text("")
    configuration, notes = take_over(daemon, "mosquitto", tmp_path / "m.conf")
    assert sorted(re.findall(r"passwords:(\d+)", notes)) == ["3", "5", "6", "7", "8"]
    (daemon.folder / "data" / "listeners").touch()
    switch_to(daemon, configuration)
    assert [line.split()[0] for line in daemon.cli("user", "list").splitlines()[1:]] == ["a", "admin", "last"]
    for name in ["a", "last"]:
        assert mqtt("pub", daemon.ports["mqtt"], *login(name), "-t", "t", "-m", "x").returncode == 0
    assert mqtt("pub", daemon.ports["mqtt"], "-t", "t", "-m", "x").returncode != 0


@pytest.mark.parametrize(
    "lines",
    ["mount_point a/", "plugin dynsec.so", "bind_interface eth0", "psk_hint a", "password_file other", "acl_file acl"],
)
def test_a_listener_that_would_let_more_in_is_left_out(daemon, tmp_path, lines):
    for name in ["passwords", "other", "acl"]:
        (tmp_path / name).touch()
    first = "per_listener_settings true\nlistener 1 127.0.0.1\npassword_file passwords\n"
    (tmp_path / "m.conf").write_text(f"{first}listener 2 127.0.0.1\npassword_file passwords\n{lines}")
    configuration, notes = take_over(daemon, "mosquitto", tmp_path / "m.conf")
    assert tomllib.loads(configuration)["mqtt"]["listen"] == ["127.0.0.1:1"]
    assert "m.conf:4: this listener was left out" in notes


def test_tls_websockets_and_bridges_are_carried_over(daemon, tmp_path):
    certificate, key = make_certificate(tmp_path / "server")
    (tmp_path / "m.conf").write_text(
        "listener 8883 ::1\ncertfile server.pem\nkeyfile server.key\ncafile server.pem\nrequire_certificate true\n"
        "listener 9001 127.0.0.1\nprotocol websockets\n"
        'connection cloud\naddress example.org:8883\nbridge_cafile server.pem\nremote_username a"b\n'
        'remote_password c d\ntopic # both 1 "" site/\ntopic $SYS/# out\ntopic a/b\n'
    )
    configuration, notes = take_over(daemon, "mosquitto", tmp_path / "m.conf")
    settings = tomllib.loads(configuration)
    assert settings["mqtt"]["listen"] == ["tls://[::1]:8883"] and settings["http"]["listen"][0] == "127.0.0.1:9001"
    files = {"certificate": str(certificate), "key": str(key), "client_ca": str(certificate)}
    assert settings["tls"] == {**files, "require_client_certificate": True, "certificate_logins": False}
    topics = [{"filter": "#", "direction": "both", "remote_prefix": "site/"}, {"filter": "a/b", "direction": "out"}]
    bridge = {"url": "mqtts://example.org:8883", "user": 'a"b', "password": "c d", "ca_file": str(certificate)}
    assert settings["mqtt"]["bridges"] == {"cloud": {**bridge, "topics": topics}}
    assert "m.conf:14: `topic` was not carried over" in notes and "mend this" not in notes


def test_where_certificates_were_the_only_login_no_password_or_plain_listener_appears(daemon, tmp_path):
    make_certificate(tmp_path / "server")
    (tmp_path / "passwords").write_text(hashed(tmp_path, "old"))
    (tmp_path / "acl").write_text(ACL)
    (tmp_path / "m.conf").write_text(
        "listener 8883 ::1\ncertfile server.pem\nkeyfile server.key\ncafile server.pem\nrequire_certificate true\n"
        "use_identity_as_username true\npassword_file passwords\nacl_file acl\n"
    )
    assert tomllib.loads(take_over(daemon, "mosquitto", tmp_path / "m.conf")[0])["http"]["listen"] == []
    users = json.loads(daemon.cli("user", "list", "--json"))
    assert {user["name"]: user["has_password"] for user in users} == {"admin": False, "new": False, "old": False}


@pytest.mark.parametrize("default", ["deny-all", "read-only", "read-write"])
def test_ntfys_users_tokens_and_grants_give_the_same_answers(daemon, tmp_path, default):
    port, conf = free_port(), tmp_path / "server.yml"
    conf.write_text(f"listen-http: 127.0.0.1:{port}\nauth_file: {tmp_path}/user.db\nauth-default-access: {default}\n")

    def ntfy(command, *arguments):
        result = run("ntfy", command, "--config", conf, *arguments, env={**os.environ, "NTFY_PASSWORD": "pw"})
        return result.stdout + result.stderr

    def answers():
        found = {}
        topics = ["news", "home_a", "homeXa", "home_private", "secret", "SECRET", "up1", "other", "a_log"]
        for (name, header), topic, method in itertools.product(logins.items(), topics, ["GET", "POST"]):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            connection.request(method, f"/{topic}/json?poll=1" if method == "GET" else f"/{topic}", headers=header)
            found[name, topic, method] = connection.getresponse().status
        return {key for key, status in found.items() if status == 200}

    with serving(["ntfy", "serve", "--config", conf, "--visitor-request-limit-exempt-hosts", "127.0.0.1"], port):
        for arguments in [["ana"], ["bo"], ["--role", "admin", "boss"]]:
            ntfy("user", "add", *arguments)
        grants = "everyone news ro,everyone up* wo,everyone secret deny,ana secret rw,ana home_* rw,ana home_private ro"
        for grant in [*grants.split(","), "bo *_log rw"]:
            ntfy("access", *grant.split())
        token, expiring = (re.search(r"tk_\w+", ntfy("token", "add", *it, "ana"))[0] for it in [[], ["--expires=2d"]])
        basic = {name: "Basic " + base64.b64encode(f"{name}:pw".encode()).decode() for name in ["ana", "bo", "boss"]}
        headers = {**basic, "token": f"Bearer {token}", "expiring": f"Bearer {expiring}"}
        logins = {"nobody": {}} | {name: {"Authorization": header} for name, header in headers.items()}
        theirs = answers()
        (configuration, notes), again = (take_over(daemon, "ntfy", conf) for _ in range(2))
    assert "users: 3 added" in notes and "users: 0 added, 3 already here" in again[1] and again[0] == configuration
    assert 'the grant on "*_log" was left out' in notes and "it expires" in notes

    switch_to(daemon, f"mqtt.listen = []\n{configuration}")
    ours = answers()
    assert ours <= theirs
    lost = {(name, topic) for name, topic, _ in theirs - ours if name != "expiring"}
    assert lost <= {("bo", "a_log"), ("ana", "SECRET"), ("token", "SECRET")}
