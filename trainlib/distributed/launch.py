"""Pick the strategy that suits how the script was launched."""

from torch import nn

from trainlib.distributed.comm import Processes
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_choice
from trainlib.runtime.device import Placement


def strategy_named(
    name: str, estimator: nn.Module, placement: Placement, compile: bool
) -> Strategy:
    check_choice("strategy", name, ("auto", "fsdp"))
    if name == "fsdp" and (compile or placement.channels_last):
        raise ValueError(
            f"strategy='fsdp' cannot take {'compile' if compile else 'channels_last'}=True"
        )
    processes = Processes.launched(placement.device)
    if processes.size == 1:
        return Strategy(estimator, placement, processes)
    if name == "fsdp":
        from trainlib.distributed.fsdp import Sharded

        return Sharded(estimator, placement, processes)
    from trainlib.distributed.ddp import Replicated

    return Replicated(estimator, placement, processes)
