import sys
from pathlib import Path

import matplotlib.image
import pytest

from trainlib import History, plot_history

from kit.reported_runs import classifier, make, train


def curves(axes):
    return [(line.get_label(), line.get_xydata().tolist()) for line in axes.lines]


def test_each_metric_has_a_panel_with_the_historys_points():
    trainer = train(max_epochs=4, val_every=2)
    history, best = trainer.history, trainer.best_epoch
    figure = plot_history(history, path="pictures/curves.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy"]
    assert dict(curves(figure.axes[0])) == {
        "train/loss": [[e, history[e]["train/loss"]] for e in (1, 2, 3, 4)],
        "val/loss": [[e, history[e]["val/loss"]] for e in (0, 2, 4)],
        "best epoch": [[best, min(history[e]["val/loss"] for e in (2, 4))]],
    }
    assert matplotlib.image.imread("pictures/curves.png").std() > 0.05


def test_sessions_are_overlaid_from_memory_or_disk_and_names_stay_text():
    odd = classifier(**{r"$\oops{$": lambda output, labels: 1.0})
    first = train(make(estimator=odd), session_name="_$x^$")
    second = train(session_name="b", lr=0.1, max_epochs=2)
    figure = plot_history(first.history, "chkpt/b", x="step", path="both.png")
    lines = [line for line in figure.axes[0].lines if line.get_label() == "val/loss"]
    assert [list(line.get_ydata()) for line in lines] == [
        first.history["val/loss"],
        second.history["val/loss"],
    ]
    assert list(lines[1].get_xdata()) == [0, 4, 8]
    assert lines[0].get_color() != lines[1].get_color()
    assert {"_$x^$", "b"} <= {text.get_text() for text in figure.legends[0].get_texts()}


def test_metrics_are_chosen_by_name_column_or_group():
    history = train().history
    figure = plot_history(history, metrics=["lr", "val/loss", "time/"])
    assert [a.get_title() for a in figure.axes[:2]] == ["lr", "loss"]
    assert {a.get_title() for a in figure.axes[2:]} == {"time/epoch", "time/data"}
    assert "train/loss" not in dict(curves(figure.axes[1]))
    with pytest.raises(ValueError, match="did you mean 'accuracy'"):
        plot_history(history, metrics=["acuracy"])


def test_a_loss_that_falls_by_orders_of_magnitude_gets_a_log_scale():
    values = [1.0, float("nan"), 1e-3, float("inf"), 1e-6]
    history = History({"epoch": e, "step": e, "train/loss": v} for e, v in enumerate(values))
    assert plot_history(history, path="a.png").axes[0].get_yscale() == "log"


def test_bad_requests(monkeypatch):
    with pytest.raises(ValueError, match="nothing to plot"):
        plot_history(History(), path="a.png")
    with pytest.raises(TypeError, match="separate arguments"):
        plot_history([History()])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_history(History([{"epoch": 0, "step": 0, "val/loss": 1.0}]))
    assert not Path("a.png").exists()
