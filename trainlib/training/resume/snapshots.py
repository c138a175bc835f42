"""Adjust a session's snapshot to the call that starts from it. No argument is changed."""

from collections.abc import Sequence
from typing import Any

from trainlib.checkpoint.history import first_rows
from trainlib.checkpoint.schema import CallState, SettingsState, Snapshot
from trainlib.data.fingerprint import without_objects
from trainlib.options import Options
from trainlib.storage.layout import CheckpointName, name_of_epoch
from trainlib.training.progress import Phase, TrainProgress
from trainlib.training.resume.identity import REPLACED
from trainlib.training.resume.plan import Continue
from trainlib.training.splits import DataSplits


class ResumedCheckpoint:
    """The checkpoint that a resume has read, from then until a call trains on from it.

    A script may first make earlier calls again. They may have other optimizers, rates and data, and
    so must not change it.

    Attributes:
        has_weights: False once a call has put the weights and the callbacks' state in place. From
            then on the script may change those, so they are not loaded again.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        calls = list(snapshot["calls"])
        # The state is that of the last call that did anything. Those after it are made again.
        while calls and (end := calls[-1]["end"]) and end["weights"] is None:
            calls.pop()
        self.snapshot: Snapshot = {**snapshot, "calls": calls}
        self.has_weights = True

    def drop_weights(self) -> None:
        """After a call that the session has not seen before, so no later one is replayed."""
        self.snapshot = {**self.snapshot, "calls": []}
        self.snapshot["ranks"] = ranks_without(self.snapshot, "callbacks")
        del self.snapshot["weights"]
        self.has_weights = False


def settings_for(
    data: DataSplits, options: Options, before: SettingsState | None, new_seed: int
) -> SettingsState:
    """The seed stays for the whole session, and so do `lr` and `eps` unless they are given."""
    return {
        "seed": before["seed"] if before else new_seed,
        "lr": before["lr"] if before and "lr" not in options.given else options.lr,
        "eps": before["eps"] if before and "eps" not in options.given else options.eps,
        "train_fingerprint": data.train_fingerprint,
        "val_fingerprint": data.val_fingerprint,
        "schedule_start": before.get("schedule_start", (0, 0)) if before else (0, 0),
    }


def for_call(
    snapshot: Snapshot, start: Continue, this_call: CallState, data: DataSplits, options: Options
) -> Snapshot:
    """Return the snapshot that a call starts from, given that of where its session stands."""
    made, arguments, latest = start.calls, this_call["arguments"], snapshot
    last_end = made[-1]["end"] if made else None
    goes_on = bool(made) and (last_end is None or last_end["reason"] == "stopped")
    is_same_call = start.is_repeated or (goes_on and made[-1]["arguments"] == arguments)
    # A call that ended in an error or a signal is replaced in the log by this one.
    earlier = made[:-1] if is_same_call or last_end is None else made
    if made and len(earlier) < len(made):
        replaced = made[-1].get("identity", {}).get(REPLACED, [])
        replaced = replaced if is_same_call else [*replaced, made[-1]["arguments"]]
        this_call = {**this_call, "identity": {**this_call["identity"], REPLACED: replaced}}
    snapshot = {**snapshot, "calls": [*earlier, this_call]}
    snapshot = _with_own_rate(_with_whole_fingerprints(snapshot, data), latest, options)
    if not is_same_call:
        snapshot = _with_all_parameters_offered(snapshot)
    if snapshot["settings"]["train_fingerprint"] != data.train_fingerprint:
        snapshot = _for_other_training_data(snapshot)
    if _can_reopen_epoch(snapshot, options):
        snapshot = _with_epoch_reopened(snapshot)
    if options.restart_schedule and not is_same_call:
        snapshot = _with_schedule_restarted(snapshot)
    loads_weights = "weights" in snapshot
    if last_end is not None and last_end["restored_best"] and not loads_weights:
        snapshot = _with_fresh_patience(snapshot)  # It starts from the best weights.
    return snapshot


def _with_own_rate(snapshot: Snapshot, latest: Snapshot, options: Options) -> Snapshot:
    """A default `lr` that the script has changed in its optimizer replaces the session's."""
    calls = latest.get("calls")
    if not calls or calls[-1]["arguments"]["lr"] is not None or "lr" in options.given:
        return snapshot
    if calls[-1].get("identity", {}).get("lr", options.lr) == options.lr:
        return snapshot
    return {**snapshot, "settings": {**snapshot["settings"], "lr": options.lr}}


def _with_whole_fingerprints(snapshot: Snapshot, data: DataSplits) -> Snapshot:
    """Earlier versions saw less of the data. Data that they could not tell apart is the same."""
    settings, stopping = snapshot["settings"].copy(), snapshot["early_stopping"].copy()
    if settings["train_fingerprint"] == without_objects(data.train_fingerprint):
        settings["train_fingerprint"] = data.train_fingerprint
    sampled = data.val_fingerprint.partition(" ")[0]
    if stopping["val_fingerprint"] in (sampled, without_objects(sampled)):
        stopping["val_fingerprint"] = data.val_fingerprint
    return {**snapshot, "settings": settings, "early_stopping": stopping}


