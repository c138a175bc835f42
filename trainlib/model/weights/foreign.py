"""State dicts as other programs write them: inside a wrapper, under other prefixes, or untied."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainlib.errors import CheckpointError, listed
from trainlib.utils.torch_compat import EXTRA_STATE_KEY, WRAPPER_NAMES, uncompiled_name

_HOLDERS = {"model", "net", "network"}  # What another trainer calls the model that it holds.
_ENTRIES = {*_HOLDERS, "module", "state_dict", "model_state_dict", "model_state", "weights"}
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


class LoneFile(NamedTuple):
    """What a file holds that was given by its own path, and whether its EMA was asked for."""

    contents: Any
    wants_ema: bool


def unwrapped(contents: Any, own_keys: Collection[str], wants_ema: bool) -> Any:
    """The weights in a file such as `{"epoch": 3, "state_dict": ...}`. Others stay as they are."""
    if not isinstance(contents, Mapping):
        return contents
    entries = [
        key
        for key, value in contents.items()
        if isinstance(key, str)
        and _holds_tensors(value)
        and key not in own_keys
        and not key.endswith(EXTRA_STATE_KEY)
    ]
    if not entries:
        return contents
    wanted = [key for key in entries if bool(_EMA.search(key)) == wants_ema]
    wanted = [key for key in wanted if key in _ENTRIES] or wanted
    if len(wanted) != 1:
        raise CheckpointError(
            f"the file holds {listed(entries)}, and none is clearly the "
            f"{'EMA' if wants_ema else 'model'}; choose one with "
            "estimator.load_state_dict(torch.load(path)[name])"
        )
    return unwrapped(contents[wanted[0]], own_keys, wants_ema=False)


def _holds_tensors(value: Any) -> bool:
    """An optimizer's state does not count, since its tensors are under numbers."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    return any(isinstance(each, Tensor) or _holds_tensors(each) for each in value.values())


@dataclass(frozen=True)
class Renaming:
    """One way to read a file's names as a module's.

    Attributes:
        dropped: How many holders' names to take from the front.
        part: The submodule that the file is of, as a prefix: "" or, say, "model.".
        own_names: The module's names, by those names without wrappers.
    """

    dropped: int
    part: str
    own_names: Mapping[str, str]

    def __call__(self, name: str) -> str:
        bare = ".".join([*_parts(self.part), *_parts(name)[self.dropped :]])
        return self.own_names.get(bare, bare)


def renamings(
    module: nn.Module, own_keys: Collection[str], keys: Collection[str]
) -> list[Renaming]:
    """Those that match the most of `own_keys`, least change first. Load hooks may do the rest."""
    names = chain((uncompiled_name(name) for name, _ in module.named_modules()), own_keys)
    own_names = {".".join(_parts(name)): name for name in names}
    holders = 0
    for column in zip(*(_parts(key)[:-1] for key in keys), strict=False):
        if len(set(column)) > 1 or column[0] not in _HOLDERS:
            break
        holders += 1
    found = []
    for part, dropped in product(_whole_parts(module), range(holders + 1)):
        renaming = Renaming(dropped, part, own_names)
        renamed = set(map(renaming, keys))
        if len(renamed) == len(keys):
            found.append((len(renamed.intersection(own_keys)), renaming))
    most = max((count for count, _ in found), default=0)
    return [renaming for count, renaming in found if count == most]


def _parts(name: str) -> list[str]:
    return [part for part in name.split(".") if part and part not in WRAPPER_NAMES]


def _whole_parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The prefixes of the module and of each submodule that has all of its parameters."""
    yield uncompiled_name(prefix)
    count = len(list(module.parameters()))
    for name, child in module.named_children():
        if count and len(list(child.parameters())) == count:
            yield from _whole_parts(child, f"{prefix}{name}.")


def tied_entries(module: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `given` lacks because it holds a shared tensor once, as safetensors does."""
    tensors = chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    ids = {uncompiled_name(name): id(tensor) for name, tensor in tensors}
    values = {ids[name]: value for name, value in given.items() if name in ids}
    return {name: values[i] for name, i in ids.items() if i in values and name not in given}
