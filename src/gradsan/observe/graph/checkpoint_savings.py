"""How much memory it would save to checkpoint each module.

That is what only the module's own nodes have saved, less its inputs, which a checkpoint keeps.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan._torch.optimizers import parameters_of
from gradsan.model.graph import ModulePath, Node, Save, weights
from gradsan.model.memory import Row
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap.models import Models

REGION_INPUT = "region input"
"""The name for a tensor that a checkpointed region keeps, to compute itself again from."""
_NAMES_OF_DATA = ("input", "self", "mat1", "indices", REGION_INPUT)


def enclosing(module: ModulePath | None) -> set[ModulePath]:
    """The module and all the modules around it."""
    if not module:
        return set()
    return {module[:depth] for depth in range(1, len(module) + 1)}


def leaf_inputs(taken: Snapshot, optimizers: Iterable[Optimizer]) -> set[int]:
    """The storages of the leaves that are no weights, such as an input that requires grad."""
    has_parameters = False
    storages = set()
    for node in taken.graph.nodes:
        if node.leaf and node.leaf.is_parameter:
            has_parameters = True
        elif node.leaf:
            storages.add(nodes.storage_of(taken.variable(node))[0])
    for optimizer in optimizers:
        for weight in parameters_of(optimizer):
            has_parameters = True
            storages.discard(nodes.storage_of(weight)[0])
    # A program with no parameters keeps its weights in plain tensors, and updates them by hand.
    return storages if has_parameters else set()


def checkpoint_savings(taken: Snapshot, models: Models) -> list[Row]:
    weight_nodes = weights(taken.graph)
    savings, total = _saved_only_inside(taken, weight_nodes)
    savings.subtract(_inputs_to_keep(taken, weight_nodes))
    rows = []
    for path, size in savings.items():
        module = models.modules.get(path)
        if module is not None and not _is_a_stack(module, holds_most=2 * size > total):
            rows.append(Row(models.name(path), size))
    return rows


def _saved_only_inside(taken: Snapshot, weight_nodes: set[Node]) -> tuple[Counter[ModulePath], int]:
    """The bytes that nothing outside each module has saved too, and the bytes of all saves."""
    inputs = leaf_inputs(taken, ())
    sizes: dict[int | None, int] = {}
    only_inside: dict[int | None, set[ModulePath]] = {}
    for node in taken.graph.nodes:
        modules = enclosing(node.module)
        for save in node.saves:
            if save.is_parameter:
                continue
            sizes[save.storage] = save.bytes
            is_first_layer = weight_nodes.issuperset(taken.graph.inputs_of(node))
            if save.storage in inputs or (is_first_layer and _may_be_data(save)):
                only_inside[save.storage] = set()  # the program holds its batch anyway
            else:
                only_inside[save.storage] = only_inside.get(save.storage, modules) & modules
    by_module: Counter[ModulePath] = Counter()
    for storage, paths in only_inside.items():
        by_module.update(dict.fromkeys(paths, sizes[storage]))
    return by_module, sum(sizes.values())


def _may_be_data(save: Save) -> bool:
    return not save.requires_grad and save.name in _NAMES_OF_DATA


def _inputs_to_keep(taken: Snapshot, weight_nodes: set[Node]) -> Counter[ModulePath]:
    """The bytes of the activations that enter each module, and that nothing keeps today."""
    entered: dict[tuple[Node, int], set[ModulePath]] = {}
    for node in taken.graph.nodes:
        edges = taken.live[node.index].next_functions
        for index, (_, output) in zip(node.inputs, edges, strict=True):
            if index is None:
                continue
            source = taken.graph.nodes[index]
            if not source.leaf and source not in weight_nodes:
                modules = enclosing(node.module) - enclosing(source.module)
                entered.setdefault((source, output), set()).update(modules)
    by_module: Counter[ModulePath] = Counter()
    for (source, output), paths in entered.items():
        is_kept_anyway = any(save.name == "result" for save in source.saves)
        if paths and not is_kept_anyway:
            size = nodes.output_bytes(taken.live[source.index], output)
            by_module.update(dict.fromkeys(paths, size))
    return by_module


def _is_a_stack(module: torch.nn.Module, *, holds_most: bool) -> bool:
    """Checkpointing a whole stack of blocks saves nothing: all are computed again at once.

    A module that holds most of the memory may be a wrapper, with its stack deeper inside.
    """
    parts = module.modules() if holds_most else [module, *module.children()]
    return any(isinstance(part, torch.nn.ModuleList) for part in parts)
