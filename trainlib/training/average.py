"""An exponential moving average of the weights."""

import copy
from typing import Any

import torch

from trainlib.distributed.strategy import refuse_lazy
from trainlib.estimator import Estimator


class Average:
    """Parameters are averaged. Buffers, extra state and plain attributes are the model's own."""

    def __init__(self, estimator: Estimator[Any], decay: float) -> None:
        refuse_lazy([*estimator.parameters(), *estimator.buffers()], "ema_decay")
        self._source, self._decay = estimator, decay
        # The link is shared, so that `progress` reads the same in both.
        self.model = copy.deepcopy(estimator, {id(estimator._link): estimator._link})
        self.model.requires_grad_(False).eval().zero_grad()
        pairs = list(zip(self.model.parameters(), estimator.parameters(), strict=True))
        self._own: list[torch.Tensor] = [
            own for own, _ in pairs if own.is_floating_point() or own.is_complex()
        ]
        self._live: list[torch.Tensor] = [
            live for own, live in pairs if own.is_floating_point() or own.is_complex()
        ]
        self._has_buffers = any(True for _ in estimator.buffers())

    def update(self) -> None:
        with torch.no_grad():
            torch._foreach_lerp_(self._own, self._live, 1 - self._decay)
            if self._has_buffers:
                torch._foreach_copy_(list(self.model.buffers()), list(self._source.buffers()))

    def mirror(self) -> None:
        """Take over what hooks have changed, such as a loss weight that `epoch_step` anneals."""
        for own, live in zip(self.model.modules(), self._source.modules(), strict=False):
            for name, value in vars(live).items():
                if isinstance(value, int | float | str) and name[0] != "_" and name != "training":
                    vars(own)[name] = value
            if type(live).get_extra_state is not torch.nn.Module.get_extra_state:
                own.set_extra_state(copy.deepcopy(live.get_extra_state()))
