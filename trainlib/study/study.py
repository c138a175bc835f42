"""What the user calls."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, Generic, Literal, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypedDict, Unpack

from trainlib.callback import Callback
from trainlib.checkpoint.finding import check_session_name, new_session_name
from trainlib.checkpoint.history import History
from trainlib.checkpoint.session import Session
from trainlib.checkpoint.settings import CheckpointKwargs
from trainlib.data.dataset import BatchedDataset, DatasetView, I
from trainlib.data.fingerprint import digest
from trainlib.data.sequence import ExternalData, PairDataset, TorchDataset, as_view, is_map_style
from trainlib.data.splitting.split import MOST_FOLDS
from trainlib.errors import TrainlibError, check_names
from trainlib.estimator import Estimator, K
from trainlib.model.batches import bind_trainer
from trainlib.model.export.ensemble import Ensemble
from trainlib.model.provenance import trained_weights
from trainlib.options import Location, Options, PassOptions, TrainOptions
from trainlib.reporting.rows import Rows
from trainlib.reporting.study_record import MemberRecord, StudyRecord, read_result
from trainlib.storage.paths import AnyPath, absolute, to_path
from trainlib.study.averaging import mean_by_item, rows_in
from trainlib.study.folds import Folds, folds_of
from trainlib.study.grid import Grid, Member, Point, check_size, find_point, points_of, seeds_of
from trainlib.study.jobs import Jobs
from trainlib.study.member import Outcome, Plan
from trainlib.study.progress import Progress
from trainlib.study.saved import has_older_folds, opened, read_members
from trainlib.supervised import SupervisedBatch
from trainlib.trainer import Trainer
from trainlib.utils.config import plain_config
from trainlib.utils.text import printable
from trainlib.utils.tree import map_tensors, private_copy

B = TypeVar("B")

_SET_BY_THE_STUDY = ("session_name", "resume_latest", "summary_writer")


class TrainerArguments(TypedDict, total=False):
    """The arguments of `Trainer` that a study passes on."""

    device: torch.device | str | int | None
    chkpt_dir: Location | None
    tblog_dir: Location | None
    precision: Literal["fp32", "bf16", "bf16-true", "fp16"]
    compile: bool | Literal["auto"]
    channels_last: bool
    callbacks: Iterable[Callback]
    verbose: bool
    config: object
    chkpt_kwargs: CheckpointKwargs | None


class Study(Generic[I, K]):
    """Trains a member for each point of a grid, each seed and each fold, and sums them up.

    ```python
    study = Study(build, grid={"dropout": [0.0, 0.3], "lr": [1e-3, 1e-2]}, seeds=2, name="digits")
    study.train(data, to_batch, folds=5, dataset_split_kwargs={"stratify": 1}, max_epochs=30)
    print(study.summary(), study.best)
    ```

    Args:
        build: Makes a new estimator, under the member's seed. It gets the point's values that it
            names, and the member's training part if it names `train_data`.
        grid: A mapping of lists, or a list of points. A key that `build` does not name is an
            option of `train`.
        seeds: How many, counting from 0, or a list of them.
        name: Its directory in `chkpt_dir` and `tblog_dir`. With a name, the same script again
            skips the members that have finished and resumes the others.
        n_jobs: Members that train at once, through joblib. -1 is one for each core.
        **trainer_arguments: For each member's `Trainer`. A member gets copies of the `callbacks`.
    """

    _opened: AnyPath | None = None  # The directory of a study that `open` has given.

    def __init__(
        self,
        build: Callable[..., Estimator[K]],
        *,
        grid: Grid | None = None,
        seeds: int | Iterable[int] = 1,
        name: str | None = None,
        n_jobs: int = 1,
        **trainer_arguments: Unpack[TrainerArguments],
    ) -> None:
        if "seed" in trainer_arguments:
            raise TypeError("a study's members have their own seeds; pass seeds=[...]")
        check_names("argument", trainer_arguments, TrainerArguments.__annotations__)
        if name is not None:
            check_session_name(name)
        if isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs == 0:
            raise ValueError(
                f"n_jobs must be a number of jobs, or -1 for all cores, not {n_jobs!r}"
            )
        self._build, self._seeds = build, seeds_of(seeds)
        self._points = points_of(grid, build, len(self._seeds))
        self._given_name, self._name, self._n_jobs = name, name or "", n_jobs
        self._arguments: dict[str, Any] = dict(trainer_arguments)
        self._arguments["callbacks"] = tuple(trainer_arguments.get("callbacks", ()))
        config = trainer_arguments.get("config")
        self._arguments["config"] = {} if config is None else plain_config(config)
        self._plan: Plan | None = None
        self._members: list[tuple[Member, Outcome]] = []

    @staticmethod
    def open(path: Location, storage_options: Mapping[str, Any] | None = None) -> Study[Any, Any]:
        """Read the study in a directory such as "chkpt/digits", or at a URL, as it stands now.

        It needs no code and no data, and gives `results`, `summary()`, `best` and plots, over
        every point that any run has added. `storage_options` are for fsspec.
        """
        directory = absolute(to_path(path, storage_options))
        study: Study[Any, Any] = Study.__new__(Study)
        study._opened, study._name, study._members = (
            directory,
            directory.name,
            read_members(directory),
        )
        study._points = list({id(each.point): each.point for each, _ in study._members}.values())
        return study

    def __repr__(self) -> str:
        name = f" {self._name!r}" if self._name else ""
        finished = sum(outcome.result is not None for _, outcome in self._members)
        return f"<Study{name} of {len(self._points)} points; {finished} members finished>"

    @overload
    def train(
        self,
        dataset: BatchedDataset[I, B],
        batch_map: Callable[[B, Trainer[I, K]], K],
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    @overload
    def train(
        self,
        dataset: BatchedDataset[I, B],
        batch_map: Callable[[B], K],
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    @overload
    def train(
        self,
        dataset: BatchedDataset[I, K] | TorchDataset[Mapping[str, object]],
        batch_map: None = None,
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    @overload
    def train(
        self: Study[I, SupervisedBatch],
        dataset: PairDataset[I] | TorchDataset[I],
        batch_map: None = None,
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    @overload
    def train(
        self,
        dataset: TorchDataset[I],
        batch_map: Callable[[Any, Trainer[I, K]], K],
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    @overload
    def train(
        self,
        dataset: TorchDataset[I],
        batch_map: Callable[[Any], K],
        *,
        folds: Folds = None,
        **options: Unpack[TrainOptions],
    ) -> None: ...
    def train(
        self, dataset: Any, batch_map: Any = None, *, folds: Folds = None, **options: Any
    ) -> None:
        """Train and score every member that has not finished.

        A member that fails gets its `error` in `results`. If all fail, it raises. So it does
        if the study is running in another process, or if a callback raises `optuna.TrialPruned`.

        Args:
            dataset: A map-style dataset.
            batch_map: As for `Trainer.train`.
            folds: A number, or pairs of training and test indices. A fold's test part is scored
                once, with the best weights. Validation is split from its training part.
            **options: Those of `Trainer.train`. `dataset_split_kwargs` serves both splits.
        """
        self._refuse_if_opened()
        if isinstance(dataset, list | tuple) or not is_map_style(dataset):
            raise TypeError(
                f"a study needs a map-style dataset to divide, not a {type(dataset).__name__}"
            )
        self._check_options(options)
        self._name, self._members = self._given_name or new_session_name(), []
        self._plan = plan = self._plan_for(as_view(dataset), batch_map, folds, options)
        numbers = [None] if folds is None else range(len(plan.folds))
        check_size(points=len(self._points), seeds=len(self._seeds), folds=len(numbers))
        members = [Member(p, s, f) for p in self._points for s in self._seeds for f in numbers]
        directory = plan.directory()
        with nullcontext() if directory is None else opened(directory, plan, members):
            self._members = list(zip(members, self._outcomes_of(plan, members), strict=True))
        if all(each.result is None and not each.is_paused for _, each in self._members):
            member, outcome = self._members[0]
            raise TrainlibError(
                f"all {len(members)} members have failed. The first, {member.name}, ended with\n\n"
                + "\n".join(map(printable, outcome.traceback.split("\n")))
            )

    def _plan_for(
        self, whole: DatasetView, batch_map: Any, folds: Folds, options: Mapping[str, Any]
    ) -> Plan:
        arguments = self._own_arguments()
        can_resume = self._given_name is not None and arguments["chkpt_dir"] is not None
        folds = list(islice(folds, MOST_FOLDS + 1)) if isinstance(folds, Iterator) else folds
        plan = Plan(
            self._build, whole, batch_map, [], options, arguments, can_resume, trained_weights()
        )
        if can_resume and has_older_folds(plan, folds):
            plan = plan._replace(legacy_split=True)
        return plan._replace(folds=folds_of(whole, folds, options, plan.legacy_split))

    def _check_options(self, options: Mapping[str, Any]) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError(
                "a study starts its own jobs; run it with python and n_jobs, not torchrun"
            )
        for point in self._points:
            for key in point.for_train.keys() & options.keys():
                raise TypeError(f"{key} is in the grid, so it cannot be given to train as well")
            merged = {**options, **point.for_train}
            for key in merged.keys() & _SET_BY_THE_STUDY:
                raise TypeError(f"a study sets {key} for each member; to resume, give it a name")
            if "test" in Options.parse(merged).aux_loaders:
                raise ValueError("in a study 'test' is a fold's part; give the data another label")

    def _own_arguments(self) -> dict[str, Any]:
        """A worker may have another current directory, so paths are made absolute."""
        arguments, defaults = dict(self._arguments), inspect.signature(Trainer).parameters
        storage_options = (arguments.get("chkpt_kwargs") or {}).get("storage_options")
        for key in ("chkpt_dir", "tblog_dir"):
            root = arguments.get(key, defaults[key].default)
            path = None if root is None else absolute(to_path(root, storage_options))
            arguments[key] = None if path is None else str(path / self._name)
        return arguments

    def _outcomes_of(self, plan: Plan, members: list[Member]) -> list[Outcome]:
        done: dict[str, Outcome] = {}
        if (directory := plan.directory()) is not None:
            results = {each.name: read_result(directory / each.name) for each in members}
            done = {name: Outcome(result) for name, result in results.items() if result}
            finished = (each for each in members if each.name in done)
            for member in {id(each.point): each for each in finished}.values():
                plan.refuse_other_result(member, results[member.name] or {})
        progress = Progress(
            self._name, len(members), len(done), self._arguments.get("verbose", True)
        )

        def report(member: Member, outcome: Outcome) -> None:
            done[member.name] = outcome
            progress.add(member, outcome)

        with progress.shown():
            Jobs(plan, self._n_jobs, report).run([m for m in members if m.name not in done])
        return [done[each.name] for each in members]

    @property
    def name(self) -> str:
        """The name that was given, or else the one that the latest call of `train` made."""
        return self._name

    @property
    def results(self) -> list[dict[str, Any]]:
        """A row for each member: its point, `seed`, `fold`, `session` (the directory),
        `best_epoch`, that epoch's scores as `val/…` and `test/…`, and `error`."""
        directory, rows = self._directory(), Rows()
        for member, outcome in self._members:
            result = outcome.result or {"best_epoch": None, "scores": {}}
            session = None if directory is None else str(directory / member.name)
            about = {"seed": member.seed, "fold": member.fold, "session": session}
            about["best_epoch"] = result["best_epoch"]
            rows.append({**member.point.plain, **about, **result["scores"], "error": outcome.error})
        return rows

    def summary(self) -> list[dict[str, Any]]:
        """A row for each point: its finished `runs`, and each score's mean and `<name>_std`."""
        return Rows(self._record(with_histories=False).summary())

    @property
    def best(self) -> dict[str, Any]:
        """The point with the best mean of the first monitor. Test scores play no part in it."""
        return dict(self._best_point().values)

    def out_of_fold(self, *, point: Mapping[str, Any] | None = None) -> Any:
        """Each item's output, in the data's order, from the members that held it out.

        They are the best point's, or those of `point`, which needs only enough of its values to
        tell it from the others. An item that is in no test part, as the earliest windows of a
        series are, gets NaN.
        """
        plan = self._trained_plan()
        if plan.folds[0].test is None:
            raise ValueError("out_of_fold needs folds; pass folds=5 to train")
        # Copies of an item share a row, so that each gets the output whichever was predicted.
        items, row_of_item = np.unique(plan.dataset.indices, return_inverse=True)

        def predicted() -> Iterator[tuple[Any, Tensor]]:
            for member, trainer in self._trainers(point):
                test = plan.test_data(member)
                assert test is not None
                output = trainer.predict(test, plan.batch_map, **plan.pass_options(member))
                yield output, torch.from_numpy(np.searchsorted(items, test.indices))

        rows = torch.from_numpy(row_of_item)
        return map_tensors(lambda mean: mean[rows], mean_by_item(predicted(), len(items)))

    def predict(
        self,
        data: BatchedDataset[Any, Any] | ExternalData[Any],
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        *,
        point: Mapping[str, Any] | None = None,
        **options: Unpack[PassOptions],
    ) -> Any:
        """The mean output of the best point's members, or of `point`'s.

        It takes what `Trainer.predict` takes.
        """
        if isinstance(data, Iterator):
            raise TypeError("each member reads the data, so pass a dataset, a list or a DataLoader")
        outputs = (each.predict(data, batch_map, **options) for _, each in self._trainers(point))
        rows = torch.arange(rows_in(first := next(outputs)))
        return mean_by_item(((each, rows) for each in chain([first], outputs)), len(rows))

    def estimators(self, *, point: Mapping[str, Any] | None = None) -> list[Estimator[K]]:
        """The best point's members, or `point`'s, with their best weights and in eval mode."""
        return [trainer.estimator.eval() for _, trainer in self._trainers(point)]

    def export(
        self,
        path: Location,
        batch: Any,
        batch_map: Callable[..., Mapping[str, object]] | None = None,
        *,
        point: Mapping[str, Any] | None = None,
        output: Literal["logits", "probabilities", "values"] | None = None,
        dynamic_axes: Mapping[str, Iterable[int]] | None = None,
    ) -> None:
        """Write the ensemble that `predict` uses as one file, as `Trainer.export` would."""
        if os.fspath(path).endswith(".safetensors"):
            raise ValueError(
                "safetensors holds weights alone, and so no ensemble; export to .pt2 or .onnx, or "
                "save each of estimators()"
            )
        trainers = [trainer for _, trainer in self._trainers(point)]
        shared_map = _shared_batch_map(batch_map, trainers, batch)
        ensemble = Ensemble([trainer.estimator for trainer in trainers])
        Trainer(ensemble, trainers[0].device, None, None, verbose=False).export(
            path, batch, shared_map, output=output, dynamic_axes=dynamic_axes
        )

    def _directory(self) -> AnyPath | None:
        return self._opened or self._trained_plan().directory()

    def _trained_plan(self) -> Plan:
        self._refuse_if_opened()
        if self._plan is None or not self._members:
            raise RuntimeError(
                "this study has no results yet; call train, which skips the members of a named "
                "study that have finished"
            )
        return self._plan

    def _refuse_if_opened(self) -> None:
        if self._opened is not None:
            raise RuntimeError(
                "Study.open gives results, summary() and best, but has no models and no data; for "
                f"those, make Study(build, name={self._name!r}, ...) and call train, which skips "
                "the members that have finished"
            )

    def _record(self, with_histories: bool = True) -> StudyRecord:
        """`plot_history` calls it too."""
        directory, members = self._directory(), []
        for member, outcome in self._members:
            history = outcome.history or History()
            if with_histories and directory is not None and outcome.result is not None:
                history = Session.at(directory / member.name).history
            members.append(MemberRecord.of(member.point.plain, outcome.result, history))
        return StudyRecord(self._name, members)

    def _best_point(self) -> Point:
        record = self._record(with_histories=False)
        if len(self._points) == 1 and all(each.scores is not None for each in record.members):
            return self._points[0]
        if len(self._points) > 1 and (len(record.monitors()) > 1 or None in record.monitors()):
            raise ValueError("no point is best: all need one monitor, such as the validation loss")
        if not (ranking := record.ranking()):
            raise TrainlibError(
                "no point is best: each has a member that has failed, or has no finite score; "
                "see the errors in results"
            )
        return self._points[next(iter(ranking))]

    def _trainers(
        self, point: Mapping[str, Any] | None
    ) -> Iterator[tuple[Member, Trainer[Any, Any]]]:
        plan = self._trained_plan()
        chosen = self._best_point() if point is None else find_point(self._points, point)
        members = [(member, outcome) for member, outcome in self._members if member.point is chosen]
        for member, outcome in members:
            if outcome.result is None:
                raise TrainlibError(f"the member {member.name} has no weights: {outcome.error}")
        return ((member, plan.rebuilt(member, outcome)) for member, outcome in members)


def _shared_batch_map(batch_map: Any, trainers: list[Trainer[Any, Any]], batch: Any) -> Any:
    """Return it with one argument. A file has one set of inputs, which must suit every member."""
    maps = [bind_trainer(batch_map, trainer) for trainer in trainers]
    if (
        len({digest(each(private_copy(batch))) for each in maps if each and each is not batch_map})
        > 1
    ):
        raise ValueError(
            "the batch map gives each member other inputs, and one file cannot take them all; "
            "do that work inside the model, as TableEncoder does"
        )
    return maps[0]
