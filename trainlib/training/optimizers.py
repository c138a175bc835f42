"""The estimator's optimizers, and their state carried from one call to the next by parameter."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainlib.arguments import arguments_of
from trainlib.checkpoint.weights import bare
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_number, nearest
from trainlib.estimator import Estimator
from trainlib.runtime.fused import Stepper, fuse, laid_out_as
from trainlib.training.options import Limits

RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# How an optimizer runs is decided anew; `load_state_dict` would bring the old choice back.
_NOT_CARRIED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def named_optimizers(estimator: Estimator[Any], lr: float, eps: float) -> dict[str, Optimizer]:
    made: Any = estimator.optimizers(
        **arguments_of(estimator, "optimizers").pick({"lr": lr, "eps": eps})
    )
    if not isinstance(made, Mapping):
        made = dict(enumerate(made if isinstance(made, tuple | list) else [made]))
    if not made or not all(isinstance(each, Optimizer) for each in made.values()):
        kinds = [type(each).__name__ for each in made.values()]
        raise TypeError(
            f"optimizers must return an optimizer, or a tuple or mapping of them: {kinds}"
        )
    return {str(name): optimizer for name, optimizer in made.items()}


def suffixes_of(names: Sequence[str]) -> list[str]:
    return [f"_{name}" for name in names] if len(names) > 1 else [""]


def limits_of(given: Limits, names: Sequence[str]) -> list[float | None]:
    if isinstance(given, Mapping):
        for name in given:
            if name not in names:
                raise ValueError(
                    f"max_grad_norm names no optimizer {name!r}; {nearest(name, names)}"
                )
        given = [given.get(name) for name in names]
    limits = (
        list(given)
        if isinstance(given, Sequence) and not isinstance(given, str)
        else [given] * len(names)
    )
    if len(limits) != len(names):
        raise ValueError(f"max_grad_norm has {len(limits)} limits for {len(names)} optimizers")
    if 0 in limits:
        raise ValueError("max_grad_norm=0 would erase every gradient; None turns clipping off")
    return [None if limit is None else check_number("max_grad_norm", limit) for limit in limits]


class Slot:
    """One optimizer, with its name and its clipping limit."""

    def __init__(self, name: str, suffix: str, optimizer: Optimizer, limit: float | None) -> None:
        self.name, self.suffix, self.optimizer, self.limit = name, suffix, optimizer, limit
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.stepper = Stepper(optimizer)
        self.built = [_settings(group) for group in optimizer.param_groups]

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def clear(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, because a scheduler writes into a rate that is a tensor."""
    pairs = ((key, value) for key, value in group.items() if key not in _NOT_CARRIED)
    return {key: value.tolist() if isinstance(value, Tensor) else value for key, value in pairs}


class Slots(list[Slot]):
    def __init__(
        self, estimator: Estimator[Any], strategy: Strategy, lr: float, eps: float, limits: Limits
    ) -> None:
        named = named_optimizers(estimator, lr, eps)
        names = list(named)
        for optimizer in named.values():
            fuse(optimizer)
        super().__init__(
            map(Slot, names, suffixes_of(names), named.values(), limits_of(limits, names))
        )
        self._strategy, self._lr = strategy, lr
        self._names = {id(p): bare(name) for name, p in estimator.named_parameters()}

    def _keys(self, slot: Slot) -> list[list[str]]:
        """What identifies each parameter of each group: its name and shape."""

        def key(parameter: Tensor, place: str) -> str:
            shape = [] if is_lazy(parameter) else list(parameter.shape)
            return f"{self._names.get(id(parameter), place)}{shape}"

        return [
            [key(p, f"#{slot.name}.{number}.{index}") for index, p in enumerate(group["params"])]
            for number, group in enumerate(slot.optimizer.param_groups)
        ]

    def state_dict(self) -> dict[str, Any]:
        slots = [
            {
                "name": slot.name,
                "kind": type(slot.optimizer).__name__,
                "keys": self._keys(slot),
                "built": slot.built,
                "state": self._strategy.whole(slot.optimizer.state_dict()),
            }
            for slot in self
        ]
        return {"lr": self._lr, "slots": slots}

    def load_state_dict(
        self, state: Mapping[str, Any], rescheduled: Sequence[Optimizer] = ()
    ) -> dict[int, list[float]]:
        """Gives the factor applied to each group's rates, by the optimizer's id.

        The rates of a `rescheduled` optimizer are left as its schedulers have set them.
        """
        factors = {}
        for slot in self:
            keys = self._keys(slot)
            own = {key for group in keys for key in group}

            def kinship(
                old: Mapping[str, Any], slot: Slot = slot, own: set[str] = own
            ) -> tuple[int, bool]:
                shared = sum(key in own for group in old["keys"] for key in group)
                return shared * (old["kind"] == type(slot.optimizer).__name__), old[
                    "name"
                ] == slot.name

            old = max(state["slots"], key=kinship)
            if kinship(old)[0]:
                asked = self._lr / state["lr"] if state["lr"] and self._lr != state["lr"] else None
                factors[id(slot.optimizer)] = self._carry(
                    slot, keys, old, asked, slot.optimizer in rescheduled
                )
        return factors

    def _carry(
        self,
        slot: Slot,
        keys: list[list[str]],
        old: Mapping[str, Any],
        asked: float | None,
        rescheduled: bool,
    ) -> list[float]:
        new, saved = slot.optimizer.state_dict(), old["state"]
        places = {
            key: (number, index)
            for number, (names, group) in enumerate(
                zip(old["keys"], saved["param_groups"], strict=True)
            )
            for key, index in zip(names, group["params"], strict=True)
        }
        factors = []
        groups = zip(
            keys, new["param_groups"], slot.optimizer.param_groups, slot.built, strict=True
        )
        for names, group, live, built in groups:
            for key, index, parameter in zip(names, group["params"], live["params"], strict=True):
                if (kept := saved["state"].get(places.get(key, (0, None))[1])) is not None:
                    new["state"][index] = {
                        k: self._strategy.like(v, parameter) for k, v in kept.items()
                    }
            number = next((places[key][0] for key in names if key in places), len(old["built"]))
            factors.append(1.0)
            if number < len(old["built"]) and not rescheduled:
                factors[-1] = _merge(
                    group, built, saved["param_groups"][number], old["built"][number], asked
                )
        slot.optimizer.load_state_dict(
            {**saved, "state": new["state"], "param_groups": new["param_groups"]}
        )
        for parameter, values in slot.optimizer.state.items():
            for key, value in values.items():
                if isinstance(value, Tensor):
                    values[key] = laid_out_as(value, parameter)
        return factors


def _merge(
    group: dict[str, Any],
    built: Mapping[str, Any],
    saved: Mapping[str, Any],
    built_before: Mapping[str, Any],
    asked: float | None,
) -> float:
    """Keep what the run has changed in a group, except where its author has changed it since."""
    factor = asked
    if factor is None and built_before.get("lr"):
        factor = built["lr"] / built_before["lr"]
    for key, value in saved.items():
        if key in RATES and factor is not None and value is not None:
            group[key] = value * factor
        elif key not in (*RATES, *_NOT_CARRIED) and built.get(key) == built_before.get(key):
            group[key] = value
    return 1.0 if factor is None else factor
