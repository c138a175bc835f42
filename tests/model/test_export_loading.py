"""`trainlib.load`: one file scores a raw table or tensors, as the trainer would."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainlib
from trainlib import ArrayDataset, Estimator, Supervised, TrainlibError, WindowDataset

from kit.trainers import quiet

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
LOADABLE = [".pt2", ".onnx"]
COLUMNS = ["age", "kg", "city"]


def people(count=60, seed=0):
    random = np.random.default_rng(seed)
    age, kg = random.normal(size=(2, count))
    frame = pd.DataFrame({"age": age, "kg": kg, "city": random.choice(["Oslo", "Rome"], count)})
    plan = np.array(["free", "pro", "team"])[np.digitize(age, [-0.4, 0.4])]
    return frame.assign(plan=plan, left=kg > 0, old=1.0 * (age > 0), young=1.0 * (age <= 0))


def dataset(frame, **fields):
    return ArrayDataset.from_frame(
        frame, **fields or {"inputs": COLUMNS}, categorical=["city"], missing="keep"
    )


class Filled(nn.Linear):
    def forward(self, inputs):
        return super().forward(torch.where(inputs.isnan(), -3, inputs))


def shipped(model, loss, labels="plan", batch_map=None, path="m.pt2", **options):
    data = dataset(people(), inputs=COLUMNS, labels=labels)
    trainer = quiet(Supervised(model, loss))
    trainer.train(data, batch_map, max_epochs=2, lr=0.1)
    trainer.export(path, data.batch([0]), batch_map, **options)
    return trainer, trainlib.load(path)


def next_week():
    frame = people(9, seed=1)[["city", "plan", "kg", "age"]].set_axis(list("ihgfedcba"))
    frame["city"] = ["Rome", "Bern", None, "Rome", "Oslo", "Rome", "Rome", "Rome", "Oslo"]
    frame.loc["c", "kg"] = np.nan
    return frame


@pytest.mark.parametrize("suffix", LOADABLE)
def test_a_raw_frame_gets_the_labels_and_probabilities_of_predict(suffix):
    trainer, predictor = shipped(Filled(3, 3), F.cross_entropy, path=f"m{suffix}")
    frame = next_week()
    by_hand = frame[COLUMNS].assign(city=[1, np.nan, np.nan, 1, 0, 1, 1, 1, 0])
    logits = trainer.estimator.cpu()(torch.tensor(by_hand.to_numpy(np.float32))).detach()
    torch.testing.assert_close(trainer.predict(dataset(frame)), logits)
    frame.loc[["f", "e"], "city"] = [" rome", "OSLO"]
    names = ["probability_free", "probability_pro", "probability_team"]
    labels = [["free", "pro", "team"][at] for at in logits.argmax(1)]
    assert predictor.columns == COLUMNS and len(set(labels)) > 1
    for given in (frame, pl.from_pandas(frame)):
        for batch_size in (1, 4, 100):
            scores = predictor.predict(given, batch_size)
            assert type(scores) is type(given) and list(scores.columns) == ["plan", *names]
            assert scores["plan"].to_list() == labels
            np.testing.assert_allclose(scores[names].to_numpy(), logits.softmax(1), atol=1e-6)
        assert predictor.predict(given[:0]).shape == (0, 4)
    assert predictor.predict(frame).index.equals(frame.index)
    assert predictor.predict(pl.from_pandas(frame))["plan"].dtype == pl.String
    assert predictor.predict(pl.from_pandas(frame)[:0])["plan"].dtype == pl.String

    frame.to_csv("next.csv")
    script = f"import pandas, trainlib; p = trainlib.load('m{suffix}')\n"
    script += "print(p.predict(pandas.read_csv('next.csv'))['plan'].tolist())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{labels}\n", "")


def binary(p, name="left", classes=(False, True)):
    columns = {f"probability_{classes[0]}": 1 - p, f"probability_{classes[1]}": p}
    return {name: np.where(p > 0.5, classes[1], classes[0]), **columns}


def multilabel(p):
    labels = {"old": 1 * (p[:, 0] > 0.5), "young": 1 * (p[:, 1] > 0.5)}
    return labels | {"probability_old": p[:, 0], "probability_young": p[:, 1]}


def own_loss(output, labels):
    return F.cross_entropy(output, labels)


def in_grams(batch):
    return {"inputs": batch["inputs"], "labels": batch["labels"] * 1000}


BCE = F.binary_cross_entropy_with_logits
HEADS = {
    "one logit": ([1], BCE, "left", {}, lambda x: binary(x.sigmoid()[:, 0])),
    "numbers as classes": ([1], BCE, "old", {}, lambda x: binary(x.sigmoid()[:, 0], "old", (0, 1))),
    "one probability": ([1, nn.Sigmoid()], nn.BCELoss(), "left", {}, lambda x: binary(x[:, 0])),
    "log probabilities": (
        [2, nn.LogSoftmax(1)],
        F.nll_loss,
        "left",
        {},
        lambda x: binary(x.exp()[:, 1]),
    ),
    "own loss": ([2], own_loss, "left", {"output": "logits"}, lambda x: binary(x.softmax(1)[:, 1])),
    "several labels": ([2], BCE, ["old", "young"], {}, lambda x: multilabel(x.sigmoid())),
    "one-hot labels": (
        [2],
        F.cross_entropy,
        ["old", "young"],
        {},
        lambda x: binary(x.softmax(1)[:, 1], "prediction", ("old", "young")),
    ),
    "a value": ([1, nn.Flatten(0)], nn.HuberLoss(), "old", {}, lambda x: {"old": x}),
    "values": ([2], F.mse_loss, ["young", "old"], {}, lambda x: {"young": x[:, 0], "old": x[:, 1]}),
    "a target in other units": (
        [1],
        F.l1_loss,
        "old",
        {"batch_map": in_grams},
        lambda x: {"prediction": x[:, 0]},
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_columns_follow_the_loss(head):
    (width, *layers), loss, labels, options, expected = HEADS[head]
    model = nn.Sequential(Filled(3, width), *layers)
    trainer, predictor = shipped(model, loss, labels, **options)
    columns = expected(trainer.predict(dataset(people(20, seed=2))).double())
    wanted = pd.DataFrame({name: np.asarray(column.tolist()) for name, column in columns.items()})
    pd.testing.assert_frame_equal(predictor.predict(people(20, seed=2)), wanted, atol=1e-6)


class Towers(Estimator):
    def __init__(self):
        super().__init__()
        self.linear, self.towns = nn.Linear(2, 3), nn.Embedding(2, 3)

    def forward(self, town, numbers):
        return self.linear(numbers[:, 0]) + self.towns(town)

    def loss(self, town, numbers, y):
        return F.cross_entropy(self(town, numbers), y)


@pytest.mark.parametrize("suffix", LOADABLE)
def test_a_batch_map_may_rename_reshape_and_cast(suffix):
    def to_batch(batch):
        return {"numbers": batch["x"][:, None], "town": batch["c"].int(), "y": batch["target"]}

    data = ArrayDataset.from_frame(people(), x=["age", "kg"], c="city", target="plan")
    trainer = quiet(Towers())
    trainer.train(data, to_batch, max_epochs=1)
    trainer.export(f"m{suffix}", data.batch([0]), to_batch, output="logits")
    is_roman = (people()["city"] == "Rome").to_numpy()
    scores = trainlib.load(f"m{suffix}").predict(people()[is_roman])
    expected = trainer.predict(data, to_batch).softmax(1).numpy()[is_roman]
    np.testing.assert_allclose(scores.drop(columns="plan"), expected, atol=1e-6)


@pytest.mark.parametrize(
    "change", [lambda x: x / 10, lambda x: x.clamp(max=100), lambda x: x.nan_to_num()]
)
def test_a_file_whose_inputs_were_changed_on_the_way_scores_no_frame(change):
    batch_map = lambda batch: {**batch, "inputs": change(batch["inputs"])}  # noqa: E731
    trainer, predictor = shipped(nn.Linear(3, 3), F.cross_entropy, batch_map=batch_map)
    with pytest.raises(TrainlibError, match=r"no columns for 'inputs'.*batch map has changed"):
        predictor.predict(people())
    x = torch.randn(4, 3)
    torch.testing.assert_close(predictor.predict(x), trainer.estimator.cpu()(x))


@pytest.mark.parametrize(
    ("model", "loss", "options", "message"),
    [
        (Filled(3, 3), own_loss, {}, 'export it again with output="logits"'),
        (Filled(3, 3), own_loss, {"output": "probabilities"}, "is no probability"),
        (Filled(3, 4), F.cross_entropy, {}, "4 outputs for the classes 'free', 'pro', 'team'"),
        (nn.Linear(3, 3), F.cross_entropy, {}, "NaN for 3 rows, the first at position 1"),
        (
            nn.Sequential(Filled(3, 6), nn.Unflatten(1, (3, 2))),
            lambda output, labels: own_loss(output[..., 0], labels),
            {"output": "logits"},
            r"shapes \[\[None, 3, 2\]\]",
        ),
    ],
)
def test_a_file_that_cannot_score_a_frame_says_why(model, loss, options, message):
    _, predictor = shipped(model, loss, **options)
    with pytest.raises(TrainlibError, match=message):
        predictor.predict(next_week())


def test_windows_are_no_rows():
    frame = people().assign(day=range(60))
    windows = WindowDataset.from_frame(
        frame, time="day", inputs=["age", "kg"], targets="kg", lookback=3
    )
    trainer = quiet(Supervised(nn.Sequential(nn.Flatten(), nn.Linear(6, 1)), F.mse_loss))
    trainer.train(windows, max_epochs=1)
    trainer.export("m.pt2", windows.batch([0]))
    with pytest.raises(TrainlibError, match=r"\[None, 3, 2\], not .* pass windows"):
        trainlib.load("m.pt2").predict(frame)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cities, self.linear = nn.Embedding(2, 2), nn.Linear(7, 2)

    def forward(self, inputs):
        flat = torch.cat([inputs["past"], inputs["known"].flatten(1)], 1)
        return self.linear(flat) + self.cities(inputs["static"])


@pytest.mark.parametrize("suffix", LOADABLE)
def test_windows_are_scored_in_batches_with_the_codes_and_columns_of_training(suffix):
    def windows(frame, known, inputs="kg"):
        columns = {"time": "day", "series": "city", "static": "city", "targets": "kg"}
        return WindowDataset.from_frame(
            frame, **columns, inputs=inputs, known=known, lookback=3, horizon=2
        )

    frame = people().assign(day=np.arange(60) // 2, city=["Oslo", "Rome"] * 30)
    data, trainer = windows(frame, ["age", "old"]), quiet(Supervised(Forecaster(), F.mse_loss))
    trainer.train(data, max_epochs=1)
    trainer.export(f"m{suffix}", data.batch([0]))
    predictor, rome = trainlib.load(f"m{suffix}"), frame.query("city == 'Rome'")
    expected = trainer.estimator.model(data.batch(range(26, 52))[0]).detach()
    torch.testing.assert_close(predictor.predict(windows(rome, ["old", "age"]), 5), expected)
    future = windows(rome[-5:-2], ["old", "age"]).future(rome[-2:])
    forecast = future.to_frame(predictor.predict(future))
    assert forecast["prediction"].tolist() == pytest.approx(expected[-1].tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="lacks the training data's 'kg'"):
        predictor.predict(windows(rome, ["age", "old"], inputs="young"))


def test_a_dataset_may_have_other_labels_but_needs_no_batch_map():
    def table(frame, *inputs):
        return ArrayDataset.from_frame(frame, inputs=[*inputs], labels="plan")

    data, model = table(people(), "age", "kg"), nn.Linear(2, 3)
    trainer = quiet(Supervised(model, F.cross_entropy))
    trainer.train(data, max_epochs=1)
    trainer.export("m.pt2", data.batch([0]))
    found = trainlib.load("m.pt2").predict(table(people().assign(plan="new"), "kg", "age"))
    torch.testing.assert_close(found, model(data.batch(range(60))["inputs"]).detach())
    with pytest.raises(ValueError, match="no field for 'inputs'"):
        trainlib.load("m.pt2").predict(ArrayDataset({"x": torch.ones(4, 2)}))
    trainer.export("m.pt2", data.batch([0]), lambda batch: {"inputs": batch["inputs"] / 2})
    with pytest.raises(TrainlibError, match="does not hold the batch map that gave 'inputs'"):
        trainlib.load("m.pt2").predict(data)


def test_a_fault_in_a_frame_is_named_with_its_place_and_memory_stays_flat():
    _, predictor = shipped(Filled(3, 1), F.mse_loss, "old")
    with pytest.raises(ValueError, match="lacks the training data's 'kg'"):
        predictor.predict(people().drop(columns="kg"))
    faulty = people()
    faulty.loc[43, "kg"] = np.inf
    with pytest.raises(ValueError, match=r"from position 40 on, column 'kg'.* position 3"):
        predictor.predict(faulty, batch_size=20)
    with pytest.raises(TypeError, match="not LazyFrame"):
        predictor.predict(pl.from_pandas(people()).lazy())

    frame = people(200_000)
    tracemalloc.start()
    predictor.predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(frame) + 1.5e6  # The result and a batch. The inputs would be 4.8 MB.


class Nested(Towers):
    def forward(self, parts, scale):
        output = self.linear(parts["a"] - parts["b"]) * scale
        return {"both": (output, -output), 7: [output.sum(1)]}


@pytest.mark.parametrize("suffix", LOADABLE)
def test_tensors_give_the_output_of_forward(suffix):
    model, (a, b), scale = Nested(), torch.randn(2, 5, 2), torch.rand(5, 1)
    quiet(model).export(f"m{suffix}", {"scale": scale, "parts": {"a": a, "b": b}})
    predictor, expected = trainlib.load(f"m{suffix}"), model.cpu()({"a": b, "b": a}, scale)
    for given in (
        ({"b": a, "a": b}, scale),
        {"labels": a, "scale": scale.double().numpy(), "parts": {"b": a, "a": b}},
    ):
        found = predictor.predict(given)
        torch.testing.assert_close(found, expected)
        assert (type(found["both"]), type(found[7])) == (tuple, list)
    with pytest.raises(ValueError, match="no tensor for 'scale'"):
        predictor.predict({"parts": {"a": a, "b": b}})
    with pytest.raises(ValueError, match=r"'scale' as torch.float32\[None, 1\], not .*\[5, 2\]"):
        predictor.predict(({"a": a, "b": b}, a))
    with pytest.raises(TrainlibError, match=r"not trained on ArrayDataset.from_frame"):
        predictor.predict(people())


def test_what_is_no_export_is_named():
    with pytest.raises(ValueError, match="load_model"):
        trainlib.load("weights.pt")
    for suffix in LOADABLE:
        with pytest.raises(FileNotFoundError, match=f"m{suffix}"):
            trainlib.load(f"m{suffix}")
        Path(f"m{suffix}").write_text("half a download")
        with pytest.raises(TrainlibError, match=f"cannot load m{suffix}"):
            trainlib.load(f"m{suffix}")
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), "m.pt2")
    with pytest.raises(TrainlibError, match="another tool"):
        trainlib.load("m.pt2")


def test_safetensors_bring_their_categories():
    trainer, _ = shipped(Filled(3, 3), F.cross_entropy)
    trainer.export("m.safetensors", dataset(people()).batch([0]))
    other = quiet(Supervised(Filled(3, 3), F.cross_entropy))
    other.load_model("m.safetensors")
    assert torch.equal(other.predict(dataset(next_week())), trainer.predict(dataset(next_week())))


class Sequences(Towers):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv1d(2, 2, 3)
        self.encoder = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        self.places = nn.Embedding(40, 2)
        self.lstm, self.gru = nn.LSTM(2, 2, batch_first=True), nn.GRU(2, 2, batch_first=True)

    def forward(self, x, mask, other):
        return self.function(self, x, mask, other)


def sequences(items, length, other):
    mask = torch.arange(length).expand(items, -1) % 3 == 2
    return {"x": torch.randn(items, length, 2), "mask": mask, "other": torch.randn(items, other)}


FREE = {"x": [1], "mask": [-1], "other": [0, 1]}
SEQUENCE_MODELS = {
    "attention": lambda m, x, mask, other: m.encoder(
        x + m.places(torch.arange(x.shape[1])), src_key_padding_mask=mask
    ),
    "recurrent": lambda m, x, mask, other: m.gru(m.lstm(x * mask[..., None])[0])[0][:, -1],
    "convolution": lambda m, x, mask, other: m.conv((x * mask[..., None]).mT) + other.mean(),
}


@pytest.mark.parametrize("suffix", [*LOADABLE, ".pt"])
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_dynamic_axes_take_any_length(name, suffix):
    model = Sequences(SEQUENCE_MODELS[name]).eval()
    quiet(model).export(path := f"m{suffix}", sequences(1, 6, 6), dynamic_axes=FREE)
    run = (
        (lambda batch: torch.jit.load(path)(**batch))
        if suffix == ".pt"
        else trainlib.load(path).predict
    )
    for batch in (sequences(2, 37, 1), sequences(5, 4, 9)):
        torch.testing.assert_close(run(batch), model.cpu()(**batch), atol=1e-4, rtol=1e-4)
    if suffix == ".onnx":
        onnx.checker.check_model(path)
        x, _, other = (each.shape for each in onnxruntime.InferenceSession(path).get_inputs())
        assert (x[::2], other) == (["batch", 2], ["batch", "other_axis_1"]) and x[1] != "batch"


@pytest.mark.parametrize("suffix", [*LOADABLE, ".pt"])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, mask, other: x.sum(1) / len(x[0]),
        lambda m, x, mask, other: sum(part.amax(1) for part in x.split(20, 1)),
        lambda m, x, mask, other: x if x.shape[1] < 300 else -x,
    ],
)
def test_a_file_that_is_wrong_at_another_length_is_not_written(function, suffix):
    with pytest.raises(TrainlibError, match=r"any length on dynamic_axes|on axis 1 of 'x'"):
        quiet(Sequences(function)).export(f"m{suffix}", sequences(2, 6, 6), dynamic_axes={"x": [1]})
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output": "logit"}, ValueError, "'logits'.*not 'logit'"),
        ({"dynamic_axes": {"x": 1}}, TypeError, "must be like"),
        ({"dynamic_axes": {"masks": [1]}}, ValueError, "did you mean 'mask'"),
        ({"dynamic_axes": {"x": [3]}}, ValueError, r"shape is \[2, 6, 2\]"),
        ({"dynamic_axes": {"x": [1]}}, ValueError, "name every axis that must change with it"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        quiet(Sequences(SEQUENCE_MODELS["attention"])).export(
            "m.pt2", sequences(2, 6, 6), **options
        )
