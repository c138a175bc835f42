"""`Trainer.benchmark`: the time of a step under each setting that the device has."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainlib.callback import Callback
from trainlib.data.dataset import DatasetView
from trainlib.diagnostics.rehearsal import Rehearsal
from trainlib.diagnostics.samples import sample
from trainlib.errors import first_line
from trainlib.reporting.report import Report
from trainlib.step.compiler import Compiler
from trainlib.training.state import Overrides
from trainlib.utils.devices import bf16_support, has_streams

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

WINDOW_SECONDS = 0.25
_WINDOWS = 4
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 7
_FIRST_STEPS = 6  # They are not timed, and their losses are compared.
_KEPT_BATCHES = 16  # Of an iterable.
_LEAST_GAIN = 1.03  # Less than this is noise, and the plainer setting is advised.
_MOST_LOSS_DIFFERENCE = 0.1
_OF_WORKERS = ("prefetch_factor", "persistent_workers", "timeout")
_PLAIN = {"precision": "fp32", "channels_last": False, "compile": "auto"}


@dataclass(eq=False)
class _Trial:
    """One combination of settings, and what was measured of it."""

    settings: dict[str, Any]
    num_workers: int
    seconds: float = math.nan
    losses: list[float] = field(default_factory=list)
    compile_seconds: float = 0.0
    error: str | None = None
    compiler: Compiler | None = None  # Kept between rounds, with its graphs.

    def loss_difference(self, plain: _Trial) -> float:
        """The mean over the first steps, relative to the plain run's loss."""
        gap = sum(abs(a - b) for a, b in zip(self.losses, plain.losses, strict=False))
        return math.nan if self.error else gap / (sum(map(abs, plain.losses)) or 1.0)

    def is_faithful(self, plain: _Trial) -> bool:
        return self.loss_difference(plain) <= _MOST_LOSS_DIFFERENCE

    def beats(self, other: _Trial, plain: _Trial) -> bool:
        return self.is_faithful(plain) and self.seconds * _LEAST_GAIN < other.seconds

    def break_even(self, eager: _Trial) -> float:
        """The steps after which its compiling has paid for itself."""
        gain = eager.seconds - self.seconds
        return self.compile_seconds / gain if gain > 0 else math.inf


class Timings(Report):
    """What `Trainer.benchmark` has measured.

    Attributes:
        fastest: Keywords for `Trainer`: `precision`, `channels_last` and `compile`.
        num_workers: The fastest, for `dataloader_kwargs`.
        trials: For each one tried, those four settings, `seconds` for a step, `loss_difference`
            from fp32 as a fraction, `compile_seconds` and `error`.
    """

    def __init__(self, trials: Sequence[_Trial], best: _Trial, remarks: Sequence[str]) -> None:
        self.fastest, self.num_workers = dict(best.settings), best.num_workers
        self.trials = [
            {**each.settings, "num_workers": each.num_workers, "seconds": each.seconds}
            | {"loss_difference": each.loss_difference(trials[0]), "error": each.error}
            | {"compile_seconds": each.compile_seconds}
            for each in trials
        ]
        self._trials, self._best, self._notes = trials, best, remarks

    def _rows(self) -> Sequence[Sequence[object]]:
        plain = self._trials[0]
        rows = [["settings", "step", "speed", "loss differs by"]]
        for each in self._trials:
            figures = [f"{each.seconds * 1e3:,.2f} ms", f"{plain.seconds / each.seconds:.2f}x"]
            figures.append(f"{each.loss_difference(plain):.2%}")
            rows.append([self._label(each), *(["failed", "", ""] if each.error else figures)])
        return rows

    def _label(self, trial: _Trial) -> str:
        changed = {key: value for key, value in trial.settings.items() if value != _PLAIN[key]}
        if trial.num_workers != self._trials[0].num_workers:
            changed["num_workers"] = trial.num_workers
        return ", ".join(f"{key}={value!r}" for key, value in changed.items()) or "the defaults"

    def _remarks(self) -> Sequence[str]:
        failures = [f"{self._label(each)}: {each.error}" for each in self._trials if each.error]
        speed = self._trials[0].seconds / self._best.seconds
        gain = "" if self._best is self._trials[0] else f", at {speed:.2f} times the speed"
        return [*failures, *self._notes, f"Fastest: {self._label(self._best)}{gain}."]


