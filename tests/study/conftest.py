import joblib
import pytest
import torch

from kit.processes import child_environment


@pytest.fixture(autouse=True)
def importable_by_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        yield
    torch.set_num_threads(threads)
