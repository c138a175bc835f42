"""`TableEncoder` and `Estimator.adapt` learn from the training part alone, and only once."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from trainlib import (
    ArrayDataset,
    CheckpointError,
    NonFiniteError,
    Study,
    Supervised,
    TableEncoder,
    TrainlibError,
    ZippedDataset,
)

from kit.compare import assert_same_weights
from kit.ranks import launch, rank
from kit.replays import capture_at_once
from kit.trainers import quiet

ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {
        "income": np.where(ROWS % 7, 1000.0 * ROWS**2, np.nan),
        "city": np.where(ROWS < 58, np.array(["Lyon", "Nice", "Paris"])[ROWS % 3], "Albi"),
        "age": 20 + ROWS,
        "churn": np.where(ROWS % 3 == 1, "yes", "no"),
    }
)
SHORT = {"max_epochs": 1, "val_frac": 0}


def table(frame=FRAME, inputs=("income", "city", "age")):
    return ArrayDataset.from_frame(
        frame, inputs=list(inputs), labels="churn", categorical=["city"], missing="keep"
    )


def network(data=None):
    torch.manual_seed(0)
    encoder = TableEncoder(table() if data is None else data, bins=4)
    return nn.Sequential(encoder, nn.Linear(encoder.out_features, 2))


def build():
    return Supervised(network(), F.cross_entropy)


class Centred(Supervised):
    """Its own `adapt` sets a plain attribute and a weight, and counts its calls in `seen`."""

    def __init__(self, model=None):
        super().__init__(model or network(), F.cross_entropy)
        self.share = 0.0

    def adapt(self, train_data):
        seen.append(len(train_data))
        self.share = train_data.batch(range(len(train_data)))["labels"].float().mean().item()
        self.model[1].bias.data.fill_(self.share)

    def forward(self, inputs):
        return self.model(inputs) * (1 + self.share)


seen = []


@pytest.fixture(autouse=True)
def _nothing_seen():
    seen.clear()


def assert_fitted_to(estimator, rows):
    expected = FRAME.iloc[rows][["income", "age"]].median().tolist()
    assert estimator.model[0].median.tolist() == pytest.approx(expected)


def test_the_outputs_are_those_of_arithmetic():
    x = np.array([[0, 5], [1, 5], [2, 5], [3, 5], [100, 5], [np.nan, 5]])
    encoder = TableEncoder(ArrayDataset(x), bins=2).fit(ArrayDataset(x))
    found = encoder(torch.tensor([[4.0, 9.0], [torch.nan, torch.nan], [1e38, 5.0]]))
    assert found.shape == (3, encoder.out_features)
    # The median is 2 and the interquartile range 2. The constant column never has a say.
    means = np.array([(0 + 0.5 + 3) / 5, (1 / 98 + 1) / 5])
    expected = [
        [1 / (1 + 1 / 9) ** 0.5, 0, 0, 0, *(([1, 2 / 98] - means) / 2), 0, 0],
        [0, 0, 1, 0, *(([1, 0] - means) / 2), 0, 0],
        [3, 0, 0, 0, *(([1, 1] - means) / 2), 0, 0],
    ]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rare_unseen_and_missing_categories_share_an_embedding():
    data = table(inputs=["city"])
    encoder = TableEncoder(data).fit(data)
    albi, missing, beyond, lyon, nice = encoder(torch.tensor([[0], [torch.nan], [4], [1], [2]]))
    assert albi.equal(missing) and albi.equal(beyond)
    assert not albi.equal(lyon) and not lyon.equal(nice)


def test_it_learns_from_the_training_part_alone(device):
    trainer = quiet(build())
    how = {"val_frac": 0.5, "dataset_split_kwargs": {"shuffle": False}, "ema_decay": 0.9}
    trainer.train(table(), max_epochs=30, lr=0.1, **how)
    assert_fitted_to(trainer.estimator, ROWS[:30])
    assert_fitted_to(trainer.ema, ROWS[:30])
    assert trainer.predict(table(FRAME[:58])).argmax(1).tolist() == (ROWS[:58] % 3 == 1).tolist()


@pytest.mark.parametrize(
    "given",
    [
        lambda data: DataLoader(data, 8, sampler=SubsetRandomSampler(range(20))),
        lambda data: [data.batch(range(10)), data.batch(range(10, 20))],
        lambda data: table(FRAME[:20], ["age", "city", "income"]),
    ],
)
def test_it_reads_loaders_lists_and_frames_in_another_order(given):
    trainer = quiet(build())
    trainer.train(given(table()), **SHORT)
    assert_fitted_to(trainer.estimator, ROWS[:20])


def test_it_reads_the_first_of_zipped_datasets():
    trainer = quiet(build())
    trainer.train(ZippedDataset(table(FRAME[:20]), table()), lambda batch: batch[0], **SHORT)
    assert_fitted_to(trainer.estimator, ROWS[:20])


def test_a_stream_needs_an_encoder_that_is_fitted():
    trainer = quiet(build())
    with pytest.raises(TypeError, match="cannot read ahead in a stream"):
        trainer.train(iter([table().batch(range(8))]), **SHORT)
    trainer.estimator.model[0].fit(table(FRAME[:20]))
    trainer.train(iter([table().batch(range(8))]), **SHORT)
    assert_fitted_to(trainer.estimator, ROWS[:20])


def test_each_fold_of_a_study_has_its_own_statistics():
    study = Study(build, chkpt_dir=None, tblog_dir=None, verbose=False)
    study.train(table(), folds=[(ROWS[:30], ROWS[30:]), (ROWS[30:], ROWS[:30])], **SHORT)
    for estimator, rows in zip(study.estimators(), (ROWS[:30], ROWS[30:]), strict=True):
        assert_fitted_to(estimator, rows)


def test_the_folds_of_a_study_may_not_share_an_encoder():
    data = ArrayDataset.from_frame(FRAME, inputs=["age"], labels="churn")
    encoder = TableEncoder(data)

    def sharing():
        return Supervised(nn.Sequential(encoder, nn.LazyLinear(2)), F.cross_entropy)

    with pytest.raises(TrainlibError, match="make the model in build"):
        Study(sharing, chkpt_dir=None, tblog_dir=None, verbose=False).train(data, folds=2, **SHORT)


def studied(build, data=None, n_jobs=1, **options):
    study = Study(build, chkpt_dir=None, tblog_dir=None, verbose=False, n_jobs=n_jobs)
    study.train(table() if data is None else data, **{"folds": 2, "max_epochs": 1} | options)
    assert [row["error"] for row in study.results] == [None, None]
    return study


@pytest.mark.parametrize("n_jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_study_refuses_a_copy_of_weights_that_know_its_test_items(n_jobs):
    quiet(trained := build()).train(table(), **SHORT)
    for copied in (
        lambda: copy.deepcopy(trained),
        lambda: Supervised(copy.deepcopy(trained.model), F.cross_entropy),
    ):
        with pytest.raises(TrainlibError, match="learnt from 30 of the 30 test items"):
            studied(copied, n_jobs=n_jobs)
    studied(copied, n_jobs=n_jobs, allow_overlap=True)
    with pytest.raises(ValueError, match="trained on 20 of the 20 validation items"):
        quiet(copied()).train(table(FRAME[20:]), val_data=table(FRAME[:20]))


@pytest.mark.parametrize("share", [copy.deepcopy, lambda backbone: backbone])
def test_a_frozen_backbone_knows_only_what_it_was_pretrained_on(share):
    quiet(pretrained := build()).train(table(FRAME[:20]), **SHORT)
    backbone, rest = pretrained.model.requires_grad_(False), table(FRAME[20:])

    def with_head():
        return Supervised(nn.Sequential(share(backbone), nn.Linear(2, 2)), F.cross_entropy)

    quiet(tried := with_head()).train(rest, **SHORT)
    for estimator in studied(with_head, rest).estimators():
        assert_same_weights(estimator.model[0], tried.model[0], 0)


def test_an_encoder_that_the_script_has_fitted_counts_as_trained():
    def fitted_to(data):
        estimator = build()
        estimator.model[0].fit(data)
        return estimator

    with pytest.raises(TrainlibError, match="TableEncoder, that have learnt from 30 of the 30"):
        studied(lambda: fitted_to(table()))
    with pytest.raises(ValueError, match="trained on 6 of the 6 validation items"):
        quiet(fitted_to(table())).train(table())
    studied(lambda train_data: fitted_to(train_data))
    for epochs in (1, 2):
        trainer = quiet(fitted_to(table(FRAME[:20])), chkpt_dir="chkpt")
        trainer.train(table(), max_epochs=epochs, session_name="a", resume_latest=True)
    assert_fitted_to(trainer.estimator, ROWS[:20])


def test_mistakes_in_training_and_export_name_the_way_out():
    with pytest.raises(NonFiniteError, match="begin the model with a TableEncoder"):
        quiet(Supervised(nn.Linear(3, 2), F.cross_entropy)).train(table(), **SHORT)
    with pytest.raises(IndexError, match="classes="):
        quiet(build()).train(table(FRAME.assign(churn=1 + ROWS % 2)), **SHORT)
    for example in (FRAME, table(), table()[0]):
        with pytest.raises((TypeError, TrainlibError), match=r"data\.batch\(\[0\]\)"):
            quiet(build()).export("model.pt2", example)


def test_a_layer_may_be_named_adapt():
    class Adapter(Supervised):
        def forward(self, inputs):
            return self.model(self.adapt(inputs))

    estimator, x = Adapter(nn.Identity(), F.mse_loss), torch.randn(20, 2)
    estimator.adapt = layer = nn.Linear(2, 2)
    trainer = quiet(estimator)
    trainer.train(ArrayDataset(x, x), max_epochs=2)
    torch.testing.assert_close(trainer.predict(ArrayDataset(x, x)), layer.cpu()(x).detach())


def test_a_resume_does_not_adapt_and_ends_as_an_unbroken_run():
    def train(name, epochs):
        trainer = quiet(Centred(), chkpt_dir="chkpt", seed=0)
        trainer.train(table(), max_epochs=epochs, session_name=name, resume_latest=True)
        return trainer.estimator

    unbroken, _, resumed = train("a", 3), train("b", 1), train("b", 3)
    assert len(seen) == 2 and resumed.share == unbroken.share > 0
    assert_same_weights(resumed, unbroken, 0)


def loaded_by_trainer(trained):
    trainer = quiet(Centred(), chkpt_dir="chkpt")
    trainer.load_model("latest", session="first")
    return trainer


def loaded_by_hand(trained):
    estimator = Centred()
    estimator.load_state_dict(trained.estimator.state_dict())
    return quiet(estimator)


@pytest.mark.parametrize(
    "second",
    [
        lambda trained: trained,
        lambda trained: (trained.reset(), trained)[1],
        lambda trained: quiet(copy.deepcopy(trained.estimator)),
        lambda trained: quiet(Centred(trained.estimator.model)),
        loaded_by_trainer,
        loaded_by_hand,
    ],
)
def test_weights_that_are_not_new_are_left_alone(second):
    first = quiet(Centred(), chkpt_dir="chkpt")
    first.train(table(FRAME[:20]), session_name="first", **SHORT)
    trainer = second(first)
    trainer.train(table(FRAME[20:]), max_epochs=2, val_frac=0)
    assert seen == [20]
    assert_fitted_to(trainer.estimator, ROWS[:20])


def test_reset_parameters_makes_an_encoder_new():
    trainer = quiet(build())
    trainer.train(table(FRAME[:20]), **SHORT)
    for layer in trainer.estimator.model:
        layer.reset_parameters()
    trainer.reset()
    trainer.train(table(FRAME[20:]), **SHORT)
    assert_fitted_to(trainer.estimator, ROWS[20:])


def test_a_bare_state_dict_brings_the_statistics_and_the_encoder_the_names():
    first = quiet(build())
    first.train(table(), **SHORT)
    model = network()
    model.load_state_dict(first.estimator.model.state_dict())
    second = quiet(Supervised(model, F.cross_entropy))
    later = table(FRAME[2:3], ["age", "income", "city"])
    torch.testing.assert_close(second.predict(later), first.predict(table())[2:3])
    second.train(later, **SHORT)
    assert_fitted_to(second.estimator, ROWS)


def test_weights_for_other_categories_are_refused():
    quiet(build(), chkpt_dir="chkpt").train(table(), session_name="first", **SHORT)
    other = network(table(FRAME.replace("Albi", "Rome")))
    with pytest.raises(ValueError, match="for other columns or categories"):
        other.load_state_dict(network().state_dict())
    with pytest.raises(CheckpointError, match="for other columns or categories"):
        quiet(Supervised(other, F.cross_entropy), chkpt_dir="chkpt").load_model(1, session="first")


def test_diagnostics_adapt_copies_to_the_whole_training_part():
    trainer, options = quiet(Centred()), {"val_frac": 0.2, "batch_size": 4}
    assert trainer.check(table(), **options).problems == []
    trainer.find_lr(table(), **options)
    assert set(seen) == {48} and trainer.estimator.share == 0
    assert not trainer.estimator.model[0].is_fitted
    seen.clear()
    trainer.train(table(), max_epochs=1, **options)
    trainer.check(table(), **options)
    assert seen == [48]


def test_replayed_steps_equal_eager_ones(monkeypatch):
    replayed = capture_at_once(monkeypatch)
    trainers = [quiet(build(), seed=0, compile=how) for how in (False, "auto")]
    for trainer in trainers:
        trainer.train(table(), max_epochs=3, val_frac=0, batch_size=10)
    assert len(replayed) > 10
    assert_same_weights(*(each.estimator for each in trainers), 0)


def trained_on_a_rank(has_own_rows, strategy):
    own = table().subset(ROWS[30 * rank() : 30 * rank() + 30])
    trainer = quiet(build() if has_own_rows else Centred(), strategy=strategy)
    trainer.train(DataLoader(own, 10) if has_own_rows else table(), **SHORT)
    assert_fitted_to(trainer.estimator, ROWS)
    return trainer.predict(table())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_own_rows", "strategy"), [(True, "auto"), (False, "auto"), (True, "fsdp")]
)
def test_all_ranks_get_the_statistics_of_all_rows(has_own_rows, strategy):
    first, second = launch(2, trained_on_a_rank, has_own_rows, strategy)
    assert first.equal(second)


@pytest.mark.slow
def test_it_exports_with_its_gaps():
    import onnxruntime

    trainer, data = quiet(build()), table()
    trainer.train(data, **SHORT)
    inputs = data.batch(ROWS)["inputs"]
    inputs[3, 1] = torch.nan
    expected = trainer.estimator(inputs).detach()
    for name in ("model.pt2", "model.onnx"):
        trainer.export(name, data.batch([1]))
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), expected)
    [found] = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": inputs.numpy()})
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no field 'features'"):
        TableEncoder(table(), "features")
    with pytest.raises(ValueError, match="needs a row of numbers in field 'labels'"):
        TableEncoder(table(), "labels")
    with pytest.raises(TypeError, match=r"is a DataFrame, not a dataset.*ArrayDataset\.from_frame"):
        TableEncoder(FRAME)
    with pytest.raises(ValueError, match="made for 3 columns, not 2"):
        TableEncoder(table())(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="categorical ones cannot be found"):
        TableEncoder(table().with_transform(lambda item: {"inputs": item["inputs"][1:]}))
