"""`predict` measures which axis holds the items, so the batch size never changes the layout."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from trainlib import ArrayDataset

from kit.models import One, variant
from kit.trainers import quiet


def model(forward):
    return quiet(variant(One, forward=lambda self, x: forward(x)))


def as_data(kind, x, size):
    if kind == "dataset":
        return ArrayDataset({"x": x}), {"batch_size": size}
    if kind == "loader":
        return DataLoader([{"x": each} for each in x], size), {}
    return [{"x": each} for each in x.split(size)], {}


@pytest.mark.parametrize("kind", ["dataset", "loader", "list"])
@pytest.mark.parametrize(("count", "size"), [(16, 8), (17, 8), (8, 8), (3, 1)])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.cumsum(1).transpose(0, 1),
        lambda x: x.cumsum(1),
        lambda x: x.cumsum(1).permute(1, 2, 0),
        lambda x: x.sum(1).T,
        lambda x: x.sum(1).squeeze(),
        lambda x: [x.sum(1) + layer for layer in range(8)],
        lambda x: list(x.cumsum(1)),
    ],
    ids=["time first", "items first", "items last", "transposed", "squeezed", "layers", "items"],
)
def test_every_axis_is_as_long_as_a_batch(kind, count, size, forward, caplog):
    x = torch.randn(count, 8, 8)
    data, options = as_data(kind, x, size)
    torch.testing.assert_close(model(forward).predict(data, **options), forward(x))
    assert not caplog.messages


@pytest.mark.parametrize("sizes", [(4, 4), (4, 3), (1, 1)])
def test_ready_batches_that_are_time_first(sizes):
    x = torch.randn(4, sum(sizes), 2)
    found = model(lambda x: x.cumsum(0)).predict([{"x": each} for each in x.split(sizes, 1)])
    torch.testing.assert_close(found, x.cumsum(0))


@pytest.mark.parametrize("time_first", [False, True])
def test_batches_padded_to_their_own_lengths_give_a_tensor_for_each_item(time_first):
    items = [torch.arange(length) + 1 for length in (2, 1, 3, 4, 5, 2)]
    loader = DataLoader(items, 2, collate_fn=lambda some: {"x": pad_sequence(some, True)})
    found = model(lambda x: x.T if time_first else x).predict(loader)
    assert [each[each > 0].tolist() for each in found] == [each.tolist() for each in items]


def test_measuring_leaves_no_mark():
    class Counting(One):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.seen += len(x)
            return (x + torch.rand(())).transpose(0, 1)

    estimator, data = Counting(), ArrayDataset({"x": torch.zeros(8, 4, 4)})
    torch.manual_seed(1)
    found, after = quiet(estimator).predict(data, batch_size=4), torch.rand(())
    torch.manual_seed(1)
    assert [found[0, 0, 0], found[0, 4, 0], after] == [torch.rand(()) for _ in range(3)]
    assert (estimator.calls, estimator.seen) == (2, 8)


def test_an_axis_that_cannot_be_measured_is_an_error():
    def only_fours(x):
        return x.view(4, 4, 4)

    with pytest.raises(ValueError, match="another batch size"):
        model(only_fours).predict(ArrayDataset({"x": torch.zeros(8, 16)}), batch_size=4)


def test_the_state_of_packed_sequences():
    rnn, items = nn.GRU(3, 5, 2), [torch.randn(steps, 3) for steps in (4, 3, 2, 1)]
    loader = DataLoader(items, 2, collate_fn=lambda some: {"x": pack_sequence(some)})
    found = model(lambda x: rnn(x)[1]).predict(loader)
    torch.testing.assert_close(found, rnn(pack_sequence(items))[1])
