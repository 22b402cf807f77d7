import json
import subprocess
import sys

from conftest import PATIENCE, eventually

TASKS = """
from celery import Celery

app = Celery("tasks")
app.conf.broker_url = "sqs://{key}:{secret}@127.0.0.1:{port}"


def record(line):
    with open("done", "a") as done:
        print(line, file=done)


@app.task
def add(a, b):
    record(a + b)


@app.task(bind=True, acks_late=True)
def flaky(self):
    record(f"attempt {{self.request.retries + 1}}")
    if not self.request.retries:
        raise self.retry(countdown=1)
"""


def test_a_worker_completes_jobs_and_a_retry(start, tmp_path):
    daemon = start("queue.sqs.listen = '127.0.0.1:0'")
    daemon.cli("user", "add", "celery", "--role", "worker")
    key, secret = daemon.credentials("celery")
    (tmp_path / "tasks.py").write_text(TASKS.format(key=key, secret=secret, port=daemon.ports["queue.sqs"]))
    done = tmp_path / "done"
    done.touch()

    def depth():
        return json.loads(subprocess.check_output(daemon.curl("queues/celery"), timeout=PATIENCE))["depth"]

    producer = "import tasks; tasks.flaky.delay(); [tasks.add.delay(number, 10) for number in range(3)]"
    subprocess.run([sys.executable, "-c", producer], cwd=tmp_path, check=True, timeout=PATIENCE)
    assert depth() == 4
    command = [sys.executable, "-m", "celery", "--app", "tasks", "worker", "--pool", "solo"]
    with subprocess.Popen(command, cwd=tmp_path) as worker:
        try:
            eventually(lambda: worker.poll() is not None or (done.read_text().count("\n") >= 5 and depth() == 0))
            assert worker.poll() is None
        finally:
            worker.kill()
    assert sorted(done.read_text().splitlines()) == ["10", "11", "12", "attempt 1", "attempt 2"]
