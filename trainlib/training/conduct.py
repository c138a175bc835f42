"""All that surrounds the loop in one call: modes, workers, hooks and the session's record."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from trainlib.errors import TrainlibError, logger
from trainlib.rng import fold_in, seeded
from trainlib.runtime.modes import TrainingModes, modes_kept
from trainlib.training import saving
from trainlib.training.fit import fit
from trainlib.training.run import Run
from trainlib.version import VERSION


def conduct(run: Run) -> int | None:
    """Train until the run ends. Gives the epoch whose weights were restored, if any."""
    saving.check_savable(run)
    with ExitStack() as stack:
        stack.enter_context(modes_kept(run.estimator))
        modes = TrainingModes(run.estimator)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_reported(run))
        for source in (run.stream, *run.groups.values()):
            stack.enter_context(source)
        stack.callback(_let_go, run)
        with _located(run):
            fit(run, modes)
        if run.halt.signal is not None:
            logger.warning("interrupted after step %d%s", run.counters.step, _advice(run))
        return saving.restore_best(run) if run.finished else None


def _advice(run: Run) -> str:
    saved = run.keeper.session.chkpt_dir is not None and run.counters.step > 0
    return "; saved, so train() again or resume_latest=True goes on from here" if saved else ""


def _let_go(run: Run) -> None:
    run.update.release()
    run.tally.park()
    run.freezing.close()
    run.example = run.estimator._link.recorded = None


@contextmanager
def _located(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        counters = run.counters
        training = bool(run.history) and counters.row is None
        if not isinstance(error, TrainlibError):
            epoch = counters.epoch + (training and not run.finished)
            where = f"step {counters.step + 1}" if training else "evaluation"
            error.add_note(f"Raised in epoch {epoch}, {where}; {counters.step} steps had finished.")
        raise


@contextmanager
def _reported(run: Run) -> Iterator[None]:
    failure: BaseException | None = None
    run.keeper.write_rows(run.history, append=False)
    run.keeper.record(**_standing(run, "running"))
    try:
        with seeded(fold_in(run.counters.seed, "start", run.processes.rank), run.device):
            for hook in run.hooks("on_train_start"):
                hook()
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        failure = failure or run.halt.exception()
        run.keeper.record(**_standing(run, _ending(run, failure)))
        with ExitStack() as ending:  # Each runs even if another raises; the reporters go last.
            reporters = len(run.reporters)
            hooks = [c.on_train_end for c in (*run.reporters, *run.job.callbacks)]
            for hook in (*hooks[:reporters], *reversed(hooks[reporters:])):
                ending.callback(hook, run.job.trainer, failure)


def _ending(run: Run, failure: BaseException | None) -> str:
    if failure is not None:
        return "failed" if isinstance(failure, Exception) else "interrupted"
    if not run.finished:
        return "stopped"
    return "stopped early" if run.stagnant and not run.out_of_epochs else "finished"


def _standing(run: Run, state: str) -> dict[str, Any]:
    counters = run.counters
    return {
        "state": state,
        "epoch": counters.epoch,
        "step": counters.step,
        "best": run.scoreboard.bests,
    }


def facts_of(run: Run, estimator: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What a run was, for session.json and for reporters."""
    counters, device = run.counters, run.device
    rates = {"lr": counters.lr, "eps": counters.eps}
    built = [p for p in run.estimator.parameters() if not torch.nn.parameter.is_lazy(p)]
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {
        "estimator": estimator,
        "options": {**run.options.described(), **rates, **settings},
        "monitors": [monitor.name for monitor in run.scoreboard.monitors],
        "seed": counters.seed,
        "versions": {
            "trainlib": VERSION,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": f"{device}{name}",
        "processes": run.processes.size,
        "parameters": sum(parameter.numel() for parameter in built),
        "sizes": run.job.data.sizes(),
    }
