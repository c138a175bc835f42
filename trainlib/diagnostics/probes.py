"""Run a model on a few chosen batches, to see how its results depend on them."""

import math
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainlib.attributes.preserve import ModuleBackup, preserve_module_state
from trainlib.data.dataset import BatchRequest, DatasetView
from trainlib.data.loading.inputs import DataInput
from trainlib.data.loading.loader import Batch, EvalLoader
from trainlib.data.source import BatchContext
from trainlib.diagnostics.activations import misplaced_activation
from trainlib.distributed.comm import Communicator
from trainlib.distributed.gather import without_gathering
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator, modes_kept
from trainlib.metrics.items import NotComparable, selected
from trainlib.metrics.mean_probe import rounding_of
from trainlib.model.batches import BatchPreparer
from trainlib.model.evaluate import Evaluator, evaluating
from trainlib.model.losses import EstimatorCaller
from trainlib.model.precision import Precision
from trainlib.utils.rng import seeded
from trainlib.utils.tree import leaves, private_copy

_FEW = 7  # A number of items that is seldom the width of a layer.
_MOST_SCORED = 49


class ConstantInputs(NamedTuple):
    """The arguments of `forward` that did not vary in `items` items, and whether no other did."""

    names: list[str]
    are_all: bool
    items: int


