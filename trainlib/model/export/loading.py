"""Open an exported file, and score a raw table, a dataset or tensors with it."""

import ast
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainlib.data.dataset import BatchedDataset, DatasetView
from trainlib.data.tables.features import Features, with_other_keys
from trainlib.data.tables.frames import is_frame
from trainlib.data.tables.matrices import frame_tensors
from trainlib.errors import TrainlibError, check_count, first_line, listed, optional_import
from trainlib.model.export.example import named_tensors, tensors_in
from trainlib.model.export.exporter import Runner, open_onnx, open_pt2
from trainlib.model.export.metadata import Metadata, features_in
from trainlib.model.export.result_columns import result_columns
from trainlib.storage.paths import local_copy, to_path
from trainlib.utils.text import printable
from trainlib.utils.tree import children, join_tensors, map_leaves

_OPENERS = {".pt2": open_pt2, ".onnx": open_onnx}
_FOR_WINDOWS = "For a forecast, pass windows, such as WindowDataset.from_frame(...).future()"


def load(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> "Predictor":
    """Open a `.pt2` or `.onnx` file that `export` has written. It needs none of the model's code.

    Like a pickle, a `.pt2` file can run any code as it loads, so open only those that you trust.
    `storage_options` are for fsspec, if the path is a URL.
    """
    source = to_path(path, storage_options)
    if (opener := _OPENERS.get(os.path.splitext(source.name)[1])) is None:
        raise ValueError(
            f"load opens a .pt2 or .onnx export, not {source.name!r}; for weights or a checkpoint, "
            "use trainer.load_model"
        )
    with local_copy(source) as file:
        file.open("rb").close()  # For the usual error, if it is missing or may not be read.
        try:
            run, metadata = opener(file)
        except ImportError:
            raise
        except Exception as error:
            raise TrainlibError(
                f"cannot load {source.name}: {first_line(error)}; it may be damaged, or from "
                "another version of torch, so export it again"
            ) from error
    if "signature" not in metadata:
        raise TrainlibError(
            f"{source.name} does not describe its inputs, so another tool or an earlier trainlib "
            "has written it; export it again"
        )
    return Predictor(source.name, run, metadata)


class Predictor:
    """An exported model, as `trainlib.load` gives it. It runs on the CPU.

    ```python
    scores = trainlib.load("churn.onnx").predict(frame)
    ```
    """

    def __init__(self, name: str, run: Runner, metadata: Metadata) -> None:
        self._name, self._run, self._features = name, run, features_in(metadata)
        self._fields = json.loads(metadata.get("fields", "{}"))
        self._prediction = json.loads(metadata["prediction"])
        self._batches = json.loads(metadata.get("batches", "{}"))
        signature = json.loads(metadata["signature"])
        self._inputs, self._outputs = signature["inputs"], signature["outputs"]
        self._argument_nesting, self._output_nesting = ast.literal_eval(signature["nesting"])

    def __repr__(self) -> str:
        return printable(
            f"<Predictor of {self._name}, from {listed(self.columns or self._inputs)}>"
        )

    @property
    def columns(self) -> list[Any]:
        """The columns that it reads from a frame."""
        by_field = (self._features.columns[key] for key in self._fields.values())
        lists = (each if isinstance(each, list) else [each] for each in by_field)
        return list(dict.fromkeys(name for names in lists for name in names))

    def predict(self, data: Any, batch_size: int = 8192) -> Any:
        """Score a frame, or give the output of `forward` for a dataset or for tensors.

        Args:
            data: A pandas or polars frame, or a dataset such as windows, whose columns and
                categories are taken by name. Or a tensor or array, a tuple of them in the order of
                `forward`'s arguments, or a dict by their names.
            batch_size: How many rows or items are scored at once. Tensors are one batch.

        Returns:
            For a frame, one of the same library with the same rows: the label's column and, for
            classes, `probability_<class>`.
        """
        check_count("batch_size", batch_size)
        if is_frame(data):
            return self._scored(data, batch_size)
        if isinstance(data, BatchedDataset):
            return self._nested(self._outputs_for_items(data._view(), batch_size))
        if not isinstance(data, Tensor | np.ndarray | tuple | list | Mapping):
            raise TypeError(
                "predict takes a pandas or polars DataFrame, a trainlib dataset such as windows, "
                f"or tensors, not {type(data).__name__}"
            )
        if not isinstance(data, Mapping):
            given = data if isinstance(data, tuple | list) else [data]
            data = dict(zip(self._argument_nesting, given, strict=False))
        tensors = named_tensors(map_leaves(_as_tensor, data))
        if lacking := [name for name in self._inputs if name not in tensors]:
            raise ValueError(
                f"there is no tensor for {listed(lacking)}; give {self._name} a DataFrame, a "
                f"dataset such as windows, or a tensor or array for each of {listed(self._inputs)}"
            )
        inputs = {name: self._fitted(name, tensors[name]) for name in self._inputs}
        return self._nested(self._call(inputs))

    def _nested(self, outputs: list[Tensor]) -> Any:
        remaining = iter(outputs)
        return map_leaves(lambda _: next(remaining), self._output_nesting)

    def _outputs_for_items(self, view: DatasetView, batch_size: int) -> list[Tensor]:
        places = self._batches.get("places", {})
        if lacking := [name for name in self._inputs if name not in places]:
            raise TrainlibError(
                f"{self._name} cannot score a dataset, only tensors: it does not hold the batch "
                f"map that gave {listed(lacking)}. Do that work inside the model, and export again"
            )
        if len(view) == 0:
            raise ValueError(f"the data is empty: {view!r}")
        features, needed = Features.from_record(self._batches["features"]), self._inputs.keys()
        try:
            view = features.align(view, "the data")
        except ValueError:  # A field that forward does not take, such as the labels, may differ.
            fields, used = _fields_of(view.batch([0])), {places[name] for name in needed}
            read = [key for key in fields if used & named_tensors({key: fields[key]}).keys()]
            view = features.align(view, "the data", fields.keys() - with_other_keys(read))
        outputs = []
        for start in range(0, len(view), batch_size):
            batch = view.batch(np.arange(start, min(start + batch_size, len(view))))
            tensors = named_tensors(_fields_of(batch))
            if lacking := [name for name in needed if places[name] not in tensors]:
                raise ValueError(
                    f"the data has no field for {listed(lacking)}; make it as the training data was"
                )
            outputs.append(self._call({n: self._rows(n, tensors[places[n]]) for n in needed}))
        return [join_tensors(list(parts)) for parts in zip(*outputs, strict=True)]

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        shape, dtype = self._inputs[name]["shape"], getattr(torch, self._inputs[name]["dtype"])
        pairs = zip(shape, tensor.shape, strict=False)
        is_shaped = tensor.ndim == len(shape) and all(own in (None, n) for own, n in pairs)
        if not is_shaped or not torch.can_cast(tensor.dtype, dtype):
            raise ValueError(
                f"{self._name} takes {name!r} as {dtype}{shape}, not {tensor.dtype}"
                f"{list(tensor.shape)}; convert it, or export with dynamic_axes to free an axis"
            )
        return tensor.detach().to("cpu", dtype, copy=True)  # The model may change it in place.

    def _call(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        remaining = iter(tensors.values())
        arguments = map_leaves(lambda _: next(remaining), self._argument_nesting)
        with torch.no_grad():
            return tensors_in(self._run(*arguments.values()))

    def _scored(self, frame: Any, batch_size: int) -> Any:
        if reason := self._why_no_frame():
            raise TrainlibError(f"{self._name} cannot score a frame: {reason}")
        is_pandas = hasattr(frame, "iloc")
        result: dict[Any, NDArray[Any]] = {}
        for start in range(0, max(len(frame), 1), batch_size):
            rows = (frame.iloc if is_pandas else frame)[start : start + batch_size]
            try:
                columns = result_columns(self._output_for(rows), **self._prediction)
            except (TypeError, ValueError, TrainlibError) as error:
                if start:
                    error.args = (f"in the rows from position {start} on, {error}",)
                raise
            # Filled in place: parts that are kept between the batches would fragment the heap.
            result = result or {name: np.empty(len(frame), c.dtype) for name, c in columns.items()}
            for name, column in columns.items():
                result[name][start : start + batch_size] = column
        if is_pandas:
            return optional_import("pandas", "this frame").DataFrame(
                result, frame.index, copy=False
            )
        polars = optional_import("polars", "this frame")
        return polars.DataFrame(
            [
                polars.Series(str(name), list(map(str, each)), polars.String)
                if each.dtype == object
                else polars.Series(str(name), each)
                for name, each in result.items()
            ]
        )

    def _output_for(self, rows: Any) -> NDArray[np.float64]:
        """Return a matrix with the output for each of a frame's rows."""
        if len(rows) == 0:
            return np.empty((0, math.prod(self._outputs[0]["shape"][1:])))
        tensors = frame_tensors(rows, self._features, self._fields.values())
        try:
            inputs = {name: self._rows(name, tensors[self._fields[name]]) for name in self._inputs}
        except ValueError as error:
            fault = str(error).partition(";")[0]
            raise TrainlibError(f"{fault}, as this frame's rows give it. {_FOR_WINDOWS}") from None
        return self._call(inputs)[0].reshape(len(rows), -1).double().numpy()

    def _rows(self, name: str, tensor: Tensor) -> Tensor:
        """Give a field the shape and type that the batch map gave it."""
        shape, dtype = self._inputs[name]["shape"][1:], getattr(torch, self._inputs[name]["dtype"])
        is_reshaped = len(shape) != tensor.ndim - 1 and None not in shape
        if is_reshaped and math.prod(shape) == tensor[0].numel():
            tensor = tensor.reshape(len(tensor), *shape)
        return self._fitted(name, tensor.to(dtype))

    def _why_no_frame(self) -> str | None:
        if lacking := [name for name in self._inputs if name not in self._fields]:
            return (
                f"it knows no columns for {listed(lacking)}. The model was not trained on "
                "ArrayDataset.from_frame, or a transform or the batch map has changed them. For a "
                "table, do that work inside the model, as TableEncoder does, and export again. "
                f"{_FOR_WINDOWS}"
            )
        shapes = [each["shape"] for each in self._outputs]
        widths = [length for length in shapes[0][1:] if length != 1]
        if len(shapes) > 1 or shapes[0][:1] != [None] or len(widths) > 1 or None in widths:
            return (
                f"forward gives the shapes {shapes}, and not one row of numbers for each item. "
                f"{_FOR_WINDOWS}"
            )
        if self._prediction["output"] is None:
            return (
                "it does not know what its output stands for; export it again with "
                'output="logits", "probabilities" or "values". ' + _FOR_WINDOWS
            )
        return None


def _fields_of(batch: Any) -> dict[Any, Any]:
    """Return its fields, each under every key by which it may go."""
    fields = children(batch) or {0: batch}
    return {each: fields[key] for key in fields for each in with_other_keys([key])} | dict(fields)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
