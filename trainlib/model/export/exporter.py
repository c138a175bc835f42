"""Write an estimator to a file that runs without trainlib, and check the file before it counts."""

import inspect
import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.attributes.copying import copy_module
from trainlib.errors import TrainlibError, check_choice, listed, logger, optional_import
from trainlib.model.export.branches import ValueReads, is_in_torch, sizes_on_other_branches
from trainlib.model.export.example import (
    DynamicAxes,
    Example,
    Inputs,
    Lengths,
    filled,
    named_tensors,
    tensors_in,
)
from trainlib.model.export.metadata import KEYS, Metadata
from trainlib.storage.local import retry_rename
from trainlib.storage.owners import scratch_directory
from trainlib.utils.arguments import arguments_of
from trainlib.utils.rng import seeded
from trainlib.utils.torch_compat import (
    remove_compiled_wrappers,
    rnns_traced_as_loops,
    uncompiled_name,
)
from trainlib.utils.tree import children, map_tensors, to_cpu

Runner = Callable[..., Any]
Written = tuple[Runner, list[int]]
"""The file as it loads, and further sizes at which it may be wrong."""
Case = tuple[Lengths, Any]
"""The lengths to which the example is resized, and the estimator's output for it."""

_CHECKED_SIZES = (1, 2, 5)
_LARGE_SIZE = 131  # For a trace that does not say which sizes it has assumed.
_MOST_CHECKED_VALUES = 2**24  # In the inputs of a batch that is larger still.
_TALKATIVE = ("torch.onnx", "onnxscript", "torch.fx.experimental.symbolic_shapes")
_EXTRAS = {".onnx": ("onnx", "onnxscript", "onnxruntime"), ".safetensors": ("safetensors",)}


