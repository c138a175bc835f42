"""Float32 master values for weights in half precision.

bfloat16 has three digits, so 1.0 - 0.001 is 1.0 again, and such a weight would never move.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.utils.tree import HALF_DTYPES


def has_half_precision(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.dtype in HALF_DTYPES for parameter in parameters)


class MasterWeights:
    """Lets optimizers step float32 copies of the half-precision parameters.

    The copies are in an optimizer only while it steps, so hooks, DDP and checkpoints see the
    estimator's own parameters. Each weight is then set to its master value, rounded.

    Attributes:
        values: The master of each parameter that has had a gradient.
    """

    def __init__(self) -> None:
        self.values: dict[Tensor, Tensor] = {}

    @contextmanager
    def swapped_in(self, optimizers: Sequence[Optimizer]) -> Iterator[dict[Tensor, Tensor]]:
        """A block in which an optimizer and those inside it hold the masters, which it gives."""
        masters = {
            parameter: self._current(parameter)
            for group in optimizers[0].param_groups
            for parameter in group["params"]
            if parameter.dtype in HALF_DTYPES
            and (parameter.grad is not None or parameter in self.values)
        }
        _replace_parameters(optimizers, masters)
        try:
            yield masters
        finally:
            _replace_parameters(optimizers, {master: p for p, master in masters.items()})
            for parameter, master in masters.items():
                parameter.detach().copy_(master.detach())
                master.grad = None

    @torch.no_grad()
    def _current(self, parameter: Tensor) -> Tensor:
        master = self.values.get(parameter)
        if master is None or master.shape != parameter.shape:
            master = self.values[parameter] = nn.Parameter(parameter.float())
        else:
            # A hook, the script or `load_model` may have set weights, even through `.data`.
            master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))
        vars(master).update(vars(parameter))  # Some optimizers read marks, such as "use_muon".
        master.grad = None if parameter.grad is None else parameter.grad.float()
        return master


def _replace_parameters(optimizers: Sequence[Optimizer], new: dict[Tensor, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
        for old in [parameter for parameter in optimizer.state if parameter in new]:
            state = optimizer.state[new[old]] = optimizer.state.pop(old)
            # State is in half precision if it is from the constructor, or from "bf16-true".
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and value.dtype == old.dtype in HALF_DTYPES:
                    state[name] = value.float()
