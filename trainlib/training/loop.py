"""The training loop, all of it."""

import sys
from time import perf_counter
from typing import NamedTuple

from trainlib.checkpoint.schema import Row
from trainlib.distributed.strategy import Strategy
from trainlib.metrics.nesting import link_inner
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.batches import BatchPreparer
from trainlib.step.output import StepOutput
from trainlib.step.protocol import Step, StepInput
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.hooks import CallbackList
from trainlib.training.progress import Phase
from trainlib.training.signals import StopRequest
from trainlib.training.state import TrainState
from trainlib.training.validation import EpochEvaluator
from trainlib.utils.devices import peak_memory_mib
from trainlib.utils.rng import fold_in, seeded
from trainlib.utils.torch_compat import profiled

_STEPS_DONE: Phase = Phase.STEPS_DONE


class Loop(NamedTuple):
    """The parts that one call of `train` has built, and the order in which they act.

    The training data is in `state.loader`, since its position is saved with the rest.
    """

    state: TrainState
    strategy: Strategy
    prepare: BatchPreparer
    step: Step
    evaluate: EpochEvaluator
    callbacks: CallbackList
    checkpointer: Checkpointer
    stop: StopRequest

    def fit(self) -> None:
        """Train from wherever the state stands until it is finished or a stop is requested.

        A new session starts out awaiting the evaluation of epoch 0.
        """
        state, callbacks, progress = self.state, self.callbacks, self.state.progress
        while not state.is_finished() and not self.stop.poll():
            if progress.phase is not Phase.AWAITING_EVALUATION:
                with state.rng.active():
                    self._take_steps()
                    if progress.phase is not Phase.STEPS_DONE:  # It was asked to stop.
                        return
                    self._end_epoch()
            row = self.evaluate(state)
            if row is None:  # A signal has cut it short, and the next call evaluates again.
                return
            # Hooks between epochs get their own random numbers, and so change nothing learnt.
            seed = fold_in(state.settings.seed, "hooks", progress.epoch, self.strategy.comm.rank)
            with seeded(seed, self.strategy.device):
                if state.is_evaluation_due():
                    callbacks.on_evaluate(row)
                row = self._record(row)
                self.checkpointer.writer.write_history([row], append=True)
                callbacks.on_epoch_end(row)
            self.checkpointer.after_epoch(state)

    def _take_steps(self) -> None:
        """Take the steps that are left of the epoch, unless a stop is requested first."""
        state, callbacks, progress = self.state, self.callbacks, self.state.progress
        log_every = state.options.log_every_steps if callbacks.wants_step_log else None
        state.attributes.finish_loading()
        link_inner(state.estimator)  # Again, since a hook may have added one.
        if progress.phase is Phase.TRAINING and progress.step == state.limits.max_steps:
            self._end_steps(is_complete=False)
        while progress.phase is not _STEPS_DONE:
            for output in self.step.run(self._begin_step, self._steps_until_due(log_every)):
                self._advance(output)
                callbacks.on_step_end(output)
                if is_logged := log_every is not None and progress.step % log_every == 0:
                    step_log, check = state.step_log, state.check_finite
                    callbacks.on_step_log(step_log.point(progress.step, state.optimizers, check))
                self.checkpointer.after_step(state, progress.step, progress.phase is _STEPS_DONE)
                if self.stop.poll_after_step(is_logged):
                    return

    def _steps_until_due(self, log_every: int | None) -> int:
        """Count the steps up to the next hook, log point, save or limit."""
        state, step, limits = self.state, self.state.progress.step, self.state.limits
        if self.callbacks.has_step_hooks:
            return 1
        periods = filter(None, (log_every, state.options.chkpt_every_steps))
        counts = [every - step % every for every in periods]
        if limits.max_steps is not None:
            counts.append(limits.max_steps - step)
        if limits.steps_per_epoch is not None:
            counts.append(limits.steps_per_epoch - state.progress.epoch_steps)
        return max(1, min(counts, default=sys.maxsize))

    def _begin_step(self, reused: MicroBatch | None = None) -> StepInput | None:
        """Read the next step's data. None at the end of the epoch's steps, or of a pass."""
        state, progress = self.state, self.state.progress
        if progress.phase is _STEPS_DONE:
            return None
        state.flags.train_unfrozen()
        state.step_started = perf_counter()
        if (step_input := self._read(reused)) is None:
            state.step_started = None
            if progress.phase is Phase.TRAINING and state.limits.steps_per_epoch is None:
                self._end_steps(is_complete=True)  # Only now has the data said that it has ended.
            return None
        progress.data_seconds += perf_counter() - state.step_started
        state.optimizers.to_training_point()  # For schedule-free optimizers.
        if state.ema is not None:
            state.ema.before_step()
        if state.guard.may_skip:
            state.metrics.mark()
        return step_input

    @profiled("trainlib.data")
    def _read(self, reused: MicroBatch | None) -> StepInput | None:
        if reused is not None and self.prepare.refill(reused, self.state.loader):
            return [reused], reused.weight
        batches = self.state.loader.read_step()
        return None if batches is None else self.prepare.for_step(batches)

    def _advance(self, output: StepOutput) -> None:
        """Count a step, and do all that follows from its updates."""
        state = self.state
        rates = output.add_to(state.metrics, self.strategy.comm.world_size)
        if state.schedulers.per_step:
            for update in output.updates:
                if update.applied:
                    state.schedulers.after_update(update.optimizer.optimizer)
        self.strategy.sync_buffers()
        if state.ema is not None:
            state.ema.update(state.progress.step)
        for each in state.optimizers:  # Only now, because the above may raise.
            each.has_stepped = False
        progress, limits = state.progress, state.limits
        progress.phase = Phase.TRAINING
        progress.step += 1
        progress.epoch_steps += 1
        state.estimator._link.step = progress.step
        is_complete = state.loader.advance()
        if limits.steps_per_epoch is not None:
            is_complete = progress.epoch_steps >= limits.steps_per_epoch
        if is_complete or progress.step == limits.max_steps:
            self._end_steps(is_complete)
        assert state.step_started is not None
        seconds, state.step_started = perf_counter() - state.step_started, None
        progress.seconds += seconds
        state.step_log.add(output.microbatches, rates, seconds)

    def _end_steps(self, is_complete: bool) -> None:
        self.state.progress.phase = Phase.STEPS_DONE
        self.state.progress.cut_short = not is_complete and self.state.loader.can_seek

    def _end_epoch(self) -> None:
        """Make the training columns of the epoch's row, and run the estimator's `epoch_step`."""
        state = self.state
        state.check_finite()
        state.loader.end_epoch()
        progress, device = state.progress, self.strategy.device
        state.optimizers.to_evaluation_point(ends_epoch=not progress.cut_short)
        row: Row = {"epoch": progress.epoch + 1, "step": progress.step}
        row |= {f"train/{name}": value for name, value in state.metrics.compute().items()}
        state.early_stopping.declare("train", state.metrics.modes)
        row |= {"time/epoch": progress.seconds, "time/data": progress.data_seconds}
        if (peak := peak_memory_mib(device)) is not None:
            row["memory/peak_mib"] = peak
        if not progress.cut_short:
            state.estimator._link.epoch = progress.epoch + 1
            state.estimator.epoch_step()  # If it raises, the phase stays, and it will run again.
            state.metrics.clear()
            state.reserve_metric_names()
            progress.epoch_steps, progress.seconds, progress.data_seconds = 0, 0.0, 0.0
        progress.phase = Phase.AWAITING_EVALUATION
        progress.epoch += 1
        progress.row = row
        state.publish_progress()
        if state.ema is not None:
            state.ema.after_epoch()

    def _record(self, row: Row) -> Row:
        """Score an epoch's row and add it to the history. Gives the row as it was recorded."""
        state, progress = self.state, self.state.progress
        state.attributes.finish_loading()
        if state.is_evaluation_due():
            completed = _as_numbers(state.early_stopping.with_computed_columns(row))
            # The ranks' hooks may differ, and their decisions must not.
            row = self.strategy.comm.on_main(lambda: completed)
            state.schedulers.check_columns(row)
            patience, stagnation = state.patience(), state.early_stopping.stagnation
            is_last = state.limits.reached(progress) is not None or stagnation + 1 == patience
            state.early_stopping.check_has_score(row, state.history.rows, is_last)
            state.early_stopping.observe(row, progress.cut_short)
        state.history.append(row)
        progress.phase = Phase.BETWEEN_EPOCHS
        if progress.epoch and not progress.cut_short:
            state.schedulers.after_epoch(row)
        state.publish_progress()
        return row


def _as_numbers(row: Row) -> Row:
    for name, value in row.items():
        if not isinstance(name, str) or not hasattr(value, "__float__"):
            raise TypeError(f"a row holds numbers by name, not {name!r}: {value!r}")
    return {
        name: value if name in ("epoch", "step") else float(value) for name, value in row.items()
    }
