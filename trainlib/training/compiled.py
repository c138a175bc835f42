"""`compile=True`: hand the update's tensor work to one compiled graph, as far as that is safe.

Dynamo guards on every Python value that the loss reads and replays its side effects, so the graph
is never stale. Whatever it cannot capture whole runs as it would without `compile`.
"""

import inspect
import itertools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from trainlib.errors import logger
from trainlib.runtime.fused import laid_out_as
from trainlib.runtime.spans import span
from trainlib.training.feed import Weighted
from trainlib.training.optimizers import Slot
from trainlib.training.outcome import Outcome
from trainlib.training.refusals import refuse_shared
from trainlib.training.traced import AdamGroup, traced_step
from trainlib.training.update import Update

_DYNAMO = {
    "trace_autograd_ops": True,
    "allow_unspec_int_on_nn_module": True,  # Else `progress.step` would recompile at each step.
    "use_numpy_random_stream": True,  # Else NumPy's draws would silently come from torch.
}
_serial = itertools.count()


class Compiler:
    """Lives as long as the trainer, so that a later call reuses its graphs."""

    def __init__(self, device: torch.device) -> None:
        # Dynamo keeps graphs, and a limit on them, per code object: each trainer has its own.
        code = traced_step.__code__.replace(co_name=f"traced_step_{next(_serial)}")
        options: dict[str, Any] = {"fallback_random": True}  # Dropout draws as it does eagerly.
        if device.type == "cpu":
            # Threads only for loops as long as those that torch's own kernels share out.
            options |= {"cpp_wrapper": True, "size_asserts": False, "cpp.min_chunk_size": 32768}
        own = types.FunctionType(code, traced_step.__globals__)
        self.function = torch.compile(own, fullgraph=True, options=options)
        self.given_up = False
        self._said: set[str] = set()

    @contextmanager
    def configured(self) -> Iterator[None]:
        with torch._dynamo.config.patch(_DYNAMO):
            yield

    def say(self, what: str, seconds: float | None = None) -> None:
        if what not in self._said:
            self._said.add(what)
            logger.info("compile: %s%s", what, "" if seconds is None else f" ({seconds:.0f} s)")

    def give_up(self, reason: str) -> None:
        self.given_up = True
        logger.warning("compile: steps run eagerly, because %s", reason)

    def attach(self, update: Update, accumulate: int, batch_size: int) -> None:
        """Batches with fewer than `batch_size` items run eagerly, which saves a second graph."""
        if reason := _why_nothing(update, accumulate):
            self.say(f"steps run eagerly, because {reason}")
        elif not self.given_up:
            update.capture = _Capture(self, update, accumulate, batch_size)


def _yields(update: Update) -> bool:
    return inspect.isgeneratorfunction(inspect.unwrap(update.caller.estimator.loss))


def _why_nothing(update: Update, accumulate: int) -> str | None:
    estimator = update.caller.estimator
    if torch.__version__ < "2.13":  # 2.11 goes on with the old value of a changed attribute.
        return "capturing a step safely needs torch 2.13 or later"
    if _yields(update) and (reason := _why_not_whole(update, accumulate)):
        return f"loss yields between updates, and {reason}"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in estimator.parameters()):
        return "a parameter has a gradient hook, which a graph would not call"
    if any(getattr(module, "sparse", False) is True for module in estimator.modules()):
        return "the model has sparse gradients"
    if any(nn.parameter.is_lazy(parameter) for parameter in estimator.parameters()):
        return "the model has lazy layers that are not built yet"
    return None


