"""Find which Python code a step runs, line by line, and which names that code uses."""

import dis
import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, Self

# Their code keeps no state but in the objects that it is given, and in globals that it names.
_TRUSTED = (
    *("torch.nn.", "torch.distributions.", "torch.functional.", "torch._tensor.", "torch._VF."),
    *("torch.autograd.", "torch.amp.autocast_mode.", "torch.overrides.", "torch._jit_internal."),
    *("torch.backends.", "torch.utils._contextlib.", "torch.utils.hooks.", "torch._utils."),
    *("torch._functorch.utils.", "torch.compiler."),
    *("abc.", "builtins.", "collections.abc.", "contextlib.", "enum.", "typing.", "namedtuple_"),
)
# The parts of trainlib that run inside `loss`, and so are inspected as the user's code is.
_INSIDE_LOSS = (
    "estimator",
    "supervised",
    "sklearn.losses",
    "sklearn.network",
    "model.table_encoder",
    "utils.tree",
    "metrics.loss_functions",
    "metrics.watch",
    "distributed.gather",
)
_GLOBAL_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")


class NotCapturable(Exception):
    """The step cannot be shown to do the same each time. The message says why."""


@cache
def role_of(module: str) -> Literal["trusted", "framework", "inspected"]:
    """Say how a module's code is treated. That of the framework calls `loss`, and is no part."""
    if f"{module}.".startswith(_TRUSTED):
        return "trusted"
    package, _, inner = module.partition(".")
    return "framework" if package == "trainlib" and inner not in _INSIDE_LOSS else "inspected"


class Names(NamedTuple):
    """The names in some lines of code. Texts count as attributes, since `getattr` may take them."""

    globals: set[str]
    attributes: set[str]


class CodeTrace:
    """The code that has run in the blocks of `following`.

    Attributes:
        lines: For each piece of inspected code, the lines that have run.
        trusted: The trusted code that has run, with its globals.
        framework: The rest of the code that has run.
    """

    def __init__(self) -> None:
        self.lines: dict[CodeType, set[int]] = {}
        self.trusted: dict[CodeType, dict[str, Any]] = {}
        self.framework: set[CodeType] = set()
        self._has_met_compiler = False

    @classmethod
    def of_whole(cls, pieces: Iterable[CodeType]) -> Self:
        """Make the trace that this code would leave if every line of it ran."""
        trace = cls()
        for code in pieces:
            module = inspect.getmodule(code)
            name = "" if module is None else module.__name__
            if role_of(name) == "trusted":
                trace.trusted[code] = vars(module)
            elif role_of(name) == "framework":
                trace.framework.add(code)
            elif not name.startswith("torch._dynamo"):  # Its stand-ins for built-in functions.
                for each in with_nested(code):
                    trace.lines[each] = {line for *_, line in each.co_lines() if line}
        return trace

    @contextmanager
    def following(self) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()  # A collection would run the finalisers of unrelated objects.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            self._stop()
            if collects:
                gc.enable()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._stop()
        try:
            yield
        finally:
            if sys.gettrace() is None and not self._has_met_compiler:
                sys.settrace(self._on_call)

    def _stop(self) -> None:
        if sys.gettrace() == self._on_call:  # A breakpoint may have put a debugger in its place.
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        caller = frame.f_back and frame.f_back.f_code
        if (role := role_of(module)) == "trusted" or (module == "torch" and caller in self.trusted):
            self.trusted[code] = frame.f_globals
        elif role == "framework" or (module == "logging" and caller in self.trusted):
            self.framework.add(code)
        elif module.startswith("torch._dynamo"):  # It would go on to compile this function.
            self._has_met_compiler = True
            sys.settrace(None)
        else:
            self.lines.setdefault(code, set()).add(frame.f_lineno)
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self.lines[frame.f_code].add(frame.f_lineno)
        return self._on_line

    def covers(self, other: "CodeTrace") -> bool:
        """Whether all the lines of the other's inspected code have run in this one too."""
        return all(lines <= self.lines.get(code, set()) for code, lines in other.lines.items())

    def names(self) -> dict[CodeType, Names]:
        """Give the names on the lines that have run, for each piece of inspected code."""
        if self._has_met_compiler:
            raise NotCapturable("it runs code under torch.compile")
        return {code: _names_on(code, frozenset(lines)) for code, lines in self.lines.items()}


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@lru_cache(maxsize=1024)
def _names_on(code: CodeType, lines: frozenset[int]) -> Names:
    names = Names(set(), set())
    for each in dis.get_instructions(code):
        line = each.positions and each.positions.lineno
        if line is not None and line not in lines:
            continue
        if each.opname == "IMPORT_NAME":
            raise NotCapturable(f"{code.co_qualname} imports {each.argval}")
        if each.opcode in dis.hasname:
            (names.globals if each.opname in _GLOBAL_OPCODES else names.attributes).add(each.argval)
        elif each.opcode in dis.hasconst:
            constants = each.argval if isinstance(each.argval, tuple) else [each.argval]
            names.attributes.update(text for text in constants if isinstance(text, str))
    return names
