"""The record of which items some weights have trained on, and the checks of validation data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainlib.data.dataset import DatasetView
from trainlib.data.loading.item_keys import (
    ItemKeys,
    Keys,
    Part,
    UnreadSources,
    dated_keys,
    mixed,
    parts_of,
)
from trainlib.data.source import Positions

Mask: TypeAlias = NDArray[np.bool_]

_WAY_OUT = "If that is meant, pass allow_overlap=True"
# A few equal rows in another dataset are duplicates. With more than this, they are the same items.
_MOST_EQUAL_BY_CHANCE = 0.5
# Other series may have the same names or none, and agree in many targets, as in zeros.
_MOST_TARGETS_EQUAL_BY_CHANCE = 0.9


def _no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class TrainedOn:
    """The items that earlier calls of `train` have trained these weights on, or validated them on.

    Attributes:
        trained: Sorted keys. For windows it has those of all their rows too.
        held_out: Sorted keys of the items that have been validated on and not trained on since.
        sources: The names of the root sources of the trained items.
    """

    trained: Keys = field(default_factory=_no_keys)
    held_out: Keys = field(default_factory=_no_keys)
    sources: frozenset[int] = frozenset()
    unread: UnreadSources = field(default_factory=UnreadSources)

    def __bool__(self) -> bool:
        return len(self.trained) > 0

    def with_call(
        self, train: DatasetView | None, val: DatasetView | None, keys: ItemKeys
    ) -> TrainedOn:
        """Return the record after a call that trains on `train` and holds out `val`."""
        parts = [] if train is None else list(parts_of(train))
        own = _sorted([each for part in parts for each in _keys_and_rows(part, keys)])
        held = [self.held_out[~_among(self.held_out, own)]]
        held += [] if val is None else [_item_keys(part, keys) for part in parts_of(val)]
        sources = self.sources | {keys.name_of(part.source) for part in parts}
        trained = _sorted([self.trained, own]) if self else own
        return replace(self, trained=trained, held_out=_sorted(held), sources=sources)

    def joined(self, states: list[dict[str, Any]]) -> TrainedOn:
        """Return it with the trained items of other ranks, given their `state_dict`."""
        trained = _sorted([self.trained, *(each["trained"] for each in states)])
        sources = self.sources.union(*(each["sources"] for each in states))
        return replace(self, trained=trained, sources=sources)

    def roles(self, view: DatasetView, keys: ItemKeys) -> tuple[Mask, Mask, Mask]:
        """Return which items are trained on, which are held out, and which may not be validated.

        The last are the trained items, and the windows whose targets a trained window holds.
        """
        trained, held, spoilt = (np.zeros(len(view), bool) for _ in range(3))
        for part in parts_of(view):
            own = _item_keys(part, keys)
            held[part.entries] = _among(own, self.held_out)
            trained[part.entries] = spoilt[part.entries] = _among(own, self.trained)
            if (rows := _rows_in_source(part)) is not None:
                is_trained = _among(keys.lasting(part.source), self.trained)
                spoilt[part.entries] = _any_between(is_trained, rows[1], rows[2])
        return trained & ~held, held, spoilt & ~held

    def count_in(self, val: DatasetView, keys: ItemKeys) -> int:
        """Return how many of these items the weights have trained on."""
        spoilt = self.roles(val, keys)[2]
        if spoilt.mean() <= _MOST_EQUAL_BY_CHANCE:
            for part in parts_of(val):
                if keys.name_of(part.source) not in self.sources:
                    spoilt[part.entries] = False
        return int(spoilt.sum())

    def leak_in(self, val: DatasetView, keys: ItemKeys) -> str | None:
        """Return the message of the error, if these weights may not be validated on `val`."""
        if not self or not (count := self.count_in(val, keys)):
            return None
        return (
            f"these weights have trained on {count:,} of the {len(val):,} validation items, so the "
            "validation score would be too good. For each fold, build a fresh estimator, since "
            "reset() and a new session_name keep the weights. In a script that resumes, give the "
            f"split a fixed seed. Leave it to train to fit a TableEncoder. {_WAY_OUT}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self.trained, "held_out": self.held_out, "sources": sorted(self.sources)}

    def loaded(self, state: Mapping[str, Any]) -> TrainedOn:
        sources = frozenset(state["sources"])
        return TrainedOn(state["trained"], state["held_out"], sources, self.unread)


def count_shared(train: DatasetView, val: DatasetView, keys: ItemKeys) -> int:
    """Return how many items of `val` are in `train`, or for windows have a target in its rows."""
    known = _all_places(train, keys)
    sources = [{part.source._identity() for part in parts_of(view)} for view in (train, val)]
    dated = _no_keys() if sources[0] == sources[1] else _dated_places(train)
    count = 0
    for part in parts_of(val):
        if (rows := part.source._rows_of(part.positions)) is None:
            count += int(_among(_places(part, keys), known).sum())
            continue
        low, high = int(rows.first.min()), int(rows.stop.max())
        is_known = _among(mixed(np.arange(low, high), hash(rows.series)), known)
        if dated.size and (own := dated_keys(part.source)) is not None:
            has_time, has_target = (_among(each, dated) for each in own[low:high].T)
            if has_target.sum() > _MOST_TARGETS_EQUAL_BY_CHANCE * has_time.sum():
                is_known |= has_time
        targets = np.where(rows.first_target < rows.stop, rows.first_target, rows.first)
        count += int(_any_between(is_known, targets - low, rows.stop - low).sum())
    return count


def is_same_items(train: DatasetView, val: DatasetView, keys: ItemKeys) -> bool:
    if (dated := _dated_places(train)).size and np.array_equal(dated, _dated_places(val)):
        return True
    return np.array_equal(_all_places(train, keys), _all_places(val, keys))


def leak_between(train: DatasetView, val: DatasetView, keys: ItemKeys) -> str | None:
    """Return the message of the error, if `val` overlaps `train`."""
    if not (count := count_shared(train, val, keys)):
        return None
    what = "items, or copies of them, are in the training data"
    if any(part.source._window_overlap() is not None for part in parts_of(val)):
        what = "windows have targets among the rows of training windows"
    return (
        f"{count:,} of the {len(val):,} validation {what}, so the validation score would be too "
        "good. Divide the data with its own split or kfold, which keep copies together and windows "
        f"apart. {_WAY_OUT}"
    )


def _places(part: Part, keys: ItemKeys) -> Keys:
    """Return keys that are equal, within this process, only for the same item or the same row."""
    if (rows := part.source._rows_of(part.positions)) is None:
        return mixed(part.positions, keys.name_of(part.source))
    return mixed(_covered(rows.first, rows.stop), hash(rows.series))


def _all_places(view: DatasetView, keys: ItemKeys) -> Keys:
    return _sorted([_places(part, keys) for part in parts_of(view)])


def _dated_places(view: DatasetView) -> Keys:
    """Return the keys by which the rows of these windows are known again in another frame."""
    found = []
    for part in parts_of(view):
        if (own := dated_keys(part.source)) is not None and (rows := _rows_in_source(part)):
            found.append(own[_covered(rows[0], rows[2])].ravel())
    return _sorted(found)


def _rows_in_source(part: Part) -> tuple[Positions, Positions, Positions] | None:
    """Return for each window its first row, its first target and its end, within its own series."""
    if (rows := part.source._rows_of(part.positions)) is None:
        return None
    windows: Any = part.source
    offset = windows._series.place_in_memory()[1]
    targets = np.where(rows.first_target < rows.stop, rows.first_target, rows.first)
    return rows.first - offset, targets - offset, rows.stop - offset


def _item_keys(part: Part, keys: ItemKeys) -> Keys:
    of_source = keys.lasting(part.source)
    if (rows := _rows_in_source(part)) is None:
        return of_source[part.positions]
    return mixed(of_source[rows[0]] + (rows[2] - rows[0]).astype(np.uint64))


def _keys_and_rows(part: Part, keys: ItemKeys) -> Iterator[Keys]:
    yield _item_keys(part, keys)
    if (rows := _rows_in_source(part)) is not None:
        yield keys.lasting(part.source)[_covered(rows[0], rows[2])]


def _covered(starts: Positions, stops: Positions) -> Positions:
    """Return the rows that lie in any of these ranges."""
    low, size = int(starts.min()), int(stops.max() - starts.min()) + 1
    edges = np.bincount(starts - low, minlength=size) - np.bincount(stops - low, minlength=size)
    return np.flatnonzero(np.cumsum(edges)) + low


def _any_between(marks: Mask, starts: Positions, stops: Positions) -> Mask:
    before = np.concatenate([[0], np.cumsum(marks)])
    found: Mask = before[stops] > before[starts]
    return found


def _sorted(arrays: list[Keys]) -> Keys:
    keys = np.sort(np.concatenate([_no_keys(), *arrays]))
    return keys[np.concatenate([[True], keys[1:] != keys[:-1]])] if keys.size else keys


def _among(keys: Keys, known: Keys) -> Mask:
    """`known` is sorted."""
    if not known.size:
        return np.zeros(len(keys), bool)
    found: Mask = known[np.searchsorted(known, keys).clip(max=len(known) - 1)] == keys
    return found
