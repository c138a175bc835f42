"""Open an exported file, and score tensors or a raw table with it."""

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

from trainlib.data.tables.frames import is_frame
from trainlib.data.tables.matrices import frame_tensors
from trainlib.errors import TrainlibError, check_count, first_line, listed, optional_import
from trainlib.model.export.example import named_tensors, tensors_in
from trainlib.model.export.exporter import Runner, open_onnx, open_pt2
from trainlib.model.export.metadata import Metadata, features_in
from trainlib.model.export.result_columns import result_columns
from trainlib.storage.paths import local_copy, to_path
from trainlib.utils.text import printable
from trainlib.utils.tree import map_leaves

_OPENERS = {".pt2": open_pt2, ".onnx": open_onnx}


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
        """Score a frame, or give the output of `forward` for tensors.

        Args:
            data: A pandas or polars frame, whose columns are taken by name. Or a tensor or array,
                a tuple of them in the order of `forward`'s arguments, or a dict by their names.
            batch_size: How many of a frame's rows are scored at once. Tensors are one batch.

        Returns:
            For a frame, one of the same library with the same rows: the label's column and, for
            classes, `probability_<class>`.
        """
        check_count("batch_size", batch_size)
        if is_frame(data):
            return self._scored(data, batch_size)
        if not isinstance(data, Tensor | np.ndarray | tuple | list | Mapping):
            raise TypeError(
                f"predict takes a pandas or polars DataFrame, or tensors, not {type(data).__name__}"
            )
        if not isinstance(data, Mapping):
            given = data if isinstance(data, tuple | list) else [data]
            data = dict(zip(self._argument_nesting, given, strict=False))
        tensors = named_tensors(map_leaves(_as_tensor, data))
        if lacking := [name for name in self._inputs if name not in tensors]:
            raise ValueError(
                f"there is no tensor for {listed(lacking)}; give {self._name} a DataFrame, or a "
                f"tensor or array for each of {listed(self._inputs)}"
            )
        outputs = iter(
            self._call({name: self._fitted(name, tensors[name]) for name in self._inputs})
        )
        return map_leaves(lambda _: next(outputs), self._output_nesting)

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
            raise TrainlibError(f"{self._name} cannot score a frame, only tensors: {reason}")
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
        inputs = {name: self._rows(name, tensors[self._fields[name]]) for name in self._inputs}
        return self._call(inputs)[0].reshape(len(rows), -1).double().numpy()

    def _rows(self, name: str, tensor: Tensor) -> Tensor:
        """Give a field the shape and type that the batch map gave it."""
        shape, dtype = self._inputs[name]["shape"][1:], getattr(torch, self._inputs[name]["dtype"])
        if None in shape and len(shape) == tensor.ndim - 1:
            return self._fitted(name, tensor.to(dtype))
        if None in shape or math.prod(shape) != tensor[0].numel():
            raise TrainlibError(
                f"{self._name} cannot score a frame, only tensors: an item of {name!r} has the "
                f"shape {shape}, as a window does, and a row gives {list(tensor.shape[1:])}"
            )
        return tensor.reshape(len(tensor), *shape).to(dtype, copy=True)

    def _why_no_frame(self) -> str | None:
        if lacking := [name for name in self._inputs if name not in self._fields]:
            return (
                f"it knows no columns for {listed(lacking)}. The model was not trained on "
                "ArrayDataset.from_frame, or a transform or the batch map has changed them. For a "
                "table, do that work inside the model, as TableEncoder does, and export again"
            )
        shapes = [each["shape"] for each in self._outputs]
        widths = [length for length in shapes[0][1:] if length != 1]
        if len(shapes) > 1 or shapes[0][:1] != [None] or len(widths) > 1 or None in widths:
            return f"forward gives the shapes {shapes}, and not one row of numbers for each item"
        if self._prediction["output"] is None:
            return (
                "it does not know what its output stands for; export it again with "
                'output="logits", "probabilities" or "values"'
            )
        return None


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