def _why_not_whole(update: Update, accumulate: int) -> str | None:
    reasons = {
        "gradients are accumulated": accumulate > 1,
        "gradients are averaged over processes": update.strategy.processes.size > 1,
        "a callback reads the gradients": bool(update.hooks),
        "fp16 scales the loss": update.scale.enabled,
        "an optimizer is not a plain Adam or AdamW": not all(
            slot.stepper.is_bare_adam for slot in update.slots
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class _Capture:
    """Does `Update`'s work for one batch, and enters it in the outcome as `Update` would."""

    def __init__(self, compiler: Compiler, update: Update, accumulate: int, least: int) -> None:
        self._compiler, self._update, self._least = compiler, update, least
        reason = _why_not_whole(update, accumulate)
        self._adams = None if reason else [_Adam(slot) for slot in update.slots]
        self._news: str | None = "forward, backward, clipping and update run as one graph"
        if reason:
            self._news = f"forward and backward run as one graph; the update does not, as {reason}"
        precision = update.caller.precision
        self._autocast = precision.dtype and (precision.device_type, precision.dtype)
        self._factor = torch.ones_like(update.guard.flag)
        self._ballast: object = None
        if not _yields(update):
            refuse_shared(update.slots)

    def __call__(self, batch: Weighted, total: float, outcome: Outcome) -> bool:
        """False, with nothing done, if the batch is left to the eager path."""
        update, started = self._update, perf_counter()
        if not batch.weight or (batch.size is not None and batch.size < self._least):
            return False
        arguments = update.caller.arguments["loss"].pick(batch.kwargs)
        parameters = [[p for p in slot.parameters() if p.requires_grad] for slot in update.slots]
        if self._adams is None:
            rest: Any = (self._factor.fill_(update.loss_factor(batch.weight, total)), None, None)
        else:
            groups = [adam.groups(own) for adam, own in zip(self._adams, parameters, strict=True)]
            rest = (None, groups, update.guard.flag if update.guard.enabled else None)
        try:
            with span("trainlib.forward"):
                estimator = update.caller.estimator
                losses, gradients, rows = self._compiler.function(
                    estimator, arguments, self._autocast, parameters, *rest
                )
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            # Raised before the graph runs. A fault in the loss will show itself eagerly.
            self._compiler.give_up(f"the step cannot be captured: {_first_line(error)}")
            update.capture = None
            return False
        if self._news is not None:
            self._compiler.say(self._news, perf_counter() - started)
            self._news = None
        self._enter(losses, batch.weight, outcome)
        if self._adams is None:
            _accumulate(parameters, gradients)
        else:
            self._enter_rows(rows, outcome)
            # Freeing them all at once makes malloc hand pages back and fault them in each step.
            self._ballast = gradients if self._factor.is_cpu else None
        return True

    def _enter(self, losses: Any, weight: float, outcome: Outcome) -> None:
        for index, loss in enumerate(losses) if isinstance(losses, list) else [(None, losses)]:
            if loss is not None:
                outcome.add(index, loss, weight)

    def _enter_rows(self, rows: list[Tensor | None], outcome: Outcome) -> None:
        guard = self._update.guard
        for share, row in zip(outcome.shares, rows, strict=True):
            if row is not None:
                share.row = row
                guard.inspect(row)
                share.applied = guard.allows(share.slot, row)
                share.skipped = not share.applied


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def _accumulate(parameters: list[list[Tensor]], gradients: list[list[Tensor | None]]) -> None:
    seen = set()
    for parameter, gradient in zip(
        itertools.chain(*parameters), itertools.chain(*gradients), strict=True
    ):
        if gradient is None:
            continue
        if parameter.grad is not None:
            parameter.grad += gradient
            continue
        # Two parameters may be handed one tensor, and clipping would then scale it twice.
        storage = gradient.untyped_storage().data_ptr()
        parameter.grad = laid_out_as(gradient.clone() if storage in seen else gradient, parameter)
        seen.add(storage)


class _Adam:
    """An optimizer's own state tensors, in the form that the graph takes."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._key: object = None
        self._groups: list[AdamGroup] = []
        self._numbers: list[object] = []
        self._held: list[object] = []

    def groups(self, trainable: list[Tensor]) -> list[AdamGroup]:
        optimizer = self._slot.optimizer
        state, live = optimizer.state, optimizer.param_groups
        # A hook may freeze a layer, reset the moments or turn weight decay on.
        key = [id(state.get(p)) for p in trainable], [_decay(group) for group in live]
        if key != self._key:
            self._groups = [self._group(group) for group in live]
            self._held = [state[p] for p in trainable]  # Alive, so that their ids stay theirs.
            self._key, self._numbers = (list(map(id, self._held)), key[1]), [None] * len(live)
        for index, group in enumerate(live):
            numbers = [float(group["lr"]), *map(float, group["betas"]), group["eps"]]
            numbers += [group["weight_decay"], self._slot.limit or 0.0]
            if numbers != self._numbers[index]:
                self._numbers[index] = numbers
                values = torch.tensor(numbers, dtype=torch.float64)
                self._groups[index].numbers.copy_(values, non_blocking=True)
        return self._groups

    def _group(self, group: dict[str, Any]) -> AdamGroup:
        parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
        states = [self._slot.optimizer.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        means, squares, steps = ([s[k] for s in states] for k in ("exp_avg", "exp_avg_sq", "step"))
        numbers = torch.zeros(6, dtype=torch.float64, device=group["params"][0].device)
        flags = (_decay(group), group["maximize"], self._slot.limit is not None)
        return AdamGroup(parameters, means, squares, steps, numbers, *flags)


def _decay(group: dict[str, Any]) -> str:
    if not group["weight_decay"]:
        return "none"
    return "decoupled" if group["decoupled_weight_decay"] else "coupled"
