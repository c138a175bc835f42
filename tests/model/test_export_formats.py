import copy
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

from trainlib import Estimator, Supervised, Trainer, TrainlibError

from kit.devices import current_device

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings(
        "ignore:.*torch.jit.* is deprecated", "ignore:The given buffer is not writable"
    ),
]
PROGRAMS = [".pt2", ".onnx", ".pt"]


class Base(Estimator):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, inputs):
        return self(inputs).sum()


def export(estimator, path, batch):
    Trainer(estimator, current_device(), None, None).export(path, batch)


def run(path, **inputs):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        found = {
            o.name: torch.tensor(x) for o, x in zip(session.get_outputs(), outputs, strict=True)
        }
        return found.get("output", found)
    if path.endswith(".pt"):
        return torch.jit.load(path)(**inputs)
    return torch.export.load(path).module()(*inputs.values())


CONSUMER = """
import sys
sys.modules["trainlib"] = None
import onnxruntime, safetensors.torch, torch
from torch import nn
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).eval()
nn.ModuleDict({"net": net}).load_state_dict(safetensors.torch.load_file("out/m.safetensors"))
session = onnxruntime.InferenceSession("out/m.onnx")
assert session.get_inputs()[0].shape == ["batch", 4]
assert torch.export.load("out/m.pt2").graph_signature.user_inputs == ("inputs",)
runs = [
    net,
    torch.export.load("out/m.pt2").module(),
    lambda x: torch.jit.load("out/m.pt")(inputs=x),
    lambda x: torch.tensor(session.run(["output"], {"inputs": x.numpy()})[0]),
]
x, expected = torch.load("cases.pt")
for run in runs:
    for size in (1, 7, 300):
        torch.testing.assert_close(run(x[:size]), expected[:size], atol=1e-5, rtol=1e-4)
print(len(runs), "agree")
"""


def test_files_from_one_item_run_at_any_size_without_trainlib_and_change_nothing():
    estimator, x = Base(), torch.randn(300, 4)
    estimator(x)
    estimator.net[0].requires_grad_(False).eval()
    before, trainer = copy.deepcopy(estimator), Trainer(estimator, current_device(), None, None)
    random = torch.get_rng_state()
    for suffix in [*PROGRAMS, ".safetensors"]:
        trainer.export(f"out/m{suffix}", {"inputs": x[:1], "labels": torch.zeros(1)})
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(
        estimator.state_dict(), before.state_dict(), rtol=0, atol=0, check_device=False
    )
    assert [m.training for m in estimator.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in estimator.parameters()] == [False] * 2 + [True] * 4
    assert len(list(Path("out").iterdir())) == 4

    torch.save((x, before.eval()(x).detach()), "cases.pt")
    done = subprocess.run([sys.executable, "-c", CONSUMER], capture_output=True, text=True)
    assert done.stdout == "4 agree\n", done.stderr


@dataclass
class Scores:
    near: torch.Tensor
    far: torch.Tensor
    note: None = None


class Pair(Base):
    def forward(self, left, *, right, scale, shift):
        return Scores(self.net(left) * scale + shift, self.net(right) - self.net(left))


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_one_tensor_given_twice_stays_two_inputs(suffix):
    estimator, x, shift = Pair().eval(), torch.randn(6, 4), torch.randn(3)
    export(estimator, f"m{suffix}", {"right": x, "left": x, "scale": 2, "shift": shift})
    inputs = {"left": torch.randn(9, 4), "right": torch.randn(9, 4), "shift": torch.randn(3)}
    expected = estimator.cpu()(**inputs, scale=2)
    torch.testing.assert_close(
        run(f"m{suffix}", **inputs), {"near": expected.near, "far": expected.far}
    )


