"""The estimator's optimizers, and their state carried over by parameter name."""

import inspect
from collections import deque
from collections.abc import Mapping, Sequence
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
from trainlib.torch_compat import uncompiled_name
from trainlib.training import fused
from trainlib.training.calls import Settings
from trainlib.tree import map_tensors

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# How an optimizer runs is decided anew for each call; `load_state_dict` would bring the old back.
_NOT_CARRIED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def build_optimizers(estimator: Estimator[Any], lr: float, eps: float) -> dict[str, Optimizer]:
    """What `Estimator.optimizers` gives, by name. Unnamed ones are numbered."""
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

    Attributes:
        built: The settings of each parameter group, as `Estimator.optimizers` made them.
        has_stepped: Whether it has stepped in the step under way.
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
        self.built = [_group_settings(group) for group in optimizer.param_groups]
        self.has_stepped = False
        self.lr_factors: list[float] = []

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """Dense tensors through which the gradients can be measured and scaled."""
        found, has_sparse = [], False
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if gradient.is_sparse:  # Repeated rows must be summed before they are squared.
                    parameter.grad = gradient = gradient.coalesce()
                    gradient, has_sparse = gradient.values(), True
                found.append(gradient)
        if has_sparse:
            fused.unfuse_sparse_groups(self.optimizer)
        return found

    def can_skip_on_device(self) -> bool:
        return fused.can_skip_on_device(self.optimizer)

    def step(self, skip: Tensor | None) -> None:
        """Update the parameters, unless `skip` holds 1."""
        fused.step_optimizer(self.optimizer, skip)
        self.has_stepped = True


class Optimizers(list[NamedOptimizer]):
    """The optimizers of one call of `train`, in the order of their losses.

    A later call builds them anew, perhaps with other parameters or groups. State is therefore
    matched by a parameter's *key*, which is its name and shape, and not by its position.
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        strategy: Strategy,
        settings: Settings,
        max_grad_norm: GradNormLimits,
    ) -> None:
        built = build_optimizers(estimator, settings.lr, settings.eps)
        names = list(built)
        limits = _limit_of_each(max_grad_norm, names)
        super().__init__(map(NamedOptimizer, names, column_suffixes(names), built.values(), limits))
        self._estimator = estimator
        self._strategy = strategy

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

    def state_dict(self) -> list[OptimizerState]:
        return [
            {
                "name": each.name,
                "kind": each.kind,
                "keys": self._keys(each),
                "built": each.built,
                "state": self._strategy.gather_state(each.optimizer.state_dict()),
                "has_stepped": each.has_stepped,
            }
            for each in self
        ]

    def load_state_dict(self, states: Sequence[OptimizerState]) -> None:
        for each in self:
            if (saved := self._predecessor(each, states)) is not None:
                self._add_groups_of_hooks(each, saved)
                self._load_one(each, saved)
                each.has_stepped = saved["has_stepped"]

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

        candidates = [each for each in states if each["kind"] == named.kind and in_common(each)]
        return max(candidates, key=lambda s: (in_common(s), s["name"] == named.name), default=None)

    def _add_groups_of_hooks(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        """Add again the groups that `add_param_group` added while the session trained."""
        optimizer, first_added = named.optimizer, len(saved["built"])
        by_key = {_key(name, p): p for name, p in self._estimator.named_parameters()}
        groups = zip(saved["keys"], saved["state"]["param_groups"], strict=True)
        for keys, group in list(groups)[first_added:]:
            if keys in self._keys(named)[first_added:]:
                continue  # `Estimator.optimizers` now makes this group itself.
            if lost := [key for key in keys if key not in by_key]:
                logger.warning(
                    "a parameter group that was added to optimizer %r is dropped, because the "
                    "estimator has no parameter %s",
                    *(named.name, lost[0]),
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

    def _load_one(self, named: NamedOptimizer, saved: OptimizerState) -> None:
        optimizer, old = named.optimizer, saved["state"]
        old_group_of, old_state_of = {}, {}
        for number, (keys, group) in enumerate(
            zip(saved["keys"], old["param_groups"], strict=True)
        ):
            for key, index in zip(keys, group["params"], strict=True):
                old_group_of[key], old_state_of[key] = number, old["state"].get(index)

        new_groups, new_keys = optimizer.state_dict()["param_groups"], self._keys(named)
        named.lr_factors = []
        for number, (keys, group) in enumerate(zip(new_keys, new_groups, strict=True)):
            before = next((old_group_of[key] for key in keys if key in old_group_of), None)
            factor = 1.0
            if number >= len(named.built):  # A group that a hook added follows the first one.
                factor = named.lr_factors[0]
                group.update({key: group[key] * factor for key in _RATES if key in group})
            elif before is not None and before < len(saved["built"]):
                old_group, old_built = old["param_groups"][before], saved["built"][before]
                factor = _carry_settings(group, named.built[number], old_group, old_built)
            named.lr_factors.append(factor)

        state = optimizer.state_dict()["state"]
        parameters, set_afterwards = named.parameters(), []
        flat_keys = [key for keys in new_keys for key in keys]
        indices = [index for group in new_groups for index in group["params"]]
        for parameter, key, index in zip(parameters, flat_keys, indices, strict=True):
            if (values := old_state_of.get(key)) is not None:
                state[index] = {
                    name: self._strategy.scatter_like(value, parameter)
                    for name, value in values.items()
                    if _torch_can_load(value)
                }
                set_afterwards.append((parameter, values))
        optimizer.load_state_dict({**old, "state": state, "param_groups": new_groups})
        for parameter, values in set_afterwards:
            loaded = optimizer.state[parameter]
            for name, value in values.items():
                if not _torch_can_load(value):
                    loaded[name] = _moved_to(value, parameter)
                elif isinstance(loaded.get(name), Tensor):
                    loaded[name] = fused.with_strides_of(parameter, loaded[name])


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
    built: Mapping[str, Any],
    old_group: Mapping[str, Any],
    old_built: Mapping[str, Any],
) -> float:
    """Keep what training has changed in a group, except where its author has changed it since.

    Rates are scaled as the author has scaled `lr`, and that factor is returned.
    """
    factor: float | None = built["lr"] / old_built["lr"] if old_built.get("lr") else None
    for key, value in old_group.items():
        if key in _RATES:
            if factor is not None and value is not None:
                group[key] = value * factor
        elif key not in _NOT_CARRIED and built.get(key) == old_built.get(key):
            group[key] = value
    return 1.0 if factor is None else factor


def _torch_can_load(value: object) -> bool:
    """`Optimizer.load_state_dict` rebuilds every iterable, which ruins text, arrays and deques."""
    return value is None or isinstance(value, Tensor | Number | list | tuple | dict)


def _moved_to(value: Any, parameter: Tensor) -> Any:
    if isinstance(value, deque):
        return deque(map_tensors(lambda t: t.to(parameter.device), list(value)), value.maxlen)
    return value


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
