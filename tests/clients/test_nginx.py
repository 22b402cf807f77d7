"""Streams behind a real nginx that has only `proxy_pass` set."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request

from conftest import PATIENCE, eventually

# nginx gives up on an upstream that is silent for 60 s.
IDLE_SECONDS = 70


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextlib.contextmanager
def nginx(folder, upstream):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    server = f"listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{upstream}; }}"
    http = f"http {{ access_log off; {paths} server {{ {server} }} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; events {{}} {http}")
    with subprocess.Popen(["/usr/sbin/nginx", "-p", folder, "-e", "stderr", "-c", "nginx.conf"]) as process:
        try:
            eventually(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}/api/v1"
        finally:
            process.terminate()


def next_data(stream):
    return next(json.loads(line.removeprefix(b"data: ")) for line in stream if line.startswith(b"data: "))


def test_a_short_message_is_not_held_back_and_an_idle_stream_stays_open(daemon, tmp_path):
    daemon.cli("chat", "create", "r")
    with nginx(tmp_path, daemon.ports["http"]) as base, contextlib.ExitStack() as stack:
        room, bus = (
            stack.enter_context(urllib.request.urlopen(f"{base}/{path}access_token={daemon.token}", timeout=PATIENCE))
            for path in ["chat/rooms/r/stream?", "subscribe?filter=a&"]
        )
        for text, pause in [("at once", 0), ("later", IDLE_SECONDS)]:
            time.sleep(pause)
            daemon.cli("chat", "post", "r", text)
            daemon.cli("pub", "a", text)
            # A buffer would keep it until some kilobytes had followed.
            assert (next_data(room)["text"], next_data(bus)["payload"]) == (text, text)
