"""Train copies of a trainer's estimator and callbacks, so that the originals stay as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainlib.attributes.copying import copy_module
from trainlib.callback import Callback
from trainlib.callbacks.profiler import Profiler
from trainlib.callbacks.time_limit import TimeLimit
from trainlib.callbacks.tracker import Tracker
from trainlib.diagnostics.samples import GeneratorBackup
from trainlib.errors import only_warnings
from trainlib.estimator import Estimator
from trainlib.model.runner import ModelRunner
from trainlib.optim.schedulers import Totals
from trainlib.options import Options
from trainlib.training.progress import Limits, TrainProgress
from trainlib.training.resume.live_session import TrainerSettings
from trainlib.training.run import Run
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides
from trainlib.utils.rng import draw_seed, get_rng_state, reseed, set_rng_state
from trainlib.utils.tree import reachable_leaves

_LEFT_OUT = (Profiler, TimeLimit, Tracker)  # They act outside the run.
_STEP_HOOKS = ("on_train_start", "on_gradients", "on_step_end")


class Rehearsal:
    """What `check`, `find_lr` and `benchmark` share: `train`'s arguments, and trainers to try them.

    Attributes:
        data: As `train` would split it.
        totals: The steps and epochs of the real run.
    """

    def __init__(
        self,
        runner: ModelRunner,
        settings: TrainerSettings,
        make_run: Callable[..., Run],
        split: Callable[[], DataSplits],
        batch_map: Any,
        options: Options,
        originals: Sequence[object],
    ) -> None:
        """`make_run` takes the arguments of `Trainer`.

        `originals` are the arguments of `train` as they were given, whose generators must not move.
        """
        runner.strategy.require("rehearsal")
        self.runner, self.settings, self.batch_map = runner, settings, batch_map
        self.options = options
        self._make_run = make_run
        self._split = split
        self._warnings: set[str] = set()
        self._generators = GeneratorBackup([*originals, *settings.callbacks])

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """The block in which it may be used. Afterwards every generator is where it was."""
        device, comm, seed = self.runner.device, self.runner.comm, self.settings.seed
        before = get_rng_state(device)
        try:
            with only_warnings(self._is_new):
                self.seed = comm.all_gather(draw_seed())[0] if seed is None else seed
                self.data = self._split()
                if self.data.leak is not None:
                    raise ValueError(self.data.leak)
                self.totals = self._real_totals()
                yield
        finally:
            set_rng_state(before, device)
            self._generators.restore()

    def _is_new(self, warning: str) -> bool:
        is_new = warning not in self._warnings
        self._warnings.add(warning)
        return is_new

    def _real_totals(self) -> Totals:
        options = self.options
        loader = self.data.training_loader(options.accumulate, 0, self.runner.strategy)
        limits = Limits(options.max_epochs, options.max_steps, options.steps_per_epoch)
        return limits.totals(TrainProgress(), loader.steps_per_pass, loader.steps_left())

    def new_run(self, *watchers: Callback, steps_only: bool = False, **settings: Any) -> Run:
        """Make a quiet run of fresh copies, whose last callbacks are the `watchers`.

        With `steps_only`, the user's callbacks see only the start and the steps.
        """
        estimator, callbacks = _copies(self.runner.estimator, self.settings.callbacks)
        for callback in callbacks if steps_only else []:
            for name in vars(Callback):
                if name.startswith("on_") and name not in _STEP_HOOKS:
                    setattr(callback, name, getattr(Callback, name).__get__(callback))
        described = self.settings.described
        own = {"precision": described["precision"], "channels_last": described["channels_last"]}
        return self._make_run(
            estimator,
            self.runner.device,
            **{"chkpt_dir": None, "tblog_dir": None, "compile": False, **own, **settings},
            seed=self.seed,
            callbacks=[*callbacks, *watchers],
            verbose=False,
            config=self.settings.config,
        )

    def fit(self, run: Run, data: DataSplits, overrides: Overrides, **changes: Any) -> None:
        """Train on `data`, with no early stop and with `changes` to the user's options."""
        if not changes.get("resume_latest"):
            self._generators.restore()
            reseed(self.seed, self.runner.device)
        defaults: dict[str, Any] = dict.fromkeys(
            ("max_epochs", "max_steps", "steps_per_epoch", "stop_after_epochs")
        )
        defaults |= {"summary_writer": None, "chkpt_every_steps": None, "chkpt_every": 1}
        defaults |= {"session_name": "rehearsal", "resume_latest": False, "restore_best": "never"}
        overrides = overrides._replace(adapts_to=self.data.train)
        run.fit(data, self.batch_map, replace(self.options, **defaults | changes), overrides)


def _copies(
    estimator: Estimator[Any], callbacks: Sequence[Callback]
) -> tuple[Estimator[Any], list[Callback]]:
    """They refer to one another as the originals do. Data and trainers are shared."""
    originals = [each for each in callbacks if not isinstance(each, _LEFT_OUT)]
    shells = [copy.copy(each) for each in originals]
    holder: Any = nn.Module()
    holder.estimator, holder.attributes = estimator, [vars(each) for each in originals]
    replaced: dict[int, Any] = dict(zip(map(id, originals), shells, strict=True))
    for module in holder.modules():
        for value in reachable_leaves(vars(module)):
            if isinstance(value, Dataset | DataLoader) or hasattr(type(value), "find_lr"):
                replaced[id(value)] = value
    copied = copy_module(holder, replaced)
    for shell, attributes in zip(shells, copied.attributes, strict=True):
        vars(shell).update(attributes)
    return copied.estimator, shells
