import contextlib
import itertools
import json
import queue
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request

import paho.mqtt.client as paho
import pytest
from conftest import BINARY, PATIENCE, ROOT, Daemon, eventually, free_port, mosquitto_server, mqtt
from servers import Nats, Postgres, balancer


@pytest.fixture(scope="module")
def postgres():
    server = Postgres()
    yield server
    server.crash()
    shutil.rmtree(server.folder)


@pytest.fixture(scope="module")
def nats(tmp_path_factory):
    server = Nats(tmp_path_factory.mktemp("nats"))
    yield server
    server.crash()


@pytest.fixture
def keys(postgres, nats):
    """The `[cluster]` of a node, on a new database."""
    table = {"postgres": postgres.new_database(), "nats": nats.url, "nats_ca_file": nats.certificate, "timeout": "3s"}
    return lambda name: "".join(f"cluster.{key} = '{value}'\n" for key, value in {**table, "node": name}.items())


@pytest.fixture
def cluster(tmp_path, keys):
    """Starts nodes all at once. Each then has the first one's token."""
    nodes = []

    def start(names="abc", extra=""):
        for name in names:
            (tmp_path / name).mkdir()
            nodes.append(Daemon(tmp_path / name, keys(name) + extra))
        for node in nodes:
            node.wait_until_ready()
        wait_until_whole(nodes)
        return nodes[-len(names) :]

    start.nodes = nodes
    yield start
    for node in nodes:
        node.process.kill()
        print(node.folder.name, (node.folder / "log").read_text()[-5000:])


def wait_until_whole(nodes):
    def sees_all(node):
        return [it["in_reach"] for it in node.call("GET", "status")["nodes"]] == [True] * len(nodes) and is_ready(node)

    eventually(lambda: all(map(sees_all, nodes)))


def is_ready(node):
    with contextlib.suppress(urllib.error.HTTPError), urllib.request.urlopen(f"{node.url}/readyz"):
        return True
    return False


def restart(node):
    (node.folder / "data" / "listeners").unlink(missing_ok=True)
    node.run()
    node.wait_until_ready()


def metric(node, name):
    request = urllib.request.Request(f"{node.url}/metrics", headers={"Authorization": f"Bearer {node.token}"})
    with urllib.request.urlopen(request) as response:
        return next(float(line.split()[1]) for line in response if line.startswith(f"messaging_{name} ".encode()))


class Client:
    """A paho client that connects again by itself."""

    def __init__(self, port, token, name, filters=(), stored=True, will=None):
        self.paho = paho.Client(paho.CallbackAPIVersion.VERSION2, name, clean_session=not stored)
        self.received, ready = [], queue.Queue()
        self.paho.on_message = lambda _client, _data, message: self.received.append((message.topic, message.payload))
        self.paho.on_connect = self.paho.on_subscribe = lambda *_: ready.put(True)
        self.paho.username_pw_set("admin", token)
        self.paho.reconnect_delay_set(0.05, 0.2)
        if will:
            self.paho.will_set(will, "gone", 1)
        self.paho.connect("127.0.0.1", port, keepalive=4)
        self.paho.loop_start()
        ready.get(timeout=PATIENCE)
        if filters:
            self.paho.subscribe(list(filters))
            ready.get(timeout=PATIENCE)

    def payloads(self, topic):
        return [payload for own, payload in list(self.received) if own == topic]

    def close(self):
        self.paho.disconnect()
        self.paho.loop_stop()


@pytest.fixture
def connect():
    clients = []

    def connect_one(node, name, *filters, port=None, **options):
        clients.append(Client(port or node.ports["mqtt"], node.token, name, filters, **options))
        return clients[-1]

    yield connect_one
    for client in clients:
        client.close()


def publish(node, topic, text):
    return mqtt("pub", node.ports["mqtt"], "-u", "admin", "-P", node.token, "-t", topic, "-m", text)


