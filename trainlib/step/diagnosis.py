"""Run the batches of a step that was not finite again, to name the items and the place at fault."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainlib.attributes.object_backup import writes_to_files
from trainlib.data.loading.loader import BatchOrigin, Loader
from trainlib.distributed.gather import without_gathering
from trainlib.distributed.strategy import Strategy, reached_parameters
from trainlib.errors import NonFiniteError, first_line, listed
from trainlib.metrics.mean_probe import on_trial
from trainlib.model.batch_weighing import MicroBatch
from trainlib.model.batches import BatchPreparer
from trainlib.model.losses import EstimatorCaller
from trainlib.model.table_encoder import encoders_in
from trainlib.optim.optimizers import OptimizerList
from trainlib.step.origins import KINDS, Origin, OriginTrace, kinds_in
from trainlib.utils import torch_compat
from trainlib.utils.rng import get_rng_state, set_rng_state
from trainlib.utils.tree import map_tensors, private_copy

_NOT_AGAIN = (
    "Run again, the step was finite, so the cause may lie in random numbers, a callback or state"
)
_NOT_FORWARD = "Run again, the loss was finite; with sharded=True its gradients are not followed"


class _Finding(NamedTuple):
    """What one micro-batch has shown. The least tells most.

    Attributes:
        stage: 0 for a field, then the forward pass, the backward pass, and no finding.
        is_whole: Whether `indices` are all its items, for want of particular ones.
        rows: The items at fault as rows of the batch, where their indices are unknown.
    """

    stage: int
    is_whole: bool
    text: str
    source: str | None
    indices: list[int]
    rows: list[int]


class Diagnosis(NamedTuple):
    """Explains the error of one optimizer's update. All ranks must call it together."""

    caller: EstimatorCaller
    strategy: Strategy
    optimizers: OptimizerList
    loader: Loader
    prepare: BatchPreparer
    optimizer_index: int

    def explain(
        self, error: NonFiniteError, microbatches: Sequence[MicroBatch], rng: Mapping[str, Any]
    ) -> None:
        """Add the items and the source to `error`. `rng` has the generators' earlier states."""
        try:
            with self.strategy.without_collectives(), self._leaving_no_mark(rng):
                own = list(self._findings(microbatches))
            findings = [each for some in self.strategy.comm.all_gather(own) for each in some]
            first = min(findings)
        except Exception as failure:
            error.add_note(f"The step could not be run again: {first_line(failure)}")
            return
        alike = [each for each in findings if each[:3] == first[:3]]
        error.source = first.source
        error.indices = sorted({index for each in alike for index in each.indices})
        items = ""
        if error.indices:
            what = "The batch holds" if first.is_whole else "At fault are"
            items = f" {what} the dataset's items {listed(error.indices)}."
        elif first.rows:
            items = f" At fault are the batch's rows {listed(first.rows)}."
        head, _, advice = str(error).rpartition(". ")
        error.args = NonFiniteError(f"{head}. {first.text}.{items} {advice}").args

    @contextmanager
    def _leaving_no_mark(self, rng: Mapping[str, Any]) -> Iterator[None]:
        estimator, device = self.caller.estimator, self.strategy.device
        with ExitStack() as stack:
            stack.callback(set_rng_state, now := get_rng_state(device), device)
            set_rng_state({**now, **rng}, device)
            stack.enter_context(torch.set_grad_enabled(self.strategy.can_differentiate_alone))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch_compat.without_compiling())
            stack.enter_context(without_gathering())
            for each in {
                *estimator.parameters(),
                *self.optimizers[self.optimizer_index].parameters(),
            }:
                stack.callback(setattr, each, "grad", each.grad)
                stack.callback(each.requires_grad_, each.requires_grad)
                each.grad = None
            yield

    def _findings(self, microbatches: Sequence[MicroBatch]) -> Iterator[_Finding]:
        for microbatch, origin in zip_longest(microbatches, self.loader.step_origins()):
            if microbatch.is_dummy:
                continue
            indices = [] if origin is None else origin.indices
            try:
                found = self._finding(microbatch, origin)
            except Exception as failure:  # The other ranks still wait for this one's findings.
                text = f"The batch could not be run again ({first_line(failure)})"
                found = _Finding(3, True, text, None, indices, [])
            text = _NOT_AGAIN if self.strategy.can_differentiate_alone else _NOT_FORWARD
            yield found or _Finding(4, True, text, None, indices, [])

    def _finding(self, microbatch: MicroBatch, read: BatchOrigin | None) -> _Finding | None:
        if writes_to_files(self.caller.estimator, self.caller.estimator.loss):
            raise ValueError("loss writes to a file")
        if not (causes := self._causes(microbatch)):
            return None
        first, indices = causes[0], [] if read is None else read.indices
        text = f"{min(first.kinds, key=list(KINDS).index)} first appeared in {first.text}"
        if first.is_backward and len(causes) > 1:
            text += f", from {causes[1].text}; to mask the loss does not mask its gradient"
        keeps_missing = read is not None and read.view._features().keeps_missing
        if first.field and keeps_missing and not encoders_in(self.caller.estimator):
            text += ', as missing="keep" leaves it; begin the model with a TableEncoder'
        stage = 0 if first.field else 2 if first.is_backward else 1
        rows = self._rows_at_fault(microbatch, causes, read)
        if rows and len(indices) == microbatch.items:
            return _Finding(
                stage, False, f"The {text}", first.source, [indices[r] for r in rows], []
            )
        return _Finding(stage, True, f"The {text}", first.source, indices, rows)

    # The source.

    def _causes(self, microbatch: MicroBatch) -> list[Origin]:
        """A field is blamed only if the step fails with it alone, and not with all made finite."""
        device, before = self.strategy.device, get_rng_state(self.strategy.device)
        found = self._trace(microbatch)
        suspects = sorted({(o.field, kind) for o in found if o.field for kind in o.kinds})
        if not suspects or self.strategy.comm.has_user_collectives():
            return found
        after = get_rng_state(device)

        def trace_with(kept: tuple[str, str] | None) -> list[Origin]:
            kwargs = dict(microbatch.kwargs)
            for key, kind in (each for each in suspects if each != kept):
                kwargs[key] = map_tensors(lambda t, kind=kind: _without(t, kind), kwargs[key])  # type: ignore[misc]
            set_rng_state(before, device)
            return self._trace(microbatch._replace(kwargs=kwargs))

        causes = trace_with(None) or [o for each in suspects for o in trace_with(each)] or found
        set_rng_state(after, device)
        return causes

    def _trace(self, microbatch: MicroBatch) -> list[Origin]:
        """Run a batch. Give the origins of its loss's values, or else of its gradients'."""
        estimator, kwargs = self.caller.estimator, private_copy(dict(microbatch.kwargs))
        trace = OriginTrace(estimator, kwargs)
        with on_trial(estimator), ExitStack() as stack:
            stack.callback(setattr, estimator._link, "recorded", estimator._link.recorded)
            estimator._link.recorded = []
            with trace:
                loss = self._loss(kwargs, stack)
                counts = microbatch.exact_weight is None or microbatch.exact_weight > 0
                if loss is None or not (microbatch.weight and microbatch.items != 0 and counts):
                    return []
                gradients = self._gradients(loss)
            if kinds := kinds_in(loss):
                found = trace.origins([loss]) or [Origin(0, "loss", "the loss", kinds, None)]
                return [each for each in found if each.field] or found[:1]
            if found := trace.origins(gradients.values()):
                backward = [each for each in found if each.is_backward]
                forward = [each for each in found if not each.is_backward]
                return backward[:1] + ([each for each in forward if each.field] or forward[:1])
            return _overflow_of_norm(gradients)

    def _loss(self, kwargs: Mapping[str, Any], stack: ExitStack) -> Tensor | None:
        caller = EstimatorCaller(self.caller.estimator, self.caller.precision)
        losses, generator = caller.losses(kwargs, lambda: len(self.optimizers))
        if generator is None:
            return next(loss for index, loss in losses if index in (None, self.optimizer_index))
        stack.enter_context(closing(generator))
        return [generator.next_loss() for _ in range(self.optimizer_index + 1)][-1]

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {p: n for n, p in self.caller.estimator.named_parameters()}
        own = self.optimizers[self.optimizer_index].parameters()
        is_sharded = any(map(self.strategy.is_sharded, own))  # Their gathered copies are in use.
        if not loss.requires_grad or not (
            own := [each for each in (names if is_sharded else own) if each.requires_grad]
        ):
            return {}
        if reached_parameters(loss) is None and not is_sharded:  # It is a reentrant checkpoint.
            loss.backward()
            found: Sequence[Tensor | None] = [each.grad for each in own]
            for each in names:
                each.grad = None
        else:
            found = torch.autograd.grad(loss, own, allow_unused=True)
        pairs = enumerate(zip(own, found, strict=True))
        return {names.get(p, str(n)): each for n, (p, each) in pairs if each is not None}

    # The items.

    def _rows_at_fault(
        self, microbatch: MicroBatch, causes: list[Origin], read: BatchOrigin | None
    ) -> list[int]:
        """Shapes only suggest them, so the batch is read again without them, and must then pass."""
        items, masks = microbatch.items or 0, [o.mask for o in causes if o.mask is not None]
        guesses = _guessed_rows(masks, items) if items else []
        if read is None or len(read.indices) != items or self.strategy.comm.has_user_collectives():
            is_plain = guesses and masks[0].shape[:1] == (items,)
            return guesses[0] if is_plain else []

        def passes_without(rows: list[int]) -> bool | None:
            with suppress(Exception):  # The model may refuse so few.
                again = self._causes(self.prepare.microbatch(read.without(rows)))
                return not again or again[0].text != causes[0].text
            return None

        for rows in sorted(guesses, key=len):
            if len(rows) == items and (causes[0].field or items == 1):
                return rows
            if len(rows) < items and passes_without(rows) is not False:
                return rows
        return _bisected(list(range(items)), passes_without)


