"""Learning curves."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trainlib.checkpoint.finding import session_at
from trainlib.checkpoint.history import History
from trainlib.checkpoint.session import Session
from trainlib.errors import check_choice, optional_import
from trainlib.reporting.columns import select, split
from trainlib.reporting.matrices import Matrix, cell_text, separate
from trainlib.reporting.study_record import MeanHistory, StudyRecord, is_study, read_study
from trainlib.storage.paths import absolute, local_path, to_path
from trainlib.utils.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from trainlib.study.study import Study

_STYLES = {"val": "-", "train": "--", "train_eval": ":"}
_OTHER_STYLES = ("-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)), (0, (1, 3)))
_BEST = {"marker": "o", "markersize": 9, "markerfacecolor": "none", "linestyle": "none"}
_INCHES_A_LETTER = 0.085
_FORK = {"marker": "D", "markersize": 6, "linestyle": "none"}
_WINNER = {"linewidth": 2.6, "zorder": 3}
_BACKGROUND = {"color": "0.8", "linewidth": 0.7, "zorder": 1}


def plot_history(
    *histories: History | Study[Any, Any] | str | os.PathLike[str],
    metrics: Sequence[str] | None = None,
    x: str = "epoch",
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """Draw one panel per metric, with training against validation and the best epoch ringed.

    A matrix, such as a confusion matrix, is one heatmap of the best epoch.

    Args:
        *histories: Histories, or sessions' directories. Several are overlaid, a colour each. A
            study, or its directory, gives each point's mean with a band of one standard deviation,
            and the best point in bold. Of more than eight, all but the best five are grey.
        metrics: Names such as "loss" (every group), "val/loss" (one) or "grad_norm/" (a whole
            group). By default, the losses and metrics.
        x: "epoch" or "step".
        path: Where to save the picture, if anywhere. Its suffix sets the format.

    Returns:
        A matplotlib figure, which a notebook shows. pyplot's state is not touched.
    """
    check_choice("x", x, ("epoch", "step"))
    runs = [run for each in histories for run in _runs(each, is_alone=len(histories) == 1)]
    background = [run for run in runs if isinstance(run, MeanHistory) and run.is_background]
    runs = [run for run in runs if not (isinstance(run, MeanHistory) and run.is_background)]
    panels, heatmaps = _panels(runs, [metrics] if isinstance(metrics, str) else metrics)
    count = len(panels) + len(heatmaps)
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    figure = new_figure("plot_history", (max(6.0, 4.6 * columns), 3.3 * rows + 0.7))
    looks = _Looks(runs, [name for names in panels.values() for name in names])
    unpacked = [list(run) for run in runs]
    for index, (title, names) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=x)
        axes.set_title(printable(title), parse_math=False)
        _draw(axes, zip(runs, unpacked, strict=True), names, x, looks)
        _draw_background(axes, background, names, x)
    for index, heatmap in enumerate(heatmaps, len(panels)):
        _draw_heatmap(figure.add_subplot(rows, columns, index + 1), heatmap)
    if panels:
        looks.add_legend(figure, 2 * columns if len(runs) > 1 else 4, len(background))
    return finished(figure, path)


def new_figure(purpose: str, inches: tuple[float, float]) -> Figure:
    figure: Figure = optional_import("matplotlib.figure", purpose).Figure(
        inches, layout="constrained"
    )
    return figure


def finished(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """Ready for a notebook to show, and saved if there is a `path`."""
    vars(figure)["_repr_png_"] = partial(_png, figure)  # Needs no `%matplotlib inline`.
    if path is not None:
        local_path(path, "a picture").parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
    return figure


def _runs(given: Any, is_alone: bool) -> Sequence[History]:
    if isinstance(given, str | os.PathLike):
        if is_study(path := absolute(to_path(given))):
            return read_study(path).curves(with_name=not is_alone)
        return [Session.at(session_at(path)).history]
    if hasattr(given, "_record"):
        record: StudyRecord = given._record()
        return record.curves(with_name=not is_alone)
    if not isinstance(given, History):
        raise TypeError(
            f"plot_history takes histories or sessions' directories, not a {type(given).__name__}; "
            "pass trainer.history, and several as separate arguments"
        )
    return [given]


class _Heatmap(NamedTuple):
    """A panel that shows one session's matrix, at the epoch of `row`."""

    title: str
    matrix: Matrix
    row: dict[str, float]


