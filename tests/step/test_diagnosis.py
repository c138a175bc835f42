"""`NonFiniteError` names the items and the place at fault."""

import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, default_collate

from trainlib import ArrayDataset, Callback, Estimator, NonFiniteError
from trainlib.step import diagnosis, nonfinite

from kit.replays import capture_at_once
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setenv("TRAINLIB_CHECK_EVERY_STEP", "1")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Net(Estimator):
    """A negative `x` breaks it in `root`, and a zero in the backward pass."""

    def __init__(self):
        super().__init__()
        self.gain, self.root = nn.Parameter(torch.ones(4)), Root()
        self.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, x):
        return self.head(self.root(x * self.gain)).squeeze(1)

    def loss(self, x, y):
        return F.mse_loss(self(x), y)


def data(x=None, y=None, at=37, count=64):
    fields = {"x": torch.rand(count, 4) + 1, "y": torch.rand(count)}
    if x is not None:
        fields["x"][at, 1] = x
    if y is not None:
        fields["y"][at] = y
    return ArrayDataset(fields)


def failure(estimator, dataset, settings=None, **options):
    if isinstance(dataset, ArrayDataset):
        options = {"batch_size": 8, "val_frac": 0, **options}
    with pytest.raises(NonFiniteError) as caught:
        quiet(estimator, **settings or {}).train(dataset, **{"max_epochs": 1, **options})
    return caught.value


CAUSES = [
    ({"x": math.nan}, "field 'x'"),
    ({"x": -math.inf}, "field 'x'"),
    ({"y": math.inf}, "field 'y'"),
    ({"x": -1}, "module 'root'"),
    ({"y": 1e30}, "loss"),
    ({"x": 0}, "backward operation SqrtBackward0"),
]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("poison", "source"), CAUSES)
def test_it_names_the_item_and_the_source(poison, source, accumulate):
    error = failure(Net(), data(**poison), accumulate=accumulate)
    assert (error.source, error.indices) == (source, [37])
    assert "At fault are the dataset's items 37." in str(error)
    again = pickle.loads(pickle.dumps(error))
    assert (again.indices, again.source, str(again)) == (error.indices, source, str(error))


def test_the_message_has_the_operation_and_its_line():
    place = r"the module 'root', a Root \(test_diagnosis.py, line \d+\)"
    for x, text in [(-1, f"nan first appeared in sqrt in {place}"), (0, f"Backward0, of {place}")]:
        with pytest.raises(NonFiniteError, match=text):
            raise failure(Net(), data(x))


def in_reverse(items):
    return default_collate(items[::-1])


def test_indices_pass_through_splits_views_and_loaders():
    whole = data(math.nan)
    view = whole.subset(range(63, 20, -1))
    assert failure(
        Net(), view, batch_size=7, val_frac=0.1, dataset_split_kwargs={"seed": 1}
    ).indices == [37]
    loader = DataLoader(Subset(whole, range(24, 64)), batch_size=8, shuffle=True)
    assert failure(Net(), loader).indices == [37]
    reordered = failure(Net(), DataLoader(whole, batch_size=8, collate_fn=in_reverse))
    assert reordered.indices == [37]
    stream = failure(Net(), [whole.batch(range(30, 40))])
    assert (stream.indices, stream.source) == ([], "field 'x'")
    assert "the batch's rows 7." in str(stream)


class Masked(Net):
    def loss(self, x, y):
        errors = self(x) - y
        return errors[~y.isnan()].square().mean()


class BadlyMasked(Net):
    def loss(self, x, y):
        return torch.where(y.isnan(), 0, (self(x) - y).square()).mean()


def half_labelled(**poison):
    fields = data(**poison).batch(range(64))
    fields["y"][::2] = math.nan
    return ArrayDataset(fields)


@pytest.mark.parametrize(("poison", "source"), CAUSES)
def test_labels_that_are_masked_are_not_blamed(poison, source):
    error = failure(Masked(), half_labelled(**poison), dataloader_kwargs={"shuffle": False})
    assert (error.source, error.indices) == (source, [37])


def test_a_mask_that_misses_the_gradient_and_a_batch_with_no_label():
    error = failure(BadlyMasked(), data(y=math.nan))
    assert (error.source, error.indices) == ("backward operation PowBackward0", [37])
    assert "from the field 'y'" in str(error)
    error = failure(
        Masked(), data(y=math.nan, at=slice(8, 16)), dataloader_kwargs={"shuffle": False}
    )
    assert (error.source, error.indices) == ("loss", list(range(8, 16)))


class Attending(Estimator):
    """Time comes first, and is as long as the batch."""

    def __init__(self):
        super().__init__()
        self.attention, self.root = nn.MultiheadAttention(4, 2), Root()
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, x, padding):
        x = x.transpose(0, 1)
        mixed, _ = self.attention(x, x, x, key_padding_mask=padding, attn_mask=self.causal)
        return mixed + self.root(x)

    def loss(self, x, padding):
        return self(x, padding).square().mean()


@pytest.mark.parametrize(
    ("field", "value", "source"),
    [
        ("x", math.nan, "field 'x'"),
        ("x", -1, "module 'root'"),
        ("padding", -math.inf, "module 'attention'"),
    ],
)
def test_an_attention_mask_is_not_blamed(field, value, source):
    fields = {"x": torch.rand(16, 8, 4), "padding": torch.zeros(16, 8)}
    fields["padding"][:, 6:] = -math.inf
    fields[field][11, 0] = value
    error = failure(Attending(), ArrayDataset(fields), dataloader_kwargs={"shuffle": False})
    assert (error.source, error.indices) == (source, [11])


