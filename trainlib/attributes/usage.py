"""What a class's code does with an attribute, which tells state from a cache or a timer.

`self.hidden` may be a recurrent state or the last output. The values look alike, and only the
first is read before it is assigned again.
"""

import dis
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import FunctionType

from torch import nn

_PER_BATCH = ("forward", "loss", "metrics")
_CLOCKS = ("time", "monotonic", "perf_counter", "default_timer", "datetime")


@dataclass
class Usage:
    """What the methods of a class do with the attributes of one name."""

    is_read: bool = False  # Other than to append to it.
    is_appended_to: bool = False
    is_carried: bool = False  # A method reads what an earlier call has left in it.
    is_set_per_batch: bool = False
    is_always_set: bool = False  # For every batch, under no condition.
    is_timer: bool = False
    is_extra_state: bool = False  # The class restores it itself.


@lru_cache(maxsize=64)
def usage_in(kind: type) -> defaultdict[str, Usage]:
    found: defaultdict[str, Usage] = defaultdict(Usage)
    for base in set(kind.__mro__) - set(nn.Module.__mro__):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if callable(function) and isinstance(
                function := inspect.unwrap(function), FunctionType
            ):
                _note_method(name, function, found)
    return found


def _note_method(method: str, function: FunctionType, found: defaultdict[str, Usage]) -> None:
    code = list(dis.get_instructions(function))
    clock_lines = {
        each.positions and each.positions.lineno
        for each in code
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and each.argval in _CLOCKS
    }
    read_first, assigned = set(), set()
    has_called, furthest_jump = False, 0
    for this, following in pairwise(code):
        name = this.argval
        if this.opname == "STORE_ATTR":
            assigned.add(name)
            found[name].is_carried |= name in read_first
            found[name].is_timer |= (this.positions and this.positions.lineno) in clock_lines
            found[name].is_set_per_batch |= method in _PER_BATCH
            found[name].is_always_set |= method in _PER_BATCH and furthest_jump <= this.offset
        elif this.opname == "LOAD_ATTR" and following.argval in ("append", "extend"):
            found[name].is_appended_to = True
        elif this.opname == "LOAD_ATTR":
            found[name].is_read = True
            if name not in assigned:
                read_first.add(name)
                # After a call, it may have just been assigned, as by `forward` within `loss`.
                found[name].is_carried |= method in _PER_BATCH and not has_called
        elif this.opcode in dis.hasjrel:
            furthest_jump = max(furthest_jump, name)
        has_called |= this.opname.startswith("CALL")
    for name in function.__code__.co_names if method == "set_extra_state" else ():
        found[name].is_extra_state = True
    # What inner functions and comprehensions refer to counts as read.
    for inner in filter(inspect.iscode, function.__code__.co_consts):
        for name in inner.co_names:
            found[name].is_read = True
