"""One pass over some data with no update: a score, or predictions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainlib.data.stream import Batch
from trainlib.distributed.comm import Processes
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator
from trainlib.rng import fold_in, seeded
from trainlib.runtime.modes import modes_kept
from trainlib.training.feed import Feed, Weighted
from trainlib.training.losses import Caller, Turns
from trainlib.training.tally import LOSS, MEASURED, RECORDED, Tally
from trainlib.tree import join, map_tensors, to_cpu


@contextmanager
def evaluating(estimator: Estimator[Any], strategy: Strategy, seed: int) -> Iterator[None]:
    """Eval mode, no gradients, and the same random numbers each time, all put back afterwards."""
    link, recorded = estimator._link, estimator._link.recorded
    stream = seeded(fold_in(seed, "evaluate", strategy.processes.rank), strategy.placement.device)
    with modes_kept(estimator), stream, torch.no_grad(), strategy.gathered():
        estimator.eval()
        link.recorded = None
        try:
            yield
        finally:
            link.recorded = recorded


@dataclass
class Evaluation:
    """Runs inside `evaluating`. `suffixes` tells the optimizers' losses apart."""

    caller: Caller
    feed: Feed
    processes: Processes
    suffixes: Callable[[], Sequence[str]]

    def score(
        self,
        batches: Iterable[Batch],
        label: str,
        losses: bool = True,
        first: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> dict[str, float]:
        tally, count = Tally(self.processes), 0
        tally.claim("loss", LOSS)
        try:
            for count, batch in enumerate(batches, 1):
                weighted = self.feed(batch)
                if losses:
                    self._add_losses(weighted, tally)
                self._add_metrics(weighted, tally)
                if count == 1 and first is not None:
                    first(weighted.kwargs)
            self._check_not_empty(count, label)
            return tally.results()
        finally:
            tally.park()

    def _add_losses(self, batch: Weighted, tally: Tally) -> None:
        link = self.caller.estimator._link
        link.recorded = []
        result = self.caller.losses(batch.kwargs, lambda: len(self.suffixes()))
        if isinstance(result, Turns):
            with closing(result) as turns:
                result = [turns.next() for _ in self.suffixes()]
                turns.finish()
        named = (
            zip(self.suffixes(), result, strict=True)
            if isinstance(result, list)
            else [("", result)]
        )
        present = [(f"loss{suffix}", loss) for suffix, loss in named if loss is not None]
        tally.add_values(present, batch.weight, LOSS)
        recorded, link.recorded = link.recorded, None
        tally.add_values(recorded, batch.weight, RECORDED)

    def _add_metrics(self, batch: Weighted, tally: Tally) -> None:
        values = self.caller.call("metrics", batch.kwargs)
        if not isinstance(values, Mapping):
            raise TypeError(f"metrics must return a mapping of names, not {type(values).__name__}")
        tally.add_values(values.items(), batch.weight, MEASURED)

    def _check_not_empty(self, count: int, label: str) -> None:
        if not self.processes.sum([count])[0]:
            raise ValueError(f"{label} gave no batch")

    def output(self, data: Any) -> Any:
        output = to_cpu(self.caller.call("forward", self.feed.kwargs(data)))
        low = self.caller.precision.dtype

        def widened(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype is low else tensor

        return output if low is None else map_tensors(widened, output)

    def predict(self, batches: Iterable[Batch]) -> Any:
        outputs = [self.output(batch.data) for batch in batches]
        self._check_not_empty(len(outputs), "the data")
        return join([output for each in self.processes.gather(outputs) for output in each])
