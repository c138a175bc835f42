"""The type of a transform."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Transform(Protocol[T]):
    """A function from an item, or a batch, to one of the same type.

    It may work in place, because it is given a copy. Randomness from the global generators of
    torch, NumPy and `random` is seeded by the batch's position in the run.
    """

    def __call__(self, value: T, /) -> T: ...
