"""What a session records of a call of `train` or `evaluate`. It has only what was in force."""

import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from trainlib.checkpoint.session import Session
from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest
from trainlib.data.loading.inputs import data_input
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.metrics.loss_functions import setting
from trainlib.model.runner import ModelRunner, Pass
from trainlib.optim.optimizers import NamedOptimizer
from trainlib.optim.restore import group_settings
from trainlib.options import check_label, described_value
from trainlib.storage.layout import timestamp
from trainlib.supervised import Supervised
from trainlib.training.splits import DataSplits
from trainlib.training.state import TrainState
from trainlib.utils.devices import described
from trainlib.utils.environment import environment
from trainlib.utils.redaction import redacted
from trainlib.version import VERSION

OF_EACH_CALL = (
    *("options", "config", "optimizers", "schedulers", "loss", "model", "data", "sizes"),
    "trainable_parameters",
    *("command", "git", "packages", "device", "processes"),
)
"""The facts that a session keeps for every call, and not only for the latest."""


def facts_of(
    runner: ModelRunner, settings: Mapping[str, Any], state: TrainState, data: DataSplits
) -> dict[str, Any]:
    """`settings` are the trainer's arguments that are listed among the options."""
    built = [p for p in state.estimator.parameters() if not torch.nn.parameter.is_lazy(p)]
    identity = state.calls[-1].get("identity", {})
    optimizers = [_optimizer(each) for each in state.optimizers]
    trained, scored = [data.train_fingerprint, data.requested.train_checksum], data.val_fingerprint
    return {
        "estimator": runner.name,
        "options": {**_options(state, data, optimizers), **settings},
        "optimizers": optimizers,
        "schedulers": [type(each).__name__ for each in state.schedulers],
        "loss": _loss_name(state.estimator),
        "model": _short([v for k, v in identity.items() if k.startswith("the model's")]),
        "monitors": [monitor.name for monitor in data.monitors],
        "monitor_modes": state.early_stopping.modes,  # A metric object may yet change one.
        "seed": state.settings.seed,
        "versions": {
            "trainlib": VERSION,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        **environment(),
        "device": described(runner.device),
        "processes": runner.comm.world_size,
        "parameters": sum(parameter.numel() for parameter in built),
        "trainable_parameters": sum(each.numel() for each in built if each.requires_grad),
        "sizes": data.sizes(),
        "data": {"train": _short(trained), "val": _short(scored) if data.eval_sets else None},
    }


class Origin(NamedTuple):
    """The session that some weights are from, and their epoch if they are one's."""

    session: Session
    epoch: int | None


def evaluate_and_record(
    runner: ModelRunner,
    data: Any,
    options: Mapping[str, Any],
    how: Pass,
    label: str,
    origin: Origin,
) -> dict[str, float]:
    check_label(label)
    scores = runner.evaluate(data, options, how)

    def record() -> None:
        given = data_input(data, "the data", 1, {})
        entry: dict[str, Any] = {
            "epoch": origin.epoch,
            "ema": bool(options.get("ema")),
            "time": timestamp(),
        }
        entry["data"] = _short([given.fingerprint(may_read=True), given.checksum(ItemKeys())])
        origin.session.write_scores(label, {**entry, "values": scores})

    runner.comm.on_main(record)
    return scores


def _short(value: object) -> str:
    return digest(repr(value))[:8]


def _options(
    state: TrainState, data: DataSplits, optimizers: list[dict[str, Any]]
) -> dict[str, Any]:
    options, train = state.options.described(), data.train
    values = [group["eps"] for each in optimizers for group in each["groups"] if "eps" in group]
    options["lr"] = state.lr_in_force
    options["eps"] = (
        state.settings.eps if state.settings.eps in values else next(iter(values), None)
    )
    if not isinstance(train.data, DatasetView):  # The batches are made by the user's loader.
        options |= _of_loader(train.data if train.loader is None else train.loader)
    if state.options.val_data is not None or not isinstance(train.data, DatasetView):
        options["val_frac"] = None
    if not data.monitors:
        options |= {"stop_after_epochs": None, "restore_best": "never"}
    return options


def _of_loader(loader: object) -> dict[str, Any]:
    if not isinstance(loader, DataLoader):
        return {"batch_size": None}
    batcher: Any = loader.batch_sampler
    sampler = getattr(batcher, "sampler", loader.sampler if batcher is None else batcher)
    how = {"sampler": type(sampler).__name__, "num_workers": loader.num_workers}
    how["drop_last"] = bool(getattr(batcher, "drop_last", False))
    return {
        "batch_size": described_value(getattr(batcher, "batch_size", None)),
        "dataloader_kwargs": how,
    }


def _optimizer(named: NamedOptimizer) -> dict[str, Any]:
    """Give each group's settings as they were built, and the rate that its schedule starts from."""
    groups = []
    for number, group in enumerate(named.optimizer.param_groups):
        now, built = group_settings(group), named.initial_groups
        settings = dict(built[number] if number < len(built) else now)
        if "initial_lr" in now:  # OneCycleLR, for one, has rates of its own.
            settings["lr"] = now.get("max_lr", now["initial_lr"])
        groups.append(redacted({str(k): described_value(v) for k, v in settings.items()}))
    return {"name": named.name, "class": named.kind, "groups": groups}


def _loss_name(estimator: torch.nn.Module) -> str | None:
    """Name a loss of torch's. `F.cross_entropy` and `nn.CrossEntropyLoss()` get one name."""
    given = estimator.loss_fn if isinstance(estimator, Supervised) else None
    function = getattr(given, "func", given)
    if not (getattr(function, "__module__", None) or "").startswith("torch"):
        return None
    name: str = getattr(function, "__name__", type(function).__name__)
    name = name.lower().replace("_", "").removesuffix("loss").replace("binarycrossentropy", "bce")
    if smoothing := setting(given, "label_smoothing"):
        name += f", smoothed by {smoothing}"
    is_weighted = any(setting(given, key) is not None for key in ("weight", "pos_weight"))
    return name + ", weighted" * is_weighted