class Nested(Base):
    def forward(self, **batch):
        output = self.net(batch["inputs"]["a"] - batch["inputs"]["b"])
        return output * batch["mask"] if "mask" in batch else output


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_a_forward_that_takes_every_key_is_exported_with_those_it_uses(suffix):
    estimator, a, b, mask = Nested().eval(), torch.randn(6, 4), torch.randn(6, 4), torch.rand(6, 1)
    example = {"inputs": {"a": a, "b": b}, "labels": torch.zeros(6), "mask": torch.ones(6, 1)}
    export(estimator, f"m{suffix}", example)
    inputs = {"inputs_a": b, "inputs_b": a} if suffix == ".onnx" else {"inputs": {"a": b, "b": a}}
    torch.testing.assert_close(
        run(f"m{suffix}", **inputs, mask=mask), estimator.net.cpu()(b - a) * mask
    )


class Sampler(Base):
    def forward(self, inputs):
        self.kept = self.net(inputs)
        return (self.kept + torch.randn_like(self.kept)).sum(1, keepdim=True).squeeze()


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_random_draws_kept_tensors_and_squeeze_do_not_stop_an_export(suffix):
    estimator = Sampler()
    estimator(torch.randn(4, 4))
    export(estimator, f"m{suffix}", {"inputs": torch.randn(4, 4)})
    assert run(f"m{suffix}", inputs=torch.zeros(500, 4)).var() == pytest.approx(3, rel=0.3)


class Baked(Base):
    def forward(self, inputs):
        return self.net(inputs) / len(inputs)


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_a_file_that_would_be_wrong_is_not_put_in_place(suffix):
    Path(f"m{suffix}").write_text("the last good one")
    with pytest.raises(TrainlibError, match=r"any batch size|does not match"):
        export(Baked(), f"m{suffix}", {"inputs": torch.randn(3, 4)})
    assert [path.read_text() for path in Path().iterdir()] == ["the last good one"]


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_a_branch_on_values_is_refused(suffix):
    class Branching(Base):
        def forward(self, inputs):
            return self.net(inputs / 255 if inputs.max() > 1 else inputs)

    with pytest.raises(TrainlibError, match="branch"):
        export(Branching(), f"m{suffix}", {"inputs": torch.rand(3, 4)})


def test_the_example_is_not_shipped():
    export(Base(), "m.pt2", {"inputs": torch.full((3, 4), 1234.5)})
    with zipfile.ZipFile("m.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert torch.full((4,), 1234.5).numpy().tobytes() not in contents


def test_compiled_parts_and_tied_weights():
    estimator = Supervised(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.MSELoss())
    estimator.model[1].weight = estimator.model[0].weight
    plain, x = copy.deepcopy(estimator), torch.randn(5, 4)
    estimator.model = torch.compile(estimator.model, backend="eager")
    for suffix in (".pt2", ".pt"):
        export(estimator, f"m{suffix}", (x, x))
        torch.testing.assert_close(run(f"m{suffix}", inputs=x), plain(x))
    export(estimator, "m.safetensors", (x, x))
    torch.testing.assert_close(safetensors.torch.load_file("m.safetensors"), plain.state_dict())


@pytest.mark.parametrize(
    ("path", "batch", "error", "message"),
    [
        ("m.h5", {"inputs": torch.ones(2, 4)}, ValueError, r"\.onnx.*not '\.h5'"),
        ("m.pt2", {"input": torch.ones(2, 4)}, TypeError, "requires 'inputs'"),
        ("m.pt2", {"inputs": torch.ones(0, 4)}, ValueError, "empty"),
        ("m.pt2", {"inputs": "text"}, ValueError, "no tensor"),
    ],
)
def test_bad_requests_leave_nothing(path, batch, error, message):
    with pytest.raises(error, match=message):
        export(Base(), path, batch)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("suffix", "package"),
    [(".onnx", "onnxscript"), (".onnx", "onnxruntime"), (".safetensors", "safetensors")],
)
def test_a_missing_extra_is_named(suffix, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        export(Base(), f"m{suffix}", {"inputs": torch.ones(2, 4)})


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_a_model_stays_on_its_device_and_its_file_runs_on_the_cpu(suffix, device):
    estimator, x = Base().eval(), torch.randn(5, 4)
    expected = estimator(x)
    Trainer(estimator, device, None, None).export(f"m{suffix}", {"inputs": x})
    assert next(estimator.parameters()).device.type == device
    torch.testing.assert_close(run(f"m{suffix}", inputs=x), expected, atol=1e-5, rtol=1e-4)
