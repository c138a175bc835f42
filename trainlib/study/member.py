"""Training, scoring and rebuilding one member. This is what runs in a worker."""

import copy
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from trainlib.callback import Callback
from trainlib.callbacks.time_limit import TimeLimit
from trainlib.checkpoint.finding import storage_at
from trainlib.checkpoint.history import History
from trainlib.data.loading.inputs import data_input
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.tables.features import Features
from trainlib.errors import SessionError, TrainlibError, is_pruning, only_warnings
from trainlib.estimator import Estimator
from trainlib.model.provenance import TrainedWeights, note_features, recognise, trained_weights
from trainlib.model.table_encoder import encoders_in
from trainlib.reporting.study_record import RESULT
from trainlib.storage.paths import AnyPath, to_path
from trainlib.study.control import StopFile
from trainlib.study.folds import Data, Fold, as_scored, training_part
from trainlib.study.grid import TRAIN_DATA, Member, wants_train_data
from trainlib.trainer import Trainer
from trainlib.training.resume.identity import Definition, Identity, brief, differences
from trainlib.utils.config import plain_value
from trainlib.utils.rng import seeded
from trainlib.utils.text import printable
from trainlib.utils.tree import reachable_leaves, to_cpu

SAVE_PERIOD = timedelta(seconds=5)  # A small member's epoch may take less time than its save.
_TRANSFORMS = ("train_transform", "val_transform", "train_batch_transform")

# The parameters that members have trained in this process, by their ids.
_trained: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class SharedWeightsError(TrainlibError):
    """`build` gives weights that know a test part. It ends the study, and not one member."""


class Outcome(NamedTuple):
    """What has become of a member.

    Attributes:
        result: What result.json holds, or None if it has failed.
        is_paused: Its time ran out, and the next call of `train` goes on with it.
        history, weights, features: Only of a study that writes no checkpoints.
    """

    result: Mapping[str, Any] | None
    error: str | None = None
    traceback: str = ""
    warnings: Sequence[str] = ()
    history: History | None = None
    weights: Mapping[str, Any] | None = None
    is_paused: bool = False
    features: Features | None = None

    @classmethod
    def of_death(cls, cause: object) -> "Outcome":
        error = " ".join(f"its worker has died: {cause}".split())
        return cls(None, error, error)


