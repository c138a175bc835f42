"""A checkpoint leaves a long history's earlier rows to files that are written once.

Run as a script, it writes the fixture, if that is missing.
"""

import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from trainlib import ArrayDataset, Callback, CheckpointError, Session, Supervised, Trainer
from trainlib.cli import main

from kit.buckets import Bucket, serving
from kit.ranks import launch

FIXTURE = Path(__file__).absolute().parents[1] / "fixtures/format-1-long-history"
DATA = ArrayDataset(torch.arange(4.0)[:, None], torch.arange(4.0)[:, None] * 2)


class Scores(Callback):
    def on_evaluate(self, trainer, row):
        row["third"] = row["epoch"] / 3
        if row["epoch"] % 7 == 3:
            row["rare"] = math.inf


def run(epochs=None, settings=None, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    settings = {"tblog_dir": None, "verbose": False, "callbacks": [Scores()], **(settings or {})}
    trainer = Trainer(Supervised(model, torch.nn.MSELoss()), "cpu", seed=0, **settings)
    return train(trainer, epochs, **options)


def train(trainer, epochs, **options):
    options = {"session_name": "run", "keep_last": 1, "resume_latest": True, **options}
    trainer.train(DATA, val_data=DATA, batch_size=2, max_epochs=epochs, lr=0.001, **options)
    return trainer


def untimed(history):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in history]


@pytest.fixture(scope="module")
def unbroken():
    return untimed(run(105, {"chkpt_dir": None}, resume_latest=False).history)


def newest():
    return max(Path("chkpt/run").glob("0*"))


@pytest.fixture
def stored():
    shutil.copytree(FIXTURE, "chkpt/run")


def test_a_late_checkpoint_is_no_larger_and_resumes_with_every_row(unbroken):
    trainer, sizes = run(2), []
    for epochs in (3, 103):
        train(trainer, epochs)
        sizes.append((newest() / "state.pt").stat().st_size)
    assert sizes[1] < sizes[0] + 2000  # All rows would take 8,000.
    Path("chkpt/run/history.jsonl").unlink()
    resumed = run(105)
    assert resumed.history[:104] == list(trainer.history)
    assert untimed(resumed.history) == unbroken
    assert main(["verify"]) == 0


def test_an_epoch_that_was_cut_short_at_the_end_of_a_part_is_taken_up(unbroken):
    for steps in (97, 99, 101):
        run(max_steps=steps)
    assert untimed(run(52).history) == unbroken[:53]


@pytest.mark.usefixtures("stored")
def test_the_fixture_resumes(unbroken):
    Path("chkpt/run/history.jsonl").unlink()
    assert untimed(run(105).history) == [pytest.approx(row) for row in unbroken]


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda file: file.write_text(file.read_text().replace("3", "4"))]
)
def test_a_lost_part_is_reported_and_made_again(harm, unbroken, caplog):
    harm(Path("chkpt/run/history-parts/000050.json"))
    assert main(["verify"]) == 1
    assert run(105).history["third"] == [row["third"] for row in unbroken]
    assert "rows are taken from history.jsonl" in caplog.text
    assert main(["verify"]) == 0


def test_a_checkpoint_that_is_copied_without_its_rows_is_refused_until_they_follow(unbroken):
    checkpoint = max(FIXTURE.glob("0*"))
    shutil.copytree(checkpoint, Path("chkpt/run", checkpoint.name))
    with pytest.raises(CheckpointError, match="lacks the first 100 rows"):
        run(105)
    shutil.copytree(FIXTURE / "history-parts", "chkpt/run/history-parts")
    assert untimed(run(105).history) == [pytest.approx(row) for row in unbroken]


@pytest.mark.usefixtures("stored")
def test_a_checkpoint_of_save_model_needs_nothing_beside_it(caplog):
    trainer = run(103)
    checkpoint = Path(trainer.save_model())
    shutil.copytree(checkpoint, Path("chkpt/copy", checkpoint.name))
    assert run(104, session_name="copy").history[:104] == list(trainer.history)
    assert "missing" not in caplog.text


@pytest.mark.usefixtures("stored")
def test_a_trainer_whose_directory_is_deleted_writes_the_parts_again():
    trainer = run(103)
    shutil.rmtree("chkpt")
    train(trainer, 104)
    assert main(["verify"]) == 0


@pytest.mark.slow
def test_the_parts_go_to_a_bucket(unbroken):
    with serving() as server:
        bucket = Bucket(server)
        settings = {"chkpt_dir": bucket.url, "chkpt_kwargs": {"storage_options": bucket.options}}
        run(51, settings, chkpt_every=25, monitor=())
        assert bucket.keys("run/history-parts") == ["000000.json"]
        bucket.system.rm(f"{bucket.name}/run/history.jsonl")
        assert untimed(run(52, settings, monitor=()).history) == unbroken[:53]
        assert len(Session.open(f"{bucket.url}/run", bucket.options).history) == 53


def resumed_on_ranks():
    run(103)
    return untimed(run(104).history)


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
def test_every_rank_gets_the_earlier_rows(unbroken):
    for history in launch(2, resumed_on_ranks):
        assert history == [pytest.approx(row, rel=1e-4) for row in unbroken[:105]]


if __name__ == "__main__" and not FIXTURE.exists():
    os.chdir(tempfile.mkdtemp())
    run(102)
    shutil.copytree("chkpt/run", FIXTURE, ignore=shutil.ignore_patterns(".lock"))
