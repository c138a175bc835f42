"""A model takes columns by position, so a frame that has others must not be scored quietly."""

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F
from torch import nn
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
