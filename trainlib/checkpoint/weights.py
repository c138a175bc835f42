"""An estimator's state dict under its bare keys, whether or not parts are compiled or sharded."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, listed
from trainlib.tree import to_cpu


def bare(key: str) -> str:
    """A key without the part that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _renamed(state: Mapping[str, Any], name: Callable[[str], str], like: Any) -> dict[str, Any]:
    result = OrderedDict((name(key), value) for key, value in state.items())
    if metadata := getattr(like, "_metadata", None):
        vars(result)["_metadata"] = {name(key): value for key, value in metadata.items()}
    return result


def weights_of(module: nn.Module, strategy: Strategy) -> dict[str, Any]:
    state = module.state_dict()
    return _renamed(strategy.whole(state), bare, state)


def _misshapen(tensors: Iterable[tuple[str, Tensor]], given: Mapping[str, Any]) -> list[str]:
    faults = []
    for key, tensor in tensors:
        if (name := bare(key)) in given and not nn.parameter.is_lazy(tensor):
            shape = getattr(given[name], "shape", None)
            if shape != tensor.shape:
                there = "no tensor" if shape is None else tuple(shape)
                faults.append(f"{name} is {there} there and {tuple(tensor.shape)} here")
    return faults


def check_fit(module: nn.Module, weights: Any) -> None:
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise CheckpointError(f"expected a state dict, but found a {type(weights).__name__}")
    own, given = set(map(bare, module.state_dict())), {bare(k): v for k, v in weights.items()}
    faults = _misshapen(module.named_parameters(), given)[:3]
    if missing := sorted(own - given.keys()):
        faults.append(f"it lacks {listed(missing, 4)}")
    if extra := sorted(given.keys() - own):
        faults.append(f"it also has {listed(extra, 4)}")
    if faults:
        raise CheckpointError(
            f"the saved weights do not fit this {type(module).__name__}: {'; '.join(faults)}. "
            "Build the model as it was saved, or start another session"
        )


def load_weights(module: nn.Module, weights: Mapping[str, Any], strategy: Strategy) -> None:
    """Checked first, because `load_state_dict` copies what fits before it complains."""
    check_fit(module, weights)
    own = module.state_dict()
    actual = {bare(key): key for key in (*getattr(own, "_metadata", ()), *own)}
    state = _renamed(weights, lambda key: actual.get(bare(key), key), weights)
    state.update({key: strategy.like(value, own[key]) for key, value in state.items()})
    # Some modules resize their buffers as they load, so those can only be tried.
    doubtful = _misshapen(module.named_buffers(), {bare(k): v for k, v in weights.items()})
    before = to_cpu(own) if doubtful and not strategy.sharded else None
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        if before is not None:
            module.load_state_dict(before)
        raise CheckpointError(f"the saved weights do not fit this estimator: {error}") from error
