"""Bridges to a real Mosquitto, and between two daemons."""

import json

from conftest import eventually, free_port, make_certificate, mosquitto_server, mqtt


def bridge(daemon):
    return json.loads(daemon.cli("status", "--json"))["modules"]["mqtt"]["bridges"][0]


def session(port, *login):
    """A stored session on everything. It returns the messages that have come since it was last asked."""
    arguments = [*login, "-c", "-i", "watcher", "-t", "#", "-x", 3600]
    assert mqtt("sub", port, *arguments, "-E").returncode == 0
    return lambda: mqtt("sub", port, *arguments, "-v", "-W", 2).stdout.splitlines()


def test_messages_cross_once_over_tls_and_wait_on_disk_through_an_outage(start, tmp_path):
    port, secure, (certificate, key), conf = free_port(), free_port(), make_certificate(tmp_path / "m"), tmp_path / "c"
    conf.write_text(
        f"user root\nallow_anonymous true\npersistence true\nmax_queued_messages 0\nlistener {port} 127.0.0.1\n"
        f"listener {secure} 127.0.0.1\ncertfile {certificate}\nkeyfile {key}\n"
    )
    routes = """[
        { filter = 'both/#', direction = 'both', remote_prefix = 'site/' },
        { filter = '#', direction = 'in', local_prefix = 'cloud/', remote_prefix = 'down/' },
        { filter = 'up/+', direction = 'out' },
    ]"""
    daemon = start(
        f"[mqtt.bridges.m]\nurl = 'mqtts://localhost:{secure}'\nca_file = '{certificate}'\ntopics = {routes}"
    )
    assert "is not connected" in daemon.cli("status")
    with mosquitto_server(conf, secure):
        eventually(lambda: bridge(daemon)["connected"])
        there, here = session(port), session(daemon.ports["mqtt"], "-u", "admin", "-P", daemon.token)
        daemon.cli("pub", "both/a", "1")
        daemon.cli("pub", "private", "2")
        eventually(lambda: bridge(daemon)["queued"] == 0)
        for topic in ["site/both/b", "down/c", "up/d"]:
            mqtt("pub", port, "-t", topic, "-m", "3")
        assert here() == ["both/a 1", "private 2", "both/b 3", "cloud/c 3"]
        assert there() == ["site/both/a 1", "site/both/b 3", "down/c 3", "up/d 3"]

    eventually(lambda: not bridge(daemon)["connected"])
    for number in range(3):
        login = ["-u", "admin", "-P", daemon.token]
        mqtt("pub", daemon.ports["mqtt"], *login, "-t", f"up/{number}", "-m", "x", "--repeat", 400)
    daemon.crash()
    assert bridge(daemon)["queued"] == 1200
    with mosquitto_server(conf, secure):
        eventually(lambda: bridge(daemon)["queued"] == 0)
        assert there() == [f"up/{number} x" for number in range(3) for _ in range(400)]


def test_a_message_crosses_each_bridge_of_a_ring_once(start):
    ports = [free_port(), free_port()]
    daemons = [
        start(
            f"mqtt.listen = '127.0.0.1:{own}'\n"
            f"roles.anonymous = {{ listeners = '127.0.0.1:{own}', publish = ['#'], subscribe = ['#'] }}\n"
            f"mqtt.bridges.b = {{ url = 'mqtt://127.0.0.1:{other}', topics = [{{ filter = '#', direction = 'out' }}] }}"
        )
        for own, other in [ports, ports[::-1]]
    ]
    eventually(lambda: all(bridge(daemon)["connected"] for daemon in daemons))
    watchers = [session(port) for port in ports]
    daemons[0].cli("pub", "a", "x")
    assert [watcher() for watcher in watchers] == [["a x", "a x"], ["a x"]]


def test_a_message_that_is_refused_for_good_holds_nothing_up_and_overlapping_filters_bring_one_copy(start, tmp_path):
    port, conf = free_port(), tmp_path / "conf"
    conf.write_text(f"user root\nlistener {port} 127.0.0.1\nallow_anonymous true\nmessage_size_limit 100\n")
    routes = ", ".join(f"{{ filter = '{it}', direction = 'both' }}" for it in ["s/+/t", "s/#"])
    daemon = start(f"[mqtt.bridges.m]\nurl = 'mqtt://127.0.0.1:{port}'\ntopics = [{routes}]")
    for number, payload in enumerate(["small", "x" * 200, "small"]):
        daemon.cli("pub", f"s/{number}", payload, "--retain")
    here = session(daemon.ports["mqtt"], "-u", "admin", "-P", daemon.token, "--retain-as-published")
    with mosquitto_server(conf, port):
        eventually(lambda: bridge(daemon)["queued"] == 0)
        assert bridge(daemon)["dropped"] == 1
        assert mqtt("sub", port, "-t", "#", "-v", "-W", 1).stdout.splitlines() == ["s/0 small", "s/2 small"]
        mqtt("pub", port, "-t", "s/a/t", "-m", "in")
        assert here().count("s/a/t in") == 1