class Load:
    """Two publishers at each of QoS 1 and 2, two subscribers, a shared subscription and two workers."""

    def __init__(self, nodes, connect, mqtt_port, http_port):
        self.url, self.token, self.is_running = f"http://127.0.0.1:{http_port}/api/v1", nodes[0].token, True
        self.subscribers = [connect(nodes[0], f"s{n}", ("load/#", 2), port=mqtt_port) for n in range(2)]
        self.members = [connect(nodes[0], f"m{n}", ("$share/g/load/1/0", 1), port=mqtt_port) for n in range(2)]
        self.topics = {f"load/{qos}/{n}": qos for qos in [1, 2] for n in range(2)}
        self.publishers = {topic: connect(nodes[0], topic, port=mqtt_port) for topic in self.topics}
        self.sent, self.acknowledged = dict.fromkeys(self.topics, 0), dict.fromkeys(self.topics, 0)
        self.leases, self.is_working = [], True
        for topic, client in self.publishers.items():
            # From another thread, paho would send a new message ahead of those that it repeats after a reconnect.
            client.paho.on_publish = lambda *_, topic=topic: self.handle_acknowledgement(topic)
            self.send(topic)
        for _ in range(2):
            threading.Thread(target=self.work, daemon=True).start()

    def send(self, topic):
        self.sent[topic] += 1
        self.publishers[topic].paho.publish(topic, str(self.sent[topic] - 1), self.topics[topic])

    def handle_acknowledgement(self, topic):
        time.sleep(0.005)
        while self.is_running and self.sent[topic] - self.acknowledged[topic] <= 15:
            self.send(topic)
        self.acknowledged[topic] += 1

    def call(self, path, body):
        request = urllib.request.Request(f"{self.url}/queues/work/{path}", json.dumps(body).encode())
        request.add_header("Authorization", f"Bearer {self.token}")
        with urllib.request.urlopen(request, timeout=3) as response:
            return response.read()

    def work(self):
        while self.is_working:
            try:
                jobs = json.loads(self.call("take", {"max": 20, "wait": 1}))["items"]
                self.leases += [(int(job["body"]), job["attempt"]) for job in jobs]
                if jobs:
                    self.call("ack", {"receipts": [job["receipt"] for job in jobs]})
            except (OSError, ValueError):
                time.sleep(0.1)

    def goes_on(self):
        """Waits until every subscriber has messages that every publisher sends from now on."""
        goals = {topic: str(count + 20).encode() for topic, count in self.sent.items()}
        eventually(lambda: all(goals[topic] in it.payloads(topic) for it in self.subscribers for topic in goals))

    def verify(self):
        self.is_running = False
        eventually(lambda: self.acknowledged == self.sent)
        for topic, qos in self.topics.items():
            expected = [str(number).encode() for number in range(self.sent[topic])]
            for client in self.subscribers:
                eventually(lambda client=client, topic=topic, last=expected[-1]: last in client.payloads(topic))
                received = client.payloads(topic)
                assert (received if qos == 2 else list(dict.fromkeys(received))) == expected, topic
        eventually(lambda: len({it for member in self.members for it in member.received}) == self.sent["load/1/0"])
        eventually(lambda: len({number for number, _ in self.leases}) == self.sent["load/2/0"])
        self.is_working = False
        assert len(set(self.leases)) == len(self.leases)


LOAD = """
queue.queues.work = { from = ["load/2/0"], lease = "2s", max_attempts = 100, backoff = "0s" }
notify.notifiers.echo = { type = "publish", topic = "$queue/echo" }
queue.queues.echo = {}
notify.rules.each = { on = "load/2/1", active = ["echo"] }
"""


def test_nothing_is_lost_doubled_or_reordered_through_every_failure(cluster, connect, postgres, nats):
    nodes = cluster(extra=LOAD)

    def owner_of(client_id):
        found = eventually(
            lambda: [it for it in nodes[0].call("GET", "mqtt/clients")["items"] if it["client_id"] == client_id]
        )
        return next(node for node in nodes if node.folder.name == found[0]["node"])

    def recovered():
        wait_until_whole(nodes)
        load.goes_on()

    with (
        balancer(lambda: [node.ports["mqtt"] for node in nodes]) as mqtt_port,
        balancer(lambda: [node.ports["http"] for node in nodes]) as http_port,
    ):
        load = Load(nodes, connect, mqtt_port, http_port)
        load.goes_on()
        for client_id in ["s0", "load/2/0"]:
            victim = owner_of(client_id)
            victim.process.kill()
            load.goes_on()
            restart(victim)
            recovered()
            victim = owner_of(client_id)
            victim.process.send_signal(signal.SIGSTOP)
            load.goes_on()
            victim.process.send_signal(signal.SIGCONT)
            recovered()
        for node in nodes:
            node.process.terminate()
            assert node.process.wait(PATIENCE) == 0
            restart(node)
            recovered()
        postgres.crash()
        eventually(lambda: not any(map(is_ready, nodes)))
        postgres.start()
        recovered()
        nats.crash()
        load.goes_on()
        nats.start()
        recovered()
        load.verify()
        eventually(lambda: nodes[0].call("GET", "status")["modules"]["notify"]["pending_deliveries"] == 0)
        assert nodes[0].call("GET", "queues/echo")["waiting"] == load.sent["load/2/1"]


