"""Which module made each node: as it was recorded, or else inferred from the parameters that nodes use."""

import re
from collections.abc import Iterator
from functools import cache

from torch import nn

from gradsan.model.graph import VIEW_OPS, Graph, ModulePath, Node, common_module, weights
from gradsan.observe.graph.records import Callers, record_of
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap.models import Models

_OPS_OF_LAYERS = {
    "adaptiveavgpool": ("mean",),
    "flatten": ("view", "reshapealias"),
    "dropout": ("nativedropout",),
}


def callers_of(taken: Snapshot, node: Node) -> Callers | None:
    return getattr(record_of(taken.live[node.index]), "callers", None)


def seen_running(taken: Snapshot) -> list[nn.Module]:
    chains = {
        callers.modules[:1] for node in taken.graph.nodes if (callers := callers_of(taken, node))
    }
    return [
        module for chain in chains for reference in chain if (module := reference()) is not None
    ]


def path_of(callers: Callers, models: Models, depth: int | None = None) -> ModulePath | None:
    """A module that its model does not know, such as one made in forward(), counts as part of its caller."""
    paths = (models.paths.get(id(reference())) for reference in reversed(callers.modules[:depth]))
    return next((path for path in paths if path is not None), None)


def attribute(taken: Snapshot, models: Models) -> bool:
    """Sets `module` of every node. True if some of it is inferred."""
    recorded = {node: callers_of(taken, node) for node in taken.graph.nodes if not node.leaf}
    is_inferred = bool(models.modules) and None in recorded.values()
    if is_inferred:
        _infer(taken.graph, models)
    for node, callers in recorded.items():
        if callers:
            node.module = path_of(callers, models)
    return is_inferred


def _infer(graph: Graph, models: Models) -> None:
    """An op between two layers goes to a layer without parameters that fits it, or to the module around both."""
    order = sorted((node for node in graph.nodes if not node.leaf), key=lambda node: node.sequence)
    anchors = dict(_parameter_users(graph, models))
    bare = [
        p
        for p, module in models.modules.items()
        if not [*module.children(), *module.parameters(recurse=False)]
    ]
    places = {path: i for i, path in enumerate(models.modules)}

    @cache
    def between(before: ModulePath | None, after: ModulePath | None, op: str) -> ModulePath | None:
        around = common_module([before, after]) if before is not None and after is not None else ()
        near = [
            path
            for path in bare
            if any(path[:-1] == (end or ())[: len(path) - 1] for end in (before, after))
        ]
        ahead = places[before] if before is not None else -1
        near.sort(
            key=lambda path: (
                path[:-1] != (before or ())[: len(path) - 1],
                -len(path),
                places[path] < ahead,
            )
        )
        if fitting := [path for path in near if _makes(models.modules[path], op)]:
            return min(
                fitting, key=lambda path: near.index(path) if len(path) > len(around) else len(near)
            )
        if (
            before is not None
            and isinstance(models.modules[before], nn.RNNCellBase)
            and op in _CELL_OPS
        ):
            return before
        custom = [
            p
            for p in near
            if p[:-1] == around and not type(models.modules[p]).__module__.startswith("torch.")
        ]
        if before is None or after is None:
            return None
        if isinstance(
            models.modules.get(around), nn.ModuleList | nn.Sequential
        ):  # these compute nothing themselves
            return before[: len(around) + 1] if len(before) > len(around) + 1 else around[:-1]
        return (
            custom[0]
            if len(custom) == 1 and before != after
            else around
            if around in places
            else None
        )

    before, gap = None, list[Node]()
    for node in [*order, None]:
        if node is None or node in anchors:
            after = anchors[node] if node else None
            while (
                after and gap and gap[-1].op in VIEW_OPS
            ):  # a layer often starts by reshaping its input
                gap.pop().module = after
            if before and gap and gap[0].op in ("View", "UnsafeView"):
                gap.pop(0).module = before
            for other in gap:
                other.module = between(before, after, other.op)
            before, gap = after, []
            if node:
                node.module = after
        else:
            gap.append(node)


_CELL_OPS = frozenset(
    {"Add", "Sub", "Mul", "Sigmoid", "Tanh", "UnsafeSplit", "UnsafeChunk", "ThnnFusedLstmCell"}
)


def _makes(layer: nn.Module, op: str) -> bool:
    name = re.sub(r"\dd$", "", type(layer).__name__.lower())
    return op.lower().startswith((name, *_OPS_OF_LAYERS.get(name, ())))


def _parameter_users(graph: Graph, models: Models) -> Iterator[tuple[Node, ModulePath]]:
    owners: dict[int, list[ModulePath]] = {}
    for path, module in models.modules.items():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), []).append(path)
    views = weights(graph)
    for leaf in graph.nodes:
        if leaf.leaf and (paths := owners.get(leaf.leaf.identity)):
            for user in graph.above([leaf], views.__contains__)[1:]:
                # Tied weights: a lookup is the embedding's, and any other use the other layer's.
                looks_up = user.op.startswith("Embedding")
                yield (
                    user,
                    min(
                        paths,
                        key=lambda path: isinstance(models.modules[path], nn.Embedding) != looks_up,
                    ),
                )
