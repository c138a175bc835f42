"""What goes wrong in one process ends all of them, and what FSDP cannot do is refused by name."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainlib import Callback

from kit import rank_models as models
from kit.callbacks import AtStep
from kit.compare import assert_same
from kit.rank_models import Net, items, trained, trainer_of, weights
from kit.ranks import launch, rank

STRATEGIES = pytest.mark.parametrize("strategy", ["auto", "fsdp"])


def caught(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except BaseException as error:
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return "no error"


class Faulty(Net):
    """Fails once, on process 1, in one place."""

    place = None

    def fail(self, place):
        if place == self.place and rank() == 1 and self.progress.step >= 2:
            self.place = None
            raise KeyError(place)

    def loss(self, x, y):
        self.fail("loss")
        loss = super().loss(x, y)
        if self.training:
            self.head.bias.register_hook(lambda _: self.fail("backward"))
        return loss

    def metrics(self):
        self.fail("metrics")
        return {}


class Ending(Callback):
    def on_train_end(self, trainer, error):
        trainer.estimator.fail("end")


def failing(place, strategy):
    net = Faulty()
    net.place = place
    trainer = trainer_of(net, strategy=strategy, callbacks=[Ending()])
    options = {"batch_size": 8, "max_epochs": 2, "val_data": items(5)}
    error = caught(trainer.train, items(), **options)
    if place in ("loss", "metrics") and strategy == "auto":
        trainer.train(items(), **options)
    return error, trainer.step, weights(net) if strategy == "auto" else None


@pytest.mark.parametrize(
    ("place", "strategy"),
    [
        *((place, "auto") for place in ("loss", "backward", "metrics", "end")),
        *((place, "fsdp") for place in ("loss", "metrics")),
    ],
)
def test_an_exception_in_one_process_ends_all_even_if_it_is_caught(place, strategy):
    results = launch(3, failing, place, strategy)
    assert results[1][0].startswith(f"KeyError: '{place}'")
    for error, *_ in results[::2]:
        assert error.startswith("RuntimeError")
        assert f"Process 1 failed first, with KeyError: '{place}'" in error
    if place in ("loss", "metrics") and strategy == "auto":  # All have tried again.
        assert_same([result[1:] for result in results], [(10, trained(Net)[0])] * 3)


class FailingEverywhere(Net):
    def __init__(self, backward):
        super().__init__()
        self.backward, self.armed = backward, True

    def fail(self, *_):
        self.armed = False
        raise KeyError

    def features(self, x):
        hidden = self.blocks[0](x)
        if self.armed and self.progress.step == 2:
            hidden.register_hook(self.fail) if self.backward else self.fail()
        return self.blocks[1](hidden)


def trying_again(backward):
    trainer = trainer_of(FailingEverywhere(backward), strategy="fsdp")
    options = {"batch_size": 8, "max_epochs": 2, "val_data": items(5)}
    assert caught(trainer.train, items(), **options).startswith("KeyError")
    return caught(trainer.train, items(), **options), weights(trainer.estimator)


@pytest.mark.parametrize("backward", [False, True])
def test_fsdp_goes_on_rightly_after_an_exception_or_refuses_to(backward):
    for error, learnt in launch(2, trying_again, backward):
        if hasattr(FSDPModule, "reset_iter_state"):
            assert_same(learnt, trained(Net)[0])
        else:
            assert "cannot go on after an exception" in error


def meeting_a_nan(strategy):
    trainer = trainer_of(models.Poisoned(), strategy=strategy)
    options = {"batch_size": 8, "val_frac": 0, "dataloader_kwargs": {"shuffle": False}}
    return caught(trainer.train, items(), **options), weights(trainer.estimator)


@STRATEGIES
def test_a_nan_in_one_process_raises_in_all_and_moves_no_weight(strategy):
    start = weights(Net())
    for error, kept in launch(3, meeting_a_nan, strategy):
        assert error.startswith("NonFiniteError")
        assert_same(kept, start, 0)


def signalled(number, strategy):
    send = AtStep(3, lambda _: rank() == 1 and os.kill(os.getpid(), number))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = trainer_of(Net(), chkpt_dir="chkpt", strategy=strategy, callbacks=[send])
    return caught(trainer.train, items(), batch_size=8, val_data=items(5)).partition(":")[0]


@pytest.mark.parametrize(
    ("number", "strategy", "ending"),
    [(signal.SIGINT, "auto", "KeyboardInterrupt"), (signal.SIGTERM, "fsdp", -signal.SIGTERM)],
)
def test_a_signal_to_one_process_saves_and_ends_all(number, strategy, ending):
    assert launch(2, signalled, number, strategy, may_die=True) == [ending] * 2
    (file,) = Path("chkpt").glob("*/*/weights.pt")
    assert_same(dict(torch.load(file, weights_only=True)), trained(Net, max_steps=3)[0])


class Interrupted(Net):
    def loss(self, x, y):
        if rank() == 1 and self.progress.step == 2:
            signal.raise_signal(signal.SIGINT)
        return super().loss(x, y)


def interrupted_without_hooks():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = trainer_of(Interrupted())
    return caught(trainer.train, items(), batch_size=8).partition(":")[0], trainer.step


def test_the_vote_to_halt_travels_with_the_gradients():
    assert launch(2, interrupted_without_hooks) == [("KeyboardInterrupt", 3)] * 2


def test_a_killed_process_ends_the_others():
    assert launch(3, signalled, signal.SIGKILL, "auto", may_die=True) == [
        *("RuntimeError", -signal.SIGKILL, "RuntimeError")
    ]


class Blocking(Callback):
    """Leaves a file where the checkpoints' directory was."""

    def on_epoch_end(self, trainer, row):
        if trainer.is_main and row["epoch"] == 1:
            shutil.rmtree("chkpt")
            Path("chkpt").touch()


