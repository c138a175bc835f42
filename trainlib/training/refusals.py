"""Combinations that cannot work, refused by name."""

from collections.abc import Sequence

from trainlib.distributed.strategy import Strategy
from trainlib.runtime.precision import Precision
from trainlib.training.optimizers import Slot
from trainlib.training.options import Options
from trainlib.training.outcome import Outcome


def refuse_combinations(
    slots: Sequence[Slot], options: Options, strategy: Strategy, precision: Precision
) -> None:
    for slot in slots:
        clashes = {
            "other optimizers": len(slots) > 1,
            "precision='fp16'": precision.name == "fp16",
            "several processes": strategy.processes.size > 1,
        }
        if slot.needs_closure and any(clashes.values()):
            raise ValueError(
                f"{type(slot.optimizer).__name__} evaluates the loss many times in a step, and "
                f"cannot be combined with {next(name for name in clashes if clashes[name])}"
            )
    own = set(map(id, strategy.estimator.parameters()))
    for slot in slots if strategy.processes.size > 1 else ():
        if not own.issuperset(map(id, slot.parameters())):
            raise ValueError(
                f"optimizer {slot.name!r} holds a tensor that is not a parameter of the estimator, "
                "so processes cannot keep it equal; make it an nn.Parameter attribute"
            )
    if strategy.sharded and options.ema_decay is not None:
        raise ValueError("strategy='fsdp' cannot keep an average of the weights; drop ema_decay")


def refuse_shared(slots: Sequence[Slot]) -> None:
    owners: dict[int, str] = {}
    for slot in slots:
        for parameter in slot.parameters():
            if owners.setdefault(id(parameter), slot.name) != slot.name and parameter.requires_grad:
                raise ValueError(
                    f"optimizers {owners[id(parameter)]!r} and {slot.name!r} share a parameter, so "
                    "they cannot step at once; yield one loss for each, or give it to one of them"
                )


def refuse_unreached(outcome: Outcome) -> None:
    """In the first step, a loss that reaches none of its parameters is taken for a mistake."""
    reached = [share.row is not None for share in outcome.shares]
    for share in outcome.shares:
        shared = bool(share.terms) and share.terms[0][0] == "loss"
        trainable = any(parameter.requires_grad for parameter in share.slot.parameters())
        if share.terms and share.row is None and (not any(reached) if shared else trainable):
            raise ValueError(
                f"the loss gives no gradient to any parameter of optimizer {share.slot.name!r}; "
                "check that losses and optimizers are in the same order, or give None to skip one"
            )


def explain_stale_graph(error: RuntimeError, index: int) -> None:
    if index and any(sign in str(error) for sign in ("a second time", "an inplace operation")):
        raise RuntimeError(
            f"loss {index} was yielded from a graph that an earlier optimizer has used or changed. "
            "With yield, each optimizer steps before the generator goes on, so run the forward "
            "pass again (or detach). To share one graph, return the losses as a tuple"
        ) from error
