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
from pathlib import Path

import chart
from scenarios import ALL_PEERS, HEADLINES, PEERS, SCENARIOS, Scenario
from servers import BENCH, OURS, RELEASE, Setup, start


def generate(setup: Setup, name: str, scenario: Scenario) -> str:
    """Runs the generator against a fresh server, and returns what it prints."""
    generator = str(RELEASE / scenario.generator)
    arguments = scenario.arguments if name == OURS else scenario.peer_arguments or scenario.arguments
    if scenario.generator == "wideload":
        command = [generator, "--binary", setup.binaries[OURS], *["--pinned"] * setup.pinned, *arguments.split()]
        environment = {**os.environ, "TMPDIR": str(setup.scratch)}
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, env=environment).stdout
    protocol = PEERS[scenario.generator].get(name, scenario.protocol)
    low_latency = arguments.startswith(("paced", "pingpong"))
    with start(setup, name, protocol, low_latency, scenario.config, scenario.setting) as server:
        target = ["--port", str(server.ports[protocol]), *server.logins.get(protocol, [])]
        if scenario.generator == "mqttload":
            target += ["--pid", str(server.pid), "--timeout", "900", *server.options]
            target += ["--nats"] if protocol == "nats" else []
        elif scenario.generator == "mazeload":
            target = ["--pid", str(server.pid)]
            target += ["--source-port", str(server.ports["source"]), "--client-port", str(server.ports["clients"])]
        else:
            target += [protocol, *(["--pid", str(server.pid)] if scenario.generator == "notifyload" else [])]
        command = setup.on_core(1, [generator, *target, *arguments.split()])
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def measure(setup: Setup, name: str, scenario: Scenario) -> dict[str, float] | None:
    """One run. None, with the reason on standard error, if a message went wrong."""
    output = generate(setup, name, scenario) or '{"ok": false}'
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


def print_table(setup: Setup, scenarios: dict[str, Scenario], runs: int, ratios: list[chart.Row]) -> bool:
    """For scenarios of one generator. Adds to `ratios`, and returns whether all of our runs passed."""
    peers = [name for name in PEERS[next(iter(scenarios.values())).generator] if name in setup.binaries]
    print()
    print_row(["Scenario", "Measure", OURS, *(f"{peer} (ours / theirs)" for peer in peers)])
    print_row(["---"] * (3 + len(peers)))

    def medians(results: list[dict[str, float] | None]) -> dict[str, float]:
        """Empty if a run failed."""
        passed = [result for result in results if result is not None]
        keys = list(passed[0]) if passed == results else []
        return {key: statistics.median(result[key] for result in passed) for key in keys}

    def cell(ours: float | None, theirs: float | None) -> str:
        return number(theirs) + (f" ({ours / theirs:.2f})" if ours and theirs else "")

    all_passed = True
    for label, scenario in scenarios.items():
        # In turn, so that a slow spell of the machine falls on all alike.
        names = [OURS, *(peer for peer in peers if peer in scenario.peers)]
        rounds = [{name: measure(setup, name, scenario) for name in names} for _ in range(runs)]
        others = {name: medians([results[name] for results in rounds]) for name in names}
        ours, first = others.pop(OURS), scenario.measures.split()[0]
        rates = [(figures[first], peer) for peer, figures in others.items() if figures]
        if label in HEADLINES and ours and rates:
            ratios.append((HEADLINES[label], max(rates)[1].removesuffix("-server"), ours[first] / max(rates)[0]))
        for key in scenario.measures.split():
            cells = [cell(ours.get(key), others[peer].get(key)) if peer in others else "" for peer in peers]
            print_row([f"`{label}`", key, number(ours.get(key)), *cells])
        all_passed &= bool(ours)
    return all_passed


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of: {', '.join(SCENARIOS)}")
    parser.add_argument("--runs", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--unpinned", action="store_true", help="let server and generator use every core")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the headline ratios as SVG")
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
    ratios: list[chart.Row] = []
    passed = [print_table(setup, scenarios, chosen.runs, ratios) for scenarios in tables if scenarios]
    if chosen.chart:
        chosen.chart.write_text(chart.draw(ratios))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
