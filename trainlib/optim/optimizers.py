"""The estimator's optimizers, whose state is saved and matched by parameter name."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from trainlib.checkpoint.schema import OptimizerState
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_number, logger, nearest
from trainlib.estimator import Estimator
from trainlib.optim import fused
from trainlib.optim.kernels import kernel_tensors
from trainlib.optim.master_weights import MasterWeights, has_half_precision
from trainlib.optim.restore import (
    allow_adding_again,
    carry_groups,
    finish_loading,
    group_settings,
    keep_in_group,
    key_of,
    states_by_key,
    torch_can_load,
)
from trainlib.optim.schedule_free import ScheduleFreeSwitch, has_two_points
from trainlib.options import GradNormLimits, Options
from trainlib.utils.arguments import arguments_of, overrides
from trainlib.utils.torch_compat import (
    KernelTensors,
    dynamo_import_collected,
    fused_adam_,
    fused_sgd_,
    method_without_dynamo,
)


def build_optimizers(estimator: Estimator[Any], lr: float, eps: float) -> dict[str, Optimizer]:
    """What `Estimator.optimizers` gives, by name. Unnamed ones are numbered."""
    arguments = arguments_of(estimator, "optimizers").pick({"lr": lr, "eps": eps})
    with dynamo_import_collected():
        built: Any = estimator.optimizers(**arguments)
    if not isinstance(built, Mapping):
        built = dict(enumerate(built if isinstance(built, tuple | list) else [built]))
    if not built or not all(isinstance(each, Optimizer) for each in built.values()):
        kinds = [type(each).__name__ for each in built.values()]
        raise TypeError(
            f"optimizers must return an optimizer, or a tuple or mapping of them: {kinds}"
        )
    return {str(name): optimizer for name, optimizer in built.items()}


def loss_suffixes_of(estimator: Estimator[Any]) -> Sequence[str]:
    """Name the losses of an estimator that has not trained yet."""
    return column_suffixes(list(build_optimizers(estimator, Options.lr, Options.eps)))


def column_suffixes(names: Sequence[str]) -> list[str]:
    """What tells the optimizers' columns apart, as in "loss_critic". A lone one needs none."""
    return [f"_{name}" for name in names] if len(names) > 1 else [""]


class Rates(Protocol):
    """What `Estimator.optimizers` is given."""

    lr: float
    eps: float


