"""An estimator inside another: it sees the outer one's progress, and records into its history."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from trainlib.estimator import PATH_END, Estimator, Link, links_in_use

# A callback may wrap the estimator that is being trained in another, such as a linear probe.
_in_training: WeakSet[Link] = WeakSet()


def _inner_links(root: Estimator[Any]) -> dict[Link, str]:
    links = {m._link: path for path, m in root.named_modules() if isinstance(m, Estimator)}
    return {k: path for k, path in links.items() if k is not root._link and k not in _in_training}


def link_inner(root: Estimator[Any]) -> None:
    root._link.outer = None
    for link, path in _inner_links(root).items():
        link.outer, link.path = root._link, path


@contextmanager
def in_use(root: Estimator[Any]) -> Iterator[None]:
    """A block in which `record` raises if its values would be lost."""
    was_in_use = root._link in links_in_use
    links_in_use.add(root._link)
    try:
        yield
    finally:
        if not was_in_use:
            links_in_use.discard(root._link)


@contextmanager
def linked_for_evaluation(root: Estimator[Any]) -> Iterator[None]:
    before = [(link, link.outer, link.path) for link in (root._link, *_inner_links(root))]
    link_inner(root)
    try:
        yield
    finally:
        for link, outer, path in before:
            link.outer, link.path = outer, path


@contextmanager
def linked_for_training(root: Estimator[Any]) -> Iterator[None]:
    """Afterwards each inner estimator keeps the progress that it saw last, as the outer does."""
    _in_training.add(root._link)
    link_inner(root)
    try:
        with in_use(root):
            yield
    finally:
        for link in _inner_links(root):
            link.outer, link.step, link.epoch = None, root._link.step, root._link.epoch
        _in_training.discard(root._link)


def column_names(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """What inner estimators have recorded goes by its own name, with their path if that clashes."""
    parts = {name: name.rpartition(PATH_END) for name in names}
    counts = Counter(own for _, _, own in parts.values())
    return {
        name: f"{path}_{own}" if path and (counts[own] > 1 or own in taken) else own
        for name, (path, _, own) in parts.items()
    }
