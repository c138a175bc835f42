"""Find the attributes that training has changed, by comparison with the start of the call.

Say that `epoch_step` halves `self.beta`. A resumed script builds the estimator with the first
value, so the change is saved under its path, ("estimator", "beta"), and made again. What only the
script has set is not saved, and so a new argument to a constructor takes effect.
"""

from __future__ import annotations

import inspect
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.attributes.encoding import Unsavable, checksum, decoded, encoded
from trainlib.attributes.members import SCALARS, has_state_dict, is_harmless, members
from trainlib.attributes.usage import Usage, usage_in
from trainlib.callback import Callback
from trainlib.checkpoint.schema import ChangedAttribute
from trainlib.errors import SessionError
from trainlib.utils.plain import GENERATORS, generator_state, set_generator_state
from trainlib.utils.tree import leaves, reachable_leaves

Path: TypeAlias = tuple[Any, ...]

_ABSENT: Any = object()
_CONTAINERS = (dict, list, tuple)
_DEEPEST = 32
_LARGEST_CACHE = 2**16  # In bytes. It is cheaper to save a smaller one than to be wrong about it.


class _Node(NamedTuple):
    """A value at the start. Without `members` or a `checksum`, only its identity is followed."""

    value: Any
    members: dict[Any, _Node] | None = None
    checksum: object = None


class _Change(NamedTuple):
    """Whether the object itself has changed and was not replaced, and what was there before."""

    in_place: bool
    before: str


