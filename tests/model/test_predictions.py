"""What `predict` gives back: its randomness, how batches are joined, and where they are."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

from trainlib import ArrayDataset

from kit.data import values
from kit.models import One, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


def noisy():
    estimator = variant(One, forward=lambda self, x: F.dropout(x, 0.5, training=True))
    return quiet(estimator, seed=3), values(*range(1, 41))


def test_five_calls_give_five_samples_from_the_callers_generator():
    trainer, data = noisy()
    torch.manual_seed(5)
    samples = [trainer.predict(data, batch_size=40) for _ in range(5)]
    after = torch.get_rng_state()
    torch.manual_seed(5)
    torch.testing.assert_close(samples, [F.dropout(torch.arange(1.0, 41), 0.5) for _ in range(5)])
    assert torch.equal(after, torch.get_rng_state())
    assert len({tuple(sample.tolist()) for sample in samples}) == 5


def test_evaluate_keeps_its_own_stream():
    trainer, data = noisy()
    before = torch.get_rng_state()
    score = trainer.evaluate(data)
    assert torch.equal(before, torch.get_rng_state())
    trainer.predict(data)
    assert trainer.evaluate(data) == score
    assert score["loss"] != 20.5  # The mean with nothing dropped.


def predicted(forward, x, batch_size, **settings):
    estimator = variant(One, forward=lambda self, x: forward(x))
    return quiet(estimator, **settings).predict(ArrayDataset({"x": x}), batch_size=batch_size)


class Recurrent(One):
    def __init__(self, layers=2, batch_first=True, then=lambda output: output):
        super().__init__()
        self.rnn, self.then = nn.LSTM(3, 4, layers, batch_first=batch_first), then

    def forward(self, x):
        return self.then(self.rnn(x))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("count", "size"), [(7, 3), (7, 4), (8, 4), (8, 2), (3, 1), (5, 2)])
@pytest.mark.parametrize("kind", ["dataset", "loader", "list", "time-first", "time-first list"])
def test_an_lstm_is_joined_by_item(kind, count, size, layers, caplog):
    x, axis = torch.randn(count, 6, 3), int(kind.startswith("time-first"))
    estimator, options = Recurrent(layers, batch_first=not axis), {}
    data = DataLoader(x, size, collate_fn=lambda items: {"x": torch.stack(items, axis)})
    if kind == "dataset":
        data, options = ArrayDataset({"x": x}), {"batch_size": size}
    found = quiet(estimator).predict(list(data) if "list" in kind else data, **options)
    torch.testing.assert_close(found, estimator.cpu()(x.transpose(0, axis)))
    assert caplog.messages == []


@pytest.mark.parametrize(
    "then",
    [
        lambda output: output[1][0].clone(),
        lambda output: output[1][0][-1],
        lambda output: output[1][0].squeeze(),
        lambda output: [*output[1], output[1][0]] * 2,
    ],
    ids=["copied", "last layer", "squeezed", "list"],
)
@pytest.mark.parametrize(("count", "size"), [(4, 2), (7, 3), (8, 4)])
def test_what_is_made_of_a_state(then, count, size, caplog):
    x, estimator = torch.randn(count, 5, 3), Recurrent(then=then)
    found = quiet(estimator).predict(ArrayDataset({"x": x}), batch_size=size)
    torch.testing.assert_close(found, estimator.cpu()(x))
    assert caplog.messages == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.permute(1, 0, 2),
        lambda x: x.permute(1, 2, 0),
        lambda x: x.flatten(0, 1),
        lambda x: [x, x + 1],
        lambda x: [(x, x.sum(1))] * 5,
        lambda x: x.sum(1).to_sparse_csr(),
    ],
    ids=["axis 1", "axis 2", "rows", "layers", "pairs", "CSR"],
)
@pytest.mark.parametrize(("count", "size"), [(7, 3), (6, 3)])
@pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
def test_outputs_are_as_for_one_large_batch(forward, count, size, caplog, device):
    x = torch.randn(count, 5, 2)
    if device == "pretend" and getattr(forward(x), "is_sparse_csr", False):
        pytest.skip("the pretend device has no sparse tensors")
    torch.testing.assert_close(predicted(forward, x, size), forward(x))
    assert caplog.messages == []


def test_as_many_classes_as_items_in_a_batch(caplog):
    x = torch.randn(8, 4)
    assert torch.equal(predicted(lambda x: x, x, 4), x)
    assert caplog.messages == []


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x.flatten(0, 1)])
def test_a_shape_that_leaves_the_axis_open_is_measured(forward, caplog):
    x = torch.randn(8, 4, 4)
    assert torch.equal(predicted(lambda x: {"a": forward(x)}, x, 4)["a"], forward(x))
    assert caplog.messages == []


def test_time_first_outputs_of_two_lengths_give_a_tensor_for_each_item():
    batches, estimator = (
        [torch.randn(steps, 2, 3) for steps in (5, 6)],
        Recurrent(batch_first=False),
    )
    found, _ = quiet(estimator).predict([{"x": x} for x in batches])
    torch.testing.assert_close(found, [y for x in batches for y in estimator.cpu()(x)[0].unbind(1)])


@pytest.mark.parametrize(("layers", "size"), [(1, 1), (2, 1), (2, 2), (2, 3)])
def test_a_state_with_its_items_first_stays_so(layers, size):
    x = torch.randn(4, 5, 3)
    estimator = Recurrent(layers, then=lambda output: output[1][0].transpose(0, 1))
    found = quiet(estimator).predict(ArrayDataset({"x": x}), batch_size=size)
    torch.testing.assert_close(found, estimator.cpu()(x))


@pytest.mark.parametrize(("count", "sizes"), [(5, [3, 2]), (6, [3, 3])])
def test_items_against_items_give_a_list_by_batch(count, sizes):
    found = predicted(lambda x: [torch.outer(x, x)] * 4, torch.ones(count), 3)
    assert [[len(each) for each in layer] for layer in found] == [sizes] * 4


def test_fields_that_differ_between_batches_are_refused():
    with pytest.raises(ValueError, match=r"cannot join output: .* \[3\] .* \[1\]"):
        predicted(lambda x: {len(x): x}, torch.ones(4), 3)


def test_ragged_outputs_and_text():
    def ragged(x):
        return [torch.full((int(each),), each) for each in x]

    def forward(x):
        words = [str(int(each)) for each in x]
        nested = torch.nested.nested_tensor(ragged(x), layout=torch.jagged)
        return pack_sequence(ragged(x), False), nested, tuple(words), np.array(words)

    x = torch.tensor([2.0, 4, 1, 3, 5])
    packed, nested, words, array = predicted(forward, x, 3)
    torch.testing.assert_close([unpack_sequence(packed), nested.unbind()], [ragged(x)] * 2)
    assert words == array.tolist() == list("24135")


def test_a_value_that_only_some_batches_give_is_kept():
    assert predicted(lambda x: None if len(x) > 1 else "last", torch.ones(3), 2) == [None, "last"]


class Elsewhere(torch.Tensor):
    """Stands for a tensor on an accelerator: it becomes a plain one when it goes to the CPU."""

    def to(self, *args, **kwargs):
        return self.as_subclass(torch.Tensor).to(*args, **kwargs)


class Layer:
    __slots__ = ("device", "keys", "owner", "unset")


class Cache:
    def __init__(self, keys, model):
        layer = Layer()
        layer.keys, layer.device, layer.owner = keys, torch.device("meta"), self
        self.layers, self.recent, self.model = [layer], deque([{"keys": keys}], 3), model


@dataclass(frozen=True)
class Result:
    logits: torch.Tensor
    cache: Cache


class Decoder(One):
    def forward(self, x):
        self.cache = Cache(x.bfloat16().as_subclass(Elsewhere), self)
        return Result(x, self.cache)


def test_objects_come_back_as_copies_on_the_cpu():
    estimator = Decoder()
    trainer = quiet(estimator, precision="bf16")
    result = trainer.predict(values(1, 2, 3), batch_size=2)
    single = trainer.get_batch_outputs({"x": torch.tensor([4.0])})
    assert result.logits.tolist() == [1, 2, 3]
    for cache, expected in zip([*result.cache, single.cache], [[1, 2], [3], [4]], strict=True):
        (layer,) = cache.layers
        for keys in (layer.keys, cache.recent[0]["keys"]):
            assert (type(keys), keys.dtype, keys.tolist()) == (
                torch.Tensor,
                torch.float32,
                expected,
            )
        assert (layer.device, layer.owner, cache.model) == (torch.device("cpu"), cache, estimator)
    assert type(estimator.cache.layers[0].keys) is Elsewhere


def test_a_distribution_is_an_output():
    (normal,) = predicted(
        lambda x: torch.distributions.Normal(x.as_subclass(Elsewhere), 1), torch.ones(2), 2
    )
    assert type(normal.loc) is torch.Tensor
    assert normal.sample().shape == (2,)


def test_an_object_that_cannot_be_copied_is_refused_by_name():
    class Handle(Cache):
        def __copy__(self):
            raise RuntimeError("there is only one")

    with pytest.raises(TypeError, match="cannot move the tensors of a Handle to cpu"):
        predicted(lambda x: Handle(x, None), torch.ones(2), 2)
