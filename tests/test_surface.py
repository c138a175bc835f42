"""What users can call. surface.txt pins what the manual's API reference shows, and no more.

Add to it freely. A line that changes or goes needs its upgrade step in CHANGELOG.md.

The lines say nothing of where a thing is defined, and their order is free. A new optional parameter
gets a line of its own, so the line of the first signature stays as it is. A new key of a nested
option, or a new option of `evaluate`, also needs a value to try, below.
"""

import contextlib
import dataclasses
import inspect
import io
import re
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, default_collate, get_worker_info

import trainlib
from trainlib import ArrayDataset, Callback, Supervised, Trainer
from trainlib.cli import main

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text()
OPERATORS = {"__len__", "__getitem__", "__getitems__", "__contains__", "__add__", "_repr_html_"}
FOREIGN_BASES = (nn.Module, Dataset, Sequence, Exception)


# Names and signatures


def signature_lines(label, function):
    signature = inspect.signature(function)
    first = next((line for line in PINNED if line.startswith(f"{label}(")), None)
    known = signature.parameters if first is None else re.findall(r"(?:\(|, )\**(\w+)", first)
    kept, added = [], []
    for position, parameter in enumerate(signature.parameters.values()):
        parameter = parameter.replace(annotation=parameter.empty)
        by_keyword = parameter.kind is parameter.KEYWORD_ONLY
        comes_last = by_keyword or not any(
            later.name in known and later.kind <= later.VAR_POSITIONAL
            for later in list(signature.parameters.values())[position:]
        )
        if parameter.name not in known and parameter.default is not parameter.empty and comes_last:
            where = "by keyword" if by_keyword else f"at position {position}"
            added.append(f"{label} also takes {parameter} {where}")
        else:
            kept.append(parameter)
    return [f"{label}{inspect.Signature(kept)}", *added]


def examples():
    """Some attributes exist only on an instance."""
    model, series = nn.Linear(1, 1), torch.zeros(4, 1)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    estimator, items = Supervised(model, nn.MSELoss()), ArrayDataset(series)
    arguments = {
        "ArrayDataset": [series],
        "ClearMLTracker": [],
        "History": [],
        "LayerNorms": [],
        "MLflowTracker": [],
        "Monitor": ["val/loss"],
        "Pooled": [torch.mean, series],
        "Profiler": [],
        "Schedule": [scheduler, True],
        "SequenceDataset": [[1]],
        "Session": ["name", None, None],
        "ShardedDataset": [[0], lambda shard: [1]],
        "Study": [lambda: estimator],
        "Supervised": [model, nn.MSELoss()],
        "TimeLimit": [1],
        "Trainer": [estimator, "cpu"],
        "WandbTracker": [],
        "WindowDataset": [series, 1],
        "ZippedDataset": [items, items],
    }
    return {
        name: [getattr(trainlib, name)(*given) for _ in range(2)]
        for name, given in arguments.items()
    }


def member_names(name, kind, instance):
    """trainlib's own, inherited or not, and those once pinned that a foreign base now gives."""
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "trainlib"]
    found = {member for base in own for member in vars(base)}
    if dataclasses.is_dataclass(kind):
        found |= {field.name for field in dataclasses.fields(kind)}
    if instance is not None:
        found |= set(dir(instance)) - set(dir(kind)) - set(dir(nn.Module()))
    found = {m for m in found if not m.startswith("_") or m in OPERATORS or m == "__init__"}
    pinned = {match[1] for line in PINNED if (match := re.match(rf"{name}\.(\w+)", line))}
    found |= {member for member in pinned if hasattr(kind, member) or hasattr(instance, member)}
    if shown := re.search(rf"trainlib.{name}\n +options:\n +members: \[(.*)\]", REFERENCE):
        found &= {"__init__", *shown[1].split(", ")}
    return found - {"__init__"} if kind is trainlib.Transform else found


