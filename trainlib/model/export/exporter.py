"""Write an estimator to a file that runs without trainlib, and check the file before it counts."""

import inspect
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.attributes.copying import copy_module
from trainlib.errors import TrainlibError, check_choice, listed, logger, optional_import
from trainlib.model.export.branches import ValueReads, is_in_torch, sizes_on_other_branches
from trainlib.storage.local import retry_rename
from trainlib.storage.owners import scratch_directory
from trainlib.utils.arguments import arguments_of
from trainlib.utils.rng import seeded
from trainlib.utils.torch_compat import remove_compiled_wrappers, uncompiled_name
from trainlib.utils.tree import children, leaves, map_tensors, to_cpu

Inputs = tuple[Any, ...]
Runner = Callable[..., Any]
Metadata = dict[str, str]
Written = tuple[Runner, list[int]]
"""The file as it loads, and further batch sizes at which it may be wrong."""

_TRACED_SIZE = 3  # torch would take a size of 1 for a constant.
_CHECKED_SIZES = (1, 2, 5)
_LARGE_SIZE = 131  # For a trace that does not say which sizes it has assumed.
_MOST_CHECKED_VALUES = 2**24  # In the inputs of a batch that is larger still.
_TALKATIVE = ("torch.onnx", "onnxscript", "torch.fx.experimental.symbolic_shapes")
_EXTRAS = {".onnx": ("onnx", "onnxscript", "onnxruntime"), ".safetensors": ("safetensors",)}


def export(
    estimator: nn.Module, path: Path, batch: Mapping[str, Any], about: Mapping[str, object]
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
                _write_program(estimator, draft, batch, metadata)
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
    estimator: nn.Module, path: Path, batch: Mapping[str, Any], metadata: Metadata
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
        adapter, inputs = _adapter(model, arguments, list(given)), tuple(given.values())
        cases = _cases(adapter, inputs)
        is_random = _difference(_call(adapter, inputs, seed=1), cases[0][1]) is not None
    try:
        example = _resized(inputs, _TRACED_SIZE)
        run, sizes = _WRITERS[path.suffix](adapter, example, inputs, path, metadata)
        _refuse_unchecked(inputs, sizes)
    except OSError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise TrainlibError(
            f"cannot export {type(estimator).__name__} to {path.suffix}: {reason}. forward must "
            "take any batch size and not branch on tensors' values; .safetensors needs neither"
        ) from error
    shapes_only = is_random and path.suffix == ".onnx"
    if shapes_only:
        logger.info("forward draws random numbers, so only the shapes of its output are checked")
    with torch.compiler.set_stance("force_eager"):
        cases += _resized_cases(adapter, inputs, sizes)
    _check(run, cases, shapes_only, path)


def _refuse_unchecked(inputs: Inputs, sizes: list[int]) -> None:
    per_item = sum(each.numel() for each in _tensors(inputs)) // (_batch_size(inputs) or 1)
    for size in sizes:
        if size > _LARGE_SIZE and size * per_item > _MOST_CHECKED_VALUES:
            raise ValueError(f"it takes another branch at {size} items, too many to check")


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


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def _tensors_only(value: Any) -> Any:
    """The tensors in `value`, in plain dicts, lists and tuples, which every loader knows."""
    contents = children(value)
    if contents is None:
        return value
    kept = {key: _tensors_only(child) for key, child in contents.items() if _tensors(child)}
    if isinstance(value, list | tuple):
        return list(kept.values()) if isinstance(value, list) else tuple(kept.values())
    return kept


def _adapter(model: nn.Module, arguments: Mapping[str, Any], names: Sequence[str]) -> nn.Module:
    """`model` with the parameters `names`. Arguments that are not tensors become constants."""

    def forward(self: Any, *inputs: Any) -> Any:
        tensors = iter(_tensors(inputs))
        return _tensors_only(self.model(**map_tensors(lambda _: next(tensors), arguments)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *names)]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    adapter: nn.Module = type("Exported", (nn.Module,), {"forward": forward})().eval()
    adapter.model = model
    return adapter


def _batch_size(inputs: Inputs) -> int | None:
    return next((len(tensor) for tensor in _tensors(inputs) if tensor.ndim), None)


def _has_items(tensor: Tensor, inputs: Inputs) -> bool:
    return tensor.ndim > 0 and len(tensor) == _batch_size(inputs)


def _resized(inputs: Inputs, size: int) -> Inputs:
    """New tensors throughout: one tensor passed for two inputs would be traced as one input."""

    def resize(tensor: Tensor) -> Tensor:
        if _has_items(tensor, inputs):
            return tensor[torch.arange(size) % len(tensor)].contiguous()
        return tensor.clone()

    return tuple(map_tensors(resize, inputs))


def _call(run: Runner, inputs: Inputs, seed: int = 0) -> Any:
    with seeded(seed):
        return run(*to_cpu(inputs))


def _cases(adapter: nn.Module, inputs: Inputs) -> list[tuple[Inputs, Any]]:
    """Inputs and the estimator's outputs: the batch as given, then at other sizes."""
    if _batch_size(inputs) == 0:
        raise ValueError("the example batch is empty; export needs at least one item")
    cases = [(inputs, _call(adapter, inputs))]
    if not _tensors(cases[0][1]):
        raise ValueError(f"forward must return tensors to be exported, not {cases[0][1]!r}")
    return cases + _resized_cases(adapter, inputs, _CHECKED_SIZES)


def _resized_cases(
    adapter: nn.Module, inputs: Inputs, sizes: Sequence[int]
) -> list[tuple[Inputs, Any]]:
    cases = []
    for size in sizes:
        with suppress(Exception):  # The file need not take a size that the estimator refuses.
            resized = _resized(inputs, size)
            cases.append((resized, _call(adapter, resized)))
    return cases


def _check(run: Runner, cases: list[tuple[Inputs, Any]], shapes_only: bool, path: Path) -> None:
    for inputs, expected in cases:
        size = _batch_size(inputs)
        try:
            found = _call(run, inputs)
            if size == 1:  # squeeze() drops the batch's dimension in the estimator alone.
                found, expected = map_tensors(torch.squeeze, (found, expected))
            if shapes_only:
                found, expected = map_tensors(torch.zeros_like, (found, expected))
            fault = _difference(found, expected)
        except Exception as error:
            fault = str(error).strip().rpartition("\n")[2][:300]
        if fault is not None:
            raise TrainlibError(
                f"{path.name} was not written: on a batch of {size} it does not match the "
                f"estimator ({fault}). Keep Python numbers and branches that depend on the batch "
                "out of forward, or try another format"
            )


def _difference(found: Any, expected: Any) -> str | None:
    ours, theirs = _tensors(found), _tensors(expected)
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
    adapter: nn.Module, example: Inputs, given: Inputs, axis: Any = torch.export.Dim.DYNAMIC
) -> torch.export.ExportedProgram:
    shapes: Any = torch.export.ShapesCollection()
    for tensor, original in zip(_tensors(example), _tensors(given), strict=True):
        if _has_items(original, given):
            shapes[tensor] = {0: axis}
    return torch.export.export(adapter, example, dynamic_shapes=shapes, strict=False)


