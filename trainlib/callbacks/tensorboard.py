"""History rows, hparams and the model's graph, in TensorBoard's event files."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainlib import torch_compat
from trainlib.arguments import arguments_of
from trainlib.backup import leaving_no_mark
from trainlib.callback import Callback
from trainlib.callbacks.columns import scalars
from trainlib.callbacks.facts import settings
from trainlib.errors import logger
from trainlib.estimator import modes_kept
from trainlib.rng import seeded
from trainlib.tree import leaves, map_tensors

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from trainlib.trainer import Trainer

_EVENTS = "events.out.tfevents"


class TensorBoard(Callback):
    """Logs one call of `train` to TensorBoard, on the main rank.

    Args:
        writer: The user's own, which stays open; or None to write in the session's directory.
        purge_step: Readers drop what earlier calls logged at this step and after.
        take_example: Gives a mapped batch to trace the graph with, if there is one.
    """

    def __init__(
        self,
        writer: SummaryWriter | None,
        purge_step: int,
        take_example: Callable[[], Mapping[str, Any] | None] | None,
    ) -> None:
        self.writer = writer
        self._is_own = writer is None
        self._purge_step = purge_step
        self._take_example = take_example
        self._has_failed = False

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        if self._is_own and trainer.session.tblog_dir is not None:
            file = _EventFile(Path(trainer.session.tblog_dir), self._purge_step)
            self.writer = torch_compat.summary_writer_over(file)
        if self.writer is None:
            return
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        hparams = {name: _hparam(value) for name, value in settings(trainer.facts).items()}
        # `add_hparams` would make a second run, apart from the curves.
        with self._failure_reported():
            summary = hparams_pb(hparams, trial_id=trainer.session.name)
            torch_compat.add_summary(self.writer, summary, trainer.step)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if self.writer is None:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        if row["epoch"] and self._take_example and (batch := self._take_example()) is not None:
            _add_graph(self.writer, trainer.estimator, batch, trainer.device)
        with self._failure_reported():
            summary = Summary()  # One event for the whole row, which is much cheaper than many.
            for name, value in scalars(row).items():
                summary.value.add(tag=name, simple_value=value)
            torch_compat.add_summary(self.writer, summary, row["step"])
            self.writer.flush()

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        writer, self._take_example = self.writer, None  # The batch map may refer to the trainer.
        if writer is None:
            return
        with self._failure_reported():
            if self._is_own:
                self.writer = None
                writer.close()
            else:
                writer.flush()

    @contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning("cannot write to TensorBoard (%s); training goes on", error)
            self._has_failed = True


def _hparam(value: object) -> object:
    # An hparam is a double, which would round a 63-bit seed.
    is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    return value if is_exact else str(value)


class _EventFile:
    """A new event file, with what a `SummaryWriter` needs of an event writer.

    TensorBoard reads files in the order of their names, and its own names give the time only to the
    second. This one is named to come after all the others in its directory.
    """

    def __init__(self, directory: Path, purge_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        times = (path.name.split(".")[3] for path in directory.glob(f"{_EVENTS}.*"))
        second = max([int(time.time()), *(int(each) + 1 for each in times if each.isdecimal())])
        self._path = directory / f"{_EVENTS}.{second:010d}.trainlib"
        now, start = time.time(), SessionLog(status=SessionLog.START)
        self.add_event(Event(wall_time=now, step=purge_step, file_version="brain.Event:2"))
        self.add_event(Event(wall_time=now, step=purge_step, session_log=start))

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Any) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def flush(self) -> None:
        """Nothing: each event is written as it comes."""

    def close(self) -> None:
        """Nothing: no file stays open."""


class Model(nn.Module):
    """Tensors in and tensors out, as the tracer wants. The class's name labels the graph."""

    def __init__(self, estimator: nn.Module, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.estimator = estimator
        self._call: Callable[[Iterator[Tensor]], Any]
        self._call = lambda tensors: estimator(**map_tensors(lambda _: next(tensors), arguments))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x for x in leaves(self._call(iter(tensors))) if isinstance(x, Tensor))


def _add_graph(
    writer: SummaryWriter, estimator: nn.Module, batch: Mapping[str, Any], device: torch.device
) -> None:
    try:
        with (
            leaving_no_mark(estimator),
            modes_kept(estimator),
            seeded(0, device),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
        ):
            arguments = dict(arguments_of(estimator, "forward").pick(batch))
            tensors = tuple(x.clone() for x in leaves(arguments) if isinstance(x, Tensor))
            # Traced here, because `add_graph` would run the model three times to check its trace.
            traced = torch_compat.trace(Model(estimator, arguments).eval(), tensors)
            writer.add_graph(traced, tensors)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        logger.info("TensorBoard gets no graph, because forward cannot be traced: %s", reason)
