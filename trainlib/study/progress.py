"""One bar for a whole study, or a line for each member where a bar cannot be drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from trainlib.checkpoint.history import brief
from trainlib.errors import logger
from trainlib.reporting.terminal import ProgressBar, clear_bars, is_interactive, say
from trainlib.study.grid import Member
from trainlib.study.member import Outcome
from trainlib.utils.text import clock, printable


class Progress:
    """Tells of each member that ends. Warnings and failures are given even if it is not verbose."""

    def __init__(self, name: str, total: int, done: int, verbose: bool) -> None:
        self._name, self._total, self._done, self._verbose = printable(name), total, done, verbose
        self._said: set[str] = set()
        self._bar: ProgressBar | None = None
        self._started, self._done_before = monotonic(), done

    @contextmanager
    def shown(self) -> Iterator[None]:
        if self._verbose:
            earlier = f"  {self._done} finished earlier" if self._done else ""
            say(f"Study {self._name}  {self._total} members{earlier}")
        if self._verbose and is_interactive() and self._done < self._total:
            self._bar = ProgressBar()
            self._draw(self._bar)
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close(leave=True)

    def add(self, member: Member, outcome: Outcome) -> None:
        self._done += 1
        messages = [each for each in dict.fromkeys(outcome.warnings) if each not in self._said]
        self._said.update(messages)
        if outcome.error is not None and not outcome.is_paused:
            messages.append(f"member {member.name} has failed: {outcome.error}")
        if messages:
            clear_bars()
        for message in messages:
            logger.warning("%s", message)
        if self._bar is not None:
            self._draw(self._bar)
        elif self._verbose:
            say(printable(f"{self._done}/{self._total}  {member.name}  {_score(outcome)}".rstrip()))

    def _draw(self, bar: ProgressBar) -> None:
        text, done_now = f"{self._done}/{self._total} members", self._done - self._done_before
        if done_now and self._done < self._total:
            pace = (monotonic() - self._started) / done_now
            text += f"  {clock(pace * (self._total - self._done))} left"
        bar.draw(text, self._done / self._total)


def _score(outcome: Outcome) -> str:
    if (result := outcome.result) is None:
        return "stopped" if outcome.is_paused else "failed"
    monitor = result["monitor"]
    return f"{monitor} {brief(result['scores'][monitor])}" if monitor in result["scores"] else ""
