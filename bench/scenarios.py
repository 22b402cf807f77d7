"""What is timed, and beside which peers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# By load generator: each peer's binary, and the protocol that it speaks.
PEERS = {
    "mqttload": {"flashmq": "mqtt", "mosquitto": "mqtt", "nats-server": "nats"},
    "jobload": {"valkey-server": "valkey", "rabbitmq-server": "amqp", "beanstalkd": "beanstalk"},
    "chatload": {"ntfy": "ntfy"},
    "notifyload": {"ntfy": "ntfy"},
    "mazeload": {"eventserver": "source"},
    "wideload": {},
}
ALL_PEERS = tuple(dict.fromkeys(peer for peers in PEERS.values() for peer in peers))


@dataclass
class Scenario:
    arguments: str
    # One or more, with spaces between.
    measures: str = "delivered_per_s"
    # What the peers run instead, where they would not fit in memory.
    peer_arguments: str | None = None
    generator: str = "mqttload"
    protocol: str = "mqtt"
    # Peers that would take too long, or cannot do it, are left out.
    peers: Sequence[str] = tuple(peer for peer in ALL_PEERS if peer != "nats-server")
    # More of our configuration.
    config: str = ""
    # Empty, or "cluster", "bridge", "tls", "websocket" or "slow-disk".
    setting: str = ""


def jobs(protocol: str, arguments: str = "", peers: Sequence[str] = ALL_PEERS) -> Scenario:
    return Scenario(arguments, "jobs_per_s", None, "jobload", protocol, peers)


def chat(arguments: str, measures: str = "delivered_per_s") -> Scenario:
    return Scenario(arguments, measures, None, "chatload", "http", ALL_PEERS if arguments.startswith("fanout") else ())


def fan_out(arguments: str, measures: str) -> Scenario:
    rule = 'notify.rules.wide = { on = "wide", to = ["role:member"], active = ["inbox"] }'
    return Scenario(arguments, f"{measures} slowest_other_write_ms", None, "notifyload", "admin", (), rule)


def maze(arguments: str, peers: Sequence[str] = ALL_PEERS) -> Scenario:
    return Scenario(arguments, "events_per_s server_peak_rss_kib", None, "mazeload", "source", peers)


def wide(arguments: str, measures: str = "work_ms live_p99_ms stored_p99_ms") -> Scenario:
    return Scenario(arguments, measures, None, "wideload", peers=())


def on_slow_disk(scenario: Scenario) -> Scenario:
    return replace(scenario, setting="slow-disk")


RULES = "\n".join(
    f'notify.rules.r{number} = {{ on = "{shape.format(number)}", to = ["user:admin"], active = ["inbox"] }}'
    for number, shape in enumerate(["home/{}/state", "site{}/+/alarm", "+/other{}/#", "bench/other/{}"] * 250)
)
ROOM_MEASURES = "posts_per_s post_us poll_10_us history_50_us search_rare_us search_common_us"
BOTH_RATES = "delivered_per_s delivered_per_cpu_s"
RETAINED = "acked_per_s replayed_per_s rss_mib"
LOGINS = "tokens_per_s passwords_per_s again_per_s peak_mib"
HTTP = "published_per_cpu_s stored_per_cpu_s streamed_per_cpu_s"
COMMANDS = "status_ms pub_ms queue_send_ms queue_list_ms queue_peek_ms sub_all_ms"
HEAVY_WORK = {"sessions": 10_000, "inboxes": 10_000} | dict.fromkeys(
    ["fill", "purge", "backup", "search", "replay"], 100_000
)
FLASHMQ = ["flashmq"]
SCENARIOS = {
    "pairs": Scenario("pairs"),
    "fanout": Scenario("fanout", "delivered_per_cpu_s"),
    "fanin": Scenario("fanin", BOTH_RATES),
    "wildcard": Scenario("wildcard"),
    "pairs-rules": Scenario("pairs", peers=(), config=RULES),
    "fanin-rules": Scenario("fanin", "delivered_per_cpu_s", peers=(), config=RULES),
    "wildcard-rules": Scenario("wildcard", peers=(), config=RULES),
    "qos1": Scenario("pairs --qos 1"),
    "qos2": Scenario("pairs --qos 2"),
    "4k": Scenario("pairs --size 4096 --window 64"),
    "stored": Scenario("pairs --qos 1 --persistent"),
    **{f"{name}-v5": Scenario(f"--v5 {name}", peers=FLASHMQ) for name in ["pairs", "wildcard"]},
    "fanout-v5": Scenario("--v5 fanout", "delivered_per_cpu_s", peers=FLASHMQ),
    "qos1-v5": Scenario("--v5 pairs --qos 1", peers=FLASHMQ),
    "stored-v5": Scenario("--v5 pairs --qos 1 --persistent", peers=FLASHMQ),
    "paced": Scenario("paced", "cpu_us_each"),
    "pingpong": Scenario("pingpong", "p50_us"),
    "idle": Scenario("idle", "bytes_per_connection"),
    "sessions": Scenario("offline --sessions 1000000 --backlog 0 --no-resume", "bytes_per_session", "offline"),
    "backlog": Scenario("offline", "rss_with_backlog_mib"),
    "backlog-10x": Scenario("offline --backlog 200", "rss_with_backlog_mib", peers=()),
    "tls": Scenario("pairs", "delivered_per_cpu_s", peers=FLASHMQ, setting="tls"),
    "tls-4k": Scenario("pairs --size 4096 --window 64", "delivered_per_cpu_s", peers=FLASHMQ, setting="tls"),
    "websocket": Scenario("pairs", "delivered_per_cpu_s", peers=FLASHMQ, setting="websocket"),
    "websocket-4k": Scenario(
        "pairs --size 4096 --window 64", "delivered_per_cpu_s", peers=FLASHMQ, setting="websocket"
    ),
    "1m": Scenario("pairs --size 1048576 --window 4 --pairs 4"),
    "1m-stored": Scenario("pairs --size 1048576 --window 4 --pairs 4 --qos 1 --persistent"),
    "churn": Scenario("pairs --churn", "delivered_per_s churned_per_s"),
    "fresh-topics": Scenario("pairs --fresh-topics", "delivered_per_s rss_mib"),
    "stored-one": Scenario("pingpong --qos 1 --persistent", "p50_us"),
    "retained": Scenario("retained --messages 100000", RETAINED, peers=FLASHMQ),
    "retained-10x": Scenario("retained", RETAINED, peers=FLASHMQ),
    "drain": Scenario("offline --sessions 1 --backlog 100000", "acked_per_s drained_per_s", peers=()),
    "drain-10x": Scenario("offline --sessions 1 --backlog 1000000", "acked_per_s drained_per_s", peers=()),
    "pairs-10x": Scenario("pairs --pairs 160", peers=FLASHMQ),
    "fanout-10x": Scenario("fanout --subscribers 5000", "delivered_per_cpu_s", peers=FLASHMQ),
    "fanin-10x": Scenario("fanin --publishers 5000", "delivered_per_cpu_s", peers=FLASHMQ),
    "wildcard-10x": Scenario("wildcard --filters 100000 --topics 1000000", peers=FLASHMQ),
    "bridge": Scenario("pairs --qos 1 --window 256", peers=(), setting="bridge"),
    "bridge-4k": Scenario("pairs --qos 1 --size 4096 --window 64", peers=(), setting="bridge"),
    "bridge-qos0": Scenario("pairs --window 256", peers=(), setting="bridge"),
    "slow-stored": on_slow_disk(Scenario("pairs --qos 1 --persistent", peers=())),
    "slow-stored-one": on_slow_disk(Scenario("pingpong --qos 1 --persistent", "p50_us", peers=())),
    "cluster": Scenario("pairs", peers=["nats-server"], setting="cluster"),
    "cluster-4k": Scenario("pairs --size 4096 --window 64", peers=["nats-server"], setting="cluster"),
    "cluster-pingpong": Scenario("pingpong", "p50_us", peers=["nats-server"], setting="cluster"),
    "cluster-stored": Scenario("pairs --qos 1 --persistent", peers=["mosquitto"], setting="cluster"),
    "cluster-stored-one": Scenario("pingpong --qos 1 --persistent", "p50_us", peers=["mosquitto"], setting="cluster"),
    "cluster-jobs": Scenario("", "jobs_per_s", None, "jobload", "http", (), setting="cluster"),
    "jobs": jobs("http"),
    "jobs-backlog": jobs("http", "--backlog 5000000", peers=["valkey-server", "rabbitmq-server"]),
    "jobs-mqtt": jobs("mqtt", peers=()),
    "jobs-line": jobs("line", peers=()),
    "jobs-sqs": jobs("sqs", "--batch 10"),
    "jobs-single": jobs("http", "--batch 1 --connections 64"),
    "jobs-64k": jobs("http", "--size 65536 --batch 10"),
    "jobs-line-64k": jobs("line", "--size 65536 --batch 10", peers=()),
    "jobs-sqs-64k": jobs("sqs", "--size 65536 --batch 10", peers=()),
    "slow-jobs": on_slow_disk(jobs("http")),
    "chat": chat("fanout"),
    "chat-9x": chat("fanout --streams 18000 --messages 20"),
    "chat-paced": chat("fanout --paced"),
    "chat-busy": chat("fanout --posters 16 --messages 400"),
    "chat-small": chat("room --messages 1000", ROOM_MEASURES),
    "chat-large": chat("room --messages 1000000", ROOM_MEASURES),
    "ntfy": Scenario("publish", "published_per_s polled_per_s", None, "notifyload", "ntfy"),
    "inboxes": fan_out("inboxes", "fan_out_ms plain_insert_ms added_mib"),
    "inboxes-tenth": fan_out("inboxes --users 10000", "fan_out_ms plain_insert_ms added_mib"),
    "followers": fan_out("followers", "stored_ms streamed_ms"),
    "maze": maze("--clients 100"),
    "maze-1000": maze("--clients 1000"),
    "maze-dense": maze("--clients 100 --users 100 --lf --hold-source", peers=()),
    "start": wide("start 1000000", "ready_ms rss_mib anonymous_mib cpu_ms_per_s"),
    "sensors": wide("sensors", "written_mib_per_day"),
    "logins": wide("logins 100", LOGINS),
    "logins-10x": wide("logins 1000", LOGINS),
    "http": wide("http 64", HTTP),
    "http-1m": wide("http 1048576", HTTP),
    "commands": wide("commands 100000", COMMANDS),
    "commands-10x": wide("commands 1000000", COMMANDS),
    **{
        f"beside-{work}{suffix}": wide(f"heavy {work} {count * times}")
        for work, count in HEAVY_WORK.items()
        for suffix, times in [("", 1), ("-10x", 10)]
    },
}
# Those that the chart shows.
HEADLINES = {
    "pairs": "MQTT, QoS 0",
    "fanout": "MQTT, one to 500",
    "fanin": "MQTT, 500 to one",
    "wildcard": "MQTT, wildcards",
    "qos1": "MQTT, QoS 1",
    "qos2": "MQTT, QoS 2",
    "tls": "MQTT over TLS",
    "4k": "MQTT, 4 KiB",
    "stored": "MQTT, on disk against in memory",
    "jobs": "Jobs, in batches",
    "jobs-single": "Jobs, one at a time",
    "chat": "Chat to 2,000 streams",
    "ntfy": "ntfy publishes",
    "maze": "Follower events",
}