def export(
    estimator: nn.Module,
    path: Path,
    batch: Mapping[str, Any],
    about: Mapping[str, object],
    dynamic_axes: DynamicAxes | None,
) -> None:
    """Afterwards `path` holds a checked file, or is as it was.

    Each entry of `about` that is not empty goes into the metadata.
    """
    metadata = {key: json.dumps(value) for key, value in about.items() if value}
    check_choice(f"the suffix of {path.name!r}", path.suffix, (*_WRITERS, ".safetensors"))
    for package in _EXTRAS.get(path.suffix, ()):
        optional_import(package, f"exporting to {path.suffix}")
    if path.is_dir():
        raise ValueError(f"{path} is a directory; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_directory(".export", path.parent) as directory:
        draft = directory / path.name
        if path.suffix == ".safetensors":
            _write_weights(estimator, draft, metadata)
        else:
            with seeded(0), torch.no_grad(), torch.autocast("cpu", enabled=False):
                _write_program(estimator, draft, batch, metadata, dynamic_axes)
        # An ONNX model over 2 GB has its weights beside it, and they go first.
        for file in sorted(draft.parent.iterdir(), key=draft.__eq__):
            retry_rename(partial(os.replace, file, path.with_name(file.name)))


def _write_weights(estimator: nn.Module, path: Path, metadata: Metadata) -> None:
    state = {uncompiled_name(key): value for key, value in estimator.state_dict().items()}
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(
            f"safetensors holds only tensors, but the state dict also has {listed(others)}; "
            "ship a checkpoint's weights.pt instead"
        )
    # Copies, because the format refuses tied weights.
    state = {key: value.contiguous() for key, value in to_cpu(state).items()}
    safetensors = optional_import("safetensors.torch", "exporting to .safetensors")
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes a file that only its owner may read.
    safetensors.save_file(state, path, metadata={"format": "pt", **metadata})
    with suppress(OSError):  # Some mounts have no modes.
        path.chmod(usual_mode)
    torch.testing.assert_close(safetensors.load_file(path), state, rtol=0, atol=0, equal_nan=True)


def _write_program(
    estimator: nn.Module,
    path: Path,
    batch: Mapping[str, Any],
    metadata: Metadata,
    dynamic_axes: DynamicAxes | None,
) -> None:
    with torch.compiler.set_stance("force_eager"):
        model = _copy_on_cpu(estimator)
        arguments = _arguments(model, batch)
        given = _tensors_only(arguments)
        if not given:
            raise ValueError(
                f"forward takes no tensor from a batch with the keys {listed(batch)}; "
                "pass a batch that has forward's arguments"
            )
        adapter, example = _adapter(model, arguments, list(given)), Example(given, dynamic_axes)
        cases = _cases(adapter, example)
        is_random = _difference(_call(adapter, example.inputs, seed=1), cases[0][1]) is not None
    metadata = {**metadata, "signature": json.dumps(_signature(example, cases))}
    try:
        has_rnn = any(isinstance(each, nn.LSTM | nn.GRU) for each in model.modules())
        with rnns_traced_as_loops() if has_rnn and example.free_axes else nullcontext():
            run, sizes = _WRITERS[path.suffix](adapter, example, path, metadata)
        _refuse_unchecked(example, sizes)
    except OSError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        if example.batch_size != 1:
            reason += ". If the example is one item, pass a batch, as data.batch([0]) gives"
        raise TrainlibError(
            f"cannot export {type(estimator).__name__} to {path.suffix}: {reason}. forward must "
            f"take any batch size{' and any length on dynamic_axes' * bool(example.free_axes)}, "
            "and not branch on tensors' values; .safetensors needs neither"
        ) from error
    shapes_only = is_random and path.suffix == ".onnx"
    if shapes_only:
        logger.info("forward draws random numbers, so only the shapes of its output are checked")
    with torch.compiler.set_stance("force_eager"):
        cases += _resized_cases(adapter, example, sizes) if sizes else []
    _check(run, example, cases, shapes_only, path)


def _signature(example: Example, cases: list[Case]) -> dict[str, Any]:
    """Describe the inputs and outputs. An axis whose length may vary has None for its length."""
    varied = {*example.batch_axes, *example.free_axes}
    inputs = {
        name: {
            "shape": [None if (name, at) in varied else n for at, n in enumerate(tensor.shape)],
            "dtype": str(tensor.dtype).removeprefix("torch."),
        }
        for name, tensor in example.tensors.items()
    }
    outputs = []
    for tensors in zip(*(tensors_in(output) for _, output in cases), strict=False):
        rank = max(each.ndim for each in tensors)  # squeeze() gives one item a dimension less.
        by_axis = zip(*(each.shape for each in tensors if each.ndim == rank), strict=True)
        outputs.append({"shape": [each[0] if len(set(each)) == 1 else None for each in by_axis]})
    # As a Python literal, since JSON knows neither tuples nor keys that are numbers.
    nesting = dict(zip(example.names, example.inputs, strict=True)), cases[0][1]
    return {
        "inputs": inputs,
        "outputs": outputs,
        "nesting": repr(map_tensors(lambda _: 0, nesting)),
    }


def _refuse_unchecked(example: Example, sizes: list[int]) -> None:
    for lengths in example.variations(sizes):
        is_large = any(size > _LARGE_SIZE and size in lengths.values() for size in sizes)
        if is_large and example.count_values(lengths) > _MOST_CHECKED_VALUES:
            raise ValueError(
                f"it takes another branch on {example.describe(lengths)}, too many to check"
            )


def _copy_on_cpu(estimator: nn.Module) -> nn.Module:
    model = copy_module(estimator)
    remove_compiled_wrappers(model)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                setattr(module, name, value.cpu())
    model.cpu().eval()
    return model.requires_grad_(False)


def _arguments(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that forward takes. One that takes them all is tried without each in turn."""
    wanted = arguments_of(model, "forward")
    arguments: dict[str, Any] = to_cpu(dict(wanted.pick(batch)))
    if not wanted.takes_all:
        return arguments
    expected = _call(lambda given: model(**given), (arguments,))
    for name in [name for name in arguments if name not in wanted.names]:
        fewer = {key: value for key, value in arguments.items() if key != name}
        # `kwargs.get("mask")` may change nothing on this batch and yet matter on the next.
        with suppress(Exception):
            _call(lambda given: model(**given), ({**fewer, name: _Untouchable()},))
            if _difference(_call(lambda given: model(**given), (fewer,)), expected) is None:
                arguments = fewer
    return arguments


class _Untouchable:
    """Takes the place of a tensor, and fails any code that computes with it."""


def _tensors_only(value: Any) -> Any:
    """The tensors in `value`, in plain dicts, lists and tuples, which every loader knows."""
    contents = children(value)
    if contents is None:
        return value
    kept = {key: _tensors_only(child) for key, child in contents.items() if tensors_in(child)}
    if isinstance(value, list | tuple):
        return list(kept.values()) if isinstance(value, list) else tuple(kept.values())
    return kept


def _adapter(model: nn.Module, arguments: Mapping[str, Any], names: Sequence[str]) -> nn.Module:
    """`model` with the parameters `names`. Arguments that are not tensors become constants."""

    def forward(self: Any, *inputs: Any) -> Any:
        return _tensors_only(self.model(**filled(arguments, tensors_in(inputs))))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *names)]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    adapter: nn.Module = type("Exported", (nn.Module,), {"forward": forward})().eval()
    adapter.model = model
    return adapter


def _call(run: Runner, inputs: Inputs, seed: int = 0) -> Any:
    with seeded(seed):
        return run(*to_cpu(inputs))


def _cases(adapter: nn.Module, example: Example) -> list[Case]:
    """Run the estimator on the batch as given, and then at other sizes."""
    cases: list[Case] = [({}, _call(adapter, example.inputs))]
    if not tensors_in(cases[0][1]):
        raise ValueError(f"forward must return tensors to be exported, not {cases[0][1]!r}")
    cases += _resized_cases(adapter, example, _CHECKED_SIZES)
    for axis in example.free_axes:
        own = example.length(axis)
        if all(lengths.get(axis, own) == own for lengths, _ in cases):
            raise ValueError(
                f"forward takes no length but {own} on axis {axis.number} of {axis.tensor!r}; "
                "leave it out of dynamic_axes, or name every axis that must change with it"
            )
    return cases


def _resized_cases(adapter: nn.Module, example: Example, sizes: Sequence[int]) -> list[Case]:
    cases = []
    for lengths in example.variations(sizes):
        with suppress(Exception):  # The file need not take a size that the estimator refuses.
            cases.append((lengths, _call(adapter, example.resized(lengths))))
    return cases


def _check(run: Runner, example: Example, cases: list[Case], shapes_only: bool, path: Path) -> None:
    for lengths, expected in cases:
        try:
            found = _call(run, example.resized(lengths))
            # squeeze() drops a dimension of 1 in the estimator alone.
            if 1 in (example.batch_size, *lengths.values()):
                found, expected = map_tensors(torch.squeeze, (found, expected))
            if shapes_only:
                found, expected = map_tensors(torch.zeros_like, (found, expected))
            fault = _difference(found, expected)
        except Exception as error:
            # torch assumes that no length inside the model is 1, and the file says so if one is.
            if any(
                lengths.get(axis, math.inf) < example.length(axis) for axis in example.free_axes
            ):
                continue
            fault = str(error).strip().rpartition("\n")[2][:300]
        if fault is not None:
            raise TrainlibError(
                f"{path.name} was not written: on {example.describe(lengths)} it does not match "
                f"the estimator ({fault}). Keep Python numbers and branches that depend on the "
                "batch out of forward, or try another format"
            )


def _difference(found: Any, expected: Any) -> str | None:
    ours, theirs = tensors_in(found), tensors_in(expected)
    if (shapes := [tuple(x.shape) for x in ours]) != (wanted := [tuple(x.shape) for x in theirs]):
        return f"its outputs have the shapes {shapes}, not {wanted}"
    for one, other in zip(ours, theirs, strict=True):
        tolerance = 0.0
        if other.is_floating_point() and other.numel():
            # Relative to the largest value: rounding in a sum does not shrink with its result.
            largest = float(other.nan_to_num(0, 0, 0).abs().max())
            tolerance = max(1e-4, 8 * torch.finfo(other.dtype).eps) * largest + 1e-7
        if not torch.allclose(one.to(other.dtype), other, 0, tolerance, equal_nan=True):
            return f"values differ by {(one.double() - other.double()).abs().max():.3g}"
    return None


@contextmanager
def _quiet() -> Iterator[list[warnings.WarningMessage]]:
    """The exporters warn of their own insides, which the user can do nothing about."""
    loggers = {log: log.level for log in map(logging.getLogger, _TALKATIVE)}
    try:
        for log in loggers:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield caught
    finally:
        for log, level in loggers.items():
            log.setLevel(level)


def _program(
    adapter: nn.Module, example: Example, dim: Any = torch.export.Dim.DYNAMIC
) -> torch.export.ExportedProgram:
    shapes: Any = torch.export.ShapesCollection()
    inputs, axes = example.traced(), example.batch_axes + example.free_axes
    for name, tensor in zip(example.tensors, tensors_in(inputs), strict=True):
        shapes[tensor] = {axis.number: dim for axis in axes if axis.tensor == name}
    return torch.export.export(adapter, inputs, dynamic_shapes=shapes, strict=False)


def _write_pt2(adapter: nn.Module, example: Example, path: Path, metadata: Metadata) -> Written:
    with _quiet():
        program = _program(adapter, example)
        sizes = sizes_on_other_branches(program) or []
        program.example_inputs = None  # Or the file would hold the user's data.
        torch.export.save(program, path, extra_files=dict(metadata))
    return open_pt2(path)[0], sizes


def open_pt2(path: Path) -> tuple[Runner, Metadata]:
    metadata = dict.fromkeys(KEYS, "")
    with _quiet():
        run = torch.export.load(path, extra_files=metadata).module()
    return run, {key: text for key, text in metadata.items() if text}


def _write_onnx(adapter: nn.Module, example: Example, path: Path, metadata: Metadata) -> Written:
    with _quiet():
        output, names = _call(adapter, example.traced()), list(example.tensors)
        named = named_tensors(output if isinstance(output, dict) else {"output": output})
        outputs = [f"output_{name}" if name in names else name for name in named]
        traced = _program(adapter, example)
        sizes = sizes_on_other_branches(traced) or []  # ONNX drops the assertions that they break.
        program: Any = torch.onnx.export(
            traced, input_names=names, output_names=outputs, verbose=False
        )
        shapes = {value.name: value.shape for value in program.model.graph.inputs}
        labels = {axis: f"{axis.tensor}_axis_{axis.number}" for axis in example.free_axes}
        labels |= dict.fromkeys(example.batch_axes, "batch")
        program.rename_axes({shapes[name][at]: label for (name, at), label in labels.items()})
        program.model.metadata_props.update(metadata)
        program.save(path)
    return open_onnx(path)[0], sizes


def open_onnx(path: Path) -> tuple[Runner, Metadata]:
    runtime = optional_import("onnxruntime", "an .onnx file")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*inputs: Any) -> list[Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, tensors_in(inputs), strict=True)}
        return [torch.as_tensor(array) for array in session.run(None, feed)]

    return run, session.get_modelmeta().custom_metadata_map


def _write_pt(adapter: nn.Module, example: Example, path: Path, metadata: Metadata) -> Written:
    with _quiet() as caught:
        with ValueReads(inputs := example.traced()) as reads:
            traced = torch.jit.trace(adapter, inputs, strict=False, check_trace=False)
        if reads.place is not None:
            raise ValueError(f"{reads.place} turns a value from the batch into a constant")
        torch.jit.save(torch.jit.freeze(traced), path, dict(metadata))
        loaded: Runner = torch.jit.load(path)
    # The tracer keeps no conditions on the batch size, so torch.export is asked for them.
    sizes: list[int] | None = [_LARGE_SIZE]
    with _quiet(), redirect_stderr(StringIO()), suppress(Exception):
        sizes = sizes_on_other_branches(_program(adapter, example, torch.export.Dim.AUTO))
    for each in caught if sizes is None and example.batch_size else ():
        if each.category.__name__ == "TracerWarning" and not is_in_torch(each.filename):
            raise ValueError(f"{each.filename}:{each.lineno} turns the batch size into a constant")
    return loaded, [_LARGE_SIZE] if sizes is None else sizes


_WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx, ".pt": _write_pt}
