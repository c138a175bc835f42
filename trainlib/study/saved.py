"""A study's own file, which keeps a later run from mixing its members with those of other data."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainlib.checkpoint.paths import FILE_ERRORS, AnyPath
from trainlib.checkpoint.sessions import is_session, storage_at
from trainlib.checkpoint.studies import PLAN, STUDY_FORMAT, is_study, read_plan
from trainlib.config import differences, plain_value
from trainlib.data.fingerprint import digest, digest_positions
from trainlib.data.inputs import data_input
from trainlib.errors import SessionError
from trainlib.options import Options
from trainlib.study.folds import training_part
from trainlib.study.grid import Member
from trainlib.study.member import Plan, warnings_collected

# These change no result, so people may change them to get a study going again.
_FREE_OPTIONS = (
    "summarize_every",
    "log_every_steps",
    "chkpt_every",
    "chkpt_every_steps",
    "keep_last",
)
_BINDING_LOADER_OPTIONS = ("shuffle", "drop_last", "collate_fn")


def record_plan(directory: AnyPath, plan: Plan, members: Sequence[Member]) -> None:
    """Add the members to study.json, unless it was written for other data or options."""
    if is_session(directory):
        raise SessionError(f"{directory} is a session; give the study another name")
    settings, known = _settings(plan), {}
    if is_study(directory):
        saved = read_plan(directory)
        shared = saved["settings"].keys() & settings.keys()  # A later release may have more.
        old, new = ({key: each[key] for key in shared} for each in (saved["settings"], settings))
        if changes := differences(old, new):
            raise SessionError(
                f"the study {directory} was begun in another way: {'; '.join(sorted(changes))}. "
                "Its members could not be compared with new ones, so give another name, or "
                "delete it"
            )
        known = saved["members"]
    for each in members:
        known[each.name] = {"point": each.point.plain, "seed": each.seed, "fold": each.fold}
    content = {"format": STUDY_FORMAT, "settings": settings, "members": known}
    storage = storage_at(directory)
    try:
        storage.create()
        storage.replace_text(PLAN, json.dumps(content, indent=1) + "\n")
    except FILE_ERRORS as error:
        raise SessionError(
            f"cannot write to {directory}: {error}; choose another chkpt_dir, or None to do without"
        ) from error


def _settings(plan: Plan) -> dict[str, Any]:
    """All that members have in common and that decides their results, as far as it can be seen."""
    options = Options.parse(plan.options)
    described = {k: v for k, v in options.described().items() if k not in _FREE_OPTIONS}
    loading = described["dataloader_kwargs"] or {}
    described["dataloader_kwargs"] = {
        k: loading[k] for k in _BINDING_LOADER_OPTIONS if k in loading
    }
    given = [plan.dataset] if options.val_data is None else [plan.dataset, options.val_data]
    given.extend(options.aux_loaders.values())  # A monitor may be one of their scores.
    inputs = [data_input(each, "the data", 1, {}, 1) for each in given]
    with warnings_collected():  # The members make these splits again, and give the warnings.
        parts = [(training_part(plan.dataset, f, plan.options)[0], f.test) for f in plan.folds]
    indices = [
        digest_positions(part.indices) for pair in parts for part in pair if part is not None
    ]
    arguments: Mapping[str, Any] = plan.trainer_arguments
    settings = {
        "the data's fingerprint": digest([each.fingerprint(True) for each in inputs]),
        "the data's checksum": digest([each.checksum() for each in inputs]),
        "the folds' fingerprint": digest(indices),
        "precision": arguments.get("precision", "fp32"),
        "config": arguments["config"],
    }
    return dict(plain_value(described | settings, "the settings"))
