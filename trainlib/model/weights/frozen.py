"""Leaving frozen weights out of checkpoints, and finding them again when one is loaded."""

import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.files import bytes_of
from trainlib.checkpoint.loading import Omitted
from trainlib.distributed.strategy import Strategy
from trainlib.errors import CheckpointError, listed
from trainlib.storage.layout import EMA_WEIGHTS, FROZEN, WEIGHTS
from trainlib.utils.plain import is_ordinary, raw_bytes
from trainlib.utils.torch_compat import module_versions, set_module_versions, uncompiled_name

_SMALL_LAYER = 2**16  # In bytes.


class FrozenWeights:
    """Knows which of a module's parameters are as they were when the session was opened.

    Only those can be left out, since a later process will have them from the same script. Once
    they train, it keeps their first values on the CPU, so that earlier epochs still load.
    Every rank must call its methods.
    """

    def __init__(self, module: nn.Module, strategy: Strategy, leaves_out: bool) -> None:
        self._module, self._strategy = module, strategy
        candidates = filter(self._can_leave_out, module.parameters()) if leaves_out else ()
        self._quick_checksums: dict[Tensor, object] = {
            each: self._quick_checksum(each) for each in candidates
        }
        self._always_saved = _worth_saving(module, self._quick_checksums) if leaves_out else set()
        self._checksums: dict[Tensor, int] = {}
        self._relied_on: dict[Tensor, int] = {}  # Some checkpoint lacks them, and has this sum.
        self._originals: dict[int, Tensor] = {}

    def _can_leave_out(self, parameter: Tensor) -> bool:
        return is_ordinary(parameter) or self._strategy.is_sharded(parameter)

    def _quick_checksum(self, parameter: Tensor) -> tuple[object, ...]:
        """Shows a change at a fraction of a checksum's cost, and without leaving the device."""
        raw = raw_bytes(self._strategy.local_part(parameter.detach()))
        whole = 0 if raw.storage_offset() % 8 else len(raw) // 8 * 8
        words = raw[:whole].view(torch.int64).sum() if whole else 0
        return parameter.shape, parameter.dtype, int(words + raw[whole:].sum())

    def _unchanged(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        known = [each for each in dict.fromkeys(parameters) if each in self._quick_checksums]
        changes = [self._quick_checksum(each) != self._quick_checksums[each] for each in known]
        counts = self._strategy.comm.all_reduce(changes) if known else []
        return [each for each, count in zip(known, counts, strict=True) if not count]

    def _checksums_of(self, tensors: Iterable[Tensor]) -> dict[Tensor, int]:
        strategy, sums = self._strategy, {}
        for tensor in dict.fromkeys(tensors):
            whole = strategy.gather(tensor) if strategy.is_sharded(tensor) else tensor
            sums[tensor] = 0
            if whole is not None and strategy.comm.is_main:
                sums[tensor] = zlib.crc32(bytes_of(whole))
        return dict(zip(sums, strategy.comm.on_main(lambda: list(sums.values())), strict=True))

    def _parameters(self) -> dict[str, Tensor]:
        entries = self._module.state_dict(keep_vars=True).items()
        return {uncompiled_name(key): each for key, each in entries if isinstance(each, Tensor)}

    # Saving.

    def is_saved(self, tensor: Tensor) -> bool:
        """As far as can be told without looking at its values."""
        return (
            tensor.requires_grad
            or tensor not in self._quick_checksums
            or tensor in self._always_saved
        )

    def left_out_of(self, files: dict[str, Any]) -> dict[str, Any]:
        if not self._quick_checksums:
            return files
        frozen = {key: each for key, each in self._parameters().items() if not self.is_saved(each)}
        unchanged = set(ordered := self._unchanged(frozen.values()))
        self._checksums |= self._checksums_of(p for p in ordered if p not in self._checksums)
        self._relied_on |= {each: self._checksums[each] for each in ordered}
        sums = {key: self._checksums[each] for key, each in frozen.items() if each in unchanged}
        if not sums:
            return files
        kept = {file: _without(files[file], sums) for file in files.keys() & {WEIGHTS, EMA_WEIGHTS}}
        return {**files, **kept, FROZEN: sums}

    def back_up_unfrozen(self) -> None:
        """Call it before any step that may follow a change of `requires_grad`."""
        if self._relied_on:
            self._keep([each for each in self._relied_on if each.requires_grad])

    def _keep(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            crc32 = self._relied_on.pop(parameter)
            if crc32 not in self._originals and self._unchanged([parameter]):
                self._originals[crc32] = self._strategy.host_copy(parameter)

    # Loading.

    def completed(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """`weights`, which are about to be loaded, with a tensor in place of each `Omitted`."""
        omitted = {key: each.crc32 for key, each in weights.items() if isinstance(each, Omitted)}
        if not omitted and not self._quick_checksums:
            return weights
        own = self._parameters()
        self._keep_overwritten({own[key]: weights[key] for key in own if key in weights})
        sums = self._checksums_of(own[key] for key in omitted if key in own)
        found: dict[str, Any] = {}
        for key, crc32 in omitted.items():
            if key in own and sums[own[key]] == crc32:
                found[key] = own[key].detach()
                if own[key] in self._quick_checksums:
                    self._relied_on[own[key]] = crc32
            elif crc32 in self._originals:
                found[key] = self._originals[crc32]
        if lacking := [key for key in omitted if key not in found]:
            raise CheckpointError(
                "this checkpoint leaves out frozen weights, and the estimator's are not the ones "
                f"that it was trained with: {listed(lacking, 4)}. Build the model from the same "
                "pretrained weights or seed, in the same dtype, and load again"
            )
        result = _without(weights, ())
        result.update(found)
        return result

    def _keep_overwritten(self, incoming: Mapping[Tensor, Any]) -> None:
        """A resume may overwrite weights that earlier checkpoints of the session leave out."""
        frozen = (p for p in incoming if not p.requires_grad and self._can_leave_out(incoming[p]))
        before = self._unchanged(frozen)
        differ = [
            self._quick_checksum(self._strategy.scatter_like(incoming[each], each))
            != self._quick_checksums[each]
            for each in before
        ]
        counts = self._strategy.comm.all_reduce(differ) if before else []
        overwritten = [each for each, count in zip(before, counts, strict=True) if count]
        self._relied_on |= self._checksums_of(overwritten)
        self._keep(overwritten)


def _worth_saving(root: nn.Module, candidates: Collection[Tensor]) -> set[Tensor]:
    """The parameters of layers that a script may well draw at random, and that cost little to save.

    peft keeps such a frozen copy of each new head that it trains, under "original_module".
    """
    frozen = sum(each.nbytes for each in candidates if not each.requires_grad)
    saved: set[Tensor] = set()
    for name, module in root.named_modules():
        own = list(module.parameters(recurse=False))
        is_small = sum(each.nbytes for each in own if each in candidates) <= min(
            _SMALL_LAYER, frozen / 10
        )
        if is_small or "original_module" in name.split("."):
            saved.update(own)
    return saved


def _without(state: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    result = OrderedDict(state)
    for key in keys:
        del result[key]
    if versions := module_versions(state):
        set_module_versions(result, versions)
    return result