class NamedOptimizer:
    """One torch optimizer, with its name and its clipping limit.

    It switches torch's stock optimizers to their fused kernels, where that is safe.

    Attributes:
        initial_groups: The settings of each parameter group, as `Estimator.optimizers` made them.
        starts_from_gradients: The user has set `needs_closure` on it, as on SAM.
        has_stepped: Whether it has stepped in the step under way.
        masters: None unless it may have to step weights in half precision through float32.
        points: None unless it is scored at another point than it trains at.
        lr_factors: By how much `load_state_dict` has scaled the saved rates of each group.
    """

    def __init__(
        self,
        name: str,
        suffix: str,
        optimizer: Optimizer,
        max_grad_norm: float | None,
        masters: MasterWeights | None,
    ) -> None:
        fused.fuse(optimizer)
        for group in optimizer.param_groups if masters else ():
            if group.get("fused") and has_half_precision(group["params"]):
                group["fused"] = None  # Or the kernel would be called on the weights themselves.
        self.name, self.suffix, self.kind = name, suffix, type(optimizer).__name__
        self.loss_name, self.lr_name = f"loss{suffix}", f"lr{suffix}"
        self.grad_norm_name = f"grad_norm{suffix}"
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        requires_closure = closure is not None and closure.default is closure.empty
        self.starts_from_gradients = bool(getattr(optimizer, "needs_closure", False))
        self.needs_closure = requires_closure or self.starts_from_gradients
        self.initial_groups = [group_settings(group) for group in optimizer.param_groups]
        self.has_stepped = False
        self.masters = masters
        self._with_masters = partial(_with_masters, optimizer, masters)
        self.has_own_zero_grad = overrides(optimizer, Optimizer, "zero_grad")
        self.points = (
            ScheduleFreeSwitch(optimizer, self._with_masters) if has_two_points(optimizer) else None
        )
        self.lr_factors: list[float] = []
        self._first_numbers = self._numbers()
        self._kernel = fused_sgd_ if type(optimizer) is SGD else fused_adam_
        self._for_kernel: list[KernelTensors] | None = None  # From `prepare_gradients`.
        self._reuses_gradients = False

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def group_rates(self) -> dict[str, float]:
        """Return each group's rate as "lr/<its name>", or with its number if it has no name."""
        rates = {}
        for number, group in enumerate(self.optimizer.param_groups):
            name = f"{self.lr_name}/{group.get('name', number)}"
            if group.get("lr") is not None:
                rates[f"{name}/{number}" if name in rates else name] = float(group["lr"])
        return rates

    def torch_state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = method_without_dynamo(self.optimizer, "state_dict")()
        return state

    def _numbers(self) -> dict[str, Any]:
        own = vars(self.optimizer).items()
        return {name: each for name, each in own if type(each) in (int, float, bool)}

    def changed_numbers(self) -> dict[str, Any]:
        """Attributes that its steps have changed, such as a count. `state_dict` leaves them out."""
        now, first = self._numbers(), self._first_numbers
        # Those that torch adds are flags with private names.
        own = {k: v for k, v in now.items() if k in first or type(v) is not bool}
        return {name: each for name, each in own.items() if each != first.get(name)}

    def wrapped(self) -> dict[str, Optimizer]:
        """By attribute, the optimizers inside it whose state is not in its own, as with SAM's."""
        return {
            name: each
            for name, each in vars(self.optimizer).items()
            if isinstance(each, Optimizer) and each.state is not self.optimizer.state
        }

    def zero_grad(self) -> None:
        """What a plain loop does before a backward pass. Some optimizers do more in it."""
        if self.has_own_zero_grad:
            self.optimizer.zero_grad()
        else:
            self.drop_gradients()

    def drop_gradients(self) -> None:
        self._for_kernel = None
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def reuse_gradients(self, reuses: bool) -> None:
        """Say whether, from the next step on, nothing changes but the values in the tensors."""
        self._for_kernel, self._reuses_gradients = None, reuses

    def prepare_gradients(self) -> list[Tensor]:
        """Dense tensors through which the gradients can be measured and scaled.

        It also checks the tensors' strides, and keeps the fused kernel's arguments for `step`.
        """
        found: list[Tensor] = []
        if self._for_kernel is None or not self._reuses_gradients:
            self._for_kernel = kernel_tensors(self.optimizer)
        if self._for_kernel is not None:
            for tensors in self._for_kernel:
                found += tensors.gradients
            return found
        for group in self.optimizer.param_groups:
            if group.get("fused"):
                fused.make_safe(self.optimizer, group)
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if gradient.is_sparse:  # Repeated rows must be summed before they are squared.
                    parameter.grad = gradient = gradient.coalesce()
                    gradient = gradient.values()
                found.append(gradient)
        return found

    def step(self, skip: Tensor | None) -> None:
        """`optimizer.step()`, unless `skip` holds 1. Call `prepare_gradients` first."""
        if self.points is not None:  # A gradient hook may have evaluated.
            self.points.to_training()
        for_kernel = self._for_kernel or kernel_tensors(self.optimizer, may_start=True)
        if not self._reuses_gradients:
            self._for_kernel = None
        if for_kernel is not None:
            for tensors in for_kernel:
                self._kernel(tensors, skip)
        elif self.masters is None:
            fused.step_optimizer(self.optimizer, skip)
        else:
            with self._with_masters():
                fused.step_optimizer(self.optimizer, skip)
        self.has_stepped = True


