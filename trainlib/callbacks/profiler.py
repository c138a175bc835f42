"""Where a step's time goes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainlib.callback import Callback
from trainlib.checkpoint.writer import is_taken_over
from trainlib.errors import check_count, logger, warn_unwritten
from trainlib.reporting.terminal import clear_bars
from trainlib.storage.paths import FILE_ERRORS, to_path, written_locally
from trainlib.utils.text import table

if TYPE_CHECKING:
    from torch import Tensor

    from trainlib.trainer import Trainer

_PARTS = {f"trainlib.{part}": part for part in ("data", "forward", "backward", "update")}


class Profiler(Callback):
    """Profile a few steps of each call of `train` on the main rank, then get out of the way.

    Logs a table of the time in data, forward, backward and update, and writes a Chrome trace.

    Args:
        steps: How many steps to record.
        skip: How many steps to let pass first, while caches fill and code compiles.
        directory: For the trace. By default the session's TensorBoard directory, else its
            checkpoint directory, else the current one.
        **options: For `torch.profiler.profile`, such as `record_shapes=True`.

    Attributes:
        seconds: The host's seconds per step in "data", "forward", "backward", "update" and "other".
        table: The same as text, with the time on the accelerator where there is one.
        trace_path: The trace, or None before there is one.
    """

    def __init__(
        self,
        steps: int = 10,
        skip: int = 5,
        directory: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._steps, self._skip = check_count("steps", steps), check_count("skip", skip)
        self._directory, self._options = to_path(directory) if directory else None, options
        self._profile: torch.profiler.profile | None = None
        self._seen = 0
        self._began = 0.0
        self.seconds: dict[str, float] = {}
        self.table = ""
        self.trace_path: str | None = None

    def on_train_start(self, trainer: Trainer[Any, Any]) -> None:
        self._seen = 0

    def on_step_end(self, trainer: Trainer[Any, Any], values: Mapping[str, Tensor]) -> None:
        self._seen += 1
        if self._seen == self._skip and trainer.is_main:
            self._profile = torch.profiler.profile(**{"acc_events": True, **self._options})
            clear_bars()  # torch prints a line when it starts, and when it stops.
            self._profile.start()
            self._began = time.perf_counter()
        elif self._seen == self._skip + self._steps:
            self._finish(trainer)

    def on_train_end(self, trainer: Trainer[Any, Any], error: BaseException | None) -> None:
        self._finish(trainer)
        if error is None and 0 < self._seen <= self._skip and trainer.is_main:
            message = "nothing was profiled: the run took %d steps, and skip is %d"
            logger.info(message, self._seen, self._skip)

    def _finish(self, trainer: Trainer[Any, Any]) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        elapsed, steps = time.perf_counter() - self._began, self._seen - self._skip
        clear_bars()
        profile.stop()
        if not steps:
            return
        host, device = _seconds(profile.events() or ())
        host["other"] = max(0.0, elapsed - sum(host.values()))
        self.seconds = {part: total / steps for part, total in host.items()}
        self.table = _table(self.seconds, {part: total / steps for part, total in device.items()})
        logger.info("time per step, over %d steps:\n%s", steps, self.table)
        if is_taken_over(session := trainer.session):
            return
        directory = self._directory or session.tblog_path or session.chkpt_path or Path()
        path = directory / f"{session.name}-step-{trainer.step}.pt.trace.json"
        try:
            with written_locally(path) as file:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()  # torch only prints when it cannot write.
                profile.export_chrome_trace(str(file))
        except FILE_ERRORS as error:
            warn_unwritten(path, error)
        else:
            self.trace_path = str(path)
            logger.info("the trace is in %s", path)


def _seconds(events: Iterable[Any]) -> tuple[dict[str, float], dict[str, float]]:
    """Each part's time on the host and on the device, less that of the parts inside it."""
    host, device = dict.fromkeys(_PARTS.values(), 0.0), dict.fromkeys(_PARTS.values(), 0.0)
    for event in events:
        if event.name not in _PARTS:
            continue
        if event.device_type.name != "CPU":
            device[_PARTS[event.name]] += event.time_range.elapsed_us() / 1e6
            continue
        host[_PARTS[event.name]] += event.cpu_time_total / 1e6
        outer = event.cpu_parent
        while outer is not None and outer.name not in _PARTS:
            outer = outer.cpu_parent
        if outer is not None:
            host[_PARTS[outer.name]] -= event.cpu_time_total / 1e6
    return host, device


def _table(host: Mapping[str, float], device: Mapping[str, float]) -> str:
    total = sum(host.values())
    rows = [["part", "host ms", "share", "device ms"]]
    for part, seconds in host.items():
        on_device = f"{device[part] * 1e3:9.3f}" if device.get(part) else ""
        rows.append([part, f"{seconds * 1e3:7.3f}", f"{seconds / total:5.0%}", on_device])
    return table([row if any(device.values()) else row[:3] for row in rows])
