"""An estimator that the release pickled must open, and work as it did there."""

import pickle

import pytest
from release_kit import assert_close, recorded
from release_pickles import DIRECTORY, PICKLES, load, used

RECORDED = recorded(DIRECTORY / "uses.json")


@pytest.mark.parametrize("name", list(PICKLES))
def test_it_opens_and_works(name, caplog):
    assert_close(used(name, load(name)), RECORDED[name])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", list(PICKLES))
def test_it_can_be_pickled_again(name):
    assert_close(used(name, pickle.loads(pickle.dumps(load(name)))), RECORDED[name])
