"""The trainer that most tests want."""

from trainlib import Trainer

from kit.devices import current_device


def quiet(estimator, **settings):
    """Make a trainer on the test's device that prints and writes nothing, unless it is told to."""
    defaults = {"device": current_device(), "chkpt_dir": None, "tblog_dir": None, "verbose": False}
    return Trainer(estimator, **{**defaults, **settings})
