"""Training and evaluation modes, set for a block and put back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def modes_kept(root: nn.Module) -> Iterator[None]:
    before = [(module, module.training) for module in root.modules()]
    try:
        yield
    finally:
        root.train(before[0][1])  # Through `train`, which a module may have overridden.
        for module, training in before:
            module.training = training


class TrainingModes:
    """Train mode for all but the submodules that the user both froze and put in eval mode."""

    def __init__(self, root: nn.Module) -> None:
        self._held = _frozen_in_eval(root)
        root.train()
        self._hold()

    def refresh(self) -> None:
        """Give train mode to whatever has been unfrozen since."""
        if any(p.requires_grad for _, parameters in self._held for p in parameters):
            thawed = [module for module, _ in self._held]
            self._held = [each for module in thawed for each in _frozen_in_eval(module)]
            for module in thawed:
                module.train()
            self._hold()

    def _hold(self) -> None:
        for module, _ in self._held:
            module.eval()


def _frozen_in_eval(module: nn.Module) -> list[tuple[nn.Module, list[nn.Parameter]]]:
    parameters = list(module.parameters())
    if not module.training and parameters and not any(p.requires_grad for p in parameters):
        return [(module, parameters)]
    return [each for child in module.children() for each in _frozen_in_eval(child)]
