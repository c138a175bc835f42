"""A frame that lacks a class numbers the others differently, and must not be scored quietly."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from toys import quiet

from trainlib import ArrayDataset, Supervised

FRAME = pd.DataFrame({"size": np.repeat([-3.0, 0, 3], 10), "kind": np.repeat(list("abc"), 10)})
SHIFTED = r"field 'labels' as \['b', 'c'\], but the training data as \['a', 'b', 'c'\]"
OPTIONS = {"lr": 0.3, "max_epochs": 30, "val_frac": 0}


def dataset(rows=slice(None), **more):
    return ArrayDataset.from_frame(FRAME[rows], inputs=["size"], labels="kind", **more)


def classifier():
    metrics = {"accuracy": lambda output, y: (output.argmax(1) == y).float().mean()}
    return quiet(Supervised(nn.Linear(1, 3), F.cross_entropy, metrics=metrics))


def trained(**more):
    (trainer := classifier()).train(dataset(**more), **OPTIONS)
    return trainer


@pytest.mark.parametrize("option", ["val_data", "aux_loaders"])
def test_an_evaluation_set_is_refused_before_training(option):
    trainer, shifted = classifier(), dataset(slice(10, None)).subset(range(15))
    with pytest.raises(ValueError, match=SHIFTED):
        trainer.train(dataset(), **{option: shifted if option == "val_data" else {"test": shifted}})
    assert trainer.step == 0


def test_evaluate_refuses_it_and_the_advice_works(caplog):
    trainer = trained()
    with pytest.raises(ValueError, match=SHIFTED):
        trainer.evaluate(dataset(slice(10, None)))
    assert trainer.evaluate(dataset(slice(10, None), classes=dataset().classes))["accuracy"] == 1
    assert trainer.evaluate(dataset(slice(20)))["accuracy"] == 1  # It lacks only the last class.
    assert not caplog.messages


def test_predict_minds_only_what_forward_reads(caplog):
    assert trained().predict(dataset(slice(10, None))).argmax(1).tolist() == [1] * 10 + [2] * 10
    assert not caplog.messages
    trainer = quiet(Supervised(nn.Embedding(3, 3), F.cross_entropy))
    trainer.train(ArrayDataset.from_frame(FRAME, inputs="kind", labels="kind"), max_epochs=1)
    with pytest.raises(ValueError, match="field 'inputs'"):
        trainer.predict(ArrayDataset.from_frame(FRAME[10:], inputs="kind"))


def test_a_field_that_the_estimator_does_not_read_may_differ(caplog):
    other = dataset(slice(10, None), shop="kind", classes={"labels": list("abc")})
    assert trained(shop="kind").evaluate(other)["accuracy"] == 1
    assert not caplog.messages


@pytest.mark.parametrize(
    "arguments",
    [
        lambda data: (data, dict),
        lambda data: (data.with_transform(dict),),
        lambda data: (DataLoader(data, 8),),
    ],
    ids=["batch map", "transform", "DataLoader"],
)
def test_code_that_might_renumber_makes_it_a_warning(arguments, caplog):
    trained().evaluate(*arguments(dataset(slice(10, None))))
    (message,) = caplog.messages
    assert "classes=train.classes" in message


def test_other_weights_may_have_other_classes():
    other, trainer = classifier(), trained()
    torch.save(other.train(dataset(slice(10, None)), **OPTIONS).state_dict(), "other.pt")
    trainer.load_model("other.pt")
    assert trainer.evaluate(dataset(slice(10, None)))["accuracy"] == 1