def test_a_weight_and_a_norm_that_overflows():
    class Steep(Net):
        def loss(self, x, y):
            return super().loss(x, y) + self.gain.sum() * 1e30

    estimator = Net()
    estimator.head[3].bias.data.fill_(math.nan)
    assert failure(estimator, data()).source == "parameter 'head.3.bias'"
    assert failure(Steep(), data()).source == "gradient of 'gain'"


@pytest.mark.devices("cpu")
def test_float8():
    estimator = Net()
    estimator.root.forward = lambda x: x.to(torch.float8_e4m3fn).float()
    assert failure(estimator, data(math.nan)).indices == [37]


class Unlucky(Net):
    def loss(self, x, y):
        return super().loss(x, y) + (torch.rand(()) - 0.03).log().to(x.device)


def test_the_random_numbers_are_those_of_the_step():
    assert failure(Unlucky(), data(), max_epochs=100).source == "loss"


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("kind", "poison"), [(Net, -1), (Unlucky, None)])
def test_a_replayed_step(monkeypatch, kind, poison):
    replayed, estimator = capture_at_once(monkeypatch), kind()
    estimator.head[1] = nn.Identity()
    torch.manual_seed(3)
    dataset = data(poison, at=900, count=2000)
    error = failure(estimator, dataset, dataloader_kwargs={"shuffle": False})
    assert replayed[-1] == estimator.progress.step
    if poison:
        assert (error.source, error.indices) == ("module 'root'", [900])
    else:
        first = 8 * replayed[-1]
        assert (error.source, error.indices) == ("loss", list(range(first, first + 8)))


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_a_compiled_step():
    options = {"dataloader_kwargs": {"shuffle": False}}
    error = failure(Net(), data(-1, at=61), {"compile": True}, **options)
    assert (error.source, error.indices) == ("module 'root'", [61])


class WithClosure(Net):
    def optimizers(self):
        return torch.optim.LBFGS(self.head.parameters(), 0.1, max_iter=2)


class Yielding(Net):
    def loss(self, x, y):
        yield self.head(x).square().mean()
        yield super().loss(x, y)

    def optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.01), torch.optim.SGD([self.gain], 0.01)


class Simultaneous(Yielding):
    def loss(self, x, y):
        return tuple(super().loss(x, y))


class Reentrant(Net):
    def forward(self, x):
        return self.head(checkpoint(self.root, x * self.gain, use_reentrant=True)).squeeze(1)


@pytest.mark.parametrize("kind", [WithClosure, Yielding, Simultaneous, Reentrant])
def test_other_kinds_of_step(kind):
    error = failure(kind(), data(-1), accumulate=2)
    assert (error.source, error.indices) == ("module 'root'", [37])
    if kind is not WithClosure:
        error = failure(kind(), data(0), accumulate=2)
        assert (error.source, error.indices) == ("backward operation SqrtBackward0", [37])


class Marking(Reentrant):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []

    def loss(self, x, y):
        self.calls += 1
        self.seen.append(random.random())
        self.record(size=x.nan_to_num().mean())
        return super().loss(x.mul_(1.01), y)


def test_it_leaves_no_mark(monkeypatch):
    class Gradients(Callback):
        def on_gradients(self, trainer, optimizer):
            self.latest = [each.grad for each in trainer.estimator.parameters()]

    def after_failure():
        torch.manual_seed(0)
        callback, dataset = Gradients(), data(math.nan)
        trainer = quiet(Marking(), seed=0, callbacks=[callback])
        with pytest.raises(NonFiniteError):
            trainer.train(dataset, batch_size=8, val_frac=0)
        gradients = [each.clone() for each in callback.latest]
        trainer.train(dataset, batch_size=8, val_frac=0, max_epochs=1, on_nonfinite="skip")
        own = trainer.estimator
        return gradients, own.state_dict(), own.calls, own.seen, trainer.history[1]["train/size"]

    found = after_failure()
    monkeypatch.setattr(diagnosis.Diagnosis, "explain", lambda *_: None)
    torch.testing.assert_close(found, after_failure(), rtol=0, atol=0, equal_nan=True)


def test_the_error_stays_if_the_step_cannot_be_run_again_or_is_then_finite():
    class Once(Net):
        calls = iter([math.nan])

        def loss(self, x, y):
            return super().loss(x, y) * next(self.calls)

    class Spoiling(Callback):
        def on_gradients(self, trainer, optimizer):
            trainer.estimator.gain.grad.fill_(math.inf)

    error = failure(Once(), data(count=8))
    assert (error.source, error.indices) == (None, list(range(8)))
    assert "the loss is nan" in str(error)
    assert "could not be run again (StopIteration)" in str(error)
    error = failure(Net(), data(count=8), {"callbacks": [Spoiling()]})
    assert (error.source, error.indices) == (None, list(range(8)))
    assert "the step was finite" in str(error)


def test_a_late_error_says_how_to_get_there(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(nonfinite, "reads_are_free", lambda device: False)
    monkeypatch.delenv("TRAINLIB_CHECK_EVERY_STEP")
    dataset, settings = data(-1), {"seed": 0}
    late = failure(Net(), dataset, settings)
    assert (late.source, late.indices) == (None, [])
    assert "set TRAINLIB_CHECK_EVERY_STEP=1" in late.__notes__[0]
    monkeypatch.setenv("TRAINLIB_CHECK_EVERY_STEP", "1")
    error = failure(Net(), dataset, settings)
    assert (error.source, error.indices) == ("module 'root'", [37])
    assert str(error).partition(";")[0] == str(late).partition(";")[0]
