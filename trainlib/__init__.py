"""A typed estimator/trainer framework for PyTorch."""

from trainlib.callback import Callback
from trainlib.dataset.arrays import ArrayDataset
from trainlib.dataset.base import BatchedDataset
from trainlib.dataset.sequence import SequenceDataset
from trainlib.dataset.sharded import ShardedDataset
from trainlib.dataset.windows import WindowDataset
from trainlib.dataset.zipped import ZippedDataset
from trainlib.errors import CheckpointError, NonFiniteError, SessionError, TrainlibError
from trainlib.estimator import (
    Estimator,
    EstimatorKwargs,
    Metrics,
    OptimizerKwargs,
    Pooled,
    Schedule,
    per_epoch,
    per_step,
)
from trainlib.loop.monitor import Monitor
from trainlib.loop.options import TrainOptions
from trainlib.report.norms import LayerNorms
from trainlib.report.plot import plot_history
from trainlib.report.profiler import Profiler
from trainlib.report.trackers import ClearMLTracker, MLflowTracker, WandbTracker
from trainlib.session.history import History
from trainlib.session.store import Session
from trainlib.supervised import Supervised, SupervisedBatch
from trainlib.trainer import Trainer
from trainlib.transform import Transform
from trainlib.version import VERSION

__version__ = VERSION

__all__ = [
    "ArrayDataset",
    "BatchedDataset",
    "Callback",
    "CheckpointError",
    "ClearMLTracker",
    "Estimator",
    "EstimatorKwargs",
    "History",
    "LayerNorms",
    "MLflowTracker",
    "Metrics",
    "Monitor",
    "NonFiniteError",
    "OptimizerKwargs",
    "Pooled",
    "Profiler",
    "Schedule",
    "SequenceDataset",
    "Session",
    "SessionError",
    "ShardedDataset",
    "Supervised",
    "SupervisedBatch",
    "TrainOptions",
    "Trainer",
    "TrainlibError",
    "Transform",
    "WandbTracker",
    "WindowDataset",
    "ZippedDataset",
    "per_epoch",
    "per_step",
    "plot_history",
]
