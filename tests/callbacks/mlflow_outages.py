"""Trains against a real `mlflow server` on 127.0.0.1 that goes away, and reports what it holds."""

import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from offline_trackers import stay_on_this_machine

import trainlib
from trainlib.callbacks import sender, tracker

from kit.callbacks import hooks
from kit.processes import free_port, wait_for
from kit.reported_runs import make, train


class Server:
    def __init__(self):
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1"]
        command += [f"--port={self.port}", "--backend-store-uri=sqlite:///server.db"]
        self.process = subprocess.Popen(command, start_new_session=True)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None:
            with suppress(OSError), direct.open(f"{self.uri}/health"):
                return
            time.sleep(0.1)
        raise RuntimeError("the server has not started")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()


def curve(server, run_id):
    import mlflow

    points = mlflow.MlflowClient(server.uri).get_metric_history(run_id, "val/loss")
    return sorted([point.step, point.value] for point in points)


def restarted(server):
    """The server is gone from epoch 2 to epoch 9, for longer than the queue has room."""
    watched, draws = trainlib.MLflowTracker(tracking_uri=server.uri), []

    def on_step_end(trainer, values):
        if trainer.step == 8:
            wait_for(lambda: len(curve(server, watched.run_id)) == 2)
            server.kill()
        if trainer.step == 36:
            before = random.getstate()
            wait_for(lambda: watched._sender.has_failed)
            server.start()
            draws.append(random.getstate() != before)

    trainer = make(watched, hooks(on_step_end=on_step_end))
    train(trainer, max_epochs=12, stop_after_epochs=None)
    history = [[row["step"], row["val/loss"]] for row in trainer.history]
    return {"curve": curve(server, watched.run_id), "history": history, "draws": draws}


def frozen(server):
    """The server takes connections and answers none. SIGTERM comes, and the job is requeued."""
    watched = trainlib.MLflowTracker(tracking_uri=server.uri)

    def on_step_end(trainer, values):
        if trainer.step == 2:
            wait_for(lambda: curve(server, watched.run_id))
            server.signal(signal.SIGSTOP)
        if trainer.step == 14:
            signal.raise_signal(signal.SIGTERM)

    options = {"max_epochs": 5, "session_name": "frozen", "resume_latest": True}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(SystemExit):
        train(make(watched, hooks(on_step_end=on_step_end)), **options)
    saved = sorted(path.name.partition("-")[2] for path in Path("chkpt/frozen").glob("0*"))
    server.signal(signal.SIGCONT)
    wait_for(lambda: not watched._sender.is_running)
    again = trainlib.MLflowTracker(tracking_uri=server.uri)
    trainer = train(make(again), **options)
    history = [[row["step"], row["val/loss"]] for row in trainer.history]
    report = {"curve": curve(server, again.run_id), "history": history}
    return {**report, "saved": saved, "is_same_run": again.run_id == watched.run_id}


if __name__ == "__main__":
    stay_on_this_machine()
    os.environ.update(
        MLFLOW_HTTP_REQUEST_MAX_RETRIES="2",
        MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="1",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    sender.CAPACITY, sender.SECONDS_AFTER_SIGNAL, tracker.SECONDS_TO_OPEN = 3, 0.5, 60
    server = Server()
    try:
        server.start()
        report = {"restarted": restarted(server), "frozen": frozen(server)}
    finally:
        server.kill()
    Path("report.json").write_text(json.dumps(report))