def _panels(
    runs: Sequence[History], metrics: Sequence[str] | None
) -> tuple[dict[str, list[str]], list[_Heatmap]]:
    """The columns of each panel of curves, by its title; and the panels of matrices."""
    chosen = select([name for run in runs for name in run.names], metrics)
    if not chosen:
        raise ValueError("there is nothing to plot; pass the history of a trainer that has trained")
    curves, heatmaps = set(), []
    for index, run in enumerate(runs):
        own = set(run.names)
        alone, matrices = separate(name for name in chosen if name in own)
        curves.update(alone)
        session = f"{run.name or f'history {index + 1}'}: " if len(runs) > 1 else ""
        for name, matrix in matrices.items():
            # By default, validation's matrix stands for those of the other groups.
            of_val = f"val/{split(name)[1]}"
            if name == of_val or of_val not in matrices or name in (metrics or ()):
                row = matrix.row_to_show(run)
                heatmaps.append(_Heatmap(f"{session}{name}, epoch {row['epoch']}", matrix, row))
    panels: dict[str, list[str]] = {}
    for name in chosen:
        if name in curves:
            panels.setdefault(split(name)[1], []).append(name)
    return panels, heatmaps


class _Looks:
    """A line style for each group; a colour for each session, or for each group of a lone one."""

    def __init__(self, runs: Sequence[History], columns: Sequence[str]) -> None:
        self._runs = runs
        groups = dict.fromkeys(split(column)[0] for column in columns)
        self._groups = [group for group in _STYLES if group in groups]
        self._groups += [group for group in groups if group and group not in _STYLES]

    def of(self, run: int, group: str) -> dict[str, Any]:
        place = self._groups.index(group) if group else 0
        style = _STYLES.get(group or "val", _OTHER_STYLES[place % len(_OTHER_STYLES)])
        look = {"color": f"C{run if len(self._runs) > 1 else place}", "linestyle": style}
        return look | _WINNER if _is_winner(self._runs[run]) and style == "-" else look

    def add_legend(self, figure: Figure, columns: int, in_background: int) -> None:
        from matplotlib.lines import Line2D

        keys = [(group, self.of(0, group)) for group in self._groups]
        if len(self._runs) > 1:
            keys = [
                (group, {"linestyle": look["linestyle"], "color": "0.3"}) for group, look in keys
            ]
            for index, run in enumerate(self._runs):
                keys.append((run.name or f"history {index + 1}", self.of(index, "")))
        if in_background:
            keys.append((f"{in_background} other points", _BACKGROUND))
        if any(run.best_epoch is not None for run in self._runs):
            keys.append(("best epoch", {**_BEST, "color": "0.3"}))
        if any(run.parent for run in self._runs):
            keys.append(("start of a fork", {**_FORK, "color": "0.3"}))
        lines = [Line2D([], [], **look) for _, look in keys]
        inches = 0.6 + _INCHES_A_LETTER * max((len(label) for label, _ in keys), default=0)
        width, height = figure.get_size_inches()
        columns = max(1, min(columns, int(width / inches)))
        more_lines = max(0, math.ceil(len(keys) / columns) - 2)
        figure.set_size_inches(max(width, inches), height + 0.2 * more_lines)
        legend = figure.legend(
            lines, ["?"] * len(keys), loc="outside lower center", ncols=columns, frameon=False
        )
        # Set afterwards: a legend drops a name that starts with "_", and reads "$" as TeX.
        for text, (label, look) in zip(legend.get_texts(), keys, strict=True):
            weight = "bold" if _WINNER.items() <= look.items() else "normal"
            text.set(text=printable(label), parse_math=False, weight=weight)


