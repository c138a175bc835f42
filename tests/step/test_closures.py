"""An optimizer that asks for a closure, as SAM does, matches a plain loop."""

import pytest
import torch
import torch.nn.functional as F

from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points
from kit.models import Classifier, variant
from kit.trainers import quiet


class Sam(torch.optim.Optimizer):
    """Foret et al. (2021), around another optimizer. It expects gradients, and a closure."""

    needs_closure = True

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr, momentum=0.9)

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        climbs = [0.5 * p.grad / norm for p in parameters]
        torch._foreach_add_(parameters, climbs)
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(parameters, climbs)
        self.base.step()


class SamThatCallsFirst(Sam):
    def step(self, closure=None):
        closure()
        super().step(closure)


@pytest.mark.parametrize("kind", [Sam, SamThatCallsFirst])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_sam_matches_a_plain_loop_in_two_passes_a_step(kind, accumulate):
    model, (x, y), passes = Classifier(), points(48), []
    optimizer = Sam(model.parameters(), 0.1)
    for rows in torch.arange(48).split(16) * 2:

        def closure(rows=rows):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()

        closure()
        optimizer.step(closure)

    trainer = quiet(variant(Classifier, optimizers=lambda self: kind(self.parameters(), 0.1)))
    trainer.estimator.net.register_forward_hook(lambda net, *_: passes.append(net.training))
    for epochs in (1, 2):  # The inner optimizer's momentum must outlive a call.
        size = 16 // accumulate
        options = {"batch_size": size, "accumulate": accumulate, "max_epochs": epochs}
        trainer.train(labelled(48), **options, **IN_ORDER)
    assert_same_weights(trainer.estimator, model)
    assert sum(passes) == 6 * 2 * accumulate
