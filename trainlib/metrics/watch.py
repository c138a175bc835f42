"""Follow the tensors through one call of the user's code, to find mistakes that torch lets pass.

The call is one that would be made in any case, such as a run's first `loss`. So to watch it costs
no forward pass, and leaves no mark.
"""

import math
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from trainlib.distributed.gather import gather
from trainlib.errors import listed
from trainlib.metrics.loss_functions import ELEMENTWISE, REGRESSION
from trainlib.utils.tree import leaves

T = TypeVar("T")

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)

# Operations by name, without the underscores of `__sub__` and `sub_`.
_DIFFERENCES = {"sub", "rsub", "isub", "subtract", "dist", "pairwise_distance"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub"}
_CASTS_AND_SCALINGS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "as_tensor"),
    *("view", "view_as", "reshape", "reshape_as", "squeeze", "unsqueeze", "flatten", "getitem"),
    *("expand", "expand_as", "contiguous", "clone", "detach", "cpu", "cuda", "pin_memory"),
    *("mul", "rmul", "div", "truediv", "log", "log1p", "sqrt", *_SUMS),
}
_ON_MATRICES = {
    *("cross_entropy", "nll_loss", "softmax", "log_softmax", "logsumexp", "linear", "matmul"),
    *("diag", "diagonal", "fill_diagonal", "triu", "tril", "mm", "bmm", "einsum"),
    *("min", "amin", "argmin", "argmax", "topk", "sort", "argsort", "any", "cumsum"),
}


class TargetError(ValueError):
    """An output is set against a field whose shape or meaning does not suit it."""


class Text(NamedTuple):
    """A field that holds the class numbers of text, and the first few of those classes."""

    field: object
    classes: Sequence[object]


class Origin(NamedTuple):
    """What a tensor was computed from. An *output* comes from both fields and weights.

    Attributes:
        text: It is this field, at most cast, reshaped or scaled.
        pairings: For each doubtful broadcast that it comes from, the error's message.
        is_error: It has an error for each item or element, with no weight: one of torch's losses
            with no reduction, or the difference of an output and a field, or its square or size.
        is_sum: It is such errors, or a loss of torch's, summed over the items.
    """

    fields: bool = False
    weights: bool = False
    is_probability: bool = False
    pairings: frozenset[str] = frozenset()
    text: Text | None = None
    is_sum: bool = False
    is_error: bool = False

    @property
    def is_output(self) -> bool:
        return self.fields and self.weights

    @property
    def is_field(self) -> bool:
        return self.fields and not self.weights


FIELD, OUTPUT = Origin(fields=True), Origin(fields=True, weights=True)


