"""The callbacks that a trainer adds of itself: the console and TensorBoard."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from trainlib.callback import Callback
from trainlib.callbacks.console import console, messages_shown
from trainlib.callbacks.tensorboard import TensorBoard
from trainlib.distributed.strategy import Strategy
from trainlib.model.batches import BatchPreparer
from trainlib.step.compiler import Compiler
from trainlib.training.resume.live_session import LiveSession
from trainlib.training.state import TrainState

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class DefaultReporters:
    """Makes them anew for each call of `train`, on the main rank alone."""

    def __init__(self, strategy: Strategy, verbose: bool) -> None:
        self._strategy, self._verbose = strategy, verbose and strategy.comm.is_main
        self._tensorboard: TensorBoard | None = None

    @property
    def writer(self) -> "SummaryWriter | None":
        return self._tensorboard.writer if self._tensorboard else None

    def showing_messages(self) -> AbstractContextManager[None]:
        return messages_shown() if self._verbose else nullcontext()

    def for_call(
        self,
        session: LiveSession,
        state: TrainState,
        prepare: BatchPreparer,
        compiler: Compiler | None,
    ) -> list[Callback]:
        reporters: list[Callback] = []
        writer, self._tensorboard = state.options.summary_writer, None
        if self._strategy.comm.is_main and (writer or session.on_disk.tblog_dir):
            take_example = None if self._strategy.refusal("tracing") else prepare.take_example
            purge_step, point = session.first_step_to_log, state.step_log.latest
            self._tensorboard = TensorBoard(writer, purge_step, point, take_example)
            reporters.append(self._tensorboard)
        if self._verbose:
            every = state.options.summarize_every
            reporters.append(console(every, lambda: compiler.seconds if compiler else 0.0))
        return reporters
