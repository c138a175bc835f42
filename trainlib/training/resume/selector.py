"""Which session a trainer works on, and the trainer's methods that need not have one yet."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch.nn.parameter import is_lazy

from trainlib.checkpoint.files import read_manifest
from trainlib.checkpoint.finding import new_session_name
from trainlib.checkpoint.session import Session, best_epoch
from trainlib.data.fingerprint import digest, without_objects
from trainlib.errors import CheckpointError, SessionError
from trainlib.model.aligning import changed_fields
from trainlib.model.provenance import Provenance
from trainlib.model.runner import ModelRunner
from trainlib.model.weights.load_model import Loaded, WeightsReader, features_of, is_path
from trainlib.model.weights.module import ModuleWeights
from trainlib.options import Options
from trainlib.storage.layout import CHANGED_FIELDS, EMA_WEIGHTS, WEIGHTS, CheckpointName
from trainlib.storage.paths import AnyPath, absolute
from trainlib.training.call_data import CallData, Variant
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.resume.identity import Definition, Identity, option_parts
from trainlib.training.resume.live_session import LiveSession, TrainerSettings
from trainlib.training.resume.matching import matching_session
from trainlib.training.splits import DataSplits
from trainlib.training.state import Overrides, TrainState


class SessionSelector:
    """Holds a trainer's current session, and starts or finds another when a call needs one."""

    def __init__(
        self,
        runner: ModelRunner,
        settings: TrainerSettings,
        chkpt_dir: AnyPath | None,
        tblog_dir: AnyPath | None,
    ) -> None:
        self.current: LiveSession | None = None
        self.directories = chkpt_dir, tblog_dir
        self._runner, self._settings, self._comm = runner, settings, runner.comm
        self._provenance, self._chkpt_dir = runner.provenance, chkpt_dir
        storage_options = settings.chkpt_settings.storage_options
        self._reader = WeightsReader(runner.strategy, chkpt_dir, storage_options)
        self._left: frozenset[str] = frozenset()  # Sessions that `resume_latest` passes over.
        self._loaded: AnyPath | None = None  # What `load_model` has read since the last call.

    def reset(self) -> None:
        if self.current is not None:
            self._left |= {self.current.name}
        self.current = None
        self._publish_progress()

    def provenance_for(self, options: Options) -> Provenance:
        current = self.current
        continues = current is not None and options.session_name in (None, current.name)
        return self._provenance.for_call(continues)

    @contextmanager
    def open_call(
        self,
        given: CallData | DataSplits,
        known: Provenance,
        batch_map: Any,
        options: Options,
        overrides: Overrides,
    ) -> Iterator[tuple[LiveSession, TrainState | None, DataSplits]]:
        """Begin a call of `train`. Its session is current and locked for the length of the block.

        It saves what the last call has left unsaved, finds the session, and for a resume reads its
        checkpoint. The data is then split for those weights, and the session builds the state.

        The state is None if there is nothing to train. A new session that ends before its first
        step leaves nothing behind, on disk or here.
        """
        if options.resume_latest and self._chkpt_dir is None:
            raise ValueError("resume_latest needs checkpoints, but chkpt_dir is None")
        previous, left = self.current, self._left
        if previous is not None:
            previous.checkpointer.wait()
            if state := previous.state_worth_saving():
                previous.checkpointer.save_if_unsaved(state)  # Before its weights move on.
        variants = {Variant(): given} if isinstance(given, DataSplits) else given.variants(known)
        inputs = variants[Variant()].train, *variants[Variant()].eval_sets.values()
        functions = [each for data in inputs for each in data.functions()]
        definition = Definition(self._runner.estimator, [batch_map, *functions])
        session = self._session_for(options, list(variants.values()), definition)
        with session.checkpointer.opened(), definition.kept(), self._provenance.changing():
            try:
                if session is not previous:
                    self.reset()
                    self.current = session
                    if options.resume_latest:
                        session.read_checkpoint()
                        self._refuse_other_start(session)
                data = self._data_in(session, given, known, variants)
                with self._recognised_by(session, data), self._identity_kept(data):
                    identity = self._identity(data, options, definition)
                    state = session.begin_call(data, options, identity, overrides)
                    earlier, self._loaded = self._provenance.provenance, None
                    self._note_provenance(data)
                    try:
                        yield session, state, data
                    finally:
                        if state is not None and state.progress.step == 0:
                            self._provenance.provenance = earlier
            finally:
                has_trained = session.state is not None and session.state.progress.step > 0
                if session is not previous and not has_trained:
                    session.checkpointer.writer.discard()
                    self.current, self._left = previous, left
                self._publish_progress()

    def note_changed_fields(
        self, data: DataSplits, unmapped: Any, kwargs: Mapping[str, Any]
    ) -> None:
        """Learn from a training batch which columns the weights do not take as they are."""
        assert self.current is not None
        changed = changed_fields(self._runner.estimator, unmapped, kwargs)
        self.current.checkpointer.about[CHANGED_FIELDS] = [
            key for key in data.features.columns if key in changed or data.train.has_transforms()
        ]
        self._note_provenance(data)

    def _note_provenance(self, data: DataSplits) -> None:
        assert self.current is not None
        changed = frozenset(self.current.checkpointer.about.get(CHANGED_FIELDS, ()))
        features = replace(data.features, changed_fields=changed)
        self._provenance.provenance = Provenance(features, data.trained_on)

    def _identity(self, data: DataSplits, options: Options, definition: Definition) -> Identity:
        own, precision = data.requested, self._runner.precision.name
        return self._comm.on_main(
            lambda: {
                **definition.identity(),
                "the training data": digest([own.train_fingerprint, own.train_checksum]),
                "the validation data": digest([own.val_fingerprint, own.val_checksum]),
                **option_parts(options, data.train.batch_size, self._settings.seed, precision),
            }
        )

    def _data_in(
        self,
        session: LiveSession,
        given: CallData | DataSplits,
        known: Provenance,
        variants: dict[Variant, DataSplits],
    ) -> DataSplits:
        """Return the call's data as it must be in this session, whose weights may be saved ones."""
        saved = session.unused_checkpoint
        arguments: list[Any] = [call["arguments"] for call in session.saved_calls()]
        arguments += [saved["settings"]] if saved else []
        seen = {
            without_objects(each["train_fingerprint"] + each["val_fingerprint"].partition(" ")[0])
            for each in arguments
        }
        # Further variants are the data as earlier releases chose it, for a session of theirs.
        met = [k for k, v in variants.items() if without_objects("".join(v.requested[:2])) in seen]
        chosen = next((k for k in met if k != Variant() or variants[k].leak is None), Variant())
        if saved is None or isinstance(given, DataSplits):
            return variants[chosen]
        if "trained_on" in saved:
            known = replace(known, trained_on=known.trained_on.loaded(saved["trained_on"]))
        if not met and session.state is None:
            directory, name = session.on_disk.chkpt_path, session.checkpointer.latest
            assert directory is not None
            features = self._comm.on_main(lambda: features_of(directory / str(name)))
            known = Provenance(features, known.trained_on)
        return given.variant(known, chosen)

    def _refuse_other_start(self, session: LiveSession) -> None:
        """A resume goes on from the newest checkpoint, and would drop an older one just loaded."""
        loaded, saved = self._loaded, session.unused_checkpoint
        directory = session.on_disk.chkpt_path
        if loaded is None or saved is None or str(loaded.parent) != str(directory):
            return
        if self._comm.on_main(lambda: read_manifest(loaded)["step"]) != saved["progress"]["step"]:
            raise SessionError(
                f"load_model has read {loaded.name}, but a resume of {session.name!r} goes on from "
                f"its newest checkpoint, {session.checkpointer.latest}. To train from the loaded "
                "weights, give another session_name; to resume, do not load them"
            )

    def _lookup_key(self, data: DataSplits) -> str:
        """Return a hash of the shapes and a sample of the data, which narrows down the sessions."""
        shapes = [() if is_lazy(p) else tuple(p.shape) for p in self._runner.estimator.parameters()]
        return digest([self._runner.name, repr(shapes), *data.requested[:2]])

    @contextmanager
    def _recognised_by(self, session: LiveSession, data: DataSplits) -> Iterator[None]:
        """Add its key, in place of one from release 0.1.0 that other objects match too."""
        checkpointer, key = session.checkpointer, self._lookup_key(data)
        vague = without_objects(key)
        replaces = vague != key and vague in checkpointer.lookup_keys
        if replaces:
            checkpointer.lookup_keys.remove(vague)
        checkpointer.add_lookup_key(key)
        yield
        if replaces and self._comm.is_main and checkpointer.session.chkpt_path:
            # A call that has nothing left to do saves no checkpoint that would say so.
            with suppress(SessionError):
                record = {**checkpointer.session.record(), "identities": checkpointer.lookup_keys}
                checkpointer.writer.update_record(**record)

    @contextmanager
    def _identity_kept(self, data: DataSplits) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(data.train.identity_kept(data.train_fingerprint, may_read=False))
            for label in data.eval_sets.keys() - {"train_eval"}:
                stack.enter_context(data.eval_sets[label].identity_kept(data.val_fingerprint, True))
            yield

    def _session_for(
        self, options: Options, variants: list[DataSplits], definition: Definition
    ) -> LiveSession:
        current, name, root = self.current, options.session_name, self._chkpt_dir
        is_untrained = current is None or current.state is None  # `save_model` may have made it.
        if name is None and options.resume_latest and is_untrained and root is not None:
            own = {
                self._lookup_key(each): self._identity(each, options, definition)
                for each in variants
            }
            config = self._settings.config
            name = self._comm.on_main(
                lambda: matching_session(root, own, config, options, self._left)
            )
        if current is not None and name in (None, current.name):
            return current
        return self._new_session(name, may_exist=options.resume_latest and name is not None)

    def _new_session(self, name: str | None = None, may_exist: bool = False) -> LiveSession:
        chosen = name or self._comm.on_main(new_session_name)
        roots = self.directories
        session = Session(chosen, *(None if root is None else root / chosen for root in roots))
        runner, own = self._runner, self._settings
        checkpointer = Checkpointer(
            session, own.config, own.chkpt_settings, runner.strategy, runner.meter, may_exist
        )
        return LiveSession(runner, own, checkpointer)

    def _publish_progress(self) -> None:
        if self.current is not None and self.current.state is not None:
            self.current.state.publish_progress()
        else:
            link = self._runner.estimator._link
            link.step = link.epoch = 0

    def save_model(self) -> str:
        if self._chkpt_dir is None:
            raise CheckpointError("there is nowhere to save: chkpt_dir is None")
        session = self.current or self._new_session()
        with session.checkpointer.opened():
            self.current = session
            return session.save_model()

    def load_model(self, epoch: Any, session: str | None, monitor: str | None, ema: bool) -> None:
        if monitor is not None and epoch != "best":
            raise ValueError(f"monitor={monitor!r} goes with 'best', not with {epoch!r}")
        current, file = self.current, EMA_WEIGHTS if ema else WEIGHTS
        if current is not None and current.checkpointer.is_open:
            current.checkpointer.wait()
        elif current is not None:
            if session is None and not is_path(epoch):
                self._comm.on_main(current.checkpointer.writer.confirm_id)
            current.checkpointer.hold_unsaved(current.state_worth_saving())
        files, source = self._read(epoch, session, monitor, file)
        if file not in files:
            raise CheckpointError(
                "that checkpoint holds no average of the weights (EMA); "
                "it was saved without ema_decay"
            )
        runner = self._runner
        weights = current.weights if current else ModuleWeights(runner.estimator, runner.strategy)
        # What `set_extra_state` puts back was trained, and is no setting of the script's.
        settings_kept = Definition(runner.estimator, ()).kept() if current else nullcontext()
        with settings_kept, self._provenance.changing():
            weights.load_state_dict(files[file])
            self._provenance.provenance = self._provenance_of(epoch, source)

    def _provenance_of(self, epoch: Any, source: AnyPath | None) -> Provenance:
        """Return that of weights that were just loaded. This trainer knows its own sessions'."""
        own = self._provenance.provenance or Provenance()
        if source is None:  # The current session has read them.
            return Provenance() if epoch == 0 else replace(own)
        features = self._comm.on_main(lambda: features_of(source))
        checkpoint = source if CheckpointName.parse(source.name) else source.parent
        self._loaded, name = absolute(checkpoint), CheckpointName.parse(checkpoint.name)
        sessions = self._left | ({self.current.name} if self.current else set())
        is_own = name is not None and name.number > 0 and checkpoint.parent.name in sessions
        return Provenance(features, own.trained_on) if is_own else Provenance(features)

    def _read(self, epoch: Any, session: str | None, monitor: str | None, file: str) -> Loaded:
        current = self.current
        if current is not None and session in (None, current.name):
            if current.state is not None and epoch == "best":
                epoch = best_epoch(current.state.early_stopping.bests, monitor)
            if epoch == "latest" and (held := current.checkpointer.held_epoch) is not None:
                epoch = held
            if isinstance(epoch, Integral) and not isinstance(epoch, bool):  # It may be in memory.
                return Loaded(current.checkpointer.read_epoch(int(epoch), file), None)
            session = current.on_disk.chkpt_dir
        return self._reader.read(epoch, session, monitor, file)
