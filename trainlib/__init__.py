"""A typed estimator/trainer framework for PyTorch."""

from trainlib.callback import Callback
from trainlib.callbacks.norms import LayerNorms
from trainlib.callbacks.profiler import Profiler
from trainlib.callbacks.time_limit import TimeLimit
from trainlib.callbacks.trackers import ClearMLTracker, MLflowTracker, WandbTracker
from trainlib.checkpoint.history import History
from trainlib.checkpoint.session import Session
from trainlib.data.arrays import ArrayDataset
from trainlib.data.combine import ZippedDataset
from trainlib.data.dataset import BatchedDataset
from trainlib.data.sequence import SequenceDataset
from trainlib.data.sharded import ShardedDataset
from trainlib.data.transforms import Transform
from trainlib.data.windows.dataset import WindowDataset
from trainlib.distributed.gather import gather
from trainlib.errors import CheckpointError, NonFiniteError, SessionError, TrainlibError
from trainlib.estimator import (
    BatchMean,
    Estimator,
    EstimatorKwargs,
    Metrics,
    OptimizerKwargs,
    Pooled,
    Schedule,
    per_epoch,
    per_step,
)
from trainlib.model.export.loading import Predictor, load
from trainlib.model.table_encoder import TableEncoder
from trainlib.options import Monitor, TrainOptions
from trainlib.reporting.plot import plot_history
from trainlib.study.study import Study
from trainlib.supervised import Supervised, SupervisedBatch
from trainlib.trainer import Trainer
from trainlib.training.launch import launch
from trainlib.version import VERSION

__version__ = VERSION

__all__ = [
    "ArrayDataset",
    "BatchMean",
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
    "Predictor",
    "Profiler",
    "Schedule",
    "SequenceDataset",
    "Session",
    "SessionError",
    "ShardedDataset",
    "Study",
    "Supervised",
    "SupervisedBatch",
    "TableEncoder",
    "TimeLimit",
    "TrainOptions",
    "Trainer",
    "TrainlibError",
    "Transform",
    "WandbTracker",
    "WindowDataset",
    "ZippedDataset",
    "gather",
    "launch",
    "load",
    "per_epoch",
    "per_step",
    "plot_history",
]

# Reprs, errors and new pickles then name a class as users import it, wherever it is defined.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
