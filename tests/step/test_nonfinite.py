import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainlib import NonFiniteError, Trainer
from trainlib.metrics import accumulator as metrics
from trainlib.step import nonfinite

from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.models import Classifier, Two, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
}


def model(optimizer="adam"):
    estimator = variant(Classifier, optimizers=lambda s: OPTIMIZERS[optimizer](s.parameters()))
    estimator.net.insert(1, nn.BatchNorm1d(8))
    return estimator


def batches(bad=None):
    x, y = points(64)
    made = [{"x": x, "y": y} for x, y in zip(x.split(8), y.split(8), strict=True)]
    if bad is not None:
        made[bad]["x"] = made[bad]["x"] * math.nan
    return made


def trained_on(data, optimizer):
    return quiet(model(optimizer)).train(data, max_epochs=1)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (metrics, nonfinite):
        monkeypatch.setattr(module, "reads_are_free", lambda device: False)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("bad", [0, 4])
def test_skipping_equals_never_seeing_the_batch(optimizer, bad):
    trainer = quiet(model(optimizer))
    trainer.train(batches(bad), max_epochs=1, on_nonfinite="skip")
    rest = batches()[:bad] + batches()[bad + 1 :]
    assert_same_weights(trainer.estimator, trained_on(rest, optimizer), 0)
    assert math.isfinite(trainer.history[1]["train/loss"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_raising_names_the_place_and_poisons_nothing(optimizer):
    trainer = quiet(model(optimizer), chkpt_dir="chkpt")
    with pytest.raises(NonFiniteError, match="loss is nan for optimizer '0' in epoch 1, step 5"):
        trainer.train(batches(4), chkpt_every_steps=1)
    assert_same_weights(trainer.estimator, trained_on(batches()[:4], optimizer), 0)
    saved = [torch.load(path) for path in Path("chkpt").rglob("weights.pt")]
    assert saved
    assert all(tensor.isfinite().all() for weights in saved for tensor in weights.values())


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_late_error_comes_before_the_save_with_no_update_in_between(
    as_on_a_gpu, device, optimizer
):
    trainer = quiet(model(optimizer), device=device, chkpt_dir="chkpt")
    with pytest.raises(NonFiniteError, match="epoch 1, step 5"):
        trainer.train(batches(4))
    assert trainer.step == 8
    assert not list(Path("chkpt").rglob("weights.pt"))
    expected = quiet(model(optimizer), device=device).train(batches()[:4], max_epochs=1)
    torch.testing.assert_close(list(trainer.estimator.parameters()), list(expected.parameters()))
    assert all(buffer.isfinite().all() for buffer in trainer.estimator.buffers())


def test_only_the_optimizer_that_met_it_skips():
    estimator = variant(Two, loss=lambda self: ((self.g - 2).sqrt(), self.d**2))
    quiet(estimator).train(values(1), max_epochs=1, on_nonfinite="skip", **IN_ORDER)
    assert (estimator.g.item(), estimator.d.item()) == pytest.approx((2, 2.4))
    with pytest.raises(NonFiniteError, match="gradient's norm is inf for optimizer 'g'"):
        quiet(estimator).train(values(1), **IN_ORDER)


def test_ignore_checks_nothing():
    trained = quiet(model()).train(batches(4), max_epochs=1, on_nonfinite="ignore")
    assert trained.net[0].weight.isnan().all()


def test_fp16_raises_once_the_scale_cannot_explain_it():
    trainer = quiet(model(), precision="fp16")
    with pytest.raises(NonFiniteError, match="step 17"):
        trainer.train(batches(0)[:1], max_epochs=20)


class Reads(TorchDispatchMode):
    """Counts every way in which Python gets a number out of a tensor."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        for name in ("tolist", "numpy", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self.counted(getattr(torch.Tensor, name)))

    def counted(self, method):
        def wrapper(*args, **kwargs):
            self.count += 1
            return method(*args, **kwargs)

        return wrapper

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__.startswith(("_local_scalar_dense", "nonzero", "equal"))
        return function(*args, **kwargs or {})


def recording(self, x, y):
    self.record(size=x.abs().mean())
    return Classifier.loss(self, x, y)


def test_reads_do_not_grow_with_the_steps(as_on_a_gpu, monkeypatch):
    reads, counts = Reads(monkeypatch), []
    for size in (50, 2):
        reads.count, trainer = (
            0,
            Trainer(variant(Classifier, loss=recording), current_device(), "chkpt", None),
        )
        with reads:
            trainer.train(labelled(100), batch_size=size, val_frac=0, max_epochs=1, max_grad_norm=1)
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]
