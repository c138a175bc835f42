"""Splits and folds of windows from many series, cut at one time for all."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainlib.data.source import Positions, RootSource
from trainlib.data.splitting.partition import Fractions


class TimeSplitter:
    """A window belongs to the part in which its first target falls.

    Attributes:
        first, last: For each item, the times of its first and last target, as ranks.
    """

    def __init__(
        self,
        pairs: list[Positions],
        origin_ids: Positions,
        gap: int,
        clock: NDArray[Any] | None = None,
    ) -> None:
        """`pairs` has those two rows for each root source.

        `gap` counts the times that lie between one part's targets and the next's. `clock` has
        each time, in units of the shortest step of any series.
        """
        self.first, self.last = np.concatenate(pairs, axis=1)[:, origin_ids]
        self._gap, self._clock = gap, clock

    @classmethod
    def by_times(cls, roots: list[RootSource], origin_ids: Positions, gap: int) -> Self:
        """For windows from frames."""
        found = [root.source._target_times() for root in roots]
        known = [each for each in found if each is not None]
        if len(known) < len(found):
            raise ValueError(
                "windows from a frame are split by their times, which the data that is added to "
                "them lacks; put all series in one frame"
            )
        times = np.unique(np.concatenate([each.times for each in known]))
        pairs = [
            np.searchsorted(times, each.times)[np.stack([each.first, each.last])] for each in known
        ]
        return cls(pairs, origin_ids, gap, (times - times[0]) / min(each.step for each in known))

    @classmethod
    def by_rows(cls, roots: list[RootSource], origin_ids: Positions, gap: int) -> Self:
        """For windows from arrays, whose rows are their times."""
        pairs = []
        for _, source in roots:
            if (rows := source._rows_of(np.arange(len(source)))) is None:
                raise ValueError(
                    "test_length counts times, so it needs a WindowDataset; drop it, or for other "
                    "data in time order pass shuffle=False"
                )
            # With no horizon, a window is its own target.
            first = np.where(rows.first_target < rows.stop, rows.first_target, rows.first)
            pairs.append(np.stack([first, rows.stop - 1]) - rows.first[0])
        return cls(pairs, origin_ids, gap)

    def split(self, fractions: Fractions) -> list[Positions]:
        """A part loses the windows whose targets reach into the next."""
        bounds = self._bounds(fractions)
        parts = [self._between(*pair) for pair in pairwise(bounds)]
        for part, fraction in zip(parts, fractions, strict=True):
            if fraction:
                self._require(part)
        return parts

    def folds(self, k: int) -> Iterator[tuple[Positions, Positions]]:
        """Rolling origins: each fold trains on all that ends before its validation block."""
        bounds = self._bounds(np.ones(k + 1))
        for start, end in pairwise(bounds[1:]):
            val = np.flatnonzero((self.first >= start) & (self.first < end))
            yield self._require(self._between(-np.inf, start)), self._require(val)

    def last_blocks(self, k: int, length: int) -> Iterator[tuple[Positions, Positions]]:
        """Validate on each of the `k` blocks of `length` times that end with the last target."""
        period_of = self._periods()
        first, last = period_of[self.first], period_of[self.last]
        end = int(last.max()) + 1
        for fold, start in enumerate(range(end - k * length, end, length)):
            val = np.flatnonzero((first >= start) & (last < start + length))
            if (train := np.flatnonzero(last + self._gap < start)).size == 0:
                raise ValueError(
                    f"{k} blocks of test_length={length} times leave no window to train on, since "
                    f"the targets span {end - first.min()}; use fewer or shorter blocks"
                )
            if val.size == 0:
                raise ValueError(
                    f"block {fold} of test_length={length} times holds the whole horizon of no "
                    "window; make it at least the horizon, and a multiple of the stride"
                )
            yield train, val

    def _periods(self) -> Positions:
        """Number the times. Those within one step, as in weeks that end apart, count as one."""
        count = int(self.last.max()) + 1
        if self._clock is None:
            return np.arange(count)
        begins = np.searchsorted(self._clock, self._clock - 0.9)
        is_first, at = np.zeros(count, bool), count
        while at > 0:
            at = begins[at - 1]
            is_first[at] = True
        return np.asarray(np.cumsum(is_first) - 1)

    def _bounds(self, fractions: Fractions) -> list[float]:
        """The time at which each part begins, chosen so that it has its share of the windows."""
        times, counts = np.unique(self.first, return_counts=True)
        before = np.concatenate([[0], np.cumsum(counts)]) / counts.sum()
        candidates = [*times.tolist(), np.inf]
        bounds, least = [-np.inf], 0
        for number, share in enumerate(np.cumsum(fractions)[:-1] / fractions.sum()):
            least += int(fractions[number] > 0)  # A small part still gets one time of its own.
            most = len(times) - int(np.count_nonzero(fractions[number + 1 :]))
            least = min(max(least, min(int(np.abs(before - share).argmin()), most)), len(times))
            bounds.append(candidates[least])
        return [*bounds, np.inf]

    def _between(self, start: float, end: float) -> Positions:
        return np.flatnonzero((self.first >= start) & (self.last + self._gap < end))

    def _require(self, part: Positions) -> Positions:
        if part.size == 0:
            raise ValueError(
                f"windows at {len(np.unique(self.first))} times are too few for these parts, once "
                "those whose targets reach into the next are dropped; add data, or use fewer "
                "parts, a shorter horizon or a smaller gap"
            )
        return part
