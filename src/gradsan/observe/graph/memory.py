"""Counting what graphs have saved, and what a program holds beside that."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradsan._torch import checkpoints, nodes, saves
from gradsan._torch.optimizers import parameters_of
from gradsan.model.graph import ModulePath, Node, Save, State, charges
from gradsan.model.memory import Memory, Row, Saved
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, op_name
from gradsan.observe.graph import attribution, snapshot
from gradsan.observe.graph.checkpoint_savings import (
    REGION_INPUT,
    checkpoint_savings,
    enclosing,
    leaf_inputs,
)
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.models import Models
from gradsan.source import files

_MOST_TENSORS = 3
_LONGEST_SOURCE = 200
_NO_MODULES = (
    "There is no table by module, since it was not recorded which ones ran. `gradsan memory`"
    " records that, and so does a `gradsan.watch()` around one forward pass."
)


class _SavedStorage(NamedTuple):
    """One storage, with the op, the line and the module that it is counted for."""

    save: Save
    op: str
    site: Site | None
    module: ModulePath | None
    is_recorded: bool
    """Whether it is known which modules were running."""


def take(outputs: Iterable[Any], optimizers: Iterable[Optimizer]) -> Snapshot:
    """A snapshot in which the tensors behind saved-tensor hooks count as saves."""
    taken = snapshot.take(list(outputs), probe=False)
    inputs = leaf_inputs(taken, optimizers)
    for node in taken.graph.nodes:
        node.saves = tuple(filterfalse(_is_python_number, node.saves))
        if node.has(State.PACKED):
            packed, region_inputs = saves.behind_hooks(taken.live[node.index])
            kept = [dataclasses.replace(save, name=REGION_INPUT) for save in region_inputs]
            node.saves = (*kept, *node.saves, *packed)
        for save in node.saves:
            if save.storage in inputs:
                save.is_parameter = False
    return taken


def _is_python_number(save: Save) -> bool:
    """The 2 in `x * 2` is kept as a tensor, which hooks never see."""
    is_scalar_operand = save.shape == () and save.name == "other"
    return is_scalar_operand and save.dtype.endswith("64") and not save.requires_grad


def living_graphs() -> list[torch.autograd.graph.GradientEdge]:
    """The graphs of all tensors, whoever holds them."""
    roots = filter(None, map(nodes.graph_of, nodes.python_tensors()))
    return [torch.autograd.graph.GradientEdge(root, 0) for root in roots]


def measure(taken: Snapshot, models: Models) -> Memory:
    for node in taken.graph.nodes:
        callers = None if node.leaf else attribution.callers_of(taken, node)
        if callers:
            node.module = attribution.path_of(callers, models)
    storages = []
    for node, first_saved_here in charges(taken.graph.nodes).items():
        storages += [_attribute(taken, models, node, save) for save in first_saved_here]

    by_op = _table(storages, lambda storage: storage.op)
    result = Memory(_total(storages), _by_line(storages), [], by_op)
    unrecorded = [storage for storage in storages if not storage.is_recorded]
    if 2 * _total(unrecorded) <= result.saved_bytes:
        result.by_module = _by_module(storages, models)
        result.repeated = _repeated(storages, models)
        result.checkpointing = ranked(checkpoint_savings(taken, models))
    elif models.modules:
        result.notes.append(_NO_MODULES)

    opaque = sum(node.opaque for node in taken.graph.nodes)
    if opaque:
        result.notes.append(
            f"Not counted: {count(opaque, 'node')} whose saved tensors PyTorch does not show."
        )
    if any(storage.op == "Checkpoint" for storage in storages):
        result.notes.append(
            "Not counted: what a checkpointed region saves"
            " while the backward pass computes it again."
        )
    return result


def _total(storages: list[_SavedStorage]) -> int:
    return sum(storage.save.bytes for storage in storages)


def _attribute(taken: Snapshot, models: Models, node: Node, save: Save) -> _SavedStorage:
    """The input of a checkpointed region is counted for the line that calls checkpoint()."""
    callers = attribution.callers_of(taken, node)
    is_recorded = callers is not None
    if save.name != REGION_INPUT and not checkpoints.is_reentrant(taken.live[node.index]):
        return _SavedStorage(save, op_name(node.op), node.site, node.module, is_recorded)
    save = dataclasses.replace(save, name="input")
    if callers and callers.outside is not None:
        module = attribution.path_of(callers, models, callers.outside)
        return _SavedStorage(save, "Checkpoint", innermost(callers.region), module, is_recorded)
    return _SavedStorage(save, "Checkpoint", node.site, node.module, is_recorded)


def _by_line(storages: list[_SavedStorage]) -> list[Row]:
    sites = {str(storage.site): storage.site for storage in storages if storage.site}
    rows = _table(storages, lambda storage: str(storage.site or "(line not recorded)"))
    for row in rows:
        row.source = files.line_at(sites.get(row.name)).strip()[:_LONGEST_SOURCE]
    return rows


def _by_module(storages: list[_SavedStorage], models: Models) -> list[Row]:
    def name_of(storage: _SavedStorage) -> str:
        return models.name(storage.module) if storage.is_recorded else "(module not recorded)"

    rows = _table(storages, name_of)
    classes = {models.name(path): type(module).__name__ for path, module in models.modules.items()}
    for row in rows:
        if row.name.rpartition(".")[2].isdigit():  # a name such as layers.3 says too little
            row.source = classes[row.name]
    return rows


def _repeated(storages: list[_SavedStorage], models: Models) -> list[Row]:
    """Adds up the modules whose names differ only in their numbers, such as `layers.*.mlp`."""
    bytes_inside: Counter[ModulePath] = Counter()
    for storage in storages:
        for path in enclosing(storage.module):
            bytes_inside[path] += storage.save.bytes
    rows: dict[tuple[str, type], Row] = {}
    for path, module in models.modules.items():
        pattern = ".".join("*" if part.isdigit() else part for part in path)
        row = rows.setdefault((pattern, type(module)), Row(pattern, 0, type(module).__name__))
        row.bytes += bytes_inside[path]
        row.blocks += 1
    return ranked(row for row in rows.values() if row.blocks > 1)


def _table(storages: list[_SavedStorage], name_of: Callable[[_SavedStorage], str]) -> list[Row]:
    groups: dict[str, dict[object, Saved]] = {}
    for storage in storages:
        save = storage.save
        alike = groups.setdefault(name_of(storage), {})
        key = (storage.op, save.name, save.shape, save.dtype)
        if key not in alike:
            alike[key] = Saved(storage.op, save.name, list(save.shape or ()), save.dtype, 0, 0)
        alike[key].count += 1
        alike[key].bytes += save.bytes
    rows = []
    for name, alike in groups.items():
        tensors = sorted(alike.values(), key=lambda saved: -saved.bytes)
        total = sum(saved.bytes for saved in tensors)
        rows.append(Row(name, total, tensors=tensors[:_MOST_TENSORS]))
    return ranked(rows)


def ranked(rows: Iterable[Row]) -> list[Row]:
    return sorted((row for row in rows if row.bytes > 0), key=lambda row: -row.bytes)


def add_training_state(
    memory: Memory, models: Models, optimizers: list[Optimizer], *, read_grad: bool
) -> None:
    """Raises the figures for weights, gradients and optimizer state to what they are now."""
    weights: list[torch.Tensor] = []
    for module in models.modules.values():
        weights += module.parameters(recurse=False)
    state: list[object] = []
    for optimizer in optimizers:
        weights += parameters_of(optimizer)
        state += _state_of(optimizer)
    memory.parameter_bytes = max(memory.parameter_bytes, _bytes_of(weights))
    memory.optimizer_bytes = max(memory.optimizer_bytes, _bytes_of(state))
    if read_grad:
        gradients = [weight.grad for weight in weights if weight.is_leaf]
        memory.gradient_bytes = max(memory.gradient_bytes, _bytes_of(gradients))


def _state_of(optimizer: Optimizer) -> Iterator[object]:
    for state in optimizer.state.values():
        for value in state.values():
            if isinstance(value, list):  # LBFGS keeps lists of tensors
                yield from value
            else:
                yield value


def _bytes_of(values: Iterable[Any]) -> int:
    sizes = dict(map(nodes.storage_of, filter(torch.is_tensor, values)))
    return sum(sizes.values())


def held_by_variables(heap: Heap) -> dict[str, tuple[int, bool]]:
    """The bytes that each variable keeps alive, and whether it has a graph.

    A storage is counted only once, for a collection if one holds it.
    """
    held: dict[str, tuple[int, bool]] = {}
    counted: set[int | None] = set()
    walked: set[nodes.LiveNode] = set()
    collections_first = sorted(heap.tensors, key=lambda link: link.access not in ("index", "key"))
    for link in collections_first:
        tensor = link.value
        if isinstance(tensor, torch.nn.Parameter) or link.is_inside(Optimizer):
            continue
        root = nodes.graph_of(tensor)
        sizes: dict[int | None, int] = dict([nodes.storage_of(tensor)])
        if root is not None:
            sizes |= _saved_under(root, walked)
        holder = heap.holder(link)
        name = (holder.collection() or holder).variable
        total, has_graph = held.get(name, (0, False))
        total += sum(size for storage, size in sizes.items() if storage not in counted)
        held[name] = total, has_graph or root is not None
        counted.update(sizes)
    return held


def _saved_under(root: nodes.LiveNode, walked: set[nodes.LiveNode]) -> dict[int | None, int]:
    """The sizes of the storages that its nodes have saved. It skips and adds to `walked`."""
    sizes = {}
    pending = [root]
    for node in pending:
        if node in walked:
            continue
        walked.add(node)
        pending += nodes.inputs_of(node)
        for save, _ in saves.read(node, probe=False):
            if not save.is_parameter:
                sizes[save.storage] = save.bytes
    return sizes
