"""Several estimators as one, so that a study's members export as one file."""

from collections.abc import Sequence
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import nn

from trainlib.estimator import Estimator
from trainlib.model.export.example import filled, tensors_in
from trainlib.utils.tree import map_tensors


class Ensemble(Estimator[Any]):
    """Gives the mean output of its members, which all take the same arguments."""

    def __init__(self, members: Sequence[Estimator[Any]]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        # The signature of `forward` decides which keys of a batch become inputs, and their order.
        forward = partial(Ensemble.forward, self)
        vars(self)["forward"] = update_wrapper(forward, members[0].forward, updated=())

    def forward(self, **inputs: Any) -> Any:
        # A member may change its inputs in place.
        outputs = [each(**map_tensors(torch.clone, inputs)) for each in self.members]
        by_place = zip(*map(tensors_in, outputs), strict=True)
        return filled(outputs[0], (torch.stack(each).mean(0) for each in by_place))

    def loss(self) -> NoReturn:
        raise TypeError("an ensemble has no loss; its members are trained one by one")

    def _as_kwargs(self, batch: Any) -> Any:
        return self.members[0]._as_kwargs(batch)
