"""What a session's writer keeps, and what it takes for its own."""

import shutil

import pytest

from trainlib import Session, SessionError
from trainlib.checkpoint.policy import SavePoint
from trainlib.checkpoint.writer import SessionWriter

from kit.callbacks import AtStep
from kit.files import labels
from kit.resumable_runs import Plain, make, train


def test_a_save_that_was_cut_off_does_not_make_another_trainers_checkpoints_its_own():
    train(make(model=Plain), session_name="run", max_epochs=1)
    writer = SessionWriter(Session.open("chkpt/run"), may_exist=True)
    writer.open()
    writer.next_name(SavePoint("epoch", 2, 8, {}, ()))
    shutil.copytree("chkpt/run/000001-epoch-1", "chkpt/run/000003-epoch-3")
    writer.close()
    with pytest.raises(SessionError, match="another trainer has saved 000003-epoch-3"):
        writer.open()


def test_save_model_spares_the_weights_that_a_stopped_call_ended_with():
    trainer = train(make(AtStep(2), model=Plain), session_name="run")
    for _ in range(2):
        trainer.save_model()
    assert "step-2" in labels()
