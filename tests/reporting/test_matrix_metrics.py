import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torchmetrics.classification import MulticlassConfusionMatrix

from trainlib import History, Monitor, Pooled, plot_history
from trainlib.cli import main

from kit.reported_runs import classifier, data, make, train


def ten_classes(**options):
    estimator = classifier(cm=MulticlassConfusionMatrix(10))
    estimator.model[-1] = nn.Linear(8, 10)
    return train(make(estimator=estimator, verbose=True), session_name="s", **options)


def test_a_plot_has_one_picture_of_the_best_epoch():
    trainer = ten_classes(val_frac=None, val_data=data(40), restore_best="always", lr=0.1)
    labels = [int(label) for _, label in data(40)]
    expected = confusion_matrix(labels, trainer.predict(data(40)).argmax(1), labels=range(10))
    axes = plot_history(trainer.history, path="a.png").axes
    title = f"val/cm, epoch {trainer.best_epoch}"
    assert [each.get_title() for each in axes] == ["loss", "accuracy", title]
    assert axes[2].images[0].get_array().tolist() == expected.tolist()
    for metric, has_image in (("cm", True), ("train_eval/cm", True), ("cm_0_1", False)):
        (panel,) = plot_history("chkpt/s", metrics=[metric]).axes
        assert bool(panel.images) == has_image


def test_tensorboard_has_images_and_keeps_the_curve_of_a_monitored_cell():
    ten_classes(monitor=Monitor("val/cm_1_1", "max"))
    reader = EventAccumulator("tblog/s").Reload()
    assert [tag for tag in reader.Tags()["scalars"] if "cm" in tag] == ["val/cm_1_1"]
    assert sorted(reader.Tags()["images"]) == ["train_eval/cm", "val/cm"]
    assert [event.step for event in reader.Images("val/cm")] == [0, 4, 8, 12]
    pixels = np.asarray(Image.open(io.BytesIO(reader.Images("val/cm")[-1].encoded_image_string)))
    assert pixels[: len(pixels) // 3].mean() < pixels[-len(pixels) // 3 :].mean()  # Labels 0 and 1.


def test_lines_stay_short(capsys):
    trainer = ten_classes()
    console = capsys.readouterr().out
    assert "  cm [10x10]" in console and "cm_0" not in console
    assert main(["compare", "s"]) == main(["show", "s"]) == 0
    shown = capsys.readouterr().out
    lines = [
        line for line in shown.splitlines() if not line.startswith(("path", "monitor", "command"))
    ]
    assert "cm_0" not in shown and max(map(len, lines)) <= 100
    row = trainer.history[trainer.best_epoch]
    second = lines[lines.index(f"val/cm [10x10] at epoch {trainer.best_epoch}") + 3]
    assert list(map(float, second.split())) == [1, *(row[f"val/cm_1_{j}"] for j in range(10))]


@pytest.mark.parametrize(
    ("shape", "fill"), [((2, 2), 0.0), ((3, 7), np.nan), ((5, 2, 2), -0.5), ((30, 30), np.nan)]
)
def test_any_shape_and_value(shape, fill, capsys, caplog):
    estimator = classifier(
        top_5=lambda output, _: Pooled(lambda _: torch.full(shape, fill), output)
    )
    trainer = train(make(estimator=estimator), session_name="s", max_epochs=1)
    assert len(plot_history(trainer.history, metrics=["top_5"], path="a.png").axes) == 1
    assert "val/top_5" in EventAccumulator("tblog/s").Reload().Tags()["images"]
    assert main(["show", "s"]) == 0 and "top_5_0" not in capsys.readouterr().out
    assert not caplog.messages


def test_names_that_fill_no_grid_stay_curves():
    names = ["ap_50_95", "f_0_0", "f_0_1", "g_0_0", "g_0_1", "g_1_1"]
    history = History([{"epoch": 0, "step": 0, **{f"val/{name}": 1.0 for name in names}}])
    assert [axes.get_title() for axes in plot_history(history).axes] == names
