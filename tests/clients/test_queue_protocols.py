import itertools
import json
import queue
import socket
import subprocess
import sys

import paho.mqtt.client as mqtt
import pytest
from conftest import PATIENCE, eventually

CONFIG = """
queue.sqs.listen = '127.0.0.1:0'
queue.line.listen = '127.0.0.1:0'
queue.queues.jobs.backoff = '0s'
queue.queues.articles.from = ['$posts/news']
"""
TEXT = 'a "job" for ü 🦀'
WORKER = """
import sys
import paho.mqtt.client as mqtt

def on_message(client, userdata, message):
    print(message.payload.decode(), flush=True)
    input()
    client.ack(message.mid, message.qos)

client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, manual_ack=True)
client.username_pw_set("admin", sys.argv[2])
client.on_connect = lambda client, *_: client.subscribe("$queue/jobs", qos=1)
client.on_message = on_message
client.connect("127.0.0.1", int(sys.argv[1]))
client.loop_forever()
"""


class Http:
    def __init__(self, daemon):
        self.daemon = daemon

    def call(self, path, body=None, method="POST"):
        arguments = [] if body is None else ["-X", method, "--json", json.dumps(body)]
        return json.loads(subprocess.check_output(self.daemon.curl(path, *arguments), timeout=PATIENCE))

    def send(self, kind, name, text):
        last, field = {"queues": ("jobs", "body"), "mailboxes": ("messages", "body"), "topics": ("posts", "text")}[kind]
        self.call(f"{kind}/{name}/{last}", {field: text})

    def listen(self, kind, name):
        def read():
            [post] = self.call(f"topics/{name}/posts")["items"]
            return post["text"]

        def take():
            [job] = self.call(f"{kind}/{name}/take", {"wait": 20})["items"]
            self.call(f"{kind}/{name}/ack", {"receipts": [job["receipt"]]})
            return job["body"]

        return read if kind == "topics" else take

    def close(self):
        pass


class Mqtt:
    PREFIXES = {"queues": "$queue", "mailboxes": "$mailbox", "topics": "$posts"}

    def __init__(self, daemon):
        self.events = queue.Queue()
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        self.client.on_connect = self.client.on_publish = self.client.on_subscribe = self.on_answer
        self.client.username_pw_set("admin", daemon.token)
        self.client.connect("127.0.0.1", daemon.ports["mqtt"])
        self.client.loop_start()
        assert self.events.get(timeout=PATIENCE) == 0

    def on_answer(self, _client, _data, _id, code, _properties):
        self.events.put(code)

    def send(self, kind, name, text):
        self.client.publish(f"{self.PREFIXES[kind]}/{name}", text, 1)
        assert self.events.get(timeout=PATIENCE) == 0

    def listen(self, kind, name):
        messages = queue.Queue()
        self.client.on_message = lambda _client, _data, message: messages.put(message)
        self.client.subscribe(f"{self.PREFIXES[kind]}/{name}", 1)
        assert self.events.get(timeout=PATIENCE) == [1]
        return lambda: messages.get(timeout=PATIENCE).payload.decode()

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


class Sqs:
    def __init__(self, daemon):
        self.client = daemon.sqs(*daemon.credentials())

    def url(self, name):
        return self.client.get_queue_url(QueueName=name)["QueueUrl"]

    def send(self, _kind, name, text):
        self.client.send_message(QueueUrl=self.url(name), MessageBody=text)

    def listen(self, _kind, name):
        def take():
            [message] = self.client.receive_message(QueueUrl=self.url(name), WaitTimeSeconds=20)["Messages"]
            self.client.delete_message(QueueUrl=self.url(name), ReceiptHandle=message["ReceiptHandle"])
            return message["Body"]

        return take

    def close(self):
        self.client.close()


