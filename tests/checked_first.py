"""Put `check` in front of a script's calls of `train`, to show that it raises no false alarm."""

import contextlib
from unittest import mock

from trainlib import Trainer


@contextlib.contextmanager
def checked_first():
    """Each class of estimator is checked once. The script's own results show that no mark stays."""
    train, checked = Trainer.train, set()

    def check_and_train(trainer, *arguments, **options):
        if type(trainer.estimator) not in checked:
            checked.add(type(trainer.estimator))
            problems = trainer.check(*arguments, **options).problems
            assert not problems, problems
        return train(trainer, *arguments, **options)

    with mock.patch.object(Trainer, "train", check_and_train):
        yield
    assert checked
