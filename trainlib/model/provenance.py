"""What is known of the data behind an estimator's weights, for as long as it has those weights.

It goes with the parameters and not with a trainer, since a script may make a new trainer for the
same model, or give the model of an old trainer new weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from trainlib.data.contents import sample_of
from trainlib.data.loading.item_keys import UnreadSources
from trainlib.data.loading.trained_on import TrainedOn
from trainlib.data.tables.features import Features
from trainlib.distributed.strategy import Strategy
from trainlib.model.table_encoder import encoders_in

_MOST_PARAMETERS, _VALUES_OF_EACH = 32, 16


@dataclass(frozen=True)
class Provenance:
    """The columns and classes that some weights take, and the items that they have seen.

    Attributes:
        is_altered: The script has since replaced some of the weights, such as a head.
    """

    features: Features = field(default_factory=Features)
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    is_altered: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the references to this process's datasets."""
        return {**vars(self), "trained_on": replace(self.trained_on, unread=UnreadSources())}


class _Note(NamedTuple):
    """What was known when a parameter was last trained or loaded.

    Attributes:
        values: A sample of its values then. None if it had not changed, and so shows nothing.
        parameters: The ids and shapes of all the parameters of its estimator.
        learnt: The provenance when it last changed. A frozen layer learns nothing of later data.
    """

    provenance: Provenance
    values: list[float] | None
    parameters: list[tuple[int, object]]
    learnt: Provenance | None = None


_notes = WeakIdKeyDictionary()
TrainedWeights: TypeAlias = Mapping[tuple[float, ...], _Note]


def trained_weights() -> TrainedWeights:
    """Return the notes of this process's trained parameters, by the samples of their values."""
    return {
        tuple(note.values): note._replace(provenance=note.learnt)
        for note in _notes.values()
        if note.learnt and note.learnt.trained_on and len(set(note.values or ())) > 1
    }


def recognise(estimator: nn.Module, strategy: Strategy, known: TrainedWeights) -> TrainedOn:
    """Give copies of `known` parameters their notes, and return what the weights have seen."""
    parameters, layout = list(estimator.parameters()) if known else [], _layout(estimator)
    samples = zip(parameters, map(tuple, sample_values(parameters, strategy)), strict=True)
    if not (found := {each: known[values] for each, values in samples if values in known}):
        return _with_fitted_items(TrainedOn(), estimator)
    latest = max(found.values(), key=lambda note: len(note.provenance.trained_on.trained))
    is_whole = [shape for _, shape in layout] == [shape for _, shape in latest.parameters]
    is_whole &= len(found) >= sum(note.parameters == latest.parameters for note in known.values())
    for each, note in found.items():
        own = note._replace(provenance=latest.provenance, parameters=layout if is_whole else [])
        _notes.setdefault(each, own)
    return _with_fitted_items(latest.provenance.trained_on, estimator)


def _with_fitted_items(record: TrainedOn, estimator: nn.Module) -> TrainedOn:
    """An encoder that the script has fitted has learnt from those items too."""
    states = [state for each in encoders_in(estimator) if (state := each._fitted_items())]
    return record.joined(states) if states else record


def recall(estimator: nn.Module, strategy: Strategy) -> Provenance | None:
    """Return the provenance of the weights, or None if they are new. Every rank must call it."""
    # Ranks could differ in what they find, since each frees its old models in its own time.
    if strategy.comm.world_size == 1 and not any(p in _notes for p in estimator.parameters()):
        recognise(estimator, strategy, trained_weights())
    noted = [each for each in estimator.parameters() if each in _notes]
    if not noted:
        return None
    notes: list[_Note] = [_notes[each] for each in noted]
    pairs = zip(notes, sample_values(noted, strategy), strict=True)
    are_kept = [note.values == values for note, values in pairs if note.values is not None]
    is_whole = all(are_kept) and notes[0].parameters == _layout(estimator)
    is_known, is_whole = strategy.comm.on_main(lambda: (any(are_kept), is_whole))
    known = notes[0].provenance
    if not any(each.requires_grad for each in noted):  # A frozen backbone, as folds may share.
        records = (note.learnt.trained_on for note in notes if note.learnt)
        record = max(records, key=lambda each: len(each.trained), default=TrainedOn())
        known = replace(known, trained_on=record)
    return Provenance(known.features, known.trained_on, not is_whole) if is_known else None


