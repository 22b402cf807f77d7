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
from dataclasses import dataclass
from pathlib import Path

from servers import BENCH, OURS, RELEASE, Setup, broker

PEERS = ["flashmq", "mosquitto"]


@dataclass
class Scenario:
    arguments: str
    measure: str = "delivered_per_s"
    # What the peers run instead, where they would not fit in memory.
    peer_arguments: str | None = None

    @property
    def low_latency(self) -> bool:
        return self.arguments in ("paced", "pingpong")


SCENARIOS = {
    "pairs": Scenario("pairs"),
    "fanout": Scenario("fanout", "delivered_per_cpu_s"),
    "fanin": Scenario("fanin"),
    "wildcard": Scenario("wildcard"),
    "qos1": Scenario("pairs --qos 1"),
    "qos2": Scenario("pairs --qos 2"),
    "4k": Scenario("pairs --size 4096 --window 64"),
    "stored": Scenario("pairs --qos 1 --persistent"),
    "paced": Scenario("paced", "cpu_us_each"),
    "pingpong": Scenario("pingpong", "p50_us"),
    "idle": Scenario("idle", "bytes_per_connection"),
    "sessions": Scenario("offline --sessions 1000000 --backlog 0 --no-resume", "bytes_per_session", "offline"),
    "backlog": Scenario("offline", "rss_with_backlog_mib"),
    "backlog-10x": Scenario("offline --backlog 200", "rss_with_backlog_mib"),
}


def measure(setup: Setup, name: str, scenario: Scenario, v5: bool) -> float | None:
    """One run against a fresh server. None, with the reason on standard error, if a message went wrong."""
    arguments = scenario.arguments if name == OURS else scenario.peer_arguments or scenario.arguments
    with broker(setup, name, scenario.low_latency) as server:
        target = ["--port", str(server.ports["mqtt"]), "--pid", str(server.pid), "--timeout", "900", *server.login]
        command = [str(RELEASE / "mqttload"), *target, *(["--v5"] if v5 else []), *arguments.split()]
        output = subprocess.run(setup.on_core(1, command), stdout=subprocess.PIPE, text=True, check=False).stdout
    report = json.loads(output)
    if not report["ok"]:
        print(f"{name} failed `{arguments}`: {output.strip()}", file=sys.stderr)
        return None
    return float(report[scenario.measure])


def fsync_milliseconds(folder: Path) -> float:
    times = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(200):
            file.write(bytes(4096))
            start = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def number(value: float | None) -> str:
    return "failed" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def row(label: str, unit: str, results: dict[str, float | None]) -> str:
    ours = results[OURS]
    ratios = [f"{ours / peer:.2f}" if ours and peer else "-" for name, peer in results.items() if name != OURS]
    return "| " + " | ".join([f"`{label}`", unit, *map(number, results.values()), *ratios]) + " |"


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of: {', '.join(SCENARIOS)}")
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--v5", action="store_true", help="speak MQTT 5")
    parser.add_argument("--unpinned", action="store_true", help="let server and generator use every core")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--scratch", type=Path, default=RELEASE.parent, help="a folder on the disk to measure")
    for peer in PEERS:
        parser.add_argument(f"--{peer}", default=shutil.which(peer), metavar="BINARY", help="default: from PATH")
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
    for peer in [] if chosen.alone else PEERS:
        if path := getattr(chosen, peer):
            binaries[peer] = os.path.abspath(path)
        else:
            print(f"{peer} is not on PATH and is left out; give it with --{peer}", file=sys.stderr)
    setup = Setup(binaries, not chosen.unpinned, chosen.scratch.resolve())

    print(f"The disk's fsync takes {fsync_milliseconds(setup.scratch):.2f} ms.\n")
    columns = ["Scenario", "Measure", *binaries, *(f"ours / {peer}" for peer in binaries if peer != OURS)]
    print("| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    ours_failed = False
    for key in chosen.scenarios or SCENARIOS:
        scenario, results = SCENARIOS[key], {}
        for name in binaries:
            runs = [measure(setup, name, scenario, chosen.v5) for _ in range(chosen.runs)]
            passed = [run for run in runs if run is not None]
            results[name] = statistics.median(passed) if passed == runs else None
        ours_failed |= results[OURS] is None
        print(row(scenario.arguments, scenario.measure, results), flush=True)
    return int(ours_failed)


if __name__ == "__main__":
    sys.exit(main())
