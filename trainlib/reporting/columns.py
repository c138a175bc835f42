"""Which of a history's columns people are shown."""

from collections.abc import Iterable, Mapping, Sequence

from trainlib.errors import nearest
from trainlib.reporting.matrices import separate

# Groups that are not a part of the data, so that their names do not pair with other groups'.
_GAUGES = ("time/", "memory/", "weight_norm/", "grad_norm/")
_ON_REQUEST = (*_GAUGES, "train/lr", "train/grad_norm")
_COUNTERS = ("epoch", "step")


def scalars(row: Mapping[str, float]) -> dict[str, float]:
    """A history row without its counters."""
    return {name: value for name, value in row.items() if name not in _COUNTERS}


def split(column: str) -> tuple[str, str]:
    """The part of the data that was measured, if any, and the metric."""
    group, slash, metric = column.partition("/")
    return (group, metric) if slash and not column.startswith(_GAUGES) else ("", column)


def select(columns: Iterable[str], metrics: Sequence[str] | None = None) -> list[str]:
    """The columns that "loss", "val/loss" or "val/" name; by default losses, then metrics.

    A matrix's name stands for all of its cells.
    """
    names = [name for name in dict.fromkeys(columns) if name not in _COUNTERS]
    if metrics is None:
        chosen = [name for name in names if not name.startswith(_ON_REQUEST)]
        return sorted(chosen, key=lambda name: (not split(name)[1].startswith("loss"), name))
    alone, matrices = separate(names)
    columns_of = {name: [name] for name in names}
    for name, matrix in matrices.items():
        columns_of[name] = columns_of.get(name, []) + matrix.cells
    chosen = []
    for metric in metrics:
        found = [n for n in columns_of if metric in (n, split(n)[1], n.partition("/")[0] + "/")]
        if not found:
            whole = [*alone, *matrices]
            known = dict.fromkeys([*(split(name)[1] for name in whole), *whole])
            raise ValueError(f"the history has no {metric!r}; {nearest(metric, known)}")
        chosen += [column for name in found for column in columns_of[name]]
    return list(dict.fromkeys(chosen))
