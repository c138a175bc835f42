"""Names for the parts of a step, seen by `torch.profiler` and free when it is off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler

_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager[Any]:
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NOTHING
