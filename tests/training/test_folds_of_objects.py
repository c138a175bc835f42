"""`resume_latest` tells data apart by what its objects hold, and by nothing that is incidental."""

import collections
import datetime
import functools
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader

from trainlib import SequenceDataset

from kit.callbacks import AtStep
from kit.models import One
from kit.processes import child_environment
from kit.trainers import quiet

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Graph:
    """Laid out as torch_geometric's is: a private store, which refers back to the graph."""

    def __init__(self, number):
        self._store = SimpleNamespace(_parent=self, _mapping={"x": torch.full((3, 2), number)})
        self.lock, self.rng = threading.Lock(), np.random.default_rng()
        self.tags = {"a", "b", "c", "d"}
        self.degrees = None

    @functools.cached_property
    def total(self):
        return self._store._mapping["x"].sum()


OBJECTS = {
    "graph": Graph,
    "text": lambda n: SimpleNamespace(text=f"item {n}"),
    "slots": lambda n: Slotted(np.full(2, n)),
    "nested": lambda n: Slotted([{"a": Slotted(n)}]),
    "shape": lambda n: Slotted(torch.zeros(n + 1, 0)),
    "keys": lambda n: Slotted({n: {}}),
    "large": lambda n: Slotted(torch.full((70_000,), n, dtype=torch.bfloat16)),
    "COO": lambda n: torch.full((2, 2), n).to_sparse(),
    "CSR": lambda n: torch.full((2, 2), n).to_sparse_csr(),
    "scipy": lambda n: scipy.sparse.csr_matrix([[n, 1]]),
    "frame": lambda n: pd.DataFrame({"a": [n]}),
    "object array": lambda n: np.array([[n], "a"], object),
    "set": lambda n: {n, "a"},
    "deque": lambda n: collections.deque([n]),
    "date": lambda n: datetime.date(2000, 1, 1 + n),
}
DATA = {
    "batches": lambda items: [{"item": item} for item in items],
    "items": lambda items: SequenceDataset(items).with_collate(lambda some: {"item": some}),
    "DataLoader": lambda items: DataLoader(items, 2, collate_fn=lambda some: {"item": some}),
}


class Reader(One):
    def loss(self, item):
        if isinstance(item, Graph):
            item.degrees = torch.ones(3)
        return self.w * 1

    def batch_weight(self):
        return 1


def train(data, callbacks=(), **options):
    trainer = quiet(Reader(), chkpt_dir="chkpt", callbacks=callbacks)
    trainer.train(data, resume_latest=True, val_frac=0, **{"max_steps": 1, **options})
    return trainer


def session_of(data, **options):
    return train(data, **options).session.name


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_each_fold_finds_its_own_session(make):
    def sessions():
        return [session_of(DATA["batches"](map(make, fold))) for fold in ([1, 2], [3, 4])]

    first = sessions()
    assert first[0] != first[1]
    assert sessions() == first


@pytest.mark.parametrize("wrap", DATA.values(), ids=DATA)
def test_folds_that_share_their_ends_and_most_of_their_items(wrap):
    def fold(left_out):
        return wrap([Slotted(n) for n in range(20) if n // 2 != left_out])

    first = [session_of(fold(number)) for number in (1, 2)]
    assert first[0] != first[1]
    assert [session_of(fold(number)) for number in (1, 2)] == first


def test_other_validation_objects_clear_the_best_score(caplog):
    caplog.set_level("INFO", "trainlib")
    data, options = DATA["batches"]([Graph(0)]), {"session_name": "a", "max_steps": None}
    for epochs, number in [(1, 1), (2, 1), (3, 2)]:
        assert "validation data changed" not in caplog.text
        train(data, val_data=DATA["batches"]([Graph(number)]), max_epochs=epochs, **options)
    assert "validation data changed" in caplog.text


def test_what_training_caches_in_an_object_is_no_change(caplog):
    data, val = (DATA["batches"](map(Graph, numbers)) for numbers in (range(4), [5]))
    options = {"val_data": val, "max_steps": None, "max_epochs": 1}
    first = train(data, [AtStep(2)], **options)
    assert data[3]["item"].total == 18
    second = train(data, **options)
    assert (second.session.name, second.step) == (first.session.name, 4)
    assert caplog.messages == []


def test_a_mask_that_the_script_sets_on_one_graph_is_a_change():
    graph, names = Graph(0), set()
    for fold in range(2):
        graph.train_mask = torch.arange(3) != fold
        names.add(session_of([{"item": graph}]))
    assert len(names) == 2


@pytest.mark.slow
def test_another_process_finds_the_session():
    script = "from test_folds_of_objects import *; print(session_of([{'item': Graph(1)}]))"
    environment = child_environment(PYTHONHASHSEED="1")
    name = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert session_of([{"item": Graph(1)}]) == name.strip()
