import os
import signal

import pytest
import torch

# Inherited by child processes: two workers share two cores, and nothing leaves the machine.
os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname()[0] == "Darwin" else "lo"
)
torch.set_num_threads(1)
# A job started in the background inherits an ignored SIGINT, which the trainer would respect.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own directory, from the same seed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
