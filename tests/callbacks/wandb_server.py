"""Trains with the real wandb against a stand-in for its server on 127.0.0.1, which loses a run.

Like W&B's own, it answers 409 to a request that would use the id of a deleted run.
"""

import gzip
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from offline_trackers import stay_on_this_machine

import trainlib
from trainlib.callbacks import tracker

from kit.reported_runs import make, train

runs, deleted = {}, set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments): ...

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(content) if content[:1] == b"\x1f" else content)
        status, answer = 200, {}
        if self.path.endswith("/file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            runs[self.path.split("/")[-2]] += [json.loads(line)["step"] for line in lines]
        else:
            status, answer = graphql(request["query"], request.get("variables") or {})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def graphql(query, variables):
    name, project = variables.get("name"), {"name": "trainlib", "entity": {"name": "me"}}
    run = {"id": name, "name": name, "project": project}
    if "upsertBucket" in query:
        if name in deleted:
            message = f"run {name} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": message}]}
        runs.setdefault(name, [])
        return 200, {"data": {"upsertBucket": {"bucket": run}}}
    if "createRunFiles" in query:
        return 200, {"data": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}}
    if "RunResumeStatus" in query:
        run |= {f"{each}LineCount": 0 for each in ("log", "history", "events")}
        run |= {"historyTail": "[]", "eventsTail": "[]", "summaryMetrics": "{}", "config": "{}"}
        run["wandbConfig"] = '{"t": 1}'
        return 200, {"data": {"model": {**project, "bucket": run if name in runs else None}}}
    return 200, {"data": {"viewer": {"id": "me", "entity": "me", "username": "me"}}}


if __name__ == "__main__":
    stay_on_this_machine()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=url, WANDB_API_KEY="0" * 40)
    import wandb

    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    tracker.SECONDS_TO_OPEN, report = 60, []
    for epochs in (1, 2, 3):
        if epochs == 3:
            deleted.update(runs)
            runs.clear()
        watched = trainlib.WandbTracker(settings=quiet)
        train(make(watched), max_epochs=epochs, session_name="s", resume_latest=True, monitor=())
        report.append([watched.run_id, list(runs[watched.run_id])])
    Path("report.json").write_text(json.dumps(report))