class Line:
    RECEIVERS = {"queues": "$queue/", "mailboxes": ""}

    def __init__(self, daemon):
        with socket.create_connection(("127.0.0.1", daemon.ports["queue.line"]), PATIENCE) as connection:
            self.stream = connection.makefile("rw", encoding="utf-8")
        self.call("AUTH", "admin", daemon.token)

    def call(self, *lines):
        print(*lines, sep="\n", file=self.stream, flush=True)
        status, _, value = self.stream.readline().rstrip("\n").partition(" ")
        assert status == "OK", value
        return value

    def send(self, kind, name, text):
        self.call(*(("ADD_POST", name, text, 5) if kind == "topics" else ("PUSH", text, self.RECEIVERS[kind] + name)))

    def listen(self, kind, name):
        def read():
            verb, topic, _id, text = self.stream.readline().rstrip("\n").split(" ", 3)
            assert (verb, topic) == ("POST", name)
            return text

        if kind != "topics":
            return lambda: self.call("POP", self.RECEIVERS[kind] + name)
        self.call("SUBSCRIBE", name)
        return read

    def close(self):
        self.stream.close()


@pytest.fixture
def daemon(start):
    return start(CONFIG)


@pytest.fixture
def connect(daemon):
    """Gives one client for each protocol."""
    clients = {}

    def connect_one(protocol):
        if protocol not in clients:
            clients[protocol] = protocol(daemon)
        return clients[protocol]

    yield connect_one
    for client in clients.values():
        client.close()


def wait_until_empty(daemon, kind, name):
    eventually(lambda: Http(daemon).call(f"{kind}/{name}")["depth"] == 0)


@pytest.mark.parametrize(("sender", "receiver"), itertools.permutations([Http, Mqtt, Sqs, Line], 2))
def test_a_job_crosses_protocols(daemon, connect, sender, receiver):
    connect(sender).send("queues", "jobs", TEXT)
    assert connect(receiver).listen("queues", "jobs")() == TEXT
    wait_until_empty(daemon, "queues", "jobs")


@pytest.mark.parametrize(("sender", "receiver"), itertools.permutations([Http, Mqtt, Line], 2))
def test_mail_crosses_protocols(daemon, connect, sender, receiver):
    connect(sender).send("mailboxes", "admin", TEXT)
    assert connect(receiver).listen("mailboxes", "admin")() == TEXT
    wait_until_empty(daemon, "mailboxes", "admin")


@pytest.mark.parametrize(("sender", "receiver"), itertools.permutations([Http, Mqtt, Line], 2))
def test_a_post_crosses_protocols(connect, sender, receiver):
    connect(Http).call("topics/news", {}, "PUT")
    read = connect(receiver).listen("topics", "news")
    connect(sender).send("topics", "news", TEXT)
    assert read() == TEXT


@pytest.mark.parametrize("sender", [Line, Http, Mqtt])
def test_a_post_becomes_a_job_for_sqs(daemon, connect, sender):
    connect(Http).call("topics/news", {}, "PUT")
    connect(sender).send("topics", "news", TEXT)
    assert connect(Sqs).listen("queues", "articles")() == TEXT
    wait_until_empty(daemon, "queues", "articles")
    assert connect(Http).listen("topics", "news")() == TEXT


def test_a_job_returns_when_its_worker_vanishes_before_acknowledging(daemon):
    http = Http(daemon)
    http.send("queues", "jobs", "work")
    command = [sys.executable, "-c", WORKER, str(daemon.ports["mqtt"]), daemon.token]
    for attempt in (1, 2):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
            try:
                eventually(lambda: http.call("queues/jobs")["leased"] == 1)
                assert worker.stdout.readline() == "work\n"
                [job] = http.call("queues/jobs/jobs")["items"]
                assert (job["state"], job["attempt"]) == ("leased", attempt)
                if attempt == 2:
                    print(file=worker.stdin, flush=True)
                    wait_until_empty(daemon, "queues", "jobs")
            finally:
                worker.kill()
        eventually(lambda: http.call("queues/jobs")["leased"] == 0)
    assert http.call("queues/jobs/dead")["items"] == []
