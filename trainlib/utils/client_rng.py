"""Keep the clients of stores and servers away from the global `random`, which training is using.

They draw the pauses between their retries from it, in threads of their own and at any moment, so
no saving and restoring of its state could hide that. None has a setting for another generator.
"""

import random
import sys
from typing import Any

_CLIENTS = {"aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "oss2", "urllib3"}


class _OwnRandom(random.Random):
    """Stands in for the module."""

    def __getattr__(self, name: str) -> Any:
        return getattr(random, name)


_own = _OwnRandom()
_modules_seen = 0


def isolate_clients() -> None:
    """Give another generator to the clients that have been imported so far."""
    global _modules_seen
    if _modules_seen == (count := len(sys.modules)):
        return
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in _CLIENTS:
            for key, value in dict(getattr(module, "__dict__", {})).items():
                if value is random:
                    setattr(module, key, _own)
    # This one has taken `random.random` as the default of an argument.
    if backoff := getattr(sys.modules.get("botocore.retries.standard"), "ExponentialBackoff", None):
        defaults = backoff.__init__.__defaults__ or ()
        backoff.__init__.__defaults__ = tuple(
            _own.random if each is random.random else each for each in defaults
        )
    _modules_seen = count
