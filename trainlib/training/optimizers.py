"""The estimator's optimizers, and their state carried over by parameter name."""

import inspect
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainlib.arguments import arguments_of
from trainlib.checkpoint.schema import OptimizerState
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_number, logger, nearest
from trainlib.estimator import Estimator
from trainlib.options import GradNormLimits
from trainlib.torch_compat import import_dynamo, uncompiled_name
from trainlib.training import fused
from trainlib.training.calls import SessionSettings
from trainlib.training.schedule_free import TwoPoints, has_two_points
from trainlib.tree import leaves, map_tensors

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# How an optimizer runs is decided anew for each call; `load_state_dict` would bring the old back.
_NOT_CARRIED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def build_optimizers(estimator: Estimator[Any], lr: float, eps: float) -> dict[str, Optimizer]:
    """What `Estimator.optimizers` gives, by name. Unnamed ones are numbered."""
    import_dynamo()
    arguments = arguments_of(estimator, "optimizers").pick({"lr": lr, "eps": eps})
    built: Any = estimator.optimizers(**arguments)
    if not isinstance(built, Mapping):
        built = dict(enumerate(built if isinstance(built, tuple | list) else [built]))
    if not built or not all(isinstance(each, Optimizer) for each in built.values()):
        kinds = [type(each).__name__ for each in built.values()]
        raise TypeError(
            f"optimizers must return an optimizer, or a tuple or mapping of them: {kinds}"
        )
    return {str(name): optimizer for name, optimizer in built.items()}


def column_suffixes(names: Sequence[str]) -> list[str]:
    """What tells the optimizers' columns apart, as in "loss_critic". A lone one needs none."""
    return [f"_{name}" for name in names] if len(names) > 1 else [""]


class NamedOptimizer:
    """One torch optimizer, with its name and its clipping limit.

    It switches torch's stock optimizers to their fused kernels, where that is safe.

    Attributes:
        initial_groups: The settings of each parameter group, as `Estimator.optimizers` made them.
        has_stepped: Whether it has stepped in the step under way.
        points: None unless it is scored at another point than it trains at.
        lr_factors: By how much `load_state_dict` has scaled the saved rates of each group.
    """

    def __init__(
        self, name: str, suffix: str, optimizer: Optimizer, max_grad_norm: float | None
    ) -> None:
        fused.fuse(optimizer)
        self.name, self.suffix, self.kind = name, suffix, type(optimizer).__name__
        self.loss_name, self.lr_name = f"loss{suffix}", f"lr{suffix}"
        self.grad_norm_name = f"grad_norm{suffix}"
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.initial_groups = [_group_settings(group) for group in optimizer.param_groups]
        self.has_stepped = False
        self.points = TwoPoints(optimizer) if has_two_points(optimizer) else None
        self.lr_factors: list[float] = []

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """Dense tensors through which the gradients can be measured and scaled."""
        found = []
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

    def can_skip_on_device(self) -> bool:
        return fused.can_skip_on_device(self.optimizer)

    def step(self, skip: Tensor | None) -> None:
        """`optimizer.step()`, unless `skip` holds 1. For plain Adam, its kernel directly."""
        if self.points is not None:  # A gradient hook may have evaluated.
            self.points.to_training()
        fused.step_optimizer(self.optimizer, skip)
        self.has_stepped = True


