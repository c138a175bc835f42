"""Everything that a snapshot of a session holds, and how it maps to a checkpoint's files.

The keys here are what is on disk. To change one, raise `STATE_VERSION`, add a migration to
migrations.py, and add a fixture under tests/fixtures.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypeAlias, cast

from torch import Tensor
from typing_extensions import TypedDict

from trainlib.storage.layout import EMA_WEIGHTS, STATE, WEIGHTS
from trainlib.utils.plain import InMemory

STATE_VERSION = 3  # The newest. It differs from 2 only in that its history lacks the first rows.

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
    schedule_start: NotRequired[tuple[int, int]]  # The step and epoch of `restart_schedule`.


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


class BestScores(TypedDict):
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
    standing: BestScores
    before_cut: BestScores | None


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
    value: NotRequired[Any]  # As `attributes.encoding` gives it.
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
    standing: BestScores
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


def to_files(snapshot: Snapshot, has_all_rows: bool = True) -> dict[str, Any]:
    """The weights get files of their own, and all else goes into state.pt."""
    state: dict[str, Any] = dict(snapshot)
    files = {file: state.pop(key) for key, file in _OWN_FILES.items() if key in state}
    version = 2 if has_all_rows else 3
    return {**files, STATE: {"version": version, **state}} if state else files


def from_files(files: Mapping[str, Any]) -> Snapshot:
    state = {key: value for key, value in files.get(STATE, {}).items() if key != "version"}
    weights = {key: files[file] for key, file in _OWN_FILES.items() if file in files}
    return cast(Snapshot, {**state, **weights})
