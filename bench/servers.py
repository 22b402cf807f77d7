"""Starts messagingd and its peers on loopback, each fresh and in a folder of its own."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

BENCH = Path(__file__).resolve().parent
RELEASE = BENCH.parent / "target" / "release"
OURS = "messagingd"
QUEUES = [f"q{number}" for number in range(64)]


@dataclass
class Server:
    pid: int
    # The port and the generator's login options, by protocol.
    ports: dict[str, int]
    logins: dict[str, list[str]] = field(default_factory=dict)
    # More for mqttload.
    options: list[str] = field(default_factory=list)


@dataclass
class Setup:
    binaries: dict[str, str]
    pinned: bool
    scratch: Path
    # For the servers.
    environment: dict[str, str] = field(default_factory=dict)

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
def running(
    setup: Setup,
    command: list[str],
    folder: Path,
    ports: dict[str, int],
    environment: dict[str, str] | None = None,
    is_probed: bool = True,
) -> Iterator[Server]:
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            setup.on_core(0, command),
            stdout=output,
            stderr=output,
            cwd=folder,
            env={**os.environ, **setup.environment, **(environment or {})},
            start_new_session=True,
        )
    try:
        for port in ports.values() if is_probed else []:
            wait_for(port, process, log)
        time.sleep(0 if is_probed else 1)
        yield Server(process.pid, ports)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def messagingd(setup: Setup, folder: Path, protocol: str, extra: str, setting: str = "") -> Iterator[Server]:
    """Default settings, with a login and roles as in real use."""
    tables = {"http": "http", "mqtt": "mqtt", "line": "queue.line", "sqs": "queue.sqs", "ntfy": "notify.ntfy"}
    tables |= {"source": "relay.source", "clients": "relay.clients"} if protocol == "source" else {}
    ports = {name: free_port() for name in tables}
    lines = [f'{tables[name]}.listen = "127.0.0.1:{port}"' for name, port in ports.items()]
    if setting == "tls":
        lines[1] = (
            f'mqtt.listen = "tls://127.0.0.1:{ports["mqtt"]}"\ntls = {{ certificate = "tls.pem", key = "tls.key" }}'
        )
    lines += [f"queue.queues.{name} = {{}}" for name in QUEUES]
    lines += ['data_dir = "data"', 'roles.mail = { publish = ["$mailbox/+"], subscribe = ["$mailbox/+"] }']
    lines += ["chat.posts_per_second = 1000000", extra]
    config = folder / "messaging.toml"
    config.write_text("\n".join(lines).replace("@MQTT@", f"127.0.0.1:{ports['mqtt']}"))
    command = [setup.binaries[OURS], "--config", str(config)]

    def ask(*arguments: str) -> list[str]:
        return subprocess.check_output([*command, *arguments], text=True).split()

    with running(setup, command, folder, ports) as server:
        while not (folder / "data" / "listeners").exists():
            time.sleep(0.01)
        if "bench" not in ask("user", "list"):
            ask("user", "add", "bench", *(f"--role={role}" for role in ["device", "worker", "mail", "member", "ntfy"]))
        for name in QUEUES if protocol == "line" else []:
            ask("user", "add", name, "--role", "member")
        server.logins = dict.fromkeys(ports, ["--user", "bench", "--password", *ask("token", "create", "bench")])
        key, secret = (line.split("=")[1] for line in ask("queue", "credentials", "bench"))
        server.logins["sqs"] = ["--user", key, "--password", secret]
        server.logins["admin"] = ["--password", *ask("token", "create", "admin")]
        server.ports["admin"] = ports["http"]
        server.ports["mqtt"] = ports["http" if setting == "websocket" else "mqtt"]
        yield server


@contextlib.contextmanager
def postgres(setup: Setup) -> Iterator[str]:
    """With Debian's default settings. Yields its URL."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name))
    # It refuses to run as root, and its own user may not get into the scratch folder.
    as_owner = ["runuser", "--user", "postgres", "--"] if os.getuid() == 0 else []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        port, control = free_port(), [*as_owner, str(programs / "pg_ctl"), "--silent", "--pgdata", "data"]
        if as_owner:
            shutil.chown(path, "postgres")
        subprocess.check_call([*control, "init", "-o", "-U bench -A trust -E UTF8 --no-locale -N"], cwd=path)
        options = f"-c listen_addresses=127.0.0.1 -c port={port} -c unix_socket_directories="
        subprocess.check_call(setup.on_core(0, [*control, "start", "--log", "log", "-o", options]), cwd=path)
        try:
            yield f"postgres://bench@127.0.0.1:{port}/postgres"
        finally:
            subprocess.check_call([*control, "stop", "--mode", "immediate"], cwd=path)


def nats(setup: Setup, folder: Path, port: int) -> contextlib.AbstractContextManager[Server]:
    binary = setup.binaries.get("nats-server", "/usr/sbin/nats-server")
    return running(setup, [binary, "--addr", "127.0.0.1", "--port", str(port)], folder, {"nats": port})


@contextlib.contextmanager
def cluster(setup: Setup, folder: Path, protocol: str, extra: str) -> Iterator[Server]:
    """Two nodes. Publishers connect to the first, and subscribers to the second."""
    with postgres(setup) as url, nats(setup, folder, free_port()) as bus, contextlib.ExitStack() as stack:
        nodes: list[Server] = []
        for name in "ab":
            (folder / name).mkdir()
            table = (
                f'cluster = {{ node = "{name}", postgres = "{url}", nats = "nats://127.0.0.1:{bus.ports["nats"]}" }}'
            )
            nodes.append(stack.enter_context(messagingd(setup, folder / name, protocol, f"{table}\n{extra}")))
        nodes[0].options = ["--subscriber-port", str(nodes[1].ports["mqtt"])]
        yield nodes[0]


