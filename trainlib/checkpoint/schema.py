"""Everything that a snapshot of a session holds, and how it maps to a checkpoint's files.

The keys here are what is on disk. To change one, raise `STATE_VERSION`, add a migration at the end
of this file, and add a fixture under tests/fixtures.
"""

import zlib
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypeAlias, cast

from torch import Tensor
from typing_extensions import TypedDict

from trainlib.checkpoint.format import EMA_WEIGHTS, STATE, WEIGHTS
from trainlib.errors import CheckpointError
from trainlib.plain import InMemory

STATE_VERSION = 2

Row: TypeAlias = dict[str, float]
Sums: TypeAlias = dict[str, tuple[float, float]]  # By name: a weighted total, and its weight.
PhaseName: TypeAlias = Literal["training", "steps done", "awaiting evaluation", "between epochs"]
ValueSource: TypeAlias = Literal["loss", "trainer", "record", "metrics"]


class SettingsState(TypedDict):
    """What a call of `train` inherits, and the fingerprints of the data that it was given."""

    seed: int
    lr: float
    eps: float
    train_fingerprint: str
    val_fingerprint: str


class ProgressState(TypedDict):
    """The fields of `TrainProgress`."""

    phase: PhaseName
    epoch: int
    step: int
    epoch_steps: int
    cut_short: bool
    seconds: float
    data_seconds: float
    row: Row


class HistoryState(TypedDict):
    """Row `i` has the columns `layouts[layout_of[i]]`, and its values begin at `starts[i]`."""

    layouts: list[tuple[str, ...]]
    layout_of: Tensor
    starts: Tensor
    values: Tensor


class Best(TypedDict):
    """A monitor's best score."""

    epoch: int
    value: float


class Standing(TypedDict):
    """Each monitor's best, and the evaluations since the first monitor last improved."""

    bests: dict[str, Best]
    stagnation: int
    leaders: NotRequired[dict[str, list[Best]]]  # For a monitor with `keep`, its top scores.


class EarlyStoppingState(TypedDict):
    """`before_cut` is the standing before an epoch that `max_steps` cut short was scored."""

    monitors: list[list[str]]  # Each one's name and mode.
    declared: NotRequired[dict[str, str]]  # The modes that metric objects have given.
    declares_all: NotRequired[bool]  # They are of every column, and not only of the monitors.
    val_fingerprint: str
    standing: Standing
    before_cut: Standing | None


class ModuleFlagsState(TypedDict):
    """By name, the flags that hooks have changed."""

    requires_grad: dict[str, bool]
    requires_grad_for_optimizers: dict[str, bool]  # As `Estimator.optimizers` saw them.
    training: dict[str, bool]


class OptimizerState(TypedDict):
    """One optimizer. `state_dict` is torch's own, so Adam's first moment of parameter `i` is
    `state["optimizers"][0]["state_dict"]["state"][i]["exp_avg"]` in state.pt.
    """

    name: str
    kind: str
    keys: list[list[str]]  # For each group, the name and shape of each parameter.
    initial_groups: list[dict[str, Any]]  # Their settings, as `Estimator.optimizers` made them.
    state_dict: dict[str, Any]
    has_stepped: bool  # In a step that an exception ended.
    dtypes: NotRequired[dict[str, str]]  # By key, of the parameters.
    attributes: NotRequired[dict[str, Any]]  # Numbers that it has changed outside `state_dict`.
    masters: NotRequired[dict[str, Tensor]]  # By key, the float32 values of half-precision ones.
    training_point: NotRequired[dict[str, Tensor]]  # By key, of a schedule-free one in mid-epoch.
    wrapped: NotRequired[
        dict[str, dict[str, Any]]
    ]  # By attribute and key: inner optimizers' state.


class ChangedAttribute(TypedDict):
    """An attribute that training has changed. A cache or a timer has only the first three keys."""

    path: tuple[Any, ...]  # The name of a root, such as "estimator", and then names and keys.
    in_place: bool  # The object itself has changed, and has not been replaced.
    before: str  # What kind of thing was there at first.
    value: NotRequired[Any]  # As `training.attributes.encoding` gives it.
    is_buffer: NotRequired[bool]
    state: NotRequired[Any]  # In place of the value: its state dict, encoded.
    deleted: NotRequired[bool]
    lost: NotRequired[str]  # In place of the value: what in it cannot be saved.
    waits: NotRequired[bool]  # A resume has read it, and has yet to restore it.