def _with_all_parameters_offered(snapshot: Snapshot) -> Snapshot:
    """A new call's optimizers may take every parameter that a hook has frozen or unfrozen."""
    flags = snapshot["flags"].copy()
    flags["requires_grad_for_optimizers"] = dict.fromkeys(flags["requires_grad"], True)
    return {**snapshot, "flags": flags}


def _with_schedule_restarted(snapshot: Snapshot) -> Snapshot:
    """The optimizers keep their state, and get the settings that they are built with."""
    progress, settings = snapshot["progress"], snapshot["settings"].copy()
    is_counted = progress["phase"] != Phase.STEPS_DONE.value
    settings["schedule_start"] = progress["step"], progress["epoch"] + (not is_counted)
    optimizers = [each.copy() for each in snapshot["optimizers"]]
    for each in optimizers:
        groups, built = each["state_dict"]["param_groups"], each["initial_groups"]
        fresh = [{"params": group["params"]} for group in groups[: len(built)]]
        each["state_dict"] = {**each["state_dict"], "param_groups": fresh + groups[len(built) :]}
    return {**snapshot, "settings": settings, "optimizers": optimizers, "schedulers": []}


def _with_fresh_patience(snapshot: Snapshot) -> Snapshot:
    stopping = snapshot["early_stopping"].copy()
    stopping["standing"] = {**stopping["standing"], "stagnation": 0}
    return {**snapshot, "early_stopping": stopping}


def _for_other_training_data(snapshot: Snapshot) -> Snapshot:
    """A new pass begins, and an epoch that was cut short counts as finished."""
    progress, stopping = snapshot["progress"].copy(), snapshot["early_stopping"].copy()
    is_closed = progress["cut_short"] and progress["phase"] != Phase.STEPS_DONE.value
    ranks = ranks_without(snapshot, "metrics" if is_closed else None)
    if is_closed:
        progress.update({"epoch_steps": 0, "seconds": 0.0, "data_seconds": 0.0})
    for rank_state in ranks.values():
        rank_state["loader"] = {"passes": progress["epoch"], "offset": 0}
    progress["cut_short"], stopping["before_cut"] = False, None
    return {**snapshot, "progress": progress, "early_stopping": stopping, "ranks": ranks}


def _can_reopen_epoch(snapshot: Snapshot, options: Options) -> bool:
    """Whether `max_steps` had cut the latest epoch short, and these limits let it go on."""
    progress = TrainProgress()
    progress.load_state_dict(snapshot["progress"])
    has_steps = options.max_steps is None or progress.step < options.max_steps
    has_epoch = options.max_epochs is None or progress.epochs_begun <= options.max_epochs
    return progress.cut_short and has_steps and has_epoch


def _with_epoch_reopened(snapshot: Snapshot) -> Snapshot:
    """Take back the end of an epoch that was cut short: its count, its row and its score."""
    progress, stopping = snapshot["progress"].copy(), snapshot["early_stopping"].copy()
    if progress["phase"] != Phase.STEPS_DONE.value:
        progress["epoch"] -= 1
    progress["phase"], progress["cut_short"] = Phase.TRAINING.value, False
    stopping["standing"] = stopping["before_cut"] or stopping["standing"]
    stopping["before_cut"] = None
    history = first_rows(snapshot["history"], progress["epoch"] + 1)
    return {**snapshot, "progress": progress, "early_stopping": stopping, "history": history}


def rewound(
    snapshot: Snapshot, made: Sequence[CallState], saved: Sequence[CheckpointName], data: DataSplits
) -> Snapshot:
    """What a script could see of the session after the calls `made`, but for the weights."""
    arguments, end = made[-1]["arguments"], made[-1]["end"]
    assert end is not None
    bests = dict(end["standing"]["bests"])
    for name, newest in snapshot["early_stopping"]["standing"]["bests"].items():
        if name in bests and name_of_epoch(saved, bests[name]["epoch"]) is None:
            bests[name] = newest  # That best is pruned, and `load_model("best")` must not fail.
    return {
        "settings": {**snapshot["settings"], "schedule_start": (0, 0)},  # That is a later call's.
        "calls": list(made),
        "progress": end["progress"],
        "history": first_rows(snapshot["history"], int(end["last_row"]["epoch"]), end["last_row"]),
        "early_stopping": {
            "monitors": [[name, mode] for name, mode, _ in arguments["monitors"]],
            "val_fingerprint": data.val_fingerprint,
            "standing": {"bests": bests, "stagnation": end["standing"]["stagnation"]},
            "before_cut": None,
        },
        # The callbacks' state may be large, so only the newest is kept.
        "world_size": snapshot["world_size"],
        "ranks": {
            rank: {"callbacks": parts["callbacks"]} for rank, parts in snapshot["ranks"].items()
        },
    }


def ranks_without(snapshot: Snapshot, part: str | None) -> dict[int, Any]:
    return {
        rank: {name: state for name, state in parts.items() if name != part}
        for rank, parts in snapshot["ranks"].items()
    }
