"""Validation never holds items that the weights have trained on, unless that is asked for."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, random_split

from trainlib import ArrayDataset, Estimator, SequenceDataset, Study, Supervised
from trainlib import WindowDataset as Windows

from kit.trainers import quiet

X = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
GROUPS = np.arange(300) % 30


def table(count=200):
    return ArrayDataset({"x": X[:count].clone(), "index": torch.arange(count)})


class OnDisk(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"x": X[index], "index": index}


class Witness(Estimator):
    def __init__(self, seen=None):
        super().__init__()
        self.net = nn.Linear(3, 1)
        self.seen = seen or Seen()

    def forward(self, x):
        return self.net(x)

    def loss(self, x, index):
        self.seen.note(self.training, index)
        return (self(x) - 1).square().mean()


class Seen:
    """It has slots and closures, so that it is no state of the estimator."""

    __slots__ = ("note", "trained", "validated")

    def __init__(self):
        trained, validated = set(), set()
        self.trained, self.validated = trained.copy, lambda: _taken(validated)
        self.note = lambda training, index: (trained if training else validated).update(
            index.tolist()
        )


def _taken(items):
    found = set(items)
    items.clear()
    return found


def trainer_of(estimator=None):
    return quiet(estimator or Witness(), chkpt_dir="chkpt")


def sliced(indices):
    return ArrayDataset({"x": X[indices], "index": torch.as_tensor(indices)})


SOURCES = {
    "arrays": table,
    "lazy": lambda: SequenceDataset(OnDisk()),
    "list": lambda: SequenceDataset([OnDisk()[index] for index in range(200)]),
}


@pytest.mark.parametrize("source", [*SOURCES, "slices"])
@pytest.mark.parametrize("how", ["reset", "name", "trainer"])
def test_a_second_fold_needs_a_fresh_estimator(source, how):
    folds = SOURCES.get(source, table)().kfold(4)
    if source == "slices":
        folds = [[sliced(part.indices.copy()) for part in fold] for fold in folds]
    trainer = trainer_of()
    trainer.train(folds[0][0], val_data=folds[0][1], max_epochs=1, session_name="first")
    before = copy.deepcopy(trainer.estimator.net.state_dict())
    if how == "reset":
        trainer.reset()
    trainer = trainer_of(trainer.estimator) if how == "trainer" else trainer
    options = {"val_data": folds[1][1], "max_epochs": 1, "session_name": "second"}
    with pytest.raises(ValueError, match=r"trained on 50 of the 50 .* fresh estimator"):
        trainer.train(folds[1][0], **options)
    torch.testing.assert_close(trainer.estimator.net.state_dict(), before)
    trainer.train(folds[1][0], allow_overlap=True, **options)
    assert (trainer.session.name, trainer.epoch) == ("second", 1)


@pytest.mark.parametrize("how", ["state dict", "reset_parameters", "load_model"])
def test_folds_with_the_weights_put_back_are_correct(how, caplog):
    trainer = trainer_of()
    first, path = copy.deepcopy(trainer.estimator.state_dict()), trainer.save_model()
    for train, val in table().kfold(3):
        trainer.reset()
        {
            "state dict": lambda: trainer.estimator.load_state_dict(first),
            "reset_parameters": trainer.estimator.net.reset_parameters,
            "load_model": lambda: trainer.load_model(path),
        }[how]()
        trainer.train(train, val_data=val, max_epochs=1)
        assert trainer.epoch == 1
    assert not caplog.records


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("resumes", [False, True])
def test_a_second_call_keeps_a_split_whose_options_it_omits(source, resumes):
    trainer, data = trainer_of(), SOURCES[source]()
    seen, session = trainer.estimator.seen, {"session_name": "run", "resume_latest": True}
    split = {"val_frac": 0.25, "dataset_split_kwargs": {"seed": 5}}
    trainer.train(data, max_epochs=1, **split, **session)
    first = seen.validated()
    if resumes:
        trainer, data = trainer_of(Witness(seen)), SOURCES[source]()
    trainer.train(data, max_epochs=2, **session)
    assert len(first) == 50 and seen.validated() == first
    assert seen.trained() == set(range(200)) - first


@pytest.mark.parametrize("grouped", [False, True])
def test_only_the_new_items_of_grown_data_are_divided(grouped):
    trainer = trainer_of()
    seen = trainer.estimator.seen
    for epochs, count in enumerate((200, 300), 1):
        split = {"groups": GROUPS[:count], "seed": count} if grouped else {}
        before = seen.validated()
        trainer.train(table(count), max_epochs=epochs, val_frac=0.2, dataset_split_kwargs=split)
    validated, trained = seen.validated(), seen.trained()
    assert before < validated and not validated & trained and len(validated | trained) == 300
    if grouped:
        assert not set(GROUPS[list(validated)]) & set(GROUPS[list(trained)])


@pytest.mark.parametrize("make", [table, OnDisk])
@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: DataLoader(part, 50)])
def test_a_requeue_may_not_draw_another_split(make, wrap):
    def job(seed, epochs):
        parts = random_split(make(), [150, 50], torch.Generator().manual_seed(seed))
        train, val = map(wrap, parts)
        options = {"session_name": "run", "resume_latest": True, "max_epochs": epochs}
        return trainer_of().train(train, val_data=val, **options)

    job(0, 1)
    with pytest.raises(ValueError, match="fixed seed"):
        job(1, 2)
    assert job(0, 2).progress.epoch == 2


def test_a_script_that_ends_by_training_on_everything_can_be_requeued():
    for _ in range(2):
        trainer, session = trainer_of(), {"session_name": "run", "resume_latest": True}
        trainer.train(table(), max_epochs=1, **session)
        trainer.train(table(), max_epochs=2, val_frac=0, **session)
    assert trainer.epoch == 2
    with pytest.raises(ValueError, match="allow_overlap"):
        trainer.train(table(), max_epochs=3)


def test_copies_and_overlapping_samplers_are_refused_before_a_step():
    trainer, data = trainer_of(), table()
    train, val = random_split(data.balance(np.arange(200) < 20), [0.8, 0.2])
    with pytest.raises(ValueError, match="copies"):
        trainer.train(train, val_data=val)
    with pytest.raises(ValueError, match="copies"):
        trainer.check(train, val_data=val)
    parts = range(150), range(140, 200)
    train, val = (DataLoader(data, 50, sampler=SubsetRandomSampler(part)) for part in parts)
    with pytest.raises(ValueError, match="10 of the 60"):
        trainer.train(train, val_data=val)
    assert not trainer.estimator.seen.trained()


def forecaster():
    return Supervised(nn.Linear(6, 1), nn.MSELoss())


def test_windows_may_not_share_rows():
    series = X[:, 0].clone()
    windows = Windows(series, 6)
    train, val = random_split(windows, [0.8, 0.2])
    with pytest.raises(ValueError, match="windows"):
        trainer_of(forecaster()).train(train, val_data=val)
    with pytest.raises(ValueError, match="4 of the"):
        trainer_of(forecaster()).train(Windows(series[:200], 6), val_data=Windows(series[190:], 6))
    for train, val in [
        (Subset(windows, range(200)), Subset(windows, range(200, 294))),
        (Windows(series[:200], 6), Windows(series[194:], 6)),
    ]:
        assert trainer_of(forecaster()).train(train, val_data=val, max_epochs=1).progress.step


def test_a_series_that_has_grown_keeps_its_validation_clean(caplog):
    trainer = trainer_of(forecaster())
    trainer.train(Windows(X[:200, 0].clone(), 6), max_epochs=1)
    trainer.train(Windows(X[:, 0].clone(), 6), max_epochs=2)
    late = trainer.facts["sizes"]["val"]
    trainer.train(Windows(X[:, 0].clone(), 6), max_epochs=3, val_frac=0.5)
    assert late <= trainer.facts["sizes"]["val"] <= late + 6
    assert not caplog.records


def test_a_studys_own_folds_may_not_divide_windows_or_groups():
    order = np.random.default_rng(0).permutation(200)
    folds, settings = [(order[:150], order[150:])], {"chkpt_dir": None, "tblog_dir": None}
    with pytest.raises(ValueError, match="windows"):
        Study(forecaster, **settings).train(Windows(X[:, 0], 6), folds=folds)
    study, split = Study(Witness, verbose=False, **settings), {"groups": GROUPS[:200]}
    with pytest.raises(ValueError, match="groups in both"):
        study.train(table(), folds=folds, dataset_split_kwargs=split)
    study.train(table(), folds=folds, dataset_split_kwargs=split, allow_overlap=True, max_epochs=1)
    assert study.results[0]["error"] is None


def test_correct_programs_run_with_no_warning(caplog):
    trainer, data = trainer_of(), table()
    trainer.train(data, max_epochs=1)
    trainer.train(data, max_epochs=2)
    trainer.train(data, max_epochs=3, val_frac=0)
    trainer.train(data, max_epochs=4, val_data=data)
    trainer.train(data, max_epochs=5, val_data=table())
    trainer.train(OnDisk(), max_epochs=6, val_data=OnDisk())
    # Few distinct rows: the same ones turn up in every dataset, and are other items all the same.
    for epochs in (7, 8):
        coins = {"x": torch.randint(2, (200, 3)).float(), "index": torch.zeros(200)}
        trainer.train(ArrayDataset(coins), max_epochs=epochs, stop_after_epochs=None)
        assert trainer.facts["sizes"] == {"train": 180, "val": 20}
    assert trainer.epoch == 8 and not caplog.records
