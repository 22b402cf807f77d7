"""PostgreSQL and NATS with passwords and TLS, and a plain TCP load balancer."""

import contextlib
import itertools
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote

from conftest import eventually, free_port, is_listening, make_certificate

PASSWORD = "p@ss/wörd"


class Postgres:
    def __init__(self):
        self.folder, self.port, self.count = Path(tempfile.mkdtemp()), free_port(), 0
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name))
        self.certificate, _ = make_certificate(self.folder / "server")
        (self.folder / "password").write_text(PASSWORD)
        # It refuses to run as root.
        self.user = "postgres" if os.getuid() == 0 else None
        for path in [self.folder, *self.folder.iterdir()] if self.user else []:
            shutil.chown(path, self.user)
        self.run("initdb", "-D", "data", "-U", "messaging", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N")
        (self.folder / "data" / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256")
        settings = f"listen_addresses='127.0.0.1'\nport={self.port}\nunix_socket_directories=''\nssl=on\n"
        (self.folder / "data" / "postgresql.conf").write_text(
            f"{settings}ssl_cert_file='../server.pem'\nssl_key_file='../server.key'"
        )
        self.start()

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        environment = {**os.environ, "PGPASSWORD": PASSWORD, "HOME": str(self.folder)}
        subprocess.run(command, cwd=self.folder, user=self.user, env=environment, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "--wait", "-D", "data", "-l", "log")

    def crash(self):
        self.run("pg_ctl", "stop", "-D", "data", "--mode", "immediate")

    @contextlib.contextmanager
    def session(self, first):
        """A psql on the latest database. Yields a function that returns the one line that a query gives."""
        command = ["psql", "-qAt", "-h", "127.0.0.1", "-p", str(self.port), "-U", "messaging", f"test{self.count}"]
        environment = {**os.environ, "PGPASSWORD": PASSWORD}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as psql:

            def ask(query):
                print(query, file=psql.stdin, flush=True)
                return psql.stdout.readline().strip()

            ask(first)
            yield ask

    def new_database(self):
        self.count += 1
        self.run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "messaging", f"test{self.count}")
        place = f"localhost:{self.port}/test{self.count}"
        return f"postgres://messaging:{quote(PASSWORD, '')}@{place}?sslmode=verify-full&sslrootcert={self.certificate}"


class Nats:
    def __init__(self, folder):
        self.port, self.conf = free_port(), folder / "nats.conf"
        self.certificate, key = make_certificate(folder / "nats")
        self.conf.write_text(
            f'listen: "127.0.0.1:{self.port}"\nauthorization {{ user: messaging, password: "{PASSWORD}" }}\n'
            f'tls {{ cert_file: "{self.certificate}", key_file: "{key}" }}\nlog_file: "{folder}/nats.log"'
        )
        self.url = f"tls://messaging:{quote(PASSWORD, '')}@localhost:{self.port}"
        self.start()

    def start(self):
        self.process = subprocess.Popen(["/usr/sbin/nats-server", "--config", self.conf])
        eventually(lambda: is_listening(self.port))

    def crash(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def balancer(ports):
    """Sends each connection to the next of `ports()` that takes it, and yields its own port."""
    turns = itertools.count()

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            choices, turn = ports(), next(turns)
            for port in choices[turn % max(1, len(choices)) :] + choices:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as node:
                    for end in [node, self.request]:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=carry, args=(node, self.request), daemon=True).start()
                    return carry(self.request, node)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()
