#!/usr/bin/env python3
"""Times messagingd beside its peers and prints a table with ratios. See README.md."""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servers import BENCH, OURS, RELEASE, Setup, start

# By load generator: each peer's binary, and the protocol that it speaks.
PEERS = {
    "mqttload": {"flashmq": "mqtt", "mosquitto": "mqtt", "nats-server": "nats"},
    "jobload": {"valkey-server": "valkey", "rabbitmq-server": "amqp", "beanstalkd": "beanstalk"},
    "chatload": {"ntfy": "ntfy"},
    "notifyload": {"ntfy": "ntfy"},
    "mazeload": {"eventserver": "source"},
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
    nodes: int = 1


def jobs(protocol: str, arguments: str = "", peers: Sequence[str] = ALL_PEERS) -> Scenario:
    return Scenario(arguments, "jobs_per_s", None, "jobload", protocol, peers)


def chat(arguments: str, measures: str = "delivered_per_s") -> Scenario:
    return Scenario(arguments, measures, None, "chatload", "http", ALL_PEERS if arguments.startswith("fanout") else ())


def wide(arguments: str, measures: str) -> Scenario:
    rule = 'notify.rules.wide = { on = "wide", to = ["role:member"], active = ["inbox"] }'
    return Scenario(arguments, f"{measures} slowest_other_write_ms", None, "notifyload", "admin", (), rule)


def maze(arguments: str, peers: Sequence[str] = ALL_PEERS) -> Scenario:
    return Scenario(arguments, "events_per_s server_peak_rss_kib", None, "mazeload", "source", peers)


RULES = "\n".join(
    f'notify.rules.r{number} = {{ on = "{shape.format(number)}", to = ["user:admin"], active = ["inbox"] }}'
    for number, shape in enumerate(["home/{}/state", "site{}/+/alarm", "+/other{}/#", "bench/other/{}"] * 250)
)
ROOM_MEASURES = "posts_per_s post_us poll_10_us history_50_us search_rare_us search_common_us"
SCENARIOS = {
    "pairs": Scenario("pairs"),
    "fanout": Scenario("fanout", "delivered_per_cpu_s"),
    "fanin": Scenario("fanin"),
    "fanin-cpu": Scenario("fanin", "delivered_per_cpu_s"),
    "wildcard": Scenario("wildcard"),
    "pairs-rules": Scenario("pairs", peers=(), config=RULES),
    "fanin-rules": Scenario("fanin", "delivered_per_cpu_s", peers=(), config=RULES),
    "wildcard-rules": Scenario("wildcard", peers=(), config=RULES),
    "qos1": Scenario("pairs --qos 1"),
    "qos2": Scenario("pairs --qos 2"),
    "4k": Scenario("pairs --size 4096 --window 64"),
    "stored": Scenario("pairs --qos 1 --persistent"),
    "paced": Scenario("paced", "cpu_us_each"),
    "pingpong": Scenario("pingpong", "p50_us"),
    "idle": Scenario("idle", "bytes_per_connection"),
    "sessions": Scenario("offline --sessions 1000000 --backlog 0 --no-resume", "bytes_per_session", "offline"),
    "backlog": Scenario("offline", "rss_with_backlog_mib"),
    "backlog-10x": Scenario("offline --backlog 200", "rss_with_backlog_mib", peers=()),
    "cluster": Scenario("pairs", peers=["nats-server"], nodes=2),
    "cluster-4k": Scenario("pairs --size 4096 --window 64", peers=["nats-server"], nodes=2),
    "cluster-pingpong": Scenario("pingpong", "p50_us", peers=["nats-server"], nodes=2),
    "cluster-stored": Scenario("pairs --qos 1 --persistent", peers=["mosquitto"], nodes=2),
    "cluster-stored-one": Scenario("pingpong --qos 1 --persistent", "p50_us", peers=["mosquitto"], nodes=2),
    "cluster-jobs": Scenario("", "jobs_per_s", None, "jobload", "http", (), nodes=2),
    "jobs": jobs("http"),
    "jobs-backlog": jobs("http", "--backlog 5000000", peers=["valkey-server", "rabbitmq-server"]),
    "jobs-mqtt": jobs("mqtt", peers=()),
    "jobs-line": jobs("line", peers=()),
    "jobs-sqs": jobs("sqs", "--batch 10"),
    "jobs-single": jobs("http", "--batch 1 --connections 64"),
    "jobs-64k": jobs("http", "--size 65536 --batch 10"),
    "chat": chat("fanout"),
    "chat-paced": chat("fanout --paced"),
    "chat-busy": chat("fanout --posters 16 --messages 400"),
    "chat-small": chat("room --messages 1000", ROOM_MEASURES),
    "chat-large": chat("room --messages 1000000", ROOM_MEASURES),
    "ntfy": Scenario("publish", "published_per_s polled_per_s", None, "notifyload", "ntfy"),
    "inboxes": wide("inboxes", "fan_out_ms plain_insert_ms added_mib"),
    "followers": wide("followers", "stored_ms streamed_ms"),
    "maze": maze("--clients 100"),
    "maze-1000": maze("--clients 1000"),
    "maze-dense": maze("--clients 100 --users 100 --lf --hold-source", peers=()),
}


def measure(setup: Setup, name: str, scenario: Scenario, v5: bool) -> dict[str, float] | None:
    """One run against a fresh server. None, with the reason on standard error, if a message went wrong."""
    arguments = scenario.arguments if name == OURS else scenario.peer_arguments or scenario.arguments
    protocol = PEERS[scenario.generator].get(name, scenario.protocol)
    with start(setup, name, protocol, arguments in ("paced", "pingpong"), scenario.config, scenario.nodes) as server:
        target = ["--port", str(server.ports[protocol]), *server.logins.get(protocol, [])]
        if scenario.generator == "mqttload":
            target += ["--pid", str(server.pid), "--timeout", "900", *(["--v5"] if v5 else [])]
            target += ["--nats"] if protocol == "nats" else []
            target += ["--subscriber-port", str(server.subscriber_port)] if server.subscriber_port else []
        elif scenario.generator == "mazeload":
            target = ["--pid", str(server.pid)]
            target += ["--source-port", str(server.ports["source"]), "--client-port", str(server.ports["clients"])]
        else:
            target += [protocol, *(["--pid", str(server.pid)] if scenario.generator == "notifyload" else [])]
        command = [str(RELEASE / scenario.generator), *target, *arguments.split()]
        output = subprocess.run(setup.on_core(1, command), stdout=subprocess.PIPE, text=True, check=False).stdout
    report = json.loads(output)
    if not report["ok"]:
        print(f"{name} failed `{scenario.arguments}`: {output.strip()}", file=sys.stderr)
        return None
    return {key: float(report[key]) for key in scenario.measures.split()}


def fsync_milliseconds(folder: Path) -> float:
    times = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(200):
            file.write(bytes(4096))
            before = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - before)
    return statistics.median(times) * 1000


