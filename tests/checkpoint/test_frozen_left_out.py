"""`chkpt_kwargs={"frozen": False}`."""

import json
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

from trainlib import Callback, CheckpointError
from trainlib.cli import main

from kit.callbacks import AtEpoch, AtStep, Scores
from kit.files import flip, saved
from kit.resumable_runs import Plain, make, outcome, train, weights

pytestmark = pytest.mark.usefixtures("device")
BASE = {"net.1.weight", "net.1.bias"}


class Adapted(Plain):
    """The second layer is "pretrained": it is the same whatever the seed."""

    def __init__(self, base=0):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 5), nn.Linear(5, 301), nn.BatchNorm1d(301), nn.Linear(301, 1)
        )
        generator = torch.Generator().manual_seed(base)
        for parameter in self.net[1].parameters():
            parameter.requires_grad_(False).copy_(torch.randn(parameter.shape, generator=generator))

    def optimizers(self, lr):
        return torch.optim.Adam(self.parameters(), lr)


def lean(*callbacks, model=Adapted, **settings):
    return make(*callbacks, model=model, frozen=False, **settings)


def whole(*callbacks, **options):
    return train(make(*callbacks, model=Adapted, root=None), **options)


def left_out(path):
    return set(torch.load(path / "frozen.pt")) if (path / "frozen.pt").exists() else set()


def thaw(trainer):
    trainer.estimator.requires_grad_(True)


def test_the_files_lack_the_frozen_weights_and_have_their_checksums():
    trainer = train(lean(), session_name="run")
    state, last = trainer.estimator.state_dict(), saved()[-1]
    for file in ("weights.pt", "ema.pt"):
        assert torch.load(last / file).keys() == state.keys() - BASE
    sums = {key: zlib.crc32(state[key].cpu().numpy().tobytes()) for key in BASE}
    assert torch.load(last / "frozen.pt") == sums
    assert json.loads((last / "manifest.json").read_text())["format"] == 2
    assert main(["verify"]) == 0


def test_with_nothing_frozen_it_is_format_1():
    train(lean(model=Plain), session_name="run")
    assert json.loads((saved()[-1] / "manifest.json").read_text())["format"] == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_a_resume_is_exact(frozen):
    train(lean(AtStep(6)), session_name="run")
    resumed = train(make(model=Adapted, init=99, frozen=frozen), resume_latest=True)
    assert outcome(resumed) == outcome(whole())
    assert left_out(saved()[-1]) == (set() if frozen else BASE)


@pytest.mark.parametrize("ema", [False, True])
def test_every_way_of_naming_it_loads(ema):
    trainer = train(lean(), session_name="run")
    file = saved()[-1] / ("ema.pt" if ema else "weights.pt")
    for which, arguments in [(3, {"ema": ema}), (saved()[-1], {"ema": ema}), (file, {})]:
        fresh = make(model=Adapted, init=99)
        fresh.load_model(which, **arguments)
        assert weights(fresh.estimator) == weights(trainer.ema if ema else trainer.estimator)


def test_other_frozen_weights_are_refused_and_nothing_is_loaded():
    train(lean(), session_name="run", max_epochs=2)
    other = lean(model=lambda: Adapted(base=1), init=99)
    before = weights(other.estimator)
    for load in (other.load_model, lambda: train(other, resume_latest=True)):
        with pytest.raises(CheckpointError, match=r"leaves out frozen.*'net.1.weight', 'net.1.b"):
            load()
    assert weights(other.estimator) == before and len(saved()) == 2


class ThawAtStart(Callback):
    def on_train_start(self, trainer):
        if trainer.step:
            thaw(trainer)


@pytest.mark.parametrize("how", ["after a step", "after an epoch", "at the start", "by the script"])
def test_an_epoch_from_before_a_thaw_still_loads(how):
    hooks = {"after a step": [AtStep(6, thaw)], "after an epoch": [AtEpoch(1, thaw)]}
    trainer = lean(*hooks.get(how, [ThawAtStart()] if how == "at the start" else []))
    train(trainer, session_name="run", max_epochs=1)
    if how == "by the script":
        thaw(trainer)
    train(trainer)
    assert [left_out(path) for path in saved()[1:]] == [set(), set()]
    assert not trainer.estimator.net[1].weight.cpu().equal(Adapted().net[1].weight)
    trainer.load_model(1)
    assert weights(trainer.estimator) == weights(whole(max_epochs=1).estimator)


def test_a_resume_after_a_thaw_can_restore_a_best_from_before_it():
    options = {"monitor": "score", "restore_best": "always", "session_name": "run"}
    train(lean(Scores(1, 2, 3), AtStep(6, thaw), AtStep(10)), **options)
    resumed = train(lean(Scores(1, 2, 3), init=99), resume_latest=True, **options)
    assert outcome(resumed)[:2] == outcome(whole(max_epochs=1))[:2]


def test_weights_that_have_trained_and_are_frozen_again_are_saved():
    def freeze(trainer):
        trainer.estimator.net[1].requires_grad_(False)

    hooks = AtStep(2, thaw), AtStep(3, freeze)
    train(lean(*hooks, AtStep(6)), session_name="run")
    resumed = train(lean(init=99), resume_latest=True)
    assert not any(map(left_out, saved()))
    assert outcome(resumed) == outcome(whole(*hooks))


def test_frozen_weights_that_a_hook_changes_are_saved():
    """As a mean teacher's are."""

    def nudge(trainer):
        trainer.estimator.net[1].bias.data[300] += 1

    train(lean(AtStep(6, nudge)), session_name="run")
    assert [left_out(path) for path in saved()] == [BASE, {"net.1.weight"}, {"net.1.weight"}]
    fresh = lean(init=99)
    fresh.load_model(3)
    assert weights(fresh.estimator) == weights(whole(AtStep(6, nudge)).estimator)


def test_a_damaged_list_is_damage_and_pruning_leaves_nothing(caplog):
    train(lean(), session_name="run", max_epochs=2)
    flip(saved()[-1] / "frozen.pt")
    resumed = train(lean(init=99), resume_latest=True, keep_last=1, monitor=[])
    assert "falling back to 000001-epoch-1" in caplog.text
    assert outcome(resumed)[:2] == outcome(whole())[:2]
    assert len(saved()) == 1 and not list(Path("chkpt/run").glob("*prun*"))


def test_join_says_what_is_missing(capsys):
    train(lean(), session_name="run")
    assert main(["join", "run", "-o", "adapter.pt"]) == 0
    assert "without the 2 frozen weights" in capsys.readouterr().out
    assert set(Adapted().load_state_dict(torch.load("adapter.pt"), strict=False)[0]) == BASE
