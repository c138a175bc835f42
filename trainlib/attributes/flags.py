"""Train and eval modes and `requires_grad`: what training sets, and what hooks change."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from trainlib.attributes.checkpointed_layers import CheckpointedLayer, checkpointed_layers
from trainlib.checkpoint.schema import ModuleFlagsState
from trainlib.errors import listed, logger
from trainlib.estimator import modes_kept
from trainlib.utils.torch_compat import uncompiled_name

T = TypeVar("T")


class ModuleFlags:
    """Puts the estimator in train mode, and saves the flags that hooks change while it trains.

    Say that a callback unfreezes a layer after epoch 3, and the job is killed in epoch 5. The
    resumed script builds the model with that layer frozen, and the callback will not act again. So
    the change is saved by name, and made again when the state is loaded. What the script itself
    changes between calls is not saved, because a rerun of the script repeats it.

    A module that a hook has put in eval mode is left in it after the call. That way the script can
    undo the change with `train()`, as it would in a loop of its own.
    """

    def __init__(self, estimator: nn.Module) -> None:
        self._estimator = estimator
        # By name, what hooks have changed, as of the last time that training began or ended.
        self._requires_grad: dict[str, bool] = {}
        self._training: dict[str, bool] = {}
        # Each parameter's `requires_grad` when this call's optimizers were built.
        self._seen_by_optimizers: dict[str, bool] = {}
        # Only while training: the modes that the script had left, those that `training` gave
        # before any hook ran, and the frozen submodules that it has kept in eval mode.
        self._script_modes: dict[nn.Module, bool] = {}
        self._given_modes: dict[nn.Module, bool] = {}
        self._kept_in_eval: list[tuple[nn.Module, list[nn.Parameter]]] = []
        self._checkpointed: dict[nn.Module, CheckpointedLayer] = {}  # Among the frozen ones.

    @contextmanager
    def as_optimizers_saw_them(self) -> Iterator[None]:
        """For building optimizers that pick the trainable parameters, so that they pick alike."""
        now = self._all_requires_grad()
        self._set_requires_grad(self._seen_by_optimizers)
        try:
            yield
        finally:
            self._set_requires_grad(
                {name: now[name] for name in self._seen_by_optimizers.keys() & now}
            )
            self._seen_by_optimizers = self._all_requires_grad() | self._seen_by_optimizers

    @contextmanager
    def training(self) -> Iterator[None]:
        """Train mode for all but the submodules that are both frozen and in eval mode."""
        root = self._estimator
        with self._script_modes_kept():
            self._give_train_mode(root)
            self._repeat_mode_changes()
            try:
                yield
            except BaseException:
                if not root.training:  # A hook has failed between its `eval()` and its `train()`.
                    self._give_train_mode(root)
                    self._repeat_mode_changes()
                raise
            finally:
                state = self.state_dict()
                self._requires_grad, self._training = state["requires_grad"], state["training"]
                self._given_modes, self._kept_in_eval = {}, []
                self._release_checkpointed(set(self._checkpointed))

    @contextmanager
    def _script_modes_kept(self) -> Iterator[None]:
        root = self._estimator
        self._set_put_in_eval(root.training)  # The script has not chosen their mode.
        self._script_modes = {module: module.training for module in root.modules()}
        try:
            with modes_kept(root):
                yield
        finally:
            self._script_modes = {}
            self._set_put_in_eval(False)

    def _set_put_in_eval(self, training: bool) -> None:
        """Set the mode of the modules that hooks have put in eval mode."""
        modules = _by_name(self._estimator.named_modules) if self._training else {}
        for name in self._training.keys() & modules.keys():
            if not self._training[name]:
                modules[name].training = training

    def train_unfrozen(self) -> None:
        """Give train mode to whatever was kept in eval mode and has been unfrozen since."""
        for module, parameters in self._kept_in_eval:
            if any(parameter.requires_grad for parameter in parameters):
                self._give_train_mode(module)

    def _give_train_mode(self, root: nn.Module) -> None:
        frozen, inside = self._frozen_in_eval(root), set(root.modules())
        root.train()
        self._release_checkpointed(inside)
        for module in frozen:
            module.eval()
            for layer in checkpointed_layers(module) - self._checkpointed.keys():
                self._checkpointed[layer] = CheckpointedLayer(layer)
        self._kept_in_eval = [pair for pair in self._kept_in_eval if pair[0] not in inside]
        self._kept_in_eval += [(module, list(module.parameters())) for module in frozen]
        self._given_modes.update({module: module.training for module in inside})

    def _release_checkpointed(self, modules: Set[nn.Module]) -> None:
        for module in self._checkpointed.keys() & modules:
            self._checkpointed.pop(module).close()

    def _frozen_in_eval(self, module: nn.Module) -> list[nn.Module]:
        """The outermost submodules that the script left in eval mode, and that are frozen now."""
        if not self._script_modes.get(module, True):
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if flags and not any(flags):
                return [module]
        return [each for child in module.children() for each in self._frozen_in_eval(child)]

    def _repeat_mode_changes(self) -> None:
        if not self._training:
            return
        modules = _by_name(self._estimator.named_modules)
        wanted = {
            module: self._training.get(name, module.training) for name, module in modules.items()
        }
        if in_eval := [
            name for name, module in modules.items() if module.training and not wanted[module]
        ]:
            logger.info(
                "a hook has put these modules in eval mode, where they stay until you call their "
                "train(): %s",
                listed(in_eval, 4),
            )
        for module, training in wanted.items():  # Parents first, because `train` recurses.
            if module.training != training:
                module.train(training)

    def state_dict(self) -> ModuleFlagsState:
        now, seen = self._all_requires_grad(), self._seen_by_optimizers
        if self._given_modes:
            changed = {
                name: flag
                for name, flag in now.items()
                if name in self._requires_grad or flag != seen.get(name, flag)
            }
            modes = self._changed_modes()
        else:  # Between calls, a flag that the script has changed again is the script's own.
            changed = {
                name: flag for name, flag in self._requires_grad.items() if now.get(name) == flag
            }
            modes = self._modes_not_undone(self._requires_grad.keys() - changed.keys())
        return {
            "requires_grad": changed,
            "requires_grad_for_optimizers": {name: seen[name] for name in changed if name in seen},
            "training": modes,
        }

    def _changed_modes(self) -> dict[str, bool]:
        # A module that a hook has frozen trains on in train mode. Unless that is noted, the next
        # call would find it frozen and in eval mode, as pretrained models arrive, and keep it so.
        expected = dict(self._given_modes)
        for frozen in self._frozen_in_eval(self._estimator):
            if all(frozen is not module for module, _ in self._kept_in_eval):
                expected.update(dict.fromkeys(frozen.modules(), False))
        modules = _by_name(self._estimator.named_modules)
        return {n: m.training for n, m in modules.items() if m.training != expected.get(m, True)}

    def _modes_not_undone(self, changed_back: Set[str]) -> dict[str, bool]:
        """The script ends a hook's eval mode with `train()`, or by unfreezing what it froze."""
        modules = _by_name(self._estimator.named_modules) if self._training else {}
        parameters = _by_name(self._estimator.named_parameters) if changed_back else {}
        unfrozen = {id(p) for n, p in parameters.items() if n in changed_back and p.requires_grad}
        undone: set[nn.Module] = set()
        for name, module in modules.items():
            if self._training.get(name) is False:
                if not unfrozen.isdisjoint(map(id, module.parameters())):
                    undone.update(module.modules())
                elif module.training:
                    undone.add(module)
        return {n: mode for n, mode in self._training.items() if modules.get(n) not in undone}

    def load_state_dict(self, state: ModuleFlagsState) -> None:
        self._requires_grad, self._training = dict(state["requires_grad"]), dict(state["training"])
        self._seen_by_optimizers = dict(state["requires_grad_for_optimizers"])
        self._set_requires_grad(self._requires_grad)
        self._set_put_in_eval(False)

    def _all_requires_grad(self) -> dict[str, bool]:
        return {n: p.requires_grad for n, p in _by_name(self._estimator.named_parameters).items()}

    def _set_requires_grad(self, flags: Mapping[str, bool]) -> None:
        parameters = _by_name(self._estimator.named_parameters) if flags else {}
        for name in flags.keys() & parameters.keys():
            parameters[name].requires_grad_(flags[name])


def _by_name(named: Callable[[], Iterator[tuple[str, T]]]) -> dict[str, T]:
    """A compiled wrapper and the module inside it have one name, which goes to the wrapper."""
    result: dict[str, T] = {}
    for name, value in named():
        result.setdefault(uncompiled_name(name), value)
    return result
