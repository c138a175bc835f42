"""`Trainer.find_lr`: the range test of Smith (2017), in which the rate rises at every step."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainlib.callback import Callback
from trainlib.checkpoint.history import brief
from trainlib.data.dataset import DatasetView
from trainlib.diagnostics.rehearsal import Rehearsal
from trainlib.diagnostics.samples import sample
from trainlib.errors import check_count, check_number
from trainlib.estimator import Estimator
from trainlib.optim.optimizers import build_optimizers
from trainlib.reporting.plot import finished, new_figure
from trainlib.reporting.report import Report
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from trainlib.trainer import Trainer


class RangeTest(Report):
    """What `Trainer.find_lr` has measured. It ends early if the loss diverges.

    Attributes:
        rates: The `lr` of each step.
        losses: The training loss of each step.
        suggestion: A rate to train at, or None if the loss never fell.
    """

    def __init__(self, rates: list[float], losses: list[float], untrained: list[float]) -> None:
        """`untrained` has the losses of the same batches with no training, or is empty."""
        self.rates, self.losses = rates, losses
        if untrained:
            self._smooth, start = _paired_fall(losses, untrained)
        else:
            self._smooth = _smoothed(losses)
            start = _start_of_fall(losses, self._smooth)
        self.suggestion = None if start is None else _suggestion(rates, self._smooth, start)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the loss against the rate, and save the picture at `path` if that is given."""
        figure = new_figure("find_lr's plot", (6.0, 4.0))
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="training loss")
        axes.plot(self.rates, self.losses, ".", color="C0", alpha=0.4, label="each step")
        axes.plot(self.rates, self._smooth, color="C0", label="smoothed")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="C1", label=f"suggestion {self.suggestion:g}")
            low = min(each for each in self.losses if math.isfinite(each))
            fall = self._smooth[0] - low  # The divergence would flatten all the rest.
            axes.set_ylim(low - 0.1 * fall, self._smooth[0] + 0.5 * fall)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
        return finished(figure, path)

    def _rows(self) -> Sequence[Sequence[object]]:
        shown = np.unique(np.linspace(0, len(self.rates) - 1, 16).round().astype(int))
        return [["lr", "loss"], *([f"{self.rates[i]:.1e}", brief(self._smooth[i])] for i in shown)]

    def _remarks(self) -> Sequence[str]:
        if self.suggestion is None:
            return ["The loss never fell, so there is no suggestion. Try check(), or other limits."]
        return [f"Suggestion: lr={self.suggestion:g}"]


