"""The training loop."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch

from trainlib.arguments import overrides
from trainlib.callback import Callback
from trainlib.data.stream import Batch, IndexedStream
from trainlib.estimator import Estimator
from trainlib.rng import fold_in, seeded
from trainlib.runtime.modes import TrainingModes
from trainlib.runtime.spans import span
from trainlib.training import saving
from trainlib.training.evaluation import Evaluation, evaluating
from trainlib.training.losses import Caller
from trainlib.training.outcome import Outcome, reserve_names
from trainlib.training.run import Run


def fit(run: Run, modes: TrainingModes) -> None:
    if not run.history:
        finish_epoch(run, {"epoch": 0, "step": 0})
    while not run.finished and not agree_to_halt(run):
        if run.counters.row is None:
            with run.random.active():  # No wider, so that a hook's save holds the right state.
                train_epoch(run, modes)
        if run.counters.row is not None:
            finish_epoch(run, dict(run.counters.row))
    saving.save_once(run)


def train_epoch(run: Run, modes: TrainingModes) -> None:
    """Take steps until the epoch is full or the run must halt."""
    counters, every = run.counters, run.options.chkpt_every_steps
    hooks = run.hooks("on_step_end")
    # Processes vote while they reduce gradients. A hook may ask to stop after that.
    vote_again = run.processes.size == 1 or any(
        overrides(callback, Callback, "on_step_end") for callback in run.job.callbacks
    )
    while not (counters.epoch_full or run.out_of_steps):
        if run.halt.decided:
            return
        if every and counters.mid_epoch and counters.step % every == 0:
            saving.save_once(run)
        modes.refresh()
        outcome = take_step(run)
        if outcome is not None and hooks:
            values = outcome.values()
            for hook in hooks:
                hook(values)
        if vote_again:
            agree_to_halt(run)
    close_training(run)


def finish_epoch(run: Run, row: dict[str, float]) -> None:
    """Evaluate, score, report and save. A signal leaves the whole of it to the next call."""
    counters, options, started = run.counters, run.options, perf_counter()
    due = counters.epoch % options.val_every == 0 or run.out_of_epochs or run.out_of_steps
    if due and not evaluate_groups(run, row):
        return
    # Hooks draw from a stream of their own, so that they never change what is learnt.
    with seeded(fold_in(counters.seed, "hooks", counters.epoch, run.processes.rank), run.device):
        if counters.epoch:
            row["time/epoch"] += perf_counter() - started
        if due:
            row = score(run, row)
        run.history._append(row)
        counters.row = None
        if counters.epoch and counters.before_cut is None:
            run.schedules.after_epoch(row)
        run.show_progress()
        run.keeper.write_rows([row], append=True)
        for hook in run.hooks("on_epoch_end"):
            hook(row)
    saving.save_if_best(run)
    every, every_steps = options.chkpt_every, options.chkpt_every_steps
    if (every and counters.epoch % every == 0) or (
        every_steps and counters.step % every_steps == 0
    ):
        saving.save_once(run)


def agree_to_halt(run: Run) -> bool:
    run.halt.decide(run.processes.sum(run.halt.votes()))
    return run.halt.decided


def take_step(run: Run) -> Outcome | None:
    """Read a step's batches and update. None if ready-made batches turn out to have ended."""
    counters, feed, started = run.counters, run.job.feed, perf_counter()
    turn, length = run.stream.cursor.turn, run.options.steps_per_epoch
    with span("trainlib.data"):
        step = run.stream.take()
        if step is None:
            counters.epoch_full = length is None and counters.mid_epoch
            return None
        batches = [feed(batch) for batch in step.batches]
    counters.data_seconds += perf_counter() - started
    total: float | None = step.items if feed.counts_items else None
    if total is None:
        (total,) = run.processes.sum([sum(batch.weight for batch in batches)])
    outcome = run.update(batches, total)
    account(run, outcome)
    if counters.step == 0 and batches:
        run.example = batches[0].kwargs
    run.stream.cursor = step.after
    run.estimator._link.step = counters.step = counters.step + 1
    in_epoch = counters.step - counters.epoch_start
    counters.epoch_full = step.after.turn > turn if length is None else in_epoch >= length
    counters.seconds += perf_counter() - started
    return outcome


