"""Which session a trainer works on, and the trainer's methods that need not have one yet."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from typing import Any

from torch.nn.parameter import is_lazy

from trainlib.checkpoint import lookup
from trainlib.checkpoint.format import EMA_WEIGHTS, WEIGHTS
from trainlib.checkpoint.manager import CheckpointManager
from trainlib.checkpoint.paths import AnyPath, RemoteError, absolute
from trainlib.checkpoint.reader import CheckpointReader
from trainlib.checkpoint.sessions import (
    directories_of,
    find_session,
    is_session,
    matching_session,
    new_session_name,
    read_record,
    session_in,
)
from trainlib.checkpoint.weights import ModuleWeights
from trainlib.config import Config
from trainlib.data.fingerprint import digest, has_objects, without_objects
from trainlib.errors import CheckpointError, SessionError, logger
from trainlib.fields import Fields
from trainlib.options import Options
from trainlib.training.session import TrainerSetup, TrainingSession
from trainlib.training.splits import DataSplits


class SessionSelector:
    """Holds a trainer's current session, and starts or finds another when a call needs one.

    Attributes:
        fields: Those of the data that the estimator's weights were trained on, if that is known.
    """

    def __init__(
        self, setup: TrainerSetup, chkpt_dir: AnyPath | None, tblog_dir: AnyPath | None
    ) -> None:
        self.setup = setup
        self.current: TrainingSession | None = None
        self.fields: Fields | None = None
        self._chkpt_dir = chkpt_dir
        self.directories = chkpt_dir, tblog_dir
        self._comm = setup.strategy.comm
        self._reader = CheckpointReader(setup.strategy, setup.chkpt_settings.storage_options)
        self._left: frozenset[str] = frozenset()  # Sessions that `resume_latest` passes over.

    def reset(self) -> None:
        if self.current is not None:
            self._left |= {self.current.name}
        self.current = None
        self._publish_progress()

    @contextmanager
    def select(self, data: DataSplits, options: Options) -> Iterator[TrainingSession]:
        """The session for a call of `train`, current and locked for the length of the block.

        A new session that ends before its first step leaves nothing behind, on disk or here.
        """
        if options.resume_latest and self._chkpt_dir is None:
            raise ValueError("resume_latest needs checkpoints, but chkpt_dir is None")
        previous, left, identity = self.current, self._left, self._identity(data)
        if previous is not None:
            previous.checkpoints.wait()
            if state := previous.state_worth_saving():
                previous.checkpoints.save_if_unsaved(state)  # Before training moves its weights on.
        session = self._session_for(options, identity)
        with session.checkpoints.opened():
            try:
                if session is not previous:
                    self.reset()
                    self.current = session
                    if options.resume_latest:
                        session.read_checkpoint()
                with self._recognised_by(session, identity), self._fingerprints_kept(data):
                    yield session
            finally:
                has_trained = session.state is not None and session.state.progress.step > 0
                if session is not previous and not has_trained:
                    session.checkpoints.session_files.discard()
                    self.current, self._left = previous, left
                self._publish_progress()

    def _identity(self, data: DataSplits) -> str:
        """What `resume_latest` knows a session by when it has no name to go on."""
        shapes = [() if is_lazy(p) else tuple(p.shape) for p in self.setup.estimator.parameters()]
        fingerprints = data.train_fingerprint, data.val_fingerprint
        return digest([self.setup.estimator_name, repr(shapes), *fingerprints])

    @contextmanager
    def _recognised_by(self, session: TrainingSession, identity: str) -> Iterator[None]:
        """Add `identity`, in place of one from release 0.1.0 that other objects would match too."""
        checkpoints, vague = session.checkpoints, without_objects(identity)
        replaces = vague != identity and vague in checkpoints.identities
        if replaces:
            checkpoints.identities.remove(vague)
        checkpoints.add_identity(identity)
        yield
        if (
            replaces
            and self._comm.is_main
            and (directory := directories_of(checkpoints.session)[0])
        ):
            # A call that has nothing left to do saves no checkpoint that would say so.
            with suppress(SessionError):
                record = {**read_record(directory), "identities": checkpoints.identities}
                checkpoints.session_files.update_record(**record)

    @contextmanager
    def _fingerprints_kept(self, data: DataSplits) -> Iterator[None]:
        with ExitStack() as stack:
            if self._comm.is_main and has_objects(data.train_fingerprint):
                stack.enter_context(data.train.fingerprint_kept(may_read=False))
            if self._comm.is_main and has_objects(data.val_fingerprint):
                for label in data.eval_sets.keys() - {"train_eval"}:
                    stack.enter_context(data.eval_sets[label].fingerprint_kept(may_read=True))
            yield

    def _session_for(self, options: Options, identity: str) -> TrainingSession:
        current, name, root = self.current, options.session_name, self._chkpt_dir
        is_untrained = current is None or current.state is None  # `save_model` may have made it.
        if name is None and options.resume_latest and is_untrained and root is not None:
            config = self.setup.config
            name = self._comm.on_main(lambda: _find_session(root, identity, config, self._left))
        if current is not None and name in (None, current.name):
            return current
        return self._new_session(name, may_exist=options.resume_latest and name is not None)

    def _new_session(self, name: str | None = None, may_exist: bool = False) -> TrainingSession:
        chosen = name or self._comm.on_main(new_session_name)
        roots = self.directories
        session = session_in(chosen, *(None if root is None else root / chosen for root in roots))
        setup = self.setup
        checkpoints = CheckpointManager(
            session, setup.config, setup.chkpt_settings, setup.strategy, setup.meter, may_exist
        )
        return TrainingSession(self.setup, checkpoints)

    def _publish_progress(self) -> None:
        if self.current is not None and self.current.state is not None:
            self.current.state.publish_progress()
        else:
            link = self.setup.estimator._link
            link.step = link.epoch = 0

    def save_model(self) -> str:
        if self._chkpt_dir is None:
            raise CheckpointError("there is nowhere to save: chkpt_dir is None")
        session = self.current or self._new_session()
        with session.checkpoints.opened():
            self.current = session
            return session.save_model()

    def load_model(self, epoch: Any, session: str | None, monitor: str | None, ema: bool) -> None:
        if monitor is not None and epoch != "best":
            raise ValueError(f"monitor={monitor!r} goes with 'best', not with {epoch!r}")
        current, file = self.current, EMA_WEIGHTS if ema else WEIGHTS
        if current is not None and current.checkpoints.is_open:
            current.checkpoints.wait()
        elif current is not None:
            current.checkpoints.rescue(current.state_worth_saving())
        files = self._read(epoch, session, monitor, file)
        if file not in files:
            raise CheckpointError(
                "that checkpoint holds no average of the weights (EMA); "
                "it was saved without ema_decay"
            )
        setup = self.setup
        weights = current.weights if current else ModuleWeights(setup.estimator, setup.strategy)
        weights.load_state_dict(files[file])
        is_path = lookup.is_path(epoch)
        if (
            current is None
            or current.state is None
            or is_path
            or session not in (None, current.name)
        ):
            self.fields = self._comm.on_main(lambda: self._saved_fields(epoch, is_path, session))

    def _saved_fields(self, epoch: Any, is_path: bool, session: str | None) -> Fields | None:
        """Those of the session that weights were loaded from, if they are in one."""
        with suppress(SessionError, RemoteError, TypeError, ValueError):
            if is_path:
                parent = absolute(self._reader.path(epoch)).parent
                directory = next(filter(is_session, (parent, parent.parent)), None)
            else:
                directory = find_session(
                    self._chkpt_dir, self._reader.path(session) if session else None
                )
            return Fields.from_record(read_record(directory)) if directory else None
        return None

    def _read(self, epoch: Any, session: str | None, monitor: str | None, file: str) -> Any:
        current = self.current
        if current is not None and session in (None, current.name):
            if current.state is not None and epoch == "best":
                epoch = lookup.best_epoch(current.state.early_stopping.bests, monitor)
            if isinstance(epoch, Integral) and not isinstance(epoch, bool):  # It may be in memory.
                return current.checkpoints.read_epoch(int(epoch), file)
            session = current.checkpoints.session.chkpt_dir
        return lookup.read_from_disk(self._reader, self._chkpt_dir, session, epoch, monitor, file)


def _find_session(
    root: AnyPath, identity: str, config: Config, excluded: frozenset[str]
) -> str | None:
    """The newest session with this identity, else one of release 0.1.0 that may have had it."""
    name, vague = matching_session(root, identity, config, excluded), without_objects(identity)
    if name is not None or vague == identity:
        return name
    while (name := matching_session(root, vague, config, excluded)) is not None:
        known = [vague]
        with suppress(SessionError):
            known = read_record(root / name).get("identities") or known
        if identity in known:
            return name
        if vague in known:
            logger.warning(
                "session %r was saved by trainlib 0.1.0, which told objects such as graphs apart "
                "by their type and number alone. It is taken to be of this data; if it is of "
                "another fold, pass session_name",
                name,
            )
            return name
        excluded |= {name}  # It has since been resumed on other objects.
    return None
