"""The small parts of a run's state. Each has `state_dict` and `load_state_dict`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from trainlib.checkpoint.plain import plain
from trainlib.checkpoint.weights import bare
from trainlib.distributed.comm import Processes
from trainlib.errors import logger


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class Counters:
    """Where a session stands.

    Attributes:
        epoch_start: The step at which the epoch under way began.
        epoch_full: Its last step has been taken.
        row: The training columns of an epoch that still awaits its evaluation.
        before_cut: If `max_steps` cut the last epoch short, what is needed to take it up again.
    """

    seed: int
    lr: float
    eps: float
    train_data: str
    val_data: str
    epoch: int = 0
    step: int = 0
    epoch_start: int = 0
    epoch_full: bool = False
    seconds: float = 0.0
    data_seconds: float = 0.0
    row: dict[str, float] | None = None
    before_cut: dict[str, Any] | None = None

    @property
    def mid_epoch(self) -> bool:
        return self.step > self.epoch_start or self.row is not None

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))


class PerProcess:
    """State that differs between processes. A process that is new keeps what it started with."""

    def __init__(self, part: Stateful, processes: Processes) -> None:
        self._part, self._processes = part, processes

    def state_dict(self) -> list[Any]:
        return self._processes.gather(self._part.state_dict())

    def load_state_dict(self, state: Sequence[Any]) -> None:
        if self._processes.rank < len(state):
            self._part.load_state_dict(state[self._processes.rank])


class CallbackStates:
    """Matched by class, and by order within a class."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._by_key: dict[str, Stateful] = {}
        for callback in callbacks:
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                kind = type(callback).__name__
                earlier = sum(key.partition("#")[0] == kind for key in self._by_key)
                self._by_key[f"{kind}#{earlier}"] = callback

    def check(self) -> None:
        for key, callback in self._by_key.items():
            plain(callback.state_dict(), f"the state of {key.partition('#')[0]}")

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._by_key.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, saved in state.items():
            if key in self._by_key:
                self._by_key[key].load_state_dict(saved)
            else:
                logger.warning("the checkpoint has state for a callback that is absent: %s", key)


class Freezing:
    """Which parameters a hook has frozen or unfrozen in this session.

    A resumed script builds the model as it was at the start, and will not run that hook again.
    """

    def __init__(self, estimator: nn.Module) -> None:
        self._parameters = {bare(name): p for name, p in estimator.named_parameters()}
        self._at_start = {name: p.requires_grad for name, p in self._parameters.items()}
        self._at_end: dict[str, bool] | None = None

    def close(self) -> None:
        """What changes from now on is the script's own doing, and a rerun does it again."""
        self._at_end = self.state_dict()

    def state_dict(self) -> dict[str, bool]:
        now = {name: p.requires_grad for name, p in self._parameters.items()}
        if self._at_end is not None:
            return {name: flag for name, flag in self._at_end.items() if flag == now[name]}
        return {name: flag for name, flag in now.items() if flag != self._at_start[name]}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        for name in state.keys() & self._parameters.keys():
            self._parameters[name].requires_grad_(state[name])
            self._at_start[name] = not state[name]
