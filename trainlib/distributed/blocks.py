"""Which of an estimator's modules FSDP gathers on their own."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.errors import logger


def default_blocks(estimator: nn.Module, in_sequences: bool) -> list[nn.Module]:
    """The members of the outermost ModuleLists, unless their weights are tied to others.

    With `in_sequences`, also the members of Sequentials that are outside those.
    """
    uses = Counter(id(p) for _, p in estimator.named_parameters(remove_duplicate=False))

    def is_member(child: nn.Module, parent: nn.Module) -> bool:
        if type(child).forward is nn.Module.forward:
            return False
        if in_sequences and isinstance(parent, nn.Sequential):
            has_list = any(isinstance(each, nn.ModuleList) for each in child.modules())
            return not has_list and not isinstance(child, nn.Sequential)
        return isinstance(parent, nn.ModuleList)

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if is_member(child, module):
                inside = Counter(id(p) for _, p in child.named_parameters(remove_duplicate=False))
                if inside and all(uses[key] == count for key, count in inside.items()):
                    yield child
            else:
                yield from search(child)

    return list(search(estimator))


def allow_changes_in_place(estimator: nn.Module, blocks: list[nn.Module]) -> None:
    """Call it before sharding. FSDP's hook on a view is lost to a `ReLU(inplace=True)` after it."""
    sequences = (each for each in estimator.modules() if isinstance(each, nn.Sequential))
    for block in set(blocks).intersection(member for each in sequences for member in each):
        block.register_forward_hook(_copied)


def _copied(block: nn.Module, inputs: Any, output: Any) -> Any:
    return output.clone() if isinstance(output, Tensor) and torch.is_grad_enabled() else None


def report_large_root(estimator: nn.Module, blocks: list[nn.Module]) -> None:
    in_blocks = {id(parameter) for block in blocks for parameter in block.parameters()}
    total = sum(each.numel() for each in estimator.parameters())
    outside = sum(each.numel() for each in estimator.parameters() if id(each) not in in_blocks)
    if 2 * outside > total:
        logger.info(
            "%.0f%% of the weights are in no block, and every rank gathers those at once; put the "
            "layers in an nn.ModuleList or an nn.Sequential, or choose blocks with fully_shard",
            100 * outside / total,
        )
