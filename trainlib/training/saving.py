"""When a run is saved, what goes into a checkpoint, and putting saved weights back."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainlib.checkpoint.checkpoint import AVERAGE, STATE, WEIGHTS
from trainlib.checkpoint.plain import plain
from trainlib.checkpoint.weights import load_weights, weights_of
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.training.run import Run


def _position(run: Run) -> tuple[int, int]:
    return run.counters.step, len(run.history)


def _protected(run: Run) -> set[int]:
    """The best epochs, and those that will be again if a cut-short epoch is taken up."""
    earlier = run.counters.before_cut["scoreboard"]["bests"] if run.counters.before_cut else {}
    return run.scoreboard.best_epochs() | {best["epoch"] for best in earlier.values()}


def _weights(run: Run) -> dict[str, Any]:
    contents = {WEIGHTS: weights_of(run.estimator, run.strategy)}
    if run.average is not None:
        contents[AVERAGE] = weights_of(run.average.model, run.strategy)
    return contents


def check_savable(run: Run) -> None:
    """Refuse state that a checkpoint cannot hold now, not after the first epoch."""
    if run.keeper.session.chkpt_dir is not None:
        run.callback_states.check()
        for key, value in run.estimator.state_dict().items():
            if not isinstance(value, Tensor):
                plain(value, f"the estimator's {key}")


def save(run: Run, manual: bool = False) -> str:
    counters = run.counters
    run.guard.check()
    kind = "step" if counters.mid_epoch else "partial" if counters.before_cut else "epoch"
    about = {"epoch": counters.epoch, "step": counters.step, "best": run.scoreboard.bests}
    contents = {**_weights(run), STATE: run.state_dict()}
    kind = "manual" if manual else kind
    return run.keeper.save(kind, contents, about, run.options.keep_last, _protected(run))


def save_once(run: Run) -> None:
    """Save the run where it stands, unless that has been done."""
    if run.keeper.saved_at == _position(run) or run.counters.step == 0:
        return
    if run.keeper.session.chkpt_dir is not None:
        save(run)
    elif _is_best(run):
        run.keeper.remember(run.counters.epoch, _weights(run), _protected(run))
    mark_saved(run)


def mark_saved(run: Run) -> None:
    run.keeper.saved_at = _position(run)


def _is_best(run: Run) -> bool:
    return not run.counters.mid_epoch and run.counters.epoch in run.scoreboard.best_epochs()


def save_if_best(run: Run) -> None:
    if _is_best(run):
        save_once(run)


def make_up(run: Run) -> None:
    """Save a best or last epoch that a failed save or a callback's exception left unsaved."""
    if (_is_best(run) or run.finished) and run.keeper.saved_at != _position(run):
        with run.keeper.opened():
            save_once(run)


def before_overwriting(run: Run) -> None:
    """Other weights are about to be loaded. A disk that is still full must not prevent that."""
    try:
        make_up(run)
    except (CheckpointError, SessionError) as error:
        logger.warning("epoch %d is kept in memory only: %s", run.counters.epoch, error)
        run.keeper.remember(
            run.counters.epoch, _weights(run), {run.counters.epoch, *_protected(run)}
        )
        mark_saved(run)


def load_average(run: Run, contents: Mapping[str, Any]) -> None:
    if run.average is not None and AVERAGE in contents:
        load_weights(run.average.model, contents[AVERAGE], run.strategy)


def restore_best(run: Run) -> int | None:
    """Load the weights that scored best, if the options say so. Gives their epoch."""
    how, epoch = run.options.restore_best, run.scoreboard.best_epoch
    if epoch is None or how == "never" or (how == "on_stop" and not run.stagnant):
        return None
    contents = run.keeper.weights_of(epoch, WEIGHTS, AVERAGE)
    averaged = AVERAGE in contents and run.scoreboard.monitors[0].name.startswith("val_ema/")
    load_weights(run.estimator, contents[AVERAGE if averaged else WEIGHTS], run.strategy)
    load_average(run, contents)
    return epoch