class Watch(TorchFunctionMode):
    """Refuses an output that is broadcast against a field, and text as a regression's target.

    Attributes:
        items: Those of the batch, if they are known.
        gave_sum: Whether a call has returned a loss that was summed over the items.
        left_torch: The tensors that have become NumPy arrays, and so cannot be followed.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        self.items: int | None = None
        self.gave_sum = False
        self.left_torch: list[Tensor] = []
        self._model = model
        self._has_gathered = False
        self._origins = WeakIdKeyDictionary()
        self._doubts: dict[str, int] = {}  # By message, the number of pairs of items.

    def mark(self, value: object, origin: Origin) -> None:
        """Give an origin to those tensors in `value` that are not known to hold text."""
        for tensor in _tensors(leaves(value)):
            if self._origin(tensor).text is None:
                self._origins[tensor] = origin

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`function(*args, **kwargs)`, unless it makes one of the mistakes."""
        with _special_modules_hidden(self._model), self:
            result = function(*args, **kwargs)
        if self._doubts:
            raise TargetError(next(iter(self._doubts)))
        self.gave_sum |= isinstance(result, Tensor) and self._origin(result).is_sum
        if self.gave_sum and self._has_gathered:
            raise TargetError(
                "the loss is a sum and uses gather, so it may cover this process's items or those "
                "of all; return a mean"
            )
        return result

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        operands = _tensors([*args, *kwargs.values()])
        if len(operands) > 1 and (func in ELEMENTWISE or name in _DIFFERENCES):
            self._check_target(func, *operands[:2])  # First, since torch would warn.
            if func is F.binary_cross_entropy_with_logits and kwargs.get("reduction") != "none":
                _check_binary(operands[1], kwargs.get("weight"))
        if func is F.cross_entropy and operands[0].shape[1:] == (1,) and len(operands[0]) > 1:
            raise TargetError(
                f"cross entropy has one logit for each item{_place()}, and is then always 0; "
                "give it a logit for each class, or use binary_cross_entropy_with_logits"
            )
        if name in ("numpy", "array") and operands:
            self.left_torch.append(operands[0])
        result = func(*args, **kwargs)
        if func is gather:  # A loss may now have a row for each item of all ranks.
            self.items, self._has_gathered = self.items and math.gcd(self.items, len(result)), True
        if results := _tensors([args[0] if name == "setitem" else result]):
            origin = self._origin_of_result(name, operands, results[0])
            if func is _call_hidden:
                origin = origin._replace(weights=True)
            elif kwargs.get("reduction") == "sum":
                origin = origin._replace(is_sum=self._is_over_items(operands, kwargs))
            elif kwargs.get("reduction") == "none":
                origin = origin._replace(is_error=self._is_over_items(operands, kwargs))
            elif operands:
                origin = self._with_errors_followed(origin, name, args, operands, results[0])
            for each in results:
                if not isinstance(each, nn.Parameter):
                    self._origins[each] = origin
        return result

    def _origin(self, tensor: Tensor) -> Origin:
        if (known := self._origins.get(tensor)) is not None:
            return known  # type: ignore[no-any-return]
        if isinstance(tensor, nn.Parameter):
            return Origin(weights=True)
        return Origin() if tensor.is_leaf else OUTPUT  # Compiled code, say, has made it.

    def _origin_of_result(self, name: str, operands: list[Tensor], result: Tensor) -> Origin:
        origins = list(map(self._origin, operands))
        self._dismiss_doubts(name, operands, origins)
        pairings = {message for each in origins for message in each.pairings}
        pairings.update(self._new_doubts(operands, origins, result))
        of_batch = [each for each in origins if each.fields]
        weights = any(each.weights for each in origins)
        # Class numbers that index a table give that table's values, which may well be numbers.
        is_same = name in _CASTS_AND_SCALINGS and (name != "getitem" or origins[0].fields)
        is_like_other = name == "to" or name.endswith("_as")  # That one only lends dtype or shape.
        if is_like_other and origins:
            return origins[0]
        return Origin(
            bool(of_batch),
            weights,
            name in ("sigmoid", "softmax") or (is_same and any(o.is_probability for o in origins)),
            frozenset(pairings),
            of_batch[0].text if is_same and of_batch and not weights else None,
            name in _SUMS and any(each.is_sum for each in origins),
        )

    def _with_errors_followed(
        self, origin: Origin, name: str, args: Sequence[Any], operands: list[Tensor], result: Tensor
    ) -> Origin:
        """Follow a sum that is written by hand. Any weight or divisor may make a mean of it."""
        first, *others = map(self._origin, operands)
        if name in ("sub", "rsub") and others and self._is_over_items([result], {}, origin):
            return origin._replace(is_error=first.is_field or others[0].is_field)
        if others:
            return origin
        if name == "sum" and first.is_error:
            has_items = result.shape[:1] == operands[0].shape[:1]
            return origin._replace(is_error=has_items, is_sum=not result.ndim)
        is_halved = name in ("mul", "rmul") and self.items != 2 and args[1:] in ((0.5,), (-0.5,))
        if is_halved or name == "neg":
            return origin._replace(is_error=first.is_error, is_sum=first.is_sum)
        return origin._replace(is_error=first.is_error and name in ("pow", "square", "abs"))

    def _is_over_items(
        self, operands: list[Tensor], kwargs: Mapping[str, Any], origin: Origin | None = None
    ) -> bool:
        """Weights that come with the batch may add up to 1, and so make a mean of a sum."""
        output, weight = operands[0], kwargs.get("weight")
        if not self.items or (weight is not None and self._origin(weight).fields):
            return False
        has_items = not output.is_nested and output.ndim > 0 and not len(output) % self.items
        return has_items and (origin or self._origin(output)).is_output

    def _check_target(self, func: Callable[..., Any], one: Tensor, other: Tensor) -> None:
        if func in ELEMENTWISE and pairs_all_items(one, other):
            raise TargetError(_broadcast_message(one, other))
        is_binary = func in ELEMENTWISE and func not in REGRESSION
        for output, target in ((one, other), (other, one)):
            origin, text = self._origin(output), self._origin(target).text
            if text is None or not origin.is_output or not output.is_floating_point():
                continue
            # A probability may be set against two classes, as in a Brier score.
            if len(text.classes) > 2 or not (is_binary or origin.is_probability):
                raise TargetError(
                    f"the field {text.field!r} holds text ({listed(text.classes, 4)}), which was "
                    f"numbered as classes, and is the target of a loss for numbers{_place()}; "
                    "convert the text to numbers, or use a loss for classes, such as cross entropy"
                )

    def _new_doubts(
        self, operands: list[Tensor], origins: list[Origin], result: Tensor
    ) -> Iterator[str]:
        if len(operands) > 3:  # No elementwise operation has more.
            return
        for (one, its), (other, others) in permutations(zip(operands, origins, strict=True), 2):
            is_doubtful = its.is_output and others.is_field and pairs_all_items(one, other)
            if is_doubtful and result.shape == _broadcast_shape(one, other):
                self._doubts[message := _broadcast_message(one, other)] = len(one) ** 2
                yield message

    def _dismiss_doubts(self, name: str, operands: list[Tensor], origins: list[Origin]) -> None:
        """The pairs are meant if they go on to be used as a matrix, as in a contrastive loss."""
        for tensor, origin in zip(operands, origins, strict=True):
            for message in origin.pairings & self._doubts.keys():
                meets_matrix = any(
                    each.shape == tensor.shape and not theirs.pairings
                    for each, theirs in zip(operands, origins, strict=True)
                )
                is_matrix = tensor.ndim > 1 and tensor.numel() >= self._doubts[message]
                if is_matrix and (name in _ON_MATRICES or meets_matrix):
                    del self._doubts[message]


