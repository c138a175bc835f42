"""An exponential moving average (EMA) of the weights."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainlib.attributes.copying import copy_module
from trainlib.attributes.preserve import preserve_module_state
from trainlib.checkpoint.loading import Omitted
from trainlib.distributed.strategy import Strategy
from trainlib.errors import check_number
from trainlib.estimator import Estimator, modes_kept
from trainlib.model.weights.module import ModuleWeights
from trainlib.utils import torch_compat
from trainlib.utils.arguments import overrides
from trainlib.utils.devices import is_dense
from trainlib.utils.tree import HALF_DTYPES

_AVERAGED = (torch.float32, torch.float64)  # Float8 holds the codes of quantised weights.


class EMA:
    """Shadow values, in float32 at least, of the parameters that train and of the buffers.

    The averaged model is the estimator with these in place of its own. A buffer of integers is
    as the latest step left it. Frozen parameters have no shadow until they first train.
    """

    def __init__(
        self, estimator: Estimator[Any], decay: float | Callable[[int], float], strategy: Strategy
    ) -> None:
        strategy.require("ema")
        self._estimator = estimator
        self._weights = ModuleWeights(estimator, strategy)
        self._decay = decay
        self._shadows: dict[Tensor, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._view: _View | None = None
        self.before_step()
        self._copy_buffers()

    def before_step(self) -> None:
        """Start a shadow for each parameter that has been added, built or unfrozen."""
        shadows: dict[Tensor, Tensor] = {}
        for parameter in filter(_can_average, self._estimator.parameters()):
            shadow = self._shadows.get(parameter)
            if shadow is not None and shadow.shape == parameter.shape:
                shadows[parameter] = shadow
            elif parameter.requires_grad or parameter.grad is not None:
                shadows[parameter] = _shadow_of(parameter, parameter)
        self._shadows = shadows

    @torch.no_grad()
    def update(self, steps_before: int) -> None:
        decay = self._decay
        if callable(decay):
            decay = check_number(f"ema_decay({steps_before})", decay(steps_before), below=1)
        if shadows := self._shadows:
            trained = [
                p if p.dtype == each.dtype else p.to(each.dtype) for p, each in shadows.items()
            ]
            torch_compat.foreach_lerp_(list(shadows.values()), trained, 1 - decay)
        self._average_buffers(1 - decay)
        self._refresh_view()

    def _copy_buffers(self) -> None:
        self._buffers = {name: _copy_of(each) for name, each in self._live_buffers().items()}

    def _average_buffers(self, weight: float) -> None:
        before, self._buffers = self._buffers, {}
        statistics, counts = [], []
        for name, live in self._live_buffers().items():
            own = before.get(name)
            if own is None or own.shape != live.shape or own.dtype != _shadow_dtype(live):
                own = _copy_of(live)
            elif own.dtype not in _AVERAGED or not is_dense(live):
                counts.append((own, live))
            elif name.endswith(("running_mean", "running_var")):  # Most buffers, and all finite.
                statistics.append((own, live.to(own.dtype)))
            else:  # A mask or a running minimum may be infinite, which has no average.
                averaged = own.lerp(live.to(own.dtype), weight)
                own.copy_(torch.where(averaged.isfinite(), averaged, live))
            self._buffers[name] = own
        if statistics:
            torch_compat.foreach_lerp_(*_unzipped(statistics), weight)
        if counts:
            torch_compat.foreach_copy_(*_unzipped(counts))

    def _live_buffers(self) -> dict[str, Tensor]:
        """Those that are saved. The others are caches, which a fresh model would not be given."""
        if not torch_compat.buffer_tables(self._estimator):
            return {}
        buffers = torch_compat.persistent_buffers(self._estimator)
        return {name: buffer for name, buffer in buffers.items() if not is_lazy(buffer)}

    def _own_values(self) -> dict[Tensor, Tensor]:
        """The averaged model's value of each tensor that it does not share with the estimator."""
        live = self._live_buffers()
        pairs = {live[name]: own for name, own in self._buffers.items() if name in live}
        return {t: own for t, own in (pairs | self._shadows).items() if t.shape == own.shape}

    # Using the averaged model.

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """A block in which the estimator is the averaged model. Afterwards it is as it was."""
        estimator = self._estimator
        with modes_kept(estimator):
            estimator.train()  # It drops what the module has derived from its weights in eval mode.
            values = self._own_values()
            with preserve_module_state(estimator, values):
                with torch.no_grad():
                    for tensor, value in values.items():
                        tensor.copy_(value)
                yield

    @property
    def model(self) -> Estimator[Any]:
        """The averaged model as an estimator of its own. It is made when it is first asked for."""
        if self._view is None or not self._view.fits():
            self._view = _View(self._estimator, self._own_values())
        return self._view.model

    def _refresh_view(self) -> None:
        if self._view is not None and self._view.fits():
            self._view.refresh(self._own_values())

    def after_epoch(self) -> None:
        if self._view is not None and self._view.fits():
            self._view.copy_attributes()

    # Saving. The state is a whole state dict, which loads into the estimator as it is.

    def averages_of(self, weights: list[Tensor]) -> list[Tensor]:
        """For each of the estimator's tensors, the one that the state dict has in its place."""
        values = self._own_values()
        return [values.get(each, each) for each in weights]

    def state_dict(self) -> dict[str, Any]:
        values = self._own_values()
        before = {tensor: tensor.data for tensor in values}
        try:
            for tensor, value in values.items():  # So that the module's own hooks see these.
                tensor.data = value
            return self._weights.state_dict()
        finally:
            for tensor, data in before.items():
                tensor.data = data

    @torch.no_grad()
    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """A layer that the script has added or reshaped since keeps the estimator's values."""
        self._copy_buffers()
        values = self._own_values()
        for key, tensor in self._estimator.state_dict(keep_vars=True).items():
            saved = weights.get(torch_compat.uncompiled_name(key))
            if isinstance(saved, Omitted):  # It was frozen then, and the estimator has been loaded.
                saved = tensor
            if not isinstance(saved, Tensor) or not isinstance(tensor, Tensor):
                continue
            if is_lazy(saved) or is_lazy(tensor) or saved.shape != tensor.shape:
                continue
            if tensor in values:
                values[tensor].copy_(saved)
            elif _can_average(tensor) and not torch.equal(saved.to(tensor.device), tensor):
                self._shadows[tensor] = _shadow_of(tensor, saved)  # It has trained, and is frozen.
        self._refresh_view()


