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

from trainlib.arguments import arguments_of
from trainlib.callback import Callback
from trainlib.callbacks.columns import scalars
from trainlib.callbacks.facts import settings
from trainlib.errors import logger
from trainlib.rng import seeded
from trainlib.runtime.modes import modes_kept
from trainlib.tree import leaves, map_tensors

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from trainlib.trainer import Trainer


class TensorBoard(Callback):
    """Serves one call of `train`, on the main process.

    Args:
        writer: The user's own, which stays open; or None to write in the session's directory.
        purge_step: Readers drop what earlier calls logged at this step and after.
        example: Gives a mapped batch to trace the graph with, or None to draw none.
    """

    def __init__(
        self,
        writer: SummaryWriter | None,
        purge_step: int,
        example: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        self.writer = writer
        self._is_own = writer is None
        self._purge_step = purge_step
        self._example = example
        self._has_graph = False
        self._has_failed = False

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        if self._is_own and trainer.session.tblog_dir is not None:
            self.writer = _open_last(Path(trainer.session.tblog_dir), self._purge_step)
        if self.writer is None:
            return
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        hparams = {name: _hparam(value) for name, value in settings(trainer.facts).items()}
        # `add_hparams` would make a second run, apart from the curves.
        with self._failure_reported():
            summary = hparams_pb(hparams, trial_id=trainer.session.name)
            self.writer._get_file_writer().add_summary(summary, trainer.step)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if self.writer is None:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        if row["epoch"] and not self._has_graph and (batch := self._example()) is not None:
            self._has_graph = True
            _draw(self.writer, trainer.estimator, batch, trainer.device)
        with self._failure_reported():
            # One event for the row: each event costs a hand-over to a thread and an open file.
            summary = Summary()
            for name, value in scalars(row).items():
                summary.value.add(tag=name, simple_value=value)
            self.writer._get_file_writer().add_summary(summary, row["step"])
            self.writer.flush()

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        writer = self.writer
        self.writer = None if self._is_own else writer
        if writer is not None:
            with self._failure_reported():
                writer.close() if self._is_own else writer.flush()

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


def _open_last(directory: Path, purge_step: int) -> SummaryWriter:
    """Readers take files in the order of their names, which is by time only to the second."""
    from torch.utils.tensorboard import SummaryWriter

    older = set(directory.glob("events.out.tfevents.*"))
    # Absolute, because the writer opens its file anew for each event.
    writer = SummaryWriter(str(directory.absolute()), purge_step=purge_step)
    new = set(directory.glob("events.out.tfevents.*")) - older
    if older and len(new) == 1 and max(new) < max(older):
        writer.close()
        new.pop().unlink()
        time.sleep(1.01 - time.time() % 1)
        writer = SummaryWriter(str(directory.absolute()), purge_step=purge_step)
    return writer


class Model(nn.Module):
    """Tensors in and tensors out, as the tracer wants. The class's name labels the graph."""

    def __init__(self, estimator: nn.Module, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.estimator = estimator
        self._call: Callable[[Iterator[Tensor]], Any]
        self._call = lambda tensors: estimator(**map_tensors(lambda _: next(tensors), arguments))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x for x in leaves(self._call(iter(tensors))) if isinstance(x, Tensor))


def _draw(
    writer: SummaryWriter, estimator: nn.Module, batch: Mapping[str, Any], device: torch.device
) -> None:
    try:
        with (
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
            traced = torch.jit.trace(Model(estimator, arguments).eval(), tensors, check_trace=False)
            writer.add_graph(traced, tensors)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        logger.info("TensorBoard gets no graph, because forward cannot be traced: %s", reason)