def number(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(setup: Setup, scenarios: dict[str, Scenario], runs: int, v5: bool) -> bool:
    """For scenarios of one generator. Returns whether all of our runs passed."""
    peers = [name for name in PEERS[next(iter(scenarios.values())).generator] if name in setup.binaries]
    print()
    print_row(["Scenario", "Measure", OURS, *(f"{peer} (ours / theirs)" for peer in peers)])
    print_row(["---"] * (3 + len(peers)))

    def medians(name: str, scenario: Scenario) -> dict[str, float]:
        """Empty if a run failed."""
        results = [measure(setup, name, scenario, v5) for _ in range(runs)]
        passed = [result for result in results if result is not None]
        keys = scenario.measures.split() if passed == results else []
        return {key: statistics.median(result[key] for result in passed) for key in keys}

    def cell(ours: float | None, theirs: float | None) -> str:
        return number(theirs) + (f" ({ours / theirs:.2f})" if ours and theirs else "")

    all_passed = True
    for label, scenario in scenarios.items():
        ours = medians(OURS, scenario)
        others = {peer: medians(peer, scenario) for peer in peers if peer in scenario.peers}
        for key in scenario.measures.split():
            cells = [cell(ours.get(key), others[peer].get(key)) if peer in others else "" for peer in peers]
            print_row([f"`{label}`", key, number(ours.get(key)), *cells])
        all_passed &= bool(ours)
    return all_passed


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of: {', '.join(SCENARIOS)}")
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--v5", action="store_true", help="speak MQTT 5")
    parser.add_argument("--unpinned", action="store_true", help="let server and generator use every core")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--scratch", type=Path, default=RELEASE.parent, help="a folder on the disk to measure")
    for peer in ALL_PEERS:
        parser.add_argument(
            f"--{peer}", dest=peer, default=shutil.which(peer), metavar="BINARY", help="default: from PATH"
        )
    chosen = parser.parse_args()
    for name in set(chosen.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {name}")
    return chosen


def main() -> int:
    chosen = options()
    subprocess.run(["cargo", "build", "--quiet", "--release", "--workspace"], cwd=BENCH.parent, check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    binaries = {OURS: str(RELEASE / OURS)}
    for peer in [] if chosen.alone else ALL_PEERS:
        if path := getattr(chosen, peer):
            binaries[peer] = os.path.abspath(path)
        else:
            print(f"{peer} is not on PATH and is left out; give it with --{peer}", file=sys.stderr)
    setup = Setup(binaries, not chosen.unpinned, chosen.scratch.resolve())

    print(f"The disk's fsync takes {fsync_milliseconds(setup.scratch):.2f} ms.")
    wanted = {key: SCENARIOS[key] for key in chosen.scenarios or SCENARIOS}
    tables = [{key: it for key, it in wanted.items() if it.generator == generator} for generator in PEERS]
    passed = [print_table(setup, scenarios, chosen.runs, chosen.v5) for scenarios in tables if scenarios]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
