"""Experiment trackers. Each sends a session's options, its history and its best weights."""

from __future__ import annotations

import re
import secrets
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainlib.callback import Callback
from trainlib.callbacks.columns import scalars
from trainlib.callbacks.facts import settings
from trainlib.checkpoint.format import EMA_WEIGHTS, WEIGHTS
from trainlib.data.workers import STOP_SIGNALS
from trainlib.errors import logger, optional_import
from trainlib.rng import seeded

if TYPE_CHECKING:
    from trainlib.trainer import Trainer


class _Tracker(Callback, ABC):
    """One run per session. What could not be sent is sent with the next attempt.

    Attributes:
        run_id: The run's id in the tracker, or None before it has begun.
    """

    def __init__(self) -> None:
        self.run_id: str | None = None
        self._session: str | None = None
        self._sent_step = -1
        self._is_open = False
        self._failures = 0
        self._retry_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "session": self._session, "sent_step": self._sent_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run_id, self._session = state["run_id"], state["session"]
        self._sent_step = state["sent_step"]

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        if trainer.session.name != self._session:
            self.run_id, self._session, self._sent_step = None, trainer.session.name, -1
        self._failures = self._retry_epoch = 0
        self._catch_up(trainer)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if trainer.epoch >= self._retry_epoch:
            self._catch_up(trainer)

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        if self._session != trainer.session.name:
            return
        self._catch_up(trainer)
        if not self._is_open:
            return
        with self._guarded(trainer):
            best = None if trainer.best_epoch is None else trainer.checkpoint_path("best")
            files = [Path(best, name) for name in (WEIGHTS, EMA_WEIGHTS)] if best else []
            if files := [file for file in files if file.exists()]:
                self._upload(files, trainer.best_epoch)
        self._is_open = False
        with self._guarded(trainer):
            self._close(error)

    def _catch_up(self, trainer: Trainer[Any, Any]) -> None:
        if not trainer.is_main:
            return
        with self._guarded(trainer):
            if not self._is_open:
                self._open(trainer.session.name, settings(trainer.facts), trainer.step)
                self._is_open = True
            unsent = takewhile(lambda row: row["step"] > self._sent_step, reversed(trainer.history))
            for row in reversed(list(unsent)):
                self._log({"epoch": row["epoch"], **scalars(row)}, int(row["step"]))
                self._sent_step = int(row["step"])

    @contextmanager
    def _guarded(self, trainer: Trainer[Any, Any]) -> Iterator[None]:
        try:
            # These libraries draw from the global generators, and ClearML seeds them.
            with seeded(secrets.randbits(63), trainer.device):
                yield
        except Exception as error:
            # Ever more rarely, because each attempt on a server that is down may take minutes.
            self._retry_epoch = trainer.epoch + 2**self._failures
            self._failures += 1
            name, kind = type(self).__name__, type(error).__name__
            logger.warning("%s failed (%s: %s); training goes on", name, kind, error)

    @abstractmethod
    def _open(self, name: str, options: dict[str, Any], step: int) -> None:
        """Continue the run `run_id`, or start one and set `run_id`."""

    @abstractmethod
    def _log(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _upload(self, files: list[Path], epoch: int | None) -> None: ...

    @abstractmethod
    def _close(self, error: BaseException | None) -> None: ...


class MLflowTracker(_Tracker):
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

    def _open(self, name: str, options: dict[str, Any], step: int) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        if self.run_id is None:
            found = client.get_experiment_by_name(self._experiment)
            home = found.experiment_id if found else client.create_experiment(self._experiment)
            self.run_id = client.create_run(home, tags=self._tags, run_name=name).info.run_id
        client.update_run(self.run_id, status="RUNNING")
        known, params = client.get_run(self.run_id).data.params, []
        for option, value in options.items():
            key, text = _mlflow_key(option), str(value)[:6000]
            if key in known and known[key] != text:  # MLflow never changes a parameter.
                key = f"{key}.from_step_{step}"
            params += [] if key in known else [self._mlflow.entities.Param(key, text)]
        client.log_batch(self.run_id, params=params)

    def _log(self, values: dict[str, float], step: int) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [metric(_mlflow_key(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics=metrics)

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        for file in files:
            self._client.log_artifact(self.run_id, str(file), "best")
        self._client.set_tag(self.run_id, "best_epoch", epoch)

    def _close(self, error: BaseException | None) -> None:
        failed = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self.run_id, "FINISHED" if error is None else failed)


def _mlflow_key(name: str) -> str:
    """MLflow refuses a whole row if one name has an odd character or is not a plain path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:230]


class WandbTracker(_Tracker):
    """Log each session to a Weights & Biases run of its own.

    Args:
        project: Its name.
        **init: For `wandb.init`, such as `entity`, `tags` or `mode="offline"`.
    """

    def __init__(self, project: str = "trainlib", **init: Any) -> None:
        super().__init__()
        self._wandb = optional_import("wandb", type(self).__name__)
        self._init = {"project": project, **init}

    def _open(self, name: str, options: dict[str, Any], step: int) -> None:
        self.run_id = self.run_id or self._init.get("id") or secrets.token_hex(8)
        defaults = {"name": name, "resume": "allow", "reinit": "create_new"}
        self._run = self._wandb.init(**{**defaults, **self._init, "id": self.run_id})
        self._run.config.update(options, allow_val_change=True)
        # An axis of our own: wandb drops rows whose built-in step goes back, as a resume's may.
        self._run.define_metric("*", step_metric="step")

    def _log(self, values: dict[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def _upload(self, files: list[Path], epoch: int | None) -> None:
        artifact = self._wandb.Artifact(f"best-{self.run_id}", "model", metadata={"epoch": epoch})
        for file in files:
            artifact.add_file(str(file))
        self._run.log_artifact(artifact, aliases=["best"])
        self._run.summary["best_epoch"] = epoch

    def _close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=int(error is not None))


class ClearMLTracker(_Tracker):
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

    def _open(self, name: str, options: dict[str, Any], step: int) -> None:
        self._task = self._tasks.current_task()
        if self._task is None:
            which = {"reuse_last_task_id": False, "continue_last_task": self.run_id or False}
            with _signals_kept():
                self._task = self._tasks.init(**{"task_name": name, **self._init, **which})
            self._is_own = True
            self._task.set_initial_iteration(0)  # Or a continued task would offset our steps.
        self.run_id = self._task.id
        self._task.update_parameters({f"trainlib/{key}": value for key, value in options.items()})

    def _log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            group, _, metric = name.partition("/")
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
        with _signals_kept():
            self._task.close()
        if isinstance(error, Exception):
            self._task.mark_failed(status_reason=type(error).__name__, force=True)
        elif error is not None:
            self._task.mark_stopped(force=True)


@contextmanager
def _signals_kept() -> Iterator[None]:
    """ClearML takes over Ctrl-C and SIGTERM, on which the trainer must first save."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            with suppress(ValueError, TypeError):  # Off the main thread, or set outside Python.
                signal.signal(number, handler)
