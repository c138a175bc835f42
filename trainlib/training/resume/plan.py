"""Decide what a call of `train` starts from. It needs no disk and no tensor.

A script that is run again after a kill makes its calls again. A call that had ended is replayed if
a later one followed it: it trains nothing, and leaves the trainer as it left it the first time. The
last call is continued, and may have nothing left to do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainlib.checkpoint.schema import CallEnd, CallState
from trainlib.options import Options
from trainlib.training.splits import DataSplits


def identifying_arguments(data: DataSplits, options: Options) -> dict[str, Any]:
    """What makes two calls the same call: their data, their rate and what decides their end.

    Options such as `batch_size` are left out, because people change them to get a job going again.
    """
    return {
        "train_fingerprint": data.requested.train_fingerprint,
        "val_fingerprint": data.requested.val_fingerprint,
        "lr": options.lr if "lr" in options.given else None,
        "max_epochs": options.max_epochs,
        "max_steps": options.max_steps,
        "stop_after_epochs": options.stop_after_epochs,
        "restore_best": options.restore_best,
        "monitors": [[m.name, m._assumed_mode(), float(m.min_delta)] for m in data.monitors],
        **({"restart_schedule": True} if options.restart_schedule else {}),
    }


@dataclass(frozen=True)
class Fresh:
    """The session has nothing to go on from."""


@dataclass(frozen=True)
class Replay:
    """The call had ended in an earlier run of the script, and a later call went on. It is replayed.

    Attributes:
        calls: The saved calls, up to and with this one.
    """

    calls: Sequence[CallState]


@dataclass(frozen=True)
class Continue:
    """The call goes on from where the session stands, which may already be at its limits.

    Attributes:
        calls: Those that the session has seen so far.
        is_repeated: The last of them is this very call, in an earlier run of the script.
    """

    calls: Sequence[CallState]
    is_repeated: bool = False

    @property
    def earlier_end(self) -> CallEnd | None:
        """How this very call has ended before, unless it was only stopped."""
        end = self.calls[-1]["end"] if self.is_repeated else None
        return end if end is not None and end["reason"] != "stopped" else None


def decide(
    saved: Sequence[CallState] | None, made: Sequence[CallState] | None, arguments: dict[str, Any]
) -> Fresh | Replay | Continue:
    """Decide what a call starts from.

    Args:
        saved: The calls in the checkpoint that a resume has read, if it has read one.
        made: The calls that this run of the script has made, if the session has a state.
        arguments: Those that identify the call.
    """
    if saved is None:
        return Fresh() if made is None else Continue(made)
    for index in range(len(made or ()), len(saved)):
        if saved[index]["arguments"] == arguments:
            is_last = index == len(saved) - 1
            return Continue(saved, is_repeated=True) if is_last else Replay(saved[: index + 1])
    return Continue(made or ())


def starts_over(made: Sequence[CallState], arguments: dict[str, Any]) -> bool:
    """Whether a call repeats one from before the unfinished last, as when a cell is run again."""
    if not made or made[-1]["end"] is not None or made[-1]["arguments"] == arguments:
        return False
    return any(call["arguments"] == arguments for call in made)
