"""Which module made each node."""

import weakref

from torch import nn

from gradsan.model.graph import ModulePath, Node
from gradsan.observe.graph.module_inference import infer_modules
from gradsan.observe.graph.records import Callers, record_of
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap.models import Models


def callers_of(taken: Snapshot, node: Node) -> Callers | None:
    return getattr(record_of(taken.live[node.index]), "callers", None)


def seen_running(taken: Snapshot) -> list[nn.Module]:
    """The outermost modules that were recorded as making its nodes, if they are still alive."""
    references: set[weakref.ref[nn.Module]] = set()
    for node in taken.graph.nodes:
        callers = callers_of(taken, node)
        if callers:
            references.update(callers.modules[:1])
    modules = [reference() for reference in references]
    return [module for module in modules if module is not None]


def path_of(callers: Callers, models: Models, depth: int | None = None) -> ModulePath | None:
    """A module that is not part of a model, such as one made in forward(), counts as its caller."""
    for reference in reversed(callers.modules[:depth]):
        path = models.paths.get(id(reference()))
        if path is not None:
            return path
    return None


def attribute(taken: Snapshot, models: Models) -> bool:
    """Sets `module` of every node. True if some of it is inferred."""
    recorded = {node: callers_of(taken, node) for node in taken.graph.nodes if not node.leaf}
    is_inferred = bool(models.modules) and None in recorded.values()
    if is_inferred:
        infer_modules(taken.graph, models)
    for node, callers in recorded.items():
        if callers:
            node.module = path_of(callers, models)
    return is_inferred
