"""History rows, step logs, hparams and the model's graph, in TensorBoard's event files."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainlib.attributes.preserve import preserve_module_state
from trainlib.callback import Callback
from trainlib.callbacks import sender
from trainlib.callbacks.event_files import disk_errors_reported, event_files, retried
from trainlib.checkpoint.writer import is_taken_over
from trainlib.errors import first_line, logger, warn_unwritten
from trainlib.estimator import modes_kept
from trainlib.reporting.columns import scalars
from trainlib.reporting.facts import settings
from trainlib.reporting.heatmap import heatmap
from trainlib.reporting.matrices import separate
from trainlib.storage.paths import RemotePath
from trainlib.utils import torch_compat
from trainlib.utils.arguments import arguments_of
from trainlib.utils.rng import seeded
from trainlib.utils.tree import leaves, map_tensors

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from trainlib.trainer import Trainer

# A trace changes settings of the whole process and puts them back, so two must not overlap.
_tracing = threading.RLock()
_MOST_TENSORS = 2000  # A graph of so many takes seconds to make, and more could not be read.


class TensorBoard(Callback):
    """Logs one call of `train` to TensorBoard, on the main rank.

    Args:
        writer: The user's own, which stays open; or None to write in the session's directory.
        purge_step: Readers drop what earlier calls logged at this step and after.
        latest_point: Of the step log. It is written again if readers would drop it.
        take_example: Gives a mapped batch to trace the graph with, if there is one.
    """

    def __init__(
        self,
        writer: SummaryWriter | None,
        purge_step: int,
        latest_point: Mapping[str, float] | None,
        take_example: Callable[[], Mapping[str, Any] | None] | None,
    ) -> None:
        self.writer = writer
        self._is_own = writer is None
        self._purge_step = purge_step
        self._latest_point = latest_point
        self._take_example = take_example
        self._has_failed = False
        self._guard = ExitStack()

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        if self._is_own and (directory := trainer.session.tblog_path) is not None:
            files = event_files(
                directory, self._purge_step, partial(is_taken_over, trainer.session)
            )
            self.writer = torch_compat.summary_writer_over(files)
        if self.writer is None:
            return
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._guard.enter_context(disk_errors_reported(self.writer, self._warn))
        hparams = {name: _hparam(value) for name, value in settings(trainer.facts).items()}
        # `add_hparams` would make a second run, apart from the curves.
        with self._failure_reported():
            summary = hparams_pb(hparams, trial_id=trainer.session.name)
            self._add_summary(summary, trainer.step)
            if (parent := trainer.history.parent) and parent["step"] == trainer.step:
                row = trainer.history[-1]  # From here the fork's curves leave its parent's.
                self._add_scalars(separate(scalars(row))[0], row)
        if self._is_own and (point := self._latest_point) and point["step"] >= self._purge_step:
            self.on_step_log(trainer, point)

    def on_step_log(self, trainer: Trainer[Any, Any], point: Mapping[str, float]) -> None:
        if self.writer is not None:
            with self._failure_reported():
                self._add_scalars(separate(scalars(point))[0], point)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if self.writer is None:
            return
        if row["epoch"] and self._take_example and (batch := self._take_example()) is not None:
            with _tracing:
                _add_graph(self.writer, trainer.estimator, batch, trainer.device)
        with self._failure_reported():
            columns = scalars(row)
            names, matrices = separate(columns)
            if matrices and find_spec("PIL") is None:  # An older TensorBoard does not bring it.
                names, matrices = list(columns), {}
            monitors = [name for name in trainer.facts["monitors"] if name in columns]
            self._add_scalars(dict.fromkeys([*names, *monitors]), row)
            for name, matrix in matrices.items():
                self.writer.add_image(name, heatmap(matrix, row), row["step"], dataformats="HWC")
            self.writer.flush()

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        writer, self._take_example = self.writer, None  # The batch map may refer to the trainer.
        if writer is None:
            return
        with self._failure_reported(), self._guard:
            if not self._is_own:
                writer.flush()
                return
            self.writer = None
            if not isinstance(trainer.session.tblog_path, RemotePath):
                writer.close()
                return
            (queue := sender.start("TensorBoard", after=None)).finish(writer.close)
            # The uploads have a deadline of their own, which only a signal shortens.
            if not sender.wait_at_end(queue, lambda: math.inf, trainer, error):
                raise TimeoutError("its last events have not been uploaded")

    def _add_scalars(self, names: Iterable[str], row: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()  # One event for the whole row, which is much cheaper than many.
        for name in names:
            summary.value.add(tag=name, simple_value=row[name])
        self._add_summary(summary, row["step"])

    def _add_summary(self, summary: Any, step: float) -> None:
        write = partial(torch_compat.add_summary, self.writer, summary, step)
        retried(write, self.writer, self._warn)()

    @contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_failed:
            warn_unwritten("TensorBoard", error)
        self._has_failed = True


def _hparam(value: object) -> object:
    # An hparam is a double, which would round a 63-bit seed.
    is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    return value if is_exact else str(value)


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
    """It was not asked for, so a model that has none is no cause for a message."""
    inputs = (each for each in leaves(batch) if isinstance(each, Tensor))
    if len([*estimator.parameters(), *estimator.buffers(), *inputs]) > _MOST_TENSORS:
        logger.debug("TensorBoard gets no graph of over %d tensors", _MOST_TENSORS)
        return
    try:
        with (
            preserve_module_state(estimator),
            modes_kept(estimator),
            seeded(0, device),
            torch.no_grad(),
            torch_compat.without_compiling(),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
        ):
            arguments = dict(arguments_of(estimator, "forward").pick(batch))
            tensors = tuple(x.clone() for x in leaves(arguments) if isinstance(x, Tensor))
            # Traced here, because `add_graph` would run the model three times to check its trace.
            traced = torch_compat.trace(Model(estimator, arguments).eval(), tensors)
            writer.add_graph(traced, tensors)
    except Exception as error:
        reason = first_line(error)
        logger.debug("TensorBoard gets no graph, because forward cannot be traced: %s", reason)
