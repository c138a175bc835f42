"""The training loop."""

from trainlib.training.batches import BatchPreparer
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.evaluation import EpochEvaluator
from trainlib.training.hooks import CallbackList
from trainlib.training.interrupts import StopRequest
from trainlib.training.progress import Phase
from trainlib.training.state import TrainState
from trainlib.training.step import Step


def fit(
    state: TrainState,
    prepare: BatchPreparer,
    step: Step,
    evaluate: EpochEvaluator,
    callbacks: CallbackList,
    checkpoints: Checkpointer,
    stop: StopRequest,
) -> None:
    """Train from wherever `state` stands until it is finished or a stop is requested.

    The training data is in `state.loader`, since its position is saved with the rest.
    A new session starts out awaiting the evaluation of epoch 0.
    """
    progress = state.progress
    while not state.is_finished() and not stop.poll():
        if progress.phase is not Phase.AWAITING_EVALUATION:
            with state.rng.active():
                for microbatches, total_weight in state.rest_of_epoch(prepare):
                    output = step(microbatches, total_weight)
                    state.advance(output)  # Progress, metric sums, schedulers and the EMA.
                    callbacks.on_step_end(output)
                    if callbacks.wants_step_log and state.is_step_log_due():
                        callbacks.on_step_log(state.step_log_point())
                    is_last = progress.phase is Phase.STEPS_DONE
                    checkpoints.after_step(state, progress.step, is_last)
                    if stop.poll_after_step() and not is_last:
                        return
                state.end_epoch()
        row = evaluate(state)
        if row is None:  # A signal has cut it short, and the next call evaluates again.
            return
        with state.epoch_hooks_rng():
            if state.is_evaluation_due():
                callbacks.on_evaluate(row)
            row = state.record(row)  # History, early stopping and per-epoch schedulers.
            checkpoints.writer.write_history([row], append=True)
            callbacks.on_epoch_end(row)
        checkpoints.after_epoch(state)
