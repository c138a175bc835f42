"""Each trains a workload's model with Adam at 1e-3, set up as its own documentation shows.

Peers run with no logger, checkpoints or progress bar. trainlib keeps TensorBoard, a checkpoint per
epoch, its console lines and its non-finite check.
"""

import logging
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset


def loader(work):
    return DataLoader(TensorDataset(work.x, work.y), work.batch_size, shuffle=True)


def gathered(work):
    x, y = work.x.to(work.device), work.y.to(work.device)
    for _ in range(work.epochs):
        for rows in torch.randperm(len(x), device=work.device).split(work.batch_size):
            yield x.index_select(0, rows), y.index_select(0, rows)


def descend(model, optimizer, batches, device, backward=torch.Tensor.backward):
    for x, y in batches:
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x.to(device)), y.to(device)))
        optimizer.step()
    return model


def tuned_loop(work):
    model = work.model()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for x, y in gathered(work):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def plain_loop(work):
    model, batches = work.model(), loader(work)
    epochs = (batch for _ in range(work.epochs) for batch in batches)
    return descend(model, torch.optim.Adam(model.parameters()), epochs, work.device)


def lightning(work):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.model()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    module = Module()
    lightning.Trainer(accelerator=work.device, devices=1, max_epochs=work.epochs, **off).fit(
        module, loader(work)
    )
    return module.model


def ignite(work):
    from ignite.engine import create_supervised_trainer

    model = work.model()
    optimizer = torch.optim.Adam(model.parameters())
    engine = create_supervised_trainer(model, optimizer, F.cross_entropy, work.device)
    engine.run(loader(work), max_epochs=work.epochs)
    return model


def accelerate(work):
    from accelerate import Accelerator

    model, accelerator = work.model(), Accelerator(cpu=work.device == "cpu")
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), loader(work)
    )
    epochs = (batch for _ in range(work.epochs) for batch in batches)
    return descend(model, optimizer, epochs, work.device, accelerator.backward)


def skorch(work):
    from skorch import NeuralNet

    settings = {"batch_size": work.batch_size, "max_epochs": work.epochs, "device": work.device}
    net = NeuralNet(
        work.model(),
        torch.nn.CrossEntropyLoss,
        torch.optim.Adam,
        lr=1e-3,
        train_split=None,
        iterator_train__shuffle=True,
        verbose=0,
        **settings,
    )
    return net.fit(work.x, work.y).module_


def fitted(trainer, work):
    from trainlib import ArrayDataset

    data = ArrayDataset(work.x, work.y).to(work.device)
    trainer.train(data, batch_size=work.batch_size, max_epochs=work.epochs, val_frac=0)
    return trainer.estimator.model


def new_trainer(work, **settings):
    from trainlib import Supervised, Trainer

    return Trainer(Supervised(work.model(), F.cross_entropy), work.device, **settings)


def trainlib(work):
    return fitted(new_trainer(work), work)


def trainlib_tuned(work):
    """Keeps its trainer between rounds, so that only the warm-up round compiles."""
    if not hasattr(work, "trainer"):
        work.trainer = new_trainer(work, **{work.tuning: True})
    work.trainer.reset()
    work.trainer.estimator.model.load_state_dict(work.model().state_dict())
    return fitted(work.trainer, work)


FRAMEWORKS = [lightning, ignite, accelerate, skorch]  # Each is named after its package.
ABSENT = [each.__name__ for each in FRAMEWORKS if find_spec(each.__name__) is None]
PEERS = [plain_loop, *(each for each in FRAMEWORKS if each.__name__ not in ABSENT)]
