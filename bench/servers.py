"""Starts messagingd and its peers on loopback, each fresh and in a folder of its own."""

import contextlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

BENCH = Path(__file__).resolve().parent
RELEASE = BENCH.parent / "target" / "release"
OURS = "messagingd"


@dataclass
class Server:
    pid: int
    folder: Path
    ports: dict[str, int]
    login: list[str] = field(default_factory=list)


@dataclass
class Setup:
    binaries: dict[str, str]
    pinned: bool
    scratch: Path

    def on_core(self, core: int, command: list[str]) -> list[str]:
        return ["taskset", "-c", str(core), *command] if self.pinned else command


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise RuntimeError(f"the server did not start:\n{log.read_text()}")


@contextlib.contextmanager
def running(setup: Setup, command: list[str], folder: Path, ports: dict[str, int]) -> Iterator[Server]:
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(setup.on_core(0, command), stdout=output, stderr=output, cwd=folder)
    try:
        for port in ports.values():
            wait_for(port, process, log)
        yield Server(process.pid, folder, ports)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def messagingd(setup: Setup, folder: Path) -> Iterator[Server]:
    """Default settings, with a login and a role as in real use."""
    ports = {"http": free_port(), "mqtt": free_port()}
    config = folder / "messaging.toml"
    listeners = "".join(f'{name}.listen = "127.0.0.1:{port}"\n' for name, port in ports.items())
    config.write_text(f'data_dir = "data"\n{listeners}')
    command = [setup.binaries[OURS], "--config", str(config)]
    with running(setup, command, folder, ports) as server:
        while not (folder / "data" / "listeners").exists():
            time.sleep(0.01)
        subprocess.check_output([*command, "user", "add", "bench", "--role", "device"])
        token = subprocess.check_output([*command, "token", "create", "bench"], text=True).strip()
        server.login = ["--user", "bench", "--password", token]
        yield server


@contextlib.contextmanager
def broker(setup: Setup, name: str, low_latency: bool) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir=setup.scratch) as path:
        folder, port = Path(path), free_port()
        if name == OURS:
            started = messagingd(setup, folder)
        else:
            text = (BENCH / "peers" / f"{name}.conf").read_text().replace("@DIR@", path).replace("@PORT@", str(port))
            if low_latency:
                text = text.replace("set_tcp_nodelay false", "set_tcp_nodelay true")
            config = folder / "peer.conf"
            config.write_text(text)
            started = running(setup, [setup.binaries[name], "-c", str(config)], folder, {"mqtt": port})
        with started as server:
            yield server
