"""An exponential moving average (EMA) of the weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from trainlib import torch_compat
from trainlib.checkpoint.weights import ModuleWeights
from trainlib.distributed.strategy import Strategy, refuse_lazy
from trainlib.estimator import Estimator


class EMA(ModuleWeights):
    """A copy of the estimator whose parameters are averaged.

    Its buffers, extra state and plain attributes are copied from the estimator as they are.
    """

    def __init__(self, estimator: Estimator[Any], decay: float, strategy: Strategy) -> None:
        strategy.require("ema")
        refuse_lazy([*estimator.parameters(), *estimator.buffers()], "ema_decay")
        # The link is shared, so that `progress` reads the same in both.
        self.model = copy.deepcopy(estimator, {id(estimator._link): estimator._link})
        self.model.requires_grad_(False).eval().zero_grad()
        super().__init__(self.model, strategy)
        self._estimator = estimator
        self._decay = decay
        self._averaged: list[Tensor] = []
        self._trained: list[Tensor] = []
        for averaged, trained in zip(self.model.parameters(), estimator.parameters(), strict=True):
            if averaged.is_floating_point() or averaged.is_complex():
                self._averaged.append(averaged)
                self._trained.append(trained)
        self._has_buffers = any(True for _ in estimator.buffers())

    def load_state_dict(self, weights: Any) -> None:
        """A layer that the script has added or reshaped since keeps the estimator's values."""
        fitting = self.state_dict()
        for key in fitting.keys() & weights.keys():
            if getattr(weights[key], "shape", None) == getattr(fitting[key], "shape", None):
                fitting[key] = weights[key]
        super().load_state_dict(fitting)

    @torch.no_grad()
    def update(self) -> None:
        torch_compat.foreach_lerp_(self._averaged, self._trained, 1 - self._decay)
        if self._has_buffers:
            torch_compat.foreach_copy_(list(self.model.buffers()), list(self._estimator.buffers()))

    def copy_attributes(self) -> None:
        """Take over what hooks have changed, such as a loss weight that `epoch_step` anneals."""
        for own, trained in zip(self.model.modules(), self._estimator.modules(), strict=False):
            for name, value in vars(trained).items():
                if isinstance(value, int | float | str) and name[0] != "_" and name != "training":
                    vars(own)[name] = value
            if type(trained).get_extra_state is not nn.Module.get_extra_state:
                own.set_extra_state(copy.deepcopy(trained.get_extra_state()))
