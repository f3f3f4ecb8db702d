"""Counting what graphs have saved, and what a program holds beside that."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradsan._torch import checkpoints, nodes, saves
from gradsan._torch.optimizers import parameters_of
from gradsan.model.graph import ModulePath, Node, Save, State, charges, weights
from gradsan.model.memory import Memory, Row, Saved
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, op_name
from gradsan.observe.graph import attribution, snapshot
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.models import Models
from gradsan.source import files

_MOST_TENSORS = 3
_REGION_INPUT = "region input"
_NO_MODULES = (
    "There is no table by module, since it was not recorded which ones ran. `gradsan memory` records that, and so does"
    " a `gradsan.watch()` around one forward pass."
)


class Charge(NamedTuple):
    """One storage, and who answers for it."""

    save: Save
    op: str
    site: Site | None
    module: ModulePath | None
    is_recorded: bool
    """Whether it is known which modules were running."""


def take(outputs: Iterable[Any], optimizers: Iterable[Optimizer]) -> Snapshot:
    """A snapshot in which the tensors behind saved-tensor hooks count as saves."""
    taken = snapshot.take(list(outputs), probe=False)
    leaf_inputs = _leaf_inputs(taken, optimizers)
    for node in taken.graph.nodes:
        node.saves = tuple(save for save in node.saves if not _is_python_number(save))
        if node.has(State.PACKED):
            packed, inputs = saves.behind_hooks(taken.live[node.index])
            kept = [dataclasses.replace(save, name=_REGION_INPUT) for save in inputs]
            node.saves = (*kept, *node.saves, *packed)
        for save in node.saves:
            if save.storage in leaf_inputs:
                save.is_parameter = False
    return taken


def _leaf_inputs(taken: Snapshot, optimizers: Iterable[Optimizer]) -> set[int]:
    """The storages of leaves that require grad and are no weights, such as the input of a checkpointed region."""
    leaves = [
        taken.variable(node)
        for node in taken.graph.nodes
        if node.leaf and not node.leaf.is_parameter
    ]
    held = [one for optimizer in optimizers for one in parameters_of(optimizer)]
    has_known_weights = held or any(
        node.leaf and node.leaf.is_parameter for node in taken.graph.nodes
    )
    if (
        not has_known_weights
    ):  # the program keeps its weights in plain tensors, and updates them by hand
        return set()
    return _bytes_of(leaves).keys() - _bytes_of(held).keys()


def _is_python_number(save: Save) -> bool:
    """The 2 in `x * 2` is kept as a tensor, which hooks never see."""
    return (
        save.shape == ()
        and save.name == "other"
        and save.dtype.endswith("64")
        and not save.requires_grad
    )


def living_graphs() -> list[torch.autograd.graph.GradientEdge]:
    """Those of all tensors, whoever holds them."""
    found = (
        nodes.settled_grad_fn(tensor) for tensor in nodes.python_tensors() if tensor.requires_grad
    )
    return [torch.autograd.graph.GradientEdge(node, 0) for node in found if node is not None]


def measure(taken: Snapshot, models: Models) -> Memory:
    for node in taken.graph.nodes:
        if not node.leaf and (callers := attribution.callers_of(taken, node)):
            node.module = attribution.path_of(callers, models)
    found = [
        _charge(taken, models, node, save)
        for node, some in charges(taken.graph.nodes).items()
        for save in some
    ]
    lines = {str(one.site): one.site for one in found if one.site}
    by_line = _table(found, lambda one: str(one.site or "(line not recorded)"))
    for row in by_line:
        row.source = files.line_at(lines.get(row.name)).strip()[:200]
    result = Memory(
        sum(one.save.bytes for one in found), by_line, [], _table(found, lambda one: one.op)
    )
    unrecorded = sum(one.save.bytes for one in found if not one.is_recorded)
    if 2 * unrecorded <= result.saved_bytes:
        result.by_module = _by_module(found, models)
        result.repeated = _repeated(found, models)
        result.checkpointing = _checkpointing(taken, models)
    elif models.modules:
        result.notes.append(_NO_MODULES)
    if hidden := sum(node.opaque for node in taken.graph.nodes):
        result.notes.append(
            f"Not counted: {count(hidden, 'node')} whose saved tensors PyTorch does not show."
        )
    if any(one.op == "Checkpoint" for one in found):
        result.notes.append(
            "Not counted: what a checkpointed region saves while the backward pass computes it again."
        )
    return result


def _charge(taken: Snapshot, models: Models, node: Node, save: Save) -> Charge:
    callers = attribution.callers_of(taken, node)
    is_recorded = callers is not None
    if save.name != _REGION_INPUT and not checkpoints.is_reentrant(taken.live[node.index]):
        return Charge(save, op_name(node.op), node.site, node.module, is_recorded)
    save = dataclasses.replace(save, name="input")
    if callers and callers.outside is not None:
        module = attribution.path_of(callers, models, callers.outside)
        return Charge(save, "Checkpoint", innermost(callers.region), module, is_recorded)
    return Charge(save, "Checkpoint", node.site, node.module, is_recorded)


def _by_module(found: list[Charge], models: Models) -> list[Row]:
    rows = _table(
        found, lambda one: models.name(one.module) if one.is_recorded else "(module not recorded)"
    )
    classes = {models.name(path): type(module).__name__ for path, module in models.modules.items()}
    for row in rows:
        if row.name.rpartition(".")[2].isdigit():
            row.source = classes[row.name]
    return rows


def _repeated(found: list[Charge], models: Models) -> list[Row]:
    inside: Counter[ModulePath] = Counter()
    for one in found:
        for path in _around(one.module):
            inside[path] += one.save.bytes
    rows: dict[tuple[str, type], Row] = {}
    for path, module in models.modules.items():
        pattern = ".".join("*" if part.isdigit() else part for part in path)
        row = rows.setdefault((pattern, type(module)), Row(pattern, 0, type(module).__name__))
        row.bytes += inside[path]
        row.blocks += 1
    return ranked(row for row in rows.values() if row.blocks > 1)


def _table(found: list[Charge], name_of: Callable[[Charge], str]) -> list[Row]:
    groups: dict[str, dict[object, Saved]] = {}
    for one in found:
        save, alike = one.save, groups.setdefault(name_of(one), {})
        key = (one.op, save.name, save.shape, save.dtype)
        saved = alike.setdefault(
            key, Saved(one.op, save.name, list(save.shape or ()), save.dtype, 0, 0)
        )
        saved.count, saved.bytes = saved.count + 1, saved.bytes + save.bytes
    rows = []
    for name, alike in groups.items():
        tensors = sorted(alike.values(), key=lambda saved: -saved.bytes)
        rows.append(
            Row(name, sum(saved.bytes for saved in tensors), tensors=tensors[:_MOST_TENSORS])
        )
    return ranked(rows)


def ranked(rows: Iterable[Row]) -> list[Row]:
    return sorted((row for row in rows if row.bytes > 0), key=lambda row: -row.bytes)


def _around(module: ModulePath | None) -> set[ModulePath]:
    return {module[:depth] for depth in range(1, len(module) + 1)} if module else set()


def _checkpointing(taken: Snapshot, models: Models) -> list[Row]:
    """What only a module's own nodes save, less its inputs, which a checkpoint keeps."""
    graph, parameters = taken.graph, weights(taken.graph)
    leaves = _leaf_inputs(taken, ())
    sizes: dict[int | None, int] = {}
    only_in: dict[int | None, set[ModulePath]] = {}
    released: Counter[ModulePath] = Counter()
    entering: dict[tuple[Node, int], set[ModulePath]] = {}
    for node in graph.nodes:
        around = _around(node.module)
        for save in node.saves:
            if not save.is_parameter:
                is_data = not save.requires_grad and save.name in (
                    "input",
                    "self",
                    "mat1",
                    "indices",
                    _REGION_INPUT,
                )
                is_input = save.storage in leaves or (
                    is_data and parameters.issuperset(graph.inputs_of(node))
                )
                sizes[save.storage] = save.bytes
                only_in[save.storage] = (
                    set() if is_input else only_in.get(save.storage, around) & around
                )
        for index, (_, output) in zip(
            node.inputs, taken.live[node.index].next_functions, strict=True
        ):
            if (
                index is not None
                and not (source := graph.nodes[index]).leaf
                and source not in parameters
            ):
                entering.setdefault((source, output), set()).update(around - _around(source.module))
    for storage, paths in only_in.items():
        released.update(dict.fromkeys(paths, sizes[storage]))
    for (source, output), paths in entering.items():
        if paths and not any(save.name == "result" for save in source.saves):
            released.subtract(
                dict.fromkeys(paths, nodes.output_bytes(taken.live[source.index], output))
            )
    total = sum(sizes.values())
    rows = []
    for path, size in released.items():
        if path in models.modules and not _is_a_stack(
            models.modules[path], holds_most=2 * size > total
        ):
            rows.append(Row(models.name(path), size))
    return ranked(rows)


