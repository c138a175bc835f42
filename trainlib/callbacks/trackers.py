"""The trackers for MLflow, Weights & Biases and ClearML."""

import math
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainlib.callbacks.tracker import Tracker
from trainlib.errors import optional_import


class MLflowTracker(Tracker):
    """Log each session to an MLflow run of its own. MLflow's active run is left alone.

    Args:
        experiment: Its name. It is created if need be.
        tracking_uri: Where to log; by default, wherever MLflow is set to.
        tags: For a new run.
    """

    def __init__(
        self,
        experiment: str = "trainlib",
        *,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._mlflow = optional_import("mlflow", type(self).__name__)
        self._experiment, self._uri, self._tags = experiment, tracking_uri, dict(tags or {})
        # MLflow would draw the jitter of its retries from the `random` that training is using.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")

    def _open(self, name: str, run_id: str | None) -> str:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        if run_id is None:
            found = client.get_experiment_by_name(self._experiment)
            home = found.experiment_id if found else client.create_experiment(self._experiment)
            run_id = str(client.create_run(home, tags=self._tags, run_name=name).info.run_id)
        self._run = run_id
        return run_id

    def _describe(self, options: dict[str, Any], step: int) -> None:
        client = self._client
        client.update_run(self._run, status="RUNNING")
        known, params = client.get_run(self._run).data.params, []
        for option, value in options.items():
            key, text = _mlflow_key(option), str(value)[:6000]
            if key in known and known[key] != text:  # MLflow never changes a parameter.
                key = f"{key}.from_step_{step}"
            params += [] if key in known else [self._mlflow.entities.Param(key, text)]
        client.log_batch(self._run, params=params)

    def _log(self, values: dict[str, float], step: int) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [metric(_mlflow_key(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._run, metrics=metrics)

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        for file in files:
            self._client.log_artifact(self._run, str(file), "best")
        self._client.set_tag(self._run, "best_epoch", epoch)

    def _close(self, error: BaseException | None) -> None:
        failed = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self._run, "FINISHED" if error is None else failed)


def _mlflow_key(name: str) -> str:
    """MLflow refuses a whole row if one name has an odd character or is not a plain path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:230]


class WandbTracker(Tracker):
    """Log each session to a Weights & Biases run of its own, or to the run that the script has.

    Args:
        project: Its name.
        **init: For `wandb.init`, such as `entity`, `tags` or `mode="offline"`.
    """

    def __init__(self, project: str = "trainlib", **init: Any) -> None:
        super().__init__()
        self._wandb = optional_import("wandb", type(self).__name__)
        self._init = {"project": project, **init}
        self._run: Any = None
        self._is_own = False
        self._defined: set[str] = set()

    def _open(self, name: str, run_id: str | None) -> str:
        wants_own = "id" in self._init or "reinit" in self._init
        if self._wandb.run is not None and not wants_own:
            self._run, self._is_own = self._wandb.run, False
        elif not self._is_own or self._run.id != run_id:
            which = {"id": run_id or self._init.get("id") or secrets.token_hex(8)}
            defaults = {"name": name, "resume": "allow", "reinit": "create_new"}
            self._run = self._wandb.init(**{**defaults, **self._init, **which})
            self._is_own = True
        self._defined = set()
        return str(self._run.id)

    def _describe(self, options: dict[str, Any], step: int) -> None:
        # The script's run may have an "lr" of its own, which a sweep does not let anyone change.
        config = options if self._is_own else {"trainlib": options}
        self._run.config.update(config, allow_val_change=True)

    def _log(self, values: dict[str, float], step: int) -> None:
        # An axis of our own: wandb drops rows whose built-in step goes back, as a resume's may.
        for name in sorted(values.keys() - self._defined):
            self._run.define_metric(name.replace("*", "_"), step_metric="step")
            self._defined.add(name)
        self._run.log({**values, "step": step})

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        artifact = self._wandb.Artifact(f"best-{self._run.id}", "model", metadata={"epoch": epoch})
        for file in files:
            artifact.add_file(str(file))
        self._run.log_artifact(artifact, aliases=["best"])
        self._run.summary["best_epoch"] = epoch

    def _close(self, error: BaseException | None) -> None:
        is_own, self._is_own = self._is_own, False
        if is_own:
            self._run.finish(exit_code=int(error is not None))


class ClearMLTracker(Tracker):
    """Log each session to a ClearML task of its own, or to the task that the script has opened.

    Args:
        project: Its name.
        **init: For `clearml.Task.init`, such as `tags` or `output_uri`.
    """

    def __init__(self, project: str = "trainlib", **init: Any) -> None:
        super().__init__()
        self._tasks = optional_import("clearml", type(self).__name__).Task
        # Left on, ClearML would log TensorBoard's scalars again and register every checkpoint.
        self._init = {"project_name": project, "auto_connect_frameworks": False, **init}
        self._is_own = False

    def _open(self, name: str, run_id: str | None) -> str:
        self._task = self._tasks.current_task()
        if self._task is None:
            which = {"reuse_last_task_id": False, "continue_last_task": run_id or False}
            self._tasks.set_random_seed(None)  # Or it would seed the generators of training.
            self._task = self._tasks.init(**{"task_name": name, **self._init, **which})
            self._is_own = True
            self._task.set_initial_iteration(0)  # Or a continued task would offset our steps.
        return str(self._task.id)

    def _describe(self, options: dict[str, Any], step: int) -> None:
        self._task.update_parameters({f"trainlib/{key}": value for key, value in options.items()})

    def _log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            group, _, metric = name.partition("/")
            if math.isfinite(value):  # ClearML would draw it as 0.
                self._task.get_logger().report_scalar(metric or group, group, value, step)

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        for file in files:
            self._task.upload_artifact(
                f"best_{file.stem}", file, metadata={"epoch": epoch}, wait_on_upload=True
            )

    def _close(self, error: BaseException | None) -> None:
        is_own, self._is_own = self._is_own, False
        if not is_own:
            self._task.flush()
            return
        self._task.close()
        if isinstance(error, Exception):
            self._task.mark_failed(status_reason=type(error).__name__, force=True)
        elif error is not None:
            self._task.mark_stopped(force=True)
