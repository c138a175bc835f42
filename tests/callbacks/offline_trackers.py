"""Runs one tracker on its real library, in a process of its own, and prints what it holds."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch

import trainlib

from kit.callbacks import AtStep, Crash, crash, hooks
from kit.reported_runs import classifier, make, train


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost"):
        raise OSError("these tests stay on this machine")


def dropping():
    return classifier(torch.nn.Dropout(), **{"top@1": lambda output, labels: 0.5})


def in_two_calls(tracker, *others):
    """The second call shares only the disk with the first."""
    trackers = [tracker(), tracker()]
    for each, epochs in zip(trackers, (2, 4), strict=True):
        trainer = make(each, *others, estimator=dropping(), config={"model": {"dropout": 0.5}})
        train(trainer, max_epochs=epochs, session_name="s", resume_latest=True, log_every_steps=3)
    untracked = train(make(estimator=dropping()), max_epochs=4)
    return {
        "ids": [each.run_id for each in trackers],
        "history": list(trainer.history),
        "untracked": untracked.history["val/loss"],
        "best": str(Path(trainer.checkpoint_path("best"), "weights.pt")),
    }


def mlflow_report():
    import mlflow

    def curve(run_id):
        return sorted([m.step, m.value] for m in client.get_metric_history(run_id, "val/loss"))

    class Outage(trainlib.Callback):
        """The store refuses rows for a while, as a server that is down would."""

        def on_evaluate(self, trainer, row):
            while row["epoch"] == 3 and not tracker._sender.has_failed:
                time.sleep(0.01)
            if row["epoch"] in (1, 3):
                (client.delete_run if row["epoch"] == 1 else client.restore_run)(tracker.run_id)

    uri = "sqlite:///runs.db"
    client = mlflow.MlflowClient(uri)
    shutil.copy("runs.db", "empty.db")  # A store takes seconds to make.
    report = in_two_calls(lambda: trainlib.MLflowTracker("digits", tracking_uri=uri))
    run = client.get_run(report["ids"][0])
    report.update(curve=curve(run.info.run_id), params=run.data.params, status=run.info.status)
    points = client.get_metric_history(run.info.run_id, "step/lr")
    report["points"] = sorted([point.step, point.value] for point in points)
    report.update(name=run.info.run_name, metrics=run.data.metrics)
    report["uploaded"] = client.download_artifacts(run.info.run_id, "best/weights.pt", ".")

    tracker = trainlib.MLflowTracker(tracking_uri=uri)
    trainer = train(make(tracker, Outage()), max_epochs=4)
    report["after_outage"], first = curve(tracker.run_id), tracker.run_id
    trainer.reset()
    report["new_session_is_new_run"] = train(trainer).epoch == 3 and tracker.run_id != first

    try:
        train(make(tracker, AtStep(6, crash)))
    except Crash:
        report["crashed"] = client.get_run(tracker.run_id).info.status
    report["unreachable"] = train(make(trainlib.MLflowTracker(tracking_uri="no-such://"))).epoch
    train(make(tracker := trainlib.MLflowTracker()))
    report["by_default"] = len(mlflow.MlflowClient().get_metric_history(tracker.run_id, "val/loss"))
    return report | mlflow_changes(uri)


def mlflow_changes(uri):
    """One session goes on while its run is deleted, and then in another store."""
    import mlflow

    odd = {"..a": 1.0, "top@5": 2.0, "top#5": 3.0, "x" * 229 + "/y": 4.0, "banned": 5.0}
    config, report = {"a@": 1, "a#": 2}, {"moves": []}
    log_batch = mlflow.MlflowClient.log_batch

    def stricter(client, run_id, metrics=(), params=()):
        """A server may have rules of its own. This name comes to break one of MLflow's."""
        if any(each.key == "banned" for each in metrics):
            metrics = [*metrics, mlflow.entities.Metric("@", 0, 0, 0)]
        return log_batch(client, run_id, metrics, params)

    def resume(uri, epochs, **options):
        tracker = trainlib.MLflowTracker("moved", tracking_uri=uri, tags={"by@": "me"})
        trainer = make(hooks(on_evaluate=lambda _, row: row.update(odd)), tracker, config=config)
        train(trainer, max_epochs=epochs, session_name="m", resume_latest=True, **options)
        client = mlflow.MlflowClient(uri)
        steps = [each.step for each in client.get_metric_history(tracker.run_id, "val/loss")]
        report["moves"].append([tracker.run_id, sorted(steps)])
        return client, client.get_run(tracker.run_id)

    mlflow.MlflowClient.log_batch = stricter
    for epochs, every in enumerate((1, 2, 1), 1):
        client, run = resume(uri, epochs, summarize_every=every)
    report["changed"] = {k: v for k, v in run.data.params.items() if k.startswith("summarize")}
    report["odd"] = sorted(v for k, v in run.data.metrics.items() if k[0] in "_x" or k[:3] == "top")
    client.delete_run(run.info.run_id)
    client.delete_experiment(resume(uri, 4)[1].info.experiment_id)
    resume(uri, 5)
    shutil.copy("empty.db", "other.db")
    resume("sqlite:///other.db", 6)
    return report


