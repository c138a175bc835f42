"""What an exported file says of its columns and its output, so that it can score a raw table."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trainlib.data.tables.features import Features, with_other_keys
from trainlib.errors import check_choice
from trainlib.estimator import Estimator
from trainlib.metrics.loss_functions import Output, is_over_classes, output_for
from trainlib.model.aligning import changed_fields
from trainlib.model.export.ensemble import Ensemble
from trainlib.model.export.example import filled, named_tensors
from trainlib.supervised import Supervised
from trainlib.utils.arguments import arguments_of, overrides
from trainlib.utils.tree import children, private_copy

Metadata: TypeAlias = Mapping[str, str]
"""Each value is JSON."""
ToKwargs: TypeAlias = Callable[[Any], Mapping[str, Any]]

KEYS = (
    "classes",
    "columns",
    "categories",
    "keeps_missing",
    "fields",
    "prediction",
    "signature",
    "batches",
)


def describe(
    estimator: Estimator[Any],
    features: Features,
    batch: Any,
    to_kwargs: ToKwargs,
    output: Output | None,
) -> dict[str, Any]:
    """Return the metadata. It names only those columns that the weights take as they are.

    `fields` gives the field behind each input, and `prediction` what the output stands for.
    `batches` is for datasets, which bring their own transforms, and so it has every column.
    """
    if output is not None:
        check_choice("output", output, ("logits", "probabilities", "values"))
    kwargs = to_kwargs(private_copy(batch))
    changed = features.changed_fields | changed_fields(estimator, batch, kwargs)
    kept = features.columns_of({key: key for key in features.columns if key not in changed})
    places = _places(batch, to_kwargs)
    named = {str(each): key for key in kept.columns for each in with_other_keys([key])}
    named |= {str(key): key for key in kept.columns}
    sources = {name: named[place] for name, place in places.items() if place in named}
    inputs = named_tensors(arguments_of(estimator, "forward").pick(kwargs))
    target = sources.get("labels", _label_field(features, [sources.get(name) for name in inputs]))
    target, loss_fn = None if target in changed else target, _loss_function(estimator)
    columns, classes = features.columns.get(target), features.classes.get(target)
    if isinstance(columns, list) and is_over_classes(loss_fn):
        columns, classes = None, columns  # The labels are one-hot, or each class's share.
    output = output or output_for(loss_fn)
    return {
        "classes": features.classes,
        "columns": kept.columns,
        "categories": kept.categories,
        "keeps_missing": sorted(kept.keeps_missing, key=str),
        "fields": {name: sources[name] for name in inputs if name in sources},
        "prediction": {"output": output, "columns": columns, "classes": classes},
        "batches": {"places": places, "features": features.to_record()},
    }


def features_in(metadata: Metadata) -> Features:
    # JSON has made text of the numbers that a tuple's fields have for names.
    classes, columns, categories = (
        {int(k) if k.isdecimal() else k: v for k, v in json.loads(metadata.get(key, "{}")).items()}
        for key in ("classes", "columns", "categories")
    )
    keeps_missing = frozenset(json.loads(metadata.get("keeps_missing", "[]")))
    return Features(classes, columns, categories=categories, keeps_missing=keeps_missing)


def _loss_function(estimator: Estimator[Any]) -> object:
    first = estimator.members[0] if isinstance(estimator, Ensemble) else estimator
    is_plain = isinstance(first, Supervised) and not overrides(first, Supervised, "loss")
    return first.loss_fn if is_plain else None


def _label_field(features: Features, inputs: list[Any]) -> Any:
    """Return the only field that is no input, or else the one that goes by the labels' name."""
    others = [key for key in features.columns | features.classes if key not in inputs]
    named = (key for key in others if len(others) == 1 or key in with_other_keys(["labels"]))
    return next(named, None)


def _places(batch: Any, to_kwargs: ToKwargs) -> dict[str, str]:
    """Return the batch's tensor behind each of the mapped batch, if it is only reshaped or cast.

    The example's own values cannot tell: two fields may be equal, and a clamp may change nothing.
    """
    tensors = named_tensors(children(batch) or {0: batch})
    places: dict[str, str] = {}
    for place, value in tensors.items():
        scales = (1, 1e9, -1e9, math.nan) if value.is_floating_point() else (1, 1e3, -1e3, 0)
        matches = []
        with suppress(Exception):  # A map that refuses such values has read them.
            steps = torch.arange(value.numel(), dtype=torch.float64).view(value.shape) % 97 + 7.37
            for probe in ((steps * scale).to(value) for scale in scales):
                probed = filled(batch, {**tensors, place: probe}.values())
                mapped = named_tensors(to_kwargs(private_copy(probed)))
                matches.append({name for name, each in mapped.items() if _is_cast(each, probe)})
            places |= dict.fromkeys(set.intersection(*matches), place)
    return places


def _is_cast(tensor: Tensor, original: Tensor) -> bool:
    if tensor.numel() != original.numel() or tensor.layout is not torch.strided:
        return False
    return torch.allclose(tensor.flatten(), original.to(tensor).flatten(), 0, 0, equal_nan=True)
