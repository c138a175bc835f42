import copy
import json
import logging
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from trainlib import ArrayDataset, LayerNorms, Profiler, Supervised

from kit.callbacks import AtStep, Crash, crash
from kit.reported_runs import classifier, data, make, train

pytestmark = pytest.mark.usefixtures("device")


def test_the_table_agrees_with_the_trace(caplog):
    caplog.set_level(logging.INFO, "trainlib")
    profiler = Profiler(steps=2, skip=1)
    trainer = train(make(profiler))
    assert Path(profiler.trace_path).parent == Path(trainer.session.tblog_dir)
    events = json.loads(Path(profiler.trace_path).read_text())["traceEvents"]
    assert Counter(event.get("name") for event in events)["trainlib.backward"] == 2
    for part in ("data", "forward", "backward", "update"):
        total = sum(event["dur"] for event in events if event.get("name") == f"trainlib.{part}")
        assert 0 < profiler.seconds[part] == pytest.approx(total / 2e6, rel=0.01)
        assert part in profiler.table
    assert profiler.table in caplog.text


def test_a_run_that_ends_early_leaves_no_profiler_on(caplog):
    caplog.set_level(logging.INFO, "trainlib")
    profiler = Profiler(steps=100, skip=1, directory="traces")
    with pytest.raises(Crash):
        train(make(profiler, AtStep(3, crash)))
    assert not torch.autograd._profiler_enabled()
    assert list(Path("traces").iterdir()) == [Path(profiler.trace_path)]
    train(make(Profiler(skip=50)))
    assert "the run took 12 steps, and skip is 50" in caplog.text


def test_watching_changes_nothing_that_is_learnt():
    watched = train(make(Profiler(2, 1), LayerNorms(1), estimator=classifier(nn.Dropout())))
    plain = train(make(estimator=classifier(nn.Dropout())))
    torch.testing.assert_close(
        watched.estimator.state_dict(), plain.estimator.state_dict(), rtol=0, atol=0
    )


def norm(tensors):
    return torch.cat([tensor.detach().to_dense().flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize(("every", "sampled"), [(1, [0, 1, 2]), (2, [0, 2])])
@pytest.mark.devices("cpu", "cuda")  # It has sparse gradients.
def test_norms_match_a_plain_loop(every, sampled):
    net = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2))
    twin, x, y = copy.deepcopy(net), torch.tensor([0, 1, 1, 4]), torch.tensor([0, 1, 1, 0])
    trainer = make(
        LayerNorms(every), estimator=Supervised(net, nn.CrossEntropyLoss(), optimizer="SGD")
    )
    trainer.train(iter([(x, y)] * 3), val_data=ArrayDataset(x, y), lr=0.5, max_epochs=1)

    optimizer, gradients = torch.optim.SGD(twin.parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        gradients.append([norm(p.grad for p in layer.parameters()) for layer in twin])
        optimizer.step()
    row, expected = trainer.history[1], torch.tensor(gradients)[sampled].square().mean(0).sqrt()
    for index, layer in enumerate(twin):
        assert row[f"weight_norm/model.{index}"] == pytest.approx(norm(layer.parameters()))
        assert row[f"grad_norm/model.{index}"] == pytest.approx(expected[index].item(), rel=1e-5)


def test_depth_joins_layers_and_gradients_are_taken_before_clipping():
    estimator = classifier()
    twin, (x, y) = copy.deepcopy(estimator), data().batch(range(80))
    twin.loss(x, y).backward()
    trainer = make(LayerNorms(depth=1), estimator=estimator)
    train(trainer, val_frac=0, batch_size=80, max_epochs=1, max_grad_norm=1e-3)
    row = trainer.history[1]
    assert {name for name in row if "norm/" in name} == {"weight_norm/model", "grad_norm/model"}
    assert row["grad_norm/model"] == pytest.approx(norm(p.grad for p in twin.parameters()), 1e-5)


def test_norms_survive_a_resume_in_the_middle_of_an_epoch():
    options = {"session_name": "s", "resume_latest": True, "chkpt_every_steps": 1}
    with pytest.raises(Crash):
        train(make(LayerNorms(3), AtStep(7, crash)), **options)
    resumed, whole = train(make(LayerNorms(3)), **options), train(make(LayerNorms(3)))
    assert resumed.history["grad_norm/model.0"][1:] == whole.history["grad_norm/model.0"][1:]