def _with_masters(
    optimizer: Optimizer, masters: MasterWeights | None
) -> AbstractContextManager[dict[Tensor, Tensor]]:
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    return nullcontext({}) if masters is None else masters.swapped_in([optimizer, *inner])


class OptimizerList(list[NamedOptimizer]):
    """The optimizers of one call of `train`, in the order of their losses.

    A later call builds them anew, perhaps with other parameters or groups. State is therefore
    matched by a parameter's *key*, which is its name and shape, and not by its position.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        strategy: Strategy,
        settings: Rates,
        max_grad_norm: GradNormLimits,
        keeps_masters: bool,
    ) -> None:
        built = build_optimizers(estimator, settings.lr, settings.eps)
        names = list(built)
        limits = _limit_of_each(max_grad_norm, names)
        needs_masters = keeps_masters and has_half_precision(estimator.parameters())
        named = partial(NamedOptimizer, masters=MasterWeights() if needs_masters else None)
        super().__init__(map(named, names, column_suffixes(names), built.values(), limits))
        self._estimator = estimator
        self._strategy = strategy
        self._points = [each.points for each in self if each.points is not None]

    def to_training_point(self) -> None:
        for each in self._points:
            each.to_training()

    def to_evaluation_point(self, ends_epoch: bool = False) -> None:
        """The parameters then stay there until the next step."""
        for each in self._points:
            each.to_evaluation()
            if ends_epoch:
                each.training_point = {}

    def refuse_unsupported(self, scales_loss: bool) -> None:
        has_ranks = self._strategy.comm.world_size > 1
        clashes = {
            "other optimizers": len(self) > 1,
            "precision='fp16'": scales_loss,
            "several processes": has_ranks,
        }
        own = set(map(id, self._estimator.parameters()))
        for each in self:
            if each.needs_closure and any(clashes.values()):
                raise ValueError(
                    f"{each.kind} evaluates the loss many times in a step, and cannot be combined "
                    f"with {next(name for name in clashes if clashes[name])}"
                )
            trained = (parameter for parameter in each.parameters() if parameter.requires_grad)
            if each.needs_closure and each.masters and has_half_precision(trained):
                raise ValueError(
                    f"{each.kind} cannot step weights in half precision through float32 values, "
                    "and most of an update would be rounded away; call float() on the model, or "
                    "pass precision='bf16-true'"
                )
            if has_ranks and not own.issuperset(map(id, each.parameters())):
                raise ValueError(
                    f"optimizer {each.name!r} holds a tensor that is not a parameter of the "
                    "estimator, so ranks cannot keep it equal; make it an nn.Parameter attribute"
                )

    def refuse_shared_parameters(self) -> None:
        owners: dict[int, str] = {}
        for each in self:
            for parameter in each.parameters():
                owner = owners.setdefault(id(parameter), each.name)
                if owner != each.name and parameter.requires_grad:
                    raise ValueError(
                        f"optimizers {owner!r} and {each.name!r} share a parameter, so they cannot "
                        "step at once; yield one loss for each, or give it to one of them"
                    )

    def rates(self) -> list[list[float | None]]:
        """For each optimizer, the learning rate of each of its groups."""
        return [
            [group_settings(group).get("lr") for group in each.optimizer.param_groups]
            for each in self
        ]

    def set_rates(self, rates: Sequence[Sequence[float | None]]) -> None:
        for each, own_rates in zip(self, rates, strict=False):
            for group, rate in zip(each.optimizer.param_groups, own_rates, strict=False):
                if rate is not None:
                    group["lr"] = rate

    def state_dict(self) -> list[OptimizerState]:
        return list(map(self._state_of, self))

    def _state_of(self, named: NamedOptimizer) -> OptimizerState:
        keys = self._keys(named)
        by_key = list(zip(chain(*keys), named.parameters(), strict=True))
        state: OptimizerState = {
            "name": named.name,
            "kind": named.kind,
            "keys": keys,
            "initial_groups": named.initial_groups,
            "state_dict": named.torch_state_dict(),
            "has_stepped": named.has_stepped,
            "dtypes": {key: str(p.dtype) for key, p in by_key},
        }
        if numbers := named.changed_numbers():
            state["attributes"] = numbers
        if wrapped := named.wrapped():
            state["wrapped"] = {
                name: {key: each.state[p] for key, p in by_key if p in each.state}
                for name, each in wrapped.items()
            }
        if named.masters is not None:
            masters = named.masters.values
            state["masters"] = {key: masters[p] for key, p in by_key if p in masters}
        if named.points is not None and (point := named.points.training_point):
            values = {key: point[p] for key, p in by_key if p in point}
            state["training_point"] = values
        return state

    def load_state_dict(self, states: Sequence[OptimizerState]) -> None:
        for each in self:
            if (saved := self._predecessor(each, states)) is not None:
                self._add_groups_of_hooks(each, saved)
                self._load_one(each, saved)
                self._load_wrapped(each, saved)
                self._load_masters(each, saved.get("masters", {}))
                vars(each.optimizer).update(saved.get("attributes", {}))
                each.has_stepped = saved["has_stepped"]
                if each.points is not None and (point := saved.get("training_point")):
                    each.points.training_point = {
                        parameter: self._strategy.scatter_like(point[key], parameter)
                        for key, parameter in self._by_key(each).items()
                        if key in point
                    }

    def _load_masters(self, named: NamedOptimizer, saved: Mapping[str, Tensor]) -> None:
        for key, parameter in self._by_key(named).items() if saved else ():
            if named.masters is not None and key in saved:
                value = self._strategy.scatter_like(saved[key].detach(), parameter)
                named.masters.values[parameter] = nn.Parameter(value.to(parameter.device))

    def _by_key(self, named: NamedOptimizer) -> dict[str, Tensor]:
        keys = [key for group in self._keys(named) for key in group]
        return dict(zip(keys, named.parameters(), strict=True))

    def _keys(self, named: NamedOptimizer) -> list[list[str]]:
        """For each group, its parameters' keys. A tensor outside the estimator goes by position."""
        names = {id(p): name for name, p in self._estimator.named_parameters()}
        return [
            [
                key_of(names.get(id(parameter), f"#{named.name}.{number}.{index}"), parameter)
                for index, parameter in enumerate(group["params"])
            ]
            for number, group in enumerate(named.optimizer.param_groups)
        ]

    def _predecessor(
        self, named: NamedOptimizer, states: Sequence[OptimizerState]
    ) -> OptimizerState | None:
        """The saved optimizer of the same class that has the most parameters in common with it."""
        own = {key for group in self._keys(named) for key in group}

        def in_common(saved: OptimizerState) -> int:
            return sum(key in own for group in saved["keys"] for key in group)

        related = [each for each in states if in_common(each)]
        candidates = [each for each in related if each["kind"] == named.kind]
        if not candidates and any(each["state_dict"]["state"] for each in related):
            logger.info(
                "optimizer %r is now %s and was %s, so its state starts afresh",
                named.name,
                named.kind,
                related[0]["kind"],
            )
        return max(candidates, key=lambda s: (in_common(s), s["name"] == named.name), default=None)

    def _add_groups_of_hooks(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Add again the groups that `add_param_group` added while the session trained."""
        optimizer, first_added = named.optimizer, len(saved["initial_groups"])
        by_key = {key_of(name, p): p for name, p in self._estimator.named_parameters()}
        groups = zip(saved["keys"], saved["state_dict"]["param_groups"], strict=True)
        for keys, group in list(groups)[first_added:]:
            if keys in self._keys(named)[first_added:]:
                continue  # `Estimator.optimizers` now makes this group itself.
            # The script may have removed some of its layers since.
            parameters = [by_key[key] for key in keys if key in by_key]
            if not parameters:
                continue
            moved = set(map(id, parameters))
            for other in optimizer.param_groups:  # Unfrozen by now, they may be in another group.
                keep_in_group(other, [id(p) not in moved for p in other["params"]])
            given: list[Any] = parameters
            if "param_names" in group:
                pairs = zip(group["param_names"], keys, strict=True)
                given = [(name, by_key[key]) for name, key in pairs if key in by_key]
            optimizer.add_param_group({**group_settings(group), "params": given})
            allow_adding_again(optimizer)

    def _load_one(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Fill a state dict in the new optimizer's layout from the saved one, and load that."""
        optimizer, keys = named.optimizer, self._keys(named)
        to_load, saved_states = named.torch_state_dict(), states_by_key(saved)
        groups = to_load["param_groups"]
        named.lr_factors = carry_groups(groups, keys, named.initial_groups, saved)
        flat_keys = [key for group in keys for key in group]
        indices = [index for group in groups for index in group["params"]]
        found = [
            (parameter, index, key)
            for parameter, index, key in zip(named.parameters(), indices, flat_keys, strict=True)
            if key in saved_states
        ]
        for parameter, index, key in found:
            to_load["state"][index] = {
                name: self._strategy.scatter_like(value, parameter)
                for name, value in saved_states[key].items()
                if torch_can_load(value)
            }
        # Some optimizers put keys of their own beside these two.
        method_without_dynamo(optimizer, "load_state_dict")(
            {**saved["state_dict"], "state": to_load["state"], "param_groups": groups}
        )
        for parameter, _, key in found:
            loaded, values = optimizer.state[parameter], saved_states[key]
            has_lost_master = named.masters is None and key in saved.get("masters", {})
            if saved.get("dtypes", {}).get(key) == str(parameter.dtype) and not has_lost_master:
                self._undo_casts(loaded, values, parameter)
            finish_loading(loaded, values, parameter)

    def _load_wrapped(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Not through `load_state_dict`, which would part its groups from its wrapper's."""
        for name, inner in named.wrapped().items():
            states = saved.get("wrapped", {}).get(name, {})
            for key, parameter in self._by_key(named).items():
                if key in states and not inner.state.get(parameter):
                    inner.state[parameter] = {
                        field: self._placed(value, field, parameter, inner)
                        for field, value in states[key].items()
                    }

    def _placed(self, value: Any, field: str, parameter: Tensor, optimizer: Optimizer) -> Any:
        """A copy of a piece of state, where torch's own optimizers keep it."""
        if not isinstance(value, Tensor):
            return value
        on_device = any(optimizer.defaults.get(key) for key in ("fused", "capturable"))
        device = "cpu" if field == "step" and not on_device else parameter.device
        value = self._strategy.scatter_like(value, parameter).to(device, copy=True)
        return fused.with_strides_of(parameter, value)

    def _undo_casts(
        self, loaded: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor
    ) -> None:
        """torch casts all state to its parameter's dtype, even counts and master weights."""
        for name, value in saved.items():
            cast = loaded.get(name)
            is_tensor = isinstance(value, Tensor) and isinstance(cast, Tensor) and name != "step"
            if is_tensor and loaded[name].dtype == parameter.dtype != value.dtype:
                loaded[name] = self._strategy.scatter_like(value, parameter).to(parameter.device)


def _limit_of_each(given: GradNormLimits, names: Sequence[str]) -> list[float | None]:
    limits: list[Any]
    if isinstance(given, Mapping):
        for name in given:
            if name not in names:
                raise ValueError(
                    f"max_grad_norm names no optimizer {name!r}; {nearest(name, names)}"
                )
        limits = [given.get(name) for name in names]
    elif isinstance(given, Sequence) and not isinstance(given, str):
        limits = list(given)
    else:
        limits = [given] * len(names)
    if len(limits) != len(names):
        raise ValueError(f"max_grad_norm has {len(limits)} limits for {len(names)} optimizers")
    if 0 in limits:
        raise ValueError("max_grad_norm=0 would erase every gradient; None turns clipping off")
    return [None if limit is None else check_number("max_grad_norm", limit) for limit in limits]
