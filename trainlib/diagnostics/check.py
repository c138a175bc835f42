"""`Trainer.check`: a rehearsal that finds the faults which would otherwise cost a night."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from trainlib.callback import Callback
from trainlib.checkpoint.history import brief
from trainlib.data.dataset import DatasetView
from trainlib.data.loading.inputs import DataInput
from trainlib.diagnostics.duplicates import duplicates
from trainlib.diagnostics.layers import layer_rows, output_shapes, shown_layers
from trainlib.diagnostics.lost_state import Comparison, Moment
from trainlib.diagnostics.probes import Probes
from trainlib.diagnostics.rehearsal import Rehearsal
from trainlib.diagnostics.samples import GeneratorBackup, sample
from trainlib.errors import SessionError, first_line, listed, logger
from trainlib.estimator import modules_in_eval_mode
from trainlib.model.batches import bind_trainer
from trainlib.optim.schedulers import Totals
from trainlib.reporting.report import Report
from trainlib.training.run import Run
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

_STEPS_PER_EPOCH, _EVAL_BATCHES = 4, 2
_ITEMS_COMPARED = 512
_TWO_EPOCHS = {"max_epochs": 2, "val_every": 1, "log_every_steps": 2}


class CheckReport(Report):
    """What `Trainer.check` has found. It prints as a table of the layers, and then its findings.

    Attributes:
        problems: A sentence for each fault. It is empty for a sound set-up.
    """

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._layers: list[list[str]] = []
        self._notes: list[str] = []

    def _rows(self) -> Sequence[Sequence[object]]:
        return self._layers

    def _remarks(self) -> Sequence[str]:
        problems = [f"Problem: {each}" for each in self.problems]
        return [*self._notes, *(problems or ["No problems found."])]

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        """A probe's batches are not the user's, so it is no fault if the model refuses them."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._notes.append(f"Not checked: {what} ({first_line(error)}).")


class _Watcher(Callback):
    """Notes what a rehearsal holds at its start and after each epoch, and what gets gradients."""

    def __init__(self, stop_after: int | None = None) -> None:
        self.moments: list[Moment] = []
        self.in_eval_mode: list[str] = []
        self.with_gradient: set[Tensor] = set()
        self.stepped: list[Optimizer] = []
        self._stop_after = stop_after

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        self.in_eval_mode = modules_in_eval_mode(trainer.estimator)
        self.moments.append(Moment.of(trainer))

    def on_gradients(self, trainer: Trainer[Any, Any], optimizer: Optimizer) -> None:
        self.stepped.append(optimizer)
        self.with_gradient.update(p for p in _parameters_of(optimizer) if p.grad is not None)

    def on_epoch_end(self, trainer: Trainer[Any, Any], row: Mapping[str, float]) -> None:
        if row["epoch"]:
            self.moments.append(Moment.of(trainer))
        if row["epoch"] == self._stop_after:
            trainer.stop()


def check(rehearsal: Rehearsal, writes_logs: bool, saves: bool) -> CheckReport:
    """`writes_logs` and `saves` tell whether the real run has those directories."""
    report, comm = CheckReport(), rehearsal.runner.comm
    with rehearsal(), ExitStack() as stack:
        scratch = comm.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
        data, overrides = _shortened(rehearsal)
        logs = f"{scratch}/tblog" if writes_logs or rehearsal.options.summary_writer else None
        run = rehearsal.new_run(watcher := _Watcher(), tblog_dir=logs)
        rehearsal.fit(run, data, overrides, **_TWO_EPOCHS)
        report._notes.append(_what_ran(run.trainer, data))
        _inspect(report, run, watcher, rehearsal, data)
        _check_data(report, rehearsal)
        at_break, at_end = watcher.moments[1], watcher.moments[-1]
        del run, watcher  # The next runs need their memory.
        with ExitStack() as tolerance:
            if not saves:
                tolerance.enter_context(report._checking("a save and a resume"))
            findings = report.problems if saves else report._notes  # No checkpoints, no resume.
            try:
                moments = _stopped_and_resumed(rehearsal, data, overrides, scratch, bool(logs))
            except SessionError as error:
                findings.append(f"A resume would fail ({error}).")
            else:
                is_exact = rehearsal.runner.device.type == "cpu"
                runs = Comparison(at_break, at_end, *moments, 0 if is_exact else 1e-4)
                _compare(report, runs, findings)
    if report.problems:
        more = f" (and {len(report.problems) - 1} more; print its result)"
        logger.warning("check: %s%s", report.problems[0], more * (len(report.problems) > 1))
    return report