class _Clock(Callback):
    """Notes the first losses, and then times a few windows of steps."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.windows: list[float] = []
        self._started, self._steps = 0.0, 0

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        self._steps += 1
        if len(self.losses) < _FIRST_STEPS:
            names = ["loss"] if "loss" in values else [n for n in values if n.startswith("loss_")]
            self.losses.append(sum(float(values[name].detach()) for name in names))
        elif perf_counter() - self._started < WINDOW_SECONDS:
            return
        else:
            self.windows.append((_now(trainer.device) - self._started) / self._steps)
            if trainer.is_main and len(self.windows) == _WINDOWS:
                trainer.stop()
        self._started, self._steps = _now(trainer.device), 0


def _now(device: torch.device) -> float:
    if has_streams(device):
        torch.accelerator.synchronize(device)
    return perf_counter()


def benchmark(rehearsal: Rehearsal) -> Timings:
    with rehearsal():
        workers = rehearsal.options.dataloader_kwargs.get("num_workers", 0)
        trials = [_Trial(settings, workers) for settings in _eager_settings(rehearsal)]
        plain = trials[0]
        best = _race(rehearsal, plain, trials[1:], plain)
        if others := [_Trial(best.settings, n) for n in _worker_counts(rehearsal, workers)]:
            trials += others
            best = _race(rehearsal, best, others, plain)
        trials.append(compiled := _Trial({**best.settings, "compile": True}, best.num_workers))
        _race(rehearsal, best, [compiled], plain)
        compiled.compiler = None
    remarks, steps = [], rehearsal.totals.total_steps
    if compiled.beats(best, plain):
        even = compiled.break_even(best)
        planned = "" if steps is None else f"; this run has {steps:,}"
        remarks.append(
            f"Compiling took {compiled.compile_seconds:.0f} s, and pays for itself after "
            f"{even:,.0f} steps{planned}."
        )
        best = compiled if steps is None or even < steps else best
    return Timings(trials, best, remarks)


def _race(rehearsal: Rehearsal, holder: _Trial, rivals: list[_Trial], plain: _Trial) -> _Trial:
    """Set the rivals' times, and give the first trial that no later one beats.

    A machine's speed wanders by more than settings differ. So the trials take turns, and a rival's
    time is the holder's times the ratio of their medians. A trial that is clearly slower drops out.
    """
    times: dict[_Trial, list[float]] = {trial: [] for trial in [holder, *rivals]}
    running = list(times)
    for number in range(1, _MOST_ROUNDS + 1):
        for trial in running if number % 2 else reversed(running):
            times[trial].append(_measure(rehearsal, trial, may_fail=trial is not holder))
        running = [trial for trial in running if trial is holder or trial.is_faithful(plain)]
        if number >= _LEAST_ROUNDS:
            limit = min((max(times[trial]) for trial in running), default=0)
            running = [trial for trial in running if min(times[trial]) <= limit]
        if len(running) < 2:
            break
    if math.isnan(holder.seconds):
        holder.seconds = statistics.median(times[holder])
    best, scale = holder, holder.seconds / statistics.median(times[holder])
    for rival in rivals:
        rival.seconds = math.nan if rival.error else scale * statistics.median(times[rival])
        best = rival if rival.beats(best, plain) else best
    return best


def _eager_settings(rehearsal: Rehearsal) -> list[dict[str, Any]]:
    """The plainest come first."""
    estimator, device = rehearsal.runner.estimator, rehearsal.runner.device
    precisions = ["fp32", "bf16"] if bf16_support(device) == "native" else ["fp32"]
    if device.type != "cpu":
        precisions.append("fp16")
    has_images = any(hasattr(each, "kernel_size") for each in estimator.modules())
    layouts = (False, True) if has_images else (False,)
    return [{**_PLAIN, "precision": p, "channels_last": c} for p in precisions for c in layouts]


def _worker_counts(rehearsal: Rehearsal, current: int) -> list[int]:
    """None for arrays, which workers only slow down, nor for a loader of the user's own."""
    data = rehearsal.data.train.data
    if not isinstance(data, DatasetView):
        return []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = rehearsal.runner.comm.on_main(lambda: cores or 1)
    counts = [0] if data._is_plain_gather() else [0, min(2, most), min(8, most)]
    return sorted(set(counts) - {current})


def _measure(rehearsal: Rehearsal, trial: _Trial, may_fail: bool) -> float:
    """The seconds of a step, as the main rank has timed it."""
    train, clock = rehearsal.data.train, _Clock()
    if not isinstance(train.data, DatasetView):
        train = sample(train, _KEPT_BATCHES)
    elif trial.num_workers != train.dataloader_kwargs.get("num_workers", 0):
        kept = {k: v for k, v in train.dataloader_kwargs.items() if k not in _OF_WORKERS}
        train = train._replace(dataloader_kwargs={**kept, "num_workers": trial.num_workers})
    data = rehearsal.data._replace(train=train, eval_sets={}, monitors=[])
    try:
        run = rehearsal.new_run(clock, steps_only=True, **trial.settings)
        run.compiler = trial.compiler or run.compiler
        endless = Overrides(with_schedulers=False)  # It may go on for longer than they do.
        rehearsal.fit(run, data, endless, steps_per_epoch=2**40, max_epochs=1, on_nonfinite="skip")
    except Exception as error:
        if not may_fail:
            raise
        trial.error = f"{type(error).__name__}: {first_line(error)}"
        return math.nan
    is_first, compiler = not trial.losses, run.compiler
    if compiler is not None and compiler.has_given_up:
        trial.error = "the step cannot be compiled"
    seconds, losses, compile_seconds = rehearsal.runner.comm.on_main(
        lambda: (
            statistics.median(clock.windows),
            clock.losses,
            compiler.seconds if compiler else 0,
        )
    )
    if is_first:
        trial.losses, trial.compile_seconds, trial.compiler = losses, compile_seconds, compiler
    return seconds
