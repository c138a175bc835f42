"""The size of each layer's weights and gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainlib.callback import Callback
from trainlib.errors import check_count
from trainlib.utils.torch_compat import uncompiled_name

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from trainlib.trainer import Trainer


class LayerNorms(Callback):
    """Add `weight_norm/<layer>` and `grad_norm/<layer>` to the history at each evaluation.

    Both are L2 norms. The gradient's is taken before clipping, and is the root mean square over
    the steps sampled since the last evaluation.

    Args:
        every: Sample one step in this many, and the first step after each evaluation.
        depth: Join layers whose names share this many parts: with 1, `encoder.0` and `encoder.1`
            count as `encoder`. By default each module that holds parameters is a layer.
    """

    def __init__(self, every: int = 10, depth: int | None = None) -> None:
        self._every = check_count("every", every)
        self._depth = None if depth is None else check_count("depth", depth)
        self._session: str | None = None
        self._evaluated_at = 0
        self._sums: dict[str, Tensor] = {}  # By parameter: its squared norms, and their count.

    def state_dict(self) -> dict[str, Any]:
        return {"session": self._session, "evaluated_at": self._evaluated_at, "sums": self._sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._session, self._evaluated_at = state["session"], state["evaluated_at"]
        self._sums = dict(state["sums"])

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        if trainer.session.name != self._session:
            self._session, self._evaluated_at, self._sums = trainer.session.name, trainer.step, {}
        self._sums = {name: sums.to(trainer.device) for name, sums in self._sums.items()}

    def on_gradients(self, trainer: Trainer[Any, Any], optimizer: Optimizer) -> None:
        if trainer.step % self._every and trainer.step != self._evaluated_at:
            return
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in trainer.estimator.named_parameters():
            if id(parameter) in own and parameter.grad is not None:
                square = _squared_norm(parameter.grad)
                # A step that overflowed is skipped, so it says nothing about the layer.
                sample = torch.stack([square.nan_to_num(0, 0), square.isfinite().float()])
                self._sums[uncompiled_name(name)] = (
                    self._sums.get(uncompiled_name(name), 0) + sample
                )

    def on_evaluate(self, trainer: Trainer[Any, Any], row: dict[str, float]) -> None:
        squares = [
            (f"weight_norm/{self._layer(uncompiled_name(name))}", _squared_norm(parameter))
            for name, parameter in trainer.estimator.named_parameters()
            if not torch.nn.parameter.is_lazy(parameter)
        ]
        squares += [(f"grad_norm/{self._layer(n)}", s[0] / s[1]) for n, s in self._sums.items()]
        self._evaluated_at, self._sums = trainer.step, {}
        totals: dict[str, float] = {}
        values = torch.stack([square for _, square in squares]).tolist() if squares else []
        for (column, _), value in zip(squares, values, strict=True):
            totals[column] = totals.get(column, 0.0) + value
        row.update({column: math.sqrt(total) for column, total in totals.items()})

    def _layer(self, parameter: str) -> str:
        return ".".join(parameter.split(".")[:-1][: self._depth]) or parameter


def _squared_norm(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    norm: Any = torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float)))
    whole: Tensor = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    return whole.float().square()
