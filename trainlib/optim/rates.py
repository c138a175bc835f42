"""Find out whether `Estimator.optimizers` uses the `lr` and the `eps` that it is given."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch.optim import Optimizer

from trainlib.attributes.preserve import preserve_module_state
from trainlib.estimator import Estimator
from trainlib.optim.optimizers import OptimizerList, Rates, build_optimizers
from trainlib.optim.restore import group_settings
from trainlib.options import Options
from trainlib.utils.arguments import arguments_of
from trainlib.utils.rng import CPU, seeded
from trainlib.utils.tree import leaves


def lr_in_force(
    estimator: Estimator[Any],
    optimizers: OptimizerList,
    settings: Rates,
    options: Options,
) -> float | None:
    """The session's `lr` if it is used, else the first rate that the estimator chose.

    An `lr` or an `eps` that the call has given, and that has no effect, is an error.
    """
    built, values = [each.optimizer for each in optimizers], vars(settings)
    checked = ["lr", "eps"] if "eps" in options.given else ["lr"]
    unused = [name for name in checked if not _is_used(name, estimator, built, settings)]
    for name in options.given.intersection(unused):
        own = " and ".join(map(str, dict.fromkeys(_settings_named(name, built))))
        raise ValueError(
            f"{name}={values[name]:g} would have no effect, because {type(estimator).__name__}"
            f".optimizers does not use it{f' and sets {own}' if own else ''}; pass {name} on to "
            "the optimizer there (in Supervised, in its `optimizer`), or leave it out of the call"
        )
    return next(iter(_settings_named("lr", built)), None) if unused else settings.lr


def _is_used(name: str, estimator: Estimator[Any], built: list[Optimizer], settings: Rates) -> bool:
    values = {"lr": settings.lr, "eps": settings.eps}
    if values[name] in _settings_named(name, built):
        return True
    parameters = arguments_of(estimator, "optimizers")
    if name not in parameters.names and not parameters.takes_all:
        return False
    # Only a second build can tell a value such as `math.sqrt(lr)` from a fixed one.
    values[name], first = values[name] / 2 or 1e-3, _numbers(estimator, built)
    with preserve_module_state(estimator), seeded(0, CPU):
        other = build_optimizers(estimator, values["lr"], values["eps"])
        return first != _numbers(estimator, other.values())


def _settings_named(name: str, optimizers: Iterable[Optimizer]) -> list[Any]:
    groups = (group_settings(group) for each in optimizers for group in each.param_groups)
    return [group[name] for group in groups if group.get(name) is not None]


def _numbers(estimator: Estimator[Any], optimizers: Iterable[Optimizer]) -> list[Any]:
    """With the estimator's, since `optimizers` may keep a value there for `schedulers`."""
    found = list(vars(estimator).values())
    for each in optimizers:
        found += [*leaves(list(map(group_settings, each.param_groups))), *vars(each).values()]
    return [each for each in found if isinstance(each, Real)]
