"""Which objects can hold the state of training, and what is inside each of them."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache, partial
from io import IOBase
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from trainlib.callback import Callback
from trainlib.estimator import Estimator, Link
from trainlib.utils import torch_compat
from trainlib.utils.plain import GENERATORS

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_BAGS = (SimpleNamespace, Namespace)
# What these packages make reports on a run or schedules its work, and decides nothing in it.
_OUTSIDE_TRAINING = frozenset(
    {"trainlib", "logging", "csv", "queue", "threading", "thread", "weakref"}
    | {"concurrent", "multiprocessing", "re", "matplotlib", "IPython", "ipywidgets", "rich", "PIL"}
    | {"wandb", "mlflow", "clearml", "optuna", "psutil", "pynvml", "botocore", "fsspec"}
)
_DEEPEST_LIBRARY_HELPER = 4


@lru_cache(maxsize=256)
def is_users(kind: Any) -> bool:
    """Whether the class, or a base of it, is from neither Python nor an installed package."""
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        if not (is_installed or package in sys.stdlib_module_names or package == "trainlib"):
            return True
    return False


def is_record(kind: Any) -> bool:
    """Whether an instance can be made again from its attributes, with none of its code run."""
    return kind in _BAGS or (is_users(kind) and kind.__new__ is object.__new__)


def has_state_dict(value: object) -> bool:
    return all(callable(getattr(type(value), n, None)) for n in ("state_dict", "load_state_dict"))


def is_harmless(value: object) -> bool:
    """Whether training does not depend on it: files, locks, loggers, hooks' handles and data."""
    kind = type(value)
    if inspect.isgenerator(value) or isinstance(value, nn.Module):
        return False
    if isinstance(value, IOBase | DataLoader | Dataset | np.memmap | Link | BaseException):
        return True
    if any(hasattr(kind, name) for name in ("__exit__", "close", "elapsed_time", "find_lr")):
        return True
    is_autograd_node = hasattr(kind, "next_functions")
    return is_autograd_node or kind.__module__.partition(".")[0].lstrip("_") in _OUTSIDE_TRAINING


def members(value: Any, is_saved_module: bool = False) -> dict[Any, Any] | None:
    """What is inside a container or a helper, by key or name. None for any other value.

    `is_saved_module` leaves out a module's parameters and saved buffers.
    """
    if isinstance(value, nn.Module):
        return _of_module(value, is_saved_module)
    if isinstance(value, dict):
        is_table = len(value) > 64 and SCALARS.issuperset(map(type, value.values()))
        return dict(value) if not is_table and SCALARS.issuperset(map(type, value)) else None
    if isinstance(value, list | tuple):
        return None if SCALARS.issuperset(map(type, value)) else dict(enumerate(value))
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, (Tensor, np.ndarray, Enum, type, set, *GENERATORS)):
        return None
    if isinstance(value, Dataset):  # A curriculum may move a limit in it. The rest is data.
        return {k: v for k, v in attributes_of(value).items() if type(v) in SCALARS}
    if has_state_dict(value) or hasattr(type(value), "find_lr"):
        return None
    kind: Any = type(value)
    if (
        isinstance(value, Callback)
        or is_users(kind)
        or _is_plain_helper(value, _DEEPEST_LIBRARY_HELPER)
    ):
        return attributes_of(value) or (None if isinstance(value, Iterator) else {})
    return None


def attributes_of(value: object) -> dict[str, Any]:
    found = dict(vars(value)) if hasattr(value, "__dict__") else {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _of_module(module: nn.Module, is_saved: bool) -> dict[str, Any]:
    found = torch_compat.module_attributes(module)
    kind: Any = type(module)
    if not isinstance(module, Estimator) and not is_users(kind):
        # A library's private attributes are its caches, and are not ours to set.
        found = {name: value for name, value in found.items() if not name.startswith("_")}
    # A flag or a handle that says that hooks are in place would be false of a new model.
    found = {k: v for k, v in found.items() if not (v is True and "hook" in k)}
    found = {k: v for k, v in found.items() if not isinstance(v, RemovableHandle)}
    return torch_compat.module_contents(module, with_saved=not is_saved) | found


def _is_plain_helper(value: object, depth: int) -> bool:
    """Whether a library's object, such as a scaler, is nothing but data and functions."""
    package = type(value).__module__.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names and type(value) not in _BAGS
    if not depth or is_pythons or not hasattr(value, "__dict__") or is_harmless(value):
        return False
    data = (dict, list, tuple, set, Tensor, np.ndarray, np.generic, Enum, *GENERATORS)
    return all(
        type(each) in SCALARS
        or isinstance(each, data)
        or callable(each)
        or _is_plain_helper(each, depth - 1)
        for each in vars(value).values()
    )
