#!/usr/bin/env python3
"""Times the console in Chromium with 50,000 topics, 5,000 messages a second and a room of 100,000 messages."""

import contextlib
import itertools
import shutil
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from playwright.sync_api import Page, sync_playwright
from servers import BENCH, OURS, RELEASE, Server, Setup, start

TOPICS = [f"site{number % 50}/device{number // 50}/value" for number in range(50_000)]
WATCH_FRAMES = """() => {
    window.gaps = [];
    const frame = (last) => requestAnimationFrame((now) => (gaps.push(now - last), frame(now)));
    requestAnimationFrame(frame);
}"""


def packet(first_byte: int, *fields: bytes) -> bytes:
    body = b"".join(fields)
    assert len(body) < 128
    return bytes([first_byte, len(body)]) + body


def string(text: str) -> bytes:
    return len(text).to_bytes(2) + text.encode()


def publish(server: Server, batches: Iterable[list[tuple[str, str]]], retain: bool = False) -> None:
    """Returns once the daemon has them all."""
    with socket.create_connection(("127.0.0.1", server.ports["mqtt"])) as connection:
        login = [string(""), string("admin"), string(server.logins["admin"][-1])]
        connection.sendall(packet(0x10, string("MQTT"), b"\x04\xc2\0\0", *login))
        for batch in batches:
            connection.sendall(b"".join(packet(0x30 | retain, string(topic), text.encode()) for topic, text in batch))
        connection.sendall(packet(0x32, string("done"), b"\0\1"))
        connection.makefile("rb").read(8)


@contextlib.contextmanager
def traffic(server: Server, topics: list[str]) -> Iterator[None]:
    """5,000 messages a second."""
    is_over, began, cycle = threading.Event(), time.monotonic(), itertools.cycle(topics)

    def batches() -> Iterator[list[tuple[str, str]]]:
        for tick in itertools.count():
            if is_over.wait(began + tick / 100 - time.monotonic()):
                return
            yield [(next(cycle), f"value {tick}") for _ in range(50)]

    thread = threading.Thread(target=publish, args=[server, batches()])
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def timed(label: str, action: Callable[[], object], rounds: int = 1) -> None:
    times = []
    for _ in range(rounds):
        before = time.monotonic()
        action()
        times.append(time.monotonic() - before)
    print(f"| {label} | {statistics.median(times) * 1000:,.0f} |", flush=True)


def frames(page: Page, label: str) -> None:
    page.evaluate("gaps.length = 0")
    page.wait_for_timeout(10_000)
    print(f"| {label}: the longest time between frames in 10 s | {page.evaluate('Math.max(...gaps)'):,.0f} |")


def wait_until(page: Page, selector: str, text: str) -> None:
    """Playwright's own waiting looks too rarely."""
    while not page.evaluate("([s, t]) => document.querySelector(s)?.textContent.includes(t)", [selector, text]):
        time.sleep(0.002)


def measure(server: Server, page: Page) -> None:
    def go(place: str, selector: str, text: str) -> None:
        page.evaluate("place => location.hash = place", place)
        wait_until(page, selector, text)

    def search(text: str) -> None:
        page.get_by_label("Search").fill(text)
        wait_until(page, "[role=treeitem]", text)

    def scroll_up() -> None:
        first = "document.querySelector('.message').dataset.id"
        before = page.evaluate(f"document.querySelector('.messages').scrollTop = 0, {first}")
        while page.evaluate(first) == before:
            time.sleep(0.002)

    page.evaluate(WATCH_FRAMES)
    timed("Loading 50,000 retained topics", lambda: go("/topics", ".heading", "50,000 topics"))
    with traffic(server, TOPICS):
        page.get_by_role("treeitem").first.click()
        frames(page, "The tree at 5,000 messages a second")
        devices = iter(range(100, 200))
        timed("Searching it meanwhile", lambda: search(f"device{next(devices)}/"), 9)
    timed("Opening a room of 100,000 messages", lambda: go("/chat/big", ".messages", "message 99999"))
    timed("An older page on scrolling up", scroll_up, 21)
    page.get_by_role("button", name="Jump").click()
    with traffic(server, ["$chat/big"]):
        frames(page, "The room at 5,000 posts a second")


def main() -> None:
    subprocess.run(["cargo", "build", "--quiet", "--release", "--workspace"], cwd=BENCH.parent, check=True)
    setup = Setup({OURS: str(RELEASE / OURS)}, False, RELEASE.parent)
    with start(setup, OURS, "mqtt", False, "", "") as server, sync_playwright() as playwright:
        url = f"http://127.0.0.1:{server.ports['http']}"
        command = [str(RELEASE / OURS), "--url", url, "--token", server.logins["admin"][-1]]
        subprocess.run([*command, "chat", "create", "big"], check=True, stdout=subprocess.DEVNULL)
        publish(server, [[(topic, "0") for topic in TOPICS]], retain=True)
        publish(server, [[("$chat/big", f"message {number}") for number in range(100_000)]])
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(locale="en")
        page.goto(subprocess.check_output([*command, "console"], text=True))
        wait_until(page, "h1", "Overview")
        print("| Work | Milliseconds |\n| --- | --- |")
        measure(server, page)


if __name__ == "__main__":
    main()
