"""A study's own file, which keeps a later run from mixing its members with those of other data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from trainlib.checkpoint.finding import is_session, storage_at
from trainlib.data.fingerprint import digest, digest_positions, without_objects
from trainlib.data.loading.inputs import DataInput, data_input
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.data.sequence import as_view
from trainlib.errors import SessionError, nearest
from trainlib.options import Options
from trainlib.reporting.study_record import (
    PLAN,
    STUDY_FORMAT,
    is_study,
    point_key,
    read_plan,
    read_result,
    studies_in,
)
from trainlib.storage.base import Storage
from trainlib.storage.paths import FILE_ERRORS, AnyPath
from trainlib.study.folds import Folds, folds_of, training_part
from trainlib.study.grid import Member, Point
from trainlib.study.member import Outcome, Plan, other_way
from trainlib.utils.config import differences, plain_value

# These change no result, so people may change them to get a study going again.
_FREE_OPTIONS = (
    "summarize_every",
    "log_every_steps",
    "chkpt_every",
    "chkpt_every_steps",
    "keep_last",
    "allow_overlap",
)
_BINDING_LOADER_OPTIONS = ("shuffle", "drop_last", "collate_fn")
_FOLDS = "the folds' fingerprint"
_OLD_CHECKSUM, _OLD_FOLDS = "the data's checksum", "split as in 0.1.0"


def has_older_folds(plan: Plan, folds: Folds) -> bool:
    """Whether the study on disk was begun by release 0.1.0, whose rules gave other folds."""
    if (directory := plan.directory()) is None or not is_study(directory):
        return False
    saved = read_plan(directory)["settings"]
    if _OLD_CHECKSUM not in saved and not saved.get(_OLD_FOLDS):
        return False
    with suppress(ValueError):
        older = folds_of(plan.dataset._view(), folds, plan.options, legacy_split=True)
        return bool(
            saved.get(_FOLDS)
            == _fingerprint_of_folds(plan._replace(folds=older, legacy_split=True))
        )
    return False


@contextmanager
def opened(directory: AnyPath, plan: Plan, members: Sequence[Member]) -> Iterator[None]:
    """The block in which this process alone runs the study. study.json then has its members."""
    if is_session(directory):
        raise SessionError(f"{directory} is a session; give the study another name")
    settings, storage = _settings(plan), storage_at(directory)
    with ExitStack() as stack:
        try:
            storage.create()
            stack.callback(storage.unlock)
            _lock(storage)
            text = json.dumps(_merged(directory, plan, settings, members), indent=1) + "\n"
            # In a bucket, the storage that has the lock would only queue it.
            storage_at(storage.guarded_directory()).replace_text(PLAN, text)
        except FILE_ERRORS as error:
            raise SessionError(
                f"cannot write to {directory}: {error}; choose another chkpt_dir, or None to do "
                "without"
            ) from error
        yield


def read_members(directory: AnyPath) -> list[tuple[Member, Outcome]]:
    """Return every member that study.json lists. Their points have only plain values."""
    if not is_study(directory):
        near = [*studies_in(directory), *studies_in(directory.parent)]
        advice = nearest(directory.name, [each.name for each in near])
        raise SessionError(f"{directory} is no study's directory; {advice}")
    points: dict[str, Point] = {}
    members = []
    for name, about in read_plan(directory)["members"].items():
        plain = about["point"]
        point = points.setdefault(point_key(plain), Point(plain, plain, {}, {}))
        result = read_result(directory / name)
        outcome = Outcome(result, None if result else "it has not finished")
        members.append((Member(point, about.get("seed"), about.get("fold"), name), outcome))
    return members


def _lock(storage: Storage) -> None:
    try:
        storage.lock()
    except SessionError as error:
        raise SessionError(
            f"the study {storage.directory} is running already; wait for it to end, or give this "
            "one another name"
        ) from error


def _merged(
    directory: AnyPath, plan: Plan, settings: dict[str, Any], members: Sequence[Member]
) -> dict[str, Any]:
    """What study.json holds with these members, unless it was written for other data or options."""
    known = {}
    if is_study(directory):
        saved, own = read_plan(directory), dict(settings)
        if _OLD_CHECKSUM in saved["settings"]:
            own[_OLD_CHECKSUM] = digest([_old_checksum(each) for each in _inputs(plan)])
        shared = saved["settings"].keys() & own.keys()  # A later release may have more.
        old, new = ({key: each[key] for key in shared} for each in (saved["settings"], own))
        if changes := differences(old, new):
            raise other_way(directory, "; ".join(sorted(changes)))
        known = saved["members"]
    for each in members:
        known[each.name] = {"point": each.point.plain, "seed": each.seed, "fold": each.fold}
    return {"format": STUDY_FORMAT, "settings": settings, "members": known}


def _settings(plan: Plan) -> dict[str, Any]:
    """All that members have in common and that decides their results, as far as it can be seen."""
    options = Options.parse(plan.options)
    described = {k: v for k, v in options.described().items() if k not in _FREE_OPTIONS}
    loading = described["dataloader_kwargs"] or {}
    described["dataloader_kwargs"] = {
        k: loading[k] for k in _BINDING_LOADER_OPTIONS if k in loading
    }
    inputs, keys = _inputs(plan), ItemKeys()
    arguments: Mapping[str, Any] = plan.trainer_arguments
    settings = {
        "the data's fingerprint": digest([each.fingerprint(True) for each in inputs]),
        "the hash of the data's values": digest([each.checksum(keys) for each in inputs]),
        _FOLDS: _fingerprint_of_folds(plan),
        _OLD_FOLDS: plan.legacy_split,
        "precision": arguments.get("precision", "fp32"),
        "config": arguments["config"],
    }
    return dict(plain_value(described | settings, "the settings"))


def _inputs(plan: Plan) -> list[DataInput]:
    options = Options.parse(plan.options)
    given = [plan.dataset] if options.val_data is None else [plan.dataset, options.val_data]
    given.extend(options.aux_loaders.values())  # A monitor may be one of their scores.
    return [data_input(each, "the data", 1, {}) for each in given]


def _fingerprint_of_folds(plan: Plan) -> str:
    parts = [
        (training_part(plan.dataset, fold, plan.options, plan.legacy_split)[0], fold.test)
        for fold in plan.folds
    ]
    return digest([digest_positions(p.indices) for pair in parts for p in pair if p is not None])


def _old_checksum(given: DataInput) -> str | None:
    """Return what release 0.1.0 stored for the values of this data."""
    view = given.whole_dataset() if given.loader is None else as_view(given.loader.dataset)
    if view is not None:
        return view._checksum(np.arange(len(view)))
    return without_objects(digest(given.data)) if isinstance(given.data, list | tuple) else None
