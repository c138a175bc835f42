"""What a run is, as the flat table that TensorBoard's hparams and the trackers take."""

from collections.abc import Mapping
from typing import Any

from trainlib.utils.config import flat_config

_FACTS = ("estimator", "seed", "device", "processes", "parameters")


def settings(facts: Mapping[str, Any]) -> dict[str, Any]:
    """`facts` is `Trainer.facts`, or the contents of a session.json."""
    flat = {name: facts[name] for name in _FACTS if name in facts}
    flat.update(flat_config(facts.get("config", {}), "config."))
    flat.update(facts.get("options", {}))
    flat.update(_optimizer_settings(facts))
    if parent := facts.get("parent"):
        flat["parent"] = f"{parent['session']}, epoch {parent['epoch']}, step {parent['step']}"
    if git := facts.get("git"):
        flat["git"] = git["commit"][:12] + ("-dirty" if git["dirty"] else "")
    for group in ("sizes", "versions"):
        flat.update({f"{group}.{name}": value for name, value in facts.get(group, {}).items()})
    return flat


def _optimizer_settings(facts: Mapping[str, Any]) -> dict[str, Any]:
    """A setting in which an optimizer's groups differ is the list of their values."""
    flat, optimizers = {}, facts.get("optimizers", ())
    for optimizer in optimizers:
        prefix = "optimizer" if len(optimizers) == 1 else f"optimizer_{optimizer['name']}"
        flat[prefix] = optimizer["class"]
        for key in dict.fromkeys(key for group in optimizer["groups"] for key in group):
            values = [group.get(key) for group in optimizer["groups"]]
            value = values[0] if values.count(values[0]) == len(values) else values
            if key not in ("lr", "eps") or value != facts.get("options", {}).get(key):
                flat[f"{prefix}.{key}"] = value
    if schedulers := facts.get("schedulers"):
        flat["schedulers"] = ", ".join(schedulers)
    return flat
