"""Turn the traced step into machine code."""

import itertools
import types
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch

from trainlib.errors import logger
from trainlib.step.direct import GraphCall
from trainlib.step.graph import traced_step
from trainlib.utils import torch_compat

_serial = itertools.count()


class Compiler:
    """Holds the compiled function. It lives as long as the trainer, so later calls reuse graphs.

    Attributes:
        seconds: The time spent in calls that had to compile.
    """

    def __init__(self, device: torch.device) -> None:
        # Dynamo keeps graphs, and a limit on them, per code object, so each trainer has its own.
        code = traced_step.__code__.replace(co_name=f"traced_step_{next(_serial)}")
        own = types.FunctionType(code, traced_step.__globals__)
        self._backend = _Backend(device)
        self._function = torch.compile(own, fullgraph=True, backend=self._backend)
        self.has_given_up = False
        self.seconds = 0.0
        self._said: set[str] = set()

    def __call__(self, *arguments: Any) -> Any:
        """`traced_step(*arguments)`."""
        graphs, started, has_compiled = self._backend.graphs, perf_counter(), True
        if not graphs:
            self.say_once("compiling the step, which can take minutes")
        try:
            result = self._function(*arguments)
            has_compiled = self._backend.graphs != graphs
        finally:
            if has_compiled:
                self.seconds += perf_counter() - started
        return result

    def take_call(self) -> GraphCall | None:
        """Give the latest call of a graph, once."""
        call, self._backend.latest = self._backend.latest, None
        return call

    def say_once(self, what: str, seconds: float | None = None) -> None:
        if what not in self._said:
            self._said.add(what)
            logger.info("compile: %s%s", what, "" if seconds is None else f" ({seconds:.0f} s)")

    def give_up(self, reason: str) -> None:
        self.has_given_up = True
        logger.warning("compile: steps run eagerly, because %s", reason)


class _Backend:
    """Inductor with the options that suit the device. It counts the graphs that it is given."""

    def __init__(self, device: torch.device) -> None:
        self.graphs = 0
        self.latest: GraphCall | None = None
        self._device = device

    def __call__(self, graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        options: dict[str, Any] = {"fallback_random": True}  # Dropout draws as it does eagerly.
        if self._device.type == "cpu":
            # Threads only for loops as long as those that torch's own kernels share out.
            options |= {"cpp_wrapper": True, "size_asserts": False, "cpp.min_chunk_size": 32768}
        code = torch_compat.traced_code()
        function = torch_compat.inductor(graph, inputs, options)

        def call(*arguments: Any) -> Any:
            outputs = function(*arguments)
            if self._device.type == "cpu":  # On a device, it would keep a batch for nothing.
                self.latest = GraphCall(function, code, arguments, outputs)
            return outputs

        return call
