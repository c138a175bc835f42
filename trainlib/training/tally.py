"""Sums over a pass. Numbers stay on the device until someone reads them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.distributed.comm import Processes
from trainlib.estimator import Pooled
from trainlib.training import wholeset
from trainlib.tree import flattened, join, to_cpu

# Whose name it is: the trainer's, or one that the user gave.
LOSS, OWN, RECORDED, MEASURED = "a loss", "the trainer", "record", "metrics"
Term = tuple[str, float]
_MOST_UNREAD = 1024


class Tally:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._unread: list[tuple[Sequence[Term], Tensor]] = []
        self._functions: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._live: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self.park()
        self._unread.clear()
        self._owners: dict[str, str] = {}
        self._sums: dict[str, tuple[float, float]] = {}
        self._pieces: dict[str, list[Any]] = {}
        self.latest: dict[str, float] = {}

    def claim(self, name: str, owner: str) -> None:
        if self._owners.setdefault(name, owner) != owner:
            raise ValueError(
                f"{name!r} is a name from both {self._owners[name]} and {owner}; rename one"
            )

    def add_row(self, terms: Sequence[Term], row: Tensor) -> None:
        """`row` has a value for each claimed name and weight, and nothing may change it later."""
        self._unread.append((terms, row))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def add_values(self, values: Iterable[tuple[str, Any]], weight: float, owner: str) -> None:
        for name, value in values:
            if isinstance(value, Mapping):
                self.add_values(((f"{name}_{k}", v) for k, v in value.items()), weight, owner)
                continue
            self.claim(name, owner)
            if isinstance(value, Pooled):
                self._functions[name] = value.fn
                self._pieces.setdefault(name, []).append(to_cpu(value.tensors))
            elif wholeset.is_metric(value):
                self._metrics[name] = value
                self._live.add(name)
            elif weight:
                self.add_row([(name, weight)], _as_row(name, value))

    def _read(self) -> None:
        kinds: dict[Any, list[Tensor]] = {}
        for _, row in self._unread:
            kinds.setdefault((row.device, row.dtype), []).append(row)
        values = {kind: iter(torch.cat(rows).tolist()) for kind, rows in kinds.items()}
        # Added one by one in double precision, so that when they are read makes no difference.
        for terms, row in self._unread:
            for (name, weight), value in zip(terms, values[row.device, row.dtype], strict=False):
                total, weights = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = (total + value * weight, weights + weight)
        self._unread.clear()

    def park(self) -> None:
        """Take over the state of the metric objects, and reset them for another pass to use."""
        for name in sorted(self._live):
            self._pieces.setdefault(name, []).append(wholeset.state_of(self._metrics[name]))
        while self._live:
            self._metrics[self._live.pop()].reset()

    def results(self) -> dict[str, float]:
        """The values over all processes. The tally is left as it was."""
        merged = _merged(self.state_dict()["processes"])
        results: dict[str, float] = {}
        whole = self._whole_set_results(merged["pieces"]) if merged["pieces"] else {}
        owners = sorted(merged["owners"].items(), key=lambda pair: pair[1] != LOSS)
        for name, _ in owners:
            total, weight = merged["sums"].get(name, (0.0, 0.0))
            for key, value in [(name, total / weight)] if weight else whole.get(name, ()):
                if key in results or (key != name and key in merged["owners"]):
                    raise ValueError(f"{name!r} gives {key!r}, which is taken; rename one")
                results[key] = value
        losses = [results[name] for name, owner in owners if owner == LOSS and name in results]
        total_loss = {"loss": sum(losses)} if losses else {}
        return {**total_loss, **results, **merged["latest"], **total_loss}

    def _whole_set_results(self, pieces: Mapping[str, list[Any]]) -> dict[str, Any]:
        """Each is computed once, by the first process that has its function or object."""
        known = self._processes.gather([*self._functions, *self._metrics])
        earlier = {name for names in known[: self._processes.rank] for name in names}
        mine = {}
        for name in (name for name in pieces if name not in earlier):
            if name in self._functions:
                mine[name] = flattened(name, self._functions[name](*join(pieces[name])))
            elif name in self._metrics:
                mine[name] = wholeset.computed(name, self._metrics[name], pieces[name])
        return {
            name: pairs for each in self._processes.gather(mine) for name, pairs in each.items()
        }

    def state_dict(self) -> dict[str, Any]:
        self._read()
        self.park()
        own = {"owners": self._owners, "sums": self._sums, "pieces": self._pieces}
        return {"processes": self._processes.gather(_merged([{**own, "latest": self.latest}]))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, processes = state["processes"], self._processes
        if len(saved) == processes.size:
            saved = [saved[processes.rank]]
        elif not processes.is_main:
            saved = []
        own = _merged(saved)
        self._owners, self._sums, self._pieces, self.latest = own.values()


def _merged(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {"owners": {}, "sums": {}, "pieces": {}, "latest": {}}
    for state in states:
        merged["owners"].update(state["owners"])
        merged["latest"].update(state["latest"])
        for name, (total, weight) in state["sums"].items():
            before = merged["sums"].get(name, (0.0, 0.0))
            merged["sums"][name] = (before[0] + total, before[1] + weight)
        for name, pieces in state["pieces"].items():
            merged["pieces"].setdefault(name, []).extend(pieces)
    return merged


def _as_row(name: str, value: Any) -> Tensor:
    if isinstance(value, Real | np.bool_ | np.ndarray):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}; give a number, a one-element tensor, "
            "a torchmetrics object or Pooled"
        )
    if value.numel() != 1:
        raise ValueError(
            f"{name!r} has the shape {tuple(value.shape)}, not one element; take its mean, "
            "or use Pooled or torchmetrics for a result per class"
        )
    return value.detach().reshape(1).clone()