def test_a_session_moves_on_from_a_killed_node_and_the_wills_of_its_clients_go_out(cluster, connect):
    a, b = cluster("ab")
    connect(a, "away", ("t", 1)).close()
    watcher, _ = connect(b, "watcher", ("wills/#", 1)), connect(a, "clean", stored=False, will="wills/clean")
    assert all(publish(a, "t", number).returncode == 0 for number in range(10))
    a.process.kill()
    resumed = connect(b, "away")
    eventually(lambda: len(resumed.received) == 10 and watcher.received == [("wills/clean", b"gone")])
    assert resumed.payloads("t") == [str(number).encode() for number in range(10)]
    assert [node["name"] for node in b.call("GET", "status")["nodes"]] == ["b"]


def test_of_clients_that_take_an_id_on_all_nodes_at_once_one_is_left(cluster):
    nodes = cluster()
    clients = [paho.Client(paho.CallbackAPIVersion.VERSION2, "same", reconnect_on_failure=False) for _ in range(6)]
    ended = []
    for client, node in zip(clients, nodes * 2, strict=True):
        client.username_pw_set("admin", node.token)
        client.on_disconnect = lambda client, *_: ended.append(client)
        client.connect("127.0.0.1", node.ports["mqtt"])
        client.loop_start()
    eventually(lambda: len(set(ended)) >= 5 and any(client.is_connected() for client in clients))
    assert [len(node.call("GET", "mqtt/clients")["items"]) for node in nodes] == [1, 1, 1] and len(set(ended)) == 5
    for client in clients:
        client.disconnect()


def test_a_node_gets_only_the_live_messages_it_wants_once_and_at_any_size(cluster, connect):
    a, b, _ = cluster()
    subscriber, publisher = connect(b, "s", ("t/#", 0), ("t/+", 0)), connect(a, "p")
    payloads = [b"first", bytes(range(256)) * 12_000, b"last"]
    for payload in payloads:
        publisher.paho.publish("unwanted", payload)
        publisher.paho.publish("t/x", payload)
    eventually(lambda: b"last" in subscriber.payloads("t/x"))
    assert subscriber.payloads("t/x") == payloads and metric(a, "cluster_sent_messages_total") == 3


def test_without_postgresql_live_messages_flow_and_stored_ones_are_refused(cluster, connect, postgres):
    a, b = cluster("ab")
    subscriber, publisher = connect(b, "s", ("t", 1)), connect(a, "p")
    postgres.crash()
    try:
        eventually(lambda: not is_ready(a) and not is_ready(b))
        assert publish(a, "t", "refused").returncode != 0
        with pytest.raises(urllib.error.HTTPError, match="503"):
            a.call("POST", "publish/t", "refused")
        publisher.paho.publish("t", "live")
        eventually(lambda: subscriber.received)
    finally:
        postgres.start()
    wait_until_whole([a, b])
    publish(a, "t", "stored")
    eventually(lambda: len(subscriber.received) == 2)
    assert subscriber.payloads("t") == [b"live", b"stored"]


def test_without_nats_stored_messages_and_revocations_arrive(cluster, connect, nats):
    a, b = cluster("ab")
    nats.crash()
    try:
        subscriber = connect(b, "s", ("t", 1), stored=False)
        publish(a, "t", "stored")
        eventually(lambda: subscriber.payloads("t") == [b"stored"])
        assert is_ready(b) and "NATS is away" in b.cli("status")
        a.call("DELETE", f"tokens/{b.call('GET', 'tokens')['items'][-1]['id']}")
        revoked = [node for node in [a, b] if subprocess.run(node.curl("me"), capture_output=True).returncode]
        assert len(revoked) == 1
    finally:
        nats.start()


def test_a_node_that_alone_has_lost_postgresql_turns_everybody_away(cluster, connect, keys, postgres, tmp_path):
    (a,) = cluster("a")
    with balancer(lambda: [postgres.port] if is_open else []) as port:
        is_open, own = True, keys("b").replace(f":{postgres.port}/", f":{port}/")
        (tmp_path / "b").mkdir()
        b = Daemon(tmp_path / "b", own + "relay.clients.listen = '127.0.0.1:0'")
        try:
            b.wait_until_ready()
            wait_until_whole([a, b])
            follower = socket.create_connection(("127.0.0.1", b.ports["relay.clients"]), timeout=PATIENCE)
            follower.sendall(b"1\n")
            subscriber = connect(b, "s", ("t", 0))
            is_open = False
            postgres.crash()
            postgres.start()
            with pytest.raises(urllib.error.HTTPError, match="503"):
                b.call("GET", "me")
            eventually(lambda: not subscriber.paho.is_connected())
            assert b"|" not in follower.recv(100)
            is_open = True
            wait_until_whole([a, b])
        finally:
            b.process.kill()


def test_a_join_that_takes_long_holds_up_no_other_node(cluster, postgres):
    (a,) = cluster("a")
    with postgres.session("BEGIN; LOCK chat_members; SELECT 1;"):
        joining = threading.Thread(target=cluster, args=["b"])
        joining.start()
        with postgres.session("SELECT 1;") as ask:
            eventually(lambda: ask("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation > 0;") == "1")
        a.call("PUT", "users/meanwhile", {})
    joining.join()
    assert cluster.nodes[1].call("GET", "users/meanwhile")["name"] == "meanwhile"