def _shortened(rehearsal: Rehearsal) -> tuple[DataSplits, Overrides]:
    """Data for two short epochs. Schedulers are built as for the real run."""
    data, (steps, epochs) = rehearsal.data, rehearsal.totals
    train = sample(data.train, _STEPS_PER_EPOCH * rehearsal.options.accumulate)
    eval_sets = {label: sample(each, _EVAL_BATCHES) for label, each in data.eval_sets.items()}
    totals = Totals(steps and max(steps, 2 * _STEPS_PER_EPOCH + 2), epochs and max(epochs, 2))
    return data._replace(train=train, eval_sets=eval_sets), Overrides(totals)


def _what_ran(trainer: Trainer[Any, Any], data: DataSplits) -> str:
    groups = f", and evaluated {', '.join(data.eval_sets)}" if data.eval_sets else ""
    return f"Trained a copy for {trainer.step} steps on {trainer.device}{groups}."


def _inspect(
    report: CheckReport,
    run: Run,
    watcher: _Watcher,
    rehearsal: Rehearsal,
    data: DataSplits,
) -> None:
    assert run.state is not None
    trainer, estimator, optimizers = run.trainer, run.runner.estimator, run.state.optimizers
    labels = {
        each.optimizer: f"{each.name} ({each.kind})" if each.suffix else each.kind
        for each in optimizers
    }
    holders = {p: label for each, label in labels.items() for p in _parameters_of(each)}
    if watcher.in_eval_mode:
        report._notes.append(f"Kept in eval mode, being frozen: {listed(watcher.in_eval_mode, 6)}.")
    _check_parameters(report, trainer, watcher, labels)
    suffixes = [each.suffix for each in optimizers]
    probes = Probes(estimator, trainer.device, bind_trainer(rehearsal.batch_map, trainer), suffixes)
    with output_shapes(shown_layers(estimator)) as shapes, report._checking("the layers' shapes"):
        if mistake := probes.watch_loss(data.train).mistake:
            report.problems.append(mistake)
    report._layers = layer_rows(estimator, shapes, holders)
    _check_independence(report, probes, data)
    # Small batches give too few items, and a rare event in the inputs might be in none of them.
    given = rehearsal.data.train
    is_small = isinstance(given.data, DatasetView) and given.batch_size < _ITEMS_COMPARED
    inputs = sample(given, _ITEMS_COMPARED // given.batch_size) if is_small else data.train
    _check_inputs(report, probes, inputs)


def _check_inputs(report: CheckReport, probes: Probes, data: DataInput) -> None:
    with report._checking("whether the inputs vary"):
        names, are_all, items = probes.constant_inputs(data)
        if names and are_all:
            report.problems.append(
                f"The input of forward ({listed(names)}) is constant over {items} training items, "
                "so the model cannot tell them apart; look for an integer division or cast, a "
                "scaling by the wrong number, or a dataset that ignores its index."
            )
        elif names:  # A mask or a first state may well be.
            report._notes.append(f"Constant over {items} training items: {listed(names)}.")


def _check_data(report: CheckReport, rehearsal: Rehearsal) -> None:
    given, scored = rehearsal.data.train, rehearsal.data.eval_sets.get("val")
    if (whole := given.whole_dataset()) is None:
        return
    with report._checking("whether a transform has a generator of its own"):
        generators = GeneratorBackup([whole])
        whole.batch(range(min(len(whole), 8 if given.loader else given.batch_size)))
        if used := generators.used():
            report.problems.append(
                f"A transform or the dataset draws from a generator of its own ({used[0]}), which "
                "each worker repeats and a resume starts again. Draw from the global generators "
                "of torch, NumPy or random, which are seeded for each batch."
            )
    train, val = given.items(), None if scored is None else scored.items()
    if train is None or val is None or rehearsal.options.allow_overlap:
        return
    with report._checking("whether validation items are duplicates of training items"):
        found, compared = duplicates(train, val)
        # All of the training data is given as val_data on purpose, as to overfit it.
        if found and not len(found) == compared == len(train):
            report.problems.append(
                f"{len(found)} of {compared} validation items (at {listed(found, 4)}) are "
                "duplicates of training items, which flatters the score; drop the duplicates "
                "before the split, or keep them together with groups."
            )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _check_parameters(
    report: CheckReport,
    trainer: Trainer[Any, Any],
    watcher: _Watcher,
    labels: Mapping[Optimizer, str],
) -> None:
    trainable = {p: name for name, p in trainer.estimator.named_parameters() if p.requires_grad}
    held = {parameter for each in labels for parameter in _parameters_of(each)}
    if unheld := [name for parameter, name in trainable.items() if parameter not in held]:
        report.problems.append(
            f"No optimizer holds {listed(unheld, 6)}, so they never change; give them to one in "
            "optimizers, or freeze them with requires_grad_(False)."
        )
    stepping = {p for each in set(watcher.stepped) for p in _parameters_of(each)}
    if unreached := [
        n for p, n in trainable.items() if p in stepping and p not in watcher.with_gradient
    ]:
        report.problems.append(
            f"No gradient reached {listed(unreached, 6)} in {trainer.step} steps; look for a "
            "detach or an unused layer, or freeze them with requires_grad_(False)."
        )
    if not watcher.stepped:
        report.problems.append(f"No optimizer got a gradient in {trainer.step} steps.")
    for optimizer in labels.keys() - set(watcher.stepped) if watcher.stepped else []:
        report._notes.append(f"Not checked: optimizer {labels[optimizer]}, which did not step.")


def _check_independence(report: CheckReport, probes: Probes, data: DataSplits) -> None:
    scored = data.eval_sets.get("val") or data.eval_sets.get("train_eval") or data.train
    with report._checking("whether an item's output depends on other items"):
        if probes.mixes_items(scored):
            report.problems.append(
                "In eval mode, an item's output depends on the other items in its batch; look for "
                "a mean or softmax over axis 0, a view that should be a transpose, or an RNN or "
                "attention layer without batch_first=True."
            )
            return  # Every score would depend on the batches too.
    compares_items = False
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        compares_items = probes.watch_loss(data.train, few_items=True).compares_items
    with report._checking("whether the scores depend on the batch size"):
        for name, large, small, size in probes.scores_by_batching(scored):
            is_loss = name == "loss" or name.startswith("loss_")
            if is_loss and compares_items:
                report._notes.append(
                    f"{name} compares the items of a batch, so it varies with its size."
                )
                continue
            advice = "return a torchmetrics object or Pooled, which are computed over all items"
            if is_loss:
                advice = "if it is a mean over tokens or the like, count them in batch_weight"
            report.problems.append(
                f"{name} depends on how items fall into batches: the same items give "
                f"{_distinct(large, small)} in one batch and {_distinct(small, large)} in batches "
                f"of {size}; {advice}."
            )


def _distinct(value: float, other: float) -> str:
    return brief(value) if brief(value) != brief(other) else f"{value:.7g}"


def _stopped_and_resumed(
    rehearsal: Rehearsal, data: DataSplits, overrides: Overrides, scratch: str, logs: bool
) -> tuple[Moment, Moment, Moment]:
    """One copy when it has stopped; another when it has resumed from there, and at its end."""
    directories: dict[str, Any] = {
        "chkpt_dir": f"{scratch}/chkpt",
        "tblog_dir": f"{scratch}/resumed" if logs else None,
    }
    first, second = _Watcher(stop_after=1), _Watcher()
    rehearsal.fit(rehearsal.new_run(first, **directories), data, overrides, **_TWO_EPOCHS)
    stopped = first.moments[-1]
    del first
    run = rehearsal.new_run(second, **directories)
    rehearsal.fit(run, data, overrides, **_TWO_EPOCHS, resume_latest=True)
    return stopped, second.moments[0], second.moments[-1]


def _compare(report: CheckReport, runs: Comparison, findings: list[str]) -> None:
    if runs.weights_differ():
        findings.append(
            "A resumed run ends with other weights than an unbroken one; look for state outside "
            "the estimator and the callbacks, as in a global variable, a closure or a scheduler."
        )
    if runs.is_repeatable():
        report._notes.append("Saved another copy, resumed it, and compared the two runs.")
    else:
        report._notes.append("Saved and resumed, but not compared: two runs from one seed differ.")
