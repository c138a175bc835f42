"""Keep gradient checkpointing on in frozen layers, which stay in eval mode.

transformers checkpoints a layer `if self.gradient_checkpointing and self.training`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trainlib.utils.tree import reachable_leaves


def checkpointed_layers(root: nn.Module) -> set[nn.Module]:
    """The innermost modules that have it turned on. A model may have the flag of its layers too."""
    inner = {layer for child in root.children() for layer in checkpointed_layers(child)}
    return inner or ({root} if getattr(root, "gradient_checkpointing", None) is True else set())


class CheckpointedLayer:
    """Gives one module train mode for that test. Its submodules stay in eval mode.

    Its own `forward` may apply functional dropout. So it sees eval mode wherever it can, and the
    dropout rates that it keeps as numbers are 0 until `close`.
    """

    def __init__(self, module: nn.Module) -> None:
        module.training = self._was_training = True
        self._module, own = module, vars(module)
        self._rates = {k: v for k, v in own.items() if "drop" in k and type(v) is float}
        own.update(dict.fromkeys(self._rates, 0.0))
        self._handles = [
            module.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            module.register_forward_hook(self._after_forward, always_call=True),
        ]

    def close(self) -> None:
        vars(self._module).update(self._rates)
        for handle in self._handles:
            handle.remove()

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._was_training = module.training
        has_made_test = type(module).__call__ is not nn.Module.__call__
        inputs = (each for each in reachable_leaves((args, kwargs)) if isinstance(each, Tensor))
        # With no gradient to pass on, as in a teacher, there are no activations to save.
        if has_made_test or not torch.is_grad_enabled() or not any(x.requires_grad for x in inputs):
            module.training = False

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        module.training = self._was_training
