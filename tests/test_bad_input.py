"""Each mistake gets a clear error before any update, and leaves no session behind."""

from pathlib import Path
from typing import Generic, TypeVar

import pytest
import torch
from torch import Tensor
from torch.optim import LBFGS, SGD

from trainlib import ArrayDataset, Estimator, EstimatorKwargs, Monitor, Supervised, Trainer

from kit.callbacks import hooks
from kit.compare import assert_same_weights
from kit.data import labelled, values
from kit.models import Classifier, One, Two, variant
from kit.trainers import quiet


def assert_refused(make, data, message, settings=None, **options):
    trainer = Trainer(make(), "cpu", verbose=False, **settings or {})
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.train(data, **options)
    assert_same_weights(trainer.estimator, make(), 0)
    assert not list(Path().glob("*/*"))
    assert not trainer.history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epoch": 3}, "did you mean 'max_epochs'"),
        ({"val_frac": 1}, "val_frac must be at least 0 and below 1"),
        ({"val_frac": -0.1}, "val_frac"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"max_epochs": 2.5}, "whole number"),
        ({"lr": float("nan")}, "lr"),
        ({"session_name": "../out"}, "one directory's name"),
        ({"restore_best": "yes"}, "'on_stop', 'always', 'never'"),
        ({"monitor": Monitor("val/los")}, "did you mean 'val/loss'"),
        ({"max_grad_norm": [1, 2]}, "2 limits for 1 optimizers"),
        ({"max_grad_norm": {"critic": 1}}, "no optimizer 'critic'"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"ema_decay": 1}, "ema_decay"),
        ({"aux_loaders": {"val": labelled()}}, "'val' cannot label"),
        ({"aux_loaders": [labelled()], "aux_loader_labels": ["a", "b"]}, "as many"),
        ({"dataloader_kwargs": {"sampler": []}}, "pass a DataLoader"),
        ({"dataset_split_kwargs": {"stratified": "y"}}, "did you mean 'stratify'"),
        ({"val_data": iter([])}, "only once"),
        ({"val_data": []}, "gave no batch"),
        ({"batch_map": lambda b: {"x": b["x"], "yy": b["y"]}}, "requires 'y'.*did you mean 'yy'"),
        ({"batch_map": lambda b: (b["x"], b["y"])}, "returns a mapping"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_options(options, message):
    assert_refused(Classifier, labelled(), message, **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (values(), "empty"),
        (values(1), "1 items are too few"),
        ([], "gave no batch"),
        (torch.ones(3), "wrap arrays in an ArrayDataset"),
        ([{"x": torch.ones(2), "other": torch.ones(3)}], "define batch_weight"),
    ],
)
def test_bad_data(data, message):
    assert_refused(One, data, message)


def too_many(self):
    yield from (self.g, self.d, self.g)


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (One, {"loss": lambda s, x: s(x)}, r"scalar.*\(1,\)"),
        (One, {"loss": lambda s, x: x.mean()}, "no gradient"),
        (One, {"loss": lambda s, x: 1.0}, "not a float"),
        (One, {"loss": lambda s, x: {"a": s.w}}, "self.record"),
        (One, {"metrics": lambda s: {"loss": 1.0}}, "'loss' is a name from both"),
        (One, {"metrics": lambda s: {"a": torch.ones(2)}}, "not one element"),
        (One, {"metrics": lambda s: {"a": "good"}}, "'a' is a str"),
        (One, {"batch_weight": lambda s: -1}, "batch_weight"),
        (One, {"optimizers": lambda s: None}, "must return an optimizer"),
        (One, {"schedulers": lambda s: [1]}, "per_step or per_epoch"),
        (Two, {"loss": too_many}, "yielded 3 losses for 2"),
        (Two, {"loss": lambda s: iter([s.g])}, "yielded 1 losses for 2"),
        (Two, {"loss": lambda s: (s.g,)}, "returned 1 losses for 2"),
        (Two, {"loss": lambda s: (s.d * 1, s.g * 1)}, "same order"),
        (
            Two,
            {"loss": lambda s: (s.g, s.d), "optimizers": lambda s: (SGD([s.g]), SGD([s.g, s.d]))},
            "share a parameter",
        ),
        (Two, {"optimizers": lambda s: (LBFGS([s.g]), SGD([s.d]))}, "LBFGS.*other optimizers"),
    ],
)
def test_bad_estimators(base, methods, message):
    assert_refused(lambda: variant(base, **methods), values(1, 2), message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "not present; this machine has cpu"),
        ({"device": "gpu"}, "not a device"),
        ({"precision": "fp8"}, "precision"),
        ({"strategy": "ddp"}, "strategy"),
        ({"callbacks": [print]}, "Callback"),
    ],
)
def test_bad_trainers(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quiet(One(), **settings)


def test_other_early_errors():
    with pytest.raises(ValueError, match=r"\{0: 3, 1: 2\}"):
        ArrayDataset(torch.ones(3), torch.ones(2))
    with pytest.raises(TypeError, match="Supervised"):
        Trainer(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="did you mean 'adamw'"):
        Supervised(torch.nn.Linear(1, 1), torch.dist, optimizer="AdamWW")


class Batch(EstimatorKwargs):
    inputs: Tensor


T = TypeVar("T", bound=EstimatorKwargs)


class Middle(Estimator[T], Generic[T]):
    def forward(self, noise): ...


@pytest.mark.parametrize("base", [Estimator[Batch], Middle[Batch]])
def test_a_parameter_that_is_not_in_the_batch_type_fails_at_definition(base):
    class Right(base):
        def loss(self, inputs, scale=1): ...

    with pytest.raises(TypeError, match=r"Wrong\.metrics requires 'input'.*did you mean 'inputs'"):

        class Wrong(Right):
            def metrics(self, input): ...


def test_the_user_s_exception_passes_through_with_a_note():
    fault, ended = KeyError("mine"), []

    def loss(self, x):
        if self.training and self.progress.step == 3:
            raise fault
        return self(x).mean()

    trainer = quiet(
        variant(One, loss=loss), callbacks=[hooks(on_train_end=lambda t, e: ended.append(e))]
    )
    with pytest.raises(KeyError) as caught:
        trainer.train(values(1, 2), batch_size=1, val_frac=0)
    assert [caught.value] == ended == [fault]
    assert "epoch 2, step 4" in fault.__notes__[0]


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        ("on_gradients", "in epoch 1, step 2; 1 steps"),
        ("on_step_end", "in epoch 1, after its latest step; 1 steps"),
        ("on_evaluate", "in epoch 1, evaluation; 2 steps"),
        ("on_epoch_end", "in epoch 1, after its latest step; 2 steps"),
    ],
)
def test_the_note_on_a_callbacks_exception_names_no_step_that_has_not_begun(hook, place):
    trainer = quiet(One(), callbacks=[hooks(**{hook: lambda t, _: t.step and 1 / 0})])
    with pytest.raises(ZeroDivisionError) as caught:
        trainer.train(values(1, 2), batch_size=1, val_frac=0)
    assert caught.value.__notes__ == [f"Raised {place} had finished."]