def test_other_roles_are_reported_and_a_name_that_is_taken_is_refused(cluster, keys, tmp_path):
    (a,), (b,) = cluster("a"), cluster("b", "roles.extra.publish = ['x']")
    assert 'the node "b" differs from this one in `roles.extra.publish`' in a.cli("status")
    a.configure(keys("a") + "roles.extra.publish = ['x']")
    a.process.send_signal(signal.SIGHUP)
    eventually(lambda: not b.call("GET", "status")["warnings"])
    for wrong, cause in [
        (keys("a"), 'a node named "a"'),
        (keys("c").replace("p%40ss", "x", 1), "password authentication"),
        (keys("c").replace("sslmode", "ssl_mod"), 'the parameter "ssl_mod"'),
    ]:
        twin = Daemon(tmp_path, wrong)
        assert twin.process.wait(PATIENCE) == 1 and cause in (tmp_path / "log").read_text()


def test_one_node_runs_a_bridge_and_another_takes_it_over(cluster, tmp_path):
    port, conf = free_port(), tmp_path / "mosquitto.conf"
    conf.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true")
    with mosquitto_server(conf, port):
        reader = ["-c", "-i", "reader", "-t", "up/#"]
        mqtt("sub", port, *reader, "-E")
        bridge = (
            f"[mqtt.bridges.out]\nurl = 'mqtt://127.0.0.1:{port}'\ntopics = [{{ filter = 'up/#', direction = 'out' }}]"
        )
        (a,), (b,) = cluster("a", bridge), cluster("b", bridge)
        publish(b, "up/x", "1")
        assert mqtt("sub", port, *reader, "-C", 1).stdout == "1\n"
        eventually(
            lambda: b.call("GET", "status")["modules"]["mqtt"]["bridges"] == [{"name": "out", "node": "a", "queued": 0}]
        )
        a.process.kill()
        publish(b, "up/x", "2")
        assert mqtt("sub", port, *reader, "-C", 1).stdout == "2\n"


def test_migrate_copies_every_module_and_leaves_the_original_alone(start, keys, connect):
    extra = (
        "queue.queues.work = {}\nnotify.rules.r = { on = 't', to = ['user:admin'], active = ['inbox'], title = 'T' }"
    )
    node = start(extra)
    connect(node, "away", ("t", 1)).close()
    node.cli("user", "add", "ana", "--role", "member")
    node.call("PUT", "chat/rooms/lobby", {})
    for topic in ["t", "$queue/work", "$chat/lobby", "$feed/ana", "$ntfy/x"]:
        node.cli("pub", topic, "Grüße")
    node.cli("pub", "kept", "value", "--retain")
    paths = [
        "users",
        "retained?filter=%23",
        "queues/work/jobs",
        "chat/rooms/lobby/messages?q=gr%C3%BC%C3%9Fe",
        "notify/inbox",
        "mqtt/sessions",
    ]
    before = [node.call("GET", path) for path in paths]

    node.configure(keys("a") + extra)
    command = [BINARY, "--config", node.config]
    assert (
        "another messagingd is running" in subprocess.run([*command, "migrate"], capture_output=True, text=True).stderr
    )
    node.process.kill()
    node.process.wait()
    assert "`messagingd migrate`" in subprocess.run(command, capture_output=True, text=True).stderr
    files = [node.folder / "data" / name for name in ["messaging.db", "messaging.db-wal"]]
    original = [file.read_bytes() for file in files]
    assert node.cli("migrate").startswith("Copied and verified")
    assert "holds data already" in subprocess.run([*command, "migrate"], capture_output=True, text=True).stderr
    assert [file.read_bytes() for file in files] == original

    token = node.token
    restart(node)
    assert node.token == token and all(page["items"] for page in before)
    assert [node.call("GET", path) for path in paths] == before
    resumed = connect(node, "away")
    eventually(lambda: resumed.payloads("t") == ["Grüße".encode()])


def test_the_script_starts_three_nodes_and_its_commands_work():
    with subprocess.Popen([ROOT / "etc" / "try-cluster", BINARY], stdout=subprocess.PIPE, text=True) as script:
        try:
            lines = itertools.takewhile(lambda line: "Ctrl-C" not in line, script.stdout)
            commands = [line for line in lines if "--config" in line]
            status, _, message, link = (subprocess.check_output(line, shell=True, text=True) for line in commands)
            assert all(f"\n  {name} " in status for name in "abc") and "From b" in message and "#link=" in link
        finally:
            script.terminate()
