"""What commit 6e01789 stored must go on to where that commit would have taken it."""

import pytest
from release_kit import assert_close, recorded
from release_studies import CASES, DIRECTORY, used


@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_the_release_gave(name):
    assert_close(used(name), recorded(DIRECTORY / "uses.json")[name], 1e-5)
