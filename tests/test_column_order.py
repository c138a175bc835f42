"""A model takes columns by position, so a frame that has others must not be scored quietly."""

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset
from toys import quiet

from trainlib import ArrayDataset, Supervised, Trainer

NAMES = ["age", "kg", "cm", "Age ", "x", "y"]
FRAME = pd.DataFrame(np.random.default_rng(0).random((20, 6)), columns=NAMES)
OPTIONS = {"max_epochs": 1, "val_frac": 0}


def dataset(*inputs, **more):
    return ArrayDataset.from_frame(FRAME, inputs=list(inputs), labels=["y"], **more)


def regressor():
    return Supervised(nn.Linear(2, 1), F.mse_loss)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["kg", "age"], "has the training data's columns in another order"),
        (["age", "cm"], "lacks the training data's 'kg' and adds 'cm'"),
        (["age", "kg"], None),
        (["Age ", "kg"], None),
        (["x", "y"], None),
    ],
)
@pytest.mark.parametrize("method", ["predict", "evaluate", "val_data"])
def test_other_columns_are_named(method, columns, message, caplog):
    trainer, train = quiet(regressor()), dataset("age", "kg")
    if method == "val_data":
        trainer.train(train, val_data=dataset(*columns), max_epochs=1)
    else:
        trainer.train(train, **OPTIONS)
        getattr(trainer, method)(dataset(*columns))
    assert len(caplog.messages) == bool(message) and (message or "") in caplog.text


def test_a_missing_column_is_named_before_the_model_fails_in_a_new_trainer(caplog):
    Trainer(regressor(), verbose=False).train(ArrayDataset(FRAME[["age", "kg"]], FRAME[["y"]]))
    (trainer := Trainer(regressor(), verbose=False)).load_model()
    with pytest.raises(RuntimeError):
        trainer.predict(ArrayDataset(FRAME[["kg"]]))
    assert "field 0 of the data lacks the training data's 'age'" in caplog.text


def test_a_field_that_the_estimator_does_not_read_may_differ(caplog):
    (trainer := quiet(regressor())).train(dataset("age", "kg", notes=["x", "y"]), **OPTIONS)
    trainer.predict(dataset("age", "kg", notes=["y", "x"]))
    assert not caplog.messages


def test_a_sum_may_have_other_columns_but_not_the_same_in_another_order(caplog):
    total = dataset("age", "kg") + dataset("cm", "kg")
    assert not caplog.messages
    assert len(total + dataset("kg", "age")) == 60
    assert "in different orders, ['age', 'kg'] and ['kg', 'age']" in caplog.text


def test_torchs_own_sum_warns_of_columns_and_of_classes(caplog):
    (trainer := quiet(regressor())).train(dataset("age", "kg"), **OPTIONS)
    trainer.predict(ConcatDataset([dataset("age", "kg"), dataset("kg", "age")]))
    assert "in different orders" in caplog.text
    frames = (FRAME.assign(pet=pet) for pet in ("cat", "dog"))
    parts = [ArrayDataset.from_frame(each, inputs=["age", "kg"], pet="pet") for each in frames]
    trainer.predict(ConcatDataset(parts))
    assert "number the classes of field 'pet' differently" in caplog.text


@pytest.mark.parametrize("resets", [False, True])
def test_training_on_goes_by_the_same_order_until_a_reset(resets, caplog):
    (trainer := quiet(regressor())).train(dataset("age", "kg"), **OPTIONS)
    if resets:
        trainer.reset()
    trainer.train(dataset("kg", "age"), max_epochs=2, val_frac=0)
    assert ("columns in another order" in caplog.text) != resets


def test_a_frame_with_no_header_may_have_its_columns_further_left(caplog):
    frame = pd.DataFrame(FRAME.to_numpy())
    train = ArrayDataset.from_frame(frame, inputs=[1, 2], labels=[0])
    (trainer := quiet(regressor())).train(train, **OPTIONS)
    trainer.predict(ArrayDataset.from_frame(frame, inputs=[0, 1]))
    assert not caplog.messages