def _write_pt2(
    adapter: nn.Module, example: Inputs, given: Inputs, path: Path, metadata: Metadata
) -> Written:
    with _quiet():
        program = _program(adapter, example, given)
        sizes = sizes_on_other_branches(program) or []
        program.example_inputs = None  # Or the file would hold the user's data.
        torch.export.save(program, path, extra_files=metadata)
        return torch.export.load(path).module(), sizes


def _write_onnx(
    adapter: nn.Module, example: Inputs, given: Inputs, path: Path, metadata: Metadata
) -> Written:
    with _quiet():
        output = _call(adapter, example)
        names = _names(dict(zip(inspect.signature(adapter.forward).parameters, given, strict=True)))
        outputs = _names(output if isinstance(output, dict) else {"output": output})
        outputs = [f"output_{name}" if name in names else name for name in outputs]
        traced = _program(adapter, example, given)
        sizes = sizes_on_other_branches(traced) or []  # ONNX drops the assertions that they break.
        program: Any = torch.onnx.export(
            traced, input_names=names, output_names=outputs, verbose=False
        )
        axes = [axis for value in program.model.graph.inputs for axis in value.shape]
        program.rename_axes({axis: "batch" for axis in axes if not isinstance(axis, int)})
        program.model.metadata_props.update(metadata)
        program.save(path)
    runtime = optional_import("onnxruntime", "exporting to .onnx")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(*inputs: Any) -> list[Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, _tensors(inputs), strict=True)}
        return [torch.as_tensor(array) for array in session.run(None, feed)]

    return run, sizes


def _names(contents: Mapping[Any, Any], prefix: str = "") -> list[str]:
    """A flat name for each tensor: `inputs`, or `inputs_0` and `inputs_mask` where they nest."""
    names = []
    for key, value in contents.items():
        inner = children(value)
        names += [f"{prefix}{key}"] if inner is None else _names(inner, f"{prefix}{key}_")
    return names


def _write_pt(
    adapter: nn.Module, example: Inputs, given: Inputs, path: Path, metadata: Metadata
) -> Written:
    with _quiet() as caught:
        with ValueReads(example) as reads:
            traced = torch.jit.trace(adapter, example, strict=False, check_trace=False)
        if reads.place is not None:
            raise ValueError(f"{reads.place} turns a value from the batch into a constant")
        torch.jit.save(torch.jit.freeze(traced), path, metadata)
        loaded: Runner = torch.jit.load(path)
    # The tracer keeps no conditions on the batch size, so torch.export is asked for them.
    sizes: list[int] | None = [_LARGE_SIZE]
    with _quiet(), redirect_stderr(StringIO()), suppress(Exception):
        sizes = sizes_on_other_branches(_program(adapter, example, given, torch.export.Dim.AUTO))
    for each in caught if sizes is None and _batch_size(given) else ():
        if each.category.__name__ == "TracerWarning" and not is_in_torch(each.filename):
            raise ValueError(f"{each.filename}:{each.lineno} turns the batch size into a constant")
    return loaded, [_LARGE_SIZE] if sizes is None else sizes


_WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx, ".pt": _write_pt}
