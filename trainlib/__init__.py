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
from trainlib.session.history import History
from trainlib.supervised import Supervised, SupervisedBatch
from trainlib.transform import Transform

__version__ = "0.1.0"
