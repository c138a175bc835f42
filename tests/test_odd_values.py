"""Values that are huge, endless or full of control characters get a result or a clear error."""

import json
import logging
import math
import shutil
from collections import OrderedDict, deque
from pathlib import Path

import pandas
import pytest
import torch
from torch import nn

from trainlib import (
    ArrayDataset,
    Estimator,
    History,
    Monitor,
    SequenceDataset,
    Session,
    SessionError,
    Supervised,
    Trainer,
    TrainlibError,
)
from trainlib.cli import main

from kit.callbacks import Holder, hooks

DATA = ArrayDataset({"x": torch.ones(4, 2)})


class Net(Estimator):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x)

    def loss(self, x, extra=None):
        return self.layer(x).square().mean()


def make(estimator=None, **settings):
    return Trainer(estimator or Net(), "cpu", **{"tblog_dir": None, "verbose": False, **settings})


def train(trainer, epochs=1, data=DATA, **options):
    options = {"session_name": "s", "resume_latest": True, "val_data": DATA, **options}
    trainer.train(data, max_epochs=epochs, **options)
    return trainer


def nested(levels, keys="k"):
    value = 1.0
    for _ in range(levels):
        value = dict.fromkeys(keys, value)
    return value


def holding_itself():
    value = {}
    value.update(left=value, right=value)
    return value


ENDLESS = {
    "itself": holding_itself,
    "deep": lambda: nested(5000),
    "doubling": lambda: nested(40, "ab"),
}


def with_method(name, value):
    return make(type("Net", (Net,), {name: lambda self, x: {"extra": value}})())


def later_state(value):
    holder = Holder()
    change = hooks(on_epoch_end=lambda _, row: row["epoch"] and setattr(holder, "value", value))
    train(make(callbacks=[holder, change]))


USES = {
    "config": lambda value: make(config={"extra": value}),
    "state": lambda value: train(make(callbacks=[Holder(value)])),
    "later state": later_state,
    "item": lambda value: train(make(), data=SequenceDataset([{**DATA[0], "extra": value}] * 2)),
    "batch": lambda value: train(make(), data=[{"x": torch.ones(4, 2), "extra": value}]),
    "mapped batch": lambda value: train(make(), batch_map=lambda batch: {**batch, "extra": value}),
    "output": lambda value: with_method("forward", value).predict(DATA),
    "metric": lambda value: train(with_method("metrics", value)),
}


@pytest.mark.parametrize("use", USES)
def test_an_endless_value_is_refused_at_a_stated_limit_and_a_deep_one_is_not(use):
    for value in ENDLESS.values():
        with pytest.raises(ValueError, match=r"limit is (200 levels|1,000,000)|262,144 values"):
            USES[use](value())
        shutil.rmtree("chkpt", ignore_errors=True)
    USES[use](nested(190))


@pytest.mark.parametrize("value", [range(10**12), torch.ones(1).expand(10**6, 10**6)])
def test_a_huge_config_is_refused_before_it_is_copied(value):
    with pytest.raises(ValueError, match="over 262,144 values"):
        make(config={"extra": value})


def test_attributes_may_be_endless_and_refer_back_to_the_model():
    def estimator():
        torch.manual_seed(0)
        net = Net()
        net.layer.owners, net.queue = [net], deque()
        net.queue += [net.queue, net.queue]
        vars(net).update({name: value() for name, value in ENDLESS.items()})
        return net

    make(estimator()).check(DATA)
    train(make(estimator(), seed=0))
    resumed, unbroken = (train(make(estimator(), seed=0), 2, session_name=name) for name in "su")
    assert resumed.history["val/loss"] == unbroken.history["val/loss"]


def test_huge_integers_and_the_tag_of_the_format_resume():
    value = {
        "numbers": [2**2048, -(2**20000), 1],
        "mixed": (2**2039, 0.5, range(2**2048)),
        "tagged": [{"__trainlib__": "array"}, OrderedDict(__trainlib__=2**2048, other=b"")],
    }
    (net := Net()).modulus = 2**2048
    train(make(net, callbacks=[Holder(value)]))
    train(make(net, callbacks=[holder := Holder()]), 2)
    assert holder.value == value and type(holder.value["tagged"][1]) is OrderedDict


