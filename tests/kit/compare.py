"""Ways to say that two runs came out the same."""

import pytest
import torch


def assert_same_weights(one, other, tolerance=1e-6):
    states = one.state_dict(), other.state_dict()
    torch.testing.assert_close(*states, atol=tolerance, rtol=0, check_device=False)


def assert_same(got, wanted, tolerance=1e-6):
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def assert_same_history(found, expected, tolerance):
    for name in expected.names:
        if not name.startswith("time/"):
            assert found[name] == pytest.approx(expected[name], abs=tolerance, nan_ok=True), name


def untimed(history):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in history]
