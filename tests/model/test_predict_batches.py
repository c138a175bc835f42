"""`predict_batches` gives what `predict` does, one batch at a time."""

import weakref

import pytest
import torch

from kit.data import labelled, points
from kit.devices import current_device
from kit.models import Classifier
from kit.rank_models import Net, items, trainer_of
from kit.ranks import launch
from kit.trainers import quiet


@pytest.mark.usefixtures("device")
def test_predict_batches_is_lazy_in_order_and_keeps_nothing():
    read, trainer = [], quiet(Classifier())
    batches = trainer.predict_batches(labelled(), lambda b: read.append(1) or b, batch_size=16)
    first = next(batches)
    assert (len(read), first.device.type) == (1, "cpu")
    assert trainer.estimator.training and torch.is_grad_enabled()
    kept, first = first.clone(), weakref.ref(first)
    rest = [next(batches), next(batches)]
    assert first() is None
    wanted = Classifier().to(current_device())(points()[0].to(current_device())).cpu()
    torch.testing.assert_close(torch.cat([kept, *rest, *batches]), wanted)


def test_predict_batches_checks_its_arguments_at_once():
    with pytest.raises(ValueError, match="needs an EMA"):
        quiet(Classifier()).predict_batches(labelled(), ema=True)


def predicted_both_ways():
    trainer, data = trainer_of(Net()), items(11)
    return torch.cat(list(trainer.predict_batches(data, batch_size=4))), trainer.predict(data)


@pytest.mark.slow
def test_every_rank_gets_every_batch_in_order():
    for batched, whole in launch(2, predicted_both_ways):
        torch.testing.assert_close(batched, whole)