@pytest.mark.parametrize("value", [{2**2048: 1}, {2**2048}, {frozenset(): 1}])
def test_a_key_that_could_not_be_read_again_is_refused_before_training(value):
    with pytest.raises(TypeError, match="as a key or in a set"):
        train(trainer := make(callbacks=[Holder(value)]))
    assert trainer.step == 0


def test_a_column_has_what_its_rows_have():
    rows = [{"epoch": n, "step": 2 * n, f"a{n % 3}": n / 2, "b": -1.0} for n in range(7)]
    rows[4] = dict(reversed(rows[4].items()))
    history = History(rows)
    for name in history.names:
        assert repr(history[name]) == repr([row.get(name, math.nan) for row in rows])


def train_on_frame(column="age", label="cat", **settings):
    frame = pandas.DataFrame({column: [1.0, 2, 3, 4], "kind": [label, "dog"] * 2})
    data = ArrayDataset.from_frame(frame, inputs=[column], labels="kind")
    trainer = make(Supervised(nn.Linear(1, 2), nn.CrossEntropyLoss()), **settings)
    return train(trainer, data=data, val_data=data)


def test_hand_edited_classes_give_an_error_that_names_the_file(capsys, monkeypatch):
    monkeypatch.setattr("trainlib.training.resume.live_session._LARGEST_FEATURES", 0)
    estimator, file = train_on_frame().estimator, Path("chkpt/s/session.json")
    record = json.loads(file.read_text())
    for classes in (3, None, "ab", ["ab"], {"labels": ["a"]}, [["labels", 2]], [[[], ["a"]]]):
        file.write_text(json.dumps({**record, "classes": classes}))
        with pytest.raises(SessionError, match=r"session\.json: 'classes' must be"):
            _ = Session.open("chkpt/s").classes
        with pytest.raises(SessionError, match=r"session\.json: 'classes' must be"):
            make(estimator).load_model("best", session="s")
        assert main(["verify"]) == 1 and "session.json" in capsys.readouterr().out


def test_control_characters_in_names_stay_text(caplog, capsys):
    odd, texts = "a\x1b[2J\nFORGED", []
    caplog.set_level(logging.INFO, "trainlib")
    add = hooks(on_evaluate=lambda _, row: row.update({odd: 1.0}))
    options = {"monitor": Monitor(odd, mode="max"), "aux_loaders": [DATA]}
    trainer = train(make(callbacks=[add], verbose=True, chkpt_dir=odd), **options)
    Path(odd, "s").rename(directory := Path(odd, odd))
    session, tabular = Session.open(directory), train_on_frame(odd, odd, verbose=True)
    other = pandas.DataFrame({"b": [1.0], "kind": ["dog"]})
    texts += map(repr, [trainer, trainer.history, session, session.history])
    texts += map(repr, [ArrayDataset({odd: [odd]}), ArrayDataset({odd: [odd]}).with_collate(list)])
    for command in ("ls", "show", "compare", "verify"):
        assert main([command, str(directory)]) == 0
    (directory / "000001-epoch-1/weights.pt").unlink()
    (directory / "session.json").write_text("[")
    for fail in (
        lambda: trainer.history["absent"],
        lambda: session.classes,
        lambda: Session.open(odd),
        lambda: make().load_model("latest", session=str(directory)),
        lambda: tabular.predict(ArrayDataset.from_frame(other, inputs=["b"])),
        lambda: ArrayDataset.from_frame(other, inputs=[odd]),
        lambda: ArrayDataset.from_frame(other, labels="kind", classes={"labels": [odd]}),
    ):
        with pytest.raises((TrainlibError, ValueError, KeyError), match="FORGED") as raised:
            fail()
        texts.append(str(raised.value))
    Path(odd, "t").mkdir()
    Path(odd, "t/history.jsonl").mkdir()
    train(make(chkpt_dir=odd), session_name="t")
    assert "FORGED" in caplog.text
    for text in (*texts, *caplog.messages, *capsys.readouterr()):
        assert "\x1b" not in text and "\nFORGED" not in text
