"""What earlier releases have stored, and how it becomes today's form as it is read.

Two releases were numbered 0.1.0. The first wrote version 1 of state.pt, with no "version" key.
Both stored secrets in `config`, and neither stored a run's identity.
"""

import zlib
from collections.abc import Mapping
from typing import Any

from trainlib.checkpoint.schema import (
    STATE_VERSION,
    BestScores,
    LoaderState,
    MetricsState,
    PhaseName,
    ProgressState,
    Snapshot,
)
from trainlib.errors import CheckpointError
from trainlib.storage.layout import STATE
from trainlib.utils.redaction import redacted

_LIMITS = ("max_epochs", "max_steps")


def current_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest of any release as this one would have written it."""
    return _with_config_redacted(manifest)


def current_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a session.json of any release as this one would have written it."""
    names, options = record.get("monitors"), record.get("options")
    if "monitor_modes" not in record and isinstance(names, list) and isinstance(options, dict):
        # A mode was noted only among the options, and the default was to minimise.
        described = str(options.get("monitor"))
        modes = {str(name): "max" if f"max {name}" in described else "min" for name in names}
        record = {**record, "monitor_modes": modes}
    return _with_config_redacted(record)


def _with_config_redacted(record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "config": redacted(record["config"])} if "config" in record else record


def current_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a state.pt of any version as those of the current one."""
    version = state.get("version", 1)
    if version > STATE_VERSION:
        raise CheckpointError(
            f"this checkpoint's {STATE} has version {version}, and this trainlib reads up to "
            f"{STATE_VERSION}; upgrade trainlib"
        )
    return {"version": 2, **_from_version_1(state)} if version == 1 else state


# Sessions without an identity. They can be compared with a call only in what they did record.


def identity_from_arguments(arguments: Mapping[str, Any], has_other_data: bool) -> dict[str, Any]:
    """Return as much of a call's identity as follows from its saved arguments."""
    found = {name: arguments[name] for name in _LIMITS}
    if arguments["lr"] is not None:
        found["lr"] = arguments["lr"]
    if has_other_data:
        found["the training data"] = arguments["train_fingerprint"]
    return found


def is_another_finished_run(record: Mapping[str, Any], identity: Mapping[str, Any]) -> bool:
    """Whether a session.json shows a run that has finished, and is not the one of `identity`."""
    if record.get("state") not in ("finished", "stopped early"):
        return False
    options = record.get("options", {})
    has_same_limits = all(options.get(name) == identity[name] for name in _LIMITS)
    has_other_batches = has_same_limits and options.get("batch_size") != identity["batch_size"]
    return identity["seed"] not in (None, record.get("seed")) or has_other_batches


# Version 1 of state.pt.


def _from_version_1(old: Mapping[str, Any]) -> Snapshot:
    counters, board, optimization = old["counters"], old["scoreboard"], old["optimization"]
    cut = counters["before_cut"]
    tallies = (cut or old)["tally"]["processes"]
    schedulers = zip(*(optimization[key] for key in ("shape", "counts", "states")), strict=True)
    return {
        "settings": {
            "seed": counters["seed"],
            "lr": counters["lr"],
            "eps": counters["eps"],
            "train_fingerprint": counters["train_data"],
            "val_fingerprint": counters["val_data"],
        },
        "calls": [],
        "progress": _progress_from_version_1(counters, len(old["history"]["starts"])),
        "history": old["history"],
        "early_stopping": {
            "monitors": board["rules"],
            "val_fingerprint": board["data"],
            "standing": _standing_from_version_1(board),
            "before_cut": cut and _standing_from_version_1(cut["scoreboard"]),
        },
        "flags": {
            "requires_grad": old["freezing"],
            "requires_grad_for_optimizers": {},
            "training": {},
        },
        "optimizers": [
            {
                "name": each["name"],
                "kind": each["kind"],
                "keys": each["keys"],
                "initial_groups": each["built"],
                "state_dict": each["state"],
                "has_stepped": False,
            }
            for each in optimization["optimizers"]["slots"]
        ],
        "schedulers": [
            {
                "kind": shape["kind"],
                "initial": _Version1Checksum(shape["settings"]),
                "count": count,
                "state": state,
            }
            for shape, count, state in schedulers
        ],
        "loss_scale": old["scale"],
        "world_size": len(tallies),
        "ranks": {
            rank: {
                "rng": old["random"][rank],
                "loader": _loader_from_version_1(old["stream"], rank),
                "metrics": _metrics_from_version_1(tally),
                "callbacks": old["callbacks"][rank],
            }
            for rank, tally in enumerate(tallies)
            if rank < len(old["random"])
        },
    }


def _progress_from_version_1(counters: Mapping[str, Any], rows: int) -> ProgressState:
    cut = counters["before_cut"]
    epoch_steps = counters["step"] - (cut or counters)["epoch_start"]
    phase: PhaseName = "between epochs"
    if counters["row"] is not None or rows == 0:
        phase = "awaiting evaluation"
    elif counters["epoch_full"]:
        phase = "steps done"
    elif epoch_steps and not cut:
        phase = "training"
    return {
        "phase": phase,
        "epoch": counters["epoch"],
        "step": counters["step"],
        "epoch_steps": epoch_steps,
        "cut_short": cut is not None,
        "seconds": counters["seconds"],
        "data_seconds": counters["data_seconds"],
        "row": counters["row"] or {"epoch": 0, "step": 0},
    }


def _standing_from_version_1(board: Mapping[str, Any]) -> BestScores:
    return {"bests": board["bests"], "stagnation": board["stale"]}


def _loader_from_version_1(stream: Mapping[str, Any], rank: int) -> LoaderState:
    state: LoaderState = {"passes": stream["turn"], "offset": stream["offset"]}
    if "sources" in stream:
        state["source"] = stream["sources"][rank]["state"]
    return state


def _metrics_from_version_1(tally: Mapping[str, Any]) -> MetricsState:
    renamed: dict[str, Any] = {"a loss": "loss", "the trainer": "trainer"}
    state: MetricsState = {
        "sources": {name: renamed.get(old, old) for name, old in tally["owners"].items()},
        "sums": tally["sums"],
        "pooled": {},
        "objects": {},
        "values": tally["latest"],
    }
    for name, pieces in tally["pieces"].items():
        if isinstance(pieces[0], Mapping):
            parts = [{k: {"states": v, "counters": {}} for k, v in p.items()} for p in pieces]
            state["objects"][name] = {"module": None, "parts": parts}
        else:
            state["pooled"][name] = pieces
    return state


class _Version1Checksum:
    """All that version 1 kept of a scheduler's settings. It equals the settings that give it."""

    def __init__(self, checksum: int) -> None:
        self._checksum = checksum

    def __eq__(self, initial: Any) -> bool:
        text = repr([initial["groups"], initial["totals"], initial["state"]])
        return zlib.crc32(text.encode()) == self._checksum
