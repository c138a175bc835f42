import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from trainlib import Callback

from kit.reported_runs import classifier, make, train


class WhileTraced(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        if torch.jit.is_tracing():
            self.action()
        return x


def test_two_trainers_leave_the_process_as_it_was(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    train(max_epochs=1)  # Modules that are imported on first use add warning filters.
    logger = logging.getLogger("trainlib")
    before = sys.stdout, list(warnings.filters), list(logger.handlers), logger.level
    first_traces, second_traces, first_ended = (threading.Event() for _ in range(3))

    class Outlasts(Callback):
        def on_train_end(self, trainer, error):
            first_ended.wait(60)
            logger.info("still here")

    # Unless traces take turns, the first to begin is also the first to end.
    first = classifier(WhileTraced(lambda: (first_traces.set(), second_traces.wait(0.5))))
    second = classifier(WhileTraced(lambda: (second_traces.set(), first_ended.wait(60))))
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(train, make(estimator=first, verbose=True), max_epochs=1)
        one.add_done_callback(lambda _: first_ended.set())
        assert first_traces.wait(60)
        two = pool.submit(train, make(Outlasts(), estimator=second, verbose=True), max_epochs=1)
        assert one.result().epoch == two.result().epoch == 1
    assert (sys.stdout, warnings.filters, logger.handlers, logger.level) == before
    assert "trainlib: still here" in capsys.readouterr().out
