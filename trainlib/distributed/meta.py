"""Giving memory and first values to an estimator that was built on the meta device."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from trainlib.distributed.comm import Communicator
from trainlib.errors import listed
from trainlib.utils.plain import raw_bytes
from trainlib.utils.rng import draw_seed, fold_in, seeded
from trainlib.utils.torch_compat import reset_method

_UNSET = 0x7F  # Every byte of a tensor that nothing has set. As a float32 it is 3e38.


def is_on_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))


def materialise(
    root: nn.Module,
    device: torch.device,
    comm: Communicator,
    on_built: Callable[[nn.Module], None] = lambda module: None,
    local_part: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> None:
    """Build each module after its children, as its constructor did, by its `reset_parameters`.

    `on_built` may shard a module at once, so that the whole model never exists in one place.
    """
    # A rank's own seed, because a parent may draw values for weights that are already sharded.
    seed = fold_in(comm.all_gather(draw_seed())[0], "initialise", comm.rank)
    modules = list(dict.fromkeys(_children_first(root)))
    to_reset = set(filter(_needs_reset, modules))
    names = {name for name, tensor in _named_tensors(root) if tensor.is_meta}
    uses = Counter(tensor for module in modules for _, tensor in _own_tensors(module))
    made: dict[Tensor, Tensor] = {}  # So that tied weights stay tied.
    with seeded(seed, device), torch.no_grad():
        for module in modules:
            for name, old in _own_tensors(module):
                if old.is_meta:
                    made[old] = made[old] if old in made else _allocated(old, device)
                    uses[old] -= 1
                    setattr(module, name, made[old] if uses[old] else made.pop(old))
            reset = reset_method(module)
            if module in to_reset and callable(reset):
                reset()
            on_built(module)
    unset = [
        name
        for name, tensor in _named_tensors(root)
        if tensor.is_meta or (name in names and _is_unset(local_part(tensor.detach())))
    ]
    if unset := list(dict.fromkeys(chain(*comm.all_gather(unset)))):
        raise ValueError(
            f"the estimator was built on the meta device, and nothing has given values to "
            f"{listed(unset, 6)}; set them in a method reset_parameters() of their module or of "
            "one that contains it, and build the estimator anew"
        )


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]


def _named_tensors(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Plain attributes too, which can only be set by assignment."""
    for prefix, module in root.named_modules():
        attributes = [
            (name, each) for name, each in vars(module).items() if isinstance(each, Tensor)
        ]
        for name, tensor in chain(_own_tensors(module), attributes):
            yield f"{prefix}.{name}".removeprefix("."), tensor


def _needs_reset(module: nn.Module) -> bool:
    """A parent's reset may cover its children, so it is left out if they have real weights."""
    if any(tensor.is_meta for _, tensor in _own_tensors(module)):
        return True
    attributes = (each for each in vars(module).values() if isinstance(each, Tensor))
    has_meta = is_on_meta(module) or any(each.is_meta for each in attributes)
    return has_meta and all(parameter.is_meta for parameter in module.parameters())


def _allocated(like: Tensor, device: torch.device) -> Tensor:
    raw = torch.full((like.nbytes,), _UNSET, dtype=torch.uint8, device=device)
    tensor = raw.view(like.dtype).view(like.shape)
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _is_unset(tensor: Tensor) -> bool:
    raw = raw_bytes(tensor)
    return len(raw) > 0 and int(raw.min()) == int(raw.max()) == _UNSET
