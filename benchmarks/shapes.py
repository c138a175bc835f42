"""Other shapes of work. Each gives a tuned loop and trainlib, and a check that both did the job."""

import torch
import torch.nn.functional as F
from contenders import accuracy, descend, gathered, new_trainer
from torch.utils.data import DataLoader, Dataset
from workloads import dense

from trainlib import ArrayDataset, Estimator, Trainer


def learnt(work):
    def check(model):
        with torch.no_grad():
            output = model.to(work.device).eval()(work.x[:2000].to(work.device))
        return accuracy(output.cpu(), work.y[:2000]) > 0.7

    return check


class Gan(Estimator):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.maker, self.critic = dense(16, 64, 32), dense(32, 64, 1)

    def forward(self, x):
        return self.maker(torch.randn(len(x), 16, device=x.device))

    def loss(self, x):
        fake = self(x)
        yield (F.softplus(-self.critic(x)) + F.softplus(self.critic(fake.detach()))).mean()
        yield F.softplus(-self.critic(fake)).mean()

    def optimizers(self):
        return [torch.optim.Adam(net.parameters(), fused=True) for net in (self.critic, self.maker)]


def gan(work):
    def tuned_loop():
        model = Gan().to(work.device)
        optimizers = model.optimizers()
        for x, _ in gathered(work):
            for optimizer, loss in zip(optimizers, model.loss(x), strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model

    def trainlib():
        data = ArrayDataset({"x": work.x}).to(work.device)
        return Trainer(Gan(), work.device).train(data, max_epochs=work.epochs, val_frac=0)

    # The real spread is 1, and an untrained generator's about 0.25.
    return tuned_loop, trainlib, lambda model: model(work.x[:2000].to(work.device)).std() > 0.5


def predict(work):
    trainer, x = new_trainer(work), work.x.repeat(5, 1)

    @torch.no_grad()
    def tuned_loop():
        return torch.cat(
            [trainer.estimator.model(rows.to(work.device)).cpu() for rows in x.split(256)]
        )

    expected = tuned_loop()
    return tuned_loop, lambda: trainer.predict(ArrayDataset(x)), expected.allclose


class Items(Dataset):
    def __init__(self, work):
        self.x, self.y = work.x[:25_600], work.y[:25_600]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * torch.randn(32), self.y[index]


def item_workers(work):
    """Items that are read and augmented one at a time, by two workers."""

    def tuned_loop():
        model = work.model()
        loader = DataLoader(Items(work), 256, shuffle=True, num_workers=2, persistent_workers=True)
        batches = (batch for _ in range(2) for batch in loader)
        return descend(
            model, torch.optim.Adam(model.parameters(), fused=True), batches, work.device
        )

    def trainlib():
        workers = {"num_workers": 2}
        return new_trainer(work).train(
            Items(work), max_epochs=2, val_frac=0, dataloader_kwargs=workers
        )

    return tuned_loop, trainlib, learnt(work)


SHAPES = {each.__name__: each for each in (gan, predict, item_workers)}
