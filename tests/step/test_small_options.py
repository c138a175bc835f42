"""`max_eval_batches`, `Monitor(keep=)`, an EMA's warm-up, `TimeLimit`, SAM, `predict_batches`."""

import itertools
import weakref
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F

from trainlib import Monitor, TimeLimit
from trainlib.callbacks import time_limit

from kit.callbacks import AtEpoch, AtStep, Scores
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.devices import current_device
from kit.files import labels
from kit.models import Classifier, One, variant
from kit.rank_models import Net, items, trainer_of
from kit.ranks import launch, rank
from kit.resumable_runs import make, outcome, resume, train
from kit.trainers import quiet


def test_max_eval_batches_scores_a_fixed_sample_or_the_start_of_a_stream():
    def endless():
        return ({"x": torch.tensor([float(n)])} for n in itertools.count())

    trainer = quiet(variant(One, metrics=lambda self, x: {"mean": x.mean()}))
    others = {"stream": type("Endless", (), {"__iter__": staticmethod(endless)})()}
    options = {"val_data": values(1, 2, 3, 4, 50), "aux_loaders": others, "batch_size": 2}
    trainer.train(values(1, 2), max_eval_batches=2, max_epochs=1, **options)
    before, after = trainer.history["val/mean"]
    assert before == after and 60 - 4 * after in (1, 2, 3, 4, 50)  # One item is left out.
    assert trainer.history["stream/mean"] == [0.5, 0.5]


@pytest.mark.parametrize("stop", [None, 3, 4])
def test_keep_spares_a_monitors_best_epochs(stop):
    scores = Scores(5, 2, 4, 1, 3, 6, 7)
    options = {"monitor": Monitor("score", "min", keep=3), "keep_last": 1, "chkpt_every": None}
    options |= {"max_epochs": 7, "session_name": "run"}
    trainer = train(make(scores, AtEpoch(stop)), **options)
    if stop:
        trainer = resume(scores, **options)
    assert labels() == ["epoch-2", "epoch-4", "epoch-5", "epoch-7"]
    assert trainer.best_epoch == 4


def warm_up(step):
    return min(0.9, (1 + step) / (10 + step))


@pytest.mark.usefixtures("device")
def test_the_ema_follows_a_decay_that_is_a_function_of_the_step():
    trainer, average = quiet(One()), 0
    trainer.train(values(1, 1, 1), batch_size=1, max_epochs=2, ema_decay=warm_up, **IN_ORDER)
    for step in range(6):
        average += (1 - warm_up(step)) * (-0.1 * (step + 1) - average)
    assert trainer.ema.w.item() == pytest.approx(average)


def test_a_warm_up_goes_on_after_a_resume_and_a_bad_decay_is_refused():
    train(make(AtStep(5)), ema_decay=warm_up)
    assert outcome(resume(ema_decay=warm_up)) == outcome(train(make(root=None), ema_decay=warm_up))
    with pytest.raises(ValueError, match=r"ema_decay\(2\)"):
        train(make(), ema_decay=lambda step: step / 2)


@pytest.mark.parametrize("limit", [6, timedelta(seconds=6)])
def test_a_time_limit_stops_and_saves_and_each_call_has_the_whole_of_it(monkeypatch, limit):
    trainer = make(TimeLimit(limit))
    monkeypatch.setattr(time_limit, "monotonic", lambda: trainer.step)
    assert train(trainer, session_name="run").step == 6
    assert labels()[-1] == "step-6"
    assert outcome(train(trainer, session_name="run")) == outcome(train(make(root=None)))


def with_one_fast_clock():
    trainer = trainer_of(Net(), callbacks=[TimeLimit(3)])
    time_limit.monotonic = lambda: trainer.step * rank()
    trainer.train(items(), batch_size=4, val_frac=0)
    return trainer.step


def test_all_ranks_stop_when_one_is_out_of_time():
    assert launch(2, with_one_fast_clock) == [3, 3]


class Sam(torch.optim.Optimizer):
    """Foret et al. (2021), around another optimizer. It expects gradients, and a closure."""

    needs_closure = True

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr, momentum=0.9)

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        climbs = [0.5 * p.grad / norm for p in parameters]
        torch._foreach_add_(parameters, climbs)
        with torch.enable_grad():
            closure()
        torch._foreach_sub_(parameters, climbs)
        self.base.step()


class SamThatCallsFirst(Sam):
    def step(self, closure=None):
        closure()
        super().step(closure)


@pytest.mark.parametrize("kind", [Sam, SamThatCallsFirst])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_sam_matches_a_plain_loop_in_two_passes_a_step(kind, accumulate):
    model, (x, y), passes = Classifier(), points(48), []
    optimizer = Sam(model.parameters(), 0.1)
    for rows in torch.arange(48).split(16) * 2:

        def closure(rows=rows):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()

        closure()
        optimizer.step(closure)

    trainer = quiet(variant(Classifier, optimizers=lambda self: kind(self.parameters(), 0.1)))
    trainer.estimator.net.register_forward_hook(lambda net, *_: passes.append(net.training))
    for epochs in (1, 2):  # The inner optimizer's momentum must outlive a call.
        size = 16 // accumulate
        options = {"batch_size": size, "accumulate": accumulate, "max_epochs": epochs}
        trainer.train(labelled(48), **options, **IN_ORDER)
    assert_same_weights(trainer.estimator, model)
    assert sum(passes) == 6 * 2 * accumulate


@pytest.mark.usefixtures("device")
def test_predict_batches_is_lazy_in_order_and_keeps_nothing():
    read, trainer = [], quiet(Classifier())
    batches = trainer.predict_batches(labelled(), lambda b: read.append(1) or b, batch_size=16)
    first = next(batches)
    assert (len(read), first.device.type) == (1, "cpu")
    assert trainer.estimator.training and torch.is_grad_enabled()
    kept, first = first.clone(), weakref.ref(first)
    rest = [next(batches), next(batches)]
    assert first() is None
    wanted = Classifier().to(current_device())(points()[0].to(current_device())).cpu()
    torch.testing.assert_close(torch.cat([kept, *rest, *batches]), wanted)


def test_predict_batches_checks_its_arguments_at_once():
    with pytest.raises(ValueError, match="needs an EMA"):
        quiet(Classifier()).predict_batches(labelled(), ema=True)


def predicted_both_ways():
    trainer, data = trainer_of(Net()), items(11)
    return torch.cat(list(trainer.predict_batches(data, batch_size=4))), trainer.predict(data)


def test_every_rank_gets_every_batch_in_order():
    for batched, whole in launch(2, predicted_both_ways):
        torch.testing.assert_close(batched, whole)
