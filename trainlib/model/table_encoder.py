"""A first layer for tables, whose statistics come from the training part alone."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainlib.data.loading.inputs import DataInput, data_input
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.loading.trained_on import TrainedOn
from trainlib.data.splitting.split import field_of
from trainlib.data.tables.features import Features, with_other_keys
from trainlib.errors import check_count
from trainlib.utils.rng import seeded
from trainlib.utils.tree import children

_ROWS_AT_ONCE, _ROWS_SAMPLED = 4096, 100_000
_LIMIT = 3.0  # In interquartile ranges. Scaled values bend towards it, so outliers stay small.


class _Summary(NamedTuple):
    """A sample of some rows' quantities, and how often all of those rows hold each category."""

    quantities: Tensor
    counts: Tensor


class TableEncoder(nn.Module):
    """Turns a table's matrix, with its gaps and category codes, into inputs that a network likes.

    A quantity gives its robustly scaled value, its place in each of `bins` quantile bins, and a
    flag if it is missing. A category gives its embedding. `Trainer.train` fits the statistics to
    the training part before the first step, unless they are fitted or loaded already.

    ```python
    encoder = TableEncoder(data)
    model = nn.Sequential(encoder, nn.Linear(encoder.out_features, 64), nn.ReLU(), nn.Linear(64, 2))
    ```

    Args:
        data: It gives the columns and the names of their categories. No statistic is taken from it.
        field: The field of its items that the encoder will get. For a pair, that is the first.
        min_count: Categories with fewer training rows share one embedding with unseen and missing
            ones.

    Attributes:
        out_features: The width of its output.
    """

    # All of these are buffers.
    is_fitted: Tensor
    names_checksum: Tensor
    quantity_columns: Tensor
    category_columns: Tensor
    category_counts: Tensor
    shared_slots: Tensor  # Each column's first embedding. Those of its categories follow.
    slots: Tensor  # The embedding that is used in place of each.
    median: Tensor
    inverse_scale: Tensor
    bin_starts: Tensor
    inverse_bin_widths: Tensor
    bin_means: Tensor
    was_missing: Tensor

    # The keys and sources of the items that `fit` was given. Bytes are quick to copy and compare.
    _items: tuple[bytes, tuple[int, ...]] | None = None

    def __init__(
        self,
        data: Any,
        field: str | int = "inputs",
        *,
        bins: int = 16,
        embedding_dim: int = 8,
        min_count: int = 3,
    ) -> None:
        super().__init__()
        self.field, self.bins = field, check_count("bins", bins, 0)
        self.min_count = check_count("min_count", min_count)
        given = data_input(data, "the encoder's data", 1, {})
        with seeded(0):
            self.in_features = self._field_of(next(_batches(given, 1))).shape[-1]
        features, sizes = self._layout(given.features())
        self._features = json.dumps(features.to_record())  # Text is quick to copy and to compare.
        coded = [at for at, size in enumerate(sizes) if size is not None]
        plain = [at for at, size in enumerate(sizes) if size is None]
        counts = torch.tensor([sizes[at] for at in coded], dtype=torch.int64)
        slot_count, dim = int((counts + 1).sum()), check_count("embedding_dim", embedding_dim)
        self.embedding = nn.Embedding(slot_count, dim) if coded else None
        self.out_features = len(plain) * (2 + bins) + len(coded) * dim
        names = json.dumps([*features.columns.values(), *features.categories.values()])
        buffers = {
            "is_fitted": torch.tensor(False),
            "names_checksum": torch.tensor(zlib.crc32(names.encode())),
            "quantity_columns": torch.tensor(plain, dtype=torch.int64),
            "category_columns": torch.tensor(coded, dtype=torch.int64),
            "category_counts": counts,
            "shared_slots": (counts + 1).cumsum(0) - (counts + 1),
            "slots": torch.arange(slot_count),
        }
        for name in ("median", "inverse_scale", "was_missing"):
            buffers[name] = torch.zeros(len(plain))
        for name in ("bin_starts", "inverse_bin_widths", "bin_means"):
            buffers[name] = torch.zeros(len(plain), bins)
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.reset_parameters()

    def _layout(self, known: Features) -> tuple[Features, list[int | None]]:
        """Return the features of its field, and the number of categories in each column."""
        key = next((k for k in with_other_keys([self.field]) if k in known.columns), None)
        names, categories = known.columns.get(key), known.categories.get(key)
        if not isinstance(names, list) or len(names) != self.in_features:
            if categories is not None:
                raise ValueError(
                    f"a transform turns the {len(categories)} columns of field {key!r} into "
                    f"{self.in_features}, so the categorical ones cannot be found; add or drop "
                    "columns in the frame"
                )
            key = None
        sizes = [None if each is None else len(each) for each in categories or ()]
        return known.columns_of({key: key}), sizes or [None] * self.in_features

    def _field_of(self, batch: Any) -> Tensor:
        keys = with_other_keys([self.field])
        # Of a `ZippedDataset`, the first dataset's.
        batch = batch[0] if isinstance(batch, tuple) and children(batch[0]) else batch
        if not isinstance(batch, Tensor):
            batch = field_of(
                batch, next((k for k in keys if k in (children(batch) or ())), keys[0])
            )
        if not isinstance(batch, Tensor) or batch.ndim < 2:
            raise ValueError(
                f"TableEncoder needs a row of numbers in field {self.field!r} of each item; make "
                "it from a list of columns, or name another with field="
            )
        return batch

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new embeddings and forget the statistics, which the next `train` then fits anew."""
        self.is_fitted.fill_(False)
        vars(self).pop("_items", None)
        for each in (self.median, self.inverse_bin_widths, self.bin_means):
            each.zero_()
        for each in (self.inverse_scale, self.was_missing):
            each.fill_(1)
        self.slots.copy_(torch.arange(len(self.slots)))
        if self.embedding is not None:
            # A shared slot may never be trained, and should then stay amid the others.
            self.embedding.weight.normal_(std=0.3).index_fill_(0, self.shared_slots, 0)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return `out_features` values in place of the columns, which are the last axis."""
        self._check_width(inputs)
        parts = []
        if self.median.numel():
            values = inputs.index_select(-1, self.quantity_columns).to(self.median.dtype)
            scaled = self._scaled(values)
            parts.append(scaled / (1 + (scaled / _LIMIT).square()).sqrt())
            parts.append(values.isnan().to(values.dtype) * self.was_missing)
            if self.bins:
                # Halved, since a column's bins are many and move together.
                parts.append((self._binned(scaled) - self.bin_means).flatten(-2) / 2)
        if self.embedding is not None:
            parts.append(self.embedding(self.slots[self._own_slots(inputs)]).flatten(-2))
        return torch.cat(parts, -1)

    def _check_width(self, inputs: Tensor) -> None:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(
                f"TableEncoder was made for {self.in_features} columns, not {inputs.shape[-1]}"
            )

    def _scaled(self, values: Tensor) -> Tensor:
        filled = torch.where(values.isnan(), self.median, values)
        return ((filled - self.median) * self.inverse_scale).clamp(-1e6, 1e6)

    def _binned(self, scaled: Tensor) -> Tensor:
        return ((scaled.unsqueeze(-1) - self.bin_starts) * self.inverse_bin_widths).clamp(0, 1)

    def _own_slots(self, inputs: Tensor) -> Tensor:
        codes = inputs.index_select(-1, self.category_columns)
        is_known = (codes >= 0) & (codes < self.category_counts)  # NaN is neither.
        return self.shared_slots + torch.where(is_known, codes + 1, 0).long()

    def fit(self, data: Any) -> Self:
        """Take its statistics from a dataset, a `DataLoader` over one, or a list of batches.

        The model then counts as trained on those items, so give it only training data.
        """
        self._fit([self._summary(data)])
        record = TrainedOn().with_call(self._aligned(data).items(), None, ItemKeys())
        self._items = record.trained.tobytes(), tuple(sorted(record.sources))
        return self

    def _fitted_items(self) -> dict[str, Any] | None:
        if self._items is None:
            return None
        return {"trained": np.frombuffer(self._items[0], np.uint64), "sources": self._items[1]}

    def _aligned(self, data: Any) -> DataInput:
        given = data_input(data, "the encoder's data", 1, {})
        return given.aligned(self._known_features(), "the encoder's data")

    def _fit_if_new(self, data: Any, gather: Callable[[Any], Sequence[Any]] | None = None) -> None:
        """Fit it if it is new. `gather` collects a value from ranks that have data of their own."""
        if not self.is_fitted:
            summary = self._summary(data)
            self._fit(gather(summary) if gather else [summary])

    @torch.no_grad()
    def _summary(self, data: Any) -> _Summary:
        given = self._aligned(data)
        share, random = _ROWS_SAMPLED / max(len(given.items() or ()), 1), np.random.default_rng(0)
        samples, counts = [], torch.zeros_like(self.slots)
        for batch in _batches(given, _ROWS_AT_ONCE):
            rows = self._field_of(batch).to(counts.device).flatten(0, -2)
            self._check_width(rows)
            counts += self._own_slots(rows).flatten().bincount(minlength=len(counts))
            sample = rows[:, self.quantity_columns].cpu().to(self.median.dtype)
            samples.append(sample[torch.from_numpy(random.random(len(sample)) < share)])
        return _Summary(torch.cat(samples), counts.cpu())

    @torch.no_grad()
    def _fit(self, summaries: Sequence[_Summary]) -> None:
        quantities = torch.cat([each.quantities for each in summaries])
        for at, column in enumerate(quantities.T):
            self._fit_quantity(at, column)
        counts = torch.stack([each.counts for each in summaries]).sum(0).to(self.slots.device)
        own = torch.arange(len(counts), device=counts.device)
        shared = self.shared_slots.repeat_interleave(self.category_counts + 1)
        self.slots.copy_(torch.where(counts >= self.min_count, own, shared))
        self.is_fitted.fill_(True)

    def _fit_quantity(self, at: int, column: Tensor) -> None:
        values = column[column.isfinite()].double().numpy()
        values = values if len(values) else np.zeros(1)
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
        # What has never varied, or never been missing, must not move weights that never trained.
        inverse_scale = _inverse(high - low or np.ptp(values) / 2)
        self.was_missing[at] = float(column.isnan().any())
        self.median[at], self.inverse_scale[at] = median, float(inverse_scale)
        edges = (np.quantile(values, np.linspace(0, 1, self.bins + 1)) - median) * inverse_scale
        starts, inverse_widths = edges[:-1], _inverse(np.diff(edges))
        binned = (((values - median) * inverse_scale)[:, None] - starts) * inverse_widths
        self.bin_starts[at] = torch.from_numpy(starts)
        self.inverse_bin_widths[at] = torch.from_numpy(inverse_widths)
        self.bin_means[at] = torch.from_numpy(binned.clip(0, 1).mean(0))

    def _known_features(self) -> Features:
        return Features.from_record(json.loads(self._features))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        saved = state.get(f"{prefix}names_checksum")
        if isinstance(saved, Tensor) and int(saved) != int(self.names_checksum):
            raise ValueError(
                "these weights are of a TableEncoder for other columns or categories; make it "
                "from the data that they were trained on"
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bins={self.bins}"


def encoders_in(module: nn.Module) -> list[TableEncoder]:
    return [each for each in module.modules() if isinstance(each, TableEncoder)]


def _batches(given: DataInput, size: int) -> Iterator[Any]:
    if (view := given.items()) is not None:
        starts = range(0, len(view), size)
        return (view.batch(range(start, min(start + size, len(view)))) for start in starts)
    if isinstance(batches := given.loader or given.data, list | tuple) or given.loader:
        return iter(cast(Iterable[Any], batches))
    raise TypeError(
        "TableEncoder cannot read ahead in a stream; make it from a dataset that holds a sample "
        "of the training rows, and call its fit with that before train"
    )


def _inverse(widths: Any) -> Any:
    """Return their reciprocals, and 0 for those that float32 cannot invert."""
    return np.where(widths > 1e-37, 1 / np.maximum(widths, 1e-37), 0.0)
