"""The global random number generators of torch, NumPy and `random`: seeding, saving, restoring."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def fold_in(*parts: int | str) -> int:
    """A seed that depends on every part. Sums such as `seed + epoch` would collide.

    Checkpoints rely on this function, and on the parts that its callers pass, never changing.
    """
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def draw_seed() -> int:
    """A seed from torch's global generator, so that `torch.manual_seed` fixes it."""
    return int(torch.randint(2**31, (), device="cpu"))


def reseed(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is twenty times as slow.
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    np.random.seed(fold_in(seed, "numpy") % 2**32)
    random.seed(fold_in(seed, "python"))
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def get_rng_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


class _Borrowed(threading.local):
    """The device whose generators hold nothing that need be kept, if there is one."""

    device: torch.device | None = None


_borrowed = _Borrowed()


@contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """For code that draws random numbers only within `seeded` blocks.

    The generators are put back once, at its end, which spares each of those blocks the cost.
    """
    before, outer = get_rng_state(device), _borrowed.device
    _borrowed.device = device
    try:
        yield
    finally:
        _borrowed.device = outer
        set_rng_state(before, device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block from `seed`, and afterwards put the generators back where they were."""
    free, _borrowed.device = _borrowed.device, None
    before = None if free == device else get_rng_state(device)
    reseed(seed, device)
    try:
        yield
    finally:
        _borrowed.device = free
        if before is not None:
            set_rng_state(before, device)


class TrainingRNG:
    """A session's own RNG state, which replaces the global one while the session trains."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._state: dict[str, Any] | None = None
        self._is_active = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with seeded(self._seed, self._device):
            if self._state is not None:
                set_rng_state(self._state, self._device)
            self._is_active = True
            try:
                yield
            finally:
                self._state, self._is_active = get_rng_state(self._device), False

    def state_dict(self) -> dict[str, Any] | None:
        state = get_rng_state(self._device) if self._is_active else self._state
        if state is None:
            return None
        # As an array, because `torch.save` makes a Python call for each of a tuple's 625 numbers.
        version, numbers, gauss = state["python"]
        return {**state, "python": (version, np.array(numbers, np.uint32), gauss)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            version, numbers, gauss = state["python"]
            state = {**state, "python": (version, tuple(map(int, numbers)), gauss)}
        self._state = state
