"""Callbacks that act at a chosen moment: to stop a run, crash it, or script its scores."""

from trainlib import Callback, Trainer


def hooks(**functions):
    """A callback from functions that take the hooks' arguments."""
    return type("Hooks", (Callback,), {k: staticmethod(v) for k, v in functions.items()})()


class AtStep(Callback):
    """Calls `action(trainer)` after that step. By default it stops the run."""

    def __init__(self, step, action=Trainer.stop):
        self.step, self.action = step, action

    def on_step_end(self, trainer, values):
        if trainer.step == self.step:
            self.action(trainer)


class AtEpoch(Callback):
    """Calls `action(trainer)` after that epoch. By default it stops the run."""

    def __init__(self, epoch, action=Trainer.stop):
        self.epoch, self.action = epoch, action

    def on_epoch_end(self, trainer, row):
        if row["epoch"] == self.epoch:
            trainer.checkpoint_path("latest")  # It waits for the save of the epoch before.
            self.action(trainer)


class Holder(Callback):
    """Has one value as its state."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Scores(Callback):
    """Adds the column "score", with one value for each epoch from 1."""

    def __init__(self, *scores):
        self.scores = (9.0, *scores)

    def on_evaluate(self, trainer, row):
        row["score"] = self.scores[row["epoch"]]


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash
