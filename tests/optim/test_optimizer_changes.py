"""Optimizers that ignore `lr`, that are schedule-free, or whose tensors a hook changes."""

import gc
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adagrad, Adam, AdamW

from trainlib import ArrayDataset, Supervised

from kit.callbacks import hooks
from kit.compare import assert_same_weights
from kit.data import IN_ORDER, labelled, points, values
from kit.models import Classifier, One, ScheduleFreeSGD, variant
from kit.trainers import quiet

pytestmark = pytest.mark.usefixtures("device")


def saving(estimator, **settings):
    return quiet(estimator, chkpt_dir="chkpt", seed=0, **settings)


def rates(trainer):
    return [group["lr"] for each in trainer.optimizers for group in each.param_groups]


def test_a_fixed_rate_stays_when_a_resume_changes_lr():
    def optimizers(self, lr):
        matrices, others = ([p for p in self.parameters() if p.ndim == n] for n in (2, 1))
        return torch.optim.Muon(matrices, 0.02), AdamW(others, lr)

    for epochs, lr in [(1, 1e-3), (2, 1e-2)]:
        trainer = saving(variant(Classifier, optimizers=optimizers))
        trainer.train(labelled(), lr=lr, max_epochs=epochs, resume_latest=True)
    assert trainer.epoch == 2 and rates(trainer) == pytest.approx([0.02, 1e-2])


@pytest.mark.parametrize("factory", [partial(Adam, lr=0.5), lambda p, lr=0.5: Adam(p, lr)])
@pytest.mark.parametrize(("options", "rate"), [({}, 0.5), ({"lr": 0.01}, 0.01)])
def test_a_factorys_rate_holds_unless_train_gives_one(factory, options, rate):
    trainer = quiet(Supervised(nn.Linear(4, 2), F.cross_entropy, optimizer=factory))
    trainer.train(ArrayDataset(*points()), max_epochs=1, **options)
    assert rates(trainer) == [rate] == [trainer.facts["options"]["lr"]]


@pytest.mark.parametrize(
    ("optimizers", "recorded"),
    [
        (lambda self: SGD(self.parameters(), 0.25), 0.25),
        (lambda self, lr: SGD(self.parameters(), 0.25), 0.25),
        (lambda self, **kwargs: SGD(self.parameters(), 0.25), 0.25),
        (lambda self, lr: SGD(self.parameters(), lr), 1e-5),
        (lambda self, lr: SGD(self.parameters(), lr / 10), 1e-5),
    ],
)
@pytest.mark.parametrize("is_given", [True, False])
def test_an_unused_lr_is_refused_if_given_and_not_recorded(optimizers, recorded, is_given):
    trainer = saving(variant(One, optimizers=optimizers))
    if is_given and recorded == 0.25:
        with pytest.raises(ValueError, match=r"lr=1e-05 would have no effect.* sets 0\.25"):
            trainer.train(values(1, 1), lr=1e-5)
        return
    trainer.train(values(1, 1), max_epochs=1, val_frac=0, **{"lr": 1e-5} if is_given else {})
    record = json.loads(Path(trainer.session.chkpt_dir, "session.json").read_text())
    assert record["options"]["lr"] == (recorded if is_given or recorded == 0.25 else 1e-3)


def test_an_estimator_that_keeps_its_optimizer_has_the_one_that_trains():
    def optimizers(self, lr):
        self.kept = SGD(self.parameters(), lr / 10)
        return self.kept

    trainer = quiet(variant(One, optimizers=optimizers))
    assert trainer.train(values(1, 1), max_epochs=1).kept is trainer.optimizers[0]


class ScheduleFree(Classifier):
    def optimizers(self):
        return ScheduleFreeSGD(self.parameters(), 0.5)


def plain_schedule_free(steps):
    model, (x, y) = ScheduleFree(), points(40)
    optimizer = model.optimizers()
    for step in range(steps):
        optimizer.train()
        rows = slice(step % 4 * 10, step % 4 * 10 + 10)
        optimizer.zero_grad()
        model.loss(x[rows], y[rows]).backward()
        optimizer.step()
        if step % 4 == 3 or step == steps - 1:
            optimizer.eval()
    return model


FREE = {**IN_ORDER, "batch_size": 10, "max_grad_norm": None, "restore_best": "never"}


def test_a_schedule_free_optimizer_is_scored_and_saved_at_its_evaluation_point():
    seen = {}

    def on_step_end(trainer, values):
        if trainer.step == 6:
            seen["loss"] = trainer.evaluate(labelled(40))["loss"]
            seen["path"] = trainer.save_model()

    trainer = saving(ScheduleFree(), callbacks=[hooks(on_step_end=on_step_end)])
    trainer.train(labelled(40), **FREE, max_epochs=3, aux_loaders={"all": labelled(40)})
    assert_same_weights(trainer.estimator, plain_schedule_free(12), 0)
    losses = {n: plain_schedule_free(n).loss(*points(40)).item() for n in (0, 4, 6, 8, 12)}
    assert seen["loss"] == pytest.approx(losses.pop(6))
    assert trainer.history["all/loss"] == pytest.approx(list(losses.values()))
    for saved, steps in [(2, 8), (seen["path"], 6)]:
        trainer.load_model(saved)
        assert_same_weights(trainer.estimator, plain_schedule_free(steps), 0)


