"""Any object can be a batch: its items are counted and its tensors moved, or it is refused."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler

from trainlib.model.placement import to_device

from kit.callbacks import AtStep
from kit.models import One, variant
from kit.trainers import quiet

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
]

LOSSES = [1.0, 1.0, 1.0, 1.0, 6.0]
# Each item is a sequence, or the nodes of a graph, filled with its loss.
ITEMS = [torch.full((size,), loss) for size, loss in zip([2, 3, 2, 3, 7], LOSSES, strict=True)]


class Graphs:
    def __init__(self, items):
        self.x = torch.cat(items)
        self.y = torch.stack([item[0] for item in items])


class CountedGraphs(Graphs):
    @property
    def num_graphs(self):
        return len(self.y)

    def __len__(self):
        return 2  # Its attributes.


@dataclass
class GraphRecord:
    x: torch.Tensor
    y: torch.Tensor
    num_graphs: int


def graph_index(items):
    return torch.cat([torch.full((len(item),), number) for number, item in enumerate(items)])


def graph_means(batch):
    index = batch["graph"]
    return torch.stack([batch["x"][index == number].mean() for number in index.unique()])


def labels(items):
    return torch.stack([item[0] for item in items])


# How to collate the items, and how to get their losses back from the batch.
UNCOUNTED = {
    "object": (Graphs, lambda b: b.y),
    "graph fields": (lambda items: vars(Graphs(items)), lambda b: b["y"]),
    "node fields": (lambda its: {"x": torch.cat(its), "graph": graph_index(its)}, graph_means),
    "time-first": (pad_sequence, lambda b: b[0]),
    "time-first, of one length": (lambda its: labels(its).expand(4, -1), lambda b: b[0]),
    "time-first with labels": (lambda its: (pad_sequence(its), labels(its)), lambda b: b[1]),
    "list of views": (lambda items: [labels(items)[:, None]] * 2, lambda b: b[0]),
    "list of steps": (lambda items: [labels(items)] * 3, lambda b: b[0]),
}
COUNTED = {
    "graphs": (CountedGraphs, lambda b: b.y),
    "dataclass": (lambda its: GraphRecord(torch.cat(its), labels(its), len(its)), lambda b: b.y),
    "plain object": (lambda items: SimpleNamespace(y=labels(items)), lambda b: b.y),
    "packed": (lambda its: pack_sequence(its, False), lambda b: pad_packed_sequence(b)[0][0]),
    "CSR": (lambda its: labels(its)[:, None].to_sparse_csr(), lambda b: b.to_dense()),
    "nested": (
        lambda items: torch.nested.nested_tensor(items, layout=torch.jagged),
        lambda b: labels(b.unbind()),
    ),
}
KINDS = UNCOUNTED | COUNTED


def scorer(losses_of):
    """Its gradient is the mean of the items' losses too."""
    return variant(One, loss=lambda self, x: losses_of(x).mean() * (1 + self.w))


def named(batch):
    return {"x": batch}


def assert_mean_is_2(data, losses_of):
    trainer = quiet(scorer(losses_of))
    assert trainer.evaluate(data, named)["loss"] == pytest.approx(2)
    trainer.train(data, named, val_data=data, accumulate=9, max_epochs=1)
    assert trainer.history[0]["val/loss"] == pytest.approx(2)
    assert trainer.history[1]["train/loss"] == pytest.approx(2)
    assert trainer.estimator.w.item() == pytest.approx(-0.2)


@pytest.mark.parametrize(("collate", "losses_of"), KINDS.values(), ids=KINDS)
def test_the_items_of_a_dataloader_are_counted(collate, losses_of, caplog):
    assert_mean_is_2(DataLoader(ITEMS, 4, collate_fn=collate), losses_of)
    assert caplog.messages == []


@pytest.mark.parametrize(("collate", "losses_of"), COUNTED.values(), ids=COUNTED)
def test_a_list_of_batches_that_show_their_items(collate, losses_of):
    assert_mean_is_2([collate(ITEMS[:4]), collate(ITEMS[4:])], losses_of)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ITEMS)


class ByLists:
    def __len__(self):
        return 5

    def __getitem__(self, indices):
        return [ITEMS[index] for index in indices]


BUCKETS = [[4], [0, 2, 1], [3]]
LOADERS = {
    "shuffled": (ITEMS, {"batch_size": 4, "shuffle": True}),
    "a part": (ITEMS * 2, {"batch_size": 4, "sampler": SubsetRandomSampler(range(5))}),
    "buckets": (ITEMS, {"batch_sampler": BUCKETS}),
    "workers": (ITEMS, {"batch_sampler": BUCKETS, "num_workers": 1, "persistent_workers": True}),
    "stream": (Stream(), {"batch_size": 4}),
    "lists": (ByLists(), {"batch_size": None, "sampler": BatchSampler(range(5), 4, False)}),
}


