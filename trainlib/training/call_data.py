"""Prepare one call's data for the weights that will train on it.

The data gets their columns and classes, and validation gets items that they have not trained on.
"""

import copy
import operator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainlib.attributes.description import Description
from trainlib.data.dataset import DatasetView
from trainlib.data.fingerprint import digest
from trainlib.data.loading.inputs import DataInput
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.loading.loader import is_same_on_all_ranks
from trainlib.data.loading.trained_on import TrainedOn, is_same_items, leak_between
from trainlib.data.splitting.split import encode_key
from trainlib.data.tables.features import Features
from trainlib.distributed.comm import Communicator
from trainlib.errors import logger
from trainlib.model.aligning import Aligner
from trainlib.model.provenance import Provenance
from trainlib.options import Monitor, Options
from trainlib.training.splits import (
    DataFingerprints,
    DataSplits,
    Division,
    as_inputs,
    completed,
    divided,
    with_parts,
)


class Variant(NamedTuple):
    """Which rules of earlier releases choose a call's items, for a session that one has begun."""

    legacy_split: bool = False
    own_origins: bool = False


class CallData:
    """The data that a call of `train` was given. Every rank must call its methods."""

    def __init__(
        self, dataset: Any, options: Options, align: Aligner, comm: Communicator, has_metrics: bool
    ) -> None:
        """Without metrics, "train_eval" is left out."""
        self._dataset, self._options, self._align, self._comm = dataset, options, align, comm
        self._with_train_eval = has_metrics or options.eval_train == "all"
        self._made: list[tuple[object, Division, DataSplits]] = []
        self._results: list[tuple[Provenance, bool, DataSplits]] = []
        self._keys: ItemKeys | None = None

    @cached_property
    def _given(self) -> Division:
        return as_inputs(self._dataset, self._options)

    @cached_property
    def _with_own_origins(self) -> "CallData | None":
        """The same call as it was before series shared their origins, if that is another."""
        other, given = copy.copy(self), self._given
        inputs = [given.train, *given.eval_sets.values()]
        train, *scored = older = [each.with_own_origins() for each in inputs]
        if all(map(operator.is_, inputs, older)):
            return None
        other._given = Division(train, dict(zip(given.eval_sets, scored, strict=True)))
        other._made, other._results = [], []
        return other

    def variants(self, known: Provenance) -> dict[Variant, DataSplits]:
        """Return the data, and for a resume also as earlier releases chose it, if that differs."""
        found = {Variant(bool(at)): each for at, each in enumerate(self._by_split(known))}
        if (older := self._with_own_origins) is not None:
            with suppress(ValueError):
                found |= {Variant(bool(at), True): v for at, v in enumerate(older._by_split(known))}
        return found

    def variant(self, known: Provenance, which: Variant) -> DataSplits:
        older = self._with_own_origins if which.own_origins else None
        return (older or self).splits(known, which.legacy_split)

    def _by_split(self, known: Provenance) -> list[DataSplits]:
        """Return the data, and then as release 0.1.0 split it, if that may differ.

        A split that only that release would make is refused when a call trains on it anew.
        """
        options, how = self._options, self._options.dataset_split_kwargs
        try:
            own = self.splits(known)
        except ValueError as error:
            if options.resume_latest:
                with suppress(ValueError):
                    stored = self.splits(known, legacy_split=True)
                    return [stored._replace(leak=str(error)), stored]
            raise
        is_in_order = how.get("groups") is not None and not how.get("shuffle", True)
        may_differ = is_in_order or options.max_eval_batches is not None
        return [own, self.splits(known, legacy_split=True)] if may_differ else [own]

    def splits(self, known: Provenance, legacy_split: bool = False) -> DataSplits:
        """`legacy_split` chooses the items as release 0.1.0 did."""
        for earlier, order, data in self._results:
            if earlier is known and order == legacy_split:
                return data
        train, features = self._align.for_training(self._given.train, known)
        # A resume asks again once it knows the weights, and to split may mean to read every item.
        made = next((each for each in self._made if each[0] == (features, legacy_split)), None)
        if made is None:
            if not self._made or self._made[-1][2].features != features:
                self._keys = ItemKeys(known.trained_on.unread)
            aligned = {
                label: self._align(each, features, f"the data of {label!r}")
                for label, each in self._given.eval_sets.items()
            }
            division = divided(Division(train, aligned), self._options, legacy_split)
            data = self._completed(division, features, legacy_split)
            self._made.append(made := ((features, legacy_split), division, data))
        _, division, data = made
        if (kept := self._with_split_kept(division, known.trained_on)) is not division:
            changed = self._completed(kept, features, legacy_split)
            data = changed._replace(requested=data.requested)
        trained_on, leak = self._checked(kept, known.trained_on, data.is_same_data)
        data = data._replace(trained_on=trained_on, leak=leak)
        self._results.append((known, legacy_split, data))
        return data

    def _completed(self, division: Division, features: Features, legacy_split: bool) -> DataSplits:
        options, keys = self._options, self._item_keys()
        train, eval_sets = completed(division, options, self._with_train_eval, legacy_split)
        is_same_data = is_same_on_all_ranks(train, self._comm, "the training data", keys)
        monitors = options.monitor
        if "monitor" not in options.given and "val" in eval_sets:
            monitors = [Monitor("val/loss")]
        scored = [eval_sets[k] for k in (["val"] if "val" in eval_sets else options.aux_loaders)]

        def identify() -> DataFingerprints:
            return DataFingerprints(
                # No training item is read for this, so that a resume reads none that it skips.
                train.fingerprint(may_read=False),
                "".join(each.fingerprint(may_read=True) for each in scored),
                train.checksum(keys),
                "".join(each.checksum(keys) for each in scored),
            )

        own = self._comm.on_main(identify)
        of_scores = f"{own.val_fingerprint} {own.val_checksum} {_transforms_of(scored)}"
        return DataSplits(
            train,
            eval_sets,
            monitors,
            train_fingerprint=own.train_fingerprint,
            val_fingerprint=self._comm.on_main(lambda: of_scores),
            requested=own,
            features=features,
            trained_on=TrainedOn(),
            is_same_data=is_same_data,
            leak=None,
        )

    def _item_keys(self) -> ItemKeys:
        assert self._keys is not None
        return self._keys

    def _with_split_kept(self, division: Division, record: TrainedOn) -> Division:
        """Move items that the weights know to their old side of the trainer's own split."""
        whole, keys = division.whole, self._item_keys()
        if whole is None or not record or self._options.allow_overlap:
            return division
        train, val = _view(division.train), _view(division.eval_sets["val"])
        if not record.roles(val, keys)[2].any():
            return division
        trained, held, spoilt = record.roles(whole, keys)
        in_train, in_val = (np.isin(whole.indices, part.indices) for part in (train, val))
        if (groups := self._options.dataset_split_kwargs.get("groups")) is not None:
            codes = encode_key(whole, groups, "groups").codes  # New items go with their group.
            trained = spoilt = np.isin(codes, codes[trained])
            held = np.isin(codes, codes[held])
        in_val = (in_val | held) & ~spoilt
        in_train = (in_train | trained) & ~in_val
        if not in_val.any() or not in_train.any():
            return division  # The check that follows says why.
        logger.info("the split is kept: validation has %d items not yet trained on", in_val.sum())
        parts = [np.flatnonzero(in_train), np.flatnonzero(in_val)]
        seed = self._options.dataset_split_kwargs.get("seed", 0)
        return with_parts(division, whole, *whole._select_splits(parts, seed))

    def _checked(
        self, division: Division, record: TrainedOn, is_same_data: bool
    ) -> tuple[TrainedOn, str | None]:
        """Return the record after this call, and what is wrong with its validation data."""
        keys, given = self._item_keys(), division.eval_sets.get("val")
        val = None if given is None else given.items()
        train = division.train.items()
        if train is None and division.train.loader is not None:
            # A sampler of the user's may take any part of a dataset that validation shares.
            shared = given and given.loader and given.loader.dataset
            is_shared = given is not None and shared is division.train.loader.dataset
            train = None if is_shared else division.train.whole_dataset()
        if val is not None and (self._options.allow_overlap or not len(val)):
            val = None
        leak = None
        if train is not None and val is not None and division.whole is None:
            leak = leak_between(train, val, keys)
            if leak is not None and is_same_items(train, val, keys):
                leak = val = None  # The score on the training data is asked for.
        if not is_same_data:
            own = TrainedOn().with_call(train, None, keys).state_dict()
            others = self._comm.all_gather(own)
            record = record.joined([*others[: self._comm.rank], *others[self._comm.rank + 1 :]])
        if val is not None:
            leak = leak or record.leak_in(val, keys)
        leak = next(filter(None, self._comm.all_gather(leak)), None)
        return record.with_call(train, val, keys), leak


def _view(given: DataInput) -> DatasetView:
    assert isinstance(given.data, DatasetView)
    return given.data


def _transforms_of(inputs: list[DataInput]) -> str:
    """Return a hash of the item transforms, since other ones give scores on another scale."""
    description = Description()
    for number, each in enumerate(inputs):
        if isinstance(view := each.data, DatasetView):
            transforms = [view.post_transform, *(transform for transform, _ in view._transforms)]
            description.add(str(number), transforms)
    return digest(repr(sorted(description.code.items())))