@pytest.mark.parametrize("is_resumed", [True, False])
def test_a_schedule_free_optimizer_goes_on_exactly(is_resumed):
    trainer = saving(ScheduleFree())
    for steps in (2, 4, 7, 12):
        trainer = saving(ScheduleFree()) if is_resumed else trainer
        trainer.train(labelled(40), **FREE, max_steps=steps, resume_latest=is_resumed)
        assert_same_weights(trainer.estimator, plain_schedule_free(steps), 0)


def orthogonal(layer, optimizer):
    layer.weight.data = torch.linalg.qr(layer.weight.data).Q


def sliced(layer, optimizer):
    layer.weight.data = torch.cat([layer.weight.data] * 2, dim=1)[:, :4]


def state_transposed(layer, optimizer):
    state = optimizer.state[layer.weight]
    state.update({k: v.t().contiguous().t() for k, v in state.items() if v.ndim == 2})


@pytest.mark.parametrize("change", [orthogonal, sliced, state_transposed])
@pytest.mark.parametrize(
    "kind", [Adam, partial(AdamW, amsgrad=True), partial(SGD, momentum=0.9), Adagrad]
)
def test_a_hook_may_change_strides(change, kind):
    def trained(**choice):
        def on_step_end(trainer, values):
            if trainer.step % 3 == 2:
                change(trainer.estimator.net[0], trainer.optimizers[0])

        model = variant(Classifier, optimizers=lambda s: kind(s.parameters(), lr=0.02, **choice))
        trainer = quiet(model, seed=0, callbacks=[hooks(on_step_end=on_step_end)])
        return trainer.train(labelled(), batch_size=8, max_epochs=2)

    assert_same_weights(trained(), trained(foreach=False), 1e-5)


def test_a_parameter_that_outgrows_its_state_gets_torchs_own_error():
    def on_step_end(trainer, values):
        trainer.estimator.w.data = torch.zeros(trainer.step + 1, device=trainer.device)

    model = variant(One, optimizers=lambda s: Adam(s.parameters()))
    with pytest.raises(RuntimeError, match="shape"):
        quiet(model, callbacks=[hooks(on_step_end=on_step_end)]).train(
            values(1, 1, 1), batch_size=1, val_frac=0
        )


def test_a_reshaped_parameter_is_not_stepped_with_state_of_its_old_shape():
    def on_step_end(trainer, values):
        gc.collect()  # On the pretend device, a cycle may keep the graph with the old shape alive.
        trainer.estimator.w.data = trainer.estimator.w.data.view(3, 2)

    model = variant(One, optimizers=lambda s: Adam(s.parameters()), loss=lambda s: s.w.sum())
    model.w = nn.Parameter(torch.zeros(2, 3))
    with pytest.raises(RuntimeError, match="size of tensor"):
        quiet(model, callbacks=[hooks(on_step_end=on_step_end)]).train(
            values(1, 1, 1), batch_size=1, val_frac=0
        )


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_pruning_may_be_made_permanent_in_a_hook(ema_decay):
    def pruned(**methods):
        model = variant(Classifier, **methods)
        prune.l1_unstructured(model.net[0], "weight", 0.5)
        return model

    def epoch_step(self):
        if self.progress.epoch == 1:
            prune.remove(self.net[0], "weight")

    options = {**IN_ORDER, "max_epochs": 3, "max_grad_norm": None, "batch_size": 50}
    trained = saving(pruned(epoch_step=epoch_step)).train(
        labelled(), **options, ema_decay=ema_decay
    )
    model = pruned()
    optimizer = Adam(model.parameters())
    for epoch in range(3):
        optimizer.zero_grad()
        model.loss(*points()).backward()
        optimizer.step()
        if epoch == 0:
            prune.remove(model.net[0], "weight")
    assert_same_weights(trained, model)


def test_a_last_batch_of_one_under_batchnorm_names_the_remedy():
    def trainer():
        return quiet(Supervised(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), F.cross_entropy))

    with pytest.raises(ValueError, match="more than 1 value") as caught:
        trainer().train(ArrayDataset(*points(286)))
    assert "dataloader_kwargs={'drop_last': True}" in str(caught.value)
    trainer().train(ArrayDataset(*points(286)), dataloader_kwargs={"drop_last": True}, max_epochs=1)


def test_state_keeps_a_dtype_that_is_not_its_parameters():
    class WithMasterWeights(torch.optim.Optimizer):
        def step(self, closure=None):
            (p,) = self.param_groups[0]["params"]
            master = self.state[p].setdefault("master", p.detach().float())
            self.state[p]["count"] = self.state[p].get("count", torch.tensor(1000)) + 1
            p.data.copy_(master.add_(1 + 2**-12))

    for epochs in (1, 2):
        model = variant(One, optimizers=lambda s: WithMasterWeights(s.parameters(), {}))
        trainer = saving(model.bfloat16())
        trainer.train(values(1), val_frac=0, max_epochs=epochs, resume_latest=True)
    state = trainer.optimizers[0].state[model.w]
    assert (state["master"].item(), state["count"].item()) == (2 + 2**-11, 1002)