def _is_a_stack(module: torch.nn.Module, *, holds_most: bool) -> bool:
    """A list cannot be called. And a whole stack of blocks would be computed again at once, with the same peak."""
    parts = (
        module.modules() if holds_most else [module, *module.children()]
    )  # a wrapper has its stack deeper inside
    return any(isinstance(part, torch.nn.ModuleList) for part in parts)


def _bytes_of(values: Iterable[object]) -> dict[int, int]:
    return dict(nodes.storage_of(value) for value in values if isinstance(value, torch.Tensor))


def _states(optimizers: Iterable[Optimizer]) -> list[object]:
    entries = [
        item for one in optimizers for state in one.state.values() for item in state.values()
    ]
    return [part for item in entries for part in (item if isinstance(item, list) else [item])]


def add_training_state(
    memory: Memory, models: Models, optimizers: list[Optimizer], *, read_grad: bool
) -> None:
    parameters = [
        one for module in models.modules.values() for one in module.parameters(recurse=False)
    ]
    held = [one for optimizer in optimizers for one in parameters_of(optimizer)]
    leaves = [one for one in [*parameters, *held] if one.is_leaf and read_grad]
    memory.parameter_bytes = max(
        memory.parameter_bytes, sum(_bytes_of([*parameters, *held]).values())
    )
    memory.gradient_bytes = max(
        memory.gradient_bytes, sum(_bytes_of(one.grad for one in leaves).values())
    )
    memory.optimizer_bytes = max(
        memory.optimizer_bytes, sum(_bytes_of(_states(optimizers)).values())
    )


def held_by_variables(heap: Heap) -> dict[str, tuple[int, bool]]:
    """The bytes that each variable keeps alive, each storage under one of them, and whether it has a graph."""
    found: dict[str, tuple[int, bool]] = {}
    counted: set[int | None] = set()
    walked: set[nodes.LiveNode] = set()
    for link in sorted(
        heap.tensors, key=lambda link: link.access not in ("index", "key")
    ):  # collections first
        if isinstance(tensor := link.value, torch.nn.Parameter) or link.is_inside(Optimizer):
            continue
        root = nodes.settled_grad_fn(tensor) if tensor.requires_grad else None
        sizes: dict[int | None, int] = dict([nodes.storage_of(tensor)])
        pending = [root]
        for node in pending:
            if node is not None and node not in walked:
                walked.add(node)
                pending += [other for other, _ in nodes.edges(node)]
                sizes |= {
                    s.storage: s.bytes
                    for s, _ in saves.read(node, probe=False)
                    if not s.is_parameter
                }
        holder = heap.holder(link)
        size, has_graph = found.get(name := (holder.collection() or holder).variable, (0, False))
        size += sum(amount for storage, amount in sizes.items() if storage not in counted)
        found[name] = size, has_graph or root is not None
        counted.update(sizes)
    return found