def note_features(estimator: nn.Module, features: Features) -> None:
    """Say which columns and classes some weights take, where no checkpoint has brought them."""
    for parameter in sample_of(list(estimator.parameters()), _MOST_PARAMETERS):
        _notes[parameter] = _Note(Provenance(features), None, _layout(estimator))


class ProvenanceTracker:
    """Holds the provenance of one trainer's weights, and leaves it with those that change."""

    def __init__(self, estimator: nn.Module, strategy: Strategy) -> None:
        self.provenance: Provenance | None = None
        self._estimator, self._strategy = estimator, strategy

    def features(self) -> Features:
        """Return what the weights take. A script that loads its own best weights keeps that."""
        if self.provenance is not None:
            return self._with_encoders(self.provenance.features)
        notes = (_notes[each] for each in self._estimator.parameters() if each in _notes)
        note: _Note | None = next(notes, None)
        return self._with_encoders(Features() if note is None else note.provenance.features)

    def for_call(self, continues_session: bool) -> Provenance:
        recalled = recall(self._estimator, self._strategy)
        if recalled is None and continues_session and (own := self.provenance) is not None:
            recalled = Provenance(own.features, own.trained_on, is_altered=True)
        known = recalled or Provenance()
        trained_on = _with_fitted_items(known.trained_on, self._estimator)
        return Provenance(self._with_encoders(known.features), trained_on, known.is_altered)

    def _with_encoders(self, known: Features) -> Features:
        """A `TableEncoder` knows its columns, even where the weights come with no record."""
        for own in (each._known_features() for each in encoders_in(self._estimator)):
            known = replace(
                known,
                columns=known.columns | own.columns,
                categories=known.categories | own.categories,
                keeps_missing=known.keeps_missing | own.keeps_missing,
            )
        return known

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A block that trains or loads the weights, and may set `provenance` to say so."""
        parameters = list(self._estimator.parameters())
        trainable = [each for each in parameters if each.requires_grad]
        watched = [*sample_of(trainable or parameters, _MOST_PARAMETERS)]
        watched = list(dict.fromkeys([*watched, *(each for each in parameters if each in _notes)]))
        before, earlier = sample_values(watched, self._strategy), self.provenance
        try:
            yield
        finally:
            if self.provenance is not None and self.provenance is not earlier:
                self._leave_notes(watched, before, self.provenance)

    def _leave_notes(
        self, watched: list[Tensor], before: list[list[float]], provenance: Provenance
    ) -> None:
        layout, after = _layout(self._estimator), sample_values(watched, self._strategy)
        for parameter, old, new in zip(watched, before, after, strict=True):
            was_known = parameter in _notes and _notes[parameter].values == old
            values = new if new != old or was_known else None
            learnt = provenance if new != old else _notes[parameter].learnt if was_known else None
            _notes[parameter] = _Note(provenance, values, layout, learnt)


def _layout(estimator: nn.Module) -> list[tuple[int, object]]:
    return [(id(each), () if is_lazy(each) else each.shape) for each in estimator.parameters()]


@torch.no_grad()
def sample_values(parameters: Sequence[Tensor], strategy: Strategy) -> list[list[float]]:
    """Return a few values of each, with one read of each device."""
    rows: list[Tensor | None] = []
    for each in parameters:
        own = strategy.local_part(each) if strategy.is_sharded(each) else each
        is_plain = type(own) in (Tensor, nn.Parameter) and own.layout is torch.strided
        if is_plain and own.is_floating_point() and own.numel() and not own.is_meta:
            rows.append(own.reshape(-1)[:: -(-own.numel() // _VALUES_OF_EACH)].float())
        else:
            rows.append(None)
    found = [each for each in rows if each is not None]
    read = {
        device: iter(torch.cat([each for each in found if each.device == device]).tolist())
        for device in {each.device for each in found}
    }
    return [
        [] if row is None else [next(read[row.device]) for _ in range(len(row))] for row in rows
    ]
