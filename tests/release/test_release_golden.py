"""A checkpoint holds a position and a seed, so what follows from those is part of format 1."""

import pytest
from release_golden import FILE, GOLDEN
from release_kit import recorded

RECORDED = recorded(FILE)


@pytest.mark.parametrize("name", list(RECORDED | GOLDEN))
def test_it_is_as_released(name):
    assert GOLDEN[name]() == RECORDED[name]
