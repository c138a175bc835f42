"""The outputs of `forward` for a batch, or for all of some data."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from trainlib.data.loader import Batch
from trainlib.distributed.comm import Communicator
from trainlib.training.batches import BatchPreparer
from trainlib.training.losses import EstimatorCaller
from trainlib.tree import join, map_tensors, to_cpu


class Predictor:
    """Runs `forward` on batches. Use it inside `evaluating`."""

    def __init__(self, caller: EstimatorCaller, prepare: BatchPreparer, comm: Communicator) -> None:
        self._caller = caller
        self._prepare = prepare
        self._comm = comm

    def output(self, data: Any) -> Any:
        """`forward`'s output for one batch, on the CPU and no longer in autocast's dtype."""
        output = to_cpu(self._caller.call("forward", self._prepare.kwargs(data)))
        low = self._caller.precision.dtype

        def widened(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype is low else tensor

        return output if low is None else map_tensors(widened, output)

    def predict(self, batches: Iterable[Batch]) -> Any:
        own = [self.output(batch.data) for batch in batches]
        outputs = [output for each in self._comm.all_gather(own) for output in each]
        if not outputs:
            raise ValueError("the data gave no batch")
        return join(outputs)
