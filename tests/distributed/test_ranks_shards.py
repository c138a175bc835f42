"""A model that no rank holds whole: built on the meta device, and saved and scored in shards."""

import errno
import json
import os
import shutil
import threading
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from trainlib import CheckpointError, Estimator, SessionError
from trainlib.cli import main
from trainlib.distributed import saver

from kit.buckets import Bucket, serving
from kit.callbacks import AtStep
from kit.compare import assert_same
from kit.rank_models import Gan, Net, Noisy, Tied, items, rows, trainer_of, weights
from kit.ranks import launch, rank


class Stack(Estimator):
    """Its rows divide evenly among neither two ranks nor three, and its head has an empty shard."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 35),
            nn.ReLU(inplace=True),
            nn.Sequential(nn.Linear(35, 35), nn.LayerNorm(35)),
            nn.Linear(35, 1),
        )
        self.register_buffer("like_a_bias", torch.zeros(35, 35))

    def reset_parameters(self):
        self.like_a_bias.fill_(0.5)

    def forward(self, x):
        return self.net(x[:, None])[:, 0] + self.like_a_bias[0, 0]

    def loss(self, x, y):
        return F.mse_loss(self(x), y)

    def optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)


OPTIONS = {"batch_size": 8, "max_epochs": 3, "val_data": items(5), "session_name": "run"}


def sharded(estimator, chkpt_dir="chkpt", callbacks=(), **chkpt_kwargs):
    settings = {"strategy": "fsdp", "chkpt_kwargs": {"sharded": True, **chkpt_kwargs}}
    return trainer_of(estimator, chkpt_dir=chkpt_dir, callbacks=callbacks, **settings)


def trained(kind=Stack, seed=0, settings=None, stop_at=None, **options):
    torch.manual_seed(seed)
    trainer = sharded(kind(), callbacks=[AtStep(stop_at)], **settings or {})
    trainer.train(items(36 if kind is Noisy else 33), **{**OPTIONS, **options})
    return weights(trainer.estimator), rows(trainer)


@cache
def alone(kind=Stack, **options):
    torch.manual_seed(0)
    trainer = trainer_of(kind())
    trainer.train(items(), **{**OPTIONS, **options})
    return weights(trainer.estimator), rows(trainer)


def resumed(kind=Stack, settings=None):
    return trained(kind, 99, settings, resume_latest=True)


def stopped(kind=Stack, settings=None):
    return trained(kind, 0, settings, stop_at=7)


@pytest.fixture(scope="module")
def written_once(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("stopped")):
        launch(2, stopped)
    return directory / "chkpt"


@pytest.fixture
def stopped_on_two_ranks(written_once):
    shutil.copytree(written_once, "chkpt")


def newest():
    return max(Path("chkpt/run").glob("0*"))


@pytest.mark.parametrize("kind", [Stack, Gan, Tied])
def test_it_trains_and_scores_as_one_process_does(kind):
    for result in launch(3, trained, kind):  # The five validation items leave a rank without any.
        assert_same(result, alone(kind), 1e-5)


@pytest.mark.parametrize("background", [False, True])
def test_a_resume_on_as_many_ranks_is_exact(background):
    settings = {"background": background}
    whole = launch(2, trained, Noisy, 0, {"chkpt_dir": "whole"})
    launch(2, stopped, Noisy, settings)
    assert_same(launch(2, resumed, Noisy, settings), whole, 0)


@pytest.mark.parametrize("size", [1, 3])
def test_saved_on_two_ranks_it_resumes_on_others(size, stopped_on_two_ranks):
    results = launch(size, resumed) if size > 1 else [resumed()]
    assert_same(results, [alone()] * size, 1e-5)


def resumed_with(strategy):
    trainer = trainer_of(Stack(), chkpt_dir="chkpt", strategy=strategy)
    trainer.train(items(), **OPTIONS, resume_latest=True)
    return weights(trainer.estimator), rows(trainer)


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_sharded_and_whole_checkpoints_resume_each_other(strategy, stopped_on_two_ranks):
    assert_same(launch(2, resumed_with, strategy)[1], alone(), 1e-5)
    assert sorted(os.listdir(newest())) == ["manifest.json", "state.pt", "weights.pt"]
    later = launch(2, one_more_epoch)[1]
    assert_same(later, alone(max_epochs=4), 1e-5)


def one_more_epoch():
    return trained(seed=99, resume_latest=True, max_epochs=4)


def test_the_files_and_how_they_become_a_plain_state_dict():
    newest_only = {"keep_state": 1}
    final = launch(2, trained, Stack, 0, newest_only)[0][0]
    first, last = min(Path("chkpt/run").glob("0*")), newest()
    of_weights = ["manifest.json", "weights-0.bin", "weights-1.bin", "weights.pt"]
    assert sorted(os.listdir(first)) == of_weights
    assert sorted(os.listdir(last)) == sorted(
        [*of_weights, "state.pt", "state-0.bin", "state-1.bin"]
    )
    assert json.loads((last / "manifest.json").read_text())["format"] == 2
    assert main(["verify"]) == 0

    # As docs/format.md describes it.
    entry = torch.load(last / "weights.pt", weights_only=True)["net.2.0.weight"]
    whole = torch.zeros(entry["shape"], dtype=entry["dtype"])
    assert [part["start"] for part in entry["parts"]] == [[0, 0], [18, 0]]
    for part in entry["parts"]:
        content, (count, _) = bytearray((last / part["file"]).read_bytes()), part["shape"]
        values = torch.frombuffer(
            content, dtype=entry["dtype"], count=count * 35, offset=part["offset"]
        )
        whole[part["start"][0] :][:count] = values.view(part["shape"])
    assert whole.equal(final["net.2.0.weight"])

    for source in (str(last), "run"):
        assert main(["join", source, "-o", "joined/model.pt"]) == 0
        Stack().load_state_dict(joined := torch.load("joined/model.pt", weights_only=True))
        assert_same(dict(joined), final, 0)
    for which in ("latest", last, last / "weights.pt"):
        trainer = trainer_of(Stack(), chkpt_dir="chkpt")
        trainer.load_model(which)
        assert_same(weights(trainer.estimator), final, 0)
    with pytest.raises(CheckpointError, match="part of a sharded checkpoint"):
        trainer.load_model(shutil.copy(last / "weights.pt", "alone.pt"))
    assert main(["join", "run", "-o", str(last / "weights.pt")]) == 2


@pytest.mark.parametrize("file", ["weights-1.bin", "state-0.bin"])
def test_a_damaged_shard_is_found_by_whichever_rank_checks_it(file, stopped_on_two_ranks):
    content = bytearray((damaged := newest() / file).read_bytes())
    content[10] ^= 1
    damaged.write_bytes(content)
    assert main(["verify"]) == 1
    assert_same(launch(2, resumed)[1], alone(), 1e-5)
    assert len(list(Path("chkpt/run").glob("damaged-*"))) == 1


def with_a_full_disk_on_rank_1(background):
    fsync = os.fsync

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(trainer):
        trainer.checkpoint_path("latest")
        os.fsync = full if rank() == 1 else fsync

    torch.manual_seed(0)
    trainer = sharded(Stack(), callbacks=[AtStep(7, fill)], background=background)
    with pytest.raises(CheckpointError, match=r"epoch-2: No space left on device, in process 1"):
        trainer.train(items(), **OPTIONS)
    assert [path.name for path in Path("chkpt/run").iterdir() if path.is_dir()] == [
        "000001-epoch-1"
    ]
    os.fsync = fsync
    trainer.train(items(), **OPTIONS)
    return weights(trainer.estimator), rows(trainer)


@pytest.mark.parametrize("background", [False, True])
def test_a_write_that_fails_on_one_rank_commits_nothing(background):
    assert_same(launch(2, with_a_full_disk_on_rank_1, background), [alone()] * 2, 1e-5)


def on_separate_disks():
    saver.SECONDS_TO_APPEAR = 0.1
    with pytest.raises(SessionError, match="process 1 does not see what process 0 has written"):
        sharded(Stack(), f"disk-{rank()}").train(items(), **OPTIONS)


def test_storage_that_is_not_shared_is_refused_before_training():
    launch(2, on_separate_disks)
    assert list(Path().glob("disk-*/*")) == []


def with_the_main_rank_slow(sharded_too):
    fsync, seen = os.fsync, []

    def slow(descriptor):
        if threading.current_thread() is not threading.main_thread() and rank() == 0:
            threading.Event().wait(0.05)
        fsync(descriptor)

    def look(trainer):
        if rank() == 1:
            seen.append(trainer.checkpoint_path(1))

    os.fsync = slow
    trainer = sharded(Stack(), callbacks=[AtStep(6, look)], background=True, sharded=sharded_too)
    trainer.train(items(), **OPTIONS)
    return seen


@pytest.mark.parametrize("sharded_too", [False, True])
def test_any_one_rank_may_wait_for_a_save_in_the_background(sharded_too):
    (path,) = launch(2, with_the_main_rank_slow, sharded_too)[1]
    assert path.endswith("000001-epoch-1")


def in_bucket(function, environment, settings):
    os.environ.update(environment)
    return function(Stack, settings)


def test_shards_in_a_bucket():
    with serving() as server:
        bucket = Bucket(server)
        settings = {"chkpt_dir": f"{bucket.url}/chkpt", "storage_options": bucket.options}
        launch(2, in_bucket, stopped, server.environment, settings)
        assert "000002-step-7/state-1.bin" in bucket.keys("chkpt/run")
        results = launch(3, in_bucket, resumed, server.environment, settings)
    assert_same(results, [alone()] * 3, 1e-5)


class Adapted(Stack):
    def __init__(self):
        super().__init__()
        for parameter in self.net[2].requires_grad_(False).parameters():
            parameter.copy_(torch.linspace(-1, 1, parameter.numel()).view_as(parameter))


def test_frozen_weights_are_left_out_of_shards_too():
    launch(2, stopped, Adapted, {"frozen": False})
    assert sum(file.stat().st_size for file in newest().glob("weights-*")) == 4 * (7 * 35 + 36)
    assert_same(launch(3, resumed, Adapted, {"frozen": False})[2], alone(Adapted), 1e-5)


# Evaluation.


class Routed(Net):
    """In eval mode each batch takes its own way through the blocks, as generation does."""

    most_gathered = 0

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block[0].register_forward_pre_hook(self.count)

    def count(self, *_):
        gathered = sum(not isinstance(block[0].weight, DTensor) for block in self.blocks)
        Routed.most_gathered = max(Routed.most_gathered, gathered)

    def metrics(self, x, y, index):
        for item in index.tolist():
            for turn in range(item % 4):
                x = torch.where((index == item)[:, None], self.blocks[(item + turn) % 2](x), x)
        return {"size": x.square().mean()}

    def epoch_write(self, writer, step, group, x):
        writer.add_scalar("sample", self.blocks[1](self.blocks[1](x)).sum(), step)


def routed(is_sharded=True):
    torch.manual_seed(0)
    settings = {"strategy": "fsdp", "chkpt_kwargs": {"sharded": True}, "chkpt_dir": "chkpt"}
    trainer = trainer_of(Routed(), tblog_dir=f"logs-{is_sharded}", **settings if is_sharded else {})
    trainer.train(items(), **{**OPTIONS, "val_data": items(11), "max_epochs": 2})
    in_turn = torch.cat(list(trainer.predict_batches(items(7), batch_size=2)))
    passes = trainer.evaluate(items(13), batch_size=3), trainer.predict(items(7), batch_size=2)
    return (weights(trainer.estimator), rows(trainer), passes, in_turn), Routed.most_gathered


def test_ranks_with_other_work_evaluate_with_one_block_gathered_at_a_time():
    expected = routed(is_sharded=False)[0]
    for result, most_gathered in launch(3, routed):
        assert_same(result, expected, 1e-5)
        assert most_gathered == 1


class Failing(Net):
    def metrics(self, x, y):
        if rank() == 1:
            raise ZeroDivisionError
        return super().metrics(x, y)


def failing_in_evaluation():
    with pytest.raises(ZeroDivisionError if rank() else RuntimeError):
        trained(Failing)


def test_an_error_in_one_ranks_evaluation_wakes_the_others():
    launch(2, failing_in_evaluation)


# The meta device.


def on_meta(kind):
    torch.manual_seed(0)
    with torch.device("meta"):
        return kind()


def from_meta(kind):
    trainer = sharded(on_meta(kind))
    first = weights(trainer.estimator)
    trainer.train(items(36), **{**OPTIONS, "session_name": None})
    return first, weights(trainer.estimator), rows(trainer)


@pytest.mark.parametrize("kind", [Stack, Tied, Noisy])
def test_from_the_meta_device_the_first_weights_are_those_of_one_process(kind):
    first, *end = from_meta(kind)
    for result in launch(2, from_meta, kind):
        assert_same(result[0], first, 0)
        if kind is not Noisy:
            assert_same(list(result[1:]), end, 1e-5)
    if kind is Tied:
        assert end[0]["blocks.0.0.weight"].equal(end[0]["blocks.1.0.weight"])


class Attending(Estimator):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        self.encoder, self.rnn = nn.ModuleList([layer]), nn.GRU(64, 64)
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        return self.rnn(self.encoder[0](x))[0]

    def loss(self, x):
        return self(x).mean()


def test_first_values_are_drawn_as_the_constructors_draw_them():
    built, made = Attending().state_dict(), trainer_of(on_meta(Attending)).estimator
    for key, tensor in made.state_dict().items():
        if tensor.numel() > 1000:
            assert tensor.std().item() == pytest.approx(built[key].std().item(), rel=0.1), key
        elif built[key].min() == built[key].max():
            assert tensor.equal(built[key]), key
    assert made.loss(torch.ones(2, 3, 64)).isfinite()


def test_a_pretrained_part_beside_a_meta_one_is_left_alone():
    estimator = Stack()
    estimator.net[3] = nn.Linear(35, 1, device="meta")
    before = estimator.net[0].weight.clone()
    trainer_of(estimator)
    assert estimator.net[0].weight.equal(before) and estimator.like_a_bias.sum() == 0
    assert estimator.net[3].weight.abs().max() < 35**-0.5


class OwnScheme(Stack):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.normal_(self.net[2][0].weight, std=3)


def first_weights(kind):
    return weights(sharded(on_meta(kind)).estimator)


def test_a_parents_reset_gives_each_shard_values_of_its_own():
    weight = launch(2, first_weights, OwnScheme)[1]["net.2.0.weight"]
    assert len(weight.unique()) == 35 * 35 and weight.std() == pytest.approx(3, rel=0.1)


class Forgetful(Stack):
    def __init__(self):
        super().__init__()
        self.net[2][0].position = nn.Parameter(torch.randn(1))
        self.register_buffer("table", torch.arange(3), persistent=False)
        self.mask = torch.ones(2)


def refused_for_unset_tensors():
    with pytest.raises(ValueError, match=r"values to 'table', 'mask', 'net.2.0.position'; set"):
        first_weights(Forgetful)


def test_a_tensor_that_nothing_sets_is_named():
    refused_for_unset_tensors()
    launch(2, refused_for_unset_tensors)


def pretrained_from(file):
    trainer = sharded(on_meta(Stack))
    trainer.load_model(file)
    assert isinstance(trainer.estimator.net[0].weight, DTensor)
    return weights(trainer.estimator)


def test_a_plain_file_loads_into_a_model_from_the_meta_device():
    torch.save(state := Stack().state_dict(), "pretrained.pt")
    assert_same(launch(3, pretrained_from, "pretrained.pt"), [dict(state)] * 3, 0)


def test_settings_that_do_not_go_together():
    with pytest.raises(ValueError, match="sharded=True goes with strategy='fsdp'"):
        trainer_of(Net(), chkpt_dir="chkpt", chkpt_kwargs={"sharded": True})
    with pytest.raises(ValueError, match="sharded=True needs a chkpt_dir"):
        sharded(Net(), chkpt_dir=None)
