"""How long-running work says how far it has come."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")


class TaskProgress:
    """Follows one task at a time. This base shows nothing, and the console has one that does."""

    @contextmanager
    def task(self, label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each amount that has been done."""
        yield lambda amount: None

    @contextmanager
    def following(self, batches: Iterable[T], label: str) -> Iterator[Iterator[T]]:
        """Gives the batches, and counts each one when the next is asked for."""

        def counted(advance: Callable[[int], None]) -> Iterator[T]:
            for batch in batches:
                yield batch
                advance(1)

        with self.task(label, length_hint(batches) or None, "batches") as advance:
            yield counted(advance)
