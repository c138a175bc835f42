"""End a call of `train`: restore the best weights if that is wanted, and note how it has ended."""

from trainlib.checkpoint.schema import CallEnd, WeightsFile
from trainlib.errors import is_pruning
from trainlib.storage.layout import EMA_WEIGHTS, WEIGHTS, CheckpointName, name_of_epoch
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.state import TrainState


def end_call(state: TrainState, checkpointer: Checkpointer, may_restore: bool) -> CallEnd:
    """Load the best weights if the options ask for that, and note how the call has ended."""
    how, best = state.options.restore_best, state.early_stopping.best_epoch
    is_wanted = how == "always" or (how == "on_stop" and state.is_stagnant())
    if may_restore and is_wanted and best is not None:
        file = _restore_epoch(state, checkpointer, best)
        checkpoint = name_of_epoch(checkpointer.saved_names(), best)
        end = end_of(state, _weights_file(checkpoint, file), restored_best=True)
    else:
        end = end_of(state, _weights_file(checkpointer.latest, WEIGHTS), restored_best=False)
    state.calls[-1]["end"] = end
    return end


def _restore_epoch(state: TrainState, checkpointer: Checkpointer, epoch: int) -> str:
    """Load the weights that the first monitor has scored, and give the name of their file."""
    files = checkpointer.read_epoch(epoch, WEIGHTS, EMA_WEIGHTS)
    scored_ema = state.early_stopping.monitors[0].name.startswith("val_ema/")
    file = EMA_WEIGHTS if scored_ema and EMA_WEIGHTS in files else WEIGHTS
    state.weights.load_state_dict(files[file])
    if state.ema is not None and EMA_WEIGHTS in files:
        state.ema.load_state_dict(files[EMA_WEIGHTS])
    return file


def _weights_file(checkpoint: CheckpointName | None, file: str) -> WeightsFile | None:
    return None if checkpoint is None else {"checkpoint": str(checkpoint), "file": file}


def end_of(state: TrainState, weights: WeightsFile | None, restored_best: bool) -> CallEnd:
    rows = state.history.rows
    return {
        "reason": reason(state),
        "progress": state.progress.state_dict(),
        "standing": state.early_stopping.state_dict()["standing"],
        "last_row": rows[-1] if rows else state.progress.row,
        "rates": state.optimizers.rates(),
        "weights": weights,
        "restored_best": restored_best,
    }


def reason(state: TrainState, failure: BaseException | None = None) -> str:
    """How a call has ended, in the words of session.json."""
    if is_pruning(failure):
        return "pruned"
    if failure is not None:
        return "failed" if isinstance(failure, Exception) else "interrupted"
    if not state.is_finished():
        return "stopped"
    is_early = state.is_stagnant() and state.limits.reached(state.progress) != "max_epochs"
    return "stopped early" if is_early else "finished"


def why_finished(state: TrainState) -> str:
    progress, name = state.progress, state.history.rows.name
    if limit := state.limits.reached(progress):
        return (
            f"session {name!r} has run {progress.epoch} epochs and {progress.step} steps; "
            f"raise {limit}, which is a total, or call reset()"
        )
    return f"session {name!r} stopped early after epoch {progress.epoch}; raise stop_after_epochs"
