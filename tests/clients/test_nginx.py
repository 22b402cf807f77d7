"""Streams behind a real nginx that has only `proxy_pass` set."""

import contextlib
import json
import time
import urllib.request

from conftest import PATIENCE, free_port, serving

# nginx gives up on an upstream that is silent for 60 s.
IDLE_SECONDS = 70


@contextlib.contextmanager
def nginx(folder, upstream):
    folder.mkdir()
    port = free_port()
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    server = f"listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{upstream}; }}"
    http = f"http {{ access_log off; {paths} server {{ {server} }} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; events {{}} {http}")
    with serving(["/usr/sbin/nginx", "-p", folder, "-e", "stderr", "-c", "nginx.conf"], port):
        yield f"http://127.0.0.1:{port}"


def next_data(stream):
    values = (json.loads(line.removeprefix(b"data: ")) for line in stream if line.startswith((b"data: ", b"{")))
    return next(value for value in values if value.get("event") not in ("open", "keepalive"))


def test_a_short_message_is_not_held_back_and_an_idle_stream_stays_open(start, tmp_path):
    daemon = start("notify.ntfy.listen = '127.0.0.1:0'")
    daemon.cli("chat", "create", "r")
    with contextlib.ExitStack() as stack:
        api, ntfy = (stack.enter_context(nginx(tmp_path / it, daemon.ports[it])) for it in ["http", "notify.ntfy"])
        room, bus, events, lines = (
            stack.enter_context(urllib.request.urlopen(f"{url}access_token={daemon.token}", timeout=PATIENCE))
            for url in [
                f"{api}/api/v1/chat/rooms/r/stream?",
                f"{api}/api/v1/subscribe?filter=a&",
                f"{ntfy}/t/sse?",
                f"{ntfy}/t/json?",
            ]
        )
        for text, pause in [("at once", 0), ("later", IDLE_SECONDS)]:
            time.sleep(pause)
            daemon.cli("chat", "post", "r", text)
            daemon.cli("pub", "a", text)
            daemon.cli("pub", "$ntfy/t", text)
            # A buffer would keep it until some kilobytes had followed.
            assert (next_data(room)["text"], next_data(bus)["payload"]) == (text, text)
            assert (next_data(events)["message"], next_data(lines)["message"]) == (text, text)
