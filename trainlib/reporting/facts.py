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
    for group in ("sizes", "versions"):
        flat.update({f"{group}.{name}": value for name, value in facts.get(group, {}).items()})
    return flat
