"""Each trains a workload's model with Adam at 1e-3, set up as its own documentation shows.

Peers run with no logger, checkpoints or progress bar. trainlib keeps TensorBoard, a checkpoint per
epoch, its console lines and its non-finite check.
"""

import logging
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset


def accuracy(output, labels):
    return (output.argmax(1) == labels).float().mean()


def loader(work):
    items = TensorDataset(work.x[: work.trained_items], work.y[: work.trained_items])
    return DataLoader(items, work.batch_size, shuffle=True)


def held_out(work):
    """The validation batches, as slices. There are none without `val_frac`."""
    x, y = (each[work.trained_items :].to(work.device) for each in (work.x, work.y))
    return (
        list(zip(x.split(work.batch_size), y.split(work.batch_size), strict=True)) if len(x) else []
    )


def val_loader(work):
    items = TensorDataset(work.x[work.trained_items :], work.y[work.trained_items :])
    return DataLoader(items, work.batch_size) if len(items) else []


class Gathered:
    """Shuffled batches, each read with one gather."""

    def __init__(self, work):
        self.work, self.x, self.y = work, work.x.to(work.device), work.y.to(work.device)

    def __len__(self):
        return self.work.steps // self.work.epochs

    def __iter__(self):
        order = torch.randperm(self.work.trained_items, device=self.work.device)
        for rows in order.split(self.work.batch_size):
            yield self.x.index_select(0, rows), self.y.index_select(0, rows)


def gathered(work):
    batches = Gathered(work)
    return (batch for _ in range(work.epochs) for batch in batches)


def descend(model, optimizer, batches, device, backward=torch.Tensor.backward):
    for x, y in batches:
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x.to(device)), y.to(device)))
        optimizer.step()
    return model


@torch.no_grad()
def score(model, batches, device):
    if not batches:
        return
    sums, count = torch.zeros(2, device=device), 0
    model.eval()
    for x, y in batches:
        output, y, count = model(x.to(device)), y.to(device), count + len(x)
        sums += len(x) * torch.stack([F.cross_entropy(output, y), accuracy(output, y)])
    model.train()
    print((sums / count).tolist())


def tuned_loop(work):
    model, batches, val = work.model(), Gathered(work), held_out(work)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(work.epochs):
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        score(model, val, work.device)
    return model


def plain_loop(work):
    model, batches, val = work.model(), loader(work), val_loader(work)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(work.epochs):
        descend(model, optimizer, batches, work.device)
        score(model, val, work.device)
    return model


def lightning(work):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.model()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            output = self.model(batch[0])
            self.log_dict(
                {"loss": F.cross_entropy(output, batch[1]), "accuracy": accuracy(output, batch[1])}
            )

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    module = Module()
    lightning.Trainer(accelerator=work.device, devices=1, max_epochs=work.epochs, **off).fit(
        module, loader(work), val_loader(work) or None
    )
    return module.model


def with_ignite(work, batches, val, **settings):
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Accuracy, Loss

    model = work.model()
    optimizer = torch.optim.Adam(model.parameters(), **settings)
    engine = create_supervised_trainer(model, optimizer, F.cross_entropy, work.device)
    if val:
        metrics = {"loss": Loss(F.cross_entropy), "accuracy": Accuracy()}
        evaluator = create_supervised_evaluator(model, metrics, work.device)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    engine.run(batches, max_epochs=work.epochs)
    return model


def ignite(work):
    return with_ignite(work, loader(work), val_loader(work))


def ignite_tuned(work):
    """The fastest peer, given the tuned loop's batches and fused Adam."""
    return with_ignite(work, Gathered(work), held_out(work), fused=True)


def accelerate(work):
    from accelerate import Accelerator

    model, accelerator = work.model(), Accelerator(cpu=work.device == "cpu")
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), loader(work)
    )
    val = val_loader(work)
    for _ in range(work.epochs):
        descend(model, optimizer, batches, work.device, accelerator.backward)
        score(model, val, work.device)
    return model


def skorch(work):
    from skorch import NeuralNetClassifier
    from skorch.dataset import ValidSplit

    settings = {"batch_size": work.batch_size, "max_epochs": work.epochs, "device": work.device}
    net = NeuralNetClassifier(
        work.model(),
        criterion=torch.nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        train_split=ValidSplit(work.val_frac) if work.val_frac else None,
        iterator_train__shuffle=True,
        verbose=0,
        **settings,
    )
    return net.fit(work.x, work.y).module_


def fitted(trainer, work):
    from trainlib import ArrayDataset

    data = ArrayDataset(work.x, work.y).to(work.device)
    options = {"batch_size": work.batch_size, "max_epochs": work.epochs, "val_frac": work.val_frac}
    trainer.train(data, stop_after_epochs=None, **options)
    return trainer.estimator.model


def new_trainer(work, **settings):
    from trainlib import Supervised, Trainer

    metrics = {"accuracy": accuracy} if work.val_frac else None
    estimator = Supervised(work.model(), F.cross_entropy, metrics=metrics)
    return Trainer(estimator, work.device, **settings)


def trainlib(work):
    return fitted(new_trainer(work), work)


def trainlib_tuned(work):
    """Keeps its trainer between rounds, so that only the warm-up round compiles."""
    if not hasattr(work, "trainer"):
        work.trainer = new_trainer(work, **{work.tuning: True})
    return retrained(work.trainer, work)


def retrained(trainer, work):
    trainer.reset()
    trainer.estimator.model.load_state_dict(work.model().state_dict())
    return fitted(trainer, work)


FRAMEWORKS = [lightning, ignite, accelerate, skorch]  # Each is named after its package.
ABSENT = [each.__name__ for each in FRAMEWORKS if find_spec(each.__name__) is None]
PEERS = [plain_loop, *(each for each in FRAMEWORKS if each.__name__ not in ABSENT)]
TUNED_PEERS = [] if "ignite" in ABSENT else [ignite_tuned]
