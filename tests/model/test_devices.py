"""What goes wrong only when there is a second device. These run on the pretend one and on CUDA."""

import copy
import math
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainlib import ArrayDataset, Callback, NonFiniteError, Supervised, Trainer
from trainlib.utils import devices
from trainlib.utils.tree import leaves

from kit import pretend_device
from kit.callbacks import AtStep, hooks
from kit.compare import assert_same_history, assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.models import Classifier, One, variant
from kit.trainers import quiet

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.devices("pretend", "cuda")]


def assert_as_on_the_cpu(make, data, batch_map=None, settings=None, **options):
    runs = [quiet(make(), seed=0, **place, **settings or {}) for place in ({"device": "cpu"}, {})]
    for trainer in runs:
        trainer.train(data, batch_map, **{"max_epochs": 2, **options})
    assert not next(runs[1].estimator.parameters()).is_cpu
    assert_same_weights(runs[0].estimator, runs[1].estimator, 1e-5)
    assert_same_history(runs[1].history, runs[0].history, 1e-5)
    return runs[1]


@contextmanager
def steps_may_not_wait(device):
    """Gives a callback that fails any of the steps 3 to 20 in which the host reads the device."""

    def on_step_end(trainer, values):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.step < 20 else "default")
        else:
            assert not 2 < trainer.step <= 20 or pretend_device.reads == []
            pretend_device.reads.clear()

    try:
        yield hooks(on_step_end=on_step_end)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def recording(self, x, y):
    self.record(size=x.abs().mean())
    return Classifier.loss(self, x, y)


def supervised(**settings):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    return Supervised(net, nn.CrossEntropyLoss(**settings))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (supervised, {}),
        (supervised, {"ema_decay": 0.9, "max_grad_norm": 1, "accumulate": 2, "batch_size": 2}),
        (lambda: variant(Classifier, loss=recording, _as_kwargs=as_x_and_y), {}),
    ],
    ids=["default", "options", "recording"],
)
def test_a_step_never_waits_for_the_device(device, make, options, is_resident):
    data = ArrayDataset(*points(100))
    with steps_may_not_wait(device) as watch:
        trainer = Trainer(make(), device, callbacks=[watch])
        options = {"batch_size": 4, "val_frac": 0, "max_epochs": 1, **options}
        trainer.train(data.to(device) if is_resident else data, **options)
    assert trainer.step == 25


def as_x_and_y(self, batch):
    return {"x": batch[0], "y": batch[1]}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_watch_notices_a_read(device):
    reading = variant(One, loss=lambda self, x: self(x).mean() * x.sum().item())
    with steps_may_not_wait(device) as watch, pytest.raises((AssertionError, RuntimeError)):
        quiet(reading, callbacks=[watch]).train(values(1, 1, 1, 1), batch_size=1, val_frac=0)


@pytest.mark.parametrize(
    "overlapping", [lambda x: x[:, :1].expand(-1, 4), lambda x: x[:, :3].unfold(1, 2, 1)]
)
def test_a_batch_whose_elements_overlap(overlapping):
    def batch_map(batch):
        return {**batch, "x": overlapping(batch["x"])}

    def make():
        return variant(Classifier, forward=lambda self, x: self.net(x.flatten(1)))

    assert_as_on_the_cpu(make, labelled(), batch_map)


@pytest.mark.parametrize(
    "action",
    [
        Trainer.stop,
        lambda trainer: trainer.evaluate(values(1)),
        lambda trainer: trainer.predict(values(1)),
        lambda trainer: trainer.export("m.safetensors", {"x": torch.ones(2)}),
    ],
    ids=["stop", "evaluate", "predict", "export"],
)
def test_a_nan_that_the_host_has_not_seen_yet_is_raised_before_any_result(action):
    results = []

    def on_step_end(trainer, _):
        if trainer.step == 3:
            results.append(action(trainer))

    trainer = quiet(One(), callbacks=[hooks(on_step_end=on_step_end)])
    with pytest.raises(NonFiniteError, match="step 2"):
        trainer.train(values(1, math.nan, 1, 1, 1), batch_size=1, **IN_ORDER)
    assert (trainer.step, results) == (3, [None] if action is Trainer.stop else [])
    assert trainer.estimator.w.item() == pytest.approx(-0.1)


def sometimes_a_constant(self, x, y):
    is_empty = bool(y[0] == 0)
    self.record(aux=0.0 if is_empty else x.mean(), share=np.float64(0.5))
    return torch.tensor(0.0, requires_grad=True) if is_empty else Classifier.loss(self, x, y)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_loss_or_a_recorded_value_that_is_sometimes_on_the_host(accumulate):
    seen = []
    watch = hooks(on_step_end=lambda _, values: seen.append([v.item() for v in values.values()]))
    assert_as_on_the_cpu(
        lambda: variant(Classifier, loss=sometimes_a_constant),
        labelled(),
        settings={"callbacks": [watch]},
        batch_size=4,
        accumulate=accumulate,
    )
    on_cpu, on_device = torch.tensor(seen).chunk(2)
    torch.testing.assert_close(on_device, on_cpu)


