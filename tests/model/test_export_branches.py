"""A file that is right only for some batch sizes or values is not written. Others are."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from trainlib import TrainlibError

from kit.models import One
from kit.trainers import quiet

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


class Model(One):
    def __init__(self, function):
        super().__init__()
        self.function, self.rnn = function, nn.GRU(1, 2, batch_first=True)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.function(self, x)


def export(function, suffix):
    quiet(Model(function)).export(f"m{suffix}", {"x": torch.rand(3, 4)})


def in_pieces(self, x):
    return torch.cat([piece.sum(1) for piece in x.split(16)])


@pytest.mark.parametrize(
    ("suffix", "function"),
    [
        *((suffix, in_pieces) for suffix in (".onnx", ".pt2", ".pt")),
        (".onnx", lambda self, x: x * 2 if x.shape[0] % 8 == 0 else x + 1),
        (".pt2", lambda self, x: x * 2 if x.shape[0] > 10**8 else x + 1),
        (".pt", lambda self, x: x * 2 if x.shape[0] == 777 else x + 1),
        (".pt", lambda self, x: x * 2 if len(x) > 1000 else x + 1),
        (".pt", lambda self, x: x / max(x.abs().max().item(), 1)),
        (".pt", lambda self, x: x * 2 if x[x > 1].numel() else x + 1),
        (".pt", lambda self, x: x * 2 if x[x > 1].shape[0] > 0 else x + 1),
    ],
)
def test_a_file_that_lacks_a_branch_is_refused(suffix, function):
    with pytest.raises(TrainlibError, match="branch"):
        export(function, suffix)
    assert not list(Path().iterdir())


def checks_its_width(self, x):
    if x.shape[-1] != 4 or x.size(1) < 2 or not self.scale > 0:
        raise ValueError("a wrong width")
    return x * self.scale.item()


def packs(self, x):
    lengths = (x > -9).sum(1)
    return self.rnn(pack_padded_sequence(x[..., None], lengths, True, False))[1][0]


@pytest.mark.parametrize("function", [checks_its_width, packs, lambda self, x: x[:64] * 2])
def test_python_values_that_change_nothing_are_no_fault(function, caplog, capsys):
    estimator, x = Model(function), torch.randn(200, 4)
    quiet(estimator).export("m.pt", {"x": x[:3]})
    torch.testing.assert_close(torch.jit.load("m.pt")(x), estimator(x))
    assert not any(caplog.messages) and not capsys.readouterr().err