def _bisected(rows: list[int], passes_without: Callable[[list[int]], bool | None]) -> list[int]:
    """Find one row that is at fault alone, as in a fused loss or after a collate that sorts."""
    while len(rows) > 1:
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        verdicts = list(map(passes_without, halves))
        if set(verdicts) != {True, False}:
            return []
        rows = halves[verdicts.index(True)]
    return rows


def _guessed_rows(masks: list[Tensor], items: int) -> list[list[int]]:
    """The items may lie along either of the first axes, and may be flattened with time steps."""
    guesses = []
    for axis, is_outer in ((0, True), (1, True), (0, False)):
        rows = set[int]()
        for mask in masks:
            if mask.ndim > axis and mask.shape[axis] % items == 0:
                places = mask.nonzero()[:, axis].cpu()
                repeats = mask.shape[axis] // items
                rows.update((places // repeats if is_outer else places % items).unique().tolist())
        if rows and sorted(rows) not in guesses:
            guesses.append(sorted(rows))
    return guesses


def _without(tensor: Tensor, kind: str) -> Tensor:
    """Put a value that is usual for the tensor in the place of each one of this kind."""
    if kind not in kinds_in(tensor) or tensor.is_sparse or tensor.is_complex():
        return tensor
    finite = tensor[tensor.isfinite()]
    return tensor.masked_fill(KINDS[kind](tensor), finite.median() if finite.numel() else 1)


def _overflow_of_norm(gradients: Mapping[str, Tensor]) -> list[Origin]:
    dense = {name: each for name, each in gradients.items() if each.numel() and not each.is_sparse}
    if not dense or math.isfinite(torch_compat.total_norm(list(dense.values()))):
        return []
    size, name = max((each.abs().max().item(), name) for name, each in dense.items())
    text = f"the norm of finite gradients, of which that of {name!r} reaches {size:.3g}"
    return [Origin(0, f"gradient of {name!r}", text, frozenset(["inf"]), None, is_backward=True)]