def differ_by_unit_axes(one: object, other: object) -> bool:
    """Whether they are tensors such as `(N, 1)` and `(N,)`, or `(N, 1, H, W)` and `(N, H, W)`."""
    if not isinstance(one, Tensor) or not isinstance(other, Tensor) or one.ndim == other.ndim:
        return False
    if one.is_nested or other.is_nested or one.shape[:1] != other.shape[:1]:
        return False
    return [n for n in one.shape if n != 1] == [n for n in other.shape if n != 1]


def pairs_all_items(one: object, other: object) -> bool:
    """Whether they hold the same items, and broadcasting would set each against all the others."""
    return isinstance(one, Tensor) and differ_by_unit_axes(one, other) and len(one) > 1


def unwatched(function: Callable[[], T]) -> T:
    """`function()`, hidden from a `Watch` that is looking on."""
    if not has_torch_function((function,)):
        return function()
    result: T = handle_torch_function(function, ())
    return result


def _check_binary(target: Tensor, weight: object) -> None:
    """torch takes any target with logits, and the loss then falls without end."""
    if weight is None and (outside := target[(target < -1e-3) | (target > 1.001)]).numel():
        raise TargetError(
            f"binary cross entropy has the target {outside[0].item():g}{_place()}, but takes only "
            "values from 0 to 1; map two classes to those, or use cross entropy for more"
        )


def _broadcast_shape(one: Tensor, other: Tensor) -> tuple[int, ...]:
    rank = max(one.ndim, other.ndim)
    return tuple(map(max, *((1,) * (rank - each.ndim) + each.shape for each in (one, other))))


def _broadcast_message(one: Tensor, other: Tensor) -> str:
    return (
        f"an output of shape {tuple(one.shape)} is broadcast against a field of shape "
        f"{tuple(other.shape)}{_place()}, which pairs every item with every other; give both one "
        "shape, with squeeze(1) say. If all pairs are meant, write a[:, None] and b[None]"
    )


def _place() -> str:
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_LIBRARIES)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def _tensors(values: Iterable[object]) -> list[Tensor]:
    """The tensors among these, and in those of them that are lists or tuples."""
    flat = (each for v in values for each in (v if isinstance(v, list | tuple) else (v,)))
    return [each for each in flat if isinstance(each, Tensor)]


@contextmanager
def _special_modules_hidden(root: nn.Module | None) -> Iterator[None]:
    """A block in which a watch sees a call of such a module as one operation.

    Under any torch function mode, attention leaves its fast path and so rounds otherwise, and a
    compiled module compiles again.
    """
    with ExitStack() as stack:
        waiting = [] if root is None else [root]
        for module in waiting:
            own = vars(module)
            if "forward" in own:  # As on a compiled module.
                stack.callback(own.update, forward=own["forward"])
            elif isinstance(module, _FAST_PATHS) and not module.training:
                stack.callback(own.pop, "forward")
            else:
                waiting += module.children()
                continue
            own["forward"] = _hidden(module.forward)
        yield


def _hidden(forward: Callable[..., Any]) -> Callable[..., Any]:
    def hidden_forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not has_torch_function((forward,)):
            return forward(*args, **kwargs)
        return handle_torch_function(_call_hidden, (), forward, *args, **kwargs)

    return hidden_forward


def _call_hidden(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
