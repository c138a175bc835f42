"""The user's own settings, kept as plain JSON data."""

import dataclasses
import datetime
import enum
import json
import math
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from trainlib.utils.redaction import redacted
from trainlib.utils.tree import DEEPEST, nesting_error

Config: TypeAlias = dict[str, Any]

_LARGEST = 2**18  # It goes into each checkpoint's manifest.
_TIMES = (datetime.date, datetime.time, datetime.timedelta)


def plain_config(given: object) -> Config:
    """A copy of a mapping, dataclass, `Namespace` or OmegaConf object that JSON keeps as it is.

    Its secrets are redacted here, so that nothing that stores, logs or compares it meets them.
    """
    if _entries(given) is None:
        raise TypeError(
            f"config must be a mapping, a dataclass or a Namespace, not a {type(given).__name__}"
        )
    config: Config = redacted(plain_value(given, "config", most=_LARGEST))
    if (size := len(json.dumps(config, indent=3))) > _LARGEST:
        raise ValueError(
            f"config takes {size // 1024} KiB as JSON, and the limit is {_LARGEST // 1024}; "
            "keep data such as a vocabulary in a file, and its path in the config"
        )
    return config


def _entries(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):  # Reading an OmegaConf object resolves its interpolations.
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def plain_value(root: Any, name: str, most: int = 2**22) -> Any:
    """`name` is for errors. It may hold `most` values, which are counted before they are copied."""
    outer: list[int] = []
    count = 0

    def walk(value: Any, path: str) -> Any:
        nonlocal count
        is_array = isinstance(value, np.generic | np.ndarray | torch.Tensor)
        entries = None if isinstance(value, enum.Enum) else _entries(value)
        is_list = isinstance(value, Sequence | Set) and not isinstance(
            value, str | bytes | enum.Enum
        )
        if not (is_array or is_list or entries is not None):
            return _plain_leaf(value, path)
        count += math.prod(value.shape) if is_array else len(value if entries is None else entries)
        if count > most:
            raise ValueError(
                f"{name} holds over {most:,} values, which is the limit; keep data such as a "
                "vocabulary in a file, and give its path"
            )
        if id(value) in outer or len(outer) == DEEPEST:
            raise nesting_error(name, holds_itself=id(value) in outer)
        outer.append(id(value))
        if is_array:
            count -= math.prod(value.shape)  # Its list is counted next.
            result = walk(value.tolist(), path)
        elif entries is not None:
            result = {str(key): walk(entries[key], f"{path}[{key!r}]") for key in entries}
        else:
            result = [walk(each, f"{path}[{index}]") for index, each in enumerate(value)]
        outer.pop()
        return sorted(result, key=repr) if isinstance(value, Set) else result

    return walk(root, name)


def _plain_leaf(value: Any, path: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such number, and `float` reads this text back.
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, (os.PathLike, torch.dtype, torch.device, np.dtype, *_TIMES)):
        return str(value)
    if hasattr(value, "__qualname__"):  # A class or a function.
        return value.__qualname__
    raise TypeError(
        f"{path} is a {type(value).__name__}, which JSON cannot hold; "
        "give the numbers or text that it is made from"
    )


def flat_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With nested keys joined by dots, as in "model.dropout"."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat.update(flat_config(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def differences(old: Config, new: Config) -> list[str]:
    """A phrase for each setting that has changed. A secret is never shown, and is no change."""
    before, after = flat_config(redacted(old)), flat_config(redacted(new))

    def shown(settings: Config, key: str) -> str:
        return repr(settings[key]) if key in settings else "not set"

    return [
        f"{key} was {shown(before, key)} and is {shown(after, key)}"
        for key in before | after
        if key not in before or key not in after or before[key] != after[key]
    ]
