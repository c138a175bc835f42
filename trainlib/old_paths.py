"""Lets pickles that name a class by a module path of an earlier release open."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# For each module that is gone: its classes that a pickle may name, and where each is now.
_MOVED = {
    "dataset.arrays": {"ArrayDataset": "data.arrays.ArrayDataset"},
    "dataset.base": {"BatchedDataset": "data.dataset.BatchedDataset"},
    "dataset.columns": {"Column": "data.arrays.Column"},
    "dataset.joined": {"Joined": "data.source.ConcatSource"},
    "dataset.sequence": {"SequenceDataset": "data.sequence.SequenceDataset"},
    "dataset.sharded": {"ShardedDataset": "data.sharded.ShardedDataset"},
    "dataset.view": {"View": "data.dataset.DatasetView"},
    "dataset.windows": {"WindowDataset": "data.windows.WindowDataset"},
    "dataset.zipped": {"ZippedDataset": "data.combine.ZippedDataset"},
    "loop.monitor": {"Monitor": "options.Monitor"},
    "report.norms": {"LayerNorms": "callbacks.norms.LayerNorms"},
    "report.profiler": {"Profiler": "callbacks.profiler.Profiler"},
    "session.history": {"History": "checkpoint.history.History"},
    "session.store": {"Session": "checkpoint.sessions.Session"},
    "transform": {"Transform": "data.transforms.Transform"},
}


def install() -> None:
    """Unpickling imports `trainlib` first, and then finds these modules imported already."""
    packages: dict[str, dict[str, str]] = {name.partition(".")[0]: {} for name in _MOVED}
    for name, classes in (packages | _MOVED).items():
        module = ModuleType(f"trainlib.{name}")
        vars(module).update(__path__=[], __getattr__=partial(_moved_class, classes))
        sys.modules[module.__name__] = module


def _moved_class(classes: dict[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    module, _, new_name = classes[name].rpartition(".")
    return getattr(importlib.import_module(f"trainlib.{module}"), new_name)