class Plan(NamedTuple):
    """All that the members of one call of `Study.train` have in common.

    Attributes:
        trainer_arguments: With the study's own directories, as absolute paths or URLs.
        can_resume: Whether the study has a name and a directory by which it is found again.
        known_weights: Those of the study's own process, of which a worker has only copies.
        legacy_split: Whether the data is split as release 0.1.0 did it.
    """

    build: Callable[..., Estimator[Any]]
    dataset: Data
    batch_map: Any
    folds: Sequence[Fold]
    options: Mapping[str, Any]
    trainer_arguments: Mapping[str, Any]
    can_resume: bool
    known_weights: TrainedWeights
    legacy_split: bool = False

    def directory(self) -> AnyPath | None:
        root = self.trainer_arguments["chkpt_dir"]
        settings = self.trainer_arguments.get("chkpt_kwargs") or {}
        return None if root is None else to_path(root, settings.get("storage_options"))

    def options_of(self, member: Member) -> dict[str, Any]:
        return {**self.options, **member.point.for_train}

    def pass_options(self, member: Member) -> dict[str, Any]:
        options = self.options_of(member)
        return {k: options[k] for k in ("batch_size", "dataloader_kwargs") if options.get(k)}

    def test_data(self, member: Member) -> Data | None:
        test = self.folds[member.fold or 0].test
        return None if test is None else as_scored(test, self.options_of(member))

    def identity_of(self, member: Member, estimator: Estimator[Any]) -> Identity:
        """Return that of a newly built model and the transforms. study.json has the rest."""
        options = self.options_of(member)
        given = [self.dataset, options.get("val_data")]
        inputs = [data_input(each, "the data", 1, {}) for each in given if each is not None]
        functions = [self.batch_map, *map(options.get, _TRANSFORMS)]
        functions += [(options.get("dataloader_kwargs") or {}).get("collate_fn")]
        functions += [function for each in inputs for function in each.functions()]
        return brief(Definition(estimator, functions).identity())

    def refuse_other_result(self, member: Member, result: Mapping[str, Any]) -> None:
        """Raise if a finished member was trained with another model or other transforms."""
        if "identity" in result:
            estimator = self._built(member, self._training_part(member)[0])
            if changes := differences(result["identity"], self.identity_of(member, estimator)):
                raise other_way(
                    self.directory(), f"for {member.name}, {'; '.join(changes.values())}"
                )

    def run(self, member: Member, device: Any, stop: StopFile | None = None) -> Outcome:
        """Train it, or go on from its newest checkpoint, and score it."""
        warnings: list[str] = []

        def collect(message: str) -> bool:
            warnings.append(message)  # The study gives each once, and in its own process.
            return False

        with only_warnings(collect):
            try:
                outcome = self._trained(member, device, stop)
            except Exception as error:
                if self._ends_study(error, member):
                    raise
                trace = traceback.format_exc().replace(str(error), printable(error))
                outcome = Outcome(None, f"{type(error).__name__}: {error}", trace)
        return outcome._replace(warnings=warnings)

    def _ends_study(self, error: Exception, member: Member) -> bool:
        """A member that another process is training has not failed, and its point may be best."""
        if isinstance(error, SessionError) and (directory := self.directory()) is not None:
            return storage_at(directory / member.name).is_locked()
        return isinstance(error, SharedWeightsError) or is_pruning(error)

    def _trained(self, member: Member, device: Any, stop: StopFile | None) -> Outcome:
        train, options = self._training_part(member)
        callbacks = _copies_of(self.trainer_arguments.get("callbacks", ()))
        trainer = self._trainer(member, train, device=device, callbacks=callbacks)
        _refuse_shared_weights(trainer.estimator)
        self._refuse_known_test(member, trainer)
        directory, identity = self.directory(), self.identity_of(member, trainer.estimator)
        options |= {"session_name": member.name, "resume_latest": directory is not None}
        options.setdefault("chkpt_every", SAVE_PERIOD)
        with (
            seeded(member.seed),
            stop.polling(stop.is_set, trainer.stop) if stop else nullcontext(),
        ):
            trainer.train(train, self.batch_map, **options)
        has_expired = any(isinstance(each, TimeLimit) and each.has_expired for each in callbacks)
        goes_on = (has_expired and self.can_resume) or (stop is not None and stop.was_set)
        if (trainer.facts.get("state") == "stopped" and goes_on) or trainer.step == 0:
            return Outcome(None, f"stopped at step {trainer.step}, before its end", is_paused=True)
        result = _result_of(trainer) | {"identity": identity}
        if trainer.best_epoch is not None:
            trainer.load_model("best", ema=_scores_ema(result))
        if (test := self.test_data(member)) is not None:
            scores = trainer.evaluate(test, self.batch_map, **self.pass_options(member))
            result["scores"] |= {f"test/{name}": value for name, value in scores.items()}
        if directory is None:
            weights = to_cpu(trainer.estimator.state_dict())
            features = trainer._runner.provenance.features()
            return Outcome(result, history=trainer.history, weights=weights, features=features)
        text = json.dumps(plain_value(result, "a result"), indent=1) + "\n"
        storage_at(directory / member.name).replace_text(RESULT, text)
        return Outcome(result)

    def _refuse_known_test(self, member: Member, trainer: Trainer[Any, Any]) -> None:
        known = {**self.known_weights, **trained_weights()}
        record = recognise(trainer.estimator, trainer._runner.strategy, known)
        test = self.folds[member.fold or 0].test
        if not record or test is None or self.options_of(member).get("allow_overlap"):
            return
        if count := record.count_in(test._view(), ItemKeys(record.unread)):
            raise SharedWeightsError(
                f"build returns weights, or a fitted TableEncoder, that have learnt from {count:,} "
                f"of the {len(test):,} test items of {member.name}, so its score would be too "
                "good; make a new model in build. If that is meant, pass allow_overlap=True"
            )

    def rebuilt(self, member: Member, outcome: Outcome) -> Trainer[Any, Any]:
        """A new trainer whose estimator has the weights that the member was scored with."""
        assert outcome.result is not None
        trainer = self._trainer(member, self._training_part(member)[0], callbacks=())
        if outcome.weights is not None:
            trainer.estimator.load_state_dict(outcome.weights)
            note_features(trainer.estimator, outcome.features or Features.of(self.dataset._view()))
        else:
            epoch = "latest" if outcome.result["best_epoch"] is None else "best"
            trainer.load_model(epoch, session=member.name, ema=_scores_ema(outcome.result))
        return trainer

    def _training_part(self, member: Member) -> tuple[Data, dict[str, Any]]:
        fold = self.folds[member.fold or 0]
        return training_part(self.dataset, fold, self.options_of(member), self.legacy_split)

    def _built(self, member: Member, train: Data) -> Estimator[Any]:
        arguments = dict(member.point.for_build)
        if wants_train_data(self.build):
            arguments[TRAIN_DATA] = train
        with seeded(member.seed):
            return self.build(**arguments)

    def _trainer(self, member: Member, train: Data, **changes: Any) -> Trainer[Any, Any]:
        estimator = self._built(member, train)
        config = {**self.trainer_arguments["config"], **member.point.plain}
        own = {"seed": member.seed, "verbose": False, "config": config, **changes}
        return Trainer(estimator, **{**self.trainer_arguments, **own})


