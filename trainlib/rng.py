"""The global random generators: seeding, saving and lending them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def fold_in(*parts: int | str) -> int:
    """A seed that depends on every part. Sums such as `seed + epoch` would collide."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def reseed(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is twenty times as slow.
    # Hashed apart: all three are Mersenne Twisters, and one seed would give them one stream.
    np.random.seed(fold_in(seed, "numpy") % 2**32)
    random.seed(fold_in(seed, "python"))
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block on its own random stream, and leave the caller's where it was."""
    before = capture(device)
    reseed(seed, device)
    try:
        yield
    finally:
        restore(before, device)


class RandomStream:
    """A run's own random state, which stands in for the global one while the run trains."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._state: dict[str, Any] | None = None
        self._active = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with seeded(self._seed, self._device):
            if self._state is not None:
                restore(self._state, self._device)
            self._active = True
            try:
                yield
            finally:
                self._state, self._active = capture(self._device), False

    def state_dict(self) -> dict[str, Any] | None:
        return capture(self._device) if self._active else self._state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._state = state