def wandb_report():
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    report = in_two_calls(lambda: trainlib.WandbTracker(mode="offline", settings=quiet))
    rows, report["params"] = [], {}
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, wandb_records(path.read_bytes())):
            if items := record.history.item:
                rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
            report["params"].update({i.key: i.value_json for i in record.config.update})
            for entry in record.artifact.manifest.contents:
                report["uploaded"] = entry.local_path
    for key, name in {"curve": "val/loss", "points": "step/lr"}.items():
        report[key] = sorted([row["step"], row[name]] for row in rows if name in row)

    with wandb.init(mode="offline", settings=quiet, config={"lr": 7}) as own:
        train(make(tracker := trainlib.WandbTracker()))
        own.log({"step": "its own"})
        report["scripts_run"] = {"is_used": tracker.run_id == own.id, "lr": own.config["lr"]}
    (path,) = Path("wandb").glob(f"offline-run-*{own.id}/*.wandb")
    records = map(Record.FromString, wandb_records(path.read_bytes()))
    items = [item for record in records for item in record.history.item]
    steps = [item.value_json for item in items if "step" in (item.key, *item.nested_key)]
    report["scripts_run"]["steps"] = list(map(json.loads, steps))
    return report


def wandb_records(content):
    """LevelDB's log format: 32 KiB blocks of pieces, each with a sum, a length and a kind."""
    at, record = 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def clearml_report():
    from clearml import Task
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # It has no setting for this.
    Task.set_offline(True)
    tasks, handlers = [], set()

    class Spy(trainlib.Callback):
        def on_evaluate(self, trainer, row):
            row["undefined"] = float("nan") if row["epoch"] % 2 else 1.0

        def on_epoch_end(self, trainer, row):
            tasks.append(Task.current_task())
            handlers.add(signal.getsignal(signal.SIGTERM).__module__.partition(".")[0])

    report = in_two_calls(lambda: trainlib.ClearMLTracker(auto_resource_monitoring=False), Spy())
    events = []
    for folder in dict.fromkeys(Path(task.get_offline_mode_folder()) for task in tasks):
        for line in (folder / "metrics.jsonl").read_text().splitlines():
            events += json.loads(line)
    for key, place in {"curve": ("loss", "val"), "points": ("lr", "step")}.items():
        kept = [e for e in events if (e["metric"], e["variant"]) == place]
        report[key] = sorted([event["iter"], event["value"]] for event in kept)
    report["steps_with_undefined"] = sorted(e["iter"] for e in events if e["metric"] == "undefined")
    task = json.loads((folder / "task.json").read_text())
    report["params"] = {key: p["value"] for key, p in task["hyperparams"]["trainlib"].items()}
    report["uploaded"] = str(next(folder.rglob("weights.pt")))
    return {**report, "handlers": sorted(handlers)}


def stay_on_this_machine():
    sys.addaudithook(refuse_the_network)
    os.environ.update(
        HOME=os.getcwd(),
        DO_NOT_TRACK="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        NO_PROXY="127.0.0.1",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL="http://127.0.0.1:9",
        CLEARML_OFFLINE_MODE="1",
        CLEARML_API_HOST="http://127.0.0.1:9",
    )


if __name__ == "__main__":
    stay_on_this_machine()
    Path("report.json").write_text(json.dumps(globals()[f"{sys.argv[1]}_report"]()))