def class_lines(name, kind, instance, twin):
    if hasattr(kind, "__required_keys__"):
        yield from (f"{name}[{key!r}]" for key in kind.__required_keys__ | kind.__optional_keys__)
        return
    for member in member_names(name, kind, instance):
        value = getattr(kind, member, None)
        if (inspect.isfunction(value) or inspect.ismethod(value)) and member not in OPERATORS:
            yield from signature_lines(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"
    public = [getattr(trainlib, other) for other in trainlib.__all__]
    for base in (*FOREIGN_BASES, *(each for each in kind.__mro__[1:] if each in public)):
        if issubclass(kind, base):
            yield f"{name} is a subclass of {base.__name__}"
    if variables := getattr(kind, "__parameters__", ()):
        yield f"{name}[{', '.join('_' for _ in variables)}]"
    if instance is not None and instance == twin:
        yield f"{name} compares by value"
        if isinstance(instance, Hashable) and hash(instance) == hash(twin):
            yield f"{name} hashes by value"


def names(monkeypatch):
    for tracker in ("clearml", "mlflow", "wandb"):  # Slow to import, and not used here.
        monkeypatch.setitem(sys.modules, tracker, MagicMock())
    instances = examples()
    for name in trainlib.__all__:
        value = getattr(trainlib, name)
        yield from signature_lines(name, value) if inspect.isfunction(value) else [name]
        if inspect.isclass(value):
            yield from class_lines(name, value, *instances.get(name, (None, None)))


# Options

DATA = ArrayDataset(torch.arange(300.0)[:, None] / 300, torch.arange(300.0)[:, None] % 2)
# A value for each key of the nested options.
LOADING = {
    "num_workers": 0,
    "collate_fn": default_collate,
    "pin_memory": False,
    "shuffle": False,
    "drop_last": True,
    "timeout": 0,
    "worker_init_fn": None,
    "multiprocessing_context": None,
    "prefetch_factor": None,
    "persistent_workers": False,
}
NESTED = {
    "dataloader_kwargs": LOADING,
    "dataset_split_kwargs": {"stratify": 1, "groups": 0, "shuffle": False, "gap": 0, "seed": 1},
    "dataset_balance_kwargs": {
        "by": 1,
        "strategy": "undersample",
        "min_size": 1,
        "max_size": 9,
        "seed": 1,
    },
}
CHOICES = {
    "eval_train": ("sample", "all", "none"),
    "restore_best": ("on_stop", "always", "never"),
    "on_nonfinite": ("raise", "skip", "ignore"),
}


def new_trainer(*directories, **settings):
    estimator = Supervised(nn.Linear(1, 1), nn.MSELoss())
    return Trainer(estimator, "cpu", *directories, verbose=False, **settings)


def trained(*directories, **options):
    trainer = new_trainer(*directories or (None, None))
    trainer.train(DATA, **{"max_steps": 1, **options})
    return trainer


def accepts(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (TypeError, ValueError):
        return False
    return True


def batches_of(method, **options):
    batches = []

    def note(batch):
        batches.append(batch[0])
        return {"inputs": batch[0], "labels": batch[1]}

    method(DATA, note, **options)
    return batches


class Writers(Callback):
    def on_train_start(self, trainer):
        self.directory = Path(trainer.writer.log_dir)


def train_defaults():
    trainer = new_trainer(callbacks=[writers := Writers()])
    trainer.train(DATA)
    for key, value in trainer.facts.items():
        yield f"facts[{key!r}]"
        if key in ("sizes", "versions"):
            yield from (f"facts[{key!r}][{inner!r}]" for inner in value)
    for key, value in trainer.facts["options"].items():
        owner = "train" if key in trainlib.TrainOptions.__optional_keys__ else "Trainer"
        yield f"{owner}: {key} defaults to {value!r}"
    yield f"train: with no monitor, it monitors {trainer.facts['monitors']}"
    epochs = trained(max_steps=1).facts["options"]["max_epochs"]
    yield f"train: with max_steps, max_epochs defaults to {epochs}"
    groups = [name for name in trained(aux_loaders=[DATA, DATA]).history.names if "aux" in name]
    yield f"train: aux_loader_labels defaults to {[name.partition('/')[0] for name in groups]}"
    if writers.directory == Path("tblog", trainer.session.name).absolute():
        yield "train: summary_writer defaults to one in the session's tblog_dir"
    again = new_trainer()
    again.train(DATA, max_epochs=1)
    if again.session.name not in ("", trainer.session.name):
        yield "train: session_name defaults to a new name"
    if again.epoch == 1:
        yield "train: resume_latest defaults to False"


def loading_defaults():
    def outside_workers(item):
        return item[0] * (get_worker_info() is None), item[1]

    options = {"val_frac": 0, "max_epochs": 1, "train_transform": outside_workers}
    read = torch.cat(batches_of(new_trainer(None, None).train, **options))[:, 0].tolist()
    yield f"train: dataloader_kwargs['shuffle'] defaults to {read != sorted(read)}"
    yield f"train: dataloader_kwargs['drop_last'] defaults to {len(read) < len(DATA)}"
    if any(read):
        yield "train: dataloader_kwargs['num_workers'] defaults to 0"


def accepted_options():
    assert not accepts(trained, unknown=1)
    for option, values in NESTED.items():
        needed = {"by": 1} if option == "dataset_balance_kwargs" else {}
        assert not accepts(trained, **{option: {**needed, "unknown": 1}})
        for key, value in values.items():
            if accepts(trained, **{option: {**needed, key: value}}):
                yield f"train: takes {option}[{key!r}]"
    for option, values in CHOICES.items():
        yield from (
            f"train: takes {option}={v!r}" for v in values if accepts(trained, **{option: v})
        )
    for option in trainlib.TrainOptions.__optional_keys__:
        if accepts(Trainer.get_dataloaders, DATA, 8, **{option: None}):
            yield f"get_dataloaders: takes {option}"


def evaluation_options():
    trainer = trained(ema_decay=0.5, lr=0.5)
    for name in ("evaluate", "predict"):
        method = getattr(trainer, name)
        assert not accepts(method, DATA, unknown=1)
        for key, value in {"batch_size": 100, "dataloader_kwargs": {}, "ema": True}.items():
            if accepts(method, DATA, **{key: value}):
                yield f"{name}: takes {key}"
        for key, value in LOADING.items():
            if accepts(method, DATA, dataloader_kwargs={key: value}):
                yield f"{name}: takes dataloader_kwargs[{key!r}]"
        yield f"{name}: batch_size defaults to {len(batches_of(method)[0])}"
        for ema in (False, True):
            if str(method(DATA)) == str(method(DATA, ema=ema)):
                yield f"{name}: ema defaults to {ema}"


def options(monkeypatch):
    for lines in (train_defaults, loading_defaults, accepted_options, evaluation_options):
        yield from lines()


# The command


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert main(arguments) == 0
    return output.getvalue()


def flag_lines(label, text):
    """Each argument's entry in the help is indented by two spaces, and may go on below."""
    for entry in re.findall(r"^  (?:-|[A-Z]+\b).*(?:\n {3,}.*)*", text, re.MULTILINE):
        head = entry.strip().splitlines()[0].split("  ")[0]
        flags = re.findall(r"(?<!\S)--?[\w-]+", head)
        takes = "" if head.split()[-1] in flags else " VALUE"
        choices = re.search(r"\{.*?\}", head)
        default = re.search(r"\(default: (.*?)\)", " ".join(entry.split()))
        for name in [flag + takes for flag in flags] or [head]:
            yield f"{label} {name}"
            if default:
                yield f"{label} {name} defaults to {default[1]}"
            if choices:
                yield from (f"{label} {name} may be {c}" for c in choices[0][1:-1].split(","))


def command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    overview = output_of("--help")
    yield from flag_lines("$ trainlib", overview)
    for name in re.findall(r"^    (\w+)  ", overview, re.MULTILINE):
        yield f"$ trainlib {name}"
        yield from flag_lines(f"$ trainlib {name}", output_of(name, "--help"))
    for name in ("one", "other"):
        trained("chkpt", None, session_name=name)
    if {"one", "other"} <= set(output_of("ls").split()):
        yield "$ trainlib ls lists every session in ./chkpt"
    output_of("plot")
    yield from (f"$ trainlib plot writes ./{path.name}" for path in Path().glob("*.*"))


def part_of(line):
    if line.startswith("$ "):
        return command
    return options if re.match(r"\w+: |facts\[", line) else names


@pytest.mark.parametrize("part", [names, options, command])
def test_the_surface_is_the_one_promised(part, monkeypatch):
    found, pinned = set(part(monkeypatch)), {line for line in PINNED if part_of(line) is part}
    lost, new = "\n".join(sorted(pinned - found)), "\n".join(sorted(found - pinned))
    assert not lost, f"programs rely on:\n{lost}\n\nand what is new is:\n{new}"
    assert not new, f"add to surface.txt:\n{new}"


def test_every_option_of_train_has_its_default_pinned():
    for option in trainlib.TrainOptions.__optional_keys__:
        assert any(line.startswith(f"train: {option} defaults to ") for line in PINNED), option
