"""How each object in fixtures/format-1-pickles/ was made, and how it is used once it is loaded.

The pickles name this module, and its classes and functions: keep the names.
"""

import pickle

import numpy as np
import torch
from release_kit import (
    FIXTURES,
    Net,
    arrays,
    data,
    jitter,
    layers,
    named,
    outcome,
    plain,
    quiet,
    table,
    untimed,
)
from torch import nn
from torchmetrics import MeanAbsoluteError

from trainlib import (
    ArrayDataset,
    BatchedDataset,
    History,
    LayerNorms,
    Monitor,
    Pooled,
    SequenceDataset,
    Session,
    ShardedDataset,
    Supervised,
    Trainer,
    WindowDataset,
    ZippedDataset,
)

DIRECTORY = FIXTURES / "format-1-pickles"
OPTIONS = {"batch_size": 6, "val_frac": 0.2, "max_epochs": 2, "lr": 0.05}


class Ramped(Net):
    def loss(self, x, y):
        self.record(step=float(self.progress.step))
        return super().loss(x, y) * min(1, (self.progress.step + 1) / 4)

    def metrics(self, x, y):
        return {"spread": Pooled(spread, self(x), y)}


class Squares(BatchedDataset):
    def __len__(self):
        return 12

    def read(self, indices):
        return [(torch.tensor(index), torch.tensor(index**2)) for index in indices]


def spread(output, labels):
    return (output - labels).std()


def largest_error(output, labels):
    return (output - labels).abs().max()


def doubled_loss(row):
    return 2 * row["val/loss"]


def doubled(item):
    return 2 * item[0], item[1]


def negated(batch):
    return -batch[0], batch[1]


def load_shard(shard):
    return arrays(4, 12 * shard)


def trained(estimator, batch_map=named, callbacks=(), **options):
    trainer = quiet(estimator, callbacks=callbacks)
    trainer.train(data(), batch_map, **{**OPTIONS, "session_name": "old", **options})
    return trainer


def make_supervised():
    metrics = {"largest": largest_error, "absolute": MeanAbsoluteError()}
    estimator = Supervised(layers(), nn.MSELoss(), metrics=metrics, optimizer="AdamW")
    return trained(estimator, None).estimator


def use_estimator(estimator):
    batch_map = None if isinstance(estimator, Supervised) else named
    return {
        "progress": [estimator.progress.step, estimator.progress.epoch],
        "outputs": quiet(estimator).predict(data(4, 50), batch_map),
        "scores": quiet(estimator).evaluate(data(4, 50), batch_map),
        "trained on": outcome(trained(estimator, batch_map)),
    }


def make_history():
    return trained(Net(), max_epochs=3, val_every=2).history


def use_history(history):
    assert isinstance(history, History)
    assert History(history) == history
    return [history.name, history.best_epoch, history.names, history["step"], list(history)]


def use_monitor(monitor):
    assert monitor == Monitor("twice", "max", 0.125, doubled_loss)
    return outcome(trained(Net(), monitor=monitor))


def use_session(session):
    assert session == Session("old", "chkpt/old", None)
    return [session.name, session.chkpt_dir, session.tblog_dir]


def use_pooled(pooled):
    class Constant(Net):
        def metrics(self):
            return {"spread": pooled}

    return quiet(Constant()).evaluate(data(4), named, batch_size=2)


def make_layer_norms():
    trained(Net(), callbacks=[norms := LayerNorms(every=3, depth=1)])
    return norms


def use_layer_norms(norms):
    return untimed(trained(Net(), callbacks=[norms], session_name="new").history)


def make_view():
    train, _ = data(16).split([0.75, 0.25], seed=3)
    view = train.with_transform(jitter, cache=True).with_transform(doubled)
    view.batch([0, 1])  # So that the cache is partly filled.
    return view.with_batch_transform(negated)


def make_with_post_transform():
    dataset = data(12)
    dataset.post_transform = doubled
    return dataset


def whole(dataset):
    return dataset.batch(range(len(dataset)))


def use_dataset(dataset):
    train, val = Trainer.get_dataloaders(dataset, 4, 0.25, seed=7)
    return {
        "classes": dataset.classes if isinstance(dataset, ArrayDataset) else None,
        "indices": dataset.indices,
        "item": dataset[1],
        "all": whole(dataset),
        "last of a sum": (dataset + dataset)[-1],
        "train": list(train),
        "val": list(val),
    }


def labelled():
    return {"x": table(12, 2).double().numpy(), "y": np.array(["b", "a", "c"] * 4)}


# Each file's name, the function that made the object, and the function that uses it.
PICKLES = {
    "estimator.pt": (lambda: trained(Ramped()).estimator, use_estimator),
    "supervised.pt": (make_supervised, use_estimator),
    "history.pkl": (make_history, use_history),
    "monitor.pkl": (lambda: Monitor("twice", "max", 0.125, doubled_loss), use_monitor),
    "session.pkl": (lambda: Session("old", "chkpt/old", None), use_session),
    "pooled.pkl": (lambda: Pooled(spread, table(5, 1), table(5, 1, 9)), use_pooled),
    "layer-norms.pkl": (make_layer_norms, use_layer_norms),
    "array.pkl": (make_with_post_transform, use_dataset),
    "array-named.pkl": (lambda: ArrayDataset(labelled()), use_dataset),
    "sequence.pkl": (lambda: SequenceDataset([(n, n / 4) for n in range(12)]), use_dataset),
    "subclass.pkl": (Squares, use_dataset),
    "view.pkl": (make_view, use_dataset),
    "sum.pkl": (lambda: data(6) + data(6, 50).with_transform(doubled), use_dataset),
    "zipped.pkl": (lambda: ZippedDataset(data(8), data(8, 50), ratios=(1, 2)), use_dataset),
    "sharded.pkl": (lambda: ShardedDataset(range(4), load_shard, cache_size=2), use_dataset),
    "windows.pkl": (lambda: WindowDataset(table(30, 1), 3, 2, stride=2), use_dataset),
}


def save(name):
    value = PICKLES[name][0]()
    with (DIRECTORY / name).open("xb") as file:
        if name.endswith(".pt"):
            torch.save(value, file)
        else:
            pickle.dump(value, file)


def load(name):
    if name.endswith(".pt"):
        return torch.load(DIRECTORY / name, weights_only=False)
    return pickle.loads((DIRECTORY / name).read_bytes())


def used(name, value):
    return plain(PICKLES[name][1](value))
