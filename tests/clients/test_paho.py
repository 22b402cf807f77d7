import queue

import paho.mqtt.client as mqtt
import pytest
from conftest import PATIENCE
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties


def subscribed(daemon, client_id, topic, protocol=mqtt.MQTTv5, transport="tcp"):
    """A client that is logged in with a password and subscribed, and the queue of its messages."""
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, protocol=protocol, transport=transport)
    messages, acknowledged = queue.Queue(), queue.Queue()
    client.on_connect = lambda *_: client.subscribe(topic, 2)
    client.on_subscribe = lambda _client, _data, _id, codes, _properties: acknowledged.put(codes)
    client.on_message = lambda _client, _data, message: messages.put(message)
    client.username_pw_set("sensor", "pässword")
    client.connect("127.0.0.1", daemon.ports["mqtt" if transport == "tcp" else "http"])
    client.loop_start()
    assert acknowledged.get(timeout=PATIENCE) == [2]
    return client, messages


@pytest.fixture(autouse=True)
def user(daemon):
    daemon.cli("user", "add", "sensor", "--role", "device", "--password-stdin", stdin="pässword\n")


@pytest.mark.parametrize("transport", ["tcp", "websockets"])
@pytest.mark.parametrize("protocol", [mqtt.MQTTv31, mqtt.MQTTv311, mqtt.MQTTv5])
def test_every_qos_in_every_version_and_transport(daemon, protocol, transport):
    client, messages = subscribed(daemon, "paho", "echo/#", protocol, transport)
    for qos, payload in enumerate([b"", b"\xff\x00", b"x" * 300_000]):
        client.publish("echo/ü", payload, qos).wait_for_publish(PATIENCE)
        message = messages.get(timeout=PATIENCE)
        assert (message.topic, message.qos, message.payload) == ("echo/ü", qos, payload)
    client.disconnect()
    client.loop_stop()


def test_request_and_response(daemon):
    server, requests = subscribed(daemon, "server", "ask")
    asker, replies = subscribed(daemon, "asker", "reply/1")
    properties = Properties(PacketTypes.PUBLISH)
    properties.ResponseTopic, properties.CorrelationData = "reply/1", b"\x07"
    asker.publish("ask", "ping", 1, properties=properties)
    request = requests.get(timeout=PATIENCE)
    server.publish(request.properties.ResponseTopic, "pong", 1, properties=request.properties)
    reply = replies.get(timeout=PATIENCE)
    assert (reply.payload, reply.properties.CorrelationData) == (b"pong", b"\x07")
    for client in (server, asker):
        client.disconnect()
        client.loop_stop()
