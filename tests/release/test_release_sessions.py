"""A session that the release wrote must resume to where the release would have taken it."""

import numpy as np
import pytest
from release_kit import FIXTURES, assert_close, leaves, recorded
from release_sessions import CASES, fixture_of, resumed

RESUMES = [(name, how) for name, case in CASES.items() for how in case.resumes]


def end_of(name, how):
    return recorded(fixture_of(name) / "ends.json")[how]


def comparable(end):
    """Without what follows from averaged statistics, since the release copied those to its EMA."""
    flat = leaves(end)
    if not any(path.startswith(".ema.norm.running_") for path in flat):
        return flat
    return {k: v for k, v in flat.items() if ".ema.norm.running_" not in k and "val_ema/" not in k}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "how"), RESUMES)
def test_it_resumes_to_the_recorded_end(name, how):
    end = resumed(name, how)
    assert end["warnings"] == []
    recorded = {**end_of(name, how), "warnings": []}
    assert_close(*map(comparable, (end, recorded)), CASES[name].tolerance)


def test_every_recorded_end_is_tested():
    files = FIXTURES.glob("format-1-*/ends.json")
    found = {(file.parent, how) for file in files for how in recorded(file)}
    assert found == {(fixture_of(name), how) for name, how in RESUMES}


class OtherOrder(np.random.Generator):
    """Reverses the order of the 24 training items. The split, which is of 30, stays as it was."""

    def permutation(self, items):
        order = super().permutation(items)
        return order[::-1].copy() if len(order) == 24 else order


@pytest.mark.parametrize(("name", "how"), [("shuffled", "unnamed"), ("fp16", "same")])
def test_another_order_would_be_noticed(name, how, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed: OtherOrder(np.random.PCG64(seed)))
    end, expected = resumed(name, how), end_of(name, how)
    for unchanged in ("session", "steps_taken", "warnings"):
        assert end[unchanged] == expected[unchanged]
    with pytest.raises(AssertionError):
        assert_close(end["weights"], expected["weights"], 2 * CASES[name].tolerance)
