"""Refuse a number from `metrics`, or a monitored one from `record`, that is no mean over items."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainlib.attributes.object_backup import ObjectBackup
from trainlib.attributes.preserve import preserve_module_state
from trainlib.estimator import PATH_END
from trainlib.metrics.mean_test import MeanTest, Sample
from trainlib.metrics.objects import metric_objects_kept
from trainlib.utils.tree import HALF_DTYPES


class MeanProbe:
    """Tests each number once, and again in later passes until it has been seen to vary.

    An untrained model may predict one class, which makes an F1 a constant and a precision a mean.
    So what was cleared before the first step is tested once more after it.

    Attributes:
        over_items: The numbers that are means over items, where `batch_weight` counts otherwise.
    """

    def __init__(self, monitored: Collection[str] = ()) -> None:
        """`monitored` are the columns that decide something, such as "val/f1"."""
        self.monitored = {column.rpartition("/")[2] for column in monitored}
        self.over_items: set[str] = set()
        self._tested: set[str] = set()
        self._cleared: set[str] = set()

    def doubted(self, values: Mapping[str, Any], are_recorded: bool = False) -> dict[str, Any]:
        """Those of a batch's numbers that are yet to be cleared."""
        return {
            name: value
            for name, value in values.items()
            if name not in self._cleared
            and (not are_recorded or name.rpartition(PATH_END)[2] in self.monitored)
        }

    def check(
        self,
        samples: list[Sample],
        make_test: Callable[[set[str]], MeanTest],
    ) -> None:
        """Raise for a number in `samples` that is no mean."""
        found: dict[str, set[str]] = {}
        for sample in samples:
            for name, value in sample.values.items():
                found.setdefault(name, set()).add(repr(value))
        names = {n for n, values in found.items() if len(values) > 1 or n not in self._tested}
        if not names:
            return
        verdict = make_test(names)(samples, names)
        self.over_items |= verdict.over_items
        self._tested |= names
        self._cleared |= verdict.cleared | self.over_items
        # One that varies in the pass, but not in the test, would otherwise be tried for ever.
        self._cleared |= {name for name in names if len(found[name]) > 1}
        for name, gap in sorted(verdict.faults.items()):
            raise ValueError(
                f"{gap.describe(name.rpartition(PATH_END)[2])}. For an F1, an AUC or an RMSE, give "
                "Pooled(function, *tensors) or a torchmetrics object. If it is a mean over "
                "something else, return that count from batch_weight. If it is meant to depend on "
                "its batch, give BatchMean(value)"
            )


def rounding_of(model: nn.Module, device: torch.device) -> float:
    """The relative change in a model's results that another batch size may cause."""
    if any(parameter.dtype in HALF_DTYPES for parameter in model.parameters()):
        return 3e-2
    return 1e-4 if device.type == "cpu" else 3e-3  # A GPU may compute in TensorFloat-32.


@contextmanager
def on_trial(model: nn.Module, objects: ObjectBackup | None = None) -> Iterator[None]:
    """A block that leaves no mark on a model, nor on what its code can reach.

    Several blocks in a row may share one backup of the `objects`.
    """
    objects = objects or ObjectBackup(model)
    try:
        with preserve_module_state(model), metric_objects_kept(model):
            yield
    finally:
        objects.restore()
