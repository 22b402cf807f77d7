import json
import socket
import subprocess

import pytest
from conftest import PATIENCE, eventually


def mosquitto(daemon, program, *arguments):
    return [program, "-h", "127.0.0.1", "-p", str(daemon.ports["mqtt"]), "-u", "admin", "-P", daemon.token, *arguments]


def run(command):
    return subprocess.check_output(command, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("version", ["31", "311", "5"])
@pytest.mark.parametrize("qos", ["1", "2"])
def test_a_stored_session_gets_what_was_published_while_it_was_away(daemon, version, qos):
    common = ["-V", version, "-q", qos, "-t", "a/b"]
    run(mosquitto(daemon, "mosquitto_sub", *common, "-c", "-i", "s", "-E"))
    for number in range(3):
        run(mosquitto(daemon, "mosquitto_pub", *common, "-m", str(number)))
    received = run(mosquitto(daemon, "mosquitto_sub", *common, "-c", "-i", "s", "-C", "3", "-F", "%q %p"))
    assert received.splitlines() == [f"{qos} {number}" for number in range(3)]


def test_a_message_goes_from_curl_to_mqtt_and_back(daemon):
    run(daemon.curl("publish/down/x?retain=true", "-d", "from curl ü"))
    assert run(mosquitto(daemon, "mosquitto_sub", "-t", "down/#", "-v", "-C", "1")) == "down/x from curl ü\n"

    with subprocess.Popen(daemon.curl("subscribe?filter=up/+"), stdout=subprocess.PIPE, text=True) as stream:
        try:
            assert stream.stdout.readline() == ": open\n"
            run(mosquitto(daemon, "mosquitto_pub", "-t", "up/x", "-m", "from mqtt ü"))
            data = next(line for line in stream.stdout if line.startswith("data: "))
        finally:
            stream.kill()
    assert json.loads(data.removeprefix("data: ")) == {"topic": "up/x", "payload": "from mqtt ü"}


def test_every_line_of_the_first_start_works_when_pasted(daemon):
    output = daemon.folder / "output"
    eventually(lambda: "mosquitto_sub" in output.read_text())
    commands = [line for line in output.read_text().splitlines() if line.startswith("  ")]
    printed = [run(["sh", "-c", f"export no_proxy='*'; {command}"]) for command in commands]
    assert len(printed) == 5 and daemon.token not in output.read_text()
    assert printed[1] == printed[4] == "hello/world It works\n"
    assert json.loads(printed[3])["topic"] == "hello/curl"


@pytest.mark.parametrize("version", ["mqttv311", "mqttv50"])
def test_a_mosquitto_bridge_connects_with_its_defaults(daemon, version):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    config = daemon.folder / "bridge.conf"
    config.write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nconnection up\naddress 127.0.0.1:{daemon.ports['mqtt']}\n"
        f"bridge_protocol_version {version}\nremote_username admin\nremote_password {daemon.token}\ntopic # both 1\n"
    )
    daemon.cli("pub", "down", "from here", "--retain")
    with subprocess.Popen(["/usr/sbin/mosquitto", "-c", config]) as bridge:
        try:
            eventually(lambda: "tcp" in daemon.cli("mqtt", "clients", "--json"))
            assert run(["mosquitto_sub", "-h", "127.0.0.1", "-p", port, "-t", "down", "-C", "1"]) == "from here\n"
            run(["mosquitto_pub", "-h", "127.0.0.1", "-p", port, "-t", "up", "-m", "from there", "-r", "-q", "1"])
            assert daemon.cli("sub", "up", "--count", "1") == "up from there\n"
        finally:
            bridge.kill()
