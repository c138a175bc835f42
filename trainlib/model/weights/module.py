"""A module's state dict under its plain keys, whether or not parts are compiled or sharded."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, listed, logger
from trainlib.model.weights.foreign import LoneFile, renamings, tied_entries, unwrapped
from trainlib.model.weights.frozen import FrozenWeights
from trainlib.utils.arguments import overrides
from trainlib.utils.torch_compat import module_versions, set_module_versions, uncompiled_name


class ModuleWeights:
    """Saves and loads a module's parameters, buffers and extra state."""

    def __init__(
        self, module: nn.Module, strategy: Strategy, frozen: FrozenWeights | None = None
    ) -> None:
        self._frozen = frozen or FrozenWeights(module, strategy, leaves_out=False)
        self._module = module
        self._strategy = strategy

    def state_dict(self) -> dict[str, Any]:
        state = self._module.state_dict()
        return _renamed(state, uncompiled_name, module_versions(state))

    def load_state_dict(self, weights: Any) -> None:
        """Loads all of `weights` or none. A `LoneFile` may name them as another program does."""
        if isinstance(weights, LoneFile):
            self._load_file(weights)
        else:
            self._load(_checked(weights))

    def _load_file(self, file: LoneFile) -> None:
        own = _renamed(self._module.state_dict(), uncompiled_name, {})
        weights = _checked(unwrapped(file.contents, own, file.wants_ema))
        has_own_names = own.keys() == set(map(uncompiled_name, weights))
        if has_own_names or not (ways := renamings(self._module, own, weights)):
            self._load(weights)
            return
        errors = []
        for rename in ways:
            state = _renamed(weights, rename, module_versions(weights))
            state.update({k: v for k, v in tied_entries(self._module, state).items() if k in own})
            kept = [key for key in own if key not in state and not key.startswith(rename.part)]
            state.update({key: own[key] for key in kept})
            try:
                self._load(state)
            except CheckpointError as error:
                errors.append(error)
                continue
            if kept:
                part = rename.part.rstrip(".")
                logger.info("the file is of %r alone; not loaded: %s", part, listed(kept, 4))
            return
        raise errors[0]

    def _load(self, weights: Mapping[str, Any]) -> None:
        module, own = self._module, self._module.state_dict()
        weights = self._frozen.completed(weights)
        given = {uncompiled_name(key): value for key, value in weights.items()}
        own_keys = {uncompiled_name(key): key for key in (*module_versions(own), *own)}
        state = _renamed(
            weights, lambda key: own_keys.get(uncompiled_name(key), key), module_versions(weights)
        )
        # A lazy layer that was saved before it was built has no values to give.
        state.update({k: own[k] for k in state if k in own and nn.parameter.is_lazy(state[k])})
        state.update({key: self._strategy.scatter_like(state[key], own.get(key)) for key in state})
        # Load hooks may rename, add or resize entries, so what does not fit can only be tried.
        # torch copies the entries that fit before it complains of the others.
        faults = _faults(module, own, given)
        backup = _Backup(module) if faults else None
        try:
            module.load_state_dict(state)
        except Exception as error:
            if backup is not None:
                backup.restore()
            raise CheckpointError(
                f"the saved weights do not fit this {type(module).__name__}: "
                f"{'; '.join(faults) or error}. "
                "Build the model as it was saved, or start another session"
            ) from error


class _Backup:
    """A module's tensors and extra state. It is put back directly, so that no load hook runs."""

    def __init__(self, root: nn.Module) -> None:
        self._tensors = []
        self._extra_states = []
        for module in root.modules():
            for name, tensor in chain(
                module.named_parameters(recurse=False), module.named_buffers(recurse=False)
            ):
                data = tensor.data
                self._tensors.append(
                    (module, name, tensor, type(tensor), data, data.to("cpu", copy=True))
                )
            if overrides(module, nn.Module, "get_extra_state"):
                self._extra_states.append((module, copy.deepcopy(module.get_extra_state())))

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, tensor, kind, data, values in self._tensors:
            if getattr(module, name, None) is not tensor:
                setattr(module, name, tensor)
            if type(tensor) is not kind or tensor.data.shape != data.shape:  # Built, or resized.
                tensor.data, tensor.__class__ = data, kind
            with suppress(RuntimeError):  # What cannot be written to has not been.
                tensor.data.copy_(values)
        for module, state in self._extra_states:
            module.set_extra_state(state)


def _checked(weights: Any) -> Mapping[str, Any]:
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise CheckpointError(f"expected a state dict, but found a {type(weights).__name__}")
    return weights


def _renamed(
    state: Mapping[str, Any], rename: Callable[[str], str], versions: Mapping[str, Any]
) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    if versions:
        set_module_versions(result, {rename(key): value for key, value in versions.items()})
    return result


def _faults(module: nn.Module, own: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    own_keys = set(map(uncompiled_name, own))
    faults = _shape_mismatches(chain(module.named_parameters(), module.named_buffers()), given)[:3]
    if missing := sorted(own_keys - given.keys()):
        faults.append(f"it lacks {listed(missing, 4)}")
    if extra := sorted(given.keys() - own_keys):
        faults.append(f"it also has {listed(extra, 4)}")
    return faults


def _shape_mismatches(tensors: Iterable[tuple[str, Tensor]], given: Mapping[str, Any]) -> list[str]:
    faults = []
    for key, tensor in tensors:
        if (name := uncompiled_name(key)) in given and not nn.parameter.is_lazy(tensor):
            if nn.parameter.is_lazy(given[name]):
                continue
            shape = getattr(given[name], "shape", None)
            if shape != tensor.shape:
                there = "no tensor" if shape is None else tuple(shape)
                faults.append(f"{name} is {there} there and {tuple(tensor.shape)} here")
    return faults
