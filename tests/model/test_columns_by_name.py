"""Weights know their columns and classes, and take those of other data by name."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn
from torch.utils.data import DataLoader

from trainlib import ArrayDataset, Session, Study, Supervised, WindowDataset

from kit.trainers import quiet

FRAME = pd.DataFrame(np.random.default_rng(0).random((30, 3)), columns=["age", "kg", "cm"])
FRAME["kind"] = ["ant", "bee", "cat"] * 10
FRAME["id"] = [f"row-{chr(97 + n // 5)}{chr(97 + n % 5)}" for n in range(30)]
X = torch.tensor(FRAME[["age", "kg"]].to_numpy(), dtype=torch.float32)
LABELS = torch.arange(30) % 3
NO_ANTS = FRAME[FRAME.kind != "ant"]


def table(*inputs, frame=FRAME, **more):
    return ArrayDataset.from_frame(frame, inputs=[*inputs] or ["age", "kg"], labels="kind", **more)


def build(classes=3):
    return Supervised(nn.Linear(2, classes), F.cross_entropy)


def trainer_of(estimator=None):
    return quiet(estimator or build(), chkpt_dir="chkpt")


def trained(data=None, **options):
    trainer = trainer_of()
    options = {"max_epochs": 1, "val_frac": 0, "session_name": "run", **options}
    trainer.train(table() if data is None else data, **options)
    return trainer


def loss_without_ants(trainer):
    loss = F.cross_entropy(trainer.estimator(X[LABELS > 0]), LABELS[LABELS > 0])
    return pytest.approx(loss.item())


def renamed(batch):
    return {"inputs": batch["inputs"] * 1, "labels": batch["labels"]}


WAYS = {
    "as it is": lambda data: (data,),
    "batch map": lambda data: (data, renamed),
    "transform": lambda data: (data.with_transform(renamed),),
    "loader": lambda data: (DataLoader(data, 7, shuffle=True),),
    "batch sampler": lambda data: (DataLoader(data, batch_sampler=[range(9), range(9, 20)]),),
    "sum": lambda data: (data.subset(range(5)) + data.subset(range(5, 20)),),
}


@pytest.mark.parametrize("way", WAYS)
def test_reordered_columns_and_a_missing_class_give_the_right_numbers(way, caplog):
    trainer, arguments = trained(), WAYS[way](table("kg", "age", frame=NO_ANTS))
    assert trainer.evaluate(*arguments)["loss"] == loss_without_ants(trainer)
    torch.testing.assert_close(trainer.predict(*arguments), trainer.estimator(X[LABELS > 0]))
    assert not caplog.records


def test_so_does_validation_data_and_an_array_of_text():
    trainer = trained(val_data=table("kg", "age", frame=NO_ANTS))
    assert trainer.history[-1]["val/loss"] == loss_without_ants(trainer)
    trainer = trained(ArrayDataset(X, FRAME.kind.to_numpy()), session_name="arrays")
    scores = trainer.evaluate(ArrayDataset(X[LABELS > 0], NO_ANTS.kind.to_numpy()))
    assert scores["loss"] == loss_without_ants(trainer)


@pytest.mark.parametrize("source", ["session", "copy", "file", "export", "trainer"])
def test_weights_bring_their_columns_and_classes_along(source):
    first, second = trained(), trainer_of()
    shutil.copytree(first.checkpoint_path("latest"), "copied")
    if source == "export":
        pytest.importorskip("safetensors")
        first.export("model.safetensors", table().batch([0]))
    if source == "trainer":
        second = trainer_of(Supervised(first.estimator.model, F.cross_entropy))
    else:
        paths = {"copy": "copied", "file": "copied/weights.pt", "export": "model.safetensors"}
        second.load_model(paths.get(source, "latest"))
    assert second.evaluate(table("kg", "age", frame=NO_ANTS))["loss"] == loss_without_ants(first)
    assert Session.open("chkpt/run").classes == {"labels": ["ant", "bee", "cat"]}


@pytest.mark.parametrize("resumes", [False, True])
def test_more_training_takes_them_by_name_too(resumes):
    found = []
    for name, columns in [("same", ("age", "kg")), ("other", ("kg", "age"))]:
        torch.manual_seed(0)
        trainer, options = trained(session_name=name), {"session_name": name, "val_frac": 0}
        trainer = trainer_of() if resumes else trainer
        trainer.train(table(*columns, frame=NO_ANTS), max_epochs=3, resume_latest=True, **options)
        found.append(trainer.estimator.state_dict())
        assert trainer.session.classes == {"labels": ["ant", "bee", "cat"]}
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_new_head_may_have_other_classes():
    trainer = trained()
    trainer.estimator.model = nn.Linear(2, 2)
    trainer.train(table(frame=NO_ANTS), max_epochs=2, val_frac=0)
    assert trainer.session.classes == {"labels": ["bee", "cat"]}


def test_another_column_or_an_unknown_class_is_an_error_where_it_is_read():
    trainer, strange = trained(), FRAME.replace({"kind": {"ant": "eel"}})
    for method in (trainer.predict, trainer.evaluate):
        with pytest.raises(ValueError, match=r"lacks the training data's 'kg' and has 'cm'"):
            method(table("age", "cm"))
    with pytest.raises(ValueError, match="'eel'"):
        trainer.evaluate(table(frame=strange))
    torch.testing.assert_close(trainer.predict(table(frame=strange)), trainer.estimator(X))


def test_a_field_that_is_not_read_may_hold_anything():
    trainer = trained(table(frame=FRAME[:10], name="id"))
    rest = table(frame=FRAME[10:], name="id")
    expected = F.cross_entropy(trainer.estimator(X[10:]), LABELS[10:]).item()
    assert trainer.evaluate(rest, renamed)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("chkpt_dir", ["chkpt", None])
def test_a_study_takes_columns_by_name(chkpt_dir):
    study = Study(build, device="cpu", chkpt_dir=chkpt_dir, tblog_dir=None, verbose=False)
    study.train(table(), max_epochs=1)
    assert torch.equal(study.predict(table("kg", "age")), study.predict(table()))


def test_windows_take_columns_by_name():
    def windows(*inputs):
        frame = FRAME.assign(day=range(30))
        return WindowDataset.from_frame(frame, time="day", inputs=inputs, targets="cm", lookback=3)

    trainer = trainer_of(Supervised(nn.Sequential(nn.Flatten(), nn.Linear(6, 1)), F.mse_loss))
    trainer.train(windows("age", "kg"), max_epochs=1, val_frac=0)
    assert torch.equal(trainer.predict(windows("kg", "age")), trainer.predict(windows("age", "kg")))


def scaled(batch):
    return {**batch, "inputs": batch["inputs"] / 10}


def scaled_in_place(batch):
    batch["inputs"] /= 10
    return batch


def exported_columns(trainer, *batch_map):
    trainer.export("model.safetensors", table().batch([0, 1]), *batch_map)
    with safe_open("model.safetensors", "pt") as file:
        return json.loads(file.metadata().get("columns", "{}"))


@pytest.mark.parametrize(
    ("data", "batch_map", "names_columns"),
    [
        (table(), None, True),
        (table(), lambda batch: {"inputs": batch["inputs"], "labels": batch["labels"]}, True),
        (table(), scaled, False),
        (table(), scaled_in_place, False),
        (table().with_transform(scaled), None, False),
        (table().with_batch_transform(scaled), None, False),
    ],
)
def test_an_export_names_columns_only_if_it_takes_them_as_they_are(data, batch_map, names_columns):
    first, again, loaded = trainer_of(), trainer_of(), trainer_of()
    for trainer in (first, again):  # The second finds the run finished.
        trainer.train(data, batch_map, max_epochs=1, session_name="run", resume_latest=True)
    loaded.load_model("best", session="run")
    for trainer in (first, again, loaded):
        assert exported_columns(trainer).get("inputs") == (["age", "kg"] if names_columns else None)
        assert not exported_columns(trainer, scaled)


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_text_is_no_target_of_a_regression(method):
    call = getattr(trainer_of(Supervised(nn.Linear(2, 1), F.mse_loss)), method)
    as_floats = lambda batch: {**batch, "labels": batch["labels"].float()[:, None]}  # noqa: E731
    for arguments in ([table()], [table(), as_floats], [DataLoader(table(), 8)]):
        with pytest.raises(ValueError, match=r"'labels' holds text \('ant', 'bee', 'cat'\)"):
            call(*arguments)


def test_text_may_look_up_numbers_or_have_a_given_order():
    sizes = torch.tensor([0.1, 1.0, 400.0])
    trainer = trainer_of(Supervised(nn.Linear(2, 1), F.mse_loss))
    scores = trainer.evaluate(table(), lambda batch: {**batch, "labels": sizes[batch["labels"]]})
    outputs = trainer.estimator(X)[:, 0]
    assert scores["loss"] == pytest.approx(F.mse_loss(outputs, sizes[LABELS]).item())
    scores = trainer.evaluate(table(classes={"labels": ["ant", "bee", "cat"]}))
    assert scores["loss"] == pytest.approx(F.mse_loss(outputs, LABELS.float()).item())