def _smoothed(losses: Sequence[float]) -> list[float]:
    """Medians over a centred window, which neither lag nor follow a single spike."""
    values = np.nan_to_num(losses, nan=math.inf, posinf=math.inf)
    reach = max(1, len(values) // 40)
    return [float(np.median(values[max(0, i - reach) : i + reach + 1])) for i in range(len(values))]


def _start_of_fall(losses: list[float], smooth: list[float]) -> float | None:
    """The first loss; None unless it fell by much more than it varies from step to step."""
    lowest = int(np.argmin(smooth))
    falling = [each for each in losses[: lowest + 1] if math.isfinite(each)]
    if len(falling) < 2:
        return None
    start = float(np.median(falling[: max(2, len(losses) // 20)]))
    noise = float(np.median(np.abs(np.diff(falling))))
    return start if start - smooth[lowest] > max(3 * noise, 0.01 * abs(start)) else None


def _paired_fall(losses: list[float], untrained: list[float]) -> tuple[list[float], float | None]:
    """The smoothed losses without their batches' own part, and their start if they surely fell."""
    start = float(np.nanmean(untrained))
    changes = np.nan_to_num(np.subtract(losses, untrained[: len(losses)]), nan=math.inf)
    reach = max(2, len(changes) // 12)
    windows = [changes[max(0, i - reach) : i + reach + 1] for i in range(len(changes))]
    with np.errstate(all="ignore"):
        means = [float(each.mean()) for each in windows]
        best = windows[int(np.nanargmin(means))]
        error = best.std() / math.sqrt(len(best))
    has_fallen = -best.mean() > max(2.5 * error, 0.01 * abs(start))
    return [start + each for each in means], start if has_fallen else None


def _suggestion(rates: list[float], smooth: list[float], start: float) -> float:
    """Midway, on a log scale, between where the loss has fallen halfway and where it is lowest."""
    halfway = lowest = int(np.nanargmin(smooth))
    while halfway and smooth[halfway - 1] <= (start + smooth[lowest]) / 2:
        halfway -= 1
    return float(f"{math.sqrt(rates[halfway] * rates[lowest]):.2g}")


class _Sweep(Callback):
    """Sets each step's rate, notes its loss, and stops when that has diverged."""

    def __init__(
        self, rates: list[float], ratios: list[list[float | None]], may_diverge: bool
    ) -> None:
        """`ratios` has each group's rate over `lr`, or None for a group that keeps its own."""
        self.losses: list[float] = []
        self._rates, self._ratios, self._may_diverge = rates, ratios, may_diverge

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        self._set_rate(trainer)

    def on_step_log(self, trainer: Trainer[Any, Any], point: Mapping[str, float]) -> None:
        self.losses.append(point.get("step/loss", math.nan))
        if len(self.losses) == len(self._rates) or self._has_diverged():
            trainer.stop()
        else:
            self._set_rate(trainer)

    def _set_rate(self, trainer: Trainer[Any, Any]) -> None:
        for optimizer, ratios in zip(trainer.optimizers, self._ratios, strict=True):
            for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
                if ratio is not None:
                    group["lr"] = ratio * self._rates[len(self.losses)]

    def _has_diverged(self) -> bool:
        finite = [each for each in self.losses[:5] if math.isfinite(each)]
        if len(self.losses) < 8 or not finite or not self._may_diverge:
            return False
        limit = max(finite) + abs(max(finite))
        return not any(each <= limit for each in self.losses[-3:])


def find_lr(rehearsal: Rehearsal, min_lr: float, max_lr: float, steps: int) -> RangeTest:
    if not 0 < check_number("min_lr", min_lr) < check_number("max_lr", max_lr):
        raise ValueError(f"min_lr must be above 0 and below max_lr, not {min_lr} and {max_lr}")
    rates: list[float] = np.geomspace(min_lr, max_lr, check_count("steps", steps, 10)).tolist()
    with rehearsal():
        data = rehearsal.data._replace(eval_sets={}, monitors=[])
        if not isinstance(data.train.data, DatasetView):
            data = data._replace(train=sample(data.train, steps * rehearsal.options.accumulate))
        losses = _losses_at(rates, rehearsal, data)
        found = RangeTest(rates := rates[: len(losses)], losses, [])
        if found.suggestion is None and all(map(math.isfinite, losses[:5])):
            # Small batches differ by more than the loss falls, so each is set against itself.
            untrained = _losses_at([0.0] * len(rates), rehearsal, data, may_diverge=False)
            found = RangeTest(rates, losses, untrained)
    return found


def _losses_at(
    rates: list[float], rehearsal: Rehearsal, data: DataSplits, may_diverge: bool = True
) -> list[float]:
    """Train a copy for a step at each rate. Every call gets the same batches."""
    ratios: list[list[float | None]] = []
    run = rehearsal.new_run(sweep := _Sweep(rates, ratios, may_diverge), steps_only=True)
    ratios += _ratios_to_lr(
        run.runner.estimator, rehearsal.options.lr or 1e-3, rehearsal.options.eps
    )
    one_epoch = {"steps_per_epoch": len(rates) + 1, "max_epochs": 1}
    rehearsal.fit(
        run,
        data,
        Overrides(with_schedulers=False),
        **one_epoch,
        log_every_steps=1,
        on_nonfinite="skip",
        ema_decay=None,
    )
    return sweep.losses


def _ratios_to_lr(estimator: Estimator[Any], lr: float, eps: float) -> list[list[float | None]]:
    """Groups with a fixed rate keep it, unless all have one: then they follow the first."""

    def rates_at(given: float) -> list[list[float]]:
        built = build_optimizers(estimator, given, eps).values()
        return [[float(group.get("lr") or 0) for group in each.param_groups] for each in built]

    rates, halved = rates_at(lr), rates_at(lr / 2)
    if rates != halved:
        return [
            [None if rate == half else rate / lr for rate, half in zip(*pair, strict=True)]
            for pair in zip(rates, halved, strict=True)
        ]
    if not rates[0][0]:
        raise ValueError("the first optimizer has no learning rate for find_lr to vary")
    return [[rate / rates[0][0] for rate in own] for own in rates]
