"""Hugging Face's datasets and collators, and PyG's datasets and loaders, need no glue."""

import copy

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models
from torch import nn
from torch_geometric import data as graph_data
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from trainlib import Estimator, SequenceDataset

from kit.compare import assert_same_weights
from kit.trainers import quiet


def by_hand(estimator, batches):
    optimizer = estimator.optimizers()
    for batch in batches:
        optimizer.zero_grad()
        estimator.loss(**batch).backward()
        optimizer.step()
    return estimator


class Text(Estimator):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 9, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
        dropouts = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
        config = transformers.DistilBertConfig(**sizes, **dropouts)
        self.model = transformers.DistilBertForSequenceClassification(config)

    def forward(self, **batch):
        return self.model(**batch)

    def loss(self, **batch):
        return self(**batch).loss

    def optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def texts():
    tokens = [torch.randint(1, 9, (2 + n % 5,)).tolist() for n in range(20)]
    return datasets.Dataset.from_dict({"input_ids": tokens, "label": [0, 1] * 10})


def padding():
    words = Tokenizer(models.WordLevel({"[PAD]": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    return transformers.DataCollatorWithPadding(tokenizer)


@pytest.mark.parametrize("form", ["lists", "torch", "loader of a stream"])
def test_a_dataset_with_a_stock_collator(form):
    rows, collate, estimator = texts(), padding(), Text()
    batches = [collate(rows.to_list()[start : start + 8]) for start in (0, 8, 16)]
    wanted = by_hand(copy.deepcopy(estimator), batches)
    trainer, loading = quiet(estimator), {"collate_fn": collate, "shuffle": False}
    if form == "loader of a stream":
        loader = torch.utils.data.DataLoader(rows.to_iterable_dataset(), 8, **loading)
        trainer.train(loader, max_epochs=1)
    else:
        given = rows.with_format("torch") if form == "torch" else rows
        trainer.train(given, batch_size=8, max_epochs=1, val_frac=0, dataloader_kwargs=loading)
    assert_same_weights(estimator, wanted)
    output = trainer.predict(rows, batch_size=8, dataloader_kwargs={"collate_fn": collate})
    logits = torch.cat([wanted.eval()(**batch).logits for batch in batches])
    torch.testing.assert_close(output["logits"], logits)


def test_a_dataset_is_split_by_a_column_and_checked():
    options = {"dataloader_kwargs": {"collate_fn": padding()}, "val_frac": 0.2, "batch_size": 8}
    options["dataset_split_kwargs"] = {"stratify": "label"}
    assert quiet(Text()).check(texts(), **options).problems == []


def test_a_dict_of_splits_is_told_to_name_one():
    with pytest.raises(TypeError, match="'train'"):
        quiet(Text()).train(datasets.DatasetDict(train=texts(), test=texts()))


class Graphs(Estimator):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = GCNConv(3, 4), nn.Linear(4, 2)

    def forward(self, x, edge_index, batch):
        return self.head(global_mean_pool(self.convolution(x, edge_index), batch))

    def loss(self, x, edge_index, batch, y):
        return F.cross_entropy(self(x, edge_index, batch), y)

    def optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class WholeBatch(Graphs):
    def forward(self, data):
        assert isinstance(data, graph_data.Batch)
        return super().forward(data.x, data.edge_index, data.batch)

    def loss(self, data):
        return F.cross_entropy(self(data), data.y)


@pytest.mark.parametrize("kind", [Graphs, WholeBatch])
@pytest.mark.parametrize("form", ["dataset", "list", "loader"])
def test_graphs(kind, form):
    graphs = FakeDataset(10, avg_num_nodes=8, avg_degree=3, num_channels=3, num_classes=2)
    estimator, wanted = kind(), WholeBatch()
    wanted.load_state_dict(estimator.state_dict())
    by_hand(wanted, ({"data": batch} for batch in GraphLoader(graphs, 4)))
    listed = SequenceDataset(list(graphs))
    data = {"dataset": graphs, "list": listed, "loader": GraphLoader(graphs, 4)}[form]
    options = {"batch_size": 4, "val_frac": 0, "dataloader_kwargs": {"shuffle": False}}
    options = {} if form == "loader" else options
    trainer = quiet(estimator)
    assert trainer.check(data, **options).problems == []
    trainer.train(data, max_epochs=1, **options)
    assert_same_weights(estimator, wanted)
    whole = graph_data.Batch.from_data_list(list(graphs))
    assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.loss(whole).item())
    torch.testing.assert_close(trainer.predict(data), wanted(whole))
