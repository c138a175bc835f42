"""What makes a run this run: its model, data, transforms, seed and the options that decide it.

A resume and a study both compare identities, so that a finished run is never taken for another.
The `config` belongs to it too, and is compared entry by entry where it is stored.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainlib.attributes.description import Description, layers_of
from trainlib.data.fingerprint import digest
from trainlib.options import Options

Identity: TypeAlias = dict[str, Any]
"""By the name of each part, its value or a hash. A part that one side lacks is not compared."""

LAYERS, SEED, TORCH_SEED = "the model's layers", "seed", "torch.manual_seed"
REPLACED = "replaced calls"  # The arguments of failed calls whose place this one has taken.
LIMITS = ("max_epochs", "max_steps")
_OPTIONS = (
    *("lr", "eps", "max_grad_norm", "steps_per_epoch", "accumulate", "val_every", "ema_decay"),
    *(*LIMITS, "stop_after_epochs"),
)
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_LARGEST_CHOSEN_SEED = 2**32  # torch seeds itself with 64 random bits.

# For each estimator, the settings that training has changed: by path, its value after and before.
_changed: WeakKeyDictionary[nn.Module, dict[str, tuple[str | None, str | None]]] = (
    WeakKeyDictionary()
)


class Definition:
    """A model and the functions that prepare its batches, as the script has set them up."""

    def __init__(self, estimator: nn.Module, functions: Iterable[Any]) -> None:
        self._estimator, self._functions = estimator, list(functions)
        self._at_start = self._described()

    def _described(self) -> dict[str, str]:
        model, transforms = Description(), Description()
        model.add_model(self._estimator)
        for number, function in enumerate(self._functions):
            transforms.add(str(number), function)
        parts = {
            "the model's settings": model.settings,
            f"the model's code ({_PYTHON})": model.code,
            "the transforms or the batch map": transforms.settings,
            f"the code of the transforms or the batch map ({_PYTHON})": transforms.code,
        }
        entries = {f"{part}\n{k}": v for part, each in parts.items() for k, v in each.items()}
        entries |= {f"{part}\n": "" for part in parts}
        entries |= {f"{LAYERS}\n{k}": v for k, v in _by_path(layers_of(self._estimator)).items()}
        for path, (after, before) in _changed.get(self._estimator, {}).items():
            if entries.get(path) == after:
                entries.pop(path, None)
                entries |= {} if before is None else {path: before}
        return entries

    def identity(self) -> Identity:
        by_part: dict[str, list[str]] = {}
        for path, value in sorted(self._at_start.items()):
            by_part.setdefault(path.partition("\n")[0], []).append(f"{path} {value}")
        layers = [line.partition("\n")[2] for line in by_part.pop(LAYERS, [])]
        hashes = {part: digest("\n".join(lines)) for part, lines in by_part.items()}
        return {LAYERS: "\n".join(layers), **hashes}

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Leave out of later definitions what the block changes, such as an annealed weight."""
        try:
            yield
        finally:
            pairs = _changed.pop(self._estimator, {})
            before, after = self._at_start, self._described()
            pairs |= {path: (after.get(path), before.get(path)) for path in before | after}
            _changed[self._estimator] = {k: v for k, v in pairs.items() if v[0] != v[1]}


def option_parts(options: Options, batch_size: int, seed: int | None, precision: str) -> Identity:
    """`batch_size` is that of the training data, which may be a `DataLoader`'s own."""
    described, loading = options.described(), options.dataloader_kwargs
    torch_seed = torch.initial_seed()
    return {
        **{name: described[name] for name in _OPTIONS},
        "batch_size": batch_size,
        "shuffle": bool(loading.get("shuffle", True)),
        "drop_last": bool(loading.get("drop_last")),
        "monitor": [each.name for each in options.monitor if each.name != "val/loss"],
        "precision": precision,
        SEED: seed,
        TORCH_SEED: torch_seed if seed is None and torch_seed < _LARGEST_CHOSEN_SEED else None,
    }


def brief(identity: Identity) -> Identity:
    """Return it with a hash for its layers, small enough for a manifest."""
    kept = {name: value for name, value in identity.items() if name != REPLACED}
    return {**kept, LAYERS: digest(kept[LAYERS])} if LAYERS in kept else kept


def differences(saved: Identity, own: Identity, ignored: Collection[str] = ()) -> dict[str, str]:
    """Return a phrase for each part that differs, by the name of the part."""
    found = {}
    for name, value in own.items():
        if name in saved and saved[name] != value and name not in ignored:
            is_hash = name.startswith("the ")
            found[name] = f"{name} changed" if is_hash else f"{name} was {saved[name]}, not {value}"
    return found


def replaced_layers(saved: Identity, own: Identity) -> list[str]:
    """Return a phrase for each layer whose place is taken by one of another kind."""
    old, new = (_by_path(each.get(LAYERS, "")) for each in (saved, own))
    return [f"{k} was {old[k]}, not {new[k]}" for k in new if old.get(k, new[k]) != new[k]]


def _by_path(layers: str) -> dict[str, str]:
    return dict(line.rpartition(" ")[::2] for line in layers.splitlines())


def left_to_session(options: Options) -> set[str]:
    """Return the options that the call has not given, and that a session then keeps as it was."""
    return {"lr", "eps"} - options.given


def distance(about: Mapping[str, Any], own: Identity, options: Options) -> int | None:
    """Return in how many parts a session differs, if a call with no name may take it up at all.

    `about` is its newest manifest. A session that has nothing left to do must be the very same
    run. One that goes on may get other limits, and an unfinished one a smaller batch.
    """
    end, found = about.get("end"), []
    done = about["epoch"] - (end == "cut short"), about["step"]
    has_room = all(own[k] is None or count < own[k] for k, count in zip(LIMITS, done, strict=True))
    for saved in about["runs"]:
        changed, free = differences(saved, brief(own)), set[str]()
        if saved is about["runs"][-1] and has_room:
            free |= {*LIMITS, "stop_after_epochs"}
            if end != "stopped early" or "stop_after_epochs" in changed:
                free |= {TORCH_SEED, *left_to_session(options)}
        if end is None:
            free |= {TORCH_SEED}
            if own["batch_size"] < saved["batch_size"]:
                free |= {"batch_size", "accumulate"}
        if own[SEED] is None and TORCH_SEED in free:
            free |= {SEED}
        if None in (own[TORCH_SEED], saved[TORCH_SEED]):
            free |= {TORCH_SEED}
        if changed.keys() <= free:
            found.append(len(changed))
    return min(found, default=None)