def other_way(study: object, changes: str) -> SessionError:
    return SessionError(
        f"the study {study} was begun in another way: {changes}. Its members could not "
        "be compared with new ones, so give another name, or delete it"
    )


def _copies_of(callbacks: Sequence[Callback]) -> list[Callback]:
    """They share an Optuna trial, since a copy would report to a copy of its search."""
    held = reachable_leaves([vars(each) for each in callbacks])
    trials = {id(each): each for each in held if type(each).__module__.startswith("optuna.")}
    return copy.deepcopy(list(callbacks), trials)


def _result_of(trainer: Trainer[Any, Any]) -> dict[str, Any]:
    """With the validation scores of the best epoch, or of the last if none is best."""
    monitors, best = trainer.facts["monitors"], trainer.best_epoch
    row = trainer.history[-1 if best is None else best]
    names = [name for name in row if name.startswith(("val/", "val_ema/")) or name in monitors]
    monitor = next(iter(monitors), None)
    return {
        "best_epoch": best,
        "monitor": monitor,
        "mode": trainer.facts["monitor_modes"].get(monitor),
        "scores": {name: row[name] for name in names},
    }


def _scores_ema(result: Mapping[str, Any]) -> bool:
    return str(result["monitor"]).startswith("val_ema/")


def _refuse_shared_weights(estimator: Estimator[Any]) -> None:
    trainable = [(name, each) for name, each in estimator.named_parameters() if each.requires_grad]
    for name, tensor in (*trainable, *estimator.named_buffers()):
        if id(tensor) in _trained:
            raise SharedWeightsError(
                f"build has returned {name!r} for another member before, so one member would "
                "start from what another has learnt of its test part; make the model in build, "
                "or if it was pretrained on other data, copy it there with copy.deepcopy"
            )
    # An encoder with no categories has no parameters, but it learns all the same.
    statistics = [each.median for each in encoders_in(estimator) if not each.is_fitted]
    _trained.update({id(each): each for each in (*dict(trainable).values(), *statistics)})
