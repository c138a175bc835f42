"""Which session a trainer works on, and the trainer's methods that need not have one yet."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch.nn.parameter import is_lazy

from trainlib.checkpoint.files import looking_again
from trainlib.checkpoint.finding import new_session_name
from trainlib.checkpoint.parent import StartFrom
from trainlib.checkpoint.session import Session
from trainlib.data.fingerprint import digest, without_objects
from trainlib.distributed.reader import CheckpointReader
from trainlib.errors import CheckpointError, SessionError
from trainlib.model.aligning import changed_fields
from trainlib.model.provenance import Provenance
from trainlib.model.runner import ModelRunner
from trainlib.model.weights.load_model import features_of
from trainlib.options import Options
from trainlib.storage.layout import CHANGED_FIELDS
from trainlib.storage.paths import AnyPath, to_path
from trainlib.training.call_data import CallData, Variant
from trainlib.training.checkpointer import Checkpointer
from trainlib.training.facts import Origin
from trainlib.training.resume.fork import note_changes, read_fork
from trainlib.training.resume.identity import Definition, Identity, option_parts
from trainlib.training.resume.live_session import LiveSession, TrainerSettings
from trainlib.training.resume.matching import matching_session
from trainlib.training.resume.model_loader import ModelLoader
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
        self._loader = ModelLoader(runner, chkpt_dir, settings.chkpt_settings.storage_options)
        self._left: frozenset[str] = frozenset()  # Sessions that `resume_latest` passes over.

    def reset(self) -> None:
        if self.current is not None:
            self._left |= {self.current.name}
        self.current = None
        self._publish_progress()

    def provenance_for(self, options: Options) -> Provenance:
        current = self.current
        return self._provenance.for_call(current is not None and _continues(current, options))

    def start_of(self, start: StartFrom) -> AnyPath:
        """Find the checkpoint that `start_from` names."""
        root, storage_options = self._chkpt_dir, self._settings.chkpt_settings.storage_options
        # It travels as text, since a path in a bucket holds the keys to it.
        found = self._comm.on_main(lambda: str(start.checkpoint(root, storage_options)))
        return to_path(found, storage_options)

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
                        self._loader.refuse_other_start(session)
                if options.start_from is not None:
                    self._fork(session, options.start_from)
                data = self._data_in(session, given, known, variants)
                with self._recognised_by(session, data), self._identity_kept(data):
                    identity = self._identity(data, options, definition)
                    state = session.begin_call(data, options, identity, overrides)
                    earlier = self._provenance.provenance
                    self._loader.forget()
                    self._note_provenance(data)
                    try:
                        yield session, state, data
                    finally:
                        self._loader.note_weights()
                        if state is not None:
                            paths = state.attributes.paths_in_use()
                            note_changes(state.roots, paths, state.flags.state_dict())
                            if state.progress.step == 0:
                                self._provenance.provenance = earlier
            finally:
                has_trained = session.state is not None and session.state.progress.step > 0
                if session is not previous and not has_trained:
                    session.checkpointer.writer.discard()
                    self.current, self._left = previous, left
                self._publish_progress()

    def _fork(self, session: LiveSession, start: StartFrom) -> None:
        """A fork that has begun goes on from where it stands, and needs its parent no more."""
        if not session.has_begun:
            reader, seed = CheckpointReader(self._runner.strategy), self._settings.seed
            session.start_from(
                looking_again(lambda: read_fork(start, self.start_of(start), reader, seed))
            )
        elif not start.is_start_of(parent := session.parent):
            origin = f"started from {parent['start_from']}" if parent else "is no fork"
            raise SessionError(
                f"session {session.name!r} {origin}, so it cannot start from {start}; give the "
                "fork a session_name of its own, or to go on with this one leave start_from out"
            )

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
            features = self._comm.on_main(lambda: features_of(session.source))
            known = Provenance(features, known.trained_on)
        return given.variant(known, chosen)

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
        is_open = is_untrained or options.start_from is not None
        if name is None and options.resume_latest and is_open and root is not None:
            own = {
                self._lookup_key(each): self._identity(each, options, definition)
                for each in variants
            }
            config = self._settings.config
            name = self._comm.on_main(
                lambda: matching_session(root, own, config, options, self._left)
            )
        if current is not None and _continues(current, replace(options, session_name=name)):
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
            self._loader.note_weights(are_saved_apart=True)
            return session.save_model()

    def load_model(self, epoch: Any, session: str | None, monitor: str | None, ema: bool) -> None:
        self._loader.load(self.current, self._left, epoch, session, monitor, ema)

    def origin_of_weights(self, is_within_train: bool) -> Origin:
        return self._loader.origin(self.current, is_within_train)


def _continues(current: LiveSession, options: Options) -> bool:
    """Say whether a call goes on in the current session. With no name, a fork starts another."""
    if options.session_name is None:
        return options.start_from is None
    return options.session_name == current.name