@pytest.mark.parametrize("has_own_optimizer", [False, True])
def test_a_trained_scalar_that_is_no_parameter_and_stays_on_the_host(has_own_optimizer):
    class Tempered(Classifier):
        def __init__(self):
            super().__init__()
            self.log_scale = torch.zeros((), requires_grad=True)

        def forward(self, x):
            return self.net(x) * self.log_scale.exp()

        def optimizers(self):
            groups = [list(self.parameters()), [self.log_scale]]
            groups = groups if has_own_optimizer else [groups[0] + groups[1]]
            return [torch.optim.Adam(each, 0.01) for each in groups]

    trainer = assert_as_on_the_cpu(Tempered, labelled(), batch_size=8, max_grad_norm=0.1)
    assert trainer.estimator.log_scale != 0


class Keeps(Callback):
    def on_step_end(self, trainer, values):
        self.loss = values["loss"]

    def state_dict(self):
        return {"loss": getattr(self, "loss", None)}

    def load_state_dict(self, state):
        self.loss = state["loss"]


def test_every_saved_tensor_is_on_the_cpu_and_tied_weights_stay_tied(device):
    estimator = Classifier()
    estimator.twin = estimator.net[0]
    trainer = quiet(estimator, device=device, chkpt_dir="chkpt", callbacks=[Keeps()])
    trainer.train(labelled(), max_epochs=1, ema_decay=0.5)
    files = {path.name: torch.load(path) for path in Path(trainer.checkpoint_path(1)).glob("*.pt")}
    assert files.keys() == {"weights.pt", "ema.pt", "state.pt"}
    assert {each.device.type for each in leaves(files) if torch.is_tensor(each)} == {"cpu"}
    weights = files["weights.pt"]
    assert weights["twin.weight"].data_ptr() == weights["net.0.weight"].data_ptr()
    torch.testing.assert_close(weights, estimator.state_dict(), check_device=False)


@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_a_session_resumes_on_another_device(device, starts_on_cpu):
    options = {"batch_size": 8, "max_epochs": 3, "lr": 0.01, "resume_latest": True}
    halt = AtStep(8)
    for place in ("cpu", device) if starts_on_cpu else (device, "cpu"):
        trainer = Trainer(Classifier(), place, tblog_dir=None, seed=0, callbacks=[halt])
        trainer.train(labelled(), **options)
    unbroken = quiet(Classifier(), seed=0).train(labelled(), **{**options, "resume_latest": False})
    assert trainer.history["step"] == [0, 6, 12, 18]
    assert_same_weights(trainer.estimator, unbroken, 1e-5)


@pytest.fixture
def as_on_mps(monkeypatch):
    monkeypatch.setattr(pretend_device, "has_float64", False)
    devices.has_float64.cache_clear()
    yield
    devices.has_float64.cache_clear()


@pytest.mark.devices("pretend")
@pytest.mark.parametrize("is_resident", [False, True])
def test_float64_on_a_device_without_it(as_on_mps, device, is_resident, caplog):
    def make():
        loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
        share = {"share": lambda output, labels: np.float64(0.5)}
        return Supervised(Classifier().net, loss_fn, metrics=share)

    x, y = points()
    data = ArrayDataset({"inputs": x.double(), "labels": y, "unused": x.double()})
    trained = quiet(make(), seed=0).train(data.to(device) if is_resident else data, max_epochs=2)
    plain = quiet(make(), seed=0, device="cpu").train(ArrayDataset(x, y), max_epochs=2)
    assert_same_weights(trained, plain)
    assert caplog.messages == []


@pytest.mark.devices("pretend")
def test_bf16_that_is_only_emulated_or_absent(monkeypatch, caplog):
    def only_emulated(including_emulation=True):
        return including_emulation

    monkeypatch.setattr(torch.pretend, "is_bf16_supported", only_emulated, raising=False)
    quiet(One(), precision="bf16")
    assert "only emulates bf16" in caplog.text
    monkeypatch.setattr(torch.pretend, "is_bf16_supported", lambda **_: False)
    with pytest.raises(ValueError, match="does not support precision='bf16'"):
        quiet(One(), precision="bf16")


def test_copies_of_an_rnn_have_their_weights_in_one_block():
    """cuDNN warns otherwise, which fails the test."""

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x[:, :, None])[0][:, -1]

    original = Supervised(Recurrent(1, 2, batch_first=True), F.cross_entropy)
    trainer, (x, y) = quiet(original), points()
    trainer.train(ArrayDataset(x, y), max_epochs=1, ema_decay=0.5)
    averaged = trainer.ema(x.to(trainer.device)).cpu()
    torch.testing.assert_close(averaged, trainer.predict(ArrayDataset(x), ema=True))
    quiet(copy.deepcopy(original)).train(ArrayDataset(x, y), max_epochs=1)


@pytest.mark.devices("cuda")
def test_the_card_and_its_memory_are_reported():
    trainer = quiet(Classifier())
    trainer.train(labelled(), max_epochs=1)
    assert trainer.facts["device"] == f"cuda:0 ({torch.cuda.get_device_name(0)})"
    assert 0 < trainer.history[1]["memory/peak_mib"] <= torch.cuda.max_memory_allocated() / 2**20
