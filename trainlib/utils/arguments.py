"""Give each method the keys of the batch that it names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from trainlib.errors import nearest

_known: WeakKeyDictionary[Any, list[inspect.Parameter]] = WeakKeyDictionary()


class Arguments:
    """The parameters of one bound method, after the first `skip`."""

    def __init__(self, method: Callable[..., Any], label: str, skip: int = 0) -> None:
        parameters = _parameters_of(method)
        self.label = label
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)][skip:]
        self.names = tuple(p.name for p in named)
        self.required = frozenset(p.name for p in named if p.default is p.empty)

    def check(self, keys: Collection[str], owner: str) -> None:
        for name in self.names:
            if name in self.required and name not in keys:
                raise TypeError(
                    f"{self.label} requires {name!r}, which {owner} lacks; {nearest(name, keys)}"
                )

    def pick(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The keys that the method names, in the order of its parameters."""
        if tuple(batch) == self.names:  # The usual case, and the quickest.
            return batch
        if not self.required <= batch.keys():
            self.check(batch, "the batch")
        if self.takes_all:
            return batch
        return {name: batch[name] for name in self.names if name in batch}


def _parameters_of(method: Callable[..., Any]) -> list[inspect.Parameter]:
    """Remembered by function, since `inspect` takes as long as a small model's evaluation."""
    if not (inspect.ismethod(method) and inspect.isfunction(method.__func__)):
        return list(inspect.signature(method).parameters.values())
    if method.__func__ not in _known:
        _known[method.__func__] = list(inspect.signature(method).parameters.values())
    return _known[method.__func__]


def arguments_of(owner: object, method: str, skip: int = 0) -> Arguments:
    return Arguments(getattr(owner, method), f"{type(owner).__name__}.{method}", skip)


def overrides(value: object, base: type, method: str) -> bool:
    """Whether `value` has a `method` other than the one it would inherit from `base`."""
    found = getattr(value, method)
    return getattr(found, "__func__", found) is not getattr(base, method)
