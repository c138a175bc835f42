"""`load_model` on files that other programs wrote."""

import argparse
import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.utils import parametrizations

from trainlib import CheckpointError, Supervised, Trainer


def net():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model(torch.randn(5, 3))
    return model


def load(model, contents=None, path="w.pt", loss_fn=None, **options):
    if contents is not None:
        (torch.save if path.endswith(".pt") else save_file)(contents, path)
    estimator = Supervised(model, loss_fn or nn.CrossEntropyLoss())
    Trainer(estimator, "cpu").load_model(path, **options)
    return model


def assert_same(first, second):
    torch.testing.assert_close(
        list(first.state_dict().values()), list(second.state_dict().values()), rtol=0, atol=0
    )


@pytest.mark.parametrize("path", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize(
    "prefix",
    ["", "module.", "_orig_mod.", "model.", "module._orig_mod.", "net.module.", "model.model."],
)
def test_prefixes(prefix, path, caplog):
    source = net()
    assert_same(load(net(), source.state_dict(prefix=prefix), path), source)
    assert not caplog.messages


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda m: nn.ModuleDict({"a": m})]
)
def test_the_estimators_own_model_may_be_wrapped(wrap):
    source = net()
    assert_same(load(wrap(net()), source.state_dict()), source)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model", "generator"])
def test_wrappers(key):
    source, average = net(), net()
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    contents = {"epoch": 3, "loss": torch.ones(()), "optimizer": optimizer.state_dict()}
    contents[key] = nn.DataParallel(source).state_dict()
    assert_same(load(net(), contents), source)
    with pytest.raises(CheckpointError, match="none is clearly the EMA"):
        load(net(), ema=True)
    assert_same(load(net(), {"model_ema": average.state_dict(), **contents}), source)
    assert_same(load(net(), ema=True), average)


def test_buffers_outside_the_model_stay_and_are_named(caplog):
    caplog.set_level("INFO", "trainlib")
    source, loss_fn = net(), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
    assert_same(load(net(), source.state_dict(), loss_fn=loss_fn), source)
    assert loss_fn.weight.tolist() == [1, 3] and "'loss_fn.weight'" in caplog.text
    with pytest.raises(CheckpointError, match=r"it lacks 'loss_fn.weight'"):
        load(net(), loss_fn=nn.PReLU())  # A parameter is never left out.


def test_tied_weights_that_were_written_once():
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    save_model(source := tied(), "w.safetensors")
    assert_same(load(tied(), path="w.safetensors"), source)


def test_torchs_own_hooks_read_older_files():
    source = net()
    state = {key: value for key, value in source.state_dict().items() if "tracked" not in key}
    assert_same(load(net(), state), source)
    old = {"weight_g": torch.full((1, 1), 10.0), "weight_v": torch.tensor([[3.0, 4.0]])}
    layer = load(parametrizations.weight_norm(nn.Linear(2, 1, bias=False)), old)
    assert layer.weight.tolist() == [[6, 8]]


def test_a_hook_may_rename_and_reshape_every_key():
    def convert(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T

    layer, kernel = nn.Linear(3, 2, bias=False), torch.randn(3, 2)
    layer.register_load_state_dict_pre_hook(convert)
    assert torch.equal(load(layer, {"module.kernel": kernel}).weight, kernel.T)
    with pytest.raises(CheckpointError, match="it also has 'other'"):
        load(layer, {"other": kernel})


class Stateful(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.randn(size))
        self.notes = {"size": torch.tensor(size)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_refusal_leaves_no_mark():
    source = nn.Sequential(net(), Stateful(2), nn.Linear(3, 3))
    model = nn.Sequential(net(), Stateful(5), nn.LazyLinear(3))
    before = copy.deepcopy(model[:2])
    with pytest.raises(CheckpointError, match=r"it also has 'model.head'"):
        load(model, {**source.state_dict(), "head": torch.ones(1)})
    assert_same(model[:2], before)
    assert model[2].has_uninitialized_params()
    assert_same(load(model, source.state_dict()), source)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda w: {"student": w, "teacher": w}, "holds 'student', 'teacher'"),
        (lambda w: {f"encoder.{key}": w[key] for key in w}, "it also has 'encoder.0.bias'"),
        (lambda w: {**w, "2.bias": torch.ones(7)}, r"model.2.bias is \(7,\) there and \(2,\) here"),
        (lambda w: {key: w[key] for key in w if key != "2.bias"}, "it lacks 'model.2.bias'"),
        (lambda w: {**w, "module.2.bias": torch.ones(2)}, "it also has"),
        (lambda w: {"model": w, "args": argparse.Namespace()}, "argparse.Namespace.*safe_globals"),
        (lambda w: net(), "Sequential.*save a state dict"),
        (lambda w: [w], "found a list"),
        (lambda w: {}, "it lacks"),
    ],
)
def test_refusals(contents, message):
    before = copy.deepcopy(model := net())
    with pytest.raises(CheckpointError, match=message):
        load(model, contents(net().state_dict()))
    assert_same(model, before)


def test_a_broken_file_and_another_programs_directory():
    Path("hub").mkdir()
    Path("hub/model.safetensors").write_bytes(b"half")
    with pytest.raises(CheckpointError, match=r"cannot load hub/model.safetensors"):
        load(net(), path="hub/model.safetensors")
    with pytest.raises(CheckpointError, match="name the file of weights"):
        load(net(), path="hub")