class Probes:
    """Probes one estimator, in float32 and in this process alone. Each leaves it as it was."""

    def __init__(
        self,
        estimator: Estimator[Any],
        device: torch.device,
        batch_map: Callable[[Any], Any] | None,
        loss_suffixes: Sequence[str],
    ) -> None:
        self._estimator = estimator
        self._strategy = Strategy(estimator, device, Communicator())
        self._prepare = BatchPreparer(estimator, batch_map, self._strategy, False, False, False)
        self._as_given = BatchPreparer(estimator, dict, self._strategy, False, False, False)
        self._caller = EstimatorCaller(estimator, Precision("fp32", device))
        self._suffixes = loss_suffixes
        self._tolerance = rounding_of(estimator, device)

    # What `loss` computes.

    def watch_loss(self, data: DataInput, few_items: bool = False) -> "LossWatch":
        """Run `loss` once in train mode."""
        kwargs, items = self._first_batch(data._replace(batch_size=_FEW) if few_items else data)
        if few_items and items and items > _FEW:
            kwargs, items = _selected(kwargs, list(range(_FEW)), items), _FEW
        estimator, watch = self._estimator, LossWatch(items)
        with (
            preserve_module_state(estimator),
            modes_kept(estimator),
            torch.enable_grad(),
            without_gathering(),
            watch,
        ):
            estimator.train()
            _, generator = self._caller.losses(kwargs, lambda: len(self._suffixes))
            if generator is not None:
                with closing(generator):
                    for _ in self._suffixes:
                        generator.next_loss()
        return watch

    def _batches(self, data: DataInput) -> Generator[tuple[Mapping[str, Any], int | None]]:
        """Yield the estimator's arguments for each batch, and the number of its items."""
        in_this_process = data._replace(dataloader_kwargs={})
        with closing(EvalLoader(in_this_process, Communicator())) as loader:
            for microbatch in map(self._prepare.microbatch, loader):
                yield microbatch.kwargs, microbatch.items

    def _first_batch(self, data: DataInput) -> tuple[Mapping[str, Any], int | None]:
        with closing(self._batches(data)) as batches:
            return next(batches)

    # Whether the inputs tell the items apart.

    def constant_inputs(self, data: DataInput) -> ConstantInputs:
        """Find the arguments of `forward` that hold the same tensors for every item."""
        firsts: dict[str, Any] = {}
        varying, count = set(), 0
        with closing(self._batches(data)) as batches:
            for kwargs, items in batches:
                count += items or 1
                for name, value in self._caller.arguments["forward"].pick(kwargs).items():
                    if name not in varying and not _repeats_first(value, items, firsts, name):
                        varying.add(name)
                if varying >= firsts.keys():
                    break
        names = [k for k, v in firsts.items() if k not in varying and _has_tensor(v) and count > 1]
        return ConstantInputs(names, not varying, count)

    # Whether an item's output depends on the other items.

    def mixes_items(self, data: DataInput) -> bool:
        kwargs, items = self._first_batch(data)
        if items is None or items < 2:
            raise NotComparable("a batch has fewer than two items")
        used, half = self._caller.arguments["forward"].pick(kwargs), items // 2
        first, second = list(range(half)), list(range(half, items))
        # Each keeps some items in their places, and has copies of one of those in all others.
        variants = [(first, first + [0] * len(second)), (second, [half] * half + second)]
        try:
            batches = [_selected(used, order, items) for _, order in variants]
        except NotComparable:  # Graphs, say. Only the dataset can make another batch of them.
            if not isinstance(data.data, DatasetView):
                raise
            variants = variants[:1]
            batches = [self._prepare.kwargs(_read(data.data, variants[0][1], seed=0))]
        whole = self._outputs(used, items)
        if not whole:
            raise NotComparable("forward gives no tensor with a row for each item")
        return any(
            a.shape == b.shape and not self._are_close(a[kept], b[kept])
            for (kept, _), batch in zip(variants, batches, strict=True)
            for a, b in zip(whole, self._outputs(batch, items), strict=False)
        )

    def _outputs(self, kwargs: Mapping[str, Any], items: int) -> list[Tensor]:
        with preserve_module_state(self._estimator), evaluating(self._estimator, self._strategy, 0):
            output = self._caller.call("forward", private_copy(dict(kwargs)))
        return [
            each.detach().cpu().double()
            for each in leaves(output)
            if isinstance(each, Tensor) and each.is_floating_point() and _has_rows(each, items)
        ]

    def _are_close(self, one: Tensor, other: Tensor) -> bool:
        largest = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0.0
        return torch.allclose(one, other, 0, self._tolerance * largest + 1e-6, equal_nan=True)

    # Whether a score depends on how items fall into batches.

    def scores_by_batching(self, data: DataInput) -> Iterator[tuple[str, float, float, int]]:
        """Each score that differs: its name, its value in one batch and in several, their size."""
        large = self._scores(data, None, seed=0)
        again = self._scores(data, None, seed=1)
        steady = [name for name in large if self._agree(large[name], again.get(name))]
        for size in (3, 1) if steady else ():
            try:
                small = self._scores(data, size, seed=0)
            except Exception:
                if size == 1:  # Many models cannot take one item, and need not.
                    return
                raise
            differing = [n for n in steady if n in small and not self._agree(large[n], small[n])]
            yield from ((name, large[name], small[name], size) for name in differing)
            steady = [name for name in steady if name not in differing]

    def _agree(self, one: float, other: float | None) -> bool:
        if other is None or math.isnan(one):
            return other is not None and math.isnan(other)
        return math.isclose(one, other, rel_tol=self._tolerance, abs_tol=self._tolerance / 10)

    def _scores(self, data: DataInput, size: int | None, seed: int) -> dict[str, float]:
        """The averaged scores of the same items, in batches of `size` or else as they come."""
        if isinstance(view := data.data, DatasetView):
            count = min(len(view), data.batch_size, _MOST_SCORED)
            parts = _parts(count, size or count)
            batches = [Batch(_read(view, part, seed), len(part)) for part in parts]
            prepare = self._prepare
        else:
            with seeded(seed):
                kwargs, items = self._first_batch(data)
            if items is None:
                raise NotComparable("the items of a batch cannot be counted")
            parts = _parts(count := min(items, _MOST_SCORED), size or count)
            batches = [Batch(_selected(kwargs, part, items), len(part)) for part in parts]
            prepare = self._as_given
        evaluator = Evaluator(self._caller, prepare, Communicator(), lambda: self._suffixes)
        evaluator.probe = None  # Training has refused what that would, and these batches are ours.
        with evaluating(self._estimator, self._strategy, seed):
            scores = evaluator.score(self._each_from_the_start(batches), "the data")
        # Rounding differs with a batch's size, and may break a tie that moves a rank such as AUC.
        return {name: scores[name] for name in scores if name not in evaluator.over_whole_pass}

    def _each_from_the_start(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        backup = ModuleBackup(self._estimator)  # A model may carry a state from batch to batch.
        for batch in batches:
            yield batch
            backup.restore()


def _repeats_first(value: Any, items: int | None, firsts: dict[str, Any], name: str) -> bool:
    """Whether each item of an argument equals the very first, which `firsts` keeps by name."""
    if not items:
        return False
    try:
        first = firsts.setdefault(name, selected(value, [0], items))
    except NotComparable:
        return False
    pairs = zip(leaves(selected(first, [0] * items, 1)), leaves(value), strict=False)
    return all(
        torch.equal(a, b) if isinstance(a, Tensor) else isinstance(a, Hashable) and a == b
        for a, b in pairs
    )


def _has_tensor(value: Any) -> bool:
    return any(isinstance(each, Tensor) and each.numel() for each in leaves(value))


def _parts(count: int, size: int) -> list[list[int]]:
    return [list(range(start, min(start + size, count))) for start in range(0, count, size)]


def _read(view: DatasetView, positions: list[int], seed: int) -> Any:
    return view[BatchRequest(np.array(positions), BatchContext(positions[0], None), seed)]


def _has_rows(tensor: Tensor, items: int) -> bool:
    """Whether its first axis holds the items, and no other could."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.shape[:1] == (items,) and tensor.shape[1:2] != (items,)


def _selected(batch: Any, order: list[int], items: int) -> Any:
    """As `selected`, but not where the items might as well lie on a tensor's second axis."""
    for each in leaves(batch):
        is_square = (
            isinstance(each, Tensor) and not each.is_nested and each.shape[:2] == (items,) * 2
        )
        if is_square and not (each.ndim == 2 and each.is_floating_point()):
            raise NotComparable("a batch cannot be taken apart into its items")
    return selected(batch, order, items)


class LossWatch(TorchFunctionMode):
    """Notes whether a loss pairs every item with every other, or takes probabilities for logits.

    Attributes:
        compares_items: There was a matrix of items by items, as in a contrastive loss.
        mistake: A sentence on the first softmax or sigmoid that is out of place.
    """

    def __init__(self, items: int | None) -> None:
        self.compares_items = False
        self.mistake: str | None = None
        self._items = items

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.mistake = self.mistake or misplaced_activation(func, args, kwargs or {})
        if not isinstance(result, Tensor) or not result.requires_grad or result.is_nested:
            return result
        if (
            self._items
            and result.ndim == 2
            and all(n and n % self._items == 0 for n in result.shape)
        ):
            self.compares_items |= max(result.shape) <= 2 * self._items
        return result