def account(run: Run, outcome: Outcome) -> None:
    """Whatever follows from an update: sums, schedules, buffers and the average."""
    outcome.count(run.tally, run.processes.size)
    for share in outcome.shares:
        optimizer = share.slot.optimizer
        if (rate := optimizer.param_groups[0].get("lr")) is not None:
            run.tally.latest[f"lr{share.slot.suffix}"] = float(rate)
        if share.applied:
            run.schedules.after_update(optimizer)
    if run.processes.size > 1:
        run.processes.broadcast(run.estimator.buffers())
    if run.average is not None:
        run.average.update()


def close_training(run: Run) -> None:
    """Turn the epoch's sums into the training columns of its row."""
    counters = run.counters
    run.guard.check()
    if not counters.epoch_full and isinstance(run.stream, IndexedStream):
        kept = {"tally": run.tally.state_dict(), "scoreboard": run.scoreboard.state_dict()}
        counters.before_cut = {**kept, "epoch_start": counters.epoch_start}
    row: dict[str, float] = {"epoch": counters.epoch + 1, "step": counters.step}
    row |= {f"train/{name}": value for name, value in run.tally.results().items()}
    row |= {"time/epoch": counters.seconds, "time/data": counters.data_seconds}
    if run.device.type == "cuda":
        row["memory/peak_mib"] = torch.cuda.max_memory_allocated(run.device) / 2**20
    run.tally.clear()
    reserve_names(run.tally, run.slots)
    counters.epoch, counters.row = counters.epoch + 1, row
    counters.epoch_start, counters.epoch_full = counters.step, False
    counters.seconds = counters.data_seconds = 0.0
    run.show_progress()
    if counters.before_cut is None:
        run.estimator.epoch_step()
    if run.average is not None:
        run.average.mirror()


def evaluate_groups(run: Run, row: dict[str, float]) -> bool:
    """Add every group's columns to `row`. False if a signal came first."""
    models: list[tuple[str, Estimator[Any], Iterable[Batch]]]
    models = [(label, run.estimator, batches) for label, batches in run.groups.items()]
    if run.average is not None and "val" in run.groups:
        models.insert(1, ("val_ema", run.average.model, run.groups["val"]))
    suffixes, writer = [slot.suffix for slot in run.slots], run.job.trainer.writer
    for label, model, batches in models:
        caller = Caller(model, run.job.precision)
        evaluation = Evaluation(caller, run.job.feed, run.processes, suffixes.copy)
        losses = label != "train_eval" or run.options.eval_train == "all"
        write = (
            None if writer is None else partial(_write, caller, writer, run.counters.step, label)
        )
        scores = {}
        with evaluating(model, run.strategy, run.counters.seed), _unless_cut_short(run):
            scores = evaluation.score(_until_signal(run, batches), repr(label), losses, write)
        if agree_to_halt(run) and run.halt.signal is not None:
            return False
        for name, value in scores.items():
            if f"{label}/{name}" in row:
                raise ValueError(f"two groups give the column {f'{label}/{name}'!r}; rename one")
            row[f"{label}/{name}"] = value
    return True


def _write(caller: Caller, writer: Any, step: int, label: str, batch: Mapping[str, Any]) -> None:
    if overrides(caller.estimator, Estimator, "epoch_write"):
        with seeded(0, next(caller.estimator.parameters()).device):  # Leaves the score alone.
            caller.call("epoch_write", batch, writer, step, label)


@contextmanager
def _unless_cut_short(run: Run) -> Iterator[None]:
    """A metric may refuse the few items read before a signal, and that must not cost the save."""
    try:
        yield
    except Exception:
        if run.halt.received is None or run.processes.size > 1:
            raise


def _until_signal(run: Run, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        if run.halt.received is not None:
            return


def score(run: Run, row: dict[str, float]) -> dict[str, float]:
    for hook in run.hooks("on_evaluate"):
        hook(row)
    run.scoreboard.complete(row)
    for name, value in row.items():
        if not isinstance(name, str) or not hasattr(value, "__float__"):
            raise TypeError(f"a row holds numbers by name, not {name!r}: {value!r}")
    row = {k: v if k in ("epoch", "step") else float(v) for k, v in row.items()}
    row = run.processes.on_main(lambda: row)  # Hooks may differ; the decisions must not.
    run.schedules.check(row)
    run.scoreboard.observe(row)
    return row
