"""The release knew objects by their type alone. Its sessions must still match their own data."""

import shutil

import pytest
from release_kit import assert_close, outcome, recorded
from release_objects import END, FIXTURE, train


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(FIXTURE, "chkpt/old", ignore=shutil.ignore_patterns(END.name))


@pytest.mark.parametrize("name", ["old", None])
def test_it_resumes_to_the_end_of_an_unbroken_run(name, caplog):
    trainer = train(0, "chkpt", start=99, resume_latest=True, session_name=name)
    assert trainer.session.name == "old"
    assert_close(outcome(trainer), recorded(END))
    assert caplog.messages == []


@pytest.mark.parametrize("epochs", [1, 3], ids=["nothing left to do", "trains on"])
def test_once_resumed_it_belongs_to_that_data(epochs, caplog):
    assert train(0, "chkpt", resume_latest=True, max_epochs=epochs).session.name == "old"
    caplog.clear()
    other = train(1, "chkpt", resume_latest=True)
    assert other.session.name != "old"
    assert outcome(other) == outcome(train(1, None))
    assert train(0, "chkpt", resume_latest=True, max_epochs=4).session.name == "old"
    assert caplog.messages == []