class OptimizerList(list[NamedOptimizer]):
    """The optimizers of one call of `train`, in the order of their losses.

    A later call builds them anew, perhaps with other parameters or groups. State is therefore
    matched by a parameter's *key*, which is its name and shape, and not by its position.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        strategy: Strategy,
        settings: SessionSettings,
        max_grad_norm: GradNormLimits,
    ) -> None:
        built = build_optimizers(estimator, settings.lr, settings.eps)
        names = list(built)
        limits = _limit_of_each(max_grad_norm, names)
        super().__init__(map(NamedOptimizer, names, column_suffixes(names), built.values(), limits))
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
            [_group_settings(group).get("lr") for group in each.optimizer.param_groups]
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
        state: OptimizerState = {
            "name": named.name,
            "kind": named.kind,
            "keys": self._keys(named),
            "initial_groups": named.initial_groups,
            "state_dict": self._strategy.gather_state(named.optimizer.state_dict()),
            "has_stepped": named.has_stepped,
        }
        if named.points is not None and (point := named.points.training_point):
            values = {key: point[p] for key, p in self._by_key(named).items() if p in point}
            state["training_point"] = self._strategy.gather_state(values)
        return state

    def load_state_dict(self, states: Sequence[OptimizerState]) -> None:
        for each in self:
            if (saved := self._predecessor(each, states)) is not None:
                self._add_groups_of_hooks(each, saved)
                self._load_one(each, saved)
                each.has_stepped = saved["has_stepped"]
                if each.points is not None and (point := saved.get("training_point")):
                    each.points.training_point = {
                        parameter: self._strategy.scatter_like(point[key], parameter)
                        for key, parameter in self._by_key(each).items()
                        if key in point
                    }

    def _by_key(self, named: NamedOptimizer) -> dict[str, Tensor]:
        keys = [key for group in self._keys(named) for key in group]
        return dict(zip(keys, named.parameters(), strict=True))

    def _keys(self, named: NamedOptimizer) -> list[list[str]]:
        """For each group, its parameters' keys. A tensor outside the estimator goes by position."""
        names = {id(p): name for name, p in self._estimator.named_parameters()}
        return [
            [
                _key(names.get(id(parameter), f"#{named.name}.{number}.{index}"), parameter)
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
            logger.warning(
                "optimizer %r is now %s and was %s, so its state starts afresh",
                named.name,
                named.kind,
                related[0]["kind"],
            )
        return max(candidates, key=lambda s: (in_common(s), s["name"] == named.name), default=None)

    def _add_groups_of_hooks(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Add again the groups that `add_param_group` added while the session trained."""
        optimizer, first_added = named.optimizer, len(saved["initial_groups"])
        by_key = {_key(name, p): p for name, p in self._estimator.named_parameters()}
        groups = zip(saved["keys"], saved["state_dict"]["param_groups"], strict=True)
        for keys, group in list(groups)[first_added:]:
            if keys in self._keys(named)[first_added:]:
                continue  # `Estimator.optimizers` now makes this group itself.
            if lost := [key for key in keys if key not in by_key]:
                logger.warning(
                    "a parameter group that was added to optimizer %r is dropped, because the "
                    "estimator has no parameter %s",
                    named.name,
                    lost[0],
                )
                continue
            parameters = [by_key[key] for key in keys]
            moved = set(map(id, parameters))
            for other in optimizer.param_groups:  # Unfrozen by now, they may be in another group.
                _keep_in_group(other, [id(p) not in moved for p in other["params"]])
            given: list[Any] = parameters
            if "param_names" in group:
                given = list(zip(group["param_names"], parameters, strict=True))
            optimizer.add_param_group({**_group_settings(group), "params": given})
            _allow_adding_again(optimizer)

    def _load_one(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Fill a state dict in the new optimizer's layout from the saved one, and load that."""
        optimizer, keys = named.optimizer, self._keys(named)
        fresh, saved_states = optimizer.state_dict(), _states_by_key(saved)
        groups = fresh["param_groups"]
        named.lr_factors = _carry_groups(groups, keys, named.initial_groups, saved)
        flat_keys = [key for group in keys for key in group]
        indices = [index for group in groups for index in group["params"]]
        found = [
            (parameter, index, saved_states[key])
            for parameter, index, key in zip(named.parameters(), indices, flat_keys, strict=True)
            if key in saved_states
        ]
        for parameter, index, values in found:
            fresh["state"][index] = {
                name: self._strategy.scatter_like(value, parameter)
                for name, value in values.items()
                if _torch_can_load(value)
            }
        # Some optimizers put keys of their own beside these two.
        optimizer.load_state_dict(
            {**saved["state_dict"], "state": fresh["state"], "param_groups": groups}
        )
        for parameter, _, values in found:
            _finish_loading(optimizer.state[parameter], values, parameter)


def _allow_adding_again(optimizer: Optimizer) -> None:
    """A hook that does not know of the resume may add its group again. The restored one stays."""
    reference = weakref.ref(optimizer)  # The optimizer holds the function below.

    def add_param_group(param_group: dict[str, Any]) -> None:
        owner, given = reference(), param_group["params"]
        assert owner is not None
        if isinstance(given, Iterator):
            param_group["params"] = given = list(given)
        wanted = {id(each) for each in leaves(given) if isinstance(each, Tensor)}
        if all(set(map(id, group["params"])) != wanted for group in owner.param_groups):
            type(owner).add_param_group(owner, param_group)

    vars(optimizer)["add_param_group"] = add_param_group


def _states_by_key(saved: OptimizerState) -> dict[str, dict[str, Any]]:
    """Each parameter's saved state, such as Adam's "step", "exp_avg" and "exp_avg_sq"."""
    states, groups = saved["state_dict"]["state"], saved["state_dict"]["param_groups"]
    return {
        key: states[index]
        for keys, group in zip(saved["keys"], groups, strict=True)
        for key, index in zip(keys, group["params"], strict=True)
        if index in states
    }


def _carry_groups(
    groups: list[dict[str, Any]],
    keys: list[list[str]],
    initial_groups: list[dict[str, Any]],
    saved: OptimizerState,
) -> list[float]:
    """Give each group the settings of the saved one that had its parameters.

    Returns the factor by which each group's rates were scaled.
    """
    old_number_of = {key: number for number, names in enumerate(saved["keys"]) for key in names}
    old_groups, old_initial = saved["state_dict"]["param_groups"], saved["initial_groups"]
    factors: list[float] = []
    for number, group in enumerate(groups):
        old = next((old_number_of[key] for key in keys[number] if key in old_number_of), None)
        factor = 1.0
        if number >= len(initial_groups):  # A group that a hook added follows the first one.
            factor = factors[0]
            group.update({key: group[key] * factor for key in _RATES if key in group})
        elif old is not None and old < len(old_initial):
            factor = _carry_settings(
                group, initial_groups[number], old_groups[old], old_initial[old]
            )
        factors.append(factor)
    return factors


def _key(name: str, parameter: Tensor) -> str:
    return f"{uncompiled_name(name)}{[] if is_lazy(parameter) else list(parameter.shape)}"


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, because a scheduler writes into a rate that is a tensor."""
    pairs = ((key, value) for key, value in group.items() if key not in _NOT_CARRIED)
    return {key: value.tolist() if isinstance(value, Tensor) else value for key, value in pairs}


def _keep_in_group(group: dict[str, Any], keep: Sequence[bool]) -> None:
    for key in ("params", "param_names"):
        if key in group:
            group[key][:] = [each for each, kept in zip(group[key], keep, strict=True) if kept]


def _carry_settings(
    group: dict[str, Any],
    initial: Mapping[str, Any],
    old_group: Mapping[str, Any],
    old_initial: Mapping[str, Any],
) -> float:
    """Keep what training has changed in a group, except where its author has changed it since.

    Rates are scaled as the author has scaled `lr`, and that factor is returned.
    """
    factor: float | None = initial["lr"] / old_initial["lr"] if old_initial.get("lr") else None
    for key, value in old_group.items():
        if key in _RATES:
            if factor is not None and value is not None:
                group[key] = value * factor
        elif key not in _NOT_CARRIED and initial.get(key) == old_initial.get(key):
            group[key] = value
    return 1.0 if factor is None else factor


def _torch_can_load(value: object) -> bool:
    """`Optimizer.load_state_dict` rebuilds every iterable, which ruins text, arrays and deques."""
    if isinstance(value, dict):
        return all(map(_torch_can_load, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_torch_can_load, value))
    return value is None or isinstance(value, Tensor | Number)


def _finish_loading(loaded: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor) -> None:
    """Add what torch could not load, and lay each tensor out as its parameter is."""
    for name, value in saved.items():
        if isinstance(value, deque):
            items = map_tensors(lambda tensor: tensor.to(parameter.device), list(value))
            loaded[name] = deque(items, value.maxlen)
        elif not _torch_can_load(value):
            loaded[name] = map_tensors(lambda tensor: tensor.to(parameter.device), value)
        elif isinstance(loaded.get(name), Tensor):
            loaded[name] = fused.with_strides_of(parameter, loaded[name])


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
