"""Studies, sessions and scikit-learn estimators that commit 6e01789 stored.

Each case has `write`, which leaves its files in the working directory, and `use`, which goes on
from those files and gives what a user would then see.
"""

import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from release_kit import FIXTURES, Net, arrays, data, named, table
from torch.utils.data import DataLoader, TensorDataset

from trainlib import Callback, Study, Trainer

QUIET = {"device": "cpu", "tblog_dir": None, "verbose": False}


class Interrupt(Callback):
    """Ends the script as Ctrl-C would, once that session has taken so many steps."""

    def __init__(self, session, step):
        self.place = session, step

    def on_step_end(self, trainer, values):
        if (trainer.session.name, trainer.step) == self.place:
            raise KeyboardInterrupt


class FinishedStudy:
    def study(self, *callbacks):
        study = Study(Net, grid={"lr": [0.01, 0.1]}, name="study", callbacks=callbacks, **QUIET)
        options = {"batch_size": 6, "max_epochs": 3, "val_frac": 0.25, "keep_last": 1}
        study.train(data(48), named, folds=2, **options)
        return study

    def write(self):
        self.study()

    def use(self):
        study = self.study()
        scores = [[row["val/loss"], row["test/loss"]] for row in study.results]
        outputs = study.predict(data(5, 70), named).tolist()
        return {"scores": scores, "best": study.best, "outputs": outputs}


class HalfFinishedStudy(FinishedStudy):
    """Two members have finished, one is in its second epoch, and one has not begun."""

    def write(self):
        with suppress(KeyboardInterrupt):
            self.study(Interrupt("lr=0.1,seed=0,fold=0", 5))


class SplitByDates:
    """The rows are newest first, and the release cut them in that order."""

    def train(self, epochs):
        dates = np.datetime64("2024-03-01") - np.arange(30) // 2
        trainer = Trainer(Net(), seed=1, **QUIET)
        split = {"val_frac": 0.2, "dataset_split_kwargs": {"groups": dates, "shuffle": False}}
        resume = {"session_name": "dates", "resume_latest": True}
        trainer.train(data(), named, batch_size=6, max_epochs=epochs, **split, **resume)
        return {"val/loss": trainer.history["val/loss"]}

    def write(self):
        self.train(2)

    def use(self):
        return self.train(4)


class LoaderInOrder:
    def train(self, epochs):
        trainer = Trainer(Net(), seed=1, **QUIET)
        loader, val = (DataLoader(TensorDataset(*arrays(n, 9 * n)), batch_size=4) for n in (20, 8))
        trainer.train(loader, named, val_data=val, max_epochs=epochs, resume_latest=True)
        return {"steps": trainer.history["step"], "first": trainer.history["val/loss"][:3]}

    def write(self):
        self.train(2)

    def use(self):
        return {**self.train(3), "sessions": len(list(Path("chkpt").iterdir()))}


class PickledClassifier:
    def write(self):
        from trainlib.sklearn import TrainlibClassifier

        x = table(40, 3).numpy()
        model = TrainlibClassifier(max_epochs=5, lr=0.05, module__hidden=(4,), random_state=0)
        model.fit(x, np.where(x[:, 0] > 0, "high", "low"))
        Path("classifier.pkl").write_bytes(pickle.dumps(model))

    def use(self):
        model, x = pickle.loads(Path("classifier.pkl").read_bytes()), table(6, 3, 200).numpy()
        return {
            "labels": model.predict(x).tolist(),
            "probabilities": model.predict_proba(x).tolist(),
            "train/loss": model.history_["train/loss"][1:],
            "hidden": list(model.get_params()["module__hidden"]),
        }


CASES = {
    "finished-study": FinishedStudy(),
    "half-finished-study": HalfFinishedStudy(),
    "split-by-dates": SplitByDates(),
    "loader": LoaderInOrder(),
    "classifier": PickledClassifier(),
}
DIRECTORY = FIXTURES / "commit-6e01789"


def used(name):
    """Copy the fixture into the working directory, and go on from it."""
    shutil.copytree(DIRECTORY / name, ".", dirs_exist_ok=True)
    return CASES[name].use()