class ChangedAttributes:
    """Follows some objects, which are given by name, and all the helpers that they hold."""

    def __init__(self, roots: dict[str, Any], estimator: nn.Module, device: torch.device) -> None:
        self._roots, self._estimator, self._device = roots, estimator, device
        self._changes: dict[Path, _Change] = {}
        self._waiting: list[tuple[ChangedAttribute, Any]] = []  # Each with what a resume found.
        self._start: _Node | None = None
        self._paths: dict[int, Path] = {}  # By id, of the objects that were there at the start.
        self._saved_modules: set[nn.Module] = set()
        self._others: dict[int, object] = {}

    # Following.

    def start(self, others: Iterable[object]) -> None:
        """Note how things stand. `others` are saved elsewhere, and so are not looked into."""
        generators = torch.default_generator, getattr(np.random.rand, "__self__", None)
        self._others = {id(each): each for each in (*others, *generators)}
        self._saved_modules, self._paths = set(self._estimator.modules()), {}
        self._start = self._node((), self._roots)
        if "estimator" in self._roots:
            for name, parameter in self._estimator.named_parameters():
                self._paths[id(parameter)] = ("estimator", *name.split("."))

    @contextmanager
    def following(self, others: Iterable[object]) -> Iterator[None]:
        """The block in which a change is training's, and not the script's."""
        self.start(others)
        try:
            yield
        finally:
            self._note_changes()
            self._start = None

    def _members(self, value: Any) -> dict[Any, Any] | None:
        return members(value, isinstance(value, nn.Module) and value in self._saved_modules)

    def _node(self, path: Path, value: Any) -> _Node:
        if type(value) in SCALARS:
            return _Node(value, None, checksum(value))
        is_seen = id(value) in self._paths or id(value) in self._others
        if is_seen or path in self._changes or len(path) > _DEEPEST:
            return _Node(value)
        self._paths[id(value)] = path
        if (inside := self._members(value)) is None:
            return _Node(value, None, None if is_harmless(value) else checksum(value))
        return _Node(value, {key: self._node((*path, key), each) for key, each in inside.items()})

    def _note_changes(self) -> None:
        if self._start is not None:
            self._compare((), self._start, self._roots)

    def _compare(self, path: Path, node: _Node, value: Any) -> None:
        is_same = value is node.value
        if path in self._changes:
            if not is_same:
                self._changes[path] = self._changes[path]._replace(in_place=False)
            return
        if node.members is None:
            has_changed = not is_same if node.checksum is None else node.checksum != checksum(value)
        elif has_changed := not is_same:
            # A layer that has been made anew is in the weights, but for its attributes.
            has_changed = not isinstance(value, nn.Module) or type(value) is not type(node.value)
            has_changed = has_changed or node.value not in self._saved_modules
        if node.members is not None and not has_changed:
            if isinstance(value, nn.Module) and node.value in self._saved_modules:
                self._saved_modules.add(value)
            inside = self._members(value) or {}
            has_changed = isinstance(value, _CONTAINERS) and list(inside) != list(node.members)
            for key in () if has_changed else node.members | inside:
                before = node.members.get(key, _Node(_ABSENT))
                self._compare((*path, key), before, inside.get(key, _ABSENT))
        if has_changed:
            self._changes[path] = _Change(is_same, _described(node.value))

    def paths_in_use(self) -> list[Path]:
        """Return those of the changed attributes that their owners' code reads."""
        usages = {path: self._owner_and_usage(path)[1] for path in self._changes}
        return [
            path
            for path, usage in usages.items()
            if usage.is_read and not (usage.is_timer or usage.is_always_set or usage.is_extra_state)
        ]

    def path_of(self, value: object) -> Path | None:
        """Where an object was at the start, unless it has been replaced there."""
        path = self._paths.get(id(value))
        return path if path is not None and self.at(path) is value else None

    def at(self, path: Path) -> Any:
        value: Any = self._roots
        for key in path:
            if isinstance(value, list | tuple):
                value = value[key] if isinstance(key, int) and key < len(value) else _ABSENT
            elif isinstance(value, dict):
                value = value.get(key, _ABSENT)
            elif value is not _ABSENT:
                value = getattr(value, key, _ABSENT) if isinstance(key, str) else _ABSENT
        return value

    # Saving.

    def state_dict(self, with_values: bool = True) -> list[ChangedAttribute]:
        """Without values it serves the next call, which has the objects themselves."""
        self._note_changes()
        waiting = {entry["path"]: entry for entry, _ in self._waiting}
        entries: list[ChangedAttribute] = [{**each, "waits": True} for each in waiting.values()]
        for path, (in_place, before) in self._changes.items():
            if path not in waiting and not self._is_changed(path[:-1]):
                entries.append({"path": path, "in_place": in_place, "before": before})
                if with_values:
                    self._add_value(entries[-1])
        return entries

    def _is_changed(self, path: Path) -> bool:
        return any(path[:length] in self._changes for length in range(1, len(path) + 1))

    def _reference(self, value: object) -> Any:
        if id(value) in self._others:
            raise Unsavable(value)
        path = self.path_of(value)
        return None if path is None or self._is_changed(path) else ("reference", path)

    def _add_value(self, entry: ChangedAttribute) -> None:
        path = entry["path"]
        value = self.at(path)
        if value is _ABSENT:
            entry["deleted"] = True
            return
        owner, usage = self._owner_and_usage(path)
        if usage.is_timer or id(value) in self._others or is_harmless(value):
            return
        is_weights = isinstance(value, nn.Module) and value in set(self._estimator.modules())
        try:
            if has_state_dict(value) and not is_weights and not self._reference(value):
                entry["state"] = encoded(value.state_dict(), self._reference)
                return
            # A factory of the user's own stays with the object, so only the contents are needed.
            is_contents = entry["in_place"] and isinstance(value, dict)
            data = encoded(dict(value) if is_contents else value, self._reference)
        except Unsavable as error:
            is_output = not usage.is_read and (usage.is_appended_to or isinstance(owner, Callback))
            is_outside = id(error.args[0]) in self._others or is_harmless(error.args[0])
            if not (is_output or is_outside or _is_cache(value, usage) or usage.is_extra_state):
                entry["lost"] = _described(error.args[0])
            return
        arrays = (each for each in leaves(data) if isinstance(each, Tensor | np.ndarray))
        size = sum(math.prod(each.shape) * each.itemsize for each in arrays)
        if size <= _LARGEST_CACHE or not _is_cache(value, usage):
            entry["value"] = data
            if isinstance(owner, nn.Module) and path[-1] in dict(
                owner.named_buffers(recurse=False)
            ):
                entry["is_buffer"] = True

    def _owner_and_usage(self, path: Path) -> tuple[Any, Usage]:
        """Of the innermost attribute on the path."""
        while len(path) > 1 and isinstance(self.at(path[:-1]), _CONTAINERS):
            path = path[:-1]
        owner = self.at(path[:-1])
        kind: Any = type(owner)
        return owner, usage_in(kind).get(path[-1], Usage())

    # Restoring.

    def load_state_dict(
        self, entries: Sequence[ChangedAttribute], with_values: bool = True
    ) -> None:
        """An attribute of an object that the script no longer makes is passed over."""
        entries = [each for each in entries if self.at(each["path"][:-1]) is not _ABSENT]
        self._changes = {e["path"]: _Change(e["in_place"], e["before"]) for e in entries}
        loaded = [each for each in entries if with_values or each.get("waits")]
        # All are decoded first, since a reference is to an object as the script has made it.
        values = [self._decoded(each.get("value")) for each in loaded]
        for entry, value in zip(loaded, values, strict=True):
            path, now = entry["path"], self.at(entry["path"])
            if "value" in entry and not (entry["in_place"] and _fill(now, value)):
                _assign(self.at(path[:-1]), path[-1], value, entry.get("is_buffer", False))
            elif entry.get("deleted") and now is not _ABSENT and len(path) > 1:
                _assign(self.at(path[:-1]), path[-1], _ABSENT, False)
            elif "state" in entry and has_state_dict(now):
                now.load_state_dict(self._decoded(entry["state"]))
            elif "state" in entry or ("lost" in entry and _described(now) == entry["before"]):
                self._waiting.append((entry, now))

    def _decoded(self, data: Any) -> Any:
        def resolve(path: Path) -> Any:
            return None if (value := self.at(path)) is _ABSENT else value

        return decoded(data, resolve, self._device)

    def finish_loading(self) -> None:
        """After `on_train_start`, which may have made what is missing. Raise if it has not."""
        for entry, found in self._waiting:
            path, now = entry["path"], self.at(entry["path"])
            owner, usage = self._owner_and_usage(path)
            if "state" in entry and has_state_dict(now):
                now.load_state_dict(self._decoded(entry["state"]))
            elif now is found and (usage.is_read or not isinstance(owner, Callback)):
                raise self._cannot_resume(entry)
        self._waiting = []

    def check_estimator_is_whole(self) -> None:
        """For a call that trains nothing, and so hands the estimator back as it has been loaded."""
        for entry, _ in self._waiting:
            if "lost" in entry and entry["path"][0] == "estimator":
                raise self._cannot_resume(entry)

    def _cannot_resume(self, entry: ChangedAttribute) -> SessionError:
        path = entry["path"]
        name = type(self._estimator).__name__ if path[0] == "estimator" else path[0]
        return SessionError(
            f"cannot resume: training had changed {name.partition('#')[0]}."
            f"{'.'.join(map(str, path[1:]))} to {entry.get('lost', 'a new object')}, which a "
            "checkpoint cannot hold. Set it again in a callback's on_train_start, or derive it "
            "from a number, such as progress.epoch. Or take the weights into a new session with "
            "load_model"
        )


