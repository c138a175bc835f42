"""A finished run is handed back only as itself, and an unfinished one may still be changed."""

import copy
import shutil
from functools import partial
from pathlib import Path
from time import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from trainlib import ArrayDataset, Estimator, SessionError, Study, Supervised, TimeLimit, Trainer

from kit.callbacks import AtStep, hooks
from kit.compare import assert_same_weights
from kit.trainers import quiet

X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


def corrected():
    y = Y.clone()
    y[1:6] += 1
    return y


class Own(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def halved(item):
    return item[0] / 2, item[1]


def build(activation=nn.ReLU, dropout=0.0, optimizer="Adam", frozen=False):
    layers = [nn.Linear(3, 5), activation(), nn.Dropout(dropout), nn.Linear(5, 1)]
    layers[0].requires_grad_(not frozen)
    return Supervised(nn.Sequential(*layers), F.mse_loss, optimizer=optimizer)


def job(model=(), data=None, seed=None, config=None, stop_at=None, torch_seed=0, **options):
    torch.manual_seed(torch_seed)
    stop = AtStep(stop_at)
    settings = {"seed": seed, "config": config, "callbacks": [stop], "verbose": False}
    trainer = Trainer(build(**dict(model)), "cpu", tblog_dir=None, **settings)
    options = {"max_epochs": 2, "batch_size": 60, "resume_latest": True, **options}
    trainer.train(ArrayDataset(X, Y) if data is None else data, **options)
    return trainer


CHANGES = {
    "seed": {"seed": 1},
    "lr": {"lr": 0.1},
    "batch_size": {"batch_size": 30},
    "max_grad_norm": {"max_grad_norm": 0.01},
    "limit is lower": {"max_epochs": 1},
    "ReLU, not Tanh": {"model": {"activation": nn.Tanh}},
    "model's settings": {"model": {"dropout": 0.5}},
    "settings": {"model": {"optimizer": partial(torch.optim.Adam, weight_decay=0.1)}},
    "model's": {"model": {"frozen": True}},
    "config.width": {"config": {"width": 3}},
    "transforms": {"train_transform": halved},
    "training data": {"data": ArrayDataset(X, corrected())},
}


@pytest.mark.parametrize("change", [*CHANGES.values(), {"torch_seed": 1}])
def test_each_member_of_a_sweep_with_no_names_gets_its_own_session(change, caplog):
    first, second = job(), job(**change)
    alone = job(**change, resume_latest=False, session_name="alone")
    shutil.rmtree("chkpt/alone")
    assert first.session.name != second.session.name
    assert_same_weights(second.estimator, alone.estimator, 0)
    assert [job().session.name, job(**change).session.name] == [
        first.session.name,
        second.session.name,
    ]
    assert not caplog.records


def test_the_default_rate_is_not_taken_for_a_finished_one_that_was_given():
    assert job(lr=0.1).session.name != job().session.name


@pytest.mark.parametrize("cause", CHANGES)
def test_a_finished_session_is_not_handed_back_as_another_run(cause):
    job(session_name="run", seed=0)
    with pytest.raises(SessionError, match=cause):
        job(session_name="run", **{"seed": 0, **CHANGES[cause]})


def test_a_refused_resume_leaves_the_estimator_as_it_was():
    job(session_name="run")
    trainer = quiet(build(dropout=0.5), chkpt_dir="chkpt")
    before = copy.deepcopy(trainer.estimator)
    with pytest.raises(SessionError):
        trainer.train(ArrayDataset(X, Y), max_epochs=2, session_name="run", resume_latest=True)
    assert_same_weights(trainer.estimator, before, 0)


def test_the_arrays_inside_a_dataset_of_ones_own_are_compared():
    job(data=Own(X, Y), session_name="run")
    assert job(data=Own(X.clone(), Y.clone()), session_name="run").epoch == 2
    with pytest.raises(SessionError, match="training data"):
        job(data=Own(X, corrected()), session_name="run")


SOURCE = """
class Net(Estimator):
    def __init__(self):
        super().__init__()
        self.net, self.weight = nn.Linear(3, 1), 1.0

    def forward(self, x):
        return F.relu(self.net(x))

    def loss(self, x, y):
        return self.weight * F.mse_loss(self(x), y)

    def epoch_step(self):
        self.weight /= 2
"""


def from_source(text):
    names = {"__name__": "__main__", "Estimator": Estimator, "nn": nn, "F": F}
    exec(text, names)
    return names["Net"]()


def trained(estimator):
    trainer = quiet(estimator, chkpt_dir="chkpt")
    data = ArrayDataset({"x": X, "y": Y})
    for epochs in (1, 2):
        trainer.train(data, max_epochs=epochs, session_name="run", resume_latest=True)
    return estimator


def test_code_counts_but_comments_and_what_training_changes_do_not():
    first = trained(from_source(SOURCE))
    commented = SOURCE.replace("x):\n", 'x):\n        """Predict."""\n\n        # Simple.\n')
    assert_same_weights(trained(from_source(commented)), first, 0)
    trained(first)
    with pytest.raises(SessionError, match="model's code"):
        trained(from_source(SOURCE.replace("F.relu", "F.tanh")))


def test_settings_inside_objects_and_closures_count():
    def run(temperature=1.0, scale=1.0):
        estimator, norm = from_source(SOURCE), nn.Hardtanh(-scale, scale)
        estimator.settings = SimpleNamespace(temperature=temperature, directory=f"/runs/{time()}")
        trainer = quiet(estimator, chkpt_dir="chkpt")
        options = {"max_epochs": 1, "session_name": "run", "resume_latest": True}
        trainer.train(ArrayDataset(X, Y), lambda b: {"x": norm(b[0]), "y": b[1]}, **options)
        return estimator

    assert_same_weights(run(), run(), 0)
    with pytest.raises(SessionError, match="model's settings"):
        run(temperature=2.0)
    with pytest.raises(SessionError, match="batch map"):
        run(scale=2.0)


def test_an_unfinished_job_may_change_but_not_into_another_model(caplog):
    first = job(stop_at=2)
    again = job(batch_size=20, torch_seed=5, stop_at=3)
    assert (again.session.name, again.step) == (first.session.name, 3)
    named = {"session_name": first.session.name, "config": {"batch": 10}, "batch_size": 10}
    with pytest.raises(SessionError, match="ReLU, not Tanh"):
        job({"activation": nn.Tanh}, **named)
    assert job({"dropout": 0.1}, **named).epoch == 2
    assert not caplog.records


def test_a_finished_job_goes_on_with_a_higher_limit_and_no_rate():
    first = job(lr=0.05)
    again = job(max_epochs=3, torch_seed=4)
    assert (again.session.name, again.epoch) == (first.session.name, 3)
    assert again.history[-1]["train/lr"] == 0.05


@pytest.mark.parametrize(
    "second", [{"max_epochs": 1}, {"lr": 0.5}, {"dataset": ArrayDataset(-X, Y)}]
)
def test_a_second_call_that_would_train_nothing_says_that_the_limit_is_a_total(second):
    trainer, first = job(), {"dataset": ArrayDataset(X, Y), "max_epochs": 2, "batch_size": 60}
    with pytest.raises(SessionError, match="is a total"):
        trainer.train(**{**first, **second})


def test_changed_validation_labels_start_the_best_score_anew():
    y = Y[100:].clone()
    train, val = ArrayDataset(X[:100], Y[:100]), ArrayDataset(X[100:], y)
    trainer = job(data=train, val_data=val)
    y[1] += 1000
    trainer.train(train, val_data=val, max_epochs=8, lr=0.01, stop_after_epochs=2)
    assert trainer.best_epoch > 2


def test_a_resume_never_drops_an_epoch_that_was_asked_for():
    job(session_name="run", max_epochs=3)
    job(session_name="pretrained")
    options = {"session_name": "run", "resume_latest": True, "max_epochs": 4}
    trainer = quiet(build(), chkpt_dir="chkpt")
    with pytest.raises(TypeError, match="resume_latest"):
        trainer.train(ArrayDataset(X, Y), resume_latest=3)
    trainer.load_model(1, session="run")
    with pytest.raises(SessionError, match="epoch-1"):
        trainer.train(ArrayDataset(X, Y), **options)
    trainer.load_model(1, session="pretrained")
    trainer.train(ArrayDataset(X, Y), **options)
    assert trainer.history["epoch"] == [0, 1, 2, 3, 4]


def test_each_stage_of_a_requeued_script_ends_with_its_own_weights(caplog):
    def script():
        options = {"session_name": "run", "keep_last": 1, "lr": 0.05}
        trainer = job(**options)
        first = copy.deepcopy(trainer.estimator)
        trainer.train(ArrayDataset(X, Y), max_epochs=6, resume_latest=True, **options)
        return first

    assert_same_weights(script(), script(), 0)
    assert len(list(Path("chkpt/run").glob("*-epoch-*"))) <= 3 and not caplog.records


def studied(make=build, transform=None, **settings):
    study = Study(make, name="s", seeds=2, device="cpu", tblog_dir=None, verbose=False, **settings)
    data = ArrayDataset(X, Y)
    study.train(data.with_transform(transform) if transform else data, max_epochs=3, batch_size=60)
    return [row.get("val/loss") for row in study.results]


def test_a_finished_study_is_handed_back_only_as_itself(caplog):
    assert studied() == studied() and not caplog.records
    with pytest.raises(SessionError, match="layers"):
        studied(partial(build, nn.Tanh))
    with pytest.raises(SessionError, match="transforms"):
        studied(transform=halved)


def test_a_member_whose_time_ran_out_is_resumed_next_time():
    expected = studied(chkpt_dir="unbroken")
    assert studied(callbacks=[TimeLimit(0)]) == [None, None]
    assert studied(callbacks=[OneStep(0)]) == [None, None]
    assert studied() == expected


class OneStep(TimeLimit):
    def on_epoch_end(self, trainer, row):
        pass


def test_a_layer_that_training_has_swapped_is_not_handed_back_as_it_was_built():
    def swap(trainer, row):
        if row["epoch"] == 1:
            trainer.estimator.model[1] = nn.Tanh()

    def script():
        torch.manual_seed(0)
        callbacks = [hooks(on_epoch_end=swap)]
        trainer = quiet(build(), chkpt_dir="chkpt", callbacks=callbacks)
        for epochs in (2, 3):
            trainer.train(ArrayDataset(X, Y), max_epochs=epochs, resume_latest=True)
        return trainer

    script()
    with pytest.raises(SessionError, match=r"changed Supervised.model.1 to a Tanh"):
        script()
    assert len(list(Path("chkpt").iterdir())) == 1


def weighted_job(how, weight, **options):
    torch.manual_seed(0)
    weights, labels = torch.tensor([1.0, weight]), (Y[:, 0] > 0).long()
    data, loss = ArrayDataset(X, labels), F.cross_entropy
    if how == "sampler":
        data = DataLoader(data, 50, sampler=WeightedRandomSampler(weights[labels], len(X)))
    elif how == "closure":

        def loss(output, y):
            return F.cross_entropy(output, y, weights)
    else:
        loss = (nn.CrossEntropyLoss if how == "module" else partial(partial, loss))(weight=weights)
    trainer = quiet(Supervised(nn.Linear(3, 2), loss), chkpt_dir="chkpt")
    trainer.train(data, **{"max_epochs": 1, "resume_latest": True, **options})
    return trainer.session.name


@pytest.mark.parametrize("how", ["module", "partial", "closure", "sampler"])
def test_other_class_weights_make_another_run(how):
    name = weighted_job(how, 1)
    assert weighted_job(how, 9) != name == weighted_job(how, 1)
    with pytest.raises(SessionError):
        weighted_job(how, 9, session_name=name)


def test_a_checkpoint_never_puts_its_class_weights_in_place_of_the_scripts():
    weighted_job("module", 1, session_name="run")
    with pytest.raises(SessionError, match=r"loss_fn.weight was \[1,1\], not \[1,9\]"):
        weighted_job("module", 9, session_name="run", max_epochs=2)


def test_a_rate_that_the_script_changes_in_its_optimizer_takes_effect():
    for epochs, lr in enumerate((1e-2, 1e-4, 1e-4), 1):
        model = {"optimizer": partial(torch.optim.AdamW, lr=lr)}
        trainer = job(model, session_name="run", max_epochs=epochs)
        assert trainer.optimizers[0].param_groups[0]["lr"] == lr
