"""A module's state dict under its plain keys, whether or not parts are compiled or sharded."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, listed
from trainlib.torch_compat import module_versions, set_module_versions, uncompiled_name
from trainlib.tree import to_cpu


class ModuleWeights:
    """Saves and loads a module's parameters, buffers and extra state."""

    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        self._module = module
        self._strategy = strategy

    def state_dict(self) -> dict[str, Any]:
        state = self._module.state_dict()
        return _renamed(self._strategy.gather_state(state), uncompiled_name, module_versions(state))

    def load_state_dict(self, weights: Any) -> None:
        """Loads all of `weights` or none. torch would copy what fits before it complains."""
        if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
            raise CheckpointError(f"expected a state dict, but found a {type(weights).__name__}")
        module, own = self._module, self._module.state_dict()
        given = {uncompiled_name(key): value for key, value in weights.items()}
        _check_fit(module, own, given)
        own_keys = {uncompiled_name(key): key for key in (*module_versions(own), *own)}
        state = _renamed(
            weights, lambda key: own_keys.get(uncompiled_name(key), key), module_versions(weights)
        )
        state.update({key: self._strategy.scatter_like(state[key], own[key]) for key in state})
        # Some modules resize their buffers as they load, so other shapes can only be tried.
        backup = to_cpu(own) if _shape_mismatches(module.named_buffers(), given) else None
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            if backup is not None:
                module.load_state_dict(backup)
            message = f"the saved weights do not fit this estimator: {error}"
            raise CheckpointError(message) from error


def _renamed(
    state: Mapping[str, Any], rename: Callable[[str], str], versions: Mapping[str, Any]
) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    if versions:
        set_module_versions(result, {rename(key): value for key, value in versions.items()})
    return result


def _check_fit(module: nn.Module, own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    own_keys = set(map(uncompiled_name, own))
    faults = _shape_mismatches(module.named_parameters(), given)[:3]
    if missing := sorted(own_keys - given.keys()):
        faults.append(f"it lacks {listed(missing, 4)}")
    if extra := sorted(given.keys() - own_keys):
        faults.append(f"it also has {listed(extra, 4)}")
    if faults:
        raise CheckpointError(
            f"the saved weights do not fit this {type(module).__name__}: {'; '.join(faults)}. "
            "Build the model as it was saved, or start another session"
        )


def _shape_mismatches(tensors: Iterable[tuple[str, Tensor]], given: Mapping[str, Any]) -> list[str]:
    faults = []
    for key, tensor in tensors:
        if (name := uncompiled_name(key)) in given and not nn.parameter.is_lazy(tensor):
            shape = getattr(given[name], "shape", None)
            if shape != tensor.shape:
                there = "no tensor" if shape is None else tuple(shape)
                faults.append(f"{name} is {there} there and {tuple(tensor.shape)} here")
    return faults