def _can_average(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _shadow_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in HALF_DTYPES else tensor.dtype


def _shadow_of(parameter: Tensor, value: Tensor) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty_like(parameter, dtype=dtype, requires_grad=False).copy_(value.detach())


def _copy_of(buffer: Tensor) -> Tensor:
    return buffer.detach().to(_shadow_dtype(buffer), copy=True)


def _unzipped(pairs: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    return [first for first, _ in pairs], [second for _, second in pairs]


def _tensors_of(root: nn.Module) -> dict[str, Tensor]:
    return dict(root.named_parameters()) | dict(root.named_buffers())


def _rnns(root: nn.Module) -> list[nn.RNNBase]:
    """cuDNN wants the weights of each in one block of memory, which shadows are not."""
    return [each for each in root.modules() if isinstance(each, nn.RNNBase)]


class _View:
    """A copy of the estimator that shares the memory of the shadows and of the frozen weights."""

    def __init__(self, estimator: Estimator[Any], values: Mapping[Tensor, Tensor]) -> None:
        self._estimator = estimator
        self._names = self._current_names()
        # Such a module may cache, or merge an adapter into its weights, when it enters eval mode.
        own_modes = [each for each in estimator.modules() if overrides(each, nn.Module, "train")]
        self._has_own_modes = bool(own_modes)
        apart = [*own_modes, *_rnns(estimator)]
        self._never_shared = {p for each in apart for p in each.parameters(recurse=False)}
        # The links are shared, so that `progress` reads the same in both.
        replaced: dict[int, Any] = {
            id(each._link): each._link
            for each in estimator.modules()
            if isinstance(each, Estimator)
        }
        for parameter in estimator.parameters():
            if not is_lazy(parameter) and parameter not in self._never_shared:
                replaced[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
        self.model = copy_module(estimator, replaced)
        self._shared = set(replaced.values())
        self.model.requires_grad_(False).zero_grad()
        self.model.eval()
        self.refresh(values)

    def _current_names(self) -> list[str]:
        return [name for name, each in _tensors_of(self._estimator).items() if not is_lazy(each)]

    def fits(self) -> bool:
        return self._names == self._current_names()

    @torch.no_grad()
    def refresh(self, values: Mapping[Tensor, Tensor]) -> None:
        with modes_kept(self.model) if self._has_own_modes else nullcontext():
            if self._has_own_modes:
                self.model.train()
            live, own = _tensors_of(self._estimator), _tensors_of(self.model)
            for name in own.keys() & self._names:
                tensor, value = own[name], values.get(live[name], live[name]).detach()
                is_buffer = not isinstance(tensor, nn.Parameter)
                if tensor in self._shared or (is_buffer and live[name] in values):
                    tensor.data = value.to(tensor.device, tensor.dtype)  # A copy only if need be.
                elif tensor.shape == value.shape:
                    tensor.data = value.to(tensor.device, tensor.dtype, copy=True)
            for rnn in _rnns(self.model):
                rnn.flatten_parameters()

    def copy_attributes(self) -> None:
        """Take over what hooks have changed, such as a loss weight that `epoch_step` anneals."""
        for own, trained in zip(self.model.modules(), self._estimator.modules(), strict=False):
            for name, value in vars(trained).items():
                if isinstance(value, int | float | str) and name[0] != "_" and name != "training":
                    vars(own)[name] = value
            if type(trained).get_extra_state is not nn.Module.get_extra_state:
                own.set_extra_state(copy.deepcopy(trained.get_extra_state()))
