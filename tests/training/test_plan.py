"""What a call of `train` starts from, and how many steps a `Step` may take at once."""

import pytest

from trainlib import Trainer
from trainlib.step.eager import EagerStep
from trainlib.training.resume.plan import Continue, Fresh, Replay, decide

from kit.callbacks import hooks
from kit.resumable_runs import Plain, train


def call(epochs, reason="finished"):
    return {"arguments": {"max_epochs": epochs}, "end": reason and {"reason": reason}}


FIRST, SECOND = call(2), call(4, None)


@pytest.mark.parametrize(
    ("saved", "made", "epochs", "wanted"),
    [
        (None, None, 2, Fresh()),
        (None, [FIRST], 4, Continue([FIRST])),
        ([FIRST], None, 2, Continue([FIRST], is_repeated=True)),
        ([FIRST], None, 3, Continue(())),
        ([FIRST, SECOND], None, 2, Replay([FIRST])),
        ([FIRST, SECOND], [FIRST], 4, Continue([FIRST, SECOND], is_repeated=True)),
        ([FIRST, SECOND], [FIRST], 2, Continue([FIRST])),
    ],
)
def test_a_call_is_replayed_only_if_a_later_one_followed_it(saved, made, epochs, wanted):
    assert decide(saved, made, {"max_epochs": epochs}) == wanted


def test_a_call_that_was_stopped_has_not_ended():
    assert Continue([call(2, "stopped")], is_repeated=True).earlier_end is None
    assert Continue([FIRST], is_repeated=True).earlier_end == FIRST["end"]


@pytest.mark.parametrize("has_step_hook", [False, True])
def test_no_run_of_steps_passes_a_hook_a_log_point_a_save_or_a_limit(monkeypatch, has_step_hook):
    ends, run = [], EagerStep.run
    callback = hooks(**{"on_step_end" if has_step_hook else "on_step_log": lambda *_: None})
    trainer = Trainer(
        Plain(), "cpu", tblog_dir=None, callbacks=[callback], verbose=False, compile=False
    )

    def noted(self, read, max_steps):
        ends.append(trainer.step + max_steps)
        return run(self, read, max_steps)

    monkeypatch.setattr(EagerStep, "run", noted)
    options = {"batch_size": 1, "accumulate": 1, "log_every_steps": 4, "chkpt_every_steps": 6}
    train(trainer, max_steps=13, **options)
    assert ends == (list(range(1, 14)) if has_step_hook else [4, 6, 8, 12, 13])