def failing_to_save():
    return caught(trained, Net, {"chkpt_dir": "chkpt", "callbacks": [Blocking()]})


def test_a_failed_save_raises_the_same_error_in_all():
    errors = launch(3, failing_to_save)
    assert errors[0].startswith("CheckpointError")
    assert errors == errors[:1] * 3


class LooseTensor(Net):
    def optimizers(self):
        return models.sgd([*self.parameters(), torch.ones(1, requires_grad=True)])


def unequal():
    net = Net()
    net.head = nn.Linear(4, 1 + rank())
    return caught(trainer_of, net), caught(trained, LooseTensor)


def test_weights_that_cannot_be_kept_equal_are_refused():
    for shapes, loose in launch(2, unequal):
        assert "(1, 4) in process 0 and (2, 4) in process 1" in shapes
        assert "not a parameter of the estimator" in loose


class Scalar(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))


class Routed(Net):
    def features(self, x):
        return self.blocks[rank()](x)


class Discarding(Net):
    def features(self, x):
        return [block(x) for block in self.blocks][rank()]


class LooseMetric(Net):
    def __init__(self):
        super().__init__()
        self.meters = {"sum": torchmetrics.SumMetric()}

    def loss(self, x, y):
        self.meters["sum"].update(y)
        self.record(total=self.meters["sum"])
        return super().loss(x, y)


class Searching(Net):
    def optimizers(self):
        return torch.optim.LBFGS(self.parameters())


REFUSED = {
    "the scalar 'gain'": (Scalar, {}),
    "the sparse embedding 'table'": (models.Sparse, {}),
    "a tuple of losses": (models.Simultaneous, {}),
    "ema_decay": (Net, {"ema_decay": 0.9}),
    "a skipped loss": (models.Skipping, {"batch_size": 4}),
    "the block 'blocks.0' and process 1 to the block 'blocks.1'": (Routed, {}),
    "depends on the blocks ['blocks.1']": (Discarding, {}),
    "the metric 'total'": (LooseMetric, {}),
    "gradient penalty": (models.Penalised, {}),
    "LBFGS": (Searching, {}),
}


def refused():
    fsdp = {"strategy": "fsdp"}
    errors = {k: caught(trained, kind, fsdp, **options) for k, (kind, options) in REFUSED.items()}
    trainer = trainer_of(Net(), **fsdp)
    errors["cannot export"] = caught(trainer.export, "net.pt2", items().batch([0, 1]))
    errors["between trainers"] = caught(trainer_of, trainer.estimator, **fsdp)
    return errors


def test_what_fsdp_cannot_do_is_refused_by_name():
    for errors in launch(2, refused):
        assert len(errors) == len(REFUSED) + 2
        for name, error in errors.items():
            assert name in error and "ValueError" in error
