"""State as the plain data that `torch.load(weights_only=True)` reads, so loading runs no code."""

from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_AS_IS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_TAG = "__trainlib__"


def plain(value: Any, path: str = "state") -> Any:
    """A copy of the containers; tensors are shared. `path` names what cannot be saved."""
    if type(value) in _AS_IS:
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if type(value) is bytes:
        return value or {_TAG: "no bytes"}  # Empty bytes are pickled as a call that torch refuses.
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return plain(item, path)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_TAG: "array", "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if isinstance(value, deque):
        return {_TAG: "deque", "items": plain(list(value), path), "maxlen": value.maxlen}
    if isinstance(value, Mapping):
        items = {plain(k, path): plain(v, f"{path}[{k!r}]") for k, v in value.items()}
        return _like(value, items)
    if isinstance(value, list | tuple | set):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(each if type(each) in _AS_IS else plain(each, path) for each in value)
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold; "
        "use tensors, arrays, numbers, text, and lists or dicts of them"
    )


def revived(value: Any) -> Any:
    """Undo `plain`."""
    if type(value) in (list, tuple):
        return type(value)(each if type(each) in _AS_IS else revived(each) for each in value)
    if not isinstance(value, dict):
        return value
    if value.get(_TAG) == "array":
        return value["data"].numpy().view(value["dtype"]).reshape(value["shape"])
    if value.get(_TAG) == "no bytes":
        return b""
    if value.get(_TAG) == "deque":
        return deque(revived(value["items"]), value["maxlen"])
    return _like(value, {key: revived(each) for key, each in value.items()})


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if not isinstance(original, Counter | OrderedDict):
        return items
    result = Counter(items) if isinstance(original, Counter) else OrderedDict(items)
    vars(result).update(vars(original))  # A state dict's `_metadata` holds modules' versions.
    return result
