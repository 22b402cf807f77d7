"""Starts the built daemon for tests that use real clients."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug" / "messagingd"
PATIENCE = 60


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def make_certificate(stem, key="rsa:2048"):
    """A self-signed certificate for this machine, and its key."""
    files = stem.with_suffix(".pem"), stem.with_suffix(".key")
    extensions = ["subjectAltName=DNS:localhost,IP:127.0.0.1", "basicConstraints=CA:FALSE"]
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", *key.split(), "-subj", f"/CN={stem.name}"]
    command += ["-out", files[0], "-keyout", files[1], *(part for it in extensions for part in ["-addext", it])]
    subprocess.run(command, check=True, capture_output=True)
    return files


@contextlib.contextmanager
def serving(command, port, **options):
    """Runs another project's server."""
    with subprocess.Popen(command, **options) as process:
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None
            yield
        finally:
            process.terminate()


def mosquitto_server(conf, port):
    return serving(["/usr/sbin/mosquitto", "-c", conf], port, cwd=conf.parent)


def mqtt(program, port, *arguments):
    """Runs mosquitto_pub or mosquitto_sub to its end."""
    command = [f"mosquitto_{program}", "-h", "127.0.0.1", "-p", str(port), "-V", "5", "-q", "1", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


class Daemon:
    def __init__(self, folder, extra):
        self.folder = folder
        self.config = folder / "messaging.toml"
        self.configure(extra)
        self.run()

    def configure(self, extra):
        listeners = [f"{name}.listen = '127.0.0.1:0'" for name in ["http", "mqtt"] if f"{name}.listen" not in extra]
        self.config.write_text("\n".join(["data_dir = 'data'", *listeners, extra]))

    def logs(self, *parts):
        """Waits for a line of the log that has all these parts."""
        log = self.folder / "log"
        eventually(lambda: any(all(part in line for part in parts) for line in log.read_text().splitlines()))

    def run(self):
        with (self.folder / "output").open("w") as output, (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([BINARY, "--config", self.config], stdout=output, stderr=log)

    def wait_until_ready(self):
        listeners = self.folder / "data" / "listeners"
        eventually(lambda: listeners.exists() or self.process.poll() is not None)
        lines = (line.split() for line in listeners.read_text().splitlines())
        self.ports = {name: int(address.rsplit(":", 1)[1]) for name, address in lines}
        self.token = (self.folder / "data" / "admin.token").read_text().strip()

    def crash(self):
        """SIGKILL, and a new start."""
        self.process.kill()
        self.process.wait()
        (self.folder / "data" / "listeners").unlink()
        self.run()
        self.wait_until_ready()

    def cli(self, *arguments, stdin=""):
        return subprocess.check_output([BINARY, "--config", self.config, *arguments], input=stdin, text=True)

    def curl(self, path, *arguments):
        url = f"http://127.0.0.1:{self.ports['http']}/api/v1/{path}"
        return ["curl", "-sSN", "--fail-with-body", "--noproxy", "*", "--oauth2-bearer", self.token, *arguments, url]

    def call(self, method, path, body=None, token=None):
        """A request to the API, by default as the admin."""
        url, headers = f"{self.url}/api/v1/{path}", {"Authorization": f"Bearer {token or self.token}"}
        request = urllib.request.Request(
            url, None if body is None else json.dumps(body).encode(), headers, method=method
        )
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return json.load(response) if "json" in response.headers.get_content_type() else None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports['http']}"

    def credentials(self, user="admin"):
        """A new access key and its secret."""
        values = dict(line.split("=") for line in self.cli("queue", "credentials", user).splitlines())
        return values["AWS_ACCESS_KEY_ID"], values["AWS_SECRET_ACCESS_KEY"]

    def sqs(self, key, secret):
        return boto3.client(
            "sqs",
            endpoint_url=f"http://127.0.0.1:{self.ports['queue.sqs']}",
            region_name="us-east-1",
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=Config(retries={"total_max_attempts": 1}),
        )


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Keeps boto3 and Celery from the user's AWS settings, from proxies and from the metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "CELERY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def start(tmp_path):
    """Starts a daemon with extra configuration, in a folder whose name a shell has to quote."""
    daemons = []

    def start_one(extra=""):
        folder = tmp_path / f"it's number {len(daemons)}"
        folder.mkdir()
        daemons.append(Daemon(folder, extra))
        daemons[-1].wait_until_ready()
        return daemons[-1]

    yield start_one
    for daemon in daemons:
        daemon.process.terminate()
        print((daemon.folder / "log").read_text()[-3000:])
        assert daemon.process.wait(PATIENCE) == 0


@pytest.fixture
def mock():
    """An HTTP server that records POSTs, and answers with the status that ends their path. A GET is an empty page."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200)

        def do_POST(self):
            server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(int(self.path[-3:]))

        def answer(self, status):
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def daemon(start):
    return start()
