"""One call of `train`: build its parts, run the loop, and record how it has ended."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from trainlib.callback import Callback
from trainlib.checkpoint.policy import SavePolicy
from trainlib.errors import TrainlibError, logger
from trainlib.model.batches import BatchPreparer, bind_trainer
from trainlib.model.losses import EstimatorCaller
from trainlib.model.runner import ModelRunner
from trainlib.options import Options
from trainlib.step.captured import CapturedStep, Outlook, can_capture
from trainlib.step.closure import ClosureStep
from trainlib.step.compiled import CompiledStep
from trainlib.step.compiler import Compiler
from trainlib.step.eager import EagerStep, StepParts
from trainlib.step.protocol import Step
from trainlib.training.call_data import CallData
from trainlib.training.ending import end_call, reason
from trainlib.training.hooks import CallbackList
from trainlib.training.loop import Loop
from trainlib.training.progress import Phase
from trainlib.training.resume.live_session import LiveSession
from trainlib.training.resume.selector import SessionSelector
from trainlib.training.signals import StopRequest
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides, TrainState
from trainlib.training.validation import EpochEvaluator
from trainlib.utils import arguments, torch_compat
from trainlib.utils.devices import as_current
from trainlib.utils.rng import borrowed, fold_in, seeded


class Reporters(Protocol):
    """trainlib's own callbacks, such as the console and TensorBoard."""

    @property
    def writer(self) -> Any:
        """TensorBoard's, or None."""

    def showing_messages(self) -> AbstractContextManager[None]: ...

    def for_call(
        self,
        session: LiveSession,
        state: TrainState,
        prepare: BatchPreparer,
        compiler: Compiler | None,
    ) -> list[Callback]: ...


class Run:
    """One call of a trainer's `train`.

    Attributes:
        trainer: What the user's callbacks and batch map are given.
        compiler: It may be replaced before `fit`, by one that already has its graphs.
        stop: Set for as long as `fit` runs.
        state: The one that `fit` has trained, if it had anything to do.
    """

    def __init__(
        self,
        trainer: Any,
        runner: ModelRunner,
        sessions: SessionSelector,
        callbacks: Sequence[Callback],
        reporters: Reporters,
        compiler: Compiler | None,
        may_capture: bool,
    ) -> None:
        """`may_capture` says whether steps that are not compiled may be replayed."""
        self.trainer, self.runner, self.compiler = trainer, runner, compiler
        self._may_capture = may_capture
        self.stop: StopRequest | None = None
        self.state: TrainState | None = None
        self._sessions, self._callbacks, self._reporters = sessions, callbacks, reporters

    def fit(
        self, given: CallData | DataSplits, batch_map: Any, options: Options, overrides: Overrides
    ) -> None:
        """Train on the user's data, or on splits that are made already."""
        runner, sessions = self.runner, self._sessions
        prepare = runner.batch_preparer(bind_trainer(batch_map, self.trainer), options)
        with self._process_set_up() as stop:
            with runner.comm.failing_together():
                runner.place()  # Again, since the script may have changed the estimator meanwhile.
                known = sessions.provenance_for(options)
                if isinstance(given, CallData):
                    given.variants(known)  # This may take long, and a signal must not wait for it.
            with (
                stop.listening(),
                runner.comm.interruptible(),
                runner.comm.failing_together(),
                sessions.open_call(given, known, batch_map, options, overrides) as selected,
            ):
                session, self.state, data = selected
                if self.state is not None:  # Otherwise the session has done this call already.
                    loop = self._build_loop(session, self.state, data, prepare, stop)
                    with (
                        _started_and_ended(loop, session, data),
                        closing(loop.step),
                        closing(loop.evaluate),
                    ):
                        loop.fit()

    @contextmanager
    def _process_set_up(self) -> Iterator[StopRequest]:
        has_hooks = any(arguments.overrides(c, Callback, "on_step_end") for c in self._callbacks)
        with ExitStack() as stack:
            stack.enter_context(as_current(self.runner.device))
            stack.enter_context(self._reporters.showing_messages())
            if self.compiler is not None:
                stack.enter_context(torch_compat.dynamo_settings())
            self.stop = StopRequest(self.runner.comm, has_hooks)
            try:
                yield self.stop
            finally:
                self.stop = None

    def _build_loop(
        self,
        session: LiveSession,
        state: TrainState,
        data: DataSplits,
        prepare: BatchPreparer,
        stop: StopRequest,
    ) -> Loop:
        runner, reporters = self.runner, self._reporters
        own = reporters.for_call(session, state, prepare, self.compiler)
        callbacks = CallbackList(own, self._callbacks, self.trainer, runner.comm)
        prepare.text_fields = data.train.text_fields()
        if data.features.columns:
            prepare.on_first_batch = partial(self._sessions.note_changed_fields, data)
        step = self._build_step(state, data, prepare, callbacks, stop)
        evaluate = EpochEvaluator(data, prepare, runner, stop, lambda: reporters.writer)
        checkpointer = session.checkpointer
        return Loop(state, runner.strategy, prepare, step, evaluate, callbacks, checkpointer, stop)

    def _build_step(
        self,
        state: TrainState,
        data: DataSplits,
        prepare: BatchPreparer,
        callbacks: CallbackList,
        stop: StopRequest,
    ) -> Step:
        strategy, optimizers, guard = self.runner.strategy, state.optimizers, state.guard
        caller = EstimatorCaller(state.estimator, self.runner.precision, strategy.run_training_code)
        reducers = [strategy.reducer(each.parameters, stop, guard.enabled) for each in optimizers]
        hooks = callbacks.gradient_hooks
        parts = StepParts(
            caller,
            optimizers,
            reducers,
            guard,
            state.loss_scale,
            strategy,
            hooks,
            state.loader,
            prepare,
        )
        if optimizers[0].needs_closure:
            return ClosureStep(parts)
        is_quiet = prepare.is_plain and state.is_quiet_between_steps()
        outlook = Outlook(state.totals.total_steps, is_quiet)
        if self.compiler is None:
            is_captured = self._may_capture and can_capture(parts)
            return CapturedStep(parts, outlook) if is_captured else EagerStep(parts)
        full_size = (
            min(data.train.batch_size, data.sizes()["train"] or 0) // strategy.comm.data_size
        )
        return CompiledStep(parts, self.compiler, state.options.accumulate, full_size, is_quiet)