class SchedulerState(TypedDict):
    """One scheduler. `initial` tells whether a later call has built the same schedule."""

    kind: list[Any]  # The class's name, and whether it advances at every step.
    initial: Any
    count: int
    state: dict[str, Any]
    helpers: NotRequired[list[ChangedAttribute]]  # In the objects that `state` leaves out.


class MetricObjectState(TypedDict):
    """A metric object that has been recorded in the epoch under way."""

    module: str | None  # Its name in the estimator, if it is a submodule.
    parts: list[dict[str, Any]]  # States over different batches, which `compute` merges.


class MetricsState(TypedDict):
    """One rank's part of the training metrics of the epoch under way."""

    sources: dict[str, ValueSource]
    sums: Sums
    pooled: dict[str, list[Any]]
    objects: dict[str, MetricObjectState]
    values: Row  # Those that are final as they stand, such as the latest learning rate.
    in_memory: NotRequired[InMemory[Any] | None]


class StepLogState(TypedDict):
    """One rank's sums over the steps since the latest point of the step log, and that point."""

    sums: Sums
    rates: Sums
    items: float | None
    weight: float
    seconds: float
    latest: Row | None


class LoaderState(TypedDict):
    """The position in the training data. Only an iterable of batches has more than that."""

    passes: int
    offset: int
    source: NotRequired[Any]
    read_ahead: NotRequired[int]  # Batches that were read but not trained on.
    drawn: NotRequired[Any]
    first_batch: NotRequired[str]
    in_memory: NotRequired[InMemory[Any] | None]


class RankState(TypedDict, total=False):
    """The parts that differ from rank to rank."""

    rng: dict[str, Any] | None
    loader: LoaderState
    metrics: MetricsState
    step_log: StepLogState
    callbacks: dict[str, Any]
    attributes: list[ChangedAttribute]
    metric_paths: dict[str, tuple[Any, ...]]  # By name, where each metric object in use is.


class WeightsFile(TypedDict):
    """Where some weights are saved."""

    checkpoint: str
    file: str


class CallEnd(TypedDict):
    """How a call of `train` ended, and what it left for the script to see."""

    reason: str
    progress: ProgressState
    standing: Standing
    last_row: Row
    rates: list[list[float | None]]  # For each optimizer, the learning rate of each group.
    weights: WeightsFile | None  # None if the call changed no weight.
    restored_best: bool


class CallState(TypedDict):
    """A call of `train`: the arguments that identify it, and its end if it has had one."""

    arguments: dict[str, Any]
    end: CallEnd | None
    identity: NotRequired[dict[str, Any]]


class Snapshot(TypedDict, total=False):
    """A session at one moment. `TrainState.restore` leaves alone whatever is absent."""

    weights: dict[str, Any]
    ema: dict[str, Any]
    settings: SettingsState
    calls: list[CallState]
    trained_on: dict[str, Any]
    progress: ProgressState
    history: HistoryState
    early_stopping: EarlyStoppingState
    flags: ModuleFlagsState
    optimizers: list[OptimizerState]
    schedulers: list[SchedulerState]
    loss_scale: dict[str, Any]
    world_size: int
    ranks: dict[int, RankState]


_OWN_FILES = {"weights": WEIGHTS, "ema": EMA_WEIGHTS}


def to_files(snapshot: Snapshot) -> dict[str, Any]:
    """The weights get files of their own, and all else goes into state.pt."""
    state: dict[str, Any] = dict(snapshot)
    files = {file: state.pop(key) for key, file in _OWN_FILES.items() if key in state}
    return {**files, STATE: {"version": STATE_VERSION, **state}} if state else files


def from_files(files: Mapping[str, Any]) -> Snapshot:
    state = dict(files.get(STATE, {}))
    version = state.pop("version", 1)
    if version > STATE_VERSION:
        raise CheckpointError(
            f"this checkpoint's {STATE} has version {version}, and this trainlib reads up to "
            f"{STATE_VERSION}; upgrade trainlib"
        )
    if state and version == 1:
        state = dict(_from_version_1(state))
    weights = {key: files[file] for key, file in _OWN_FILES.items() if file in files}
    return cast(Snapshot, {**state, **weights})


# The migration from version 1, which release 0.1.0 wrote with no "version" key.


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


def _standing_from_version_1(board: Mapping[str, Any]) -> Standing:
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
