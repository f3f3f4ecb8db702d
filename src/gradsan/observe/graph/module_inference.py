"""Guesses which module made each node, where that was not recorded.

A node that takes a layer's parameter is that layer's. An op between two such nodes goes to a layer
without parameters that fits it, such as a ReLU, or else to the module around both.
"""

import re
from collections.abc import Iterator
from functools import cache

from torch import nn

from gradsan.model.graph import VIEW_OPS, Graph, ModulePath, Node, common_module, weights
from gradsan.observe.heap.models import Models

_OPS_OF_LAYERS = {
    "adaptiveavgpool": ("mean",),
    "flatten": ("view", "reshapealias"),
    "dropout": ("nativedropout",),
}
"""The ops that a layer makes, where they are not named after it."""
_CELL_OPS = frozenset(
    {"Add", "Sub", "Mul", "Sigmoid", "Tanh", "UnsafeSplit", "UnsafeChunk", "ThnnFusedLstmCell"}
)


def infer_modules(graph: Graph, models: Models) -> None:
    known = dict(_parameter_users(graph, models))
    guesser = _Guesser(models)
    ops = [node for node in graph.nodes if not node.leaf]
    before = None
    between: list[Node] = []
    for node in sorted(ops, key=lambda node: node.sequence):
        if node not in known:
            between.append(node)
            continue
        node.module = known[node]
        guesser.assign(between, before, node.module)
        before = node.module
        between = []
    guesser.assign(between, before, None)


class _Guesser:
    """`before` and `after` are the layers with parameters around an op. None is the graph's end."""

    def __init__(self, models: Models) -> None:
        self._modules = models.modules
        self._positions = {path: index for index, path in enumerate(models.modules)}
        self._bare_layers = [path for path, module in models.modules.items() if _is_bare(module)]
        self._guess = cache(self._guess_uncached)

    def assign(self, ops: list[Node], before: ModulePath | None, after: ModulePath | None) -> None:
        # A layer often starts by reshaping its input, and ends by reshaping its output.
        while after and ops and ops[-1].op in VIEW_OPS:
            ops.pop().module = after
        if before and ops and ops[0].op in ("View", "UnsafeView"):
            ops.pop(0).module = before
        for node in ops:
            node.module = self._guess(before, after, node.op)

    def _guess_uncached(
        self, before: ModulePath | None, after: ModulePath | None, op: str
    ) -> ModulePath | None:
        around: ModulePath = ()
        if before is not None and after is not None:
            around = common_module([before, after])
        near = self._bare_layers_near(before, after)
        fitting = [path for path in near if _makes(self._modules[path], op)]
        if fitting:
            inside = [path for path in fitting if len(path) > len(around)]
            return (inside or fitting)[0]
        if before is None:
            return None
        if op in _CELL_OPS and isinstance(self._modules[before], nn.RNNCellBase):
            return before
        if after is None:
            return None
        if isinstance(self._modules.get(around), nn.ModuleList | nn.Sequential):
            return _instead_of_container(around, before)
        custom = [path for path in near if path[:-1] == around and self._is_custom(path)]
        if len(custom) == 1 and before != after:
            return custom[0]
        return around if around in self._modules else None

    def _bare_layers_near(
        self, before: ModulePath | None, after: ModulePath | None
    ) -> list[ModulePath]:
        """Likeliest first: beside the layer before, deep, and registered after that layer."""
        near = []
        for path in self._bare_layers:
            if _is_beside(path, before) or _is_beside(path, after):
                near.append(path)
        position = -1 if before is None else self._positions[before]

        def unlikeliness(path: ModulePath) -> tuple[bool, int, bool]:
            return not _is_beside(path, before), -len(path), self._positions[path] < position

        return sorted(near, key=unlikeliness)

    def _is_custom(self, path: ModulePath) -> bool:
        return not type(self._modules[path]).__module__.startswith("torch.")


def _instead_of_container(container: ModulePath, before: ModulePath) -> ModulePath:
    """A container computes nothing, so the op is from the block before, or from its own parent."""
    block = before[: len(container) + 1]
    return block if len(before) > len(block) else container[:-1]


def _is_bare(module: nn.Module) -> bool:
    return not [*module.children(), *module.parameters(recurse=False)]


def _is_beside(path: ModulePath, layer: ModulePath | None) -> bool:
    """Whether the module that holds `path` also holds `layer`, at any depth."""
    parent = path[:-1]
    return parent == (layer or ())[: len(path) - 1]


def _makes(layer: nn.Module, op: str) -> bool:
    name = re.sub(r"\dd$", "", type(layer).__name__.lower())  # MaxPool2d makes MaxPool ops
    return op.lower().startswith((name, *_OPS_OF_LAYERS.get(name, ())))


def _parameter_users(graph: Graph, models: Models) -> Iterator[tuple[Node, ModulePath]]:
    owners: dict[int, list[ModulePath]] = {}
    for path, module in models.modules.items():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), []).append(path)
    views = weights(graph)
    for node in graph.nodes:
        if not node.leaf or node.leaf.identity not in owners:
            continue
        for user in graph.above([node], views.__contains__)[1:]:
            yield user, _owner_for(user, owners[node.leaf.identity], models)


def _owner_for(user: Node, owners: list[ModulePath], models: Models) -> ModulePath:
    """Of a tied weight, a lookup is the embedding's, and any other use is the other layer's."""
    is_lookup = user.op.startswith("Embedding")
    for path in owners:
        if isinstance(models.modules[path], nn.Embedding) == is_lookup:
            return path
    return owners[0]
