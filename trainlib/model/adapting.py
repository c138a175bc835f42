"""Let new weights learn from the training part, before their first step."""

import inspect
from contextlib import AbstractContextManager

from trainlib.data.loading.inputs import DataInput
from trainlib.estimator import Estimator
from trainlib.model.provenance import recall
from trainlib.model.runner import ModelRunner
from trainlib.model.table_encoder import encoders_in
from trainlib.utils.arguments import overrides
from trainlib.utils.rng import seeded


def adapt(
    runner: ModelRunner,
    train: DataInput,
    is_same_data: bool,
    seed: int,
    following: AbstractContextManager[None],
) -> None:
    """Call `Estimator.adapt` if its weights are new, and fit any new `TableEncoder`.

    Every rank must call it. `is_same_data` says whether they all hold the same training data.
    `following` notes the attributes that it sets, which must be saved since a resume skips it.
    """
    estimator, link = runner.estimator, runner.estimator._link
    encoders = [each for each in encoders_in(estimator) if not each.is_fitted]
    is_own = inspect.ismethod(estimator.adapt) and overrides(estimator, Estimator, "adapt")
    is_due = is_own and not link.is_adapted
    if is_due and (known := recall(estimator, runner.strategy)) is not None:
        is_due = known.is_altered  # Another estimator has trained them, but for a new head.
    if is_due or encoders:
        items = train.items()
        data = (train.loader or train.data) if items is None else items
        with following, seeded(seed, runner.device):
            for encoder in encoders if not is_same_data else ():
                encoder._fit_if_new(data, runner.comm.all_gather)
            if is_due:
                estimator.adapt(data)
            Estimator.adapt(estimator, data)  # An encoder may be newer than its estimator.
        runner.place()  # This also gives every rank the weights of the first.
        runner.strategy.sync_buffers()
    link.is_adapted = True
