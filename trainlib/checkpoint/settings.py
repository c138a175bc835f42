"""The `chkpt_kwargs` of a `Trainer`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict

from trainlib.errors import check_choice, check_count, check_names

KeepState: TypeAlias = int | Literal["auto", "all"]


class CheckpointKwargs(TypedDict, total=False):
    """How checkpoints are written. When they are written is set by the options of `train`."""

    background: bool | Literal["auto"]
    """Copy the state to host memory, and write it in a thread while training goes on. "auto", the
    default, does so if the copy takes at most a quarter of the free memory."""

    frozen: bool
    """False leaves out the parameters that have been frozen for the whole session, and keeps their
    checksums. Such a checkpoint loads only into a model that has the same frozen weights."""

    keep_state: KeepState
    """Which checkpoints keep the training state that a resume and `start_from` need. "auto", the
    default: the newest two, those of `save_model`, and as many other epochs, evenly spread, as fit
    in 1 GiB. Or a number of the newest, or "all"."""

    sharded: bool
    """With `strategy="fsdp"`, each rank writes and reads its own shards, so all ranks must see one
    `chkpt_dir`. The checkpoint loads on any number of ranks."""

    storage_options: Mapping[str, Any] | None
    """For fsspec, if `chkpt_dir` or `tblog_dir` is a URL. They are never stored or logged."""


@dataclass(frozen=True)
class CheckpointSettings:
    """`CheckpointKwargs`, checked and with the defaults filled in."""

    background: bool | Literal["auto"] = "auto"
    frozen: bool = True
    keep_state: KeepState = "auto"
    sharded: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    @staticmethod
    def parse(given: CheckpointKwargs | None) -> "CheckpointSettings":
        if not isinstance(given, Mapping | None):
            raise TypeError(f"chkpt_kwargs must be a dict, not {type(given).__name__}")
        check_names("key of chkpt_kwargs", given or {}, CheckpointKwargs.__annotations__)
        settings = CheckpointSettings(**given or {})
        if not isinstance(settings.background, bool) and settings.background != "auto":
            raise ValueError(
                f"background must be True, False or 'auto', not {settings.background!r}"
            )
        if isinstance(settings.keep_state, str):
            check_choice("keep_state", settings.keep_state, ("auto", "all"))
        else:
            check_count("keep_state", settings.keep_state)
        for name in ("frozen", "sharded"):
            if not isinstance(value := getattr(settings, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(options := settings.storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        return settings

    def check_against(self, strategy: str, has_directory: bool) -> None:
        if self.sharded and strategy != "fsdp":
            raise ValueError("sharded=True goes with strategy='fsdp'")
        if self.sharded and not has_directory:
            raise ValueError(
                "sharded=True needs a chkpt_dir, since no rank can keep the best weights"
            )
