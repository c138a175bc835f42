"""Batches of torch_geometric's graphs. It is never imported before the user has done so."""

import sys
from collections.abc import Collection
from functools import cached_property
from typing import Any


def is_graph(value: object) -> bool:
    return hasattr(type(value), "node_stores") and "torch_geometric.data" in sys.modules


class GraphList(list[Any]):
    """A list of graphs, as any objects are batched, that also reads like PyG's `Batch` of them.

    So `graphs.x`, `graphs.edge_index` and `graphs.batch` work. They are joined when first read.
    """

    @cached_property
    def joined(self) -> Any:
        return sys.modules["torch_geometric.data"].Batch.from_data_list(list(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("to", "pin_memory", "joined"):  # Those of a list.
            raise AttributeError(name)
        return len(self) if name == "num_graphs" else getattr(self.joined, name)


def as_joined_graphs(batch: object) -> Any:
    """PyG's own object for a batch of graphs, or None if `batch` is something else."""
    if isinstance(batch, GraphList):
        return batch.joined
    return batch if is_graph(batch) else None


def graph_kwargs(graphs: Any, wanted: Collection[str]) -> dict[str, Any]:
    """The fields of a batch of graphs by name, and any other of its attributes that is `wanted`.

    The whole batch is "data", as PyG's examples call it.
    """
    is_homogeneous = not hasattr(type(graphs), "edge_types")
    kwargs = dict(graphs.to_dict()) if is_homogeneous else {}
    for name in wanted:
        if name not in kwargs and (name == "data" or hasattr(graphs, name)):
            kwargs[name] = graphs if name == "data" else getattr(graphs, name)
    return kwargs
