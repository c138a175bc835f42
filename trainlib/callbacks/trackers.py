"""The trackers for MLflow, Weights & Biases and ClearML."""

import math
import os
import re
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.callbacks.tracker import Tracker
from trainlib.errors import first_line, logger, optional_import

_LATER = ".from_step_"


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
        self._refused: set[tuple[str, str]] = set()
        # MLflow would draw the jitter of its retries from the `random` that training is using.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")

    def _open(self, name: str, run_id: str | None) -> str:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        home = self._experiment_id()
        if run_id is None or self._home_of(run_id) != home:
            tags = {key: self._tags[tag] for tag, key in _mlflow_keys(self._tags).items()}
            run_id = str(client.create_run(home, tags=tags, run_name=name).info.run_id)
        self._run = run_id
        return run_id

    def _experiment_id(self) -> str:
        """A deleted experiment keeps its name, so the next one has a number."""
        name, numbers = self._experiment, count(2)
        while found := self._client.get_experiment_by_name(name):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
            name = f"{self._experiment} ({next(numbers)})"
        return str(self._client.create_experiment(name))

    def _home_of(self, run_id: str) -> str | None:
        """Return the id of a run's experiment, or None if the run is deleted or unknown here."""
        try:
            info = self._client.get_run(run_id).info
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return str(info.experiment_id) if info.lifecycle_stage == "active" else None

    def _describe(self, options: dict[str, Any], step: int) -> None:
        self._client.update_run(self._run, status="RUNNING")
        known, params = self._client.get_run(self._run).data.params, []
        # MLflow never changes a parameter, so each later value has a name of its own.
        latest = {key.partition(_LATER)[0]: known[key] for key in sorted(known, key=_age)}
        for option, key in _mlflow_keys(options).items():
            if latest.get(key) != (text := str(options[option])[:6000]):
                key += f"{_LATER}{step}" if key in known else ""
                while key in known:
                    key += "_"
                params.append(self._mlflow.entities.Param(key, text))
        self._log_batch("params", params)

    def _log(self, values: dict[str, float], step: int) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        keys = _mlflow_keys(values).items()
        self._log_batch("metrics", [metric(key, values[name], now, step) for name, key in keys])

    def _log_batch(self, kind: str, entries: list[Any]) -> None:
        """Leave out what the server refuses, which would otherwise hold up all that follows."""
        entries = [each for each in entries if (kind, each.key) not in self._refused]
        try:
            self._client.log_batch(self._run, **{kind: entries})
        except self._mlflow.MlflowException as error:
            # A deleted run gives the same code, and its rows wait until it is restored or replaced.
            is_refusal = error.error_code == "INVALID_PARAMETER_VALUE"
            if not is_refusal or "'active' state" in str(error) or not self._home_of(self._run):
                raise
            if len(entries) > 1:
                self._log_batch(kind, entries[::2])
                self._log_batch(kind, entries[1::2])
                return
            self._refused.add((kind, entries[0].key))
            logger.warning("MLflow refuses %r (%s)", entries[0].key, first_line(error))

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        for file in files:
            self._client.log_artifact(self._run, str(file), "best")
        self._client.set_tag(self._run, "best_epoch", epoch)

    def _close(self, error: BaseException | None) -> None:
        failed = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self._run, "FINISHED" if error is None else failed)


def _mlflow_keys(names: Iterable[str]) -> dict[str, str]:
    """Return a key for each name: a plain path with no odd character, and unlike the others'."""
    keys = {}
    for name in names:
        parts = re.sub(r"^\.\.|[^\w\-. /]", "_", str(name)).split("/")
        keys[name] = "/".join(part if part.strip(".") else "_" for part in parts)[:230].rstrip("/")
    uses = Counter(keys.values())
    return {
        name: key
        if key == name or uses[key] == 1
        else f"{key}_{zlib.crc32(ascii(name).encode()):x}"
        for name, key in keys.items()
    }


def _age(key: str) -> tuple[int, str]:
    """Sorts the names of one parameter's values from the first to the latest."""
    found = re.search(rf"{re.escape(_LATER)}(\d+)_*$", key)
    return int(found[1]) if found else -1, key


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
            self._run, self._is_own = self._own_run(name, run_id), True
        self._defined = set()
        return str(self._run.id)

    def _own_run(self, name: str, run_id: str | None) -> Any:
        settings = {"name": name, "resume": "allow", "reinit": "create_new", **self._init}
        new_id = secrets.token_hex(8)
        if run_id is None:
            return self._wandb.init(**{**settings, "id": settings.get("id") or new_id})
        # "allow" would hide that the run is elsewhere, and would time out if it has been deleted.
        try:
            return self._wandb.init(**{**settings, "id": run_id, "resume": "must"})
        except self._wandb.errors.Error as error:
            if not isinstance(error, self._wandb.errors.UsageError) and "deleted" not in str(error):
                raise
        return self._wandb.init(**{**settings, "id": new_id, "resume": "allow"})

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
