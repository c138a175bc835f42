"""Find out whether `Estimator.optimizers` uses the `lr` that it is given."""

from collections.abc import Iterable, Mapping
from typing import Any

from trainlib.arguments import arguments_of
from trainlib.backup import leaving_no_mark
from trainlib.errors import logger
from trainlib.estimator import Estimator
from trainlib.options import Options
from trainlib.rng import CPU, seeded
from trainlib.training.calls import SessionSettings
from trainlib.training.optimizers import OptimizerList, build_optimizers


def lr_in_force(
    estimator: Estimator[Any],
    optimizers: OptimizerList,
    settings: SessionSettings,
    options: Options,
) -> float | None:
    """The session's `lr` if any rate follows it, else the first rate that the estimator chose."""
    rates = _rates(group for each in optimizers for group in each.initial_groups)
    if settings.lr in rates or rates != _rates_at_other_lr(estimator, settings, rates):
        return settings.lr
    if "lr" in options.given:
        logger.warning(
            "lr=%g has no effect, because %s.optimizers does not use it; the rate is %s",
            settings.lr,
            type(estimator).__name__,
            " and ".join(f"{rate:g}" for rate in dict.fromkeys(rates)) or "the optimizer's own",
        )
    return rates[0] if rates else None


def _rates(groups: Iterable[Mapping[str, Any]]) -> list[float]:
    return [float(group["lr"]) for group in groups if group.get("lr") is not None]


def _rates_at_other_lr(
    estimator: Estimator[Any], settings: SessionSettings, rates: list[float]
) -> list[float]:
    """Only a second build can tell a rate such as `lr / 10` from a fixed one."""
    parameters = arguments_of(estimator, "optimizers")
    if "lr" not in parameters.names and not parameters.takes_all:
        return rates
    with leaving_no_mark(estimator), seeded(0, CPU):
        built = build_optimizers(estimator, settings.lr / 2 or 1e-3, settings.eps)
    return _rates(group for each in built.values() for group in each.param_groups)
