import gc
import logging
import multiprocessing
import os
import signal
from collections import Counter

import pytest
import torch

from kit import devices, pretend_device

# Inherited by child processes: two workers share two cores, and nothing leaves the machine.
os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname()[0] == "Darwin" else "lo"
)
torch.set_num_threads(1)
# A job started in the background inherits an ignored SIGINT, which the trainer would respect.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The same under nohup.


# All tests whose paths start with one of these are marked slow.
SLOW = (
    "diagnostics/test_benchmark.py",
    "differential/",
    "distributed/",
    "storage/",
    "step/test_compile.py",
    "callbacks/test_experiment_trackers.py",
    "model/test_export_",
    "training/test_requeued_scripts.py",
    "test_docs.py",
    "test_examples.py",
    "test_install.py",
    "test_recipes.py",
    "test_typing.py",
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own directory, from the same seed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def no_idle_jobs():
    """joblib keeps its workers for later, and other tests assert that no child process is left."""
    yield
    if any(type(each).__name__ == "LokyProcess" for each in multiprocessing.active_children()):
        from joblib.externals.loky import get_reusable_executor

        get_reusable_executor(reuse=True).shutdown(wait=True)


@pytest.fixture
def no_warning(caplog):
    """Fails a test that logs a warning."""
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]


@pytest.fixture
def device(request, monkeypatch):
    """Runs a test once for each device of this process. The kit's trainers train on it."""
    monkeypatch.setattr(devices, "DEVICE", request.param)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-device",
        action="store_true",
        help="run only the tests that take a device, on the one in tests/kit/pretend_device.py",
    )


def pytest_configure(config):
    if config.getoption("pretend_device"):
        pretend_device.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off what is imported, since one pass over it takes a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    """A test's mark `devices` lists those that it suits; by default it suits all."""
    if "device" not in metafunc.fixturenames:
        return
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if metafunc.config.getoption("pretend_device"):
        present = [pretend_device.NAME]
    suited = metafunc.definition.get_closest_marker("devices")
    params = [
        pytest.param(name, marks=[pytest.mark.gpu] if name == "cuda" else [])
        for name in present
        if suited is None or name in suited.args
    ]
    metafunc.parametrize("device", params, indirect=True)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    if config.getoption("pretend_device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")
    # Slow and long files go first, so that no worker is left alone with one at the end.
    size = Counter(item.path for item in items)
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[item.path] / size[item.path], -size[item.path], item.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
