import logging
import signal
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from trainlib import Callback

from kit.buckets import Bucket, serving
from kit.callbacks import AtStep, Crash, crash, hooks
from kit.processes import wait_for
from kit.reported_runs import classifier, make, train


def assert_shows_history(directory, history):
    old = EventAccumulator(directory).Reload()
    new = plugin_event_accumulator.EventAccumulator(directory).Reload()
    names = set(history.names) - {"epoch", "step"}
    assert set(old.Tags()["scalars"]) == names
    for name in names:
        rows = [row for row in history if name in row]
        assert [event.step for event in old.Scalars(name)] == [row["step"] for row in rows]
        assert [event.step for event in new.Tensors(name)] == [row["step"] for row in rows]
        values = [event.value for event in old.Scalars(name)]
        assert values == pytest.approx([row[name] for row in rows], rel=1e-6)
    return old


def test_the_reader_shows_the_history_the_options_and_the_graph():
    trainer = train(make(seed=2**62 + 1), val_every=2)
    reader = assert_shows_history(trainer.session.tblog_dir, trainer.history)
    assert sum(node.op == "aten::linear" for node in reader.Graph().node) == 2
    content = reader.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["lr"].number_value == 0.01
    assert hparams["seed"].string_value == str(2**62 + 1)
    assert hparams["versions.torch"].string_value == torch.__version__
    assert len(list(Path(trainer.session.tblog_dir).iterdir())) == 1
    assert trainer.writer is None


def test_a_resume_from_an_earlier_checkpoint_leaves_one_rising_curve():
    class Worse(Callback):  # No epoch after the first is saved for being the best.
        def on_evaluate(self, trainer, row):
            row["val/loss"] = row["epoch"]

    options = {"max_epochs": 6, "chkpt_every": 3, "session_name": "s", "resume_latest": True}
    with pytest.raises(Crash):
        train(make(Worse(), AtStep(22, crash)), **options)
    trainer = train(make(Worse()), **options)
    assert trainer.history["step"] == [0, 4, 8, 12, 16, 20, 24]
    assert_shows_history("tblog/s", trainer.history)


def test_a_new_file_is_read_after_those_of_the_same_second():
    class OtherHost(Callback):
        def on_train_end(self, trainer, error):
            newest = max(Path("tblog/s").glob("events*"))
            newest.rename(newest.with_name(f"{newest.name[:30]}.~host.{trainer.epoch}"))

    trainer = make(OtherHost())
    for epochs in (1, 2, 3):
        train(trainer, max_epochs=epochs, session_name="s")
    assert_shows_history("tblog/s", trainer.history)


def test_the_users_writer_is_used_and_stays_open():
    with SummaryWriter("mine") as writer:
        trainer = train(summary_writer=writer)
        assert_shows_history("mine", trainer.history)
        writer.add_scalar("later", 1.0, 0)
    assert len(list(Path("mine").iterdir())) == 1
    assert not list(Path("tblog").rglob("events*"))


class Untraceable(nn.Module):
    def forward(self, x):
        if torch.jit.is_tracing():
            raise RuntimeError("not today\nnor tomorrow")
        return x


def test_why_a_model_has_no_graph_is_said_only_on_request(caplog, capsys):
    caplog.set_level(logging.DEBUG, "trainlib")
    trainer = train(make(estimator=classifier(Untraceable())))
    (record,) = [each for each in caplog.records if "graph" in each.message]
    assert record.message.endswith("not today") and record.levelno == logging.DEBUG
    assert capsys.readouterr().out == ""
    assert_shows_history(trainer.session.tblog_dir, trainer.history)


def test_a_model_of_thousands_of_tensors_is_not_traced():
    layer = nn.Identity()
    for number in range(2000):
        layer.register_buffer(f"mask{number}", torch.ones(1), persistent=False)
    trainer = train(make(estimator=classifier(layer)), max_epochs=1)
    assert not assert_shows_history(trainer.session.tblog_dir, trainer.history).Tags()["graph"]


def with_other_runs(trainer, row):
    trainer.writer.add_scalars("by/class", {"cat": row["epoch"], "dog": -1}, trainer.step)
    if row["epoch"] == 1:
        trainer.writer.add_hparams({"width": 3}, {"score": 0.5}, run_name="trial")
        trainer.writer.add_embedding(torch.eye(2), global_step=4)


def assert_has_other_runs(directory):
    points = EventAccumulator(f"{directory}/by_class_cat").Reload().Scalars("by/class")
    assert [(point.step, point.value) for point in points] == [(4 * n, n) for n in range(4)]
    assert EventAccumulator(f"{directory}/trial").Reload().Scalars("score")[0].value == 0.5
    assert Path(directory, "00004/default/tensors.tsv").read_text() == "1.0\t0.0\n0.0\t1.0\n"
    assert "00004/default/tensors.tsv" in Path(directory, "projector_config.pbtxt").read_text()


def test_add_scalars_has_no_point_twice_after_a_resume():
    options = {"chkpt_every": 3, "monitor": (), "session_name": "s", "resume_latest": True}
    with pytest.raises(Crash):
        train(make(hooks(on_epoch_end=with_other_runs), AtStep(10, crash)), **options)
    train(make(hooks(on_epoch_end=with_other_runs)), **options)
    assert_has_other_runs("tblog/s")


@pytest.mark.slow
def test_all_that_the_writer_makes_goes_to_the_store_of_the_storage_options():
    with serving() as server, serving() as default:  # A client with no options finds the second.
        bucket, strays = Bucket(server), []
        default.before = lambda method, path: strays.append(path)
        settings = {"tblog_dir": bucket.url, "chkpt_kwargs": {"storage_options": bucket.options}}
        train(make(hooks(on_epoch_end=with_other_runs), **settings), session_name="s")
        assert_has_other_runs(bucket.download("s", "copy"))
    assert not strays and not list(Path().glob("s3*"))


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_store_that_does_not_answer(monkeypatch, caplog):
    monkeypatch.setattr("trainlib.storage.uploader.SECONDS_TO_END", 10**6)
    monkeypatch.setattr("trainlib.callbacks.sender.SECONDS_AFTER_SIGNAL", 0.05)
    answer, interrupt = threading.Event(), AtStep(2, lambda *_: signal.raise_signal(signal.SIGINT))
    with serving() as server:
        bucket = Bucket(server)
        server.before = lambda method, path: "tfevents" in path and not answer.wait()
        settings = {"tblog_dir": bucket.url, "chkpt_kwargs": {"storage_options": bucket.options}}
        try:
            with pytest.raises(KeyboardInterrupt):
                train(make(interrupt, **settings))
        finally:
            answer.set()
        wait_for(lambda: all(each.name != "TensorBoard" for each in threading.enumerate()))
    assert "its last events have not been uploaded" in caplog.text


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_logging_changes_nothing_that_is_learnt():
    weights = []
    for directory in ("tblog", None):
        estimator = classifier(nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.Dropout(), Noise())
        estimator.model[2].requires_grad_(False).eval()
        train(make(estimator=estimator, tblog_dir=directory))
        weights.append(estimator.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_log_that_cannot_be_written_warns_once(caplog):
    class Remove(Callback):
        def on_epoch_end(self, trainer, row):
            if row["epoch"] == 1:
                Path(trainer.session.tblog_dir).rename("gone")

    assert train(make(Remove()), max_epochs=4).epoch == 4
    assert caplog.text.count("cannot write to TensorBoard") == 1