def _is_winner(run: History) -> bool:
    return isinstance(run, MeanHistory) and run.is_best


def _draw(
    axes: Any,
    runs: Iterable[tuple[History, list[dict[str, float]]]],
    names: Sequence[str],
    x: str,
    looks: _Looks,
) -> None:
    drawn: list[float] = []
    runs = list(runs)
    for index, (run, rows) in enumerate(runs):
        first = _first_own_row(run, [other for other, _ in runs])
        present = [name for name in names if name in run.names]
        marked = next((name for name in present if name.startswith("val/")), None)
        for name in present:
            look = looks.of(index, split(name)[0])
            points = [(row[x], row[name]) for row in rows[first:] if name in row]
            dots = "." if len(points) <= 30 else ""
            axes.plot(*zip(*points, strict=True), label=name, marker=dots, **look)
            drawn += [value for _, value in points if math.isfinite(value)]
            if name != (marked or present[0]):
                continue
            if run.parent and (shared := [r for r in rows[: run.parent["epoch"] + 1] if name in r]):
                start = shared[-1][x], shared[-1][name]
                axes.plot(*start, label="fork", color=look["color"], **_FORK)
            if isinstance(run, MeanHistory):
                edges = zip(rows, run.lows, run.highs, strict=True)
                band = [(row[x], low[name], high[name]) for row, low, high in edges if name in row]
                axes.fill_between(*zip(*band, strict=True), color=look["color"], alpha=0.2, lw=0)
            for row in rows:
                if row["epoch"] == run.best_epoch and name in row:
                    axes.plot(row[x], row[name], label="best epoch", color=look["color"], **_BEST)
    if drawn and 0 < 100 * min(drawn) < max(drawn):
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)


def _first_own_row(run: History, drawn: Sequence[History]) -> int:
    """Beside its parent, a fork is drawn only from the last evaluation that they share."""
    names = [each.name.replace("\\", "/").rpartition("/")[2] for each in drawn if each is not run]
    if run.parent is None or run.parent["session"] not in names:
        return 0
    shared = run[: run.parent["epoch"] + 1]
    evaluated = (at for at, row in enumerate(shared) if any(k.startswith("val/") for k in row))
    return max(evaluated, default=len(shared) - 1)


def _draw_background(axes: Any, runs: Sequence[History], names: Sequence[str], x: str) -> None:
    """Draw one grey line for each. A point that has diverged must not flatten the others."""
    name = next((name for name in names if name.startswith("val/")), names[0])
    if runs:
        axes.set_ylim(axes.get_ylim())
    for run in runs:
        points = [(row[x], row[name]) for row in run if name in row]
        axes.plot(*zip(*points, strict=True), **_BACKGROUND)


def _draw_heatmap(axes: Any, heatmap: _Heatmap) -> None:
    matrix, values = heatmap.matrix, heatmap.matrix.values(heatmap.row)
    axes.set_title(printable(heatmap.title), parse_math=False)
    image = axes.imshow(values, cmap="Blues", aspect="auto", interpolation="nearest")
    image.norm.vmin = min(0, image.norm.vmin)
    axes.set_facecolor("0.63")  # It shows where a value is not finite.
    if len(matrix.headings) <= 12:
        axes.set_xticks(range(len(matrix.headings)), matrix.headings)
    if not matrix.is_small:
        axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.04, 1)))
        axes.yaxis.get_major_locator().set_params(integer=True)
        return
    axes.set_yticks(range(len(values)))
    for i, line in enumerate(values):
        for j, value in enumerate(line):
            colour = "white" if math.isfinite(value) and image.norm(value) > 0.5 else "black"
            axes.text(j, i, cell_text(value), color=colour, size=7, ha="center", va="center")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
