"""Everything that one call of `train` works with, and the list of what is saved.

A later call builds a new `Run` from the state of the last, exactly as a resume does from disk.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from trainlib.arguments import overrides
from trainlib.callback import Callback
from trainlib.checkpoint.history import History, HistoryState
from trainlib.checkpoint.keeper import Keeper
from trainlib.data.dataset import DatasetView
from trainlib.data.passes import Pass
from trainlib.data.ready import ReadyStream
from trainlib.data.stream import IndexedStream
from trainlib.distributed.strategy import Strategy
from trainlib.estimator import Estimator
from trainlib.rng import RandomStream, fold_in
from trainlib.runtime.precision import LossScale, Precision
from trainlib.runtime.signals import Halt
from trainlib.training.average import Average
from trainlib.training.feed import Feed
from trainlib.training.guard import Guard
from trainlib.training.losses import Caller
from trainlib.training.monitor import Monitor, Scoreboard
from trainlib.training.optimizers import Slots
from trainlib.training.options import Options
from trainlib.training.outcome import reserve_names
from trainlib.training.parts import Parts
from trainlib.training.refusals import refuse_combinations
from trainlib.training.schedules import Schedules
from trainlib.training.state import CallbackStates, Counters, Freezing, PerProcess, Stateful
from trainlib.training.tally import Tally
from trainlib.training.update import Update

if TYPE_CHECKING:
    from trainlib.trainer import Trainer

State = Mapping[str, Any]


@dataclass
class Job:
    """What a call of `train` was given."""

    trainer: Trainer[Any, Any]
    estimator: Estimator[Any]
    strategy: Strategy
    precision: Precision
    callbacks: Sequence[Callback]
    seed: int | None
    options: Options
    data: Parts
    feed: Feed
    halt: Halt

    def __post_init__(self) -> None:
        groups, on_main = self.data.groups, self.strategy.processes.on_main
        scored = (
            [groups["val"]] if "val" in groups else [groups[k] for k in self.options.aux_loaders]
        )
        # No training item is read for this, so that a resume reads none that it skips.
        self.train_mark = on_main(lambda: self.data.train.fingerprint(may_read=False))
        self.val_mark = on_main(lambda: "".join(each.fingerprint(may_read=True) for each in scored))


class Run:
    def __init__(self, job: Job, keeper: Keeper, state: State | None) -> None:
        self.job, self.keeper, self.options = job, keeper, job.options
        self.estimator, self.strategy, self.halt = job.estimator, job.strategy, job.halt
        self.processes, self.device = job.strategy.processes, job.strategy.placement.device
        self.reporters: list[Callback] = []
        self.example: Mapping[str, Any] | None = None
        self.counters = _counters(job, state)
        self.history = History(name=keeper.session.name)
        self.scoreboard = Scoreboard(self._monitors(), job.val_mark)
        self.stream = self._stream()
        self.tally = Tally(self.processes)
        self.scale = LossScale(job.precision)
        seed = fold_in(self.counters.seed, "model", self.processes.rank, self.counters.step)
        self.random = RandomStream(seed, self.device)
        self.callback_states = CallbackStates(job.callbacks)
        self.freezing = Freezing(self.estimator)
        self.saved: dict[str, Stateful] = {
            "history": HistoryState(self.history),
            "scoreboard": self.scoreboard,
            "stream": self.stream,
            "tally": self.tally,
            "scale": self.scale,
            "random": PerProcess(self.random, self.processes),
            "callbacks": PerProcess(self.callback_states, self.processes),
            "freezing": self.freezing,
        }
        self.reopened = state is not None and self._load(state)
        self.show_progress()
        self.total_steps, total_epochs = self._totals()
        self._build_update(total_epochs, state)
        decay = self.options.ema_decay
        self.average = None if decay is None else Average(self.estimator, decay)
        self.groups = {
            label: Pass(*each, self.processes) for label, each in job.data.groups.items()
        }

    def _monitors(self) -> Sequence[Monitor]:
        if "monitor" in self.options.given or "val" not in self.job.data.groups:
            return self.options.monitor
        return [Monitor("val/loss")]

    def _stream(self) -> IndexedStream | ReadyStream:
        data, batch_size, loading = self.job.data.train
        accumulate, sharded = self.options.accumulate, self.strategy.sharded
        if not isinstance(data, DatasetView):
            return ReadyStream(data, accumulate, self.processes, sharded)
        seed = self.counters.seed
        return IndexedStream(data, batch_size, accumulate, seed, loading, self.processes, sharded)

    def _load(self, state: State) -> bool:
        """Tells whether an epoch that `max_steps` had cut short was taken up again."""
        counters, options = self.counters, self.options
        same_data = state["counters"]["train_data"] == counters.train_data
        more_steps = options.max_steps is None or counters.step < options.max_steps
        reopen = more_steps and counters.epoch <= (options.max_epochs or counters.epoch)
        cut = counters.before_cut if same_data and reopen else None
        if cut is not None:
            state = {**state, "tally": cut["tally"], "scoreboard": cut["scoreboard"]}
        if not same_data:
            state = {**state, "stream": {"turn": counters.epoch, "offset": 0}}
            counters.before_cut = None
        for name, part in self.saved.items():
            if name in state:
                part.load_state_dict(state[name])
        if cut is not None:
            if counters.row is None:  # Otherwise a signal came before the row was finished.
                self.history._drop_last()
            counters.epoch, counters.epoch_start = counters.epoch - 1, cut["epoch_start"]
            counters.row = counters.before_cut = None
        return cut is not None

    def _totals(self) -> tuple[int | None, int | None]:
        """The session's steps and epochs if it runs to its limits, where they can be known."""
        options, counters = self.options, self.counters
        steps, epochs = options.max_steps, options.max_epochs
        length = options.steps_per_epoch or self.stream.steps_left(0)
        if not length:
            return steps, epochs
        if options.steps_per_epoch:
            left = max(0, length - (counters.step - counters.epoch_start))
        else:
            left = self.stream.steps_left(self.stream.cursor.offset) or 0
        if not left and not counters.mid_epoch:
            left = length
        epoch_end = counters.step + (0 if counters.epoch_full else left)
        if epochs is not None:
            by_epochs = epoch_end + (epochs - counters.epoch - 1) * length
            steps = max(counters.step, by_epochs if steps is None else min(steps, by_epochs))
        if steps is not None:
            epochs = counters.epoch + 1 + -(-(steps - epoch_end) // length)
        return steps, epochs

    def _build_update(self, total_epochs: int | None, state: State | None) -> None:
        job, counters, limits = self.job, self.counters, self.options.max_grad_norm
        self.slots = Slots(self.estimator, self.strategy, counters.lr, counters.eps, limits)
        refuse_combinations(self.slots, self.options, self.strategy, job.precision)
        reserve_names(self.tally, self.slots)
        totals = {"total_steps": self.total_steps, "total_epochs": total_epochs}
        monitors = self.scoreboard.monitors
        self.schedules = Schedules(self.estimator, self.slots, totals, monitors, self.history)
        self.saved["optimization"] = self.schedules
        if state is not None:
            self.schedules.load_state_dict(state["optimization"])
            if state["counters"]["val_data"] != counters.val_data:
                self.schedules.forget_scores()
        self.guard = Guard(self.options.on_nonfinite, self.estimator, self.device, self.scale)
        caller = Caller(self.estimator, job.precision, self.strategy.call)
        hooks = self.hooks("on_gradients")
        self.update = Update(
            caller, self.slots, self.strategy, self.guard, self.scale, self.halt, hooks
        )

    def hooks(self, name: str) -> list[Callable[..., None]]:
        """Only those that a callback overrides, so that the rest cost nothing."""
        callbacks = [*self.reporters, *self.job.callbacks]
        found = [getattr(each, name) for each in callbacks if overrides(each, Callback, name)]
        return [partial(hook, self.job.trainer) for hook in found]

    def show_progress(self) -> None:
        link = self.estimator._link
        link.step, link.epoch = self.counters.step, self.counters.epoch
        self.history.best_epoch = self.scoreboard.best_epoch

    @property
    def patience(self) -> int | None:
        if not self.options.given & {"monitor", "stop_after_epochs"}:
            # The sum of opposed losses says little about progress.
            names = self.history.names
            if any(slot.suffix and f"val/loss{slot.suffix}" in names for slot in self.slots):
                return None
        return self.options.stop_after_epochs

    @property
    def stagnant(self) -> bool:
        return self.patience is not None and self.scoreboard.stagnation >= self.patience

    @property
    def out_of_steps(self) -> bool:
        return self.options.max_steps is not None and self.counters.step >= self.options.max_steps

    @property
    def out_of_epochs(self) -> bool:
        limit = self.options.max_epochs
        return limit is not None and self.counters.epoch >= limit

    @property
    def finished(self) -> bool:
        if self.overshot:
            return True
        if not self.history or self.counters.row is not None:
            return False
        between = not self.counters.mid_epoch
        return self.out_of_epochs or (between and (self.out_of_steps or self.stagnant))

    @property
    def overshot(self) -> bool:
        """An earlier call, with higher limits, took the session past this one's."""
        counters, steps, epochs = self.counters, self.options.max_steps, self.options.max_epochs
        begun = counters.epoch + (counters.step > counters.epoch_start)
        return counters.step > (steps or counters.step) or begun > (epochs or begun)

    def state_dict(self, live: bool = False) -> dict[str, Any]:
        """A `live` state is for this process's next call, whose callbacks still hold their own."""
        passed = (
            self.stream.cursor.offset and self.stream.steps_left(self.stream.cursor.offset) == 0
        )
        if self.counters.epoch_full or (passed and not self.options.steps_per_epoch):
            # No step will follow to show the next run the functions behind whole-set values.
            self.tally.latest.update(self.tally.results())
        names = [name for name in self.saved if not (live and name == "callbacks")]
        parts = {name: self.saved[name].state_dict() for name in names}
        return {"counters": self.counters.state_dict(), **parts}


def _counters(job: Job, state: State | None) -> Counters:
    options = job.options
    now: dict[str, Any] = {"train_data": job.train_mark, "val_data": job.val_mark}
    if state is not None:
        rates = {name: getattr(options, name) for name in options.given & {"lr", "eps"}}
        return Counters(**{**state["counters"], **now, **rates})
    seed = job.seed
    if seed is None:
        seed = job.strategy.processes.gather(draw_seed())[0]
    return Counters(seed, options.lr, options.eps, **now)


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))