def _described(value: Any) -> str:
    if value is _ABSENT or value is None:
        return "nothing"
    if isinstance(value, list | tuple | dict) and len(value) <= 64:
        items = value.values() if isinstance(value, dict) else value
        return f"a {type(value).__name__} of {[type(each).__name__ for each in items]}"
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    return value.__qualname__ if is_named else f"a {type(value).__name__}"


def _is_cache(value: Any, usage: Usage) -> bool:
    """Whether each batch assigns it before anything reads it."""
    tensors = (each for each in reachable_leaves(value) if isinstance(each, Tensor))
    has_graph = any(each.grad_fn is not None for each in tensors)
    is_unread = usage.is_set_per_batch and not usage.is_read
    return not usage.is_carried and (has_graph or usage.is_always_set or is_unread)


@torch.no_grad()
def _fill(target: Any, value: Any) -> bool:
    """Give `target` the contents of `value`, so that all who hold it see them. False if unfit."""
    if isinstance(target, dict) and isinstance(value, dict):
        target.clear()
        for key, each in value.items():
            target[key] = each
    elif type(target) is not type(value) and not isinstance(target, nn.Parameter):
        return False
    elif isinstance(target, list | deque | set):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    elif isinstance(target, GENERATORS):
        set_generator_state(target, generator_state(value))
    elif isinstance(target, Tensor | np.ndarray) and target.shape == value.shape:
        target[...] = value.to(target.device) if isinstance(target, Tensor) else value
    else:
        return False
    return True


def _assign(owner: Any, key: Any, value: Any, is_buffer: bool) -> None:
    if isinstance(owner, dict | list):
        if isinstance(owner, dict) or key < len(owner):
            owner[key] = value
    elif value is _ABSENT:
        if key in getattr(owner, "__dict__", ()):
            del vars(owner)[key]
    elif is_buffer and not hasattr(owner, key):
        owner.register_buffer(key, value, persistent=False)
    elif isinstance(owner, nn.Module):
        setattr(owner, key, value)
    elif not isinstance(owner, tuple):
        object.__setattr__(owner, key, value)  # It may be a frozen dataclass.
