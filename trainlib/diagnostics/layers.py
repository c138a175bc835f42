"""The table of a model's layers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.estimator import is_metric_object
from trainlib.utils.tree import leaves

_MOST_ROWS = 40


def shown_layers(root: nn.Module) -> dict[str, nn.Module]:
    """By name, the submodules at the greatest depth at which they fit in a table."""
    layers = _inner_layers({"": root})
    while (deeper := _inner_layers(layers)) != layers and len(deeper) <= _MOST_ROWS:
        layers = deeper
    return layers


def _inner_layers(layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    inner = {}
    for name, module in layers.items():
        children = {} if is_metric_object(module) else dict(module.named_children())
        is_empty_container = isinstance(module, nn.ModuleList | nn.ModuleDict) and not children
        if not children and not is_empty_container:
            inner[name] = module
        inner.update({f"{name}.{key}".lstrip("."): each for key, each in children.items()})
    return inner


@contextmanager
def output_shapes(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, str]]:
    """Gives, by name, the shape of the first tensor that each layer puts out in the block."""
    shapes: dict[str, str] = {}

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensors = [each for each in leaves(output) if isinstance(each, Tensor)]
        if tensors and not tensors[0].is_nested:
            shapes.setdefault(name, str(tuple(tensors[0].shape)))

    with ExitStack() as hooks:
        for name, module in layers.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield shapes


def layer_rows(
    root: nn.Module, shapes: Mapping[str, str], holders: Mapping[Tensor, str]
) -> list[list[str]]:
    """`holders` names each parameter's optimizer. A shared parameter counts in its first row."""
    rows = [["layer", "type", "output", "trainable", "frozen", "optimizer"]]
    left = {p: name for name, p in root.named_parameters() if not nn.parameter.is_lazy(p)}

    def add(name: str, kind: str, parameters: list[nn.Parameter]) -> None:
        trainable = [each for each in parameters if each.requires_grad]
        count = sum(each.numel() for each in trainable)
        counts = count, sum(each.numel() for each in parameters) - count
        held_by = ", ".join(dict.fromkeys(holders.get(each, "none") for each in trainable))
        rows.append(
            [name, kind, shapes.get(name, ""), *(f"{n:,}" if n else "" for n in counts), held_by]
        )

    total = list(left)
    for name, module in shown_layers(root).items():
        own = [each for each in module.parameters() if left.pop(each, None) is not None]
        add(name or type(root).__name__, type(module).__name__, own)
    for parameter, name in left.items():
        add(name, "Parameter", [parameter])
    add("total", "", total)
    return rows