@contextmanager
def _started_and_ended(loop: Loop, session: LiveSession, data: DataSplits) -> Iterator[None]:
    """The block in which the loop runs. Afterwards the call is saved, recorded and ended."""
    state, checkpointer, stop, device = (
        loop.state,
        loop.checkpointer,
        loop.stop,
        loop.strategy.device,
    )
    _begin_record(loop, session, data)
    failure: BaseException | None = None
    try:
        with state.active():
            with seeded(fold_in(state.settings.seed, "start", loop.strategy.comm.rank), device):
                loop.callbacks.on_train_start()
            checkpointer.frozen.back_up_unfrozen()
            with _errors_located(state), borrowed(device):
                yield
                checkpointer.save_if_unsaved(state)
        if stop.signal is not None:
            is_saved = checkpointer.session.chkpt_dir is not None and state.progress.step > 0
            advice = "; saved, so train() again or resume_latest=True goes on from here"
            logger.warning("interrupted after step %d%s", state.progress.step, advice * is_saved)
        if state.is_finished() or stop.signal is None:
            end_call(state, checkpointer, may_restore=state.is_finished())
    except BaseException as error:
        failure = error
        if stop.received is None and loop.strategy.comm.world_size == 1:
            with suppress(TrainlibError):
                checkpointer.save_waiting_bests()
        raise
    finally:
        try:
            checkpointer.join()  # A second Ctrl-C ends this wait with an exception.
        finally:
            failure = failure or stop.exception()
            session.facts["state"] = reason(state, failure)
            session.record_status(session.facts["state"])
            try:
                loop.callbacks.on_train_end(failure)
            finally:
                del failure  # Its traceback holds this frame.


def _begin_record(loop: Loop, session: LiveSession, data: DataSplits) -> None:
    state, checkpointer, options = loop.state, loop.checkpointer, loop.state.options
    policy = SavePolicy.of(options.chkpt_every, options.chkpt_every_steps)
    checkpointer.retain(options.keep_last, state.calls)
    checkpointer.before_training(state, policy, loop.stop.request)
    session.record_call(data)


@contextmanager
def _errors_located(state: TrainState) -> Iterator[None]:
    """Add the epoch and the step to an exception from the user's code."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, TrainlibError):
            progress = state.progress
            if state.step_started is not None:
                place = f"in epoch {progress.epoch + 1}, step {progress.step + 1}"
                _explain_batch_of_one(error)
            elif progress.phase is Phase.AWAITING_EVALUATION:
                place = f"in epoch {progress.epoch}, evaluation"
            else:
                place = f"in epoch {progress.epochs_begun}, after its latest step"
            error.add_note(f"Raised {place}; {progress.step} steps had finished.")
        raise


def _explain_batch_of_one(error: Exception) -> None:
    if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
        error.args = (
            f"{error}. BatchNorm cannot train on a batch of one item, which is often an epoch's "
            "last; leave that out with dataloader_kwargs={'drop_last': True}, or with "
            "drop_last=True in a DataLoader of your own",
        )
