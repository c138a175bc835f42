"""The public surface. Programs rely on every line of surface.txt: add to it, never change it."""

import dataclasses
import inspect
from pathlib import Path

import trainlib


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(kind):
    if hasattr(kind, "__required_keys__"):
        yield from (f"[{key!r}]" for key in kind.__annotations__)
        return
    for name in sorted(vars(kind)):
        if not name.startswith("_") or (name == "__init__" and kind is not trainlib.Transform):
            member = getattr(kind, name)
            yield f".{name}{parameters(member) if inspect.isfunction(member) else ''}"
    if dataclasses.is_dataclass(kind):
        yield from (f".{f.name}" for f in dataclasses.fields(kind) if f.name not in vars(kind))


def surface():
    for name in sorted(trainlib.__all__):
        value = getattr(trainlib, name)
        yield name + (parameters(value) if inspect.isfunction(value) else "")
        if inspect.isclass(value):
            yield from (name + member for member in members(value))


def test_the_surface_is_the_one_promised():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
