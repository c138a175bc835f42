"""Take a trainer from one call to the next: new sessions, continued ones and resumed ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from trainlib.checkpoint import catalog
from trainlib.checkpoint.checkpoint import AVERAGE, STATE, WEIGHTS
from trainlib.checkpoint.keeper import Contents, Keeper, best_epoch, read_weights
from trainlib.checkpoint.weights import load_weights, weights_of
from trainlib.data.fingerprint import digest
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, logger
from trainlib.estimator import Estimator
from trainlib.training import saving
from trainlib.training.conduct import conduct, facts_of
from trainlib.training.run import Job, Run


class Driver:
    def __init__(
        self,
        estimator: Estimator[Any],
        strategy: Strategy,
        roots: tuple[Path | None, Path | None],
        settings: dict[str, Any],
    ) -> None:
        self.keeper: Keeper | None = None
        self.run: Run | None = None
        self.facts: dict[str, Any] = {}
        self._estimator, self._strategy, self._processes = estimator, strategy, strategy.processes
        self._roots, self._settings = roots, settings
        self._kind = type(estimator).__name__  # Taken now, because FSDP renames the class.
        self._left: set[str] = set()
        self._restored = False
        # A checkpoint that was resumed by a call with nothing to do, as it was read. The script's
        # next call is the one that saved it, and may have other optimizers, rates and data.
        self._unused: Contents | None = None

    def reset(self) -> None:
        if self.keeper is not None:
            self._left.add(self.keeper.session.name)
        self.keeper, self.run, self.facts, self._restored = None, None, {}, False
        self._unused = None
        self._estimator._link.step = self._estimator._link.epoch = 0

    def train(self, job: Job, equip: Callable[[Run], None]) -> None:
        """`equip` adds what only the trainer knows of, such as reporters."""
        options, identity = job.options, self._identity(job)
        if options.resume_latest and self._roots[0] is None:
            raise ValueError("resume_latest needs checkpoints, but chkpt_dir is None")
        if self.run is not None:
            saving.make_up(self.run)
        keeper = self.keeper
        if keeper is None or options.session_name not in (None, keeper.session.name):
            resume = identity if options.resume_latest else None
            keeper = Keeper.choose(
                self._roots, self._processes, options.session_name, resume, self._left
            )
        with keeper.opened(), self._undone_if_fruitless(keeper):
            if keeper is self.keeper:
                run = self._continued(job, keeper)
            else:
                self.reset()
                run = self._started(job, keeper)
            if run.finished:
                logger.warning("nothing left to do: %s", _why_finished(run))
                if keeper is not self.keeper:
                    self._adopt(run)
                    self._restored = not run.overshot and saving.restore_best(run) is not None
                return
            self._adopt(run)
            keeper.record(identity, name=keeper.session.name, **self.facts)
            equip(run)
            self._restored, self._unused = False, None
            self._restored = conduct(run) is not None

    def _adopt(self, run: Run) -> None:
        self.keeper, self.run = run.keeper, run
        self.facts = facts_of(run, self._kind, self._settings)

    def _identity(self, job: Job) -> str:
        shapes = [() if is_lazy(p) else tuple(p.shape) for p in self._estimator.parameters()]
        return digest([self._kind, repr(shapes), job.train_mark, job.val_mark])

    @contextmanager
    def _undone_if_fruitless(self, keeper: Keeper) -> Iterator[None]:
        """A new session that ends before its first step leaves nothing, on disk or here."""
        before = dict(vars(self), _left=set(self._left))
        try:
            yield
        finally:
            began = self.keeper is keeper and self.run is not None and self.run.counters.step > 0
            if keeper is not before["keeper"] and not began:
                keeper.discard()
                vars(self).update(before)
            if self.run is not None:
                self.run.show_progress()

    def _continued(self, job: Job, keeper: Keeper) -> Run:
        if self.run is None:
            return Run(job, keeper, None)
        contents = self._unused
        if contents is None or self._restored:
            contents = {STATE: self.run.state_dict(live=True)}
            if self.run.average is not None:
                contents[AVERAGE] = weights_of(self.run.average.model, self._strategy)
        run = Run(job, keeper, contents[STATE])
        saving.load_average(run, contents)
        if self._restored:  # The weights went back to the best epoch, and so does the patience.
            run.scoreboard.stagnation = 0
        return run

    def _started(self, job: Job, keeper: Keeper) -> Run:
        contents = keeper.read_latest() if job.options.resume_latest else None
        if contents is None:
            return Run(job, keeper, None)
        load_weights(self._estimator, contents[WEIGHTS], self._strategy)
        run = Run(job, keeper, contents.get(STATE))
        saving.load_average(run, contents)
        if not run.reopened:
            saving.mark_saved(run)
        if run.finished:
            run.freezing.close()
            del contents[WEIGHTS]
            self._unused = contents
        return run

    def save(self) -> str:
        if self._roots[0] is None:
            raise CheckpointError("there is nowhere to save: chkpt_dir is None")
        keeper = self.keeper or Keeper.choose(self._roots, self._processes, None)
        with keeper.opened():
            self.keeper = keeper
            if self.run is not None:
                return saving.save(self.run, manual=True)
            keeper.record(name=keeper.session.name, estimator=self._kind, state="untrained")
            weights = {WEIGHTS: weights_of(self._estimator, self._strategy)}
            return keeper.save("manual", weights, {"epoch": 0, "step": 0, "best": {}})

    def load(self, epoch: Any, session: str | Path | None, monitor: str | None, ema: bool) -> None:
        name, run, keeper = AVERAGE if ema else WEIGHTS, self.run, self.keeper
        if monitor is not None and epoch != "best":
            raise ValueError(f"monitor={monitor!r} goes with 'best', not with {epoch!r}")
        if run is not None and not run.keeper.is_open:
            saving.before_overwriting(run)
        current = keeper is not None and session in (None, keeper.session.name)
        if current and run is not None and epoch == "best":
            epoch = best_epoch(run.scoreboard.bests, monitor)
        if current and keeper is not None and type(epoch) is int:
            contents = keeper.weights_of(epoch, name)
        else:
            home = keeper.session.chkpt_dir if current and keeper is not None else session
            root = self._roots[0]
            contents = self._processes.on_main(
                lambda: read_weights(root, home, epoch, monitor, name)
            )
        if name not in contents:
            raise CheckpointError(
                "that checkpoint holds no average; it was saved without ema_decay"
            )
        load_weights(self._estimator, contents[name], self._strategy)

    def checkpoint_path(self, epoch: int | str) -> str | None:
        home = self.keeper.session.chkpt_dir if self.keeper else None
        wanted = self.run.scoreboard.best_epoch if self.run and epoch == "best" else epoch
        return None if home is None else catalog.checkpoint_path(Path(home), wanted)


def _why_finished(run: Run) -> str:
    counters, name = run.counters, run.keeper.session.name
    if run.out_of_epochs or run.out_of_steps:
        limit = "max_epochs" if run.out_of_epochs else "max_steps"
        return (
            f"session {name!r} has run {counters.epoch} epochs and {counters.step} steps; "
            f"raise {limit}, which is a total, or call reset()"
        )
    return f"session {name!r} stopped early after epoch {counters.epoch}; raise stop_after_epochs"