@contextlib.contextmanager
def bridged(setup: Setup, folder: Path, protocol: str, extra: str) -> Iterator[Server]:
    """Publishers connect to one daemon, whose bridge leads to the subscribers' daemon. Both are open to anybody."""
    everybody = f'{extra}\nroles.anonymous = {{ listeners = ["@MQTT@"], publish = ["#"], subscribe = ["#"] }}\n'
    (folder / "far").mkdir()
    with messagingd(setup, folder / "far", protocol, everybody) as far:
        port, topics = far.ports["mqtt"], '[{ filter = "#", direction = "out" }]'
        bridge = f'mqtt.bridges.far = {{ url = "mqtt://127.0.0.1:{port}", topics = {topics} }}'
        with messagingd(setup, folder, protocol, everybody + bridge) as near:
            yield Server(near.pid, near.ports, options=["--subscriber-port", str(port)])


def prepare(setup: Setup, folder: Path, setting: str) -> tuple[Setup, list[str]]:
    """Makes the files that a setting needs. Returns the setup for it, and mqttload's options."""
    if setting == "slow-disk":
        library = folder / "libslow.so"
        build = ["rustc", "--edition=2024", "--crate-type=cdylib", "-Dwarnings", "-o", str(library), "slow_disk.rs"]
        subprocess.check_call(build, cwd=BENCH)
        return replace(setup, environment={"LD_PRELOAD": str(library)}), []
    if setting == "tls":
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.pem -subj /CN=localhost"
        extensions = " -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE"
        subprocess.run((request + extensions).split(), cwd=folder, capture_output=True, check=True)
        return setup, ["--tls", str(folder / "tls.pem")]
    return setup, ["--websocket"] if setting == "websocket" else []


def peer_config(name: str, folder: Path, port: int, low_latency: bool, setting: str = "", cores: int = 1) -> str:
    text = (BENCH / "peers" / f"{name}.conf").read_text().replace("@DIR@", str(folder)).replace("@PORT@", str(port))
    flashmq_listeners = {
        "websocket": "websockets",
        "tls": f"mqtt\nfullchain {folder}/tls.pem\nprivkey {folder}/tls.key",
    }
    text = text.replace("protocol mqtt", f"protocol {flashmq_listeners.get(setting, 'mqtt')}")
    text = text.replace("thread_count 1", f"thread_count {cores}")
    config = folder / f"{name}.conf"
    config.write_text(text.replace("set_tcp_nodelay false", "set_tcp_nodelay true") if low_latency else text)
    return str(config)


@contextlib.contextmanager
def rabbitmq(setup: Setup, folder: Path, port: int) -> Iterator[Server]:
    """With an Erlang port mapper of its own, which would otherwise listen everywhere and outlive it."""
    binary, mapper_port = setup.binaries["rabbitmq-server"], free_port()
    environment = {
        "PATH": f"{Path(binary).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(folder),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(mapper_port),
        "RABBITMQ_NODENAME": "bench@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONFIG_FILE": peer_config("rabbitmq", folder, port, False),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(folder),
        "RABBITMQ_LOG_BASE": str(folder),
    }
    with (
        running(setup, ["epmd"], folder, {"epmd": mapper_port}, environment),
        running(setup, [binary], folder, {"amqp": port}, environment) as server,
    ):
        yield server


@contextlib.contextmanager
def start(setup: Setup, name: str, protocol: str, low_latency: bool, config: str, setting: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir=setup.scratch) as path:
        folder, port, binary = Path(path), free_port(), setup.binaries[name]
        setup, options = prepare(setup, folder, setting)
        started: contextlib.AbstractContextManager[Server]
        if name == OURS and setting in ("cluster", "bridge"):
            started = (cluster if setting == "cluster" else bridged)(setup, folder, protocol, config)
        elif name == OURS:
            started = messagingd(setup, folder, protocol, config, setting)
        elif name == "nats-server":
            started = nats(setup, folder, port)
        elif name == "eventserver":
            ports = {"source": port, "clients": free_port()}
            (folder / "config").mkdir()
            settings = {"eventListenerPort": ports["source"], "clientListenerPort": ports["clients"]}
            (folder / "config" / "config.json").write_text(json.dumps(settings))
            # A probe of its ports would count as a source.
            started = running(setup, [binary], folder, ports, is_probed=False)
        elif name == "rabbitmq-server":
            started = rabbitmq(setup, folder, port)
        else:
            if name == "beanstalkd":
                arguments = ["-l", "127.0.0.1", "-p", str(port), "-b", path, "-f0", "-z", str(1 << 21)]
            elif name == "ntfy":
                arguments = ["serve", "-c", peer_config(name, folder, port, False)]
            elif name == "valkey-server":
                arguments = [peer_config("valkey", folder, port, False)]
            else:
                cores = 1 if setup.pinned else os.cpu_count() or 1
                arguments = ["-c", peer_config(name, folder, port, low_latency, setting, cores)]
            started = running(setup, [binary, *arguments], folder, {protocol: port})
        with started as server:
            server.options += options
            yield server
