"""A checkpoint holds a position and a seed, so what follows from those is part of format 1."""

import pytest
from release_golden import FILE, GOLDEN
from release_kit import recorded

RECORDED = recorded(FILE)
NAMES = [
    pytest.param(name, marks=pytest.mark.slow) if name.startswith("ranks/") else name
    for name in RECORDED | GOLDEN
]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_as_released(name):
    assert GOLDEN[name]() == RECORDED[name]
