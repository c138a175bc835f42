"""Make steps be captured in runs that are far too short for that to pay, and count the replays."""

import math

from trainlib.step import captured


def capture_at_once(monkeypatch):
    """Gives the list of the steps that have been replayed, each as the number of those before."""
    monkeypatch.setattr(captured, "FEWEST_STEPS", 0)
    monkeypatch.setattr(captured, "LONGEST_STEP_SECONDS", math.inf)
    monkeypatch.setattr(captured, "MOST_RELATIVE_TIME", math.inf)
    steps, replay = [], captured.CapturedStep._replay

    def counted(self, *arguments):
        steps.append(self._link.step)
        return replay(self, *arguments)

    monkeypatch.setattr(captured.CapturedStep, "_replay", counted)
    return steps