def test_drop_last_leaves_items_out_of_training_alone():
    loader = DataLoader([*ITEMS, ITEMS[4]], 5, collate_fn=pad_sequence, drop_last=True)
    trainer = quiet(scorer(lambda batch: batch[0]))
    trainer.train(loader, named, val_data=loader, max_epochs=1)
    assert trainer.history[0]["val/loss"] == pytest.approx((5 * 2 + 6) / 6)
    assert trainer.history[1]["train/loss"] == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "options"), LOADERS.values(), ids=LOADERS)
def test_every_way_of_sampling(dataset, options):
    loader = DataLoader(dataset, collate_fn=pad_sequence, **options)
    assert_mean_is_2(loader, lambda batch: batch[0])
    assert all(isinstance(batch, torch.Tensor) for batch in loader)


class Restorable(DataLoader):
    position = 0

    def __iter__(self):
        for batch in list(super().__iter__())[self.position :]:
            self.position += 1
            yield batch
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_loader_that_is_restored_inside_a_pass():
    stop = AtStep(1)
    estimator = variant(One, loss=lambda self, x: x.y.mean() + 0 * self.w)
    trainer = quiet(estimator, callbacks=[stop])
    for _ in range(2):
        trainer.train(Restorable(ITEMS, 4, collate_fn=Graphs), named, max_epochs=1)
    assert trainer.history[1]["train/loss"] == pytest.approx(2)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(
            [1.0, None, *LOSSES[1:]], 4, collate_fn=lambda s: torch.tensor([*filter(None, s)])
        ),
        DataLoader([LOSSES[:4], LOSSES[4:]], 1, collate_fn=lambda s: torch.tensor(s[0])),
        DataLoader(torch.tensor(LOSSES).view(5, 1, 1, 1).split(4), 1, collate_fn=torch.cat),
        DataLoader(LOSSES, 4, collate_fn=lambda s: torch.tensor(s * 2)[:, None]),
    ],
    ids=["drops items", "items are batches", "items are grey batches", "two views"],
)
def test_a_collate_function_that_changes_the_number_of_items(loader, caplog):
    assert_mean_is_2(loader, lambda batch: batch)
    assert caplog.messages == []


def test_rows_that_may_not_be_items_are_counted_with_one_warning(caplog):
    loader = DataLoader(ITEMS, 2, collate_fn=torch.cat)
    score = quiet(scorer(lambda batch: batch)).evaluate(loader, named)
    assert score["loss"] == pytest.approx(torch.cat(ITEMS).mean().item())
    assert ["define batch_weight" in text for text in caplog.messages] == [True]


def test_graphs_are_counted_when_the_batch_map_takes_them_apart():
    trainer = quiet(variant(One, loss=lambda self, y: y.mean()))
    assert trainer.evaluate([CountedGraphs(ITEMS[:4]), CountedGraphs(ITEMS[4:])], vars) == {
        "loss": 2
    }


def test_an_object_that_cannot_be_counted_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'x': 'Graphs'.*define batch_weight"):
        quiet(scorer(lambda batch: batch.y)).evaluate([Graphs(ITEMS)], named)


class InPlace(CountedGraphs):
    def to(self, device):
        self.y, self.device = self.y.to(device), device


def test_a_to_that_works_in_place():
    batches = [InPlace(ITEMS[:4]), InPlace(ITEMS[4:])]
    assert_mean_is_2(batches, lambda batch: batch.y)
    assert batches[0].device == torch.device("cpu")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_images_with_channels_last(layout):
    trainer = quiet(scorer(lambda batch: batch.to_dense()), channels_last=True)
    trainer.train([torch.ones(2, 2, 2, 2).to_sparse(layout=layout)], named, max_epochs=1)
    assert trainer.estimator.w.item() == pytest.approx(-0.1)


def test_an_object_with_no_to_is_copied_to_the_device():
    # No trainer runs on "meta", which is the one other device that every machine has.
    stream, words = Stream(), {"a": 0}
    stream.everything = torch.ones(9)
    batch = Graphs(ITEMS)
    batch.more = [SimpleNamespace(z=torch.ones(1), owner=batch), InPlace(ITEMS)]
    batch.stream, batch.words = stream, words
    moved = to_device({"x": batch}, torch.device("meta"), channels_last=False, pin=False)["x"]
    assert type(moved) is Graphs
    assert all(each.is_meta for each in (moved.x, moved.y, moved.more[0].z, moved.more[1].y))
    assert moved.more[0].owner is moved
    assert moved.more[1].x.is_cpu  # Its own `to` decides.
    assert moved.stream is stream
    assert moved.words is words
    assert batch.x.is_cpu
